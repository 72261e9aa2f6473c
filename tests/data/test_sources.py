"""One graph in every source, and what each source has beside its triples."""

import bz2
import gzip
import io
import json
import lzma
import sqlite3
import sys
import tarfile
import uuid
import zipfile
from contextlib import closing
from datetime import datetime
from pathlib import Path

import duckdb
import networkx as nx
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyoxigraph as rdf
import pytest
import torch

import kgtrain
from kgtrain.config.reading import Reading, Weights
from kgtrain.core.errors import KgtrainError
from kgtrain.data import archives
from kgtrain.data.sources import load_graph
from tests.data.test_formats import described
from tests.support import named, random_triples

HEADER = ["head", "relation", "tail"]
IDS = np.unique(random_triples(60, 12, 3), axis=0)
ENTITIES = [f"http://x/{name}" for name in ("007", "é", "a,b", *map(str, range(9)))]
RELATIONS = [f"http://x/r{k}" for k in range(3)]
FACTS = sorted((ENTITIES[h], RELATIONS[r], ENTITIES[t]) for h, r, t in IDS)
FRAME = pd.DataFrame(FACTS, columns=HEADER)
PARTS = FRAME[:20], FRAME[20:40], FRAME[40:]
TSV = "".join("\t".join(fact) + "\n" for fact in FACTS).encode()
RDFS = "http://www.w3.org/2000/01/rdf-schema#"
PACKINGS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", True),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYSTOW_HOME", str(tmp_path))  # where importing PyKEEN makes its folders


def put(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, pd.DataFrame):
        content.to_parquet(path, index=False)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def folder(name, files):
    for file, content in files.items():
        put(f"{name}/{file}", content)
    return name


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def statements(suffix):
    graph = rdf.NamedNode("http://x/g") if suffix in ("nq", "trig") else None
    quads = [rdf.Quad(*map(rdf.NamedNode, fact), graph) for fact in FACTS]
    return rdf.serialize(quads, format=rdf.RdfFormat.from_extension(suffix))


def workbook(name, **sheets):
    book = openpyxl.Workbook()  # whose first sheet stays empty
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def sqlite(name, **tables):
    with closing(sqlite3.connect(name)) as database:
        for table, frame in tables.items():
            frame.to_sql(table, database, index=False)
    return name


def duck(name, **tables):
    with duckdb.connect(name) as database:
        for table, frame in tables.items():
            database.from_arrow(pa.table(frame)).create(table)
    return name


def zipped(name, files):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for file, content in files.items():
            archive.writestr(file, content)
    return name


