"""Neighbours and targets against brute force."""

from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kgtrain
from kgtrain.config.options import MOST_TARGETS
from kgtrain.heads.memory import building, datastore
from kgtrain.heads.memory.datastore import NeighbourWeights, nearest
from tests.heads.memory.support import (
    ENTITIES,
    answers_of,
    chances_of,
    key_of,
    kindred_model,
    kindred_splits,
    stored_rows,
    write_graph,
)
from tests.support import MODELS, contents, random_tables, random_triples, saved_model, settings_for


@given(st.integers(0, 40), st.integers(1, 45), st.integers(1, 9), st.integers(0, 99))
def test_the_nearest_are_those_of_a_sort_with_ties_and_without_the_query(size, count, block, seed):
    random = np.random.default_rng(seed)
    distinct = random.normal(size=(6, 33)).astype(np.float32)
    keys, own = distinct[random.integers(6, size=size)], random.integers(-1, size, size=7)
    asked = np.stack([keys[place] if place >= 0 else distinct[0] for place in own])
    found = nearest(asked, own, (keys[k : k + block] for k in range(0, size, block)), count)
    for query, place, distances, places in zip(asked, own, *found, strict=True):
        squares = np.square(keys.astype(float) - query).sum(axis=1)
        expected = sorted((d, k) for k, d in enumerate(squares) if k != place)[:count]
        assert places[np.isfinite(distances)].tolist() == [k for _, k in expected]
        assert distances[: len(expected)] == pytest.approx([d for d, _ in expected], 1e-6, 0)


def check_targets(key, train, **knn):
    answers, rows = answers_of(train), stored_rows(Path("memory"))
    assert rows.keys() == answers.keys()
    for query, (known, targets, dropped) in rows.items():
        weights = chances_of(key, answers, query, **knn)
        assert known == pytest.approx({e: weights[e] for e in answers[query]}, abs=1e-4)
        rest = sorted((p for e, p in weights.items() if e not in known and p > 1e-45), reverse=True)
        assert targets == pytest.approx({e: weights[e] for e in targets}, abs=1e-4)
        assert [*targets.values()] == pytest.approx(rest[:MOST_TARGETS], abs=1e-4)
        assert dropped == pytest.approx(sum(rest[MOST_TARGETS:]), abs=1e-4)
        assert not targets.keys() & known.keys()
    return rows


@pytest.mark.parametrize(
    ("name", "inverse"), [*((name, False) for name in MODELS), ("ComplEx", True)]
)
def test_targets_equal_brute_force(cli, monkeypatch, name, inverse):
    monkeypatch.setattr(building, "QUERIES_AT_ONCE", 17)
    for module in (building, datastore):
        monkeypatch.setattr(module, "KEYS_AT_ONCE", 25)
    settings, tables, splits = kindred_model("model", name, inverse_relations=inverse)
    cli("kgtrain memory build model --output memory --neighbours 9 --temperature 0.5")
    key = cache(partial(key_of, settings, tables))
    rows = check_targets(key, splits["train"], count=9, temperature=0.5)
    assert max(len(known) for known, _, _ in rows.values()) > 9
    assert max(dropped for _, _, dropped in rows.values()) > 0.01


def test_tied_keys_lone_queries_and_repeated_triples(cli):
    settings = settings_for("TransE_l2", hidden_dim=4)
    tables = random_tables(settings, 12, 2)
    tables["entities"][:6] = tables["entities"][0]
    train = np.array(
        [*([k, 0, 6 + k] for k in range(6)), [0, 0, 6], [7, 0, 1], [2, 1, 3]], np.int32
    )
    saved_model("model", settings, tables, {"train": train})
    cli("kgtrain memory build model --output memory --neighbours 2")
    rows = check_targets(partial(key_of, settings, tables), train, count=2)
    assert rows["tail", 0, 4] == ({10: 0}, {6: 0.5, 7: 0.5}, 0)
    assert rows["tail", 1, 2] == ({3: 0}, {}, 0)


def test_a_querys_own_answers_have_no_part_in_its_probabilities(cli):
    settings, tables, splits = kindred_model("model")
    head, relation, _ = splits["train"][0].tolist()
    more = np.array([[head, relation, tail] for tail in range(ENTITIES)], np.int32)
    saved_model("other", settings, tables, {"train": np.vstack([splits["train"], more])})
    for name in ("model", "other"):
        cli(f"kgtrain memory build {name} --output {name}.memory")
    (known, targets, _), (every, none, _) = (
        stored_rows(Path(f"{name}.memory"))["tail", relation, head] for name in ("model", "other")
    )
    assert targets and not none and {e: every[e] for e in known | targets} == known | targets


def test_held_out_triples_and_the_order_of_the_others_change_no_byte(cli):
    settings, tables, splits = kindred_model("model")
    other = {"train": splits["train"][::-1], "valid": splits["test"], "test": splits["valid"][:9]}
    saved_model("other", settings, tables, other)
    write_graph(Path("graph"), other)
    said = cli("kgtrain memory build model --output first").err
    cli("kgtrain memory build other graph --output second")
    assert contents("first") == contents("second")
    assert "train: " in said and "valid: " in said


def test_what_the_model_held_out_of_a_lone_file_stays_out(cli):
    _, _, splits = kindred_model("model")
    write_graph(Path("graph"), {"train": np.vstack([splits["valid"], splits["train"]])})
    assert "150 triples stay out" in cli("kgtrain memory build model graph --output first").err
    cli("kgtrain memory build model --output second")
    assert contents("first") == contents("second")


