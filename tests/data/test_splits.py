"""`kgtrain split`, the validation cut, and `kgtrain stats`."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.config.reading import Reading, Weights
from kgtrain.data.graph import Graph, numbered
from kgtrain.data.holdout import cut_validation, held_out, with_ancestor
from kgtrain.data.known import find_inverses
from kgtrain.data.sources import load_graph
from kgtrain.data.writing import write_data_folder
from tests.data.test_formats import graphs, names
from tests.support import contents, named, random_triples, write_splits


def mirrored(size, entities):
    """Relation 0 is listed both ways, 3 is the inverse of 1, and 2 has duplicates."""
    triples = random_triples(size, entities, 3, seed=size)
    both, one, twice = (triples[triples[:, 1] == relation] for relation in range(3))
    inverse = one[:, ::-1] + [0, 2, 0]
    return np.concatenate([triples, both[:, ::-1], inverse, twice]).astype(np.int32)


def fact(head, relation, tail):
    """The same for triples of `mirrored` that give each other away."""
    return min(head, tail), {3: 1}.get(relation, relation), max(head, tail)


@given(st.integers(1, 300), st.integers(1, 100), st.integers(1, 60), st.integers(0, 3))
def test_held_out_triples_take_their_mirrors_along_and_leave_every_name(size, entities, n, seed):
    triples = mirrored(size, entities)
    graph = Graph(numbered(entities), numbered(4), {"train": triples})
    held = held_out(graph, {"valid": n + len(triples) // 20, "test": n}, seed)
    gone = np.concatenate([*held.values()])
    train = np.delete(triples, gone, axis=0)
    assert len({*gone}) == len(gone)
    assert {*train[:, ::2].flat} == {*triples[:, ::2].flat} and {*train[:, 1]} == {*triples[:, 1]}
    parts = [train, *(triples[at] for at in held.values())]
    for ours, theirs in combinations(parts, 2):
        assert not {*map(tuple, ours)} & {*map(tuple, theirs)}
        assert not {fact(*t) for t in ours if t[0] != t[2]} & {fact(*t) for t in theirs}


def test_the_validation_cut_of_a_large_graph_keeps_mirrors_together():
    triples = mirrored(150_000, 20_000)  # more than it tries, and than one block
    cut = cut_validation(Graph(numbered(20_000), numbered(4), {"train": triples}), 100)
    train, valid = ({fact(*t) for t in cut.splits[s].tolist()} for s in ("train", "valid"))
    assert 5000 <= len(np.unique(cut.splits["valid"], axis=0)) < 5010 and not train & valid


@given(st.integers(0, 60), st.integers(1, 5), st.integers(1, 4))
def test_inverses_are_those_of_the_definition(size, entities, relations):
    triples = random_triples(size, entities, relations, seed=size)
    pairs = [{(h, t) for h, r, t in triples if r == k and h != t} for k in range(relations)]
    expected = {
        (r, i): count / len(ours)
        for r, ours in enumerate(pairs)
        for i, theirs in enumerate(pairs)
        if (count := sum((t, h) in theirs for h, t in ours))
        and count >= 0.8 * (max if count < 10 else min)(len(ours), len(theirs))
    }
    assert {(r, i): share for r, i, share in zip(*find_inverses(triples), strict=True)} == expected


def test_a_relation_that_mirrors_a_part_of_another_stays_with_it(cli):
    pairs = np.unique(random_triples(600, 100, 1), axis=0)
    parents = pairs[:, ::-1] + np.outer(1 + np.arange(len(pairs)) % 2, [0, 1, 0])
    write_splits(Path("g"), train=np.concatenate([pairs, parents]))  # child, father and mother
    cli("kgtrain split g --output a")
    train, test = (
        {(*line.split()[::2], "r0" in line) for line in lines_of("a")[split]}
        for split in ("train", "test")
    )
    assert len(test) > 100 and not any((t, h, not is_child) in train for h, t, is_child in test)


@given(graphs, names | st.just("a\tb"), st.booleans())
def test_a_written_folder_reads_back_with_no_flags(facts, label, is_weighted):
    graph = load_graph({"train": facts, "test": facts[::-1]}, Reading(header=False))
    texts = pa.array([label] * len(graph.entities), pa.large_string())
    graph = replace(graph, types=texts, labels=texts)
    weights = dict.fromkeys(graph.splits, np.float32(0.1) * np.ones(len(facts), np.float32))
    with tempfile.TemporaryDirectory() as folder:
        write_data_folder(Path(folder), graph, weights if is_weighted else {})
        read = load_graph(folder, weights=Weights.READ if is_weighted else Weights.REFUSED)
    assert (named(read), named(read, "test")) == (facts, facts[::-1])
    assert read.types == read.labels == texts
    assert not is_weighted or (read.weights == weights["train"]).all()


def lines_of(folder):
    return {path.stem: path.read_text().splitlines() for path in Path(folder).glob("*.tsv")}


def test_split(cli):
    write_splits(Path("g"), train=mirrored(2000, 300))
    out = cli("kgtrain split g/train.tsv --output a --test_size 0.2 --valid_size 100").out
    parts = lines_of("a")
    assert Counter(sum(parts.values(), [])) == Counter(lines_of("g")["train"])  # noqa: RUF017
    share = 0.2 * len({*lines_of("g")["train"]})
    assert abs(len({*parts["test"]}) - share) < 5 and 100 <= len({*parts["valid"]}) < 106
    assert out.split()[::2] == ["train", "valid", "test"]
    test = json.loads(cli("kgtrain stats a --json").out)["splits"]["test"]
    assert not test["also_in_train"] + test["reversed_in_train"] + test["with_unseen_names"]

    cli("kgtrain split g/train.tsv --output b --test_size 0.2 --valid_size 100")
    assert contents("a") == contents("b")
    assert "--overwrite" in cli.refusal("kgtrain split g/train.tsv --output b --seed 1")
    cli("kgtrain split g/train.tsv --output b --seed 1 --test_size 0.2 --valid_size 0 --overwrite")
    assert lines_of("b").keys() == {"train", "test"} and lines_of("b")["test"] != parts["test"]
    assert "is to be read" in cli.refusal("kgtrain split g/train.tsv --output g --overwrite")


def test_split_holds_out_chosen_relations_with_their_inverses(cli):
    write_splits(Path("g"), train=(triples := mirrored(2000, 300)))
    cli("kgtrain split g --output a --eval_relations r2")
    test = lines_of("a")["test"]
    assert {line.split()[1] for line in test} == {"r2"}
    assert abs(len(test) - np.sum(triples[:, 1] == 2) / 10) < 5
    assert (
        "of inverse relations go with" in cli("kgtrain split g --output b --eval_relations r1").err
    )
    assert {line.split()[1] for line in lines_of("b")["test"]} == {"r1", "r3"}
    assert "no relation 'r22'; the nearest is 'r2'" in cli.refusal(
        "kgtrain split g --output c --eval_relations r22"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "too few triples can be held out"),
        ("--test_size 0.5 --valid_size 0.5", "ask for 20 of 20"),
        ("--test_size 1.5", "a share below 1 or a whole number"),
        ("--test_size nan", "a share below 1 or a whole number"),
    ],
)
def test_a_split_that_cannot_be_made_writes_nothing(cli, flags, message):
    write_splits(Path("g"), train=[(2 * k, 0, 2 * k + 1) for k in range(20)])
    assert message in cli.refusal(f"kgtrain split g --output a {flags}")
    assert not Path("a").exists()


def test_stats(cli):
    pairs = [(k, k + 1) for k in range(5)]
    train = [(h, 0, t) for h, t in pairs] + [(t, 1, h) for h, t in pairs[:4]] + [(0, 2, 0)] * 2
    write_splits(Path("g"), train=train, valid=[(0, 2, 9)], test=[(5, 1, 4), (0, 0, 1), (0, 2, 9)])
    found = json.loads(cli("kgtrain stats g --json").out)
    assert (found["entities"], found["relations"]) == (7, 3)
    assert found["splits"]["train"] == {"triples": 11, "duplicates": 1, "loops": 2}
    assert found["splits"]["test"] == {
        **{"triples": 3, "duplicates": 0, "loops": 0, "also_in_train": 1, "also_in_valid": 1},
        **{"unseen_entities": 1, "with_unseen_names": 1, "reversed_in_train": 2},
    }
    assert found["degrees"] == dict(min=1, median=4, mean=3.7, p99=6, max=6, largest="e0")  # noqa: C408
    assert found["inverses"][1] == {
        "relation": "r1",
        "inverse": "r0",
        "share": 1,
        "test_triples": 1,
    }
    assert "67% of the test triples can be answered" in cli("kgtrain stats g").out


def test_stats_prints_names_that_the_terminal_lacks(tmp_path):
    (tmp_path / "a.tsv").write_text("東京\tr\tb\n", "utf-8")
    line = [sys.executable, "-m", "kgtrain", "stats", tmp_path / "a.tsv"]
    out = subprocess.check_output(line, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"\u6771\u4eac" in out


def test_stats_finds_the_known_leak_of_wn18(cli, shared):
    assert "94% of the test triples" in cli("kgtrain stats", shared / "data/wn18").out


def test_a_run_points_out_a_test_split_that_mirrors_its_training(cli):
    triples = np.unique(random_triples(300, 100, 2), axis=0)
    triples = triples[triples[:, 0] < triples[:, 2]]
    write_splits(Path("g"), train=triples, test=triples[:50, ::-1])
    err = cli("kgtrain train g --output run --steps 1").err
    assert "50 of the 50 test triples are training triples reversed" in err


def test_a_graph_keeps_the_facts_of_each_of_its_ancestors():
    def graph(*tails):
        triples = np.array([(0, 0, tail) for tail in tails], np.int32)
        return Graph(numbered(5), numbered(1), {"train": triples} if tails else {})

    grown = graph(1)
    for earlier in (graph(), graph(1, 2), graph(1, 2, 3)):
        grown = with_ancestor(grown, earlier)
    assert grown.ancestors[:, 2].tolist() == [2, 3] and grown.has_unknown_ancestor
