"""Files that could be read wrongly in silence, and advice that must lead to the right triples."""

import json
import re
import shlex
import unicodedata
from argparse import ArgumentParser
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kgtrain
from kgtrain.cli.flags import add_data_flags
from kgtrain.config.reading import Reading, Weights
from kgtrain.core.errors import KgtrainError
from kgtrain.data.sources import load_graph
from tests.data.test_sources import FACTS, FRAME, folder, lines, put, sqlite, statements, tarred
from tests.support import named, random_triples

_ADVICE = re.compile(r"(?:add|as in) (--\w+(?: (?!or\b|if\b)(?:'[^']*'|\w+))*)")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def followed(source, flags=""):
    """The graph, and the flags after the first advice of a refusal, if there is one."""
    add_data_flags(parser := ArgumentParser())
    for _ in range(2):
        try:
            reading = Reading.pick(vars(parser.parse_args(shlex.split(flags))))
            return load_graph(source, reading), flags.strip()
        except KgtrainError as error:
            flags += " " + _ADVICE.search(said := str(error))[1]
    pytest.fail(f"the advice leads to another error: {said}")


def tsv(rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("file", "flags", "advice"),
    [
        ("aligned-columns/facts.txt", "", "--delimiter ' '"),
        ("commas-in-names/facts.txt", "", "--delimiter ' '"),
        ("n-quads/facts.nq", "", ""),
        ("numeric-row-as-header/quads.tsv", "", "--columns 1 2 3"),
        ("pandas-numbered-header/frame.tsv", "", "--columns 0 1 2"),
        ("pandas-numbered-header/frame.tsv", "--columns 2 3 4", ""),
        ("pandas-numbered-header/frame.tsv", "--columns 2 3 4 --header", ""),
        ("pandas-numbered-header/frame_no_index.tsv", "", ""),
        ("pandas-numbered-header/frame_no_index.tsv", "--columns 1 2 3 --header", ""),
        ("relation-last/edges.tsv", "", "--columns 1 3 2"),
        ("tab-rdf-dot/facts.txt", "", "--data_format nq"),
    ],
)
def test_a_reported_file_gives_its_triples(shared, file, flags, advice):
    graph, used = followed(path := shared / "inputs/files" / file, flags)
    assert tsv(named(graph)) == path.with_name("expected_triples.tsv").read_text()
    assert used == (flags or advice)


def test_the_other_reported_files(shared):
    def facts(graph, split="train"):
        return [" ".join(fact) for fact in named(graph, split)]

    files = shared / "inputs/files"
    with pytest.raises(KgtrainError, match="looks like Python's tuples"):
        load_graph(files / "python-tuples/facts.txt")
    assert facts(followed(files / "commented-row/facts.tsv")[0]) == ["a r b", "b r c"]
    graph = load_graph(files / "unicode-twins/facts.tsv")
    assert (len(graph.entities), graph.counts) == (3, {"train": 3})
    for columns in None, ["_start", "_type", "_end"]:
        graph = load_graph(files / "neo4j-apoc/export.csv", Reading(columns=columns))
        assert facts(graph) == ["0 ROAD_TO 1", "1 ROAD_TO 2", "2 RAIL_TO 0"]
    assert [facts(load_graph(files / "openke"), split) for split in ("train", "valid", "test")] == [
        ["ash near birch", "birch near cedar", "ash grows_in delta", "birch grows_in delta"],
        ["ash near cedar"],
        ["cedar grows_in delta"],
    ]
    for columns in None, [*"123"]:
        graph = load_graph(files / "label-column/data", Reading(columns=columns))
        assert graph.counts["train"] == 12
        assert facts(graph, "valid") == ["n4 skip n6", "n5 skip n7"]
        assert facts(graph.false_triples["valid"], "test") == ["n4 skip n1", "n5 skip n2"]
        assert facts(graph, "test") == ["n6 skip n0", "n7 skip n1"]
        assert facts(graph.false_triples["test"], "test") == ["n6 skip n3", "n7 skip n4"]


NAMES = [(f"e{h}", f"r{r}", f"e{t}") for h, r, t in random_triples(200, 30, 4)]
COMMAS = [(f"{h},_US", r, f"{t},_US") for h, r, t in NAMES]