def tarred(files):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for file, content in files.items():
            (member := tarfile.TarInfo(file)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return out.getvalue()


def hive():
    pq.write_to_dataset(pa.table(FRAME), "edges", partition_cols=["relation"])
    return "edges"


def openke():
    def counted(rows):
        return f"{len(rows)}\r\n" + "".join(f"{row}\r\n" for row in rows)

    lists = {"entity": ENTITIES, "relation": RELATIONS}
    files = {kind: [f"{n}\t{k}" for k, n in enumerate(own)][::-1] for kind, own in lists.items()}
    files["train"] = [f"{h} {t}\t{r}" for h, r, t in IDS]
    return folder("g", {f"{kind}2id.txt": counted(rows) for kind, rows in files.items()})


def multigraph(as_keys):
    graph = nx.MultiDiGraph()
    for head, relation, tail in FACTS:
        graph.add_edge(head, tail, **{"key" if as_keys else "relation": relation}, since=1)
    return graph


def factory():
    from pykeen.triples import TriplesFactory

    return TriplesFactory.from_labeled_triples(np.array(FACTS), create_inverse_triples=True)


SOURCES = {
    "Spark": lambda: folder(
        "edges.parquet",
        {f"part-0000{k}-{uuid.UUID(int=9**40)}-c000.snappy.parquet": PARTS[k] for k in range(3)}
        | {"_SUCCESS": "", ".part-00000.crc": "x"},
    ),
    "Hugging Face": lambda: folder(
        "set",
        {f"data/train-0000{k}-of-00003.parquet": PARTS[k] for k in range(3)} | {"README.md": ""},
    ),
    "a split's parts": lambda: folder(
        "g",
        {f"train/{k}.csv": PARTS[k].to_csv(index=False) for k in range(3)} | {"train/3.csv": ""},
    ),
    "Hive": hive,
    "a glob": lambda: (
        folder("g", {f"{n}/e.pq": PARTS[k] for k, n in enumerate("abc")}) + "/**/*.pq"
    ),
    **{
        suffix: lambda suffix=suffix: put(f"g.{suffix}", statements(suffix))
        for suffix in ("nt", "nq", "ttl", "trig", "rdf", "jsonld")
    },
    "JSON Lines": lambda: put("g.jsonl", lines(FRAME.to_dict("records"))),
    "JSON lists": lambda: put("g.ndjson", lines(FACTS)),
    "xlsx": lambda: workbook("g.xlsx", facts=[["Export"], [], HEADER, *FACTS]),
    "SQLite": lambda: sqlite("a ?#%.db", **{'a "b"': FRAME}),
    "DuckDB": lambda: duck("g.db", edges=FRAME),
    **{end: lambda end=end: put(f"g.tsv{end}", PACKINGS[end](TSV)) for end in PACKINGS},
    "Turtle in zstd": lambda: put("g.ttl.zst", PACKINGS[".zst"](statements("ttl"))),
    "zip": lambda: zipped("g.zip", {"a/b/train.txt": TSV, "__MACOSX/a/._x": "", "a/README": ""}),
    "a file in a zip": lambda: zipped("g.zip", {"edges.tsv": TSV, "README.txt": "Hello"}),
    "tar": lambda: put("g.tar", tarred({"./train.tsv": TSV})),
    **{
        f"tar{end}": lambda end=end: put(f"g.tar{end}", PACKINGS[end](tarred({"g/train": TSV})))
        for end in PACKINGS
    },
    "OpenKE": openke,
    "KGTK": lambda: put(
        "g.tsv",
        FRAME.set_axis(["node1", "label", "node2"], axis=1).to_csv(sep="\t", index_label="id"),
    ),
    "APOC": lambda: put(
        "g.csv",
        "_id,_labels,name,_start,_type,_end\n"
        + "".join(f'"{name}",:Thing,it,,,\n' for name in ENTITIES)
        + "".join(',,,"{}","{}","{}"\n'.format(*fact) for fact in FACTS),
    ),
    "APOC's JSON": lambda: put(
        "g.json",
        lines({"type": "node", "id": name, "labels": ["Thing"]} for name in ENTITIES * 9)
        + lines(
            {"type": "relationship", "label": r, "start": {"id": h}, "end": {"id": t}}
            for h, r, t in FACTS
        ),
    ),
    "networkx": lambda: multigraph(as_keys=False),
    "networkx's keys": lambda: multigraph(as_keys=True),
    "Polars": lambda: pl.from_pandas(FRAME).cast({"relation": pl.Categorical}),
    "lazy Polars": lambda: pl.from_pandas(FRAME).lazy(),
    "an Arrow stream": lambda: pa.table(FRAME).to_reader(7),
    "one with no names": lambda: pa.table(FRAME).rename_columns([*"012"]).to_reader(7),
    "DuckDB's relation": lambda: duckdb.from_arrow(pa.table(FRAME)),
    "dicts": lambda: [{"object": t, "subject": h, "predicate": r} for h, r, t in FACTS],
    "PyKEEN": factory,
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_gives_the_same_triples(name, caplog):
    assert sorted(named(load_graph(SOURCES[name]()))) == FACTS
    assert not [each for each in caplog.records if each.levelname == "WARNING"]


WIDE = FRAME.set_axis(["drug", "effect", "disease"], axis=1).assign(w=2).iloc[:, ::-1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: folder("g", {"part-1.parquet": WIDE[:9], "part-2.parquet": WIDE[9:].iloc[:, ::-1]}),
        lambda: put("g.jsonl", lines(WIDE.to_dict("records"))),
        lambda: workbook("g.xlsx", a=[[*WIDE.columns], *WIDE.to_numpy().tolist()]),
        lambda: sqlite("g.sqlite", edges=WIDE.assign(picture=b"\xff")),
        lambda: duck("g.duckdb", edges=WIDE),
        lambda: WIDE.to_dict("records"),
        lambda: pl.from_pandas(WIDE),
    ],
)
def test_the_flags_of_columns_hold_for_each(make):
    reading = Reading(columns=["drug", "effect", "disease"], weight_column="w")
    graph = load_graph(make(), reading, Weights.READ)
    assert named(graph) == FACTS and {*graph.weights} == {2}


SPLITS = dict(zip(("train", "valid", "test"), PARTS, strict=True))
TABLES = dict(zip(("Train", "validation", "test"), PARTS, strict=True))


@pytest.mark.parametrize(
    "make",
    [
        lambda: folder(
            "g",
            {"train.parquet": PARTS[0], "dev/1.pq": PARTS[1], "test.parquet/p.pq": PARTS[2]},
        ),
        lambda: folder("g", {f"split={name}/0.parquet": own for name, own in SPLITS.items()}),
        lambda: folder(
            "g", {f"{n}.json": lines(own.to_dict("records")) for n, own in SPLITS.items()}
        ),
        lambda: sqlite("g.db", **TABLES, nodes=FRAME),
        lambda: duck("g.db", **TABLES),
        lambda: workbook("g.xlsx", **{n: own.to_numpy().tolist() for n, own in TABLES.items()}),
        lambda: zipped("g.zip", {f"{n}.csv": own.to_csv(index=False) for n, own in SPLITS.items()}),
        lambda: TABLES,
    ],
)
def test_splits_are_found_by_their_names(make):
    graph = load_graph(make())
    assert [named(graph, split) for split in SPLITS] == [FACTS[:20], FACTS[20:40], FACTS[40:]]


def test_a_plain_file_beats_its_copies_and_a_programs_files_are_no_split():
    files = {"train.tsv": TSV, "train.jsonl": "x", "train/1.csv": "x", "test.json": "{"}
    assert load_graph(folder("g", files | {"test/a.py": "", "dev/notes.txt": "x"})).counts == {
        "train": len(FACTS)
    }


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({"train-00000-of-00002.parquet": FRAME}, "g", "1 train shards, and their names say 2"),
        ({"nodes.parquet": FRAME, "edges.parquet": FRAME}, "g", "has no train file"),
        ({"train.tsv": TSV, "test.tsv": TSV}, "g/*.tsv", "is named like a test split"),
        ({"kg_1.tsv": TSV, "kg_dev2.tsv": TSV}, "g/*.tsv", "is named like a valid split"),
        ({"a/train/0.tsv": TSV, "a/test/0.tsv": TSV}, "g/**/*.tsv", "is named like a test split"),
        ({f"y=1/split={s}/0.pq": FRAME for s in SPLITS}, "g", "is named like a"),
        ({"a/part-0.parquet": FRAME, "a/_delta_log/0.json": ""}, "g/*/*.parquet", "deleted rows"),
        ({"default/train/0.parquet": FRAME}, "g", "give g/default"),
        ({"a.zip": ""}, "g/*.zip", "is an archive: unpack it"),
        ({"a.tsv": TSV}, "g/*.csv", "no file matches"),
        ({"kind=r/part-0.csv": "a,b\n"}, "g", "has no relations, and only in Parquet"),
        ({"part-0.parquet": FRAME, "_delta_log/0.json": ""}, "g", "deleted rows"),
        ({"1.pq": WIDE.iloc[:, 1:], "2.pq": WIDE.iloc[:, :0:-1]}, "g", "the same header"),
        ({"1.csv": "o,p,s\na,b,c\n", "2.csv": "a,b,c\n"}, "g", "give every file a header"),
        ({f"{k}2id.txt": "2\na\t0\n" for k in ("train", "entity", "relation")}, "g", "says 2"),
    ],
)
def test_parts_that_make_no_whole_are_refused(files, source, message):
    folder("g", files)
    with pytest.raises(KgtrainError, match=message):
        load_graph(source)


