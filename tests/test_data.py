import gzip
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.data import lines, mappings
from kgtrain.data.sources import load_graph
from kgtrain.data.triples import Layout, Weights, read_graph
from kgtrain.errors import KgtrainError

FACTS = [("007", "is", "NA"), ('"null', "1e5", "Łódź 東京"), ("NA", "is", "#007")]
CLEAN = "".join("\t".join(fact) + "\n" for fact in FACTS)


def named(graph, split="train"):
    entities, relations = graph.entities.to_pylist(), graph.relations.to_pylist()
    return [(entities[h], relations[r], entities[t]) for h, r, t in graph.splits[split]]


def read(folder, content, layout=None, name="train.tsv"):
    path = Path(folder, name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_graph({"train": path}, layout or Layout())


names = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1, max_size=6).filter(
    lambda name: name == name.strip()
)


@given(st.lists(st.tuples(names, names, names), max_size=20), st.sampled_from(["\n", "\r\n", "\r"]))
def test_any_names_survive_any_block_boundary(facts, newline):
    facts = [FACTS[0], *facts]
    with tempfile.TemporaryDirectory() as folder, patch.object(lines, "LONGEST_LINE", 23):
        assert named(read(folder, newline.join(map("\t".join, facts)))) == facts


@given(st.integers(0, 30), st.sampled_from(["a\tb", "a\t\tc", "a\tb\tc\td\te", "a\0\tb\tc"]))
def test_a_bad_line_is_named_wherever_it_stands(before, bad):
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(lines, "LONGEST_LINE", 23),
        pytest.raises(KgtrainError, match=rf"train.tsv, line {2 * before + 1}: "),
    ):
        read(folder, "a\tb\tc\n\n" * before + bad + "\na\tb\tc\n")


@given(st.binary(max_size=60), st.booleans())
def test_any_bytes_give_a_graph_or_a_message(content, literal):
    with tempfile.TemporaryDirectory() as folder:
        try:
            graph = read(folder, b"a\tb\tc\n" + content, Layout(literal=literal))
        except KgtrainError as error:
            assert "train.tsv, line " in str(error)
        else:
            assert named(graph)[0] == ("a", "b", "c")


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        "\n\t\t\n" + CLEAN.replace("\n", "\n \n"),
        CLEAN.replace("\t", " \t "),
        CLEAN.replace("\n", "\t\t\n"),
        "head\trelation\ttail\n" + CLEAN,
        "Subject\tObject\tPredicate\n" + "".join(f"{h}\t{t}\t{r}\n" for h, r, t in FACTS),
    ],
    ids=["BOM", "CRLF", "unended", "blank rows", "spaces", "empty columns", "header", "reordered"],
)
def test_a_file_as_people_save_it(tmp_path, content):
    assert named(read(tmp_path, content)) == FACTS


def test_quotes_around_every_name_are_not_part_of_them(tmp_path, caplog):
    quoted = "".join("\t".join('"' + n.replace('"', '""') + '"' for n in f) + "\n" for f in FACTS)
    assert named(read(tmp_path, '"head"\t"relation"\t"tail"\n' + quoted)) == FACTS
    assert named(read(tmp_path, 'a\tborn\t"1990"\n')) == [("a", "born", '"1990"')]
    assert "in quotes, which are kept" in caplog.text
    weighted = read(
        tmp_path, '"a"\t"r"\t"b"\t2\n"a"\t"r"\t"c"\t"3"\n', Layout(weights=Weights.READ)
    )
    assert weighted.weights.tolist() == [2, 3]


