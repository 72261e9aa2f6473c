"""A figure is of distinct triples that were not trained on, and says how it was measured."""

import json
from pathlib import Path

import numpy as np
import pytest

import kgtrain
from tests.support import (
    distinct_triples,
    events,
    metrics_in,
    printed_metrics,
    write_splits,
)

SMALL = "--hidden_dim 16 -rc 0.01 --steps 60"
FACTS = distinct_triples(2800, 100, 3)


def evaluated(cli, line):
    return json.loads(cli(f"kgtrain eval {line} --json").out)


def rows_of(path):
    return Path(path).read_text().splitlines()


def test_repeated_facts_count_once_in_a_cut(cli):
    write_splits(Path("g"), train=np.tile(FACTS, (40, 1)))
    said = cli(f"kgtrain train g/train.tsv --output run {SMALL}").err
    held = len(np.unique(np.load("run/model/valid_triples.npy"), axis=0))
    assert held == pytest.approx(0.05 * len(FACTS), abs=3) and f"{held} triples are held" in said

    assert "200 test" in cli("kgtrain split g/train.tsv --output data --test_size 200").err
    assert len({*rows_of("data/test.tsv")}) == 200


def test_a_few_facts_that_repeat_decide_nothing(cli):
    write_splits(Path("g"), train=FACTS[5:], valid=np.tile(FACTS[:5], (100, 1)))
    assert "there are 5 to rank" in cli(f"kgtrain train g --output run {SMALL}").err
    assert not events("run", "kept")


def test_repeats_change_neither_a_figure_nor_its_interval(cli):
    write_splits(Path("once"), train=FACTS[50:], test=FACTS[:50])
    write_splits(Path("often"), test=np.concatenate([FACTS[:50], np.tile(FACTS[:9], (30, 1))]))
    cli(f"kgtrain train once --output run {SMALL}")
    once, often = evaluated(cli, "run"), evaluated(cli, "run often")
    assert often == once | {"left_out": {"trained_on": 0, "duplicates": 270}}


def test_triples_that_were_trained_on_are_counted_and_not_ranked(cli):
    write_splits(Path("g"), train=FACTS[100:], test=FACTS[:100])
    write_splits(Path("mixed"), test=FACTS[:400])
    cli(f"kgtrain train g --output run {SMALL} --no_valid")
    clean, mixed = evaluated(cli, "run"), evaluated(cli, "run mixed/test.tsv")
    assert mixed == clean | {"left_out": {"trained_on": 300, "duplicates": 0}}
    assert "300 that were trained on" in cli("kgtrain eval run mixed").out
    assert "--split train" in cli.refusal("kgtrain eval run g/train.tsv")
    whole = evaluated(cli, "run g/train.tsv --split train")
    assert whole["queries"] == 2 * len(FACTS[100:]) and whole["protocol"] == {"trained_on": True}


@pytest.mark.parametrize("flags", ["", "--sharded --num_proc 2"])
def test_a_runs_own_figures_leave_them_out(cli, flags):
    write_splits(
        Path("g"), train=FACTS[300:], valid=FACTS[150:400], test=FACTS[np.r_[:150, 500:600]]
    )
    write_splits(Path("clean"), valid=FACTS[150:300], test=FACTS[:150])
    out = cli(f"kgtrain train g --output run {SMALL} {flags}").out
    assert printed_metrics(out) == printed_metrics(cli("kgtrain eval run clean").out)
    (valid,) = events("run", "revalidated")
    assert valid["metrics"] == metrics_in(evaluated(cli, "run clean --split valid"))


def test_a_model_remembers_what_its_ancestors_were_trained_on(cli):
    write_splits(Path("g"), train=FACTS)
    for seed, start in enumerate(["", "--init_from run0", "--init_from run1"]):
        cli(f"kgtrain split g/train.tsv --output data{seed} --seed {seed} --test_size 0.4")
        out = cli(f"kgtrain train data{seed} --output run{seed} {SMALL} {start}").out
    seen = {*rows_of("data0/train.tsv"), *rows_of("data1/train.tsv")}
    fresh = [row for row in rows_of("data2/test.tsv") if row not in seen]
    Path("fresh.tsv").write_text("\n".join(fresh))
    expected, count = evaluated(cli, "run2 fresh.tsv"), len(rows_of("data2/test.tsv")) - len(fresh)
    assert float(out.split()[1]) == pytest.approx(expected["MRR"], abs=1e-4)

    assert cli("kgtrain train --resume run2").out == out
    kgtrain.load("run2").save("copy")
    found = evaluated(cli, "copy")
    assert found["MRR"] == expected["MRR"] and found["left_out"]["trained_on"] == count > 500
    cli("kgtrain report run2 --split test --output report.html")
    page = Path("report.html").read_text("utf-8")
    assert f"{count:,} that were trained on" in page and f"{found['MRR']:.4f}" in page


