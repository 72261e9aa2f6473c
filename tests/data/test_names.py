"""The fast ways to split text and to number names, each against a slow and obvious one."""

import errno
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.config.reading import Reading
from kgtrain.core import system
from kgtrain.core.errors import KgtrainError
from kgtrain.data import name_table, strings, text_files, triples
from kgtrain.data.graph import numbered
from kgtrain.data.name_table import NameTable
from kgtrain.data.sources import load_graph
from kgtrain.data.triples import Vocabulary
from kgtrain.kernels.cpu.names import hash_strings
from tests.support import contents, random_triples, write_splits

KINDS = st.sampled_from([pa.string(), pa.large_string()])
# They differ at either end, in length alone, and on both sides of a word's eight bytes.
NAMES = st.tuples(st.text("a\0é", max_size=2), st.integers(0, 17), st.text("ab\0", max_size=2)).map(
    lambda parts: parts[0] + "a" * parts[1] + parts[2]
)


@st.composite
def arrays(draw, texts):
    """A slice, whose neighbours must not show."""
    before, own, after = (draw(st.lists(texts, max_size=most)) for most in (2, 6, 2))
    return pa.array(before + own + after, draw(KINDS))[len(before) :][: len(own)]


def ids_of(names, known):
    return [known.setdefault(name, len(known)) for name in names]


@given(
    arrays(st.text("a,,\t é§", max_size=5)) | arrays(st.from_regex(r"\Aa?,é?,a?\Z")),
    st.sampled_from([",", "\t", "§", ", "]),
)
def test_splitting_is_pythons(texts, mark):
    (rows := strings.split_at(texts, mark)).validate(full=True)
    assert rows.to_pylist() == [text.split(mark) for text in texts.to_pylist()]


@pytest.mark.parametrize(
    "texts", [["a,,", "b"], ["a", ",b,"], [",", "", ",,"], ["", ""], [",", ","]]
)
def test_marks_that_only_add_up_to_as_many_for_each_string(texts):
    assert strings.split_at(pa.array(texts), ",").to_pylist() == [t.split(",") for t in texts]


@given(arrays(st.text("aaaa!é \t\x1c\x7f\xa0\u3000", max_size=4)))
def test_trimming_is_arrows(texts):
    assert strings.trimmed(texts).equals(pc.utf8_trim_whitespace(texts))


@given(arrays(st.text('aaaé "\n\0', max_size=3)), st.sampled_from(['"', "\n\r\0", "a"]))
def test_marks_and_empty_strings_are_found(texts, marks):
    plain = texts.to_pylist()
    assert strings.may_hold(texts, marks) == any(m in text for m in marks for text in plain)
    assert strings.are_empty(texts).tolist() == [not text for text in plain]


@given(st.lists(st.lists(NAMES, max_size=60), max_size=4), KINDS, st.sampled_from([0, 3, 32]))
def test_the_table_numbers_names_as_a_dict_does_however_hashes_collide(blocks, kind, bits):
    def poor_hashes(offsets, text, hashes):
        hash_strings(offsets, text, hashes)
        hashes |= np.uint32(2 ** (32 - bits) - 1)  # so that probes run over the table's end too

    with patch.object(name_table, "hash_strings", poor_hashes):
        table, known, earlier = NameTable(numbered(0)), {}, []
        for block in blocks * 2:
            assert table.encode(pa.array(["", *block], kind)[1:]).tolist() == ids_of(block, known)
            earlier.append((table.names, [*known]))
    assert all(names.to_pylist() == expected for names, expected in earlier)


@pytest.mark.parametrize("pattern", ["{}", "Q{}", "Compound::DB{:08}", "{:<24}."])
def test_hashes_of_like_names_spread_as_random_ones_do(pattern):
    offsets, text = strings.layout_of(pa.array(map(pattern.format, range(2**16)), pa.large_utf8()))
    hash_strings(offsets, text, hashes := np.empty(2**16, np.uint32))
    assert len(np.unique(hashes)) > 2**16 - 8
    assert len(np.unique(hashes >> 16)) > 0.62 * 2**16  # 1 - 1/e is .632


