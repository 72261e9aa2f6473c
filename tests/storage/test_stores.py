import threading
import time

import numpy as np
import pytest

from kgtrain.config.options import TrainSettings
from kgtrain.config.spec import TableSpec
from kgtrain.core.arrays import Rows
from kgtrain.core.seeds import Stream, generator
from kgtrain.core.timers import Timers
from kgtrain.distributed.group import Group, broadcast_object
from kgtrain.heads.steps import HostSteps
from kgtrain.storage import tables
from kgtrain.storage.sharded_tables import ShardedTables
from kgtrain.storage.shards import Placement
from kgtrain.storage.tables import GradientSpec
from kgtrain.training.loop import Every, Meter, run_loop
from kgtrain.training.schedule import Schedule, TrainerState
from tests import threads
from tests.support import contents, random_triples, write_splits

STEPS = 12


def random_table(*spec):
    (held := tables.SharedTables({"only": TableSpec(*spec)}, True, 0)).randomise()
    return held.tables["only"]


class OneRowAStep:
    """A sampler and a head. Step k pushes row k, so the table shows which updates are in."""

    def __init__(self, table):
        self.table, self.seen = table, []

    def batch(self, step):
        return np.array([step])

    def needs(self, batch):
        return {"entities": batch}

    def step(self, batch, rows, out):
        self.seen.append(np.count_nonzero(self.table.state.array))
        out["only"].add(Rows(*rows["entities"]), np.full((1, 4), batch[0] + 1, np.float32))
        return {"loss": 0.0}


def run(store_class, interval=STEPS + 1):
    """The table, and how many updates it held at each step and at each periodic task."""
    table, timers, at_tasks = random_table(STEPS, 4, 1.0), Timers(), []
    store = store_class({"entities": table}, {"only": GradientSpec("entities", 1, 4)})
    head = OneRowAStep(table)
    task = Every(interval, lambda _: at_tasks.append(np.count_nonzero(table.state.array)))
    settings = TrainSettings(steps=STEPS, lr=0.1)
    schedule = Schedule(Group(), settings, TrainerState.first(settings))
    steps = HostSteps(head.batch, store, head, timers, "float32")
    run_loop(
        steps, schedule, [task], Meter(steps, Group(), schedule, 1, timers, lambda _: None), timers
    )
    return table, head.seen, at_tasks


@pytest.fixture
def updaters(monkeypatch):
    """Slows each update down. Lists the threads that made them."""
    threads, adagrad = [], tables.row_adagrad

    def slowly(*arguments):
        threads.append(threading.current_thread())
        time.sleep(0.01)
        adagrad(*arguments)

    monkeypatch.setattr(tables, "row_adagrad", slowly)
    return threads


def test_an_asynchronous_update_is_at_most_one_step_stale_and_never_lost(updaters):
    table, seen, _ = run(tables.AsyncStore)
    state, values = table.state.array.copy(), table.values.array.copy()
    assert threading.current_thread() not in updaters
    assert all(step - 1 <= updates <= step for step, updates in enumerate(seen))
    expected, in_step, _ = run(tables.LocalStore)
    assert in_step == list(range(STEPS))
    assert np.array_equal(values, expected.values.array)
    assert state.tolist() == [(step + 1) ** 2 for step in range(STEPS)]


@pytest.mark.usefixtures("updaters")
def test_a_periodic_task_sees_every_update_before_it():
    assert run(tables.AsyncStore, interval=4)[2] == [4, 8, 12]


def test_rows_start_uniform_within_their_range():
    values = random_table(1000, 100, 0.3).values.array
    quartiles = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
    assert quartiles == pytest.approx([-0.3, -0.15, 0, 0.15, 0.3], abs=0.003)


def test_a_step_is_damped_by_what_a_rows_occurrences_have_in_common():
    random = np.random.default_rng(0)
    table, ids = random_table(3, 21, 1.0), np.array([0, 0, 0, 1, 2, 2])
    gradients = (random.normal(size=(6, 21)) + 1).astype(np.float32)
    gradients[5] = -gradients[4] / 2
    before = table.values.array.copy()
    store = tables.LocalStore(
        {"relations": table}, {"r": GradientSpec("relations", 3, 21, damping=8)}
    )
    (out := store.blank())["r"].add(Rows(table.values.array, ids), gradients)
    store.push(out, 0.1)
    for row in range(3):
        own = gradients[ids == row].astype(float)
        pairs = own @ own.T / 21
        state, common = np.trace(pairs), max(pairs.sum() - np.trace(pairs), 0)
        assert table.state.array[row] == pytest.approx(state, rel=1e-5)
        moved = before[row] - 0.1 * own.sum(0) / (state + 8 * common) ** 0.5
        assert table.values.array[row] == pytest.approx(moved, abs=1e-6)


