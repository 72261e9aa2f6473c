"""A new head takes one file and one registration."""

import json
from pathlib import Path

import numpy as np
import pytest

import kgtrain
from kgtrain.config.spec import ENTITIES
from kgtrain.core.registry import HEADS
from tests.heads.popularity import Popularity
from tests.support import saved_settings, write_splits

TRAIN = "kgtrain train graph --seed 1 --steps 60 --batch_size 64 --lr 0.3 --num_proc 1"


@pytest.fixture(autouse=True)
def registered(cli, monkeypatch):
    """Relation r has its tails among the five entities from 5r on, and any heads."""
    monkeypatch.setitem(HEADS, "popularity", Popularity())
    every = np.array([(h, r, 5 * r + k) for h in range(200) for r in range(4) for k in range(5)])
    train, valid, test = np.split(np.random.default_rng(0).permutation(every)[:1000], [700, 850])
    write_splits(Path("graph"), train=train, valid=valid, test=test)


def tail_mrr(cli, run, *flags):
    return json.loads(cli(f"kgtrain eval {run} --json --eval_side tail", *flags).out)["MRR"]


@pytest.mark.parametrize("workers", ["", "--num_proc 2", "--num_proc 2 --sharded"])
def test_it_trains_saves_loads_evaluates_and_predicts(cli, workers):
    line = f"{TRAIN} --objective popularity --popularity_negatives 2 {workers}"
    cli(line, "--output", "run")
    cli(line, "--output", "untrained", "--steps", 0)
    assert saved_settings("run")["popularity_negatives"] == 2
    assert tail_mrr(cli, "run") > 0.4 > 0.1 > tail_mrr(cli, "untrained")
    kgtrain.load("run").save("copy")
    model = kgtrain.load("copy")
    rows = model.predict(model.entities[0], "r2", top=5, include_known=True)
    assert {row["name"] for row in rows} == {f"e{k}" for k in range(10, 15)}
    assert "popularity" in repr(model)


def test_it_resumes_to_the_bytes_of_an_unbroken_run(cli):
    for run, steps in [("whole", 60), ("parts", 30)]:
        cli(f"{TRAIN} --objective popularity --output {run} --steps {steps}")
    cli("kgtrain train --resume parts --steps 60")
    whole, parts = (Path(run, "model/popularity.npy").read_bytes() for run in ("whole", "parts"))
    assert whole == parts


@pytest.mark.parametrize("workers", ["", "--num_proc 2 --sharded"])
def test_it_mixes_with_another_head_and_another_model(cli, workers):
    cli(f"{TRAIN} --objective link popularity --hidden_dim 16 -rc 0.01 --output both {workers}")
    share, offset = np.load("both/model/text_mix.npy")[0]
    both, link, own = (kgtrain.load("both", objective=o) for o in (None, "link", "popularity"))
    triples = [(head, "r1", "e7") for head in both.entities[:20]]
    expected = share * link.score(triples) + (1 - share) * own.score(triples) - offset
    assert both.score(triples) == pytest.approx(expected, abs=1e-5)
    assert min(tail_mrr(cli, "both"), tail_mrr(cli, "both", "--objective", "popularity")) > 0.4
    assert link.evaluate(together_with=own, eval_side="tail")["MRR"] > 0.4


@pytest.mark.parametrize(
    ("member", "value", "reason"),
    [
        ("arrays", lambda *_: {ENTITIES: (1, 1)}, "that name is taken"),
        ("arrays", lambda *_: {"text_mix": (1, 2)}, "that name is taken"),
        ("arrays", lambda *_: {"bias": (5,)}, "must be a matrix"),
        ("stored", ("bias",), "none of its tables or arrays"),
        ("name", "other", "under that name"),
    ],
)
def test_a_head_that_is_wrongly_declared_is_refused(cli, member, value, reason):
    setattr(HEADS["popularity"], member, value)
    assert reason in cli.refusal(f"{TRAIN} --objective link popularity --output run")
    assert not Path("run").exists()


def test_a_second_heads_weight_scales_its_rate(cli):
    line = f"{TRAIN} --objective link popularity --hidden_dim 16 -rc 0.01 --no_valid"
    cli(line, "--output", "weighted", "--retrieval_weight", 0.5)
    cli(line, "--output", "slower", "--lr", 0.15)
    weighted, slower = (np.load(f"{run}/model/popularity.npy") for run in ("weighted", "slower"))
    assert np.array_equal(weighted, slower)


def test_its_flag_gets_a_note_without_it(cli):
    said = cli(f"{TRAIN} --dry_run --popularity_negatives 2").err
    assert "--popularity_negatives has no effect without --objective popularity" in said
