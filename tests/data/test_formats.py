"""Every form of a graph reads as the same graph, and the public layouts as they are meant."""

import csv
import gzip
import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.config.reading import Reading, Weights
from kgtrain.core.errors import KgtrainError
from kgtrain.data.edges import has_dgl
from kgtrain.data.sources import load_graph
from tests.data.test_data import names as any_names
from tests.support import named

HEADER = ("head", "relation", "tail")
TRICKY = [
    "007",
    "NA",
    "null",
    "1e5",
    '"',
    '"a"',
    "a,b;c|d",
    "'",
    "=1+1",
    "\\",
    "#",
    "Łódź 東京",
    "<a>",
]
names = st.sampled_from(TRICKY) | any_names
graphs = st.lists(st.tuples(names, names, names).filter(HEADER.__ne__), min_size=1, max_size=12)


def delimited(rows, delimiter, **dialect):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **dialect).writerows(rows)
    return text.getvalue()


def iri(name):
    return "<" + "".join(c if c.isalnum() else f"\\U{ord(c):08X}" for c in name) + ">"


def forms(facts, folder):
    """(source, flags)."""

    def file(name, content, encoding="utf-8"):
        content = content.encode(encoding)
        Path(folder, name).write_bytes(gzip.compress(content) if ".gz" in name else content)
        return Path(folder, name)

    headed, raw = [HEADER, *facts], "".join("\t".join(fact) + "\n" for fact in facts)
    yield file("a.tsv", "head\trelation\ttail\n" + raw), {}
    yield file("a.tsv.gz", raw), {"delimiter": "\t", "header": False, "quoted": False}
    for mark in ",;|":
        yield file("a.csv", delimited(headed, mark)), {}
        yield file("a.csv.gz", delimited(facts, mark, quoting=csv.QUOTE_ALL)), {"header": False}
        yield file("a.csv", "Title\n\n" + delimited(headed, mark), "utf-8-sig"), {}
    yield file("a.txt", delimited(headed, "\t", quoting=csv.QUOTE_ALL)), {}
    yield file("a.csv", delimited(headed, ","), "utf-16"), {"encoding": "utf-16"}
    wide = [("n", t, "x\ny", h, r) for h, r, t in headed]
    yield file("a.csv", delimited(wide, ",")), {"columns": HEADER}
    for name, gap in [("a.nt", " "), ("a.nt.gz", "\t ")]:
        yield file(name, "".join(gap.join([*map(iri, fact), ".\n"]) for fact in facts)), {}
    frame = pd.DataFrame(facts, columns=HEADER)
    pyarrow.parquet.write_table(table := pa.table(frame), path := Path(folder, "a.parquet"))
    for source in (path, table, frame, frame.astype("category"), frame[[*HEADER[::-1]]]):
        yield source, {}
    yield frame[[*HEADER[::-1]]].itertuples(index=False), {}
    frame.set_axis([*"abc"], axis=1).set_index("a").to_parquet(path)
    yield path, {}
    for source in (
        facts,
        iter(facts),
        np.array(facts),
        np.array(facts, object),
        pd.DataFrame(facts),
    ):
        yield source, {"header": False}


@given(graphs)
def test_a_graph_in_every_form_reads_back_the_same(facts):
    entities = [*dict.fromkeys(name for head, _, tail in facts for name in (head, tail))]
    with tempfile.TemporaryDirectory() as folder:
        for source, flags in forms(facts, folder):
            graph = load_graph(source, Reading(**flags))
            assert (named(graph), graph.entities.to_pylist()) == (facts, entities), source


@pytest.fixture
def dgl(monkeypatch):
    if not has_dgl():
        pytest.skip("DGL is not installed")
    monkeypatch.setenv("DGLBACKEND", "pytorch")
    return pytest.importorskip("dgl")


@pytest.mark.skipif(not has_dgl(), reason="DGL is not installed")
@given(st.lists(st.tuples(*[st.integers(0, 5)] * 3), min_size=1, max_size=12))
def test_a_dgl_graph_reads_as_its_ids_do(facts):
    from kgtrain.data.dgl_edges import dgl

    heads, relations, tails = torch.tensor(facts).T
    source = dgl.graph((heads, tails), num_nodes=7)
    source.edata["etype"] = relations
    graph = load_graph(source)
    assert named(graph) == named(load_graph(np.array(facts))) == [(*map(str, f),) for f in facts]
    assert graph.entities.to_pylist() == [*"0123456"]
    edges = {
        ("a", f"r{r}", "b"): (heads[relations == r], tails[relations == r])
        for r in relations.tolist()
    }
    typed = [(f"a::{h}", f"r{r}", f"b::{t}") for h, r, t in facts]
    assert sorted(named(load_graph(dgl.heterograph(edges)))) == sorted(typed)