def test_what_shaped_a_memorys_keys_is_not_ranked_with_it_or_its_decoder(cli):
    write_splits(Path("a"), train=FACTS[100:])
    write_splits(Path("b"), train=FACTS[300:], test=FACTS[:300])
    for data in "ab":
        cli(f"kgtrain train {data} --output run_{data} {SMALL} --no_valid")
    cli("kgtrain memory build run_a b --output memory")
    cli(f"kgtrain train b --objective memory --memory memory --output decoder {SMALL} --no_valid")
    for line in (
        "decoder",
        *(f"run_b --memory {m} --memory_weight 0.5" for m in ("memory", "decoder")),
    ):
        assert evaluated(cli, line)["left_out"]["trained_on"] == 200


def test_probabilities_are_not_fitted_on_what_an_ancestor_was_trained_on(cli):
    write_splits(Path("all"), train=FACTS)
    write_splits(Path("cut"), train=FACTS[200:], valid=FACTS[:200])
    cli(f"kgtrain train all --output old {SMALL} --no_valid")
    assert "every valid triple" in cli("kgtrain train cut --output new --init_from old").err
    assert kgtrain.load("new").predict("e1", "r1")[0]["probability"] is None


def test_a_run_ends_with_validation_and_test_under_one_filter(cli):
    write_splits(Path("g"), train=FACTS[1500:], valid=FACTS[:300], test=FACTS[300:1500])
    lines = cli(f"kgtrain train g --output run {SMALL}").err.splitlines()
    running = [line for line in lines if "  validation  " in line]
    assert running and all(line.endswith("(test facts not filtered)") for line in running)
    mrr, (kept,) = evaluated(cli, "run --split valid")["MRR"], events("run", "kept")
    assert f"MRR {mrr:.4f}" in next(line for line in lines if "as the test is" in line)
    assert mrr > kept["metrics"]["MRR"]


@pytest.mark.parametrize(
    ("flags", "protocol", "words"),
    [
        ("", {}, None),
        ("--neg_sample_size_eval 5000", {}, None),
        ("--neg_sample_size_eval 50", {"sampled_candidates": 50}, "among 50 sampled entities"),
        ("--typed_eval", {"typed": True}, "among the relation's types"),
        ("--eval_candidates list.txt", {"listed_candidates": 300}, "among 300 listed entities"),
        ("--eval_relations lives_in", {"relations": ["lives_in"]}, "only 'lives_in'"),
        ("--eval_side head", {"side": "head"}, "only heads"),
        ("--no_eval_filter", {"unfiltered": True}, "unfiltered"),
        ("--eval_percent 0.5", {"sampled_triples": 219}, "a sample of 219 triples"),
    ],
)
def test_a_figure_says_how_it_departs_from_the_standard_protocol(cli, flags, protocol, words):
    Path("list.txt").write_text("".join(f"person_{k}\n" for k in range(1, 301)))
    trained = cli(
        f"kgtrain train sample --output run {SMALL} --no_valid --type_separator _ {flags}"
    )
    assert evaluated(cli, f"run {flags}")["protocol"] == protocol
    assert events("run", "evaluated")[-1]["protocol"] == protocol
    outs = trained.out, cli(f"kgtrain eval run {flags}").out
    assert printed_metrics(outs[0]) == printed_metrics(outs[1])
    for out in outs:
        line = next(line for line in out.splitlines() if line.startswith("MRR"))
        assert line.endswith(f"({words})") if words else "(" not in line


def test_the_validation_sample_does_not_follow_the_seed(cli):
    cli(f"kgtrain train sample --output base {SMALL} --no_valid")
    still = "--init_from base --steps 2 --lr 0 --valid_size 120 --neg_sample_size_valid 200"
    for seed in (1, 2):
        cli(f"kgtrain train sample --output {seed} {still} --seed {seed}")
    assert events("1", "evaluated")[0]["metrics"] == events("2", "evaluated")[0]["metrics"]
