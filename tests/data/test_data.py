"""Files as people save them, and what is said of those that cannot be read."""

import bz2
import gzip
import io
import lzma
import os
import tempfile
import threading
import zipfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.config.reading import Reading, Weights
from kgtrain.core.errors import KgtrainError
from kgtrain.data import mappings, text_files
from kgtrain.data.mappings import TripleLayout, read_dglke
from kgtrain.data.sources import load_graph
from tests.support import named

FACTS = [("007", "is", "NA"), ('"null', "1e5", "Łódź 東京"), ("NA", "is", "#007")]
CLEAN = "".join("\t".join(fact) + "\n" for fact in FACTS)
CSV = '007,is,NA\n"""null",1e5,Łódź 東京\nNA,is,#007\n'
RING = "".join(f"e{k % 40}\tr{k % 3}\te{(k + 1) % 40}\n" for k in range(120))


def write(folder, content, name="train.tsv"):
    path = Path(folder, name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(folder, content, name="train.tsv", weights=Weights.REFUSED, **reading):
    return load_graph(write(folder, content, name), Reading(**reading), weights)


def workbook():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return packed.getvalue()


letters = st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff")
names = st.text(letters, min_size=1, max_size=6).filter(lambda name: name == name.strip())


@given(st.lists(st.tuples(names, names, names), max_size=20), st.sampled_from(["\n", "\r\n", "\r"]))
def test_any_names_survive_any_block_boundary(facts, newline):
    facts = [FACTS[0], *facts]
    with tempfile.TemporaryDirectory() as folder, patch.object(text_files, "LONGEST_LINE", 23):
        content = newline.join(map("\t".join, facts))
        assert named(read(folder, content, header=False)) == facts


@given(st.integers(0, 30), st.sampled_from(["a\tb", "a\t\tc", "a\tb\tc\td\te", "a\0\tb\tc"]))
def test_a_bad_line_is_named_wherever_it_stands(before, bad):
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(text_files, "LONGEST_LINE", 23),
        pytest.raises(KgtrainError, match=rf"train.tsv, line {2 * before + 1}\b"),
    ):
        read(folder, "a\tb\tc\n\n" * before + bad + "\na\tb\tc\n")


