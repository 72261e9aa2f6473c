"""Whole relations, labels for names, batches with unknown names, and vectors for a database."""

import json
from pathlib import Path

import numpy as np
import pytest

import kgtrain
from kgtrain.inference import predict
from tests.support import MODELS, random_tables, random_triples, saved_model, settings_for

ENTITIES, RELATIONS = 60, 4


def made(name="ComplEx", **values):
    """Its facts tend to score high, as a trained model's do."""
    settings, triples = settings_for(name, **values), random_triples(3000, ENTITIES, RELATIONS)
    tables, names = (
        random_tables(settings, ENTITIES),
        [(f"e{h}", f"r{r}", f"e{t}") for h, r, t in triples],
    )
    scores = saved_model("bare", settings, tables, {}).score(names)
    triples = triples[scores > np.quantile(scores, 0.75)]
    splits = {"train": triples[:500], "valid": triples[500:]}
    labels = ["Ann", "Bo", "Bo", "e0", *[""] * (ENTITIES - 4)]
    described = {"labels": labels, "relation_labels": ["likes", "", "", ""]}
    return saved_model("model", settings, tables, splits, **described)


@pytest.mark.parametrize("at_once", [7, 1000])
@pytest.mark.parametrize("flags", [{}, {"candidates": ["e4", "e5"]}, {"symmetric": True}])
def test_a_relations_missing_facts_are_the_likeliest_of_all_heads(cli, monkeypatch, at_once, flags):
    model = made()
    every = model.predict(queries=[(h, "r1", "?") for h in model.entities], top=ENTITIES, **flags)
    every.sort(key=lambda row: -row["probability"])
    if "symmetric" in flags:
        every = [*{frozenset((row["head"], row["tail"])): row for row in every[::-1]}.values()]
        every.sort(key=lambda row: -row["probability"])
    monkeypatch.setattr(predict, "rows_at_once", lambda _: at_once)
    rows = model.predict(relation="r1", top=15, **flags)
    assert [row["probability"] for row in rows] == [row["probability"] for row in every[:15]]
    by_ends = {(row["head"], row["tail"]): row["score"] for row in every}
    assert [by_ends[row["head"], row["tail"]] for row in rows] == [row["score"] for row in rows]
    assert [row["rank"] for row in rows] == [*range(1, 16)]
    if not flags:
        assert json.loads(cli("kgtrain predict model --relation r1 --top 15 --json").out) == rows


def test_a_label_of_one_entity_stands_for_its_name(cli):
    model = made()
    assert model.predict("Ann", "likes") == model.predict("e0", "r0")
    assert model.predict(queries=[("Ann", "likes", "?")]) == model.predict("e0", "r0")
    assert model.score(("Ann", "likes", "e5")) == model.score(("e0", "r0", "e5"))
    assert model.predict("e5", "r0", candidates=["Ann"], include_known=True)[0]["name"] == "e0"
    np.testing.assert_array_equal(
        model.entity_vectors(["Ann", "e0"]), model.entity_vectors()[[0, 0]]
    )
    with pytest.raises(kgtrain.KgtrainError, match="label of 2, so give a name, such as 'e1'"):
        model.similar("Bo")
    with pytest.raises(kgtrain.KgtrainError, match="no entity ''"):
        model.similar("")


def test_a_batch_goes_on_past_an_unknown_name_and_keeps_its_numbers(cli):
    model = made()
    Path("asked.tsv").write_text("e1\tr0\t?\nnobody\tr0\t?\n?\tnothing\te1\n?\tr1\te2\n")
    line = "kgtrain predict model --queries asked.tsv --top 1 --json"
    assert "--skip_unknown" in cli.refusal(line)
    result = cli(f"{line} --skip_unknown")
    assert "2 of the 4 queries" in result.err
    (first,), (last,) = model.predict("e1", "r0", top=1), model.predict(None, "r1", "e2", top=1)
    assert json.loads(result.out) == [first, last | {"query": 4}]
    assert model.predict(queries=[("nobody", "r0", "?")], skip_unknown=True) == []


def test_similar_takes_several_names_or_a_vector(cli):
    model = made()
    rows = model.entity_vectors() / np.linalg.norm(model.entity_vectors(), axis=1, keepdims=True)
    order = [f"e{k}" for k in np.argsort(-rows @ rows[[4, 5]].mean(axis=0)) if k not in (4, 5)]
    assert [row["name"] for row in model.similar(["e4", "e5"])] == order[:10]
    vector = ",".join(map(str, model.entity_vectors("e4")))
    found = json.loads(cli(f"kgtrain similar model --json --top 11 --vector={vector}").out)
    assert [row["name"] for row in found] == ["e4", *(row["name"] for row in model.similar("e4"))]
    for vector, message in [("1,2", "22"), ("1,nan", "finite"), ("a,b", "finite")]:
        assert message in cli.refusal(f"kgtrain similar model --vector={vector}")
    assert "one of" in cli.refusal("kgtrain similar model e1 --vector=1")


def by_measure(vector, rows, measure):
    if measure == "dot":
        return rows @ vector
    if measure == "modulus":
        return -np.hypot(*np.split(rows - vector, 2, axis=1)).sum(axis=1)
    return -np.linalg.norm(rows - vector, {"l1": 1, "l2": 2}[measure], axis=1)


@pytest.mark.parametrize("has_inverses", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_search_by_query_vectors_ranks_as_the_model_does(cli, name, has_inverses):
    model = made(name, inverse_relations=has_inverses)
    if name in ("TransR", "PairRE"):
        with pytest.raises(kgtrain.KgtrainError, match="no search"):
            model.query_vectors("e1", "r1")
        return
    for end in ("head", "tail"):
        vectors, measure = model.query_vectors(**{end: ["e7", "e8"]}, relation="r1")
        np.testing.assert_array_equal(
            model.query_vectors(**{end: "e8"}, relation="r1")[0], vectors[1]
        )
        rows = model.predict(**{end: "e8"}, relation="r1", include_known=True)
        order = np.argsort(-by_measure(vectors[1], model.entity_vectors(), measure))
        names = [row["name"] for row in rows if row["name"] != "e8"]
        assert names == [f"e{k}" for k in order if k != 8][: len(names)]