@given(
    st.lists(st.tuples(*[st.text("abé", min_size=1, max_size=2)] * 3), min_size=1, max_size=40),
    st.integers(0, 40),
)
def test_ids_come_in_one_order_whenever_the_table_takes_over(facts, few):
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(text_files, "LONGEST_LINE", 23),
        patch.multiple(triples, _FEW_NAMES=0, _WORTH_A_KERNEL=few, _FEWEST_ROWS=1, _MOST_ROWS=4),
    ):
        splits = {"train": facts[::2], "test": facts[::-1]}
        for split, rows in splits.items():
            lines = (f"{h}\t{r}\t{t}\t{h[0]}\t{t[0]}\n" for h, r, t in rows)
            Path(folder, f"{split}.tsv").write_text("".join(lines), encoding="utf-8")
        graph = load_graph(folder, Reading(header=False, columns=[*"123"], type_columns=[*"45"]))
    entities, relations = {}, {}
    for split, rows in splits.items():
        ends = ids_of((end for row in rows for end in row[::2]), entities)
        assert graph.splits[split][:, ::2].ravel().tolist() == ends
        assert graph.splits[split][:, 1].tolist() == ids_of((row[1] for row in rows), relations)
    assert (graph.entities.to_pylist(), graph.relations.to_pylist()) == ([*entities], [*relations])
    assert graph.types.to_pylist() == [name[0] for name in entities]


@pytest.mark.parametrize("few", [0, 3, 9])
def test_listed_names_keep_their_ids_and_others_get_none(monkeypatch, few):
    monkeypatch.setattr(triples, "_FEW_NAMES", 0)
    monkeypatch.setattr(triples, "_WORTH_A_KERNEL", few)
    vocabulary = Vocabulary(numbered(3), Path("entities.dict"))
    for _ in range(2):
        fields = pa.array(["2", "x", "0", "x", "1"], pa.large_string())
        assert vocabulary.encode(fields).tolist() == [2, -1, 0, -1, 1]
    assert vocabulary.names.equals(numbered(3))


def test_more_names_than_ids_are_refused(monkeypatch):
    monkeypatch.setattr(name_table, "MOST_IDS", 5)
    table = NameTable(numbered(5))
    with pytest.raises(KgtrainError, match="more than 5 names"):
        table.encode(numbered(6))


def test_a_graph_of_few_names_is_read_without_numba(tmp_path):
    rows = (f"e{k % 50_000}\tr{k % 7}\te{k * 7 % 50_000}\n" for k in range(300_000))
    (path := tmp_path / "train.tsv").write_text("".join(rows))
    code = "import sys, kgtrain.data.sources as s; s.load_graph(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, path], text=True).split()
    assert "kgtrain.data.triples" in loaded
    assert "numba" not in loaded


def test_very_many_names_lie_on_disk_and_give_the_same_model(cli, monkeypatch):
    write_splits(Path("g"), train=random_triples(3000, 900, 3))
    line = "kgtrain train g --hidden_dim 8 --steps 3 --seed 0 --no_valid --output"
    cli(f"{line} usual")
    monkeypatch.setattr("kgtrain.core.arrays._MOST_BYTES_IN_MEMORY", 100)
    monkeypatch.setattr("kgtrain.data.triples._WORTH_A_KERNEL", -1)
    with patch("kgtrain.core.arrays.allocate", wraps=system.allocate) as allocate:
        cli(f"{line} run")
        assert contents("run/model") == contents("usual/model") and allocate.called
        question = "--head e1 --relation r0"
        assert (
            cli(f"kgtrain predict run {question}").out
            == cli(f"kgtrain predict usual {question}").out
        )
        allocate.side_effect = OSError(errno.ENOSPC, "No space left on device")
        for each in (f"{line} other", f"kgtrain predict run {question}"):
            said = cli.refusal(each)
            assert "cannot keep the names" in said and "TMPDIR" in said
