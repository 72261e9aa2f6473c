"""`kgtrain train` and `kgtrain eval`, in one process."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from kgtrain.inference.model_folder import load_model
from tests.commands import python_words
from tests.oracle import all_scores
from tests.support import (
    MODELS,
    contents,
    metrics_in,
    random_triples,
    write_splits,
)

SMALL = "--hidden_dim 8 --batch_size 40 --neg_sample_size 10 --steps 20"


@pytest.fixture
def graph(tmp_path):
    train, valid, test = np.split(random_triples(340, 30, 3), [300, 320])
    return write_splits(tmp_path / "graph", train=train, valid=valid, test=test)


@pytest.fixture
def run(cli, graph):
    cli(f"kgtrain train graph --output run {SMALL}")
    return Path("run")


@pytest.mark.parametrize("model", MODELS)
def test_every_model_learns(cli, model):
    # Far narrower than the recipe's own width, to which its other values must adapt.
    flags = (
        f"--model_name {model} --hidden_dim 32 --neg_sample_size 50 --no_valid --seed 0 --overwrite"
    )
    mrr = []
    for steps in (0, 400):
        cli(f"kgtrain train sample --output run {flags} --steps {steps}")
        mrr.append(json.loads(cli("kgtrain eval run sample --json").out)["MRR"])
    assert mrr[0] < 0.02 and mrr[1] > 0.3


def test_results_go_to_standard_output_and_progress_to_standard_error(cli, graph):
    before, flags = contents(graph), "--valid --eval_interval 4 -log 4 --test"
    result = cli(f"kgtrain train graph --output run {SMALL} --recipe dglke {flags}")
    metrics = metrics_in(cli("kgtrain eval run graph --json").out)
    assert list(metrics) == ["MRR", "MR", "HITS@1", "HITS@3", "HITS@10"]
    assert result.out.split() == [w for name, v in metrics.items() for w in (name, f"{v:.4f}")]
    assert "step 20/20  loss" in result.err and "\r" not in result.err
    assert contents(graph) == before

    events = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    validations = [event for event in events if event.get("split") == "valid"]
    assert [event["step"] for event in validations] == [4, 8, 12, 16, 20]
    assert validations[-1]["metrics"] == metrics_in(
        cli("kgtrain eval run --split valid --json").out
    )
    phases = next(event["phases"] for event in events if event["event"] == "interval")
    assert list(phases) == ["sample", "forward", "backward", "update"] and all(phases.values())


@pytest.mark.parametrize("flags", ["", "--model_name TransR --num_thread 2", "--no_fused"])
def test_a_seed_repeats_a_run_byte_for_byte(cli, graph, flags):
    cli(f"kgtrain train graph --output first {SMALL} {flags}")
    seed = tomllib.loads(Path("first/settings.toml").read_text())["seed"]
    for name, given in {"again": seed, "other": seed + 1}.items():
        cli(f"kgtrain train graph --output {name} {SMALL} {flags} --seed {given}")
    assert contents("first/model") == contents("again/model")
    assert not np.array_equal(*(np.load(f"{n}/model/entities.npy") for n in ("first", "other")))


def test_a_model_works_after_its_data_is_gone_and_it_has_moved(cli, run, graph):
    expected = cli("kgtrain eval run graph --json").out
    lines = (graph / "test.tsv").read_text().splitlines()
    Path("held_out.tsv").write_text("\n".join(reversed(lines)))
    shutil.rmtree(graph)
    (run / "model").rename("elsewhere")
    shutil.rmtree(run)
    assert cli("kgtrain eval elsewhere --json").out == expected
    again = cli("kgtrain eval elsewhere held_out.tsv --json").out
    assert metrics_in(again) == pytest.approx(metrics_in(expected))


def test_a_name_that_the_model_lacks_is_refused(cli, run):
    Path("new.tsv").write_text("e1\tr0\te2\ne1\tr0\tstranger\n")
    assert "no entity 'stranger'" in cli.refusal("kgtrain eval run new.tsv")


def test_a_run_is_never_overwritten_unasked(cli, run):
    before = contents(run)
    assert "--overwrite" in cli.refusal(f"kgtrain train graph --output run {SMALL}")
    assert contents(run) == before
    cli(f"kgtrain train graph --output run {SMALL} --overwrite --hidden_dim 4")
    assert np.load("run/model/entities.npy").shape == (30, 4)
    assert len(contents(run)) == len(before)
    assert "hidden_dim = 4\n" in (run / "settings.toml").read_text()


@pytest.mark.parametrize("steps", [1, 20])
def test_a_diverged_run_says_so_and_spares_the_earlier_one(cli, run, steps):
    before = {path: data for path, data in contents(run).items() if path.parts[0] != "checkpoints"}
    flags = f"--overwrite --lr 3e38 --steps {steps}"
    assert "diverged" in cli.refusal(f"kgtrain train graph --output run {SMALL} {flags}")
    assert contents(run).items() >= before.items()


@pytest.mark.parametrize("model", MODELS)
def test_a_graph_smaller_than_a_batch_trains(cli, model):
    Path("one.tsv").write_text("a\tr\tb\n")
    cli(f"kgtrain train one.tsv --output run --model_name {model} --hidden_dim 4 --steps 4")
    assert np.isfinite(np.load("run/model/entities.npy")).all()


def test_edge_weights_decide_between_rival_facts(cli):
    for weights, favourite in [((9, 1), 1), ((1, 9), 2)]:
        Path("g.tsv").write_text("a\tr\tb\t{}\na\tr\tc\t{}\n".format(*weights))
        flags = "--has_edge_importance --steps 300 --seed 0 --overwrite"
        cli(f"kgtrain train g.tsv --output run {SMALL} {flags}")
        model = load_model(Path("run"))
        tables = {name: table.array for name, table in model.tables.items()}
        assert all_scores(model.settings, tables, (0, 0, 0), "tail").argmax() == favourite


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--batch_size 10 --chunk_size 11", "--chunk_size"),
        ("--neg_sample_size 0 --no_neg_deg_sample", "--neg_deg_sample"),
        ("--neg_sample_size -1 --loss_genre Hinge", "Softmax"),
        ("--loss_genre Softmax -adv", "--neg_adversarial_sampling"),
        ("--model_name TransE --regularizer N3", "--regularizer"),
        ("--model_name RESCAL --relation_prediction 1", "--relation_prediction"),
        ("--steps 5 --epochs 5", "--epochs"),
        ("--lr_decay 2", "--lr_decay"),
        ("--hidden_dim 7", "--hidden_dim"),
        ("--model_name RotatE --no_double_ent", "--double_ent"),
        ("--model_name DistMult -de", "--double_rel"),
        ("--model_name transe", "--model_name"),
        ("-pw", "--loss_genre"),
        ("-pw --loss_genre Hinge -adv", "--neg_adversarial_sampling"),
        ("--lr nan", "--lr"),
        ("--steps -1", "--steps"),
        ("--num_proc 0", "--num_proc"),
        ("--eval_percent 50", "--eval_percent"),
        ("--hidden 8", "--hidden"),
        ("--hidden_dim 100000000000", "bytes of memory, and"),
        ("-adv --batch_size 9000000 --neg_sample_size 9000000", "--neg_sample_size"),
    ],
)
def test_impossible_flags_are_named_before_anything_is_written(cli, graph, flags, named):
    assert named in cli.refusal(f"kgtrain train graph --output run {flags}")
    assert not Path("run").exists()


def test_a_malformed_test_file_stops_the_run_before_it_trains(cli, graph):
    (graph / "test.tsv").write_text("e1\tr0\te2\ne1\tr0\n")
    assert "test.tsv, line 2" in cli.refusal("kgtrain train graph --output run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "flag",
    [
        "--margin 0",
        "--rel_part",
        "--eval_interval 5 --no_valid",
        "--valid --eval_interval 21 --no_keep_best",
        "--refit --no_valid",
        "--gradient_samples 8 -adv",
        "--regularization_norm 2 --regularizer N3",
        "--gamma 5 --init_size 0.1",
        "--precision float32 --model_name TransE_l1",
        "--neg_sample_size_eval 30",
        "--regularization_norm 2 -rc 0",
    ],
)
def test_a_flag_without_effect_is_pointed_out(cli, graph, flag):
    result = cli(f"kgtrain train graph --output run {SMALL} {flag}")
    assert f"note: {flag.split()[0]} has no effect" in result.err


def test_held_out_triples_that_cannot_be_judged_are_counted(cli, graph):
    clean = cli(f"kgtrain train sample --output clean {SMALL} -rc 0").err
    assert clean.count("note:") == clean.count("note: the model loses")
    train = [(0, 0, 1), (1, 0, 2)]
    write_splits(graph, train=train, test=[(0, 0, 1), (0, 0, 9), (0, 7, 1), (2, 0, 1)])
    notes = cli(f"kgtrain train graph --output run {SMALL}").err
    assert "2 of the 3 test triples have a name that no training triple has" in notes
    assert "3 test triples are ranked, without 1 that were trained on" in notes


def test_each_damaged_file_of_a_model_is_named(cli, run):
    for name, whole in contents(run / "model").items():
        (run / "model" / name).write_bytes(whole[: len(whole) // 2])
        assert str(name) in cli.refusal("kgtrain eval run")
        (run / "model" / name).write_bytes(whole)
    np.save(run / "model/entities.npy", np.array([{}]), allow_pickle=True)
    assert "entities.npy" in cli.refusal("kgtrain eval run")


def test_a_later_format_asks_for_an_upgrade(cli, run):
    (run / "model/config.json").write_text('{"format_version": 2}')
    assert "upgrade kgtrain" in cli.refusal("kgtrain eval run")


@pytest.mark.parametrize("name", ["kgtrain", "dglke_train", "dglke_eval"])
def test_help_imports_nothing_heavy(name):
    line = [sys.executable, "-X", "importtime", *python_words(name), "--help"]
    done = subprocess.run(line, capture_output=True)
    assert done.stdout.startswith(b"usage:")
    assert not any(name in done.stderr for name in (b"torch", b"numba", b"numpy", b"pyarrow"))