@pytest.mark.parametrize(
    ("content", "facts"),
    [
        (lambda: statements("nq"), FACTS),
        (lambda: statements("nt").replace(b"> <", b">\t<"), FACTS),
        (lambda: statements("nt").replace(b" ", b"\t"), FACTS),
        (lambda: b"# People\n@prefix a: <b> .\n" + statements("trig"), FACTS),
        (lambda: statements("rdf"), FACTS),
        (lambda: statements("jsonld"), FACTS),
        (lambda: lines(FRAME.to_dict("records")), FACTS),
        (lambda: lines(FACTS), FACTS),
        (lambda: tsv(COMMAS).replace("\t", " "), COMMAS),
        (lambda: "".join(f" {h:>9} {r:9} {t}\n" for h, r, t in NAMES), NAMES),
        (lambda: pd.DataFrame(NAMES).to_csv(), NAMES),
        (lambda: tsv([*NAMES[:150], ["# more"], *NAMES[150:]]), NAMES),
        (lambda: tsv([*NAMES[:150], ["#e1", "r1", "e2"], *NAMES[150:]]), NAMES),
        (lambda: tsv([("a", "b", "c", -1)] + [(*fact, 1) for fact in NAMES]), NAMES),
    ],
)
def test_advice_leads_to_the_right_triples(content, facts):
    graph, flags = followed(put("facts.txt", content()))
    assert flags and sorted(named(graph)) == sorted(facts)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Path(sqlite("g", edges=FRAME)),
        lambda: Path(put("g", tarred({"train.tsv": tsv(FACTS).encode()}))),
    ],
)
def test_so_does_a_new_name(make):
    with pytest.raises(KgtrainError) as refusal:
        load_graph(path := make())
    suffix = re.search(r"(?:name in|put) (\.\w+)", str(refusal.value))[1]
    assert named(load_graph(path.rename(f"g{suffix}"))) == FACTS


@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2)])
@pytest.mark.parametrize(
    "facts",
    [
        NAMES,
        [(*map(str, ids),) for ids in random_triples(200, 30, 4)],
        [(f"e{h}", f"r{r}", f"e{t}") for h, r, t in random_triples(300, 9, 40)],
        [(f"drug{h}", "treats", f"illness{t}") for h, _, t in random_triples(50, 9, 1)],
    ],
    ids=["names", "ids", "many relations", "two kinds of entity"],
)
def test_another_order_of_the_columns_is_noticed(facts, order):
    assert followed(facts)[1] == ""
    moved = [[fact[place] for place in order] for fact in facts]
    for source in (
        put("g.tsv", tsv(moved)),
        np.array(moved),
        pd.DataFrame(moved, columns=[*"abc"]),
    ):
        graph, flags = followed(source)
        assert flags and named(graph) == facts


@pytest.mark.parametrize("name", ["umls", "nations", "countries-s1", "codex-s", "wn18rr"])
def test_so_it_is_in_real_graphs(shared, name):
    facts = np.array(named(load_graph(shared / "data" / name))[:20_000])
    for order in permutations(range(3)):
        if order[1] != 1:
            with pytest.raises(KgtrainError, match="looks more like relations"):
                load_graph(facts[:, order], Reading(header=False))


@pytest.mark.parametrize(
    "facts",
    [
        [(f"e{k // 5}", f"r{k % 5}", "yes" if k % 2 else "no") for k in range(40)],
        [*NAMES, ("#e1", "r1", "e2")],
    ],
)
def test_split_writes_what_reads_back_with_no_question(cli, facts):
    cli(f"kgtrain split {put('g.tsv', tsv(facts))} --columns 1 2 3 --no_comments --output data")
    graph = load_graph("data")
    assert sorted(fact for split in graph.splits for fact in named(graph, split)) == sorted(facts)


@pytest.mark.parametrize(
    "text",
    [
        "#ai\tused_by\tann\n#ml\tused_by\tbob\n",
        "#ai\tused_by\tai\nai\tlikes\t#ai\n",
        "New York,located in,USA\nJohn Smith,knows,Jane Doe\na, r, b\n",
        "(R)-carvone,smells of,mint (herb)\n",
        "<a>\t<r>\t<b>\n",
    ],
)
def test_sound_files_that_look_like_those_need_no_flag(text, caplog):
    assert load_graph(put("g.txt", text), Reading(header=False)).counts["train"] == text.count("\n")
    assert not [each for each in caplog.records if each.levelname == "WARNING"]


def test_an_order_that_is_only_odd_gets_a_note(caplog):
    facts = [(f"patient{k // 6}", f"test{k % 6}", ("low", "high")[k % 5 > 2]) for k in range(240)]
    assert named(load_graph(facts)) == facts and "add --columns 1 2 3" in caplog.text


def test_a_line_with_a_mark_is_read_either_way_and_never_in_silence(caplog):
    source = put("g.tsv", "a\tr\tb\n#x\tr\tb\n")
    assert load_graph(source).counts["train"] == 2 and "line 2 begins with #" in caplog.text
    assert [load_graph(source, Reading(comments=c)).counts["train"] for c in (True, False)] == [
        1,
        2,
    ]


@pytest.mark.parametrize("row", ["('{}', '{}', '{}')", "({}, {}, {}),", "['{}', '{}', '{}'],"])
def test_rows_in_brackets_are_refused(row):
    with pytest.raises(KgtrainError, match="Python's tuples or lists"):
        load_graph(put("g.txt", "\n".join(row.format(*fact) for fact in NAMES)))


def judged(marks=("1", "-1")):
    """True triples come first, as many as are looked at ahead."""
    true, false = [(*f, marks[0]) for f in NAMES[80:]], [(t, r, h, marks[1]) for h, r, t in NAMES]
    return [*true, *false[:9]]


