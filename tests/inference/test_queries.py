"""`kgtrain query`, against a search of every binding."""

import json
from functools import cache
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kgtrain
from kgtrain.inference import patterns
from tests.support import distinct_triples, random_tables, saved_model, settings_for

RERANKS = True
ENTITIES, RELATIONS = 12, 6
NAMES = [f"e{k}" for k in range(ENTITIES)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    chosen = settings_for("ComplEx", inverse_relations=True)
    triples = distinct_triples(170, ENTITIES, RELATIONS)
    splits = {"train": triples[:50], "valid": triples[50:160], "test": triples[160:]}
    tables, folder = random_tables(chosen, ENTITIES, RELATIONS), tmp_path_factory.mktemp("model")
    return saved_model(folder, chosen, tables, splits)


@cache
def link(model, anchor, relation, is_forward):
    """By the other end: 1 if the link is known, and otherwise what `predict` says of it."""
    asked = {"head" if is_forward else "tail": anchor, "relation": relation, "top": ENTITIES}
    every = {row["name"]: 1.0 for row in model.predict(**asked, include_known=True) if row["known"]}
    return every | {r["name"]: min(r["probability"], 0.999) for r in model.predict(**asked)}


def by_brute_force(model, conditions):
    """Each is (parent, relation, child, whether the parent is the head, whether it is negated)."""

    def is_anchored(name):
        below = (is_anchored(c) for p, _, c, _, is_not in conditions if p == name and not is_not)
        return not name.startswith("?") or any(below)

    def held(node):
        own = [each for each in conditions if each[0] == node and not each[4]]
        return own + [below for each in own for below in held(each[2])]

    def strength(condition, values):
        parent, relation, child, is_head, _ = condition
        ours, theirs = (values.get(name, name) for name in (parent, child))
        there = link(model, ours, relation, is_head).get(theirs, 0)
        return (there + link(model, theirs, relation, not is_head).get(ours, 0)) / 2

    def best(links, bound, nodes):
        free = [each[2] for each in links if each[2].startswith("?")]
        negated = [each for each in conditions if each[4] and each[0] in [*nodes, *free]]
        scores = []
        for chosen in product(NAMES, repeat=len(free)):
            values = bound | dict(zip(free, chosen, strict=True))
            lacks = [1 - best([each, *held(each[2])], values, []) for each in negated]
            scores.append(np.prod([*(strength(each, values) for each in links), *lacks]))
        return max(scores)

    return {name: best(held("?0"), {"?0": name}, ["?0"]) for name in NAMES}, is_anchored("?0")


@st.composite
def trees(draw):
    conditions, variables = [], ["?0"]
    for _ in range(draw(st.integers(1, 5))):
        parent, relation = draw(st.sampled_from(variables)), draw(st.integers(0, RELATIONS - 1))
        if len(variables) < 3 and draw(st.booleans()):
            variables.append(child := f"?{len(variables)}")
        else:
            child = draw(st.sampled_from(NAMES))
        is_negated = bool(conditions) and draw(st.integers(0, 3)) == 3
        conditions.append((parent, f"r{relation}", child, draw(st.booleans()), is_negated))
    return conditions


@settings(max_examples=150)
@given(trees())
def test_scores_are_those_of_the_best_of_all_bindings(model, conditions):
    rows = [], []
    for *fact, is_head, is_negated in conditions:
        rows[is_negated].append(fact[:: 1 if is_head else -1])
    expected, is_anchored = by_brute_force(model, conditions)
    if not is_anchored:
        with pytest.raises(kgtrain.KgtrainError, match="must name an entity"):
            model.query(*rows, select="0")
        return
    found = model.query(*rows, select="0", top=ENTITIES)
    scores = {row["name"]: row["score"] for row in found}
    # `predict` shows three digits of each probability.
    assert scores == pytest.approx({n: s for n, s in expected.items() if s}, rel=0.03)
    assert [*scores.values()] == sorted(scores.values(), reverse=True)
    for row in found:
        links = {(own["head"], own["relation"], own["tail"]): own for own in row["links"]}
        values = row | {"?0": row["name"]}
        shown = [own for own in rows[0] if all(n in values for n in own if n[0] == "?")]
        assert {*links} <= {tuple(values.get(name, name) for name in own) for own in shown}
        for (head, relation, tail), own in links.items():
            assert bool(own["known"]) == (link(model, head, relation, True).get(tail) == 1)
        assert row["known"] == all(own["known"] for own in row["links"])
        if not rows[1]:
            assert np.prod([own["score"] for own in row["links"]]) == pytest.approx(
                row["score"], 1e-4
            )


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    run = tmp_path_factory.mktemp("sample") / "run"
    (labels := run.with_name("labels.tsv")).write_text("city_7\tSpringfield\n")
    small = {"hidden_dim": 32, "regularization_coef": 0.01, "num_proc": 1, "progress": False}
    known = kgtrain.train("sample", output=run, epochs=15, seed=0, entity_labels=labels, **small)
    known.update(remove=[("person_7", "lives_in", "city_7")], output=run)
    return run


def test_known_answers_come_first_and_then_those_of_a_predicted_link(cli, sample):
    line = f"kgtrain query {sample} --where ?p lives_with ?q --where ?q lives_in Springfield"
    rows = json.loads(cli(f"{line} --json --select q --top 22").out)
    living = {f"person_{k}" for k in range(1200) if k % 400 % 60 == 7}
    assert {row["name"] for row in rows if row["known"]} == living - {"person_7"}
    assert (rows[20]["name"], rows[20]["?p"]) == ("person_7", "person_407")
    assert json.loads(cli(f"{line} --json --select q --skip_known --top 1").out) == [
        rows[20] | {"rank": 1}
    ]
    header, first = cli(f"{line} --select q --skip_known --top 1").out.splitlines()
    assert header.split("\t")[-2:] == ["?p", "links"]
    assert "[known, " in first and "person_7 -[lives_in]-> city_7  [predicted, " in first


def test_known_links_are_followed_past_the_beam(sample, monkeypatch):
    for name in ("_BEAM", "_LEAST_BEAM"):
        monkeypatch.setattr(patterns, name, 2)
    where = [("?p", "lives_in", "?c"), ("?c", "city_of", "country_1")]
    rows = kgtrain.load(sample).query(where, [("?p", "lives_in", "city_1")], top=500)
    expected = {f"person_{k}" for k in range(1200) if k % 400 % 60 in (13, 25, 37, 49)}
    assert {row["name"] for row in rows if row["known"]} == expected


@pytest.mark.parametrize(
    ("where", "more", "message"),
    [
        ([], {}, "give a condition"),
        ([("?x", "r0")], {}, "triples"),
        ([("e0", "r0", "e1")], {}, "no .variable"),
        ([("?x", "?r", "e1")], {}, "relation cannot be a variable"),
        ([("?x", "r0", "?x")], {}, "must be a tree"),
        ([("?x", "r0", "?y"), ("?y", "r1", "?x")], {}, "must be a tree"),
        ([("?x", "r0", "e1"), ("?y", "r0", "e1")], {}, "no variable joins"),
        ([("?x", "r0", "e1")], {"select": "?y"}, "no variable of --where"),
        ([("?x", "r0", "e111")], {}, "no entity 'e111'; the nearest are 'e11'"),
        ([("?x", "r0", "e1")] * 17, {}, "16 conditions"),
    ],
)
def test_a_question_that_is_no_tree_is_refused(model, where, more, message):
    with pytest.raises(kgtrain.KgtrainError, match=message):
        model.query(where, **more)