def test_what_is_not_read_gets_a_note_unless_it_is_hidden(caplog):
    files = {"train/1.tsv": TSV, "train/old/1.tsv": TSV, "train/_temporary/1.tsv": TSV}
    assert load_graph(folder("g", files)).counts == {"train": len(FACTS)}
    assert load_graph("g/train/**/*.tsv").counts == {"train": 2 * len(FACTS)}
    load_graph(sqlite("g.db", train=FRAME, test_triples=FRAME))
    load_graph(folder("h", {"1.tsv": TSV, "2.tsv": b"drug\teffect\tdisease\n" + TSV}))
    notes = [each.message for each in caplog.records if each.levelname == "WARNING"]
    starts = "g/train/old is not read", "g.db/test_triples is not read", "h/2.tsv, line 1 may be a"
    assert all(note.startswith(start) for note, start in zip(notes, starts, strict=True))


def test_parts_come_in_the_order_of_their_numbers_and_their_keys_stay_text():
    graph = load_graph(folder("g", {f"p{k}.tsv": f"a{k}\tr\ta{k + 1}\n" for k in range(12)}))
    assert [fact[0] for fact in named(graph)] == [f"a{k}" for k in range(12)]
    put("h/relation=007/part-0.parquet", pd.DataFrame({"source": ["a"], "target": "b"}))
    assert named(load_graph("h")) == named(load_graph("h/*/*.parquet")) == [("a", "007", "b")]


