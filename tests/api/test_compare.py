"""`kgtrain compare`, `train --repeats` and `eval --ranks`."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import kgtrain
from kgtrain.inference.metrics import difference
from tests import oracle
from tests.support import (
    contents,
    distinct_triples,
    random_tables,
    saved_model,
    settings_for,
    write_splits,
)

TRIPLES = distinct_triples(600, 30, 4)
SPLITS = dict(zip(("train", "valid", "test"), np.split(TRIPLES, [400, 500]), strict=True))
SMALL = "--hidden_dim 8 --steps 30"


def simulated(random, runs, gain=0.0, seed_spread=0.0):
    """Two groups' ranks. A triple is as hard for all, and its two sides are lucky together."""
    hardness = random.normal(1.5, 1.5, 400)

    def run(lead):
        luck = random.normal(0, 0.7, 400) + random.normal(0, 0.4, (2, 400))
        return np.ceil(np.exp(hardness + luck - lead + random.normal(0, seed_spread))).astype(int)

    return [run(gain) for _ in range(runs)], [run(0) for _ in range(runs)]


def share_covered(trials, *arguments):
    random = np.random.default_rng(0)
    found = [difference(*simulated(random, *arguments))["intervals"] for _ in range(trials)]
    return {m: np.mean([own[m][0] <= 0 <= own[m][1] for own in found]) for m in found[0]}


def test_a_paired_interval_covers_zero_for_equals_and_not_for_a_gain():
    assert share_covered(1000, 1) == pytest.approx(
        dict.fromkeys(share_covered(1, 1), 0.95), abs=0.02
    )
    assert share_covered(100, 1, 0.35)["MRR"] <= 0.03


@pytest.mark.parametrize("seed_spread", [0.0, 0.2])
def test_the_interval_of_groups_allows_for_lucky_seeds(seed_spread):
    assert 0.93 <= share_covered(300, 4, 0.0, seed_spread)["MRR"] < 1
    assert share_covered(50, 4, 0.8, seed_spread)["MRR"] <= 0.1


def test_each_rank_is_written_and_a_difference_is_that_of_a_paired_test(cli):
    settings, inverses = settings_for("ComplEx"), []
    for seed, name in enumerate(["a", "b"]):
        saved_model(name, settings, tables := random_tables(settings, seed=seed), SPLITS)
        cli(f"kgtrain eval {name} --ranks ranks.tsv")
        rows, expected = (
            pd.read_csv("ranks.tsv", sep="\t"),
            oracle.ranks(settings.model, tables, SPLITS["test"], TRIPLES),
        )
        h, r, t = SPLITS["test"][0]
        assert rows.iloc[1].tolist() == [f"e{h}", f"r{r}", f"e{t}", "head", expected[1, 0]]
        assert np.array_equal(rows["rank"], expected.T.ravel())
        inverses.append((1 / expected).mean(axis=0))
    first, second, *baselines = json.loads(cli("kgtrain compare a b --json").out)["rows"]
    gaps = inverses[1] - inverses[0]
    assert second["difference"]["MRR"] == pytest.approx(gaps.mean()) and not first["difference"]
    interval = stats.norm.interval(0.95, gaps.mean(), stats.sem(gaps))
    assert second["difference"]["intervals"]["MRR"] == pytest.approx(interval, abs=1e-5)
    alone = kgtrain.load("a").evaluate()
    assert first["intervals"] == alone["intervals"]
    assert {row["name"]: row["MRR"] for row in baselines} == {
        n: own["MRR"] for n, own in alone["baselines"].items()
    }
    assert f"{gaps.mean():+.4f}" in cli("kgtrain compare a b").out


def test_ranks_replace_no_other_file_and_hold_no_formula(cli):
    settings = settings_for("ComplEx")
    saved_model("a", settings, random_tables(settings), SPLITS, [f"=e\t{k}" for k in range(30)])
    Path("mine.tsv").write_text("a\tr\tb\n")
    assert "holds no ranks" in cli.refusal("kgtrain eval a --ranks mine.tsv")
    cli("kgtrain eval a --ranks ranks.tsv --eval_side tail")
    lines = Path("ranks.tsv").read_text().splitlines()[1:]
    assert len(lines) == 100 and all(line.startswith("\\=e\\t") for line in lines)


