import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.config.reading import METHODS
from kgtrain.core import atomic, files
from kgtrain.core.errors import KgtrainError
from kgtrain.data.graph import Graph, numbered
from kgtrain.data.partition_folder import (
    partition_method,
    read_partition,
    save_partition,
)
from kgtrain.data.partitions import (
    adjacency,
    measure,
    metis_parts,
    partition_by_relation,
    place,
    place_by_tail,
)
from kgtrain.data.sources import load_graph
from kgtrain.dglke import commands
from kgtrain.dglke.partition_files import read_partition_book, save_parts
from kgtrain.storage.shards import Placement
from tests.support import Result, at_call, contents, disk_full, random_triples, write_splits

CUT = "kgtrain partition data --num_parts 3 --output parts"
DGLKE = "--data_path data --dataset toy --format raw_udd_hrt --data_files train.tsv"


def graph_of(triples, entities, relations):
    return Graph(numbered(entities), numbered(relations), {"train": np.array(triples, np.int32)})


@st.composite
def cases(draw):
    """A graph with loops, repeats and unused ids, a number of parts, and a seed."""
    entities, relations = draw(st.integers(1, 30)), draw(st.integers(1, 30))
    ids = (st.integers(0, count - 1) for count in (entities, relations, entities))
    size = draw(st.integers(1, 80))
    triples = draw(st.lists(st.tuples(*ids), min_size=size, max_size=size))
    parts, seed = draw(st.integers(1, min(entities, 7))), draw(st.integers(0, 2**70))
    return graph_of(triples, entities, relations), parts, seed


def communities(count=4, size=100, edges=6000, crossing=0.05):
    random = np.random.default_rng(0)
    triples = random_triples(edges, size, 5)
    sides = random.integers(count, size=(edges, 2))
    sides[:, 1] = np.where(random.random(edges) < crossing, sides[:, 1], sides[:, 0])
    triples[:, ::2] = random.permutation(count * size)[triples[:, ::2] + size * sides]
    return graph_of(triples, count * size, 5)


def numbers(path):
    return [[int(field) for field in line.split("\t")] for line in path.read_text().splitlines()]


@pytest.fixture
def data(cli):
    train, test = np.split(random_triples(220, 40, 4), [200])
    return write_splits(Path("data"), train=train, test=test)