def test_a_uuid_is_named_as_it_is_written():
    ids = [uuid.UUID(int=number << 70) for number in (1, 2)]
    with duckdb.connect("g.duckdb") as database:
        database.execute("CREATE TABLE e AS SELECT ?::UUID h, 'r' r, ?::UUID t", ids)
        database.execute("COPY e TO 'g.parquet'")
    for source in ("g.duckdb", "g.parquet", [(ids[0], "r", ids[1])]):
        assert named(load_graph(source)) == [(str(ids[0]), "r", str(ids[1]))]


def test_json_keeps_numbers_as_typed_and_sees_a_late_negation():
    row = '{"head": 1.10, "relation": "2020-01-01", "tail": 12345678901234567890123'
    graph = load_graph(put("g.jsonl", f"{row}}}\n" * 150 + f'{row}, "negated": true}}\n'))
    assert named(graph) == [("1.10", "2020-01-01", "12345678901234567890123")] * 150


def test_a_workbooks_cells():
    rows = [[*HEADER, "note"], [7, "on", datetime(2020, 9, 2)], ["007", "is", 7.0, "x"]]
    graph = load_graph(workbook("g.xlsx", a=rows), Reading(columns=HEADER))
    assert named(graph) == [("7", "on", "2020-09-02"), ("007", "is", "7")]
    inset = [[None, *row] for row in [HEADER, *FACTS * 3, [*FACTS[0], None, "a side note"]]]
    assert named(load_graph(workbook("g.xlsx", a=inset))) == [*FACTS * 3, FACTS[0]]
    for row, message in {
        ("a", "b", "#N/A"): "sheet 'a', row 3: the tail is empty",
        ("#N/A",) * 3: "row 3 has only errors",
        ("=A2", "=B2", "=A2"): "row 3 has formulas with no values",
    }.items():
        with pytest.raises(KgtrainError, match=message):
            load_graph(workbook("g.xlsx", a=[HEADER, FACTS[0], row]))


@pytest.mark.parametrize("make", [sqlite, duck])
def test_a_database_is_asked_for_its_table_and_is_only_read(make):
    before = Path(make("g.db", edges=FRAME, other=WIDE)).read_bytes()
    with pytest.raises(KgtrainError, match=r"'edges', 'other': name one .* --table, or .* --query"):
        load_graph("g.db")
    assert named(load_graph("g.db", Reading(table="edges"))) == FACTS
    assert (
        named(load_graph("g.db", Reading(query="SELECT drug, effect, disease FROM other"))) == FACTS
    )
    with pytest.raises(KgtrainError, match="has no table 'edges; DROP TABLE other'"):
        load_graph("g.db", Reading(table="edges; DROP TABLE other"))
    for query in (
        "DELETE FROM edges RETURNING *",
        "SELECT 1; DROP TABLE edges",
        "VACUUM INTO 'copy'",
        "ATTACH 'copy' AS copy",
        "COPY edges TO 'copy'",
    ):
        with pytest.raises(KgtrainError, match="cannot read g"):
            load_graph("g.db", Reading(query=query))
    assert Path("g.db").read_bytes() == before and [*Path().iterdir()] == [Path("g.db")]