SPECS = {"entities": TableSpec(11, 3, 1.0), "relations": TableSpec(4, 2, 1.0)}


def is_odd(name, ids):
    return ids % 2 == 1


class Rank:
    """The first rank does the `work`, and the others obey it or join its pulls."""

    def __init__(self, specs, work):
        self.specs, self.work = specs, work

    def run(self, group, _):
        placements = {name: Placement(spec.rows, group.size) for name, spec in self.specs.items()}
        held = ShardedTables(self.specs, True, 0, is_odd, placements, 20, group)
        if group.rank == 0:
            self.work(held)
            broadcast_object(group, None)
        while group.rank and (order := broadcast_object(group)):
            held.obey(order)
        return held.pull({name: np.array([3, 1, 2, 1]) for name in self.specs})


@pytest.mark.parametrize("specs", [SPECS, {}])
def test_sharded_tables_are_read_and_edited_as_shared_ones(specs):
    (shared := tables.SharedTables(specs, True, 0, is_odd)).randomise()

    def work(held):
        held.randomise()
        with held.edited() as arrays:
            for name, array in arrays.items():
                assert array.all()
                array[...] = shared.values[name]
        assert held.values.keys() == held.states.keys() == specs.keys()
        for name, table in held.values.items():
            expected = shared.values[name]
            for rows in (slice(1, 9), np.array([3, 0, 3, 1]), np.array([[2], [1]]), np.arange(0)):
                assert np.array_equal(table[rows], expected[rows])
            assert (table.shape, table.dtype) == (expected.shape, expected.dtype)
            assert held.states[name].shape == shared.states[name].shape
            with pytest.raises(IndexError):
                table[np.array([len(table)])]

    with threads.leading(rank := Rank(specs, work), 3) as group:
        pulled = rank.run(group, None)
    for name, values in shared.values.items():
        assert np.array_equal(pulled[name].table[pulled[name].ids], values[[3, 1, 2, 1]])
        assert shared.tables[name].frozen.array.tolist()[:3] == [False, True, False]


@pytest.mark.parametrize("cores", [1, 2, 5])
@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (7, 3), (16, 4)])
def test_any_number_of_threads_fill_a_table_with_one_stream(monkeypatch, cores, shape):
    monkeypatch.setattr(tables, "_FLOATS_AT_ONCE", 4)
    monkeypatch.setattr(tables, "allowed_cores", lambda: cores)
    spec = TableSpec(*shape, 0.3)
    tables.randomise(values := np.zeros(shape, np.float32), spec, 5, 1, 2)
    stream = generator(5, Stream.TABLE, 1, 2).random(shape, np.float32)
    assert values.tobytes() == ((stream - 0.5) * (2 * spec.init_range)).tobytes()


@pytest.mark.parametrize(
    ("flags", "is_early"),
    [
        ("--recipe dglke", True),
        ("--recipe dglke --optimizer Adagrad --num_thread 2", True),
        ("--recipe dglke --variance_reduction scsg --megabatch_size 2 --vr_from_epoch 2", True),
        ("--regularizer DURA", False),
    ],
)
def test_matrices_updated_early_get_the_bytes_of_one_update(
    cli, tmp_path, monkeypatch, flags, is_early
):
    write_splits(tmp_path / "graph", train=random_triples(100, 30, 7))
    line = "kgtrain train graph --model_name RESCAL --hidden_dim 210 --batch_size 40 --steps 12"
    line += f" --neg_sample_size 20 --seed 0 -rc 1e-4 {flags} --output"
    calls, update = [], tables.EmbeddingTable.update
    monkeypatch.setattr(tables.EmbeddingTable, "update", lambda *own: calls.append(update(*own)))
    cli(line, "early")
    count = len(calls)
    monkeypatch.setattr(tables.LocalStore, "allow_early_updates", lambda *_: None)
    cli(line, "late")
    assert contents("early/model") == contents("late/model")
    assert (count > len(calls) - count) == is_early
