"""Any two features work together, or are refused at the start with the reason."""

import json
import random
from itertools import combinations, product
from pathlib import Path

import pytest

import kgtrain
from tests.heads.text.support import make_encoder, write_graph
from tests.support import events

# Heads, stores, samplers, recipes, starts, workers and updates.
KINDS = [
    {
        "link": "",
        "retrieval": "--objective retrieval --encoder {encoder}",
        "joint": "--objective link retrieval --encoder {encoder}",
        "decoder": "--objective memory --memory {memory}",
    },
    {"shared": "", "sharded": "--sharded", "gpu": "--gpu 0", "mixed": "--gpu 0 --mix_cpu_gpu"},
    {
        "uniform": "",
        "typed": "--typed_negatives --type_separator _",
        "by_relation": "--rel_part",
        "in_batch": "--neg_deg_sample",
    },
    {"auto": "", "dglke": "--recipe dglke"},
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
    **each("joint", "sharded", "is for one host's tables"),
    **each("decoder", "gpu mixed", "trained on the CPU"),
    **each("typed", "retrieval gpu mixed", "--typed_negatives is for the"),
    **each("dglke", "retrieval joint decoder", "--recipe dglke has no"),
    **each("grown", "retrieval joint decoder", "--init_from"),
    **each("scsg", "retrieval sharded gpu mixed", "--variance_reduction"),
    **each("diagnosed", "sharded", "--diagnostics needs whole tables"),
}
IDLE = {
    **each("one", "sharded by_relation", "no effect with one worker"),
    **each("retrieval", "mixed in_batch overlapped", "no effect without --objective link"),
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
    folder = tmp_path_factory.mktemp("pairs")
    found = {name: folder / name for name in ("data", "encoder", "base", "memory")}
    make_encoder(found["encoder"])
    small = {"hidden_dim": 16, "steps": 20, "num_proc": 1, "regularization_coef": 0.01}
    model = kgtrain.train(write_graph(found["data"]), output=found["base"], **small)
    model.build_memory(found["memory"])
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


@pytest.mark.parametrize("case", covering(), ids="-".join)
def test_the_others_work(cli, line, case):
    if "resumed" in case:
        cli(line(case), "--steps", 8, "--patience", 0)
        cli("kgtrain train --resume run --steps 16")
    else:
        cli(line(case), "--steps", 16, "--patience", 0)
    started, workers = events("run", "started")[-1], 2 if "two" in case else 1
    assert (started["first"], started["workers"]) == (8 * ("resumed" in case), workers)
    assert events("run", "trained")[-1]["steps"] == 16
    assert bool(events("run", "exchanged")) == ("sharded" in case and "retrieval" not in case)
    assert 0 < json.loads(cli("kgtrain eval run --json --no_baselines").out)["MRR"] <= 1