@pytest.fixture
def dglke(data, capsys):
    def run(flags):
        status = 0
        try:
            commands.partition(f"{DGLKE} {flags}".split())
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.mark.parametrize("method", METHODS)
@given(case=cases())
def test_the_report_equals_a_slow_count(method, case):
    graph, parts, seed = case
    triples, placed = graph.splits["train"], place(graph, method, parts, seed)
    entities, relations = (
        Placement(len(names), parts).owners(np.arange(len(names))).tolist()
        for names in (graph.entities, graph.relations)
    )
    if method == "metis":
        entities = placed.entities.tolist()
        edges = [entities[tail] for tail in triples[:, 2]]
    elif method == "random":
        edges = placed.edges.tolist()
        assert np.ptp(np.bincount(edges, minlength=parts)) <= 1
    else:
        edges = partition_by_relation(triples[:, 1], parts, seed).tolist()
        counts = Counter(triples[:, 1])
        for relation, part in zip(triples[:, 1], edges, strict=True):
            if counts[relation] <= len(triples) * min(0.05, 1 / parts):
                relations[relation] = part
    rows = list(zip(triples.tolist(), edges, strict=True))
    report = measure(graph, placed)
    assert (sum(report.entities), sum(report.edges)) == (len(entities), len(triples))
    assert asdict(report) == {
        "entities": [entities.count(part) for part in range(parts)],
        "edges": [edges.count(part) for part in range(parts)],
        "entity_balance": pytest.approx(max(Counter(entities).values()) * parts / len(entities)),
        "edge_balance": pytest.approx(max(Counter(edges).values()) * parts / len(edges)),
        "entity_cut": sum(entities[e] != p for (h, _, t), p in rows for e in (h, t))
        / len(rows)
        / 2,
        "relation_cut": sum(relations[r] != p for (_, r, _), p in rows) / len(rows),
    }
    assert max(report.entities) == -(-len(entities) // parts)


@given(cases())
def test_metis_is_given_a_symmetric_graph_with_weights_and_no_loops(case):
    triples, entities = case[0].splits["train"], len(case[0].entities)
    pairs = Counter(pair for h, _, t in triples if h != t for pair in [(h, t), (t, h)])
    starts, neighbours, weights = adjacency(triples, entities)
    rows = np.repeat(np.arange(entities), np.diff(starts))
    found = zip(zip(rows, neighbours, strict=True), weights, strict=True)
    assert list(found) == sorted(pairs.items())


def test_metis_finds_planted_communities():
    graph = communities()
    metis, random = (measure(graph, place(graph, method, 4, 0)) for method in ("metis", "random"))
    assert metis.entity_cut < 0.03
    assert random.entity_cut == pytest.approx(0.75 / 2, abs=0.02)  # of the heads, and no tails
    assert metis.entity_balance <= 1.03
    assert metis.edge_balance < 1.1


def test_metis_balances_edges_and_entities_when_some_tails_are_popular():
    triples = random_triples(20000, 2000, 1)
    triples[:, 2] = triples[:, 2].astype(np.int64) ** 4 // 2000**3
    graph = graph_of(triples, 2000, 1)
    report = measure(graph, place(graph, "metis", 4, 0))
    assert report.entity_balance <= 1.03
    assert report.edge_balance < 1.2


def test_metis_follows_its_seed():
    triples = random_triples(3000, 500, 1)
    first, again, other = (metis_parts(triples, 500, 4, seed).tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_metis_keeps_its_own_remarks_out_of_the_results(tmp_path):
    write_splits(tmp_path, train=[(head, 0, head % 3) for head in range(60)])
    line = "-m kgtrain partition train.tsv --num_parts 50 --method metis --output parts"
    done = subprocess.run(
        [sys.executable, *line.split()], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert len(done.stdout.splitlines()) == 50 + 4


@given(cases(), st.sampled_from(METHODS), st.booleans())
def test_a_partition_folder_gives_its_graph_back(case, method, weighted):
    graph, parts, seed = case
    train = graph.splits["train"]
    graph = replace(
        graph,
        splits={"train": train, "valid": train[:0], "test": train[::2]},
        weights=np.linspace(1, 2, len(train), dtype=np.float32) if weighted else None,
        parts=place(graph, method, parts, seed).entities if method == "metis" else None,
    )
    with tempfile.TemporaryDirectory() as folder:
        save_partition(Path(folder), graph, {}, {"method": method, "num_parts": parts}, False)
        assert partition_method(Path(folder)) == method
        read = read_partition(Path(folder))
    assert (read.entities, read.relations) == (graph.entities, graph.relations)
    np.testing.assert_equal(
        (read.splits, read.weights, read.parts), (graph.splits, graph.weights, graph.parts)
    )
    assert isinstance(read.splits["train"].base, np.memmap)


@given(cases())
def test_dglke_parts_hold_every_edge_once_with_its_tail(case):
    graph, parts, seed = case
    book = np.random.default_rng(seed).integers(parts, size=len(graph.entities)).astype(np.int16)
    found = []
    with tempfile.TemporaryDirectory() as folder:
        save_parts(Path(folder), graph, place_by_tail(graph, book, parts))
        assert read_partition_book(Path(folder), len(book)).tolist() == book.tolist()
        assert len(list(Path(folder).iterdir())) == parts
        for number in range(parts):
            part = Path(folder, f"partition_{number}")
            assert numbers(part / "partition_book.txt") == book[:, None].tolist()
            assert numbers(part / "relation_count.txt") == [[len(graph.relations)]]
            nodes = [node for (node,) in numbers(part / "local_to_global.txt")]
            triples = [[nodes[h], r, nodes[t]] for h, r, t in numbers(part / "train.txt")]
            assert all(book[tail] == number for _, _, tail in triples)
            owned = np.flatnonzero(book == number)
            assert sorted(nodes) == sorted({*owned, *(head for head, _, _ in triples)})
            found += triples
    assert sorted(found) == sorted(graph.splits["train"].tolist())


@pytest.mark.parametrize("method", METHODS)
def test_the_command_prints_and_records_its_report(cli, data, method):
    result = cli(f"{CUT} --method {method} --seed 5")
    graph, read = load_graph("data"), read_partition(Path("parts"))
    placed = place(graph, method, 3, 5)
    report, index = measure(graph, placed), json.loads(Path("parts/partition.json").read_text())
    assert (index["report"], index["num_parts"], index["seed"]) == (asdict(report), 3, 5)
    assert index["fingerprints"] == read.fingerprints() == graph.fingerprints()
    np.testing.assert_equal(read.parts, placed.entities if method == "metis" else None)
    lines = [line.split() for line in result.out.splitlines()]
    assert lines[3] == ["2", str(report.entities[2]), str(report.edges[2])]
    assert lines[4][-2:] == [f"{report.entity_balance:.3f}", f"{report.edge_balance:.3f}"]
    assert [lines[5][2], lines[6][2]] == [f"{report.entity_cut:.1%}", f"{report.relation_cut:.1%}"]
    assert ("--seed only sets the report" in result.err) == (method != "metis")


def test_a_folder_can_be_cut_again_in_place_and_keeps_its_weights(cli):
    Path("data").write_text("a\tr\tb\t0.5\nb\tr\tc\t2\n")
    assert "--weight_column" in cli.refusal(CUT)
    cli(f"{CUT} --has_edge_importance --method metis")
    again = "kgtrain partition parts --num_parts 2 --output parts --overwrite"
    assert "--has_edge_importance" in cli.refusal(again)
    cli(f"{again} --has_edge_importance")
    graph = read_partition(Path("parts"))
    assert (graph.weights.tolist(), graph.parts) == ([0.5, 2], None)
    assert not Path("parts/entity_parts.npy").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--num_parts 0", "from 1 to 32767"),
        ("--num_parts 32768", "from 1 to 32767"),
        ("--num_parts 41 --method metis", "cannot cut 40 entities into 41 parts"),
        ("--seed -1", "--seed must be at least 0"),
        ("--output data --overwrite", "is not a partition folder"),
        ("--output data/train.tsv --overwrite", "is not a partition folder"),
        ("--output . --overwrite", "current folder"),
    ],
)
def test_a_refused_request_changes_nothing(cli, data, flags, words):
    before = contents(".")
    assert words in cli.refusal(f"{CUT} {flags}")
    assert contents(".") == before


def test_a_missing_pymetis_is_named_before_the_data_is_read(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    assert "pip install pymetis" in cli.refusal(f"{CUT} --method metis")


def test_a_partition_is_replaced_only_on_request_and_only_by_a_whole_one(cli, data):
    cli(CUT)
    before = contents(".")
    assert "--overwrite" in cli.refusal(CUT)
    for failure in [(3, files, "write"), (1, Path, "rename"), (2, Path, "rename")]:
        with at_call(*failure, disk_full), patch.object(atomic, "exchange", lambda *_: False):
            assert "No space" in cli.refusal(f"{CUT} --method metis --overwrite")
        assert contents(".") == before
    Path("parts/notes.txt").write_text("mine")
    assert "notes.txt" in cli.refusal(f"{CUT} --overwrite")


def test_other_paths_are_no_partition_folders(data):
    (data / "partition.json").write_text("another tool's")
    for path in (data, data / "train.tsv", data / "absent"):
        assert partition_method(path) is None
        with pytest.raises(KgtrainError, match="not a partition folder"):
            read_partition(path)


def edit_index(**values):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | values))


