"""An entity table on disk: the order of its blocks, its buffer, and whole runs on it."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from copy import copy
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kgtrain
from kgtrain.config.buffer import ACTIVE, BufferLayout
from kgtrain.config.options import MemorySettings
from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import SIDES, SharedArray
from kgtrain.core.errors import KgtrainError
from kgtrain.core.timers import Timers
from kgtrain.data.domains import Domains
from kgtrain.data.edges import ArrayEdgeSampler
from kgtrain.distributed.group import Group
from kgtrain.heads.link.loss import gradient_blocks
from kgtrain.heads.link.sampler import Negatives, Sampler
from kgtrain.heads.link.steps import make_loss
from kgtrain.storage import buckets as bucketing
from kgtrain.storage.buckets import Buckets, partition_order
from kgtrain.storage.disk import DiskArray, DiskTables
from kgtrain.storage.tables import LocalStore, SharedTables
from tests.support import (
    at_call,
    contents,
    disk_full,
    distinct_triples,
    events,
    printed_metrics,
    random_triples,
    saved_settings,
    settings_for,
    stopped,
    tables_of,
    write_splits,
)
from tests.threads import in_threads

SMALL = "--hidden_dim 8 --batch_size 20 --neg_sample_size 10 -rc 0.01 --seed 0"
TRAIN = f"kgtrain train graph {SMALL} --buffer_rows 70"


@pytest.fixture
def graph(tmp_path):
    triples = distinct_triples(1000, 150, 3)
    splits = {"train": triples[150:], "valid": triples[:120], "test": triples[120:150]}
    return write_splits(tmp_path / "graph", **splits)


@given(st.integers(ACTIVE + 1, 90))
def test_every_two_partitions_meet_in_about_as_many_loads_as_are_foretold(count):
    order = partition_order(count).tolist()
    met = {frozenset(p) for k in range(len(order)) for p in combinations(order[k : k + ACTIVE], 2)}
    assert met == {*map(frozenset, combinations(range(count), 2))}
    assert all(len({*(run := order[k : k + ACTIVE + 1])}) == len(run) for k in range(len(order)))
    assert len(order) / count == pytest.approx(BufferLayout(count + 1, 1, 1).loads, rel=0.25)


@given(st.integers(7, 10**9), st.integers(1, 2000), st.integers(1, 10**6), st.floats(0, 1))
def test_a_layout_keeps_within_its_rows_and_has_the_negatives(entities, negatives, batches, share):
    if (least := BufferLayout.least_rows(entities, negatives, batches)) <= entities:
        layout = BufferLayout.of(entities, rows := least + int(share**4 * (entities - least)))
        assert 0.98 * rows - 7 < layout.buffer_blocks * layout.block_rows <= rows
        assert ACTIVE < layout.partitions < 530
        smallest = (layout.blocks - layout.slot_blocks) // layout.partitions
        assert (layout.slot_blocks + ACTIVE * smallest - 1) * layout.block_rows + 1 >= negatives


def held(stage):
    return stage.ids(np.arange(stage.entities))


def stages(buckets, edges, batch, epochs=1, group=None):
    """Of one worker, whose part of the edges is a run of them."""
    group, number = group or Group(), 0
    own = [each if each is None else np.array_split(each, group.size)[group.rank] for each in edges]
    while number < 2 * epochs * -(-len(edges[0]) // (batch * group.size)):
        yield (stage := buckets.stage(number, own, batch, group))
        assert stage.rounds.start == number
        number = stage.rounds.stop


@settings(max_examples=25)
@given(st.integers(30, 3000), st.floats(0.1, 1), st.integers(3, 600), st.integers(1, 3))
def test_an_epoch_has_every_edge_once_while_its_ends_are_held(
    tmp_path_factory, entities, share, count, workers
):
    """Batches of one edge need not be filled up with others."""
    layout = BufferLayout.of(entities, max(7, int(share * entities)))
    edges = triples, _ = random_triples(count, entities, 3), np.arange(count, dtype=np.float32)
    first = Buckets(layout, edges, 0, tmp_path_factory.getbasetemp())

    def work(group):
        return [*stages(copy(first), edges, 1, group=group)]

    found = [stage for own in in_threads(workers, work) for stage in own]
    for stage in found:
        some, numbers = stage.edges
        assert (some == triples[numbers.astype(int)]).all() and len(some)
        assert np.isin(some[:, ::2], held(stage)).all()
        assert {*held(stage) // layout.block_rows} == {*stage.blocks}
        assert len(stage.blocks) <= layout.buffer_blocks
    if workers == 1:
        assert sorted(np.concatenate([stage.edges[1] for stage in found])) == [*range(count)]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_large_graph_loses_hardly_an_edge_and_no_stage_follows_its_file(tmp_path, workers):
    triples = random_triples(60_000, 2000, 3)
    edges = triples, np.arange(len(triples), dtype=np.float32)
    first = Buckets(BufferLayout.of(2000, 1000), edges, 0, tmp_path)

    def work(group):
        return [stage.edges[1] for stage in stages(copy(first), edges, 10, group=group)]

    with patch.multiple(bucketing, _MOST_IN_A_STAGE=900, _EDGES_AT_ONCE=7000):
        found = [numbers for own in in_threads(workers, work) for numbers in own]
    every = np.concatenate(found)
    assert len(np.unique(every)) == len(every) > 0.995 * len(triples)
    assert max(map(len, found)) <= 900 / workers
    assert all(np.ptp(each) > 40_000 for each in found if len(each) > 600 / workers)


@pytest.mark.parametrize("batches", [3, 20, 150, 1000])
@pytest.mark.parametrize(("margin", "share"), [(1, 0.8), (2, 0.95)])
def test_the_least_buffer_trains_on_most_edges_and_the_recipes_on_nearly_all(
    tmp_path, batches, margin, share
):
    edges = random_triples(batches * 100, 20_000, 3), None
    layout = BufferLayout.of(20_000, BufferLayout.least_rows(20_000, 1, batches / margin))
    found = stages(Buckets(layout, edges, 0, tmp_path), edges, 100)
    assert sum(len(stage.edges[0]) for stage in found) > share * batches * 100


def test_a_new_limit_sizes_the_buffer_of_a_settings_file_anew(cli, graph):
    Path("run.toml").write_text(cli(f"{TRAIN} --dry_run").out)
    line = "kgtrain train graph --config run.toml --dry_run"
    assert "buffer_rows = 70" in cli(line).out
    assert "buffer_rows = 0" in cli(line, "--ram_limit", "auto").out


def test_a_refusal_names_what_keeps_the_table_off_the_disk(cli, graph):
    line = f"kgtrain train graph {SMALL} --batch_size 2 --neg_sample_size 2"
    line += " --hidden_dim 4000000 --ram_limit 1GB --output run"
    assert "since --buffer_rows 0" in cli.refusal(line, "--buffer_rows", 0)
    assert "since --diagnostics keeps" in cli.refusal(line, "--diagnostics")


def test_hubs_are_always_held_and_the_others_find_new_company(tmp_path):
    triples = random_triples(5000, 700, 3)
    triples[::2, 2] = np.resize([5, 333, 690], 2500)
    buckets = Buckets(BufferLayout.of(700, 140), (triples, None), 0, tmp_path)
    found = [*stages(buckets, (triples, None), 10, epochs=2)]
    for stage in found:
        assert (stage.presence(hubs := np.array([5, 333, 690])) == 1).all() and np.isin(
            hubs, held(stage)
        ).all()
    shares = np.bincount(np.concatenate([held(stage) for stage in found])) / len(found)
    assert np.median(shares) == pytest.approx(found[0].shares.min(), rel=0.1)
    rare = int(shares.argmin())
    companions = Counter(e for stage in found if rare in held(stage) for e in held(stage))
    is_constant = [count == companions[rare] for count in companions.values()]
    assert len(companions) > 680 and sum(is_constant) <= 20 + 3  # the hubs' slot, and by chance


@pytest.mark.parametrize("is_typed", [False, True])
def test_corrected_negatives_count_every_entity_once(tmp_path, is_typed):
    """Which makes a softmax over them an unbiased estimate of that over the whole graph."""
    triples, types = random_triples(6000, 420, 1), (np.arange(420) % 2).astype(np.int16)
    triples[:, 2] = triples[:, 2] // 2 * 2
    triples[::2, 2] = triples[::2, 2] % 20
    domains = Domains(types, np.array([[True, False]]), np.zeros((2, 1), int)) if is_typed else None
    own = settings_for("ComplEx", loss_genre="Softmax", neg_sample_size=30)
    whole = Negatives(ArrayEdgeSampler(triples, None), 420, own, domains)
    buckets = Buckets(BufferLayout.of(420, 140), (triples, None), 0, tmp_path)
    totals, draws, random = np.zeros(420), 0, np.random.default_rng(0)
    for stage in stages(buckets, (triples, None), 10, epochs=4):
        negatives, relations = whole.within(stage), np.zeros((len(stage.rounds), 1), int)
        drawn = negatives.draw(random, SIDES[0], relations)
        np.add.at(totals, drawn, np.exp(negatives.logq(SIDES[0], relations, relations, drawn)))
        draws += len(drawn)
    shares = (totals / draws)[:: 1 + is_typed]
    assert shares[:10].mean() == pytest.approx(1, abs=0.1) == shares[20:].mean()
    assert shares.min() > 0.4


@pytest.mark.parametrize("shape", [(300,), (300, 5), (2100, 128)])
def test_an_array_on_disk_is_as_one_in_memory(tmp_path, shape):
    random = np.random.default_rng(0)
    plain = SharedArray.copy_of(random.random(shape, np.float32)).array  # which starts at a page
    disk = DiskArray.zeros(shape, np.float32, tmp_path)
    assert not disk[:].any() and not [*tmp_path.iterdir()]
    disk.write(0, plain)
    disk[7:9] = plain[7:9] = np.ones((2, *shape[1:]))
    disk.read(0, again := SharedArray.zeros(shape, np.float32).array)
    assert (again == plain).all()
    for rows in slice(290, 10**6), np.array([3, 4, 5, 9, 8, 8, 299]), np.array([], int):
        assert np.array_equal(disk[rows], plain[rows])
    with pytest.raises(KgtrainError, match="cut short"):
        disk[np.array([shape[0]])]


@pytest.mark.parametrize(
    ("model", "values"),
    [
        ("ComplEx", {"optimizer": "Adagrad", "loss_genre": "Softmax", "neg_deg_sample": True}),
        ("TransR", {}),
        ("RotatE", {"fused": False}),
    ],
)
@pytest.mark.parametrize("entities", [200, 2001])  # blocks of one row, and a last one that is short
def test_the_same_batches_give_the_bytes_of_tables_in_memory(tmp_path, model, values, entities):
    own, triples = settings_for(model, **values), random_triples(1500, entities, 4)
    specs, layout = ScoreSpec.of(own.model).tables(entities, 4), BufferLayout.of(entities, 1000)
    arguments = specs, own.train.row_wise, 0, lambda table, ids: ids % 3 == 0
    both = disk, memory = DiskTables(*arguments, layout, tmp_path), SharedTables(*arguments)
    disk.randomise(), memory.randomise()
    first = memory.values["entities"].copy()
    stores = [each.store(gradient_blocks(specs, own), False, False) for each in both]
    sampler = Sampler(ArrayEdgeSampler(triples, None), entities, own, 0)
    loss = make_loss(own, specs, Timers())
    buckets = Buckets(layout, (triples, None), 0, tmp_path)
    for stage in stages(buckets, (triples, None), own.batch.triples, epochs=2):
        stores[0].hold(stage.blocks, stage.upcoming, Group())
        for step in stage.rounds:
            batch = sampler.within(stage).batch(step)
            for store in stores:
                loss.step(batch, store.pull(loss.needs(batch)), gradients := store.blank())
                store.push(gradients, 0.1)
            if step % 25 == 0:
                stores[0].publish()
    stores[0].publish()
    for part in ("values", "states"):
        for name, table in getattr(memory, part).items():
            assert np.array_equal(getattr(disk, part)[name][:], table)
    changed = (first != memory.values["entities"]).any(axis=1)
    assert not changed[::3].any() and changed[1::3].mean() > 0.7


def test_workers_lose_no_update_between_them(tmp_path):
    """Each adds 1 to every third held row, so the right sums are known."""
    own, triples = settings_for("DistMult"), random_triples(3000, 2001, 4)
    specs, layout = ScoreSpec.of(own.model).tables(2001, 4), BufferLayout.of(2001, 1000)
    tables = DiskTables(specs, True, 0, None, layout, tmp_path)
    found = [*stages(Buckets(layout, (triples, None), 0, tmp_path), (triples, None), 50, epochs=3)]

    def work(group):
        store = tables.store({}, False, False)
        for number, stage in enumerate(found):
            store.hold(stage.blocks, stage.upcoming, group)
            table, places = store.pull({"entities": held(stage)[group.rank :: 3]})["entities"]
            table[places] += 1
            if number % 10 == 0:
                store.publish()
        store.publish()

    in_threads(3, work)
    expected = np.bincount(np.concatenate([held(stage) for stage in found]))
    assert (tables.values["entities"][:] == expected[:, None]).all()


@pytest.mark.parametrize(
    ("text", "size"), [("4GB", 4e9), ("4g", 4e9), ("1.5 GiB", 1.5 * 2**30), ("900M", 9e8)]
)
def test_a_limit_is_a_size_with_its_unit(text, size):
    assert MemorySettings(ram_limit=text).limit == size


@pytest.mark.parametrize("text", ["4", "", "GB", "-1GB", "0GB", "4,5GB", "4 gigs", "nanGB"])
def test_any_other_limit_is_refused(text):
    with pytest.raises(KgtrainError, match="--ram_limit"):
        MemorySettings(ram_limit=text)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--keep_best --optimizer RowAdagrad", "--refit"])
def test_a_stopped_run_resumes_to_the_bytes_of_an_unbroken_one(cli, graph, flags):
    line = f"{TRAIN} --steps 120 --eval_interval 30 --patience 0 --checkpoint_interval 1 {flags}"
    printed = cli(f"{line} --output whole").out
    assert saved_settings("whole")["buffer_rows"] == 70
    assert printed_metrics(printed) == printed_metrics(cli("kgtrain eval whole").out)
    for update in (2, 85, 86, 107):  # an epoch has 86 steps
        shutil.rmtree("run", ignore_errors=True)
        stopped(cli, f"{line} --output run", update)
        assert cli("kgtrain train --resume run").out == printed
        assert contents("run/model") == contents("whole/model")


def test_a_run_moves_between_disk_and_memory_and_numbers_of_workers(cli):
    line = "kgtrain train sample --hidden_dim 32 --neg_sample_size 100 -rc 0.01 --seed 0"
    alone = float(cli(f"{line} --steps 900 --lr_decay 0 --output whole").out.split()[1])
    cli(f"{line} --steps 301 --lr_decay 0 --output run")
    cli("kgtrain train --resume run --steps 700 --buffer_rows 800 --num_proc 2")
    assert saved_settings("run")["buffer_rows"] == 800
    last = cli("kgtrain train --resume run --steps 900 --ram_limit 100GB")
    assert saved_settings("run")["buffer_rows"] == 0
    assert float(last.out.split()[1]) == pytest.approx(alone, abs=0.03) and alone > 0.5


def test_a_model_from_disk_grows_there_and_can_be_diagnosed(cli, graph):
    cli(f"{TRAIN} --steps 50 --output old")
    with open(graph / "train.tsv", "a") as file:
        file.writelines(f"new\tr0\te{k}\n" for k in range(9))
    cli("kgtrain train graph --init_from old --freeze_known --buffer_rows 70 --output run")
    before, after = (tables_of(run)["entities"] for run in ("old", "run"))
    assert np.array_equal(after[:-1], before) and after[-1].any()
    cli("kgtrain diagnose run")


def test_python_trains_on_disk_without_a_folder_and_forgets_its_limit(graph):
    values = {"hidden_dim": 8, "neg_sample_size": 10, "batch_size": 20, "steps": 20}
    with pytest.raises(KgtrainError, match="under --ram_limit"):
        kgtrain.train(graph, ram_limit="1MB", **values)
    assert len(kgtrain.train(graph, buffer_rows=70, **values).predict("e1", "r1")) == 10


def test_a_buffer_too_small_is_refused_with_the_least_that_works(cli, graph):
    line = f"kgtrain train graph {SMALL} --steps 10 --output run --buffer_rows"
    (least,) = re.findall(r"at least (\d+)", cli.refusal(line, 3))
    assert "at least" in cli.refusal(line, int(least) - 1) and not Path("run").exists()
    assert "--neg_sample_size" in cli.refusal(line, 70, "--neg_sample_size", -1)
    cli(line, least)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="peak sizes are Linux's")
def test_a_limit_too_small_is_refused_with_the_least_that_works_and_that_goes_to_disk(tmp_path):
    ends = np.random.default_rng(0).permutation(100_000).reshape(-1, 2)
    write_splits(tmp_path / "graph", train=np.insert(ends, 1, 0, axis=1))
    line = "kgtrain train graph --output run --hidden_dim 2000 --steps 4 --no_checkpoints"
    command = [sys.executable, "-m", *line.split(), "--ram_limit"]
    done = subprocess.run([*command, "50MB"], cwd=tmp_path, capture_output=True, text=True)
    (least,) = re.findall(r"raise that to (\d+MB)", done.stderr)
    assert done.returncode == 1 and not (tmp_path / "run").exists()
    subprocess.run([*command, least], cwd=tmp_path, check=True)
    assert 0 < saved_settings(tmp_path / "run")["buffer_rows"] < 60_000
    shutil.rmtree(tmp_path / "run")


def test_too_little_disk_is_refused_with_the_bytes_that_the_dry_run_gives(cli, graph):
    def foretold(*flags):
        (size,) = re.findall(r"disk, at the most: (\S+) MB", cli(line, "--dry_run", *flags).out)
        return float(size) * 1e6

    line = f"{TRAIN} --hidden_dim 2000 --no_keep_best --output run"
    assert foretold() - foretold("--buffer_rows", 0) == pytest.approx(150 * 2000 * 8, rel=0.1)
    with patch.object(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 0, 10**6)):
        (needed,) = re.findall(r"needs (\S+) bytes of disk", cli.refusal(line))
    assert int(needed.replace(",", "")) == pytest.approx(foretold(), abs=1e5)


@pytest.mark.parametrize("write", [700, 1500])
def test_a_write_that_fails_ends_the_run_resumably(cli, graph, write):
    line = f"{TRAIN} --steps 200 --no_valid --checkpoint_interval 10"
    cli(f"{line} --output whole")
    with at_call(write, os, "pwritev", disk_full):
        said = cli.run(f"{line} --output run")
    assert said.status == 1 and "cannot write run: No space left" in said.err
    cli("kgtrain train --resume run")
    assert 0 < events("run", "started")[-1]["first"] < 200
    assert contents("run/model") == contents("whole/model")


def test_a_diverged_table_on_disk_is_not_saved(cli, graph):
    def spoil(store, gradients, lr):
        store._tables["entities"].values.array[0] = 1e12

    with patch.object(LocalStore, "push", spoil):
        assert "too large" in cli.refusal(f"{TRAIN} --steps 1 --no_valid --output run")
    assert not Path("run/model").exists()
