"""`eval --together_with`: what is ranked, and what is said."""

import json
from pathlib import Path

import numpy as np
import pytest

import kgtrain
from tests.support import distinct_triples, random_tables, saved_model, settings_for, write_splits

ENTITIES, RELATIONS = 40, 3
TRIPLES = distinct_triples(700, ENTITIES, RELATIONS)
SPLITS = {"train": TRIPLES[:500], "valid": TRIPLES[500:600], "test": TRIPLES[600:]}


def model(folder, splits, is_reversed=False, **more):
    """`is_reversed` gives its entities other ids."""
    settings, names = settings_for("DistMult"), [f"e{k}" for k in range(ENTITIES)]
    if is_reversed:
        last = np.int32(ENTITIES - 1)
        splits = {name: np.where([1, 0, 1], last - own, own) for name, own in splits.items()}
    tables = random_tables(settings, ENTITIES, RELATIONS, len(folder))
    return saved_model(folder, settings, tables, splits, names[:: 1 - 2 * is_reversed], **more)


def evaluated(cli, line):
    result = cli(f"kgtrain eval {line} --json --no_baselines")
    return json.loads(result.out), result.err


@pytest.mark.parametrize("data", ["", "data"])
def test_nothing_is_ranked_that_a_model_or_the_memory_was_trained_on(cli, data):
    write_splits(Path("data"), **SPLITS)
    model("first", SPLITS).build_memory("memory")
    model("second", {"train": TRIPLES[:630]}, is_reversed=True)
    kgtrain.add_to_memory("memory", [(f"e{h}", f"r{r}", f"e{t}") for h, r, t in TRIPLES[690:]])
    line = f"first {data} --together_with second"
    for more, trained_on in [("", 30), ("--memory memory --memory_weight 0.5", 40)]:
        found, _ = evaluated(cli, f"{line} {more}")
        assert found["left_out"]["trained_on"] == trained_on
        assert found["queries"] == 2 * (100 - trained_on)
    assert "trained on all 100" in cli.refusal(f"kgtrain eval {line} --split valid")


def test_a_model_that_keeps_no_triples_is_named_unless_the_data_has_them(cli):
    write_splits(Path("data"), **SPLITS)
    model("first", SPLITS), model("bare", {})
    _, err = evaluated(cli, "first --together_with bare --no_fused")
    assert "bare does not keep all" in err and "--no_fused has no effect" in err
    assert "does not keep" not in evaluated(cli, "first data --together_with bare")[1]


def test_ranking_is_by_type_if_any_model_was_in_whatever_order(cli):
    model("first", SPLITS), model("second", SPLITS, types=["even", "odd"] * (ENTITIES // 2))
    config = json.loads((path := Path("second/config.json")).read_text())
    path.write_text(json.dumps(config | {"trained_with": {"typed_eval": True}}))
    one, other = (
        evaluated(cli, line)
        for line in ("first --together_with second", "second --together_with first")
    )
    assert "by type" in one[1] and one[0] == other[0]
