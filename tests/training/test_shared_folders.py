"""Ranks that share a file system read their own edges, and write their parts of a checkpoint."""

import errno
import json
import shutil
import threading
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.core import arrays, files
from kgtrain.core.errors import KgtrainError
from kgtrain.storage import sharded_tables
from kgtrain.storage.parts import JoinedTable, part_names
from kgtrain.training import graph_shard, workers
from kgtrain.training.checkpoints import Checkpoints
from kgtrain.training.loop import Meter
from tests import threads
from tests.support import (
    at_call,
    contents,
    distinct_triples,
    events,
    interrupt,
    shards_noted,
    tables_of,
    write_splits,
)

FLAGS = "--hidden_dim 64 --batch_size 20 --neg_sample_size 5 --seed 0 -rc 0.01 --patience 0"
LINE = f"{FLAGS} --steps 48 --eval_interval 3 --checkpoint_interval 4 --sharded --num_proc 4"


@pytest.fixture(autouse=True)
def graph(cli, monkeypatch):
    monkeypatch.setattr(workers, "leading", threads.leading)
    monkeypatch.setattr(files, "_BYTES_AT_ONCE", 5000)
    monkeypatch.setattr("kgtrain.config.settings._LEAST_SHARD", 0.5)
    triples = distinct_triples(1000, 83, 5)
    write_splits(Path("graph"), train=triples[150:], valid=triples[:120], test=triples[120:150])


@pytest.fixture
def moved(monkeypatch):
    """Its last item counts the bytes that the lead sends and receives."""
    counts, exchange = [0], threads.ThreadGroup.exchange

    def counted(group, outgoing, sent, incoming, due):
        if not group.rank:
            counts[-1] += outgoing[sent[0] :].nbytes + incoming[due[0] :].nbytes
        exchange(group, outgoing, sent, incoming, due)

    monkeypatch.setattr(threads.ThreadGroup, "exchange", counted)
    return counts


def moved_by(owner, name, moved):
    """A patch, and the bytes that the lead moves in each call."""
    method, found = getattr(owner, name), []

    def measured(*arguments, **more):
        before, result = moved[-1], method(*arguments, **more)
        if threading.current_thread() is threading.main_thread():
            found.append(moved[-1] - before)
        return result

    return patch.object(owner, name, measured), found


def apart():
    """One rank does not see the lead's folder."""
    return patch.object(sharded_tables, "is_unanimous", lambda *_: False)


def snapshot(kind):
    index = json.loads(Path("run/checkpoints/checkpoint.json").read_bytes())
    return Path("run/checkpoints", index["snapshots"][kind]["folder"])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["random", "relation", "metis"])
def test_the_lead_moves_no_rows_for_a_checkpoint_and_the_model_is_the_same(cli, moved, method):
    cli(f"kgtrain partition graph --num_parts 2 --method {method} --output cut")
    line, (writing, written) = (
        f"kgtrain train cut {LINE}",
        moved_by(Checkpoints, "put_tables", moved),
    )
    with writing:
        cli(f"{line} --output run")
        own, written[:] = [*written], []
        with apart():
            cli(f"{line} --output apart")
    assert len(own) > 5 and max(own) < 600 and min(written) > 83 * 64 * 3  # checksums, and rows
    assert contents("run/model") == contents("apart/model")
    assert len([*snapshot("state").glob("entities.?.npy")]) == 4
    assert not [*Path("apart").glob("**/*.0.npy")]

    reading, read = moved_by(Checkpoints, "read_tables", moved)
    with reading:
        cli("kgtrain train --resume run --steps 60")
    assert read and max(read) < 600
    with apart():
        cli("kgtrain train --resume apart --steps 60")
    assert contents("run/model") == contents("apart/model")


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["Adagrad", "RowAdagrad"])
@pytest.mark.parametrize("other", ["--num_proc 3", "--num_proc 5", "--no_sharded --num_proc 1"])
def test_parts_resume_at_any_size_as_whole_files_do(cli, optimizer, other):
    line = f"kgtrain train graph {LINE} --optimizer {optimizer} --output"
    cli(f"{line} run")
    with apart():
        cli(f"{line} apart")
    for run in ("run", "apart"):
        cli(f"kgtrain train --resume {run} --steps 60 {other}")
    assert contents("run/model") == contents("apart/model")


@pytest.mark.parametrize("other", ["", "--num_proc 3"])
@pytest.mark.parametrize("fault", ["missing", "short", "changed"])
def test_a_damaged_part_is_named(cli, fault, other):
    cli(f"kgtrain train graph {LINE} --output run")
    held = (path := snapshot("state") / "entities.2.npy").read_bytes()
    path.unlink()
    if fault != "missing":
        path.write_bytes(held[:-9] + b"123456789" * (fault == "changed"))
    assert str(path) in cli.refusal(f"kgtrain train --resume run --steps 60 {other}")


