import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

from kgtrain.dglke.train import parse
from tests.support import distinct_triples, metrics_in, write_splits

DATA = "--dataset g --format raw_udd_hrt --data_files train.tsv valid.tsv test.tsv"
TRAIN = f"dglke_train {DATA} --hidden_dim 8 --batch_size 40 --neg_sample_size 10 --max_step 20"


@pytest.fixture(autouse=True)
def data(tmp_path):
    train, valid, test = np.split(distinct_triples(340, 30, 3), [300, 320])
    return write_splits(tmp_path / "data", train=train, valid=valid, test=test)


def metrics(text):
    found = re.findall(r"Test average (\S+?) ?: (.+)", text)
    assert len(found) == 5
    return {name: float(value) for name, value in found}


def test_the_defaults_are_dglkes():
    expected = {
        "model_name": "TransE", "hidden_dim": 400, "gamma": 12.0, "lr": 0.01, "steps": 80000,
        "batch_size": 1024, "neg_sample_size": 256, "regularization_coef": 2e-6,
        "regularization_norm": 3, "neg_adversarial_sampling": False, "batch_size_eval": 8,
        "force_sync_interval": 1000,
        "log_interval": 1000, "eval_interval": 10000, "test": False, "loss_genre": "Logsigmoid",
    }  # fmt: skip
    assert parse([])[1].flat().items() >= expected.items()


def test_steps_count_for_each_process():
    assert parse(["--max_step", "500", "--num_proc", "48"])[1].train.steps == 24000


def test_prefixes_resolve_against_dglkes_flags_only():
    flags, settings = parse(["--model=RESCAL", "--s", "there", "--p", "--loss", "Hinge"])
    assert settings.model.model_name == "RESCAL" and flags.save_path == "there"
    assert settings.loss.pairwise


def test_both_commands_build_the_same_run(cli):
    flags = "--model_name ComplEx --hidden_dim 8 -adv --neg_deg_sample --seed 5"
    cli(f"dglke_train {DATA} {flags} --max_step 6")
    cli(f"kgtrain train data --output run --recipe dglke {flags} --steps 6")
    for name in ("settings.toml", "model/entities.npy", "model/relations.npy"):
        assert Path("run", name).read_bytes() == Path("ckpts/ComplEx_g_0", name).read_bytes()
    assert tomllib.loads(Path("run/settings.toml").read_text())["lr"] == 0.01


@pytest.mark.parametrize("model", ["RotatE -de -g 7", "TransR -dr", "SimplE"])
def test_every_way_to_rank_a_run_agrees(cli, model):
    trained = metrics(cli(f"{TRAIN} --test --model_name {model}").out)
    (run,) = Path("ckpts").iterdir()
    assert metrics_in(cli("kgtrain eval --json", run).out) == trained
    retyped = cli(f"dglke_eval {DATA} --hidden_dim 400 --model_path", run)
    assert metrics(retyped.out) == trained and "trained with 8, which is used" in retyped.err
    assert re.search(r"\nTest takes \d+\.\d{3} seconds\n$", retyped.out)

    shutil.rmtree(run / "model")  # what is left is a folder of DGL-KE's
    assert metrics(cli(f"dglke_eval {DATA} --model_path", run).out) == trained
    (run / "config.json").unlink()
    flags = f"dglke_eval {DATA} --model_name {model} --model_path {run}"
    assert metrics(cli(flags).out) == trained
    (run / "entities.tsv").unlink()
    assert metrics(cli(f"{flags} --hidden_dim 8").out) == trained
    assert "shape" in cli.refusal(flags)


def test_a_dglke_folder_is_ranked_under_the_ids_that_it_was_trained_with(cli, data):
    cli(f"{TRAIN} --max_step 200 --lr 0.2")
    shutil.rmtree("ckpts/TransE_g_0/model")
    evaluate = f"dglke_eval {DATA} --model_path ckpts/TransE_g_0"
    before = cli(evaluate)
    lines = (data / "train.tsv").read_text().splitlines()
    (data / "train.tsv").write_text("\n".join(reversed(lines)))
    assert metrics(cli(evaluate).out) == metrics(before.out)  # its own mappings give the rows
    Path("ckpts/TransE_g_0/entities.tsv").unlink()
    assert metrics(cli(evaluate).out) == metrics(before.out)  # and then those beside the data
    (data / "train.tsv").write_text("\n".join(lines))
    names = (data / "entities.tsv").read_text().split()[:0:-2]
    (data / "entities.tsv").write_text("".join(f"{k}\t{name}\n" for k, name in enumerate(names)))
    assert metrics(cli(evaluate).out) == metrics(before.out)  # unless another load rewrote them
    assert "--model_path" in cli.refusal(f"dglke_eval {DATA}")
    assert "DATA" in cli.refusal("kgtrain eval ckpts/TransE_g_0")


def test_dglkes_files_are_never_left_beside_another_model(cli):
    cli(TRAIN)
    assert "DGL-KE" in cli.refusal("kgtrain train data --output ckpts/TransE_g_0 --overwrite")


def test_numbering_passes_a_deleted_run(cli):
    for _ in range(2):
        cli(f"{TRAIN} --save_path deep/er")
    shutil.rmtree("deep/er/TransE_g_0")
    assert "Save model to deep/er/TransE_g_2\n" in cli(f"{TRAIN} --save_path deep/er").out


def test_no_save_emb(cli):
    assert metrics(cli(f"{TRAIN} --no_save_emb --test").out) and not Path("ckpts").exists()


def test_an_earlier_mapping_is_not_lost(cli, data):
    (data / "entities.tsv").write_text("0\tolder\n")
    cli(TRAIN)
    assert (data / "entities.tsv.1.bak").read_text() == "0\tolder\n"
    assert (data / "entities.tsv").read_text() == Path("ckpts/TransE_g_0/entities.tsv").read_text()


def test_ids_in_any_column_order(cli, data):
    (data / "e").write_text("0,x\n1,y\n2,z\n")
    (data / "r").write_text("0,likes\n")
    (data / "ids").write_text("0,2,1\n")
    cli("dglke_train --dataset g --format udd_rth --delimiter , --data_files e r ids --max_step 1")
    assert np.load("ckpts/TransE_g_0/model/train_triples.npy").tolist() == [[1, 0, 2]]


def test_a_lone_process_takes_a_sync_interval_and_validates(cli):
    out = cli(f"{TRAIN} --force_sync_interval 3 --valid --eval_interval 10").out
    assert out.count("[0]Valid average MRR: ") == out.count("[proc 0]validation take ") == 2


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--gpu 0 -1", "--gpu"),
        ("--format raw_udd_hht", "--format"),
        ("--data_files train.tsv test.tsv", "--data_files"),
        ("--data_files train.tsv --test", "--test"),
        ("--data_files absent.tsv", "absent.tsv"),
        ("--delimiter ,", "--delimiter"),
        (r"--delimiter '\t'", "backslash"),
        ("--has_edge_importance", "train.tsv, line 1"),
        ("--max_step -1", "--max_step"),
    ],
)
def test_a_mistake_is_named(cli, flags, named):
    assert named in cli.refusal(f"{TRAIN} {flags}")
    assert not Path("ckpts").exists()