def test_gzip(tmp_path):
    packed = gzip.compress(CLEAN.encode())
    assert named(read(tmp_path, packed, name="train.tsv.gz")) == FACTS
    with pytest.raises(KgtrainError, match=r"cannot read .*train\.tsv\.gz"):
        read(tmp_path, packed[:-9], name="train.tsv.gz")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no triples"),
        ("head\trelation\ttail\n", "holds no triples"),
        ("Export\t\t\n" + CLEAN, r"line 1: .*found 1 \(if it is a title"),
        ("a,b,c\n", "line 1: .*',' separates them"),
        ("a\tb\tc\t0.5\n", "line 1: .*--has_edge_importance"),
        ("a\tb\tc\né\tb\tc\n".encode("latin-1"), "line 2: not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1: .*UTF-8"),
        ("a\tb\tc\n" + "x" * (2 * lines.LONGEST_LINE), "line 2: over the limit"),
    ],
    ids=["empty", "only a header", "title", "commas", "weights", "latin-1", "utf-16", "endless"],
)
def test_a_refusal_names_its_cause(tmp_path, content, message):
    with pytest.raises(KgtrainError, match=message):
        read(tmp_path, content)


def test_weights(tmp_path):
    layout = Layout(weights=Weights.READ)
    assert read(tmp_path, "a\tb\tc\t2\na\tb\td\t.5e-1\n", layout).weights == pytest.approx(
        [2, 0.05]
    )
    for bad in ("0", "-1", "nan", "inf", "1e99", "0,5", "heavy"):
        with pytest.raises(KgtrainError, match="line 2: the weight"):
            read(tmp_path, f"a\tb\tc\t2\na\tb\td\t{bad}\n", layout)


def test_dglkes_reading_numbers_heads_first_and_passes_over_surplus_columns(tmp_path):
    graph = read(tmp_path, " x|y |likes|more\nz|x|likes\n", Layout("thr", "|", literal=True))
    assert graph.entities.to_pylist() == ["y ", "x", "z"]
    assert graph.splits["train"].tolist() == [[0, 0, 1], [1, 0, 2]]


@pytest.mark.parametrize("mapping", ["1\tb\n0\ta\n", "a\t0\nb\t1\n"])
def test_ids_with_mappings_in_either_order(tmp_path, mapping):
    (tmp_path / "ids").write_text(mapping)
    path = tmp_path / "train"
    arguments = (tmp_path / "ids",) * 2, {"train": path}, Layout(literal=True)
    path.write_text("0\t1\t1\n")
    assert named(mappings.read_numbered(*arguments)) == [("a", "b", "b")]
    for bad in ("2", "-1", "a", "1.0", "9" * 30):
        path.write_text(f"0\t1\t1\n0\t0\t{bad}\n")
        with pytest.raises(KgtrainError, match="line 2: expected an id from 0 to 1"):
            mappings.read_numbered(*arguments)


def test_a_folder_of_splits(tmp_path):
    (tmp_path / "Train.txt").write_text(CLEAN)
    (tmp_path / "dev.tsv.gz").write_bytes(gzip.compress(b"new\tis\tNA\n"))
    graph = load_graph(str(tmp_path))
    assert list(graph.splits) == ["train", "valid"]
    assert named(graph, "valid") == [("new", "is", "NA")]
    (tmp_path / "train.tsv").write_text(CLEAN)
    with pytest.raises(KgtrainError, match="more than one train file"):
        load_graph(str(tmp_path))


def test_a_file_without_a_header_beside_a_reordered_one_is_ambiguous(tmp_path):
    (tmp_path / "train.tsv").write_text("subject\tobject\tpredicate\na\tb\tr\n")
    (tmp_path / "test.tsv").write_text("b\ta\tr\n")
    with pytest.raises(KgtrainError, match=r"test\.tsv has none"):
        load_graph(str(tmp_path))
    (tmp_path / "train.tsv").write_text("subject\tpredicate\tobject\na\tb\tr\n")
    assert named(load_graph(str(tmp_path)), "test") == [("b", "a", "r")]


def test_the_samples_held_out_triples_are_new():
    triples = np.concatenate(list(load_graph("sample").splits.values()))
    assert len(np.unique(triples, axis=0)) == len(triples) > 8000


def test_a_real_graph(shared):
    graph = load_graph(str(shared / "data/fb15k"))
    sizes = len(graph.entities), len(graph.relations), sum(map(len, graph.splits.values()))
    assert sizes == (14951, 1345, 592213)