def test_a_rank_whose_disk_fills_ends_the_run_resumably(cli):
    cli(f"kgtrain train graph {LINE} --output whole")
    write = files.write

    def filling(path, blocks):
        if path.name == "relations.3.npy" and events("run", "checkpointed"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, blocks)

    with patch.object(files, "write", filling):
        said = cli.run(f"kgtrain train graph {LINE} --output run").err
    assert "relations.3.npy: No space left" in said and "--resume run" in said
    cli("kgtrain train --resume run")
    assert events("run", "started")[-1]["first"] == 16
    assert contents("run/model") == contents("whole/model")


def test_a_rank_shows_progress_by_the_block_and_none_while_its_disk_stalls(cli):
    counts, save, write = [], sharded_tables.ShardedTables._save, files.write
    own = threading.local()

    def saving(tables, *arguments):
        own.heartbeat = tables._group.heartbeat
        return save(tables, *arguments)

    def writing(path, blocks):
        if path.name != "entities.3.npy":
            return write(path, blocks)
        heartbeat, before = own.heartbeat, own.heartbeat.cell[0]
        heartbeat.beat_if_waiting()
        stalled, checksum = heartbeat.cell[0] - before, write(path, blocks)
        counts.append((stalled, heartbeat.cell[0] - before > 0))
        return checksum

    with (
        patch.object(sharded_tables.ShardedTables, "_save", saving),
        patch.object(files, "write", writing),
    ):
        cli(f"kgtrain train graph {LINE} --output run")
    assert {*counts} == {(0, True)}


def test_the_report_and_diagnostics_read_parts(cli):
    with at_call(30, Meter, "record", interrupt):
        assert cli.run(f"kgtrain train graph {LINE} --no_keep_best --output run").status == 143
    assert "no checkpoint" not in cli("kgtrain diagnose run").err
    from kgtrain.cli.report.runs import _checkpointed

    model, _ = _checkpointed(Checkpoints(Path("run/checkpoints")))
    assert all(np.array_equal(model.arrays[n], own) for n, own in tables_of("run").items())


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(1, 9), st.booleans())
def test_parts_join_to_their_table(tmp_path_factory, owners, size, is_vector):
    folder, owners = tmp_path_factory.mktemp("parts"), np.array(owners)
    table = np.arange(3 * len(owners), dtype=np.float32).reshape(-1, 3)
    table, parts = table[:, 0] if is_vector else table, [part_names("t", k) for k in range(4)]
    for rank, (rows, ids) in enumerate(parts):
        np.save(folder / rows, table[owners == rank])
        np.save(folder / ids, np.flatnonzero(owners == rank).astype(np.int32))
    joined = JoinedTable(folder, parts)
    assert np.array_equal(np.concatenate([*arrays.blocks_of(joined, size)]), table)
    np.save(folder / parts[owners[0]][1], np.flatnonzero(owners == owners[0]) + 1)
    with pytest.raises(KgtrainError, match="ids"):
        JoinedTable(folder, parts)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--local_negatives 0", "--rel_part"])
@pytest.mark.parametrize("fault", ["missing", "short", "changed"])
def test_ranks_read_the_edges_that_the_lead_would_send(cli, moved, monkeypatch, flags, fault):
    monkeypatch.setattr(graph_shard, "ROWS_AT_ONCE", 37)
    monkeypatch.setattr(arrays.blocks_of, "__defaults__", (37,))
    cli("kgtrain partition graph --num_parts 2 --output cut")
    shutil.copytree("cut", "copy")
    held = (path := Path("copy/train_triples.npy")).read_bytes()
    path.unlink()
    if fault != "missing":
        path.write_bytes(held[:-4] if fault == "short" else held[:128] + held[128:][::-1])

    def edges(output):
        patched, sent = moved_by(graph_shard._EdgeSource, "scatter", moved)
        with patched, shards_noted() as shards:
            said = cli(f"kgtrain train cut {LINE} {flags} --output {output}").err
        return [shards[rank].edges[0].tolist() for rank in range(4)], sum(sent), said

    own, little, quiet = edges("run")
    monkeypatch.setattr(graph_shard, "file_of", lambda _: path.absolute())  # as the others see it
    theirs, much, said = edges("apart")
    assert own == theirs and contents("run/model") == contents("apart/model")
    assert little < 0.75 * much
    assert str(path) in said and "train_triples" not in quiet