def edit_array(change):
    return lambda path: np.save(path, change(np.load(path)))


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("partition.json", edit_index(format_version=2), "upgrade kgtrain"),
        ("partition.json", edit_index(method="spectral"), "spectral"),
        ("partition.json", edit_index(num_parts="3"), "counts"),
        ("partition.json", edit_index(triples={}), "no 'train'"),
        ("partition.json", edit_index(weighted=True), "weights.npy"),
        ("partition.json", lambda path: path.write_text("{"), "partition.json"),
        ("entity_parts.npy", Path.unlink, "entity_parts.npy"),
        ("entity_parts.npy", edit_array(lambda parts: parts + 1), "outside 0 to 2"),
        ("entity_parts.npy", edit_array(lambda parts: parts - 1), "outside 0 to 2"),
        ("entity_parts.npy", edit_array(lambda parts: parts[1:]), "40 int16"),
        ("entity_parts.npy", edit_array(lambda parts: parts.astype(object)), "entity_parts.npy"),
        ("train_triples.npy", edit_array(lambda triples: triples + 1), "holds ids"),
        ("train_triples.npy", edit_array(lambda triples: triples // 2), "not those"),
        ("test_triples.npy", lambda path: path.write_bytes(path.read_bytes()[:-4]), "test_triples"),
    ],
)
def test_a_damaged_folder_is_refused_and_can_be_replaced(cli, data, name, damage, words):
    cli(f"{CUT} --method metis")
    damage(Path("parts", name))
    with pytest.raises(KgtrainError, match=words):
        read_partition(Path("parts"))
    cli(f"{CUT} --overwrite")