@pytest.mark.parametrize("marks", [("1", "-1"), ("1", "0"), ("True", "False")])
def test_false_triples_are_no_facts_in_any_source(marks):
    frame = pd.DataFrame(judged(marks), columns=["head", "relation", "tail", "valid"])
    for test in (put("test.tsv", tsv(judged(marks))), judged(marks), frame):
        graph = load_graph({"train": NAMES, "test": test})
        assert named(graph, "test") == NAMES[80:]
        assert graph.false_triples["test"].counts == {"test": 9}
    data = {"train": judged(marks)[:120], "test": judged(marks)[:119:-1] * 20 + judged(marks)}
    assert named(load_graph(data, Reading(columns=[*"123"])), "test") == NAMES[80:]


def test_a_fourth_column_that_training_has_too_is_not_taken_for_truth(caplog):
    data = dict.fromkeys(("train", "test"), judged()[::-1])
    assert load_graph(data, Reading(columns=[*"123"])).counts == {"train": 129, "test": 129}
    assert "every row counts as a fact: if it does, add --truth_column 4" in caplog.text
    assert load_graph(data, Reading(truth_column="4")).counts == {"train": 120, "test": 120}
    weighted = [(*fact, 1) for fact in NAMES] + [(*NAMES[0], 0.5)]
    assert load_graph(weighted, Reading(), Weights.IGNORED, "test").counts == {"test": 201}
    with pytest.raises(KgtrainError, match="row 200: --truth_column must be"):
        load_graph(weighted, Reading(truth_column="4"))
    with pytest.raises(KgtrainError, match="no column '4', for --truth_column"):
        load_graph(NAMES, Reading(truth_column="4"))


def test_eval_classifies_them_as_it_does_those_of_a_file(cli):
    true, false = tsv(NAMES[80:]), tsv(row[:3] for row in judged()[120:])
    marked = dict.fromkeys(("dev.txt", "test.txt"), tsv(judged()))
    apart = {"dev.txt": true, "test.txt": true, "valid_negatives": false, "test_negatives": false}
    for name, files in {"marked": marked, "apart": apart}.items():
        folder(name, {"train.txt": tsv(NAMES[:80]), **files})
    cli("kgtrain train marked --steps 4 --output run")
    first, *others = (
        json.loads(cli(f"kgtrain eval run {data} --json").out)["classification"]
        for data in (
            "apart",
            "marked",
            "apart --false_triples marked/test.txt",
        )
    )
    assert others == [first] * 2
    assert len(kgtrain.load("run").score(judged())) == len(judged())


COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))


def test_two_forms_of_a_name_are_one_with_the_first_spelling():
    rows = [("a", DECOMPOSED, DECOMPOSED, "A", "B"), (COMPOSED, COMPOSED, "z", "C", "Z")]
    graph = load_graph(rows, Reading(label_columns=[3, 4]))
    assert named(graph) == [("a", DECOMPOSED, DECOMPOSED), (DECOMPOSED, DECOMPOSED, "z")]
    assert graph.labels.to_pylist() == ["A", "B", "Z"]
    labels = put("labels.tsv", f"{COMPOSED}\tCafe\n")
    graph = load_graph([row[:3] for row in rows], Reading(entity_labels=labels))
    assert graph.labels.to_pylist() == ["", "Cafe", ""]


@pytest.mark.parametrize(("own", "other"), [(COMPOSED, DECOMPOSED), (DECOMPOSED, COMPOSED)])
def test_a_model_answers_to_either_form_and_grows_by_neither(own, other):
    options = {"steps": 4, "progress": False}
    model = kgtrain.train([*NAMES, (own, "r1", "e1")], output="run", **options)
    assert own in model.entities
    assert model.predict(other, "r1") == model.predict(own, "r1")
    assert model.score((other, "r1", "e2")) == model.score((own, "r1", "e2"))
    grown = kgtrain.train([*NAMES, (other, "r1", "e1")], init_from="run", **options)
    assert grown.entities == model.entities


def test_a_model_that_has_both_forms_keeps_them_apart(cli, monkeypatch):
    put("g.tsv", tsv([*NAMES, (COMPOSED, "r1", "e1"), (DECOMPOSED, "r1", "e2")]))
    with monkeypatch.context() as earlier:  # as the first release did
        earlier.setattr("kgtrain.data.split_tables.with_one_spelling", lambda graph: graph)
        origin = kgtrain.training.request.Request.origin
        earlier.setattr(
            "kgtrain.training.request.Request.origin",
            lambda self: {k: v for k, v in origin(self).items() if k != "reader"},
        )
        cli("kgtrain train g.tsv --steps 4 --output run")
    assert "goes on with its own copy" in cli("kgtrain train --resume run --steps 8").err
    model = kgtrain.load("run")
    assert np.array_equal(model.entity_vectors([COMPOSED, DECOMPOSED]), model.entity_vectors()[-2:])