@pytest.mark.parametrize(
    ("module", "name", "extra"), [("duckdb", "g.duckdb", "duckdb"), ("openpyxl", "g.xlsx", "excel")]
)
def test_a_missing_library_is_named(monkeypatch, module, name, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(KgtrainError, match=f"needs the package {module}.* {extra} extra"):
        load_graph(put(name, ""))


TURTLE = f"""@prefix : <http://x/> . @prefix rdfs: <{RDFS}> .
:a :near :b, [ :near :b ] ; rdfs:label "Ä"@de, "A"@en-GB, "Other" ; :size 3 ;
   rdfs:comment '''It is\nfirst.''' .
:b rdfs:label "Bé"@fr . :alone rdfs:label "Alone" .
:near rdfs:label "is near" ; rdfs:comment "Close by." .
"""


def test_literals_become_labels_and_texts(caplog):
    graph = load_graph(put("g.ttl", TURTLE))
    assert described(graph, "labels") == {"http://x/a": "A", "http://x/b": "Bé", "_:train0b0": ""}
    assert graph.relation_labels.to_pylist() == ["is near"]
    assert {kind: [own.to_pylist() for own in both] for kind, both in graph.texts.items()} == {
        "entity_text": [["http://x/a"], ["It is first."]],
        "relation_text": [["http://x/near"], ["Close by."]],
    }
    assert "1 triples have a literal for their tail, and are left out" in caplog.text
    assert named(load_graph("g.ttl")) == named(graph)  # the parser names a blank node at random
    turned = load_graph("g.ttl", Reading(columns=[*"31"]))
    assert described(turned, "labels") == described(graph, "labels")
    assert load_graph("g.ttl", Reading(keep_literals=True)).counts == {"train": 12}


def test_blank_nodes_are_shared_only_by_files_of_lines():
    for suffix, count in {"nt": 2, "ttl": 3}.items():
        files = {f"{k}.{suffix}": "_:x <r> <a> .\n" for k in (1, 2)}
        assert len(load_graph(folder(suffix, files)).entities) == count


XML = '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:x="http://x/">'
NODE = '<rdf:Description rdf:about="&x;a"><x:r rdf:resource="&x;b"/></rdf:Description>'
DOCTYPE = '<!DOCTYPE r [<!ENTITY x "http://x/">{}]>'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.rdf", DOCTYPE.format("") + XML + NODE, "as RDF: no element found"),
        ("g.owl", DOCTYPE.format('<!ENTITY y "&x;&x;">') + XML + NODE, "made of several others"),
        ("g.jsonld", '{"@context": "context.json", "@id": "a", "r": {"@id": "b"}}', "not fetched"),
    ],
)
def test_rdf_that_is_refused(name, content, message):
    put("context.json", '{"@context": {"r": "http://x/r"}}')
    with pytest.raises(KgtrainError, match=message):
        load_graph(put(name, content))
    whole = DOCTYPE.format("") + XML + NODE + "</rdf:RDF>"
    whole = '<?xml version="1.0" encoding="ISO-8859-1"?>' + whole.replace(";b", ";é")
    graph = load_graph(put("h.owl", whole.encode("latin-1")), Reading(encoding="latin-1"))
    assert named(graph) == [("http://x/a", "http://x/r", "http://x/é")]


def test_kgtks_literals(caplog):
    rows = ["node1 label node2", "Q1 P31 Q2", "Q1 label 'Eins'@de", r"Q1 label 'It\'s'@en"]
    rows += ['Q2 description "Two"', "Q1 P1 +1.8m", "Q1 P2 ^2020-01-01", 'Q1 P3 "x"', "7 P31 8"]
    graph = load_graph(put("g.tsv", "\n".join(rows).replace(" ", "\t")))
    assert named(graph) == [("Q1", "P31", "Q2"), ("7", "P31", "8")]
    assert described(graph, "labels")["Q1"] == "It's" and graph.texts["entity_text"][1].to_pylist()
    assert "3 triples have a literal" in caplog.text and "quotes" not in caplog.text
    assert load_graph("g.tsv", Reading(keep_literals=True)).counts == {"train": 8}