def book_in(folder, text):
    (folder / "partition_0").mkdir()
    (folder / "partition_0/partition_book.txt").write_bytes(text)
    return read_partition_book(folder, 3)


@pytest.mark.parametrize("text", [b"0\n12\n1\n", b"\xef\xbb\xbf0\r\n 12 \r\n1", b"0\n12\n1\n\n"])
def test_a_book_is_read(tmp_path, text):
    assert read_partition_book(tmp_path, 3) is None
    book = book_in(tmp_path, text)
    assert (book.tolist(), book.dtype) == ([0, 12, 1], np.int16)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"", "is empty"),
        (b"0\n1\n", "ends at line 2, with parts for 2 of the data's 3"),
        (b"0\n1\n\n0\n1\n", "line 5: more lines than the data's 3"),
        (b"0\n-1\n0\n", "line 2: expected one part"),
        (b"0\n1\n32767\n", "line 3: expected one part"),
        (b"0\n1\n99999999999999999999\n", "line 3: expected one part"),
        (b"0\t1\n1\t0\n2\t0\n", "line 1: expected one part"),
    ],
)
def test_a_bad_book_is_refused_by_line(tmp_path, text, words):
    with pytest.raises(KgtrainError, match=words):
        book_in(tmp_path, text)


def test_dglke_partition_cuts_and_reports_as_kgtrain_does(cli, dglke):
    result = dglke("--num 3")
    assert result.out == cli(f"{CUT} --method metis").out
    book = read_partition_book(Path("data/toy"), 40)
    assert book.tolist() == read_partition(Path("parts")).parts.tolist()


def test_dglke_partition_leaves_no_part_of_an_earlier_cut(dglke):
    books = []
    for flags in ["-k 12", "-k 2 --method random", "-k 2 --method random --seed 1"]:
        assert dglke(flags).status == 0
        books.append(read_partition_book(Path("data/toy"), 40).tolist())
    assert sorted(path.name for path in Path("data/toy").iterdir()) == [
        "partition_0",
        "partition_1",
    ]
    assert books[1] != books[2]
    assert Counter(books[2]) == {0: 20, 1: 20}


def test_dglke_partition_keeps_what_it_cannot_replace(dglke):
    dglke("-k 3")
    before = contents(".")
    with at_call(4, files, "write", disk_full):
        assert "No space" in dglke("-k 2").err
    assert contents(".") == before
    shutil.copy("data/test.tsv", "data/toy/partition_2")
    assert "partition_2 holds test.tsv" in dglke("-k 2").err
    assert contents(".").items() > before.items()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "required: -k/--num-parts"),
        ("-k 0", "--num-parts must be from 1"),
        ("-k 2 --method relation", "--rel_part"),
        ("-k 2 --meth random", "unrecognized"),
        ("-k 2 --gpu 0", "unrecognized"),
        ("-k 2 --dataset a/b", "cannot hold a '/'"),
    ],
)
def test_dglke_partition_refuses(dglke, flags, words):
    result = dglke(flags)
    assert result.status in (1, 2)
    assert words in result.err
    assert not Path("data/toy").exists()


def test_help_imports_nothing_heavy():
    script = "import sys, kgtrain.cli.main, kgtrain.dglke.commands; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "numba", "pyarrow", "pymetis"} & set(loaded)
