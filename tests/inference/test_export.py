"""Each format of `kgtrain export` is read back by another program's reader."""

import csv
import json
import re
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
from gensim.models import KeyedVectors
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.core.terminal import for_tsv, for_word2vec
from kgtrain.inference import export
from tests.support import contents, random_tables, saved_model, settings_for

NAMES = [
    "007",
    "NA",
    "heart attack",
    "a\tb",
    "=1+1",
    '"q"',
    "50%20",
    "C:\\new",
    "日本\u00a0語",
    "-3",
]


def from_tsv(text):
    letters = {"t": "\t", "n": "\n", "r": "\r"}
    return re.sub(r"\\(.)", lambda found: letters.get(found[1], found[1]), text)


def read_parquet(kind):
    frame = pd.read_parquet(f"out/{kind}_vectors.parquet")
    return [*frame["name"]], np.stack(frame["vector"])


def read_tsv(kind):
    frame = pd.read_csv(f"out/{kind}_vectors.tsv", sep="\t", dtype=str, keep_default_na=False)
    return [*map(from_tsv, frame["name"])], frame.loc[:, "v0":].to_numpy(np.float32)


def read_numpy(kind):
    names = json.loads(Path(f"out/{kind}_vectors.names.json").read_bytes())
    return names, np.load(f"out/{kind}_vectors.npy")


def read_word2vec(kind):
    found = KeyedVectors.load_word2vec_format(f"out/{kind}_vectors.txt")
    return [*map(unquote, found.index_to_key)], found.vectors


def read_projector(kind):
    with open(f"out/{kind}_metadata.tsv", encoding="utf-8") as file:
        rows = [*csv.reader(file, delimiter="\t")]
    if kind == "entity":
        assert rows.pop(0) == ["name", "label"]
    return [from_tsv(row[0]) for row in rows], np.loadtxt(f"out/{kind}_tensor.tsv", np.float32)


@pytest.mark.parametrize("format", ["parquet", "tsv", "numpy", "word2vec", "projector"])
def test_names_and_vectors_come_back_whole(cli, monkeypatch, format):
    monkeypatch.setattr(export, "_VALUES_AT_ONCE", 70)
    settings = settings_for("ComplEx", inverse_relations=True)
    tables = random_tables(settings, len(NAMES))
    tables["entities"][0, :3] = 1e-30, -3e12, 0
    model = saved_model("model", settings, tables, {}, NAMES, labels=["two\nlines", *NAMES[1:]])
    cli(line := f"kgtrain export model --output out --format {format}")
    for kind, names, rows in [
        ("entity", NAMES, tables["entities"]),
        ("relation", model.relations, tables["relations"][:4]),
    ]:
        found = globals()[f"read_{format}"](kind)
        assert found[0] == names and np.array_equal(found[1], rows)
    assert "--overwrite" in cli.refusal(line)
    assert {p.name for p in model.export("api", format)} == {p.name for p in Path("out").iterdir()}
    cli(line + " --overwrite")
    assert contents("api") == contents("out")


@given(st.text(st.sampled_from('\\tn=-+@"1. \t\n\r%2\u2028é'), min_size=1))
def test_an_escape_can_be_undone_and_leaves_nothing_that_acts(name):
    field, word = for_tsv(name), for_word2vec(name)
    assert from_tsv(field) == name == unquote(word) and word.split() == [word]
    assert not re.search('[\t\n\r]|^[=@"]', field)
    if field[0] in "+-":
        assert str(float(field))