@given(
    st.binary(max_size=60) | st.text('ab",;\t \n', max_size=40).map(str.encode),
    st.sampled_from(["\t", ",", None]),
)
def test_any_bytes_give_a_graph_or_a_message(content, mark):
    with tempfile.TemporaryDirectory() as folder:
        path = write(folder, f"a{mark}b{mark}c\n".replace("None", "\t").encode() * 25 + content)
        try:
            graph = load_graph(path) if mark else read_dglke({"train": path}, TripleLayout())
        except KgtrainError as error:
            assert "train.tsv, line " in str(error)
        else:
            assert named(graph)[:25] == [("a", "b", "c")] * 25


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("\ufeff" + CLEAN, id="BOM"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(CLEAN.rstrip(), id="unended"),
        pytest.param("\n\t\t\n" + CLEAN.replace("\n", "\n \n"), id="blank rows"),
        pytest.param(",,\n" + CSV.replace("\n", '\n"",,\n'), id="empty cells"),
        pytest.param(CLEAN.replace("\t", " \t\xa0"), id="spaces"),
        pytest.param(CSV.replace(",", " , "), id="spaces by quotes"),
        pytest.param(CLEAN.replace("\n", "\t\t\n"), id="empty columns"),
        pytest.param("head\trelation\ttail\n" + CLEAN, id="header"),
        pytest.param("Export, May\n\nSource ID,Edge type,Target ID\n" + CSV, id="title"),
        pytest.param("sep=;\ns;p;o\n" + CSV.replace(",", ";"), id="semicolons"),
        pytest.param("h,r,t\n" + CSV.replace("\nNA", "\nh,r,t\nNA"), id="joined files"),
        pytest.param("\ufeff" + CLEAN.replace("\nNA", "\n\ufeffNA"), id="joined BOMs"),
        pytest.param(
            "Subject\tObject\tPredicate\n" + "".join(f"{h}\t{t}\t{r}\n" for h, r, t in FACTS),
            id="reordered",
        ),
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    assert named(read(tmp_path, content)) == FACTS


@pytest.mark.parametrize(
    ("content", "flag", "answer"),
    [
        ("Export\n" + CLEAN, "--skip_rows 1", {"skip_rows": 1}),
        ("A, B, C\nh,r,t\n" + CSV, "--skip_rows 1", {"skip_rows": 1}),
        (CSV.replace('"""', '"').replace('l"', "l"), "--no_quoted", {"quoted": False}),
        (CLEAN.encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        (CLEAN.encode("gb18030"), "--encoding", {"encoding": "gb18030"}),
        (CSV.replace(",", "~"), "--delimiter", {"delimiter": "~"}),
        (CLEAN.replace("\n", "\tx\n"), "--columns 1 2 3", {"columns": ["1", "2", "3"]}),
        (
            "head,verb,tail\n" + CSV,
            "--columns head verb tail",
            {"columns": ["head", "verb", "tail"]},
        ),
        (
            ",head,relation,tail\n0," + CSV.replace("\n", "\n1,", 2),
            "--columns head relation tail",
            {"columns": ["head", "relation", "tail"]},
        ),
        (
            "a,b,c\n" + "".join(f"{n},{row}" for n, row in enumerate(CSV.splitlines(True), 1)),
            "as R's headers do: add --skip_rows 1, .* --columns 2 3 4",
            {"skip_rows": 1, "columns": ["2", "3", "4"]},
        ),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(tmp_path, content, flag, answer):
    with pytest.raises(KgtrainError, match=flag):
        read(tmp_path, content)
    assert named(read(tmp_path, content, **answer)) == FACTS


def test_two_marks_on_every_line_are_told_apart_by_a_header_or_a_flag(tmp_path):
    rows, facts = "Doe, J;knows;Roe\nRoe;knows;Doe, J\n", [("Doe, J", "knows", "Roe")]
    with pytest.raises(KgtrainError, match="both ',' and ';': give its --delimiter"):
        read(tmp_path, rows)
    assert named(read(tmp_path, rows, delimiter=";"))[:1] == facts
    assert named(read(tmp_path, "head;relation;tail\n" + rows))[:1] == facts


def test_a_header_in_unknown_words_is_not_trained_on_silently(tmp_path, caplog):
    header = "drug\teffect\tdisease\n"
    with pytest.raises(KgtrainError, match=r"line 1 may be a header.* --header .* --no_header"):
        read(tmp_path, header + RING)
    assert named(read(tmp_path, header + RING, header=True)) == named(read(tmp_path, RING))
    assert len(named(read(tmp_path, header + RING, header=False))) == 121
    assert "header" not in caplog.text.replace(str(tmp_path), "")
    read(tmp_path, header + CLEAN)  # too few rows to tell by
    assert "line 1 may be a header" in caplog.text
    for name in ("train.tsv", "test.tsv"):
        write(tmp_path, header + RING, name)
    with pytest.raises(KgtrainError, match="may be a header"):
        load_graph(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (("drug\teffect\tdisease\n" + RING) * 3, "line 1 may be a header"),
        (RING + "subject\tobject\tpredicate\n" + RING, "row like a header .*add --no_header"),
        ("h\tr\tt\n" + RING + "Source ID\tType\tTarget ID\n" + RING, "row like a header"),
        (":START_ID(A)|:END_ID(B)\n" + "1|2\n" * 200 + ":START_ID(C)|:END_ID(B)\n", "row like a"),
    ],
    ids=range(4),
)
def test_the_headers_of_joined_files_are_not_trained_on(tmp_path, content, message):
    with pytest.raises(KgtrainError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("0,1,2\n" + "1,1,2\n2,1,0\n0,1,1\n", "pandas numbers columns so"),
        ("e1\trelation\te1\n" + RING, "line 1 may be a header"),
        (RING.replace("e", "").replace("r", ""), ""),
        (RING + "start\ttype\tend\nstart\tr1\te1\n", ""),
        ("".join(f"a{k}\tr\tb{k}\n" for k in range(200)) * 2, "line 1 may be a header"),
    ],
    ids=range(5),
)
def test_a_doubtful_reading_gets_a_note_and_a_sound_one_none(tmp_path, caplog, content, note):
    assert len(named(read(tmp_path, content))) == content.count("\n")
    notes = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [note in each for each in notes] == [True] * bool(note)


def test_rows_between_stray_quotes_are_not_lost_silently(tmp_path, caplog):
    rows = 'h,r,t,note\na,r,b,"two\nlines"\n'
    read(tmp_path, rows, columns=[*"hrt"])
    assert "look like rows" not in caplog.text
    rows = 'h,r,t,note\na,r,b,"5 inch\nb,r,c,\nc,r,a,3"\n'
    assert len(named(read(tmp_path, rows, columns=[*"hrt"]))) == 1
    assert "line 2: quotes make one field of lines that look like rows" in caplog.text
    assert len(named(read(tmp_path, rows, columns=[*"hrt"], quoted=False))) == 3


def test_tab_separated_quotes_are_kept_unless_every_name_has_them(tmp_path, caplog):
    quoted = "".join("\t".join('"' + n.replace('"', '""') + '"' for n in f) + "\n" for f in FACTS)
    assert named(read(tmp_path, '"head"\t"relation"\t"tail"\n' + quoted)) == FACTS
    assert named(read(tmp_path, 'a\tborn\t"1990"\n')) == [("a", "born", '"1990"')]
    assert "in quotes, which are kept unless you add --quoted" in caplog.text
    assert named(read(tmp_path, 'a\tborn\t"1990"\n', quoted=True)) == [("a", "born", "1990")]
    weighted = read(tmp_path, '"a"\t"r"\t"b"\t2\n"a"\t"r"\t"c"\t"3"\n', weights=Weights.READ)
    assert weighted.weights.tolist() == [2, 3]


@pytest.mark.parametrize("block", [30, 31, 37, 1000])
def test_a_quoted_field_may_span_lines_but_a_name_may_not(tmp_path, block):
    rows = 'h,r,t,note\n5" disk,is,b,\n' + 'a,is,b,"x,\n""y"" z\nc,d,e,"\n' * 5
    with patch.object(text_files, "LONGEST_LINE", block):
        graph = read(tmp_path, rows, columns=["h", "r", "t"])
        assert named(graph) == [('5" disk', "is", "b")] + [("a", "is", "b")] * 5
        with pytest.raises(KgtrainError, match="line 18: expected 4 fields, found 2"):
            read(tmp_path, rows + "a,b\n", columns=["h", "r", "t"])
        with pytest.raises(KgtrainError, match="line 2: a name holds a line break"):
            read(tmp_path, 'a,b,c\na,b,"c\nd,e,f"\n')


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "", "is empty"),
        ("a.tsv", "head\trelation\ttail\n", "holds no triples"),
        (
            "a.csv",
            "h,r,t\na,b,c\nDoe, J,knows,Roe\n",
            "line 3: expected 3 fields, found 4 .*quotes",
        ),
        ("a.csv", 'a,b,c\n"Al" Y,b,c\n', "line 2: a quote is out of place"),
        ("a.csv", 'a,b,c\n"a,b,c\n' + "a,b,c\n" * 400_000, "line 2: a quote is never closed"),
        ("a.csv", "source,target,weight\na,b,1\n", "may be a header: .*--columns source target,"),
        ("a.csv", "subject,predicate,object,relation\na,b,c,d\n", "s subject predicate object;"),
        ("a.csv", "a,b,1\n" * 4 + "a,b,2.5e-07\n", "as a weighted edge list does"),
        ("a.tsv", 'a\tb\tc\na\tb\tc\n"a\tz"\tb\tc\n', "line 3: .* add --quoted"),
        ("a.tsv", lzma.compress(CLEAN.encode()), r"end its name in \.xz"),
        ("a.tsv", bz2.compress(CLEAN.encode()), r"end its name in \.bz2"),
        ("a.tsv.xz", lzma.compress(CLEAN.encode())[:-9], "is cut short"),
        ("a.tsv.bz2", CLEAN, "Invalid data stream"),
        ("a.tsv.zst", pa.compress(CLEAN.encode(), "zstd", True)[:-9], "Truncated"),
        ("a.csv", "a,b,0.5\n" * 5, "as a weighted edge list does"),
        ("a.tsv", "a\tb\tc\t0.5\n", r"line 1 has 4 columns: \(1\) 'a'.*--weight_column"),
        ("a.tsv", "a\tb\tc\né\tb\tc\n".encode("latin-1"), "line 2: not UTF-8"),
        ("a.tsv", "a\tb\tc\n" + "x" * (2 * text_files.LONGEST_LINE), "line 2: over the limit"),
        ("a.xlsx", workbook(), "as a workbook"),
        ("a.csv", workbook(), r"end its name in \.xlsx"),
        (
            "a.tsv.gz",
            gzip.compress(CLEAN.encode(), mtime=0)[:-9],
            "the compressed file is cut short",
        ),
        ("a.tsv.gz", CLEAN, "Not a gzipped file"),
        ("a.tsv", gzip.compress(CLEAN.encode(), mtime=0), r"end its name in \.gz"),
        ("a.parquet", CLEAN, "as Parquet"),
        ("a.parquet.gz", CLEAN, "decompress the file first"),
        ("a.db", CLEAN, "as a SQLite database: file is not a database"),
        ("a.duckdb", CLEAN, "as a DuckDB database"),
        ("a.jsonl", '{"h": "a", "r": "b", "t": "c"}\n{"h": \n', "line 2: JSON Lines has one"),
        ("a.jsonl", '{"h": "a", "r": "b", "t": "c"}\n["a", "b", "c"]', "line 2: expected a dict"),
        ("a.jsonl", '{"h": "a", "r": "b", "t": ["c", "d"]}\n', "line 1: the tail is nested"),
        ("a.jsonl", '{"h": "a", "r": "b", "t": "\\ud800"}\n', "line 1 or a later one"),
        ("a.json", '[{"h": "a", "r": "b", "t": "c"}]', "line 1: JSON Lines has one"),
        ("a.jsonl", "[" * 100_000, "line 1: JSON Lines has one"),
        ("a.nt", "<a> <b> <c> .\n<a> <b> c .\n", "as RDF: .* line 2"),
        ("a.nt", "<a> <b> <c> .\n<a> <b> <é> .\n".encode("latin-1"), "line 2: not UTF-8"),
        ("a.ttl.gz", gzip.compress(b"<a> <b> <c> .\n" * 99, mtime=0)[:-9], "is cut short"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_names_its_cause(tmp_path, name, content, message):
    with pytest.raises(KgtrainError, match=message):
        read(tmp_path, content, name)


def test_an_endless_line_is_refused_before_much_of_it_is_read(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    written = []

    def feed():
        with open(path, "wb", buffering=0) as pipe, pytest.raises(BrokenPipeError):
            while len(written) < 1000:
                written.append(pipe.write(b"x" * (1 << 16)))

    (feeder := threading.Thread(target=feed)).start()
    with pytest.raises(KgtrainError, match="line 1: over the limit of 1,048,576 characters"):
        load_graph(path)
    feeder.join()
    assert sum(written) < 3 * text_files.LONGEST_LINE


def test_weights(tmp_path):
    graph = read(tmp_path, "a\tb\tc\t2\na\tb\td\t.5e-1\n", weights=Weights.READ)
    assert graph.weights == pytest.approx([2, 0.05])
    for bad in ("0", "-1", "nan", "inf", "1e99", "0,5", "heavy"):
        with pytest.raises(KgtrainError, match="line 2: the weight"):
            read(tmp_path, f"a\tb\tc\t2\na\tb\td\t{bad}\n", weights=Weights.READ)
    write(tmp_path, "w,from,to\n3,a,b\n")
    write(tmp_path, "from,to\nb,a\n", "test.csv")
    graph = load_graph(tmp_path, Reading(weight_column="w"), Weights.READ)
    assert (graph.weights.tolist(), named(graph, "test")) == ([3], [("b", "linked_to", "a")])


def test_dglkes_reading_numbers_heads_first_and_passes_over_surplus_columns(tmp_path):
    path = write(tmp_path, ' x|y |likes|more\n"z"|x|likes\n')
    graph = read_dglke({"train": path}, TripleLayout("thr", "|"))
    assert graph.entities.to_pylist() == ["y ", "x", '"z"']
    assert graph.splits["train"].tolist() == [[0, 0, 1], [1, 0, 2]]


@pytest.mark.parametrize("mapping", ["1\tb\n0\ta\n", "a\t0\nb\t1\n"])
def test_ids_with_mappings_in_either_order(tmp_path, mapping):
    (tmp_path / "ids").write_text(mapping)
    path = tmp_path / "train"
    arguments = (tmp_path / "ids",) * 2, {"train": path}, TripleLayout()
    path.write_text("0\t1\t1\n")
    assert named(mappings.read_numbered(*arguments)) == [("a", "b", "b")]
    for bad in ("2", "-1", "a", "1.0", "9" * 30):
        path.write_text(f"0\t1\t1\n0\t0\t{bad}\n")
        with pytest.raises(KgtrainError, match="line 2: expected an id from 0 to 1"):
            mappings.read_numbered(*arguments)


@pytest.mark.parametrize("mapping", ["0\t1\n1\t2\n2\t0\n", "1\t0\n2\t1\n0\t2\n"])
def test_of_two_columns_of_numbers_the_ids_are_those_that_count_up(tmp_path, mapping):
    assert mappings.read_mapping(write(tmp_path, mapping), "\t")[1].to_pylist() == ["1", "2", "0"]


def test_a_folder_of_splits(tmp_path, caplog):
    (tmp_path / "edges.csv").write_text(CSV)
    with pytest.raises(KgtrainError, match="has no train file"):
        load_graph(tmp_path)
    (tmp_path / "Train.txt").write_text(CLEAN)
    (tmp_path / "dev.tsv.gz").write_bytes(gzip.compress(b"new\tis\tNA\n", mtime=0))
    (tmp_path / "test_set.csv").write_text(CSV)
    graph = load_graph(str(tmp_path))
    assert list(graph.splits) == ["train", "valid"] and "test_set.csv is not read" in caplog.text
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


def test_a_flag_that_a_source_has_no_use_for_gets_a_note(caplog):
    load_graph("sample", Reading(delimiter=";"))
    load_graph(FACTS, Reading(quoted=False))
    assert "--delimiter has no effect on a built-in graph" in caplog.text
    assert "--no_quoted has no effect on the data" in caplog.text


def test_the_samples_held_out_triples_are_new():
    triples = np.concatenate(list(load_graph("sample").splits.values()))
    assert len(np.unique(triples, axis=0)) == len(triples) > 8000


def test_a_real_graph(shared):
    graph = load_graph(str(shared / "data/fb15k"))
    sizes = len(graph.entities), len(graph.relations), sum(map(len, graph.splits.values()))
    assert sizes == (14951, 1345, 592213)
