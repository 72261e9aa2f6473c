"""Folders that DGL-KE wrote, bare tables, and `dglke_convert`."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import kgtrain
from kgtrain import KgtrainError
from tests.dglke.test_dglke_runs import RELEASED
from tests.support import contents, random_triples, write_splits

MAPPINGS = ("entities.tsv", "relations.tsv")


def right_mrr(shared, model):
    with open(shared / "dglke-runs/metrics.tsv") as file:
        rows = csv.DictReader(file, delimiter="\t")
        return pytest.approx(next(float(r["MRR"]) for r in rows if r["model"] == model), abs=2e-4)


def bare(shared, model):
    """As DRKG has it: no config.json, and names before ids, which here are shuffled too."""
    (folder := Path("embed")).mkdir()
    for path in (shared / f"dglke-runs/{model}_umls_0").glob("*.npy"):
        shutil.copyfile(path, folder / path.name)
    for name in MAPPINGS:
        rows = sorted(line.split()[::-1] for line in (shared / "dglke-runs" / name).open())
        (folder / name).write_text("".join("\t".join(row) + "\n" for row in rows))
    return folder


@pytest.mark.parametrize("model", RELEASED)
def test_its_folders_and_bare_tables_have_their_metrics(shared, cli, model):
    run, data = shared / f"dglke-runs/{model}_umls_0", shared / "data/umls"
    assert json.loads(cli("kgtrain eval --json", run, data).out)["MRR"] == right_mrr(shared, model)
    gamma = json.loads((run / "config.json").read_text())["gamma"]
    loaded = kgtrain.load(bare(shared, model), gamma=gamma)
    assert loaded.evaluate(data)["MRR"] == right_mrr(shared, model)
    loaded.save("ours")
    assert kgtrain.load("ours").evaluate(data) == loaded.evaluate(data)


def test_every_command_opens_bare_tables(shared, umls, cli):
    folder, data = bare(shared, "ComplEx"), shared / "data/umls"
    out = cli("dglke_eval --model_path embed", *umls).out
    assert float(re.search(r"MRR: (.*)", out)[1]) == right_mrr(shared, "ComplEx")
    assert "give DATA" in cli.refusal("kgtrain eval embed")
    for table in ("entity", "relation"):
        (folder / f"umls_ComplEx_{table}.npy").rename(folder / f"{table}_vectors.npy")
    Path("names").mkdir()
    for name in MAPPINGS:
        (folder / name).rename(Path("names", name))
    assert "give --model_name" in cli.refusal("kgtrain eval embed", data)
    assert "--mappings" in cli.refusal("kgtrain eval embed --model_name ComplEx", data)
    flags = "--model_name ComplEx --mappings names"
    out = cli(f"kgtrain eval embed --json {flags}", data).out
    assert json.loads(out)["MRR"] == right_mrr(shared, "ComplEx")
    cli(f"kgtrain train --init_from embed --output run --steps 0 {flags}", data)
    assert (np.load("run/model/entities.npy") == np.load(folder / "entity_vectors.npy")).all()


def test_bare_tables_that_cannot_be_trusted_are_refused(shared, cli):
    folder = bare(shared, "RotatE")
    with pytest.raises(KgtrainError, match="angles hang on --gamma"):
        kgtrain.load(folder)
    with pytest.raises(KgtrainError, match="holds a RotatE model"):
        kgtrain.load(folder, gamma=1, model_name="DistMult")
    shutil.copyfile(folder / "relations.tsv", folder / "entities.tsv")
    with pytest.raises(
        KgtrainError, match=r"umls_RotatE_entity\.npy .* going by the names in embed"
    ):
        kgtrain.load(folder, gamma=1)


def test_the_master_dialect_finds_its_mappings_with_its_data(shared, cli):
    Path("data").mkdir()
    run = shutil.copytree(
        shared / "dglke-runs/TransE_l1_umls_0", "ckpts/run", copy_function=shutil.copyfile
    )
    for name in MAPPINGS:
        Path("data", name).write_text((shared / "dglke-runs" / name).read_text().replace("\t", "|"))
    gamma = json.loads(Path(run, "config.json").read_text())["gamma"]
    flags = {"model_name": "TransE_l1", "dataset": "umls", "hidden_dim": 16, "gamma": gamma}
    flags |= {"data_path": "data", "delimiter": "|", "emp_file": None, "gpu": [-1]}
    Path(run, "config.json").write_text(json.dumps(flags))
    assert kgtrain.load(run).evaluate(shared / "data/umls")["MRR"] == right_mrr(shared, "TransE_l1")


def test_convert_gives_ids_that_train_the_same_model(cli):
    write_splits(Path("data"), **{s: random_triples(90, 20, 3, len(s)) for s in ("a", "bb", "ccc")})
    files = "--data_files a.tsv bb.tsv ccc.tsv"
    cli(f"dglke_convert {files} --input_format raw_udd_trh --output_format udd_htr --output_p ids")
    assert Path("ids/train_output.txt").read_text().startswith("0\t1\t0\n")
    tail, _, head = Path("data/a.tsv").read_text().split()[:3]
    assert Path("data/entities.tsv").read_text().startswith(f"0\t{head}\n1\t{tail}\n")
    train = "dglke_train --dataset d --max_step 5 --hidden_dim 4 --seed 0"
    outputs = " ".join(f"../ids/{split}_output.txt" for split in ("train", "valid", "test"))
    cli(f"{train} --format udd_htr --data_files entities.tsv relations.tsv {outputs}")
    cli(f"{train} --format raw_udd_trh {files}")
    ours, theirs = (contents(f"ckpts/TransE_d_{k}/model") for k in range(2))
    assert ours == theirs


def test_convert_loses_no_file(cli):
    write_splits(Path("data"), entities=[(0, 0, 1)], a=[(0, 0, 1)])
    before = contents("data")
    assert "one of --data_files" in cli.refusal("dglke_convert --data_files entities.tsv")
    assert "raw_udd_XYZ" in cli.refusal("dglke_convert --data_files a.tsv --input_format udd_hrt")
    assert contents("data") == before
    cli("dglke_convert --data_files a.tsv")
    assert Path("data/entities.tsv.1.bak").read_bytes() == before[Path("entities.tsv")]
