"""DGL-KE, with its published settings for ComplEx, its best model on FB15k."""

from __future__ import annotations

import importlib
from typing import Any
from unittest.mock import patch

from benchmarks.drivers.recorder import CORES, DATA, record
from benchmarks.published import flags_of

trainer: Any = importlib.import_module("dglke.train")
load_model = trainer.load_model


def names(file: str) -> list[str]:
    return [line.split("\t")[1] for line in (DATA / file).read_text("utf-8").splitlines()]


def load_and_record(*arguments: Any) -> Any:
    model = load_model(*arguments)
    model.share_memory()
    tables = model.entity_emb.emb.numpy, model.relation_emb.emb.numpy
    record(names("entities.tsv"), names("relations.tsv"), *tables)
    return model


flags = (
    f"{flags_of('ComplEx')} --dataset graph --format raw_udd_hrt --no_save_emb --num_thread 1 "
    f"--data_files train.tsv valid.tsv test.tsv --num_proc {CORES} --max_step 1000000000"
)
trainer.load_model = load_and_record
with patch("sys.argv", ["dglke_train", "--data_path", str(DATA), *flags.split()]):
    trainer.main()