def test_the_nodes_of_apoc_and_networkx_give_types_and_labels():
    text = "_id,_labels,title,name,_start,_end,_type\n1,:Person:Actor,,Ann,,,\n2,:Film,Up,,,,\n"
    graph = nx.DiGraph([(1, 2, {"type": "IN"})])
    graph.add_nodes_from([(1, {"type": "Person:Actor", "name": "Ann"}), (3, {"name": "Alone"})])
    graph.add_node(2, category=["Film", "Thing"], title="Up")
    rows = [{"type": "node", "id": f"x{k}"} for k in range(120)]
    rows += [
        {"type": "node", "id": 1, "labels": ["Person", "Actor"], "properties": {"name": "Ann"}}
    ]
    rows += [{"type": "node", "id": 2, "labels": ["Film"], "properties": {"title": "Up"}}]
    rows += [{"type": "relationship", "label": "IN", "start": {"id": 1}, "end": {"id": 2}}]
    for source in (put("g.csv", text + ",,,,1,2,IN\n"), put("g.json", lines(rows)), graph):
        assert named(found := load_graph(source)) == [("1", "IN", "2")]
        assert found.types.to_pylist() == ["Person:Actor", "Film"]
        assert found.labels.to_pylist() == ["Ann", "Up"]


def test_networkx_is_asked_about_an_attribute_in_words_and_has_both_directions():
    graph = nx.Graph([("a", "b", {"effect": "r", "weight": 2})])
    with pytest.raises(KgtrainError, match="--columns source effect target"):
        load_graph(graph)
    found = load_graph(graph, Reading(columns=["source", "effect", "target"]), Weights.READ)
    assert named(found) == [("a", "r", "b"), ("b", "r", "a")] and [*found.weights] == [2, 2]
    assert named(load_graph(nx.DiGraph([(0, 1, {"label": 7})]))) == [("0", "7", "1")]
    with pytest.raises(KgtrainError, match="Say which are head"):
        load_graph(nx.MultiDiGraph([(0, 1, "treats", {"type": "directed"})]))
    assert named(load_graph(nx.DiGraph([(0, 1)]))) == [("0", "linked_to", "1")]


def test_pygs_graphs():
    from torch_geometric.data import Data, HeteroData

    heads, kinds, tails = torch.tensor(IDS).long().T
    index, facts = torch.stack([heads, tails]), [(*map(str, row),) for row in IDS]
    node_mask, is_test = torch.ones(15, dtype=bool), torch.arange(len(IDS)) < 5
    graph = load_graph(Data(edge_index=index, edge_type=kinds, num_nodes=15, train_mask=node_mask))
    assert named(graph) == facts and len(graph.entities) == 15
    first, rest = (
        {"edge_index": index[:, own], "edge_type": kinds[own]} for own in (is_test, ~is_test)
    )
    both = {
        f"{s}_{k}": v for s, own in {"test": first, "train": rest}.items() for k, v in own.items()
    }
    for source in (
        Data(edge_index=index, edge_type=kinds, num_nodes=12, test_mask=is_test),
        Data(edge_index=index.flip(0), num_nodes=12, **both),
        {"train": Data(**rest, num_nodes=12), "test": Data(**first, num_nodes=12)},
    ):
        graph = load_graph(source)
        assert (named(graph, "test"), named(graph)) == (facts[:5], facts[5:])
    assert (
        named(load_graph(Data(edge_index=index, edge_reltype=kinds[:, None], num_nodes=12)))
        == facts
    )
    with pytest.raises(KgtrainError, match="before it was split"):
        load_graph(Data(edge_index=index, pos_edge_label_index=index, num_nodes=12))

    source = HeteroData()
    source["a"].num_nodes = source["b"].num_nodes = 12
    for kind in range(3):
        source["a", f"r{kind}", "b"].edge_index = index[:, kinds == kind]
    assert sorted(named(load_graph(source))) == sorted(
        (f"a::{h}", f"r{r}", f"b::{t}") for h, r, t in facts
    )


def test_pykeens_ids_and_splits_are_kept():
    from pykeen.datasets import EagerDataset

    whole = factory()
    train, test = (whole.clone_and_exchange_triples(own) for own in whole.mapped_triples.split(40))
    for source in ({"train": train, "test": test}, EagerDataset(train, test)):
        graph = load_graph(source)
        assert graph.entities.to_pylist() == [*whole.entity_to_id]
        assert graph.splits["test"].tolist() == test.mapped_triples.tolist()