def test_a_dgl_graph_keeps_its_types_masks_and_weights(dgl):
    edges = {
        ("drug", "binds", "gene"): ([0, 1, 1], [0, 0, 1]),
        ("gene", "binds", "gene"): ([0], [1]),
    }
    source = dgl.heterograph(edges)
    source.edges[("drug", "binds", "gene")].data["test_mask"] = torch.tensor([False, True, False])
    with pytest.raises(KgtrainError, match=r"edata\['w'\] must hold a weight"):
        load_graph(source, Reading(weight_column="w"), Weights.READ)
    for kind, weights in zip(edges, ([1.0, 2, 3], [4.0]), strict=True):
        source.edges[kind].data["w"] = torch.tensor(weights)
    graph = load_graph(source, Reading(weight_column="w"), Weights.READ)
    assert named(graph, "test") == [("drug::1", "drug:binds:gene", "gene::0")]
    assert graph.weights.tolist() == [1, 3, 4]
    assert graph.types.to_pylist() == ["drug", "drug", "gene", "gene"]


def test_ntriples(tmp_path, caplog):
    (path := tmp_path / "a.nt").write_text(
        "# A comment\n<http://x/a><http://x/p>_:b1. # another\n"
        '_:b1 <http://x/p> "a \\"b\\" ."@en .\n'
        '<http://x/\\u00e9> <http://x/p> "1"^^<http://x/int> .\n'
    )
    assert named(load_graph(path)) == [("http://x/a", "http://x/p", "_:b1")]
    assert "2 triples have a literal" in caplog.text
    assert [fact[::2] for fact in named(load_graph(path, Reading(keep_literals=True)))] == [
        ("http://x/a", "_:b1"),
        ("_:b1", '"a \\"b\\" ."@en'),
        ("http://x/é", '"1"^^<http://x/int>'),
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame({"h": ["a", None], "r": "b", "t": "c"}), "row 1: the head is empty .*pandas"),
        (pd.DataFrame({"h": [1.5], "r": "b", "t": "c"}), "neither text nor whole numbers"),
        (pd.DataFrame({"drug": ["a"], "disease": "b", "relation": "c"}), "drug relation disease"),
        (pd.DataFrame({"u": ["a"], "v": "b", "combined_score": 1}), "--columns u v;"),
        (pd.DataFrame({"a": [1], "b": 2, "c": 3}).itertuples(), r"\(1\) 'Index'.*--columns a b c"),
        ([("a", "b"), ("a", "b", "c"), ("a", "b", "c")], "row 0: expected 3 fields"),
        (
            pd.DataFrame({"h": ["a"], "r": "b", "t": "c", "year": 1}),
            r"\(4\) 'year'.*--columns h r t",
        ),
        ([("a", "b", "c"), ("a", "b", "c"), ("a", "b")], "row 2: expected 3 fields, found 2"),
        (["abc"], "row 0: expected a tuple"),
        ([], "is empty"),
        (np.zeros((3, 50), int), "has 50 columns"),
        (np.zeros(3), "shape"),
        ({"head": ["a"], "tail": ["b"]}, "a dict of data"),
        (7, "of type int"),
    ],
)
def test_a_refused_object_is_explained(data, message):
    with pytest.raises(KgtrainError, match=message):
        load_graph(data)


def test_numbers_in_a_table_are_names_and_an_int_counts_columns_from_zero():
    frame = pd.DataFrame({"n": 0, "a": [7, "007"], "b": [1.0, 2.0], "c": [2**60, 0]})
    facts = [("7", "1", str(2**60)), ("007", "2", "0")]
    for columns in ([1, 2, 3], ["2", "3", "4"], ["a", "b", "c"]):
        assert named(load_graph(frame, Reading(columns=columns))) == facts


def test_a_whole_float_is_the_same_name_in_a_list():
    assert named(load_graph([(7.0, "r", 8)])) == [("7", "r", "8")]


def test_a_triple_that_pandas_took_for_a_header_is_missed(caplog):
    load_graph(pd.read_csv(io.StringIO("a,likes,b\nb,likes,a\n")))
    assert "looks like a triple" in caplog.text


def load(folder, name, text, **reading):
    content = text.encode()
    (folder / name).write_bytes(gzip.compress(content) if ".gz" in name else content)
    return load_graph(folder / name, Reading(**reading))


def described(graph, what):
    return dict(zip(graph.entities.to_pylist(), getattr(graph, what).to_pylist(), strict=True))


PRIMEKG = """\
relation,display_relation,x_index,x_id,x_type,x_name,x_source,y_index,y_id,y_type,y_name,y_source
disease_protein,associated with,0,9796,gene/protein,PHYHIP,NCBI,1,9796,disease,"flu, mild",MONDO
disease_protein,associated with,1,9796,disease,"flu, mild",MONDO,0,9796,gene/protein,PHYHIP,NCBI
"""


