"""The memory folder: damage, replacement, and added facts."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import kgtrain
from kgtrain.core import files
from tests.heads.memory.support import kindred_model, write_graph
from tests.support import at_call, contents, disk_full

BUILD = "kgtrain memory build model --output memory"
PREDICT = "kgtrain predict model --head e1 --relation r1 --memory memory --memory_weight 0"
TRAIN = "kgtrain train graph --objective memory --memory memory --dry_run"


@pytest.fixture(autouse=True)
def memory(cli):
    kindred_model("model")
    cli(BUILD)
    Path("news.tsv").write_text("e1\tr1\te2\n")
    cli("kgtrain memory add memory news.tsv")


@pytest.mark.parametrize("damage", ["changed", "cut", "gone"])
def test_a_damaged_file_is_refused_by_its_name(cli, damage):
    write_graph(Path("graph"))
    for path in [*Path("memory").iterdir()]:
        whole = path.read_bytes()
        if damage == "changed":
            at = whole.index(b"64") if path.name == "memory.json" else len(whole) - 4
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        elif damage == "cut":
            path.write_bytes(whole[: len(whole) // 2])
        else:
            path.unlink()
        is_target = path.name.startswith(("answer", "target", "queries", "dropped"))
        assert path.name in cli.refusal(TRAIN if is_target else PREDICT)
        path.write_bytes(whole)
    assert "have no targets" in cli(TRAIN).err and cli(PREDICT).out


def test_a_newer_format_is_refused(cli):
    index = Path("memory/memory.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 2}))
    assert "upgrade kgtrain" in cli.refusal(PREDICT)


def test_only_a_memory_is_replaced_and_only_when_told(cli):
    before = contents(".")
    assert "and facts that were added to it" in cli.refusal(BUILD)
    for place in ("model", "news.tsv", "."):
        assert "a memory" in cli.refusal(f"{BUILD} --overwrite --output {place}")
    for flag in ("--neighbours 0", "--neighbours 2000", "--temperature 0", "--temperature nan"):
        assert flag.split()[0] in cli.refusal(f"{BUILD} --overwrite {flag}")
    with at_call(4, files, "write", disk_full):
        assert "No space left" in cli.refusal(f"{BUILD} --overwrite")
    assert contents(".") == before
    Path("memory/mine.txt").write_text("")
    assert "mine.txt" in cli.refusal(f"{BUILD} --overwrite")
    Path("memory/mine.txt").rename("memory/.added-3.npy.123")  # as a kill may leave
    cli(f"{BUILD} --overwrite")
    assert not [*Path("memory").glob("added*")]


def test_facts_that_cannot_all_be_added_change_nothing(cli):
    Path("strange.tsv").write_text("e1\tr1\te3\ne1\tr1\tnobody\n")
    Path("news.tsv").write_text("e1\tr1\te3\n")
    before, said = contents("memory"), cli(PREDICT, "--top", 999).out
    assert "the memory has no entity 'nobody'" in cli.refusal(
        "kgtrain memory add memory strange.tsv"
    )
    assert "only a memory takes facts" in cli.refusal("kgtrain memory add model news.tsv")
    assert contents("memory") == before
    for write in (1, 2):
        with at_call(write, files, "write", disk_full):
            assert "No space left" in cli.refusal("kgtrain memory add memory news.tsv")
        assert cli(PREDICT, "--top", 999).out == said
    cli("kgtrain memory add memory news.tsv")
    assert cli(PREDICT, "--top", 999).out != said


def test_facts_that_are_added_at_once_are_all_kept(cli):
    with ThreadPoolExecutor(4) as threads:
        facts = ([(f"e{k}", "r0", f"e{k}")] for k in range(12))
        count = sum(threads.map(kgtrain.add_to_memory, ["memory"] * 12, facts))
    (path,) = Path("memory").glob("added*")
    assert len(np.load(path)) == 1 + count > 10