def test_a_memory_knows_the_held_out_triples_that_its_keys_were_trained_on(cli):
    splits = kindred_splits()
    kindred_model("model", splits={"train": np.vstack([splits["train"], splits["valid"]])})
    said = cli("kgtrain memory build model --output memory", write_graph(Path("graph"))).err
    assert len(np.load("memory/ancestor_triples.npy")) == 150 and "valid: " not in said


def test_coverage_is_the_share_of_answers_that_get_a_vote(cli):
    settings, tables, splits = kindred_model("model")
    said = cli("kgtrain memory build model --output memory --neighbours 3").err
    key, answers = cache(partial(key_of, settings, tables)), answers_of(splits["train"])
    votes = [
        chances_of(key, answers, query, 3)[answer] > 0
        for query, own in answers_of(splits["valid"]).items()
        for answer in own
    ]
    assert f"valid: {np.mean(votes):.0%} of answers" in said and 0.1 < np.mean(votes) < 0.9


def test_a_score_of_ones_own_goes_by_the_entities_vectors(cli):
    def score(heads, relations, tails):
        return (heads * relations + tails).sum(-1)

    model = kgtrain.train(write_graph(Path("graph")), score=score, steps=0, progress=False)
    model.build_memory("memory")
    rows = model.entity_vectors().astype(float)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    check_targets(lambda query: rows[query[2]], np.load("memory/train_triples.npy"))
    assert len(model.predict("e1", "r1", memory="memory", memory_weight=0.5)) == 10


def test_faiss_gives_nearly_the_exact_targets(cli, monkeypatch):
    pytest.importorskip("faiss")
    monkeypatch.setattr(building, "MOST_EXACT", 1000)
    settings, heads = settings_for("DistMult", hidden_dim=16), np.arange(3000)
    train = np.stack([heads, 0 * heads, heads % 50], 1).astype(np.int32)
    saved_model("model", settings, random_tables(settings, 3000, 1), {"train": train})
    line = "kgtrain memory build model --neighbours 10 --output"
    assert "3,000 queries are searched by faiss" in cli(f"{line} rough").err
    assert "faiss" not in cli(f"{line} exact --exact").err
    rough, exact = (stored_rows(Path(name)) for name in ("rough", "exact"))
    overlaps = [
        sum(min(p, (rough[query][0] | rough[query][1]).get(e, 0)) for e, p in (own | rest).items())
        for query, (own, rest, _) in exact.items()
    ]
    assert np.mean(overlaps) > 0.95


def test_a_query_meets_a_bounded_number_of_keys_without_faiss(cli, monkeypatch):
    met, distances = [], datastore._distances
    monkeypatch.setattr(building, "MOST_EXACT", 100)
    monkeypatch.setattr(building, "find_spec", lambda _: None)
    monkeypatch.setattr(datastore, "_distances", lambda *a: met.append(a) or distances(*a))
    settings, heads = settings_for("DistMult"), np.arange(1, 1500)
    train = np.stack([heads, 0 * heads, 0 * heads], 1).astype(np.int32)
    saved_model("model", settings, random_tables(settings, 1500, 1), {"train": train})
    monkeypatch.setattr("kgtrain.api.memory.coverage", lambda *_: (0, 0))
    cli("kgtrain memory build model --output memory")
    assert sum(len(asked) * len(keys) for asked, keys in met) <= 100 * 1500
    rows = stored_rows(Path("memory"))
    assert all(rows["tail", 0, head][0] == pytest.approx({0: 1}) for head in heads)


def test_a_hub_among_the_neighbours_costs_no_more_than_its_best_answers(cli, monkeypatch):
    settings, sizes = settings_for("DistMult"), []
    tables, train = random_tables(settings, 3000, 1), random_triples(60, 20, 1)
    train = np.unique([*train.tolist(), *([0, 0, tail] for tail in range(10, 3000))], axis=0)
    saved_model("model", settings, tables, {"train": train.astype(np.int32)})
    weights = NeighbourWeights.probabilities
    monkeypatch.setattr(
        NeighbourWeights, "probabilities", lambda *a: sizes.append(len(a[0].voters)) or weights(*a)
    )
    monkeypatch.setattr("kgtrain.api.memory.coverage", lambda *_: (0, 0))
    cli("kgtrain memory build model --output memory --temperature 9")
    assert max(sizes) < 300
    key, answers = cache(partial(key_of, settings, tables)), answers_of(train)
    for query, (known, targets, dropped) in stored_rows(Path("memory")).items():
        if query[0] == "tail":
            exact = chances_of(key, answers, query, temperature=9)
            assert known | targets == pytest.approx(
                {e: exact[e] for e in known | targets}, abs=1e-6
            )
            rest = sorted((p for e, p in exact.items() if e not in known), reverse=True)
            assert dropped == pytest.approx(sum(rest[MOST_TARGETS:]), abs=1e-5)


def test_another_graphs_data_is_refused(cli):
    kindred_model("model")
    write_graph(Path("other"), kindred_splits(seed=1))
    assert "not of one graph" in cli.refusal("kgtrain memory build model other --output memory")
    assert "has no entity" in cli.refusal("kgtrain memory build model sample --output memory")
    assert not Path("memory").exists()
