"""Validation while training: what is kept, when a run ends, and what is held out."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.config.options import TrainSettings
from kgtrain.data.graph import Graph, numbered
from kgtrain.data.holdout import cut_validation, without_validation
from kgtrain.distributed.events import Evaluated
from kgtrain.distributed.group import Group
from kgtrain.inference.evaluator import Evaluator
from kgtrain.inference.metrics import metrics_of
from kgtrain.storage.tables import LocalStore
from kgtrain.training.schedule import Schedule, TrainerState
from tests.support import (
    distinct_triples,
    events,
    metrics_in,
    printed_metrics,
    random_triples,
    saved_settings,
    stopped,
    write_splits,
)

SMALL = "--hidden_dim 16 --batch_size 100 -rc 0.01 --seed 0"


@pytest.fixture
def graph(tmp_path):
    """Random triples, on which training can only overfit."""
    triples = np.random.default_rng(0).permutation(np.unique(random_triples(1500, 60, 3), axis=0))
    return write_splits(tmp_path / "graph", train=triples[150:], valid=triples[:150])


def scripted(monkeypatch, ranks):
    """Each validation gives every query the next of these ranks, or repeats a list of them."""
    ranks, real = iter(ranks), Evaluator.ranks

    def given(evaluator, scorer):
        found = real(evaluator, scorer)
        return found if scorer.ties == "realistic" else np.resize(next(ranks), found.shape)

    monkeypatch.setattr(Evaluator, "ranks", given)


@pytest.fixture
def rates(monkeypatch):
    """The learning rate of each update. On the monotonic clock, each takes a tenth of a second."""
    seen, apply = [], LocalStore.push
    monkeypatch.setattr(LocalStore, "push", lambda *args: (seen.append(args[2]), apply(*args)))
    monkeypatch.setattr("time.monotonic", lambda: 1000 + len(seen) / 10)
    return seen


def test_the_model_of_the_best_validation_is_saved(cli, graph, monkeypatch):
    flags = f"{SMALL} --lr_decay 0 --eval_interval 10"
    cli(f"kgtrain train graph --output short {flags} --steps 20 --no_valid")
    scripted(monkeypatch, [10, 3, 5, 3, 4])
    said = cli(f"kgtrain train graph --output long {flags} --steps 45").err
    assert [event["step"] for event in events("long", "evaluated")] == [10, 20, 30, 40, 45]
    assert "Keeping the model of step 20, with running validation MRR 0.3333" in said
    for table in ("entities", "relations"):
        assert np.array_equal(*(np.load(f"{run}/model/{table}.npy") for run in ("short", "long")))


@pytest.mark.parametrize("stop", [None, 25])
@pytest.mark.parametrize(("last", "kept"), [([2] * 9 + [1] * 10, 30), ([3] * 9 + [2] * 10, 20)])
def test_the_last_model_yields_only_to_a_clearly_better_one(
    cli, graph, monkeypatch, last, kept, stop
):
    # The MRR is .11 and .79, and then .76 or .42. A stop may cut the last short.
    scripted(monkeypatch, [9, [1, 2, 1, 1, 2, 1, 2], last, last])
    line = f"kgtrain train graph --output run {SMALL} --eval_interval 10 --steps 30"
    if stop:
        stopped(cli, line, stop)
    cli("kgtrain train --resume run" if stop else line)
    assert events("run", "kept")[-1]["steps"] == kept


def test_a_model_that_has_overfitted_is_not_kept(cli):
    sizes = "--hidden_dim 64 --lr 0.05 --lr_decay 0 --epochs 60 --patience 0 -rc 0 --seed 0"
    noise = random_triples(4000, 300, 4)
    noise[::2, 2] //= 100  # three tails are common, which is all that there is to learn
    triples = np.random.default_rng(0).permutation(np.unique(noise, axis=0))
    write_splits(Path("g"), train=triples[1000:], valid=triples[:500], test=triples[500:1000])
    kept, last = (
        float(cli(f"kgtrain train g --output run --overwrite {sizes} {flag}").out.split()[1])
        for flag in ("", "--no_keep_best")
    )
    assert kept > 1.3 * last


def test_a_noisy_validation_does_not_cost_the_last_model(cli, shared):
    line = f"kgtrain train {shared}/data/umls --eval_relations affects --eval_side head -rc 0.004"
    for seed in (1, 2):
        cli(f"{line} --hidden_dim 128 --seed {seed} --output {seed}")
        assert events(str(seed), "kept")[0]["steps"] == events(str(seed), "trained")[0]["steps"]


@pytest.mark.parametrize(("decay", "end"), [(0, 50), (1, 60)])
def test_patience_ends_a_run_once_its_decay_is_done(cli, graph, monkeypatch, rates, decay, end):
    scripted(monkeypatch, [5, 10, 3, 3, 10, 10])
    flags = f"--steps 1000 --eval_interval 10 --patience 2 --lr 0.1 --lr_decay {decay}"
    assert f"ends at step {end}" in cli(f"kgtrain train graph --output run {SMALL} {flags}").err
    assert len(rates) == end
    assert rates[-1] == pytest.approx(0.0095 if decay else 0.1)


def test_workers_agree_on_the_end_and_on_the_best_model(cli, graph):
    flags = "--steps 100000000 --eval_interval 20 --patience 2 --num_proc 2 --time_limit 100000"
    cli(f"kgtrain train graph --output run {SMALL} {flags}")
    (kept,), scores = events("run", "kept"), events("run", "evaluated")
    best = max(scores, key=lambda event: event["metrics"]["MRR"])
    assert kept["metrics"] in (best["metrics"], scores[-1]["metrics"])
    assert kept["metrics"] == metrics_in(cli("kgtrain eval run --split valid --json").out)


@given(st.integers(1, 50), st.floats(0, 1))
def test_the_rate_falls_in_a_line(steps, decay):
    settings = TrainSettings(steps=steps, lr=0.5, lr_decay=decay)
    schedule = Schedule(Group(), settings, TrainerState.first(settings))
    expected = 0.5 * (1 - decay * np.arange(steps) / steps)
    assert [schedule.advance() for _ in range(steps)] == pytest.approx(expected)


@pytest.mark.parametrize(("flags", "runs"), [("", 1), ("--no_valid", 1), ("--refit", 2)])
def test_a_time_limit_ends_the_run_and_its_decay_on_time(cli, graph, rates, flags, runs):
    cli(f"kgtrain train graph --output run {SMALL} --steps 100000 --time_limit 30 --lr 0.1 {flags}")
    assert 294 <= len(rates) <= 300 and rates[-1] < 0.003
    assert np.sum(np.diff(rates) > 0) == runs - 1
    assert len(events("run", "kept")) == (flags != "--no_valid")


def test_a_limit_that_has_already_passed_still_leaves_a_model(cli, graph):
    said = cli(f"kgtrain train graph --output run {SMALL} --steps 50 --time_limit 1e-9 --refit").err
    assert "left time for 1 of 50 steps" in said and "no time to refit" in said
    assert [event["steps"] for event in events("run", "trained")] == [1]
    assert Path("run/model/valid_triples.npy").exists()


@pytest.mark.parametrize("flags", ["", "--no_valid"])
def test_a_time_limit_leaves_room_for_the_test(cli, graph, rates, monkeypatch, flags):
    def evaluate(_, evaluator, split, step):
        seconds = (split == "test") * evaluator.work / 400
        return Evaluated(split, step, seconds, metrics_of(np.ones(1))), None

    # With the last validation there are 4,000 ranks, so ten seconds. No query repeats.
    test = random_triples(2000, 60, 1) + np.outer(np.arange(3, 2003), [0, 1, 0])
    write_splits(graph, test=test if flags else test[150:], valid=test[:150])
    monkeypatch.setattr("kgtrain.training.jobs.evaluate", evaluate)
    cli(f"kgtrain train graph --output run {SMALL} --steps 100000 --time_limit 30 {flags}")
    assert 194 <= len(rates) <= 200


def test_an_epoch_asks_for_both_ends_of_each_triple(cli):
    write_splits(Path("g"), train=random_triples(500, 30, 3))
    cli(f"kgtrain train g --output run {SMALL} --epochs 2.5 --no_valid")
    assert saved_settings("run")["steps"] == events("run", "trained")[0]["steps"] == 25


@given(st.integers(1, 400), st.integers(1, 150), st.integers(1, 30), st.integers(1, 20))
def test_a_cut_loses_no_triple_or_name_and_leaks_none(size, entities, relations, least):
    triples = random_triples(size, entities, relations)
    weights = (triples @ [1, 1000, 7]).astype(np.float32)
    graph = Graph(numbered(entities), numbered(relations), {"train": triples}, weights)
    cut = cut_validation(graph, least)
    train, valid = cut.splits["train"], cut.splits.get("valid", triples[:0])
    assert len(valid) == 0 or least <= len(valid) <= size / 10
    assert not {*map(tuple, train)} & {*map(tuple, valid)}
    assert {*train[:, ::2].flat} == {*triples[:, ::2].flat} and {*train[:, 1]} == {*triples[:, 1]}
    assert (cut.weights == train @ [1, 1000, 7]).all()
    whole = without_validation(cut)
    assert sorted(whole.splits["train"].tolist()) == sorted(triples.tolist())
    assert len(whole.weights) == size


def test_a_single_file_is_cut_and_refitted_on_everything(cli, monkeypatch):
    write_splits(Path("g"), train=distinct_triples(4000, 200, 5))
    flags = f"{SMALL} --steps 60 --eval_interval 19"
    assert "200 triples are held out" in cli(f"kgtrain train g/train.tsv --output a {flags}").err
    assert [len(np.load(f"a/model/{s}_triples.npy")) for s in ("train", "valid")] == [3800, 200]

    scripted(monkeypatch, [10, 3, 5, 5])
    cli(f"kgtrain train g/train.tsv --output b {flags} --refit")
    assert [event["steps"] for event in events("b", "trained")] == [60, 40]  # 38, on more triples
    assert len(np.load("b/model/train_triples.npy")) == 4000
    assert not Path("b/model/valid_triples.npy").exists()


def test_refitting_leaves_the_test_split_out_and_ranks_it_once(cli):
    printed = cli(f"kgtrain train sample --output run {SMALL} --steps 24 --refit").out
    assert printed_metrics(printed) == printed_metrics(cli("kgtrain eval run sample").out) != []
    assert len(np.load("run/model/train_triples.npy")) == 8760 - 438


@pytest.mark.parametrize("valid", [0, 24])
def test_too_few_triples_to_validate_on_is_said(cli, valid):
    train, held = np.split(random_triples(500 + valid, 30, 3), [500])
    write_splits(Path("g"), train=train, **({"valid": held} if valid else {}))
    assert "too few triples to validate on" in cli("kgtrain train g --output run --steps 24").err
    assert not events("run", "evaluated") and not events("run", "tried")
    assert len(np.load("run/model/train_triples.npy")) == 500


@pytest.mark.parametrize(
    "flags", ["--valid_size 3", "--eval_percent 0.1 --valid", "--eval_percent 0.1"]
)
def test_a_few_ranked_triples_decide_nothing(cli, graph, flags):
    said = cli(f"kgtrain train graph --output run --hidden_dim 8 {flags}").err
    assert "too few triples to validate on" in said
    assert not any(events("run", kind) for kind in ("tried", "stalled", "kept"))


def test_a_small_validation_split_is_still_refitted_on(cli):
    train, valid = np.split(random_triples(508, 30, 3), [500])
    write_splits(Path("g"), train=train, valid=valid)
    cli(f"kgtrain train g --output run {SMALL} --steps 24 --refit")
    assert len(np.load("run/model/train_triples.npy")) == 508


def test_validation_can_rank_a_sample_while_the_test_ranks_all(cli):
    flags = f"{SMALL} --steps 1 --valid_size 1 --neg_sample_size_valid 3"
    cli(f"kgtrain train sample --output run {flags}")
    valid, test = (event["metrics"] for event in events("run", "evaluated"))
    assert valid["MR"] <= 4 and valid["MR"] % 0.5 == 0 and test["MR"] > 100
