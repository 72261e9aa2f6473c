"""Against what the real DGL-KE computed and wrote."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

from kgtrain.config.settings import Settings
from kgtrain.core.arrays import SIDES
from kgtrain.dglke import folder as dglke_folder
from tests.support import MODELS, Trainer, assert_close, batch_of

RELEASED = [model for model in MODELS if model not in ("SimplE", "QuatE", "PairRE")]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("model", ["ComplEx", "DistMult", "RotatE", "TransE_l1", "TransE_l2"])
def test_losses_and_gradients(shared, model, side, fused):
    run = shared / f"dglke-runs/{model}_umls_0"
    step = {"batch_size": 64, "neg_sample_size": 16, "regularization_coef": 1e-4}
    settings = Settings.pick(
        dglke_folder.read_flags(run) | step | {"fused": fused, "precision": "float32"}
    )
    files = dglke_folder.table_files(run, model, "umls")
    trainer = Trainer(settings, {name: np.load(path) for name, path in files.items()})
    theirs = {
        name.removeprefix(f"{side}_"): array for name, array in np.load(run / "steps.npz").items()
    }
    losses, gradients = trainer.compute(batch_of(theirs["triples"], theirs["negatives"], side))
    names = "pos_loss", "neg_loss", "loss", "regularization"
    assert losses == pytest.approx({name: float(theirs[name]) for name in names}, rel=1e-5)
    assert_close(trainer.dense(gradients)["entities"], theirs["entity_gradient"], 1e-4)
    assert_close(trainer.dense(gradients)["relations"], theirs["relation_gradient"], 1e-4)


@pytest.mark.parametrize("model", RELEASED)
def test_metrics_of_its_folders(shared, umls, cli, model):
    with open(shared / "dglke-runs/metrics.tsv") as file:
        right = next(row for row in csv.DictReader(file, delimiter="\t") if row["model"] == model)
    out = cli("dglke_eval --model_path", shared / f"dglke-runs/{model}_umls_0", *umls).out
    metrics = {name: float(value) for name, value in re.findall(r"Test average (\S+): (.+)", out)}
    expected = {name: float(right[name]) for name in ("MRR", "MR", "HITS@1", "HITS@3", "HITS@10")}
    assert metrics == pytest.approx(expected, abs=1e-6)


def test_its_command_gives_its_log_files_and_quality(shared, umls, cli):
    runs = shared / "dglke-runs"
    out = cli(
        "dglke_train --model_name ComplEx --hidden_dim 16 --batch_size 256 --neg_sample_size 32 "
        "--max_step 1500 -log 500 -adv --test --batch_size_eval 16 -g 20 --lr 0.25 --seed 0",
        *umls,
    ).out
    log = (runs / "ComplEx_umls_0.log").read_text()
    assert re.sub(r"\d+\.\d+", "X", out) == re.sub(r"\d+\.\d+", "X", log)
    ours, theirs = (re.findall(r"average (?:\w*loss|MRR): (.+)", text) for text in (out, log))
    gaps = np.abs(np.array(ours, float) - np.array(theirs, float))
    # How the first interval's loss divides into its two parts varies by 0.04 with the seed.
    assert (gaps[:2] < 0.06).all() and (gaps[2:] < 0.03).all()

    for name in ("entities.tsv", "relations.tsv"):
        assert Path("umls", name).read_bytes() == (runs / name).read_bytes()
    folder = Path("ckpts/ComplEx_umls_0")
    for path in (runs / folder.name).glob("*.npy"):
        assert np.load(folder / path.name).shape == np.load(path).shape
    config = json.loads((runs / folder.name / "config.json").read_text())
    assert json.loads((folder / "config.json").read_text()).items() >= config.items()
