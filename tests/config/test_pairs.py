"""Any two features work together, or are refused at the start with the reason."""

import json
import random
from itertools import combinations, product
from pathlib import Path

import pytest

import kgtrain
from tests.heads.text.support import make_encoder, write_graph
from tests.support import events, saved_settings

# Heads, stores, samplers, recipes, starts, workers and updates.
KINDS = [
    {
        "link": "--objective link",
        "retrieval": "--objective retrieval --encoder {encoder}",
        "joint": "--objective link retrieval --encoder {encoder}",
        "decoder": "--objective memory --memory {memory}",
    },
    {
        "shared": "",
        "sharded": "--sharded",
        "gpu": "--gpu 0",
        "mixed": "--gpu 0 --mix_cpu_gpu",
        "disk": "--buffer_rows 400 --neg_sample_size 64",
    },
    {
        "uniform": "",
        "typed": "--typed_negatives --type_separator _",
        "by_relation": "--rel_part",
        "in_batch": "--neg_deg_sample",
    },
    {"auto": "", "dglke": "--recipe dglke --model_name ComplEx"},
    {"fresh": "", "resumed": "", "grown": "--init_from {base}"},
    {"one": "--num_proc 1", "two": "--num_proc 2"},
    {
        "plain": "",
        "overlapped": "--async_update",
        "scsg": "--variance_reduction scsg --megabatch_size 2",
        "diagnosed": "--diagnostics --diagnostics_repeats 2 --megabatch_size 2",
    },
]
FLAGS = {name: flags for kind in KINDS for name, flags in kind.items()}


def each(names, others, words):
    return {(name, *other.split("+")): words for name in names.split() for other in others.split()}


REFUSED = {
    **each("scsg", "retrieval sharded gpu mixed", "--variance_reduction"),
    **each("disk", "scsg diagnosed decoder", "the entity table cannot be on disk"),
    **each("diagnosed", "sharded", "--diagnostics needs whole tables"),
}
IDLE = {
    **each("one", "sharded by_relation", "no effect with one worker"),
    **each("retrieval", "mixed disk in_batch overlapped", "no effect without --objective link"),
    **each("by_relation", "disk", "no effect with the entity table on disk"),
    **each("overlapped", "gpu+one", "no effect on one GPU's own tables"),
}


def covering():
    """Few cases that have all the other pairs between them."""
    barred, draw, cases = [*map(set, REFUSED | IDLE)], random.Random(0), []
    allowed = [case for case in product(*KINDS) if not any(own <= {*case} for own in barred)]
    pairs = (pair for kinds in combinations(KINDS, 2) for pair in product(*kinds))
    left = {pair for pair in pairs if {*pair} not in barred}
    assert left == {pair for case in allowed for pair in combinations(case, 2)}
    while left:
        best = max(draw.sample(allowed, 300), key=lambda case: len({*combinations(case, 2)} & left))
        if new := {*combinations(best, 2)} & left:
            left -= new
            cases.append(best)
    return cases


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    """`base` has hardly begun to learn, and `memory` is of a model that has."""
    folder = tmp_path_factory.mktemp("pairs")
    found = {name: folder / name for name in ("data", "encoder", "base", "memory")}
    make_encoder(found["encoder"])
    data = write_graph(found["data"])
    small = {"hidden_dim": 16, "num_proc": 1, "seed": 1, "regularization_coef": 0.01}
    kgtrain.train(data, steps=100, **small).build_memory(found["memory"])
    both = {"objective": ["link", "retrieval"], "encoder": found["encoder"], "init_size": 0.1}
    kgtrain.train(data, output=found["base"], steps=0, **small, **both)
    return found


@pytest.fixture
def line(places, monkeypatch):
    monkeypatch.setenv("KGTRAIN_CPU_AS_GPU", "1")
    common = "kgtrain train {data} --output run --seed 1 --hidden_dim 16 --batch_size 64 -rc 0.001"
    return lambda names: " ".join([common, *map(FLAGS.get, names)]).format(**places)


@pytest.mark.parametrize("pair", REFUSED, ids="-".join)
def test_a_pair_that_cannot_work_is_refused_before_anything_is_written(cli, line, pair):
    assert REFUSED[pair] in cli.refusal(line(pair))
    assert not Path("run").exists()


@pytest.mark.parametrize("pair", IDLE, ids="-".join)
def test_one_that_can_have_no_effect_gets_a_note(cli, line, pair):
    assert IDLE[pair] in cli(line(pair), "--dry_run").err


def training_mrr(cli, run, head):
    only = ["--objective", head] * (head != "memory")
    return json.loads(cli(f"kgtrain eval {run} --json --no_baselines --split train", *only).out)[
        "MRR"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("case", covering(), ids="-".join)
def test_the_others_learn(cli, line, places, case):
    steps = 40 if "retrieval" in case else 600
    flags = "--patience", 0, "--no_keep_best", "--lr", 0.003 if "retrieval" in case else 0.3
    flags += ("--retrieval_lr", 0.003, "--retrieval_interval", 15) * ("joint" in case)
    if {"dglke", "grown", "decoder"} & {*case} == {"dglke"}:
        # Its penalty is a sum over the batch and its negatives, so the usual weight would drown it.
        flags += ("--gamma", 0, "-adv", "-rc", 1e-5)
    if "resumed" in case:
        cli(line(case), "--steps", steps // 2, *flags)
        cli(f"kgtrain train --resume run --steps {steps}")
    else:
        cli(line(case), "--steps", steps, *flags)
    started, workers = events("run", "started")[-1], 2 if "two" in case else 1
    assert (started["first"], started["workers"]) == (steps // 2 * ("resumed" in case), workers)
    assert events("run", "trained")[-1]["steps"] == steps
    assert bool(events("run", "exchanged")) == ("sharded" in case and "retrieval" not in case)
    for head in saved_settings("run")["objective"]:
        untrained = training_mrr(
            cli, places["base"], "retrieval" if head == "retrieval" else "link"
        )
        assert training_mrr(cli, "run", head) > untrained + 0.1