@pytest.mark.parametrize("name", ["../out", "{}/out", "a/../../out", "..\\out", "C:out"])
def test_an_archives_paths_stay_in_its_folder(name, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    files = {"train.tsv": TSV, name.format(tmp_path): b"x"}
    for source in (zipped("g.zip", files), put("g.tar", tarred(files))):
        with pytest.raises(KgtrainError, match="leads out of its folder"):
            load_graph(source)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["g.tar", "g.zip"]


def test_an_archives_links_are_not_followed(tmp_path, caplog):
    with tarfile.open("g.tar", "w") as archive:
        for name, target in {"test.tsv": put("mine.tsv", TSV), "up": ""}.items():
            (link := tarfile.TarInfo(name)).type = tarfile.SYMTYPE
            link.linkname = str(tmp_path / target)
            archive.addfile(link)
        for name in ("train.tsv", "up/out"):
            archive.add("mine.tsv", name)
    assert [*load_graph("g.tar").splits] == ["train"] and not Path("out").exists()
    assert "'test.tsv' is a link" in caplog.text


def test_an_archive_that_unpacks_past_its_limit_is_refused_before_it_is_written(monkeypatch):
    monkeypatch.setattr(archives, "LEAST_LIMIT", 10**5)
    monkeypatch.setattr(archives.shutil, "copyfileobj", lambda *_: pytest.fail("it was written"))
    files, long_header = {"train.tsv": bytes(10**7)}, {"x" * 10**7: b""}
    tars = (
        put(f"{k}.tgz", gzip.compress(tarred(own))) for k, own in enumerate([files, long_header])
    )
    for source in (zipped("g.zip", files), zipped("g.xlsx", files), *tars):
        with pytest.raises(KgtrainError, match="unpacks to more than its limit"):
            load_graph(source)
    monkeypatch.setattr(archives, "MOST_FILES", 2)
    with pytest.raises(KgtrainError, match="limit of 2 files"):
        load_graph(zipped("g.zip", dict.fromkeys("abc", "")))


def test_messages_name_the_archive_and_one_that_is_cut_short_is_refused():
    with pytest.raises(KgtrainError, match=r"^g\.zip/train\.tsv, line 2: expected 3"):
        load_graph(zipped("g.zip", {"train.tsv": "a\tb\tc\na\tb\na\tb\tc\n"}))
    whole = tarred({"train.tsv": TSV, "test.tsv": TSV})
    second = whole.index(b"test.tsv")
    for name, content in {
        "g.tgz": gzip.compress(whole)[:-9],
        "a.tar": whole[:700],
        "b.tar": whole[: second + 100],
        "c.tar": whole[:second],
    }.items():
        with pytest.raises(KgtrainError, match=name):
            load_graph(put(name, content))


def test_labels_and_texts_go_through_split_a_model_and_its_answers(cli, monkeypatch):
    text = statements("nt").decode() + f'<{RELATIONS[0]}> <{RDFS}label> "is near" .\n'
    zipped("g.zip", {"train.nt": text, "entity_text.tsv": f"{ENTITIES[0]}\tA spy\n"})
    cli("kgtrain split g.zip --output data")
    assert "A spy" in Path("data/entity_text.tsv").read_text()
    cli("kgtrain partition data --num_parts 2 --output parts")
    cli("kgtrain train parts --steps 4 --output run")
    head, _, tail = next(fact for fact in FACTS if fact[1] == RELATIONS[0])
    rows = kgtrain.load("run").predict(head, None, tail, include_known=True)
    assert {row["name"]: row["label"] for row in rows}[RELATIONS[0]] == "is near"
    assert "('is near')" in cli.refusal(f"kgtrain predict run --head {head} --relation is_near")
    put("labels.csv", f"relation,label\n{RELATIONS[1]},likes\n")
    cli("kgtrain export run --output vectors --relation_labels labels.csv")
    assert "likes" in pq.read_table("vectors/relation_vectors.parquet")["label"].to_pylist()
    assert "is near(X, " in cli(f"kgtrain rules run --relation {RELATIONS[0]}").out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    said = cli(f"kgtrain predict run --head {head} --relation {RELATIONS[1]} --explain").out
    assert "-[is near]-" in said and f"-[{RELATIONS[0]}]-" not in said


@pytest.mark.parametrize("name", ["a glob", "zip", "ttl", "SQLite"])
def test_a_run_checks_its_data_when_it_resumes(cli, name):
    cli("kgtrain train --steps 4 --output run", source := SOURCES[name]())
    assert "own copy" not in cli("kgtrain train --resume run --steps 8").err
    ranked = json.loads(cli("kgtrain eval run --split train --json", source).out)
    assert ranked["queries"] == 2 * len(FACTS)