def test_ids_and_order_do_not_matter_but_other_splits_are_refused(cli):
    settings, flip = settings_for("ComplEx"), np.array([-1, 1, -1], np.int32)
    tables = random_tables(settings)
    saved_model("a", settings, tables, SPLITS)
    turned = {
        name: (own * flip + 29 * (flip < 0)).astype(np.int32)[::-1] for name, own in SPLITS.items()
    }
    names = [f"e{k}" for k in reversed(range(30))]
    saved_model("b", settings, tables | {"entities": tables["entities"][::-1]}, turned, names)
    assert kgtrain.compare(["a", "b"])["rows"][1]["difference"]["intervals"]["MR"] == [0, 0]
    for split in SPLITS:
        saved_model(split, settings, tables, SPLITS | {split: SPLITS[split][1:]})
        assert f"different {split} splits" in cli.refusal(f"kgtrain compare a {split}")
    saved_model("c", settings, tables, SPLITS, [f"x{k}" for k in range(30)])
    assert "not of one graph" in cli.refusal("kgtrain compare a c")


def test_repeats_differ_only_in_their_seeds_and_are_grouped(cli):
    write_splits(Path("graph"), **SPLITS)
    cli(f"kgtrain train graph --output runs {SMALL} --repeats 3 --seed 5")
    cli(f"kgtrain train graph --output single {SMALL} --seed 7")
    cli(f"kgtrain train graph --output other {SMALL} --seed 8 --loss_genre Hinge")
    files = [tomllib.loads(Path(f"runs/run-{k}/settings.toml").read_text()) for k in (1, 2, 3)]
    assert [own.pop("seed") for own in files] == [5, 6, 7] and files[0] == files[1] == files[2]
    assert contents("single/model") == contents("runs/run-3/model")
    group, other = kgtrain.compare(["runs", "other"], baselines=False)["rows"]
    mrrs = [kgtrain.load(run).evaluate()["MRR"] for run in group["runs"]]
    assert (group["MRR"], group["deviations"]["MRR"]) == pytest.approx(
        (np.mean(mrrs), np.std(mrrs, ddof=1))
    )
    assert (len(mrrs), other["runs"], other["deviations"]) == (3, ["other"], None)

    cli("kgtrain report runs other --output report.html --split test")
    page = Path("report.html").read_text()
    headline = page[page.index('id="headline"') : page.index('id="runs"')]
    words = "30 entities", "ComplEx", "baseline", f"{group['deviations']['MRR']:.4f}"
    assert all(word in headline for word in (*words, f"{other['difference']['MRR']:+.4f}"))

    before = contents("runs")
    assert "--overwrite" in cli.refusal(f"kgtrain train graph --output runs {SMALL} --repeats 3")
    assert "run-3" in cli.refusal("kgtrain train graph --output runs --repeats 2 --overwrite")
    assert "single run" in cli.refusal("kgtrain train graph --output single --repeats 2")
    assert contents("runs") == before
    cli("kgtrain train graph --resume runs --repeats 4")
    assert len(kgtrain.compare("runs")["rows"][0]["runs"]) == 4


def test_a_report_draws_losses_of_different_kinds_apart(cli):
    write_splits(Path("graph"), **SPLITS)
    for name in ("Softmax", "Hinge"):
        cli(f"kgtrain train graph --output {name} {SMALL} --loss_genre {name} -log 5")
    cli("kgtrain report Softmax Hinge --output report.html")
    plots = [
        part
        for part in Path("report.html").read_text().split("<figcaption>")
        if part.startswith("Loss")
    ]
    assert [part[: part.index("</figure>")].count("<li>") for part in plots] == [1, 1]


def test_python_repeats_on_data_that_can_be_read_only_once():
    import pyarrow as pa

    table = pa.table(dict(zip(("head", "relation", "tail"), TRIPLES.T.astype(str), strict=True)))
    models = kgtrain.train(table.to_reader(), repeats=2, hidden_dim=8, steps=5, progress=False)
    (row,) = kgtrain.compare(models, split="train", baselines=False)["rows"]
    assert row["runs"] == ["model 1", "model 2"] and row["deviations"]["MR"] > 0


def test_a_folder_of_repeats_takes_no_other_run(cli):
    write_splits(Path("graph"), **SPLITS)
    cli(f"kgtrain train graph --output runs {SMALL} --repeats 2")
    for line in (
        "train graph --resume runs",
        "train graph --output runs",
        "tune sample --output runs",
    ):
        assert "holds 2 runs" in cli.refusal(f"kgtrain {line}")
    assert "run-1" in cli.refusal("kgtrain eval runs")
    cli(f"kgtrain train graph --output runs/run-1 {SMALL} --model_name DistMult --overwrite")
    assert "no repeat of" in cli.refusal("kgtrain train graph --resume runs --repeats 2")