def test_primekg(tmp_path):
    gene, disease = "gene/protein::9796", "disease::9796"
    graph = load(tmp_path, "kg.csv", PRIMEKG)
    assert named(graph) == [(gene, "disease_protein", disease), (disease, "disease_protein", gene)]
    assert described(graph, "labels") == {gene: "PHYHIP", disease: "flu, mild"}
    assert described(graph, "types") == {gene: "gene/protein", disease: "disease"}
    graph = load(tmp_path, "kg.csv", PRIMEKG, columns=["y_id", "display_relation", "x_id"])
    assert named(graph)[0] == (disease, "associated with", gene)
    graph = load(tmp_path, "kg.csv", PRIMEKG, columns=["x_index", "relation", "y_index"])
    assert described(graph, "types") == {"0": "gene/protein", "1": "disease"}


def test_kgx(tmp_path, caplog):
    rows = ["id subject predicate object relation negated", "1 A:1 treats B:1 RO:1 "]
    rows += ["2 A:1 treats B:2 RO:1 True", "3 A:2 causes B:1 RO:2 false"]
    text = "".join(row.replace(" ", "\t") + "\n" for row in rows)
    for flags in ({}, {"columns": ["2", "3", "4"]}):
        graph = load(tmp_path, "edges.tsv", text, **flags)
        assert named(graph) == [("A:1", "treats", "B:1"), ("A:2", "causes", "B:1")]
    assert "1 rows are negated" in caplog.text
    assert len(named(load(tmp_path, "edges.tsv", text, negated_column=""))) == 3
    with pytest.raises(KgtrainError, match="line 3: whether it is negated"):
        load(tmp_path, "edges.tsv", text.replace("True", "perhaps"))


def test_hetionet(tmp_path):
    text = "source\tmetaedge\ttarget\nGene::9021\tGpBP\tBiological Process::GO:0071357\n"
    nodes = tmp_path / "nodes.tsv"
    nodes.write_text("id\tname\tkind\nGene::9021\tSOCS3\tGene\nGene::1\tA1BG\tGene\n")
    graph = load(tmp_path, "edges.sif.gz", text, type_separator="::", entity_labels=str(nodes))
    assert named(graph) == [("Gene::9021", "GpBP", "Biological Process::GO:0071357")]
    assert graph.types.to_pylist() == ["Gene", "Biological Process"]
    assert graph.labels.to_pylist() == ["SOCS3", ""]
    graph = load(tmp_path, "edges.sif.gz", text, entity_types=str(nodes))
    assert graph.types.to_pylist() == ["Gene", ""]


def test_neo4j(tmp_path):
    text = ":START_ID(Movie)|:END_ID(Genre)|:TYPE|note:string\n1|1|IN_GENRE|a, b\n"
    graph = load(tmp_path, "rels.csv", text)
    assert named(graph) == [("Movie::1", "IN_GENRE", "Genre::1")]
    assert graph.types.to_pylist() == ["Movie", "Genre"]
    assert named(load(tmp_path, "a.csv", ":START_ID,:END_ID,:TYPE\n1,2,R\n")) == [("1", "R", "2")]


@pytest.mark.parametrize(
    "text",
    ["1\t2\n2\t1\n", "target,source\n2,1\n1,2\n", "# Graph\n# FromNodeId\tToNodeId\n1\t2\n2\t1\n"],
)
def test_an_edge_list(tmp_path, text):
    assert named(load(tmp_path, "a.txt", text)) == [
        ("1", "linked_to", "2"),
        ("2", "linked_to", "1"),
    ]


def test_an_id_with_two_types_is_refused_unless_ids_are_scoped(tmp_path):
    text, flags = "h,r,t,a,b\n1,r,2,x,y\n3,r,1,x,y\n", {"type_columns": ["a", "b"]}
    with pytest.raises(KgtrainError, match=r"line 3: the tail has had another type.*--scoped_ids"):
        load(tmp_path, "a.csv", text, **flags)
    graph = load(tmp_path, "a.csv", text, scoped_ids=True, **flags)
    assert described(graph, "types") == {"x::1": "x", "y::2": "y", "x::3": "x", "y::1": "y"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,x\na,y\n", "gives 'a' two types"),
        ("z,x\n", "names none"),
        ("a,x,y\n", "two columns"),
        ("a x\n", "for the triples alone"),
    ],
)
def test_a_file_of_types_that_cannot_be_used(tmp_path, text, message):
    (tmp_path / "types.csv").write_text(text)
    with pytest.raises(KgtrainError, match=message):
        load_graph([("a", "r", "b")], Reading(entity_types=str(tmp_path / "types.csv")))
