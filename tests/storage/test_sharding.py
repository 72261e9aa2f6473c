"""Sharded runs against one process. Ranks are threads here, but where a test says otherwise."""

import re
import tomllib
from dataclasses import astuple, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.config.settings import Settings
from kgtrain.core import arrays, files
from kgtrain.data.edges import ArrayEdgeSampler
from kgtrain.data.sources import load_graph
from kgtrain.distributed import supervisor
from kgtrain.heads.link.sampler import Batch, Sampler
from kgtrain.kernels.cpu.messages import pack, unpack
from kgtrain.storage.sharded import ShardedStore
from kgtrain.storage.shards import ListedPlacement, Shard
from kgtrain.training import workers
from kgtrain.training.loop import Meter
from tests import threads
from tests.support import (
    MODELS,
    WIDENED,
    Trainer,
    assert_close,
    at_call,
    contents,
    events,
    interrupt,
    metrics_in,
    random_triples,
    saved_settings,
    shards_noted,
    tables_of,
    write_splits,
)

SMALL = "--hidden_dim 10 --batch_size 20 --neg_sample_size 5 --seed 0"
EXACT = f"{SMALL} --precision float32 --no_valid --no_test --lr 0.05 --lr_decay 0 --init_size 0.3"
MARGINS = "--recipe dglke -adv -g 3 -rc 0"


@pytest.fixture(autouse=True)
def graph(tmp_path, monkeypatch):
    """Of 41 entities, so that no number of ranks shares them evenly."""
    monkeypatch.setattr(workers, "leading", threads.leading)
    monkeypatch.setattr(files, "_BYTES_AT_ONCE", 500)
    triples = np.random.default_rng(0).permutation(np.unique(random_triples(1000, 41, 5), axis=0))
    train, valid, test = triples[150:], triples[:120], triples[120:150]
    return write_splits(tmp_path / "graph", train=train, valid=valid, test=test)


@pytest.fixture
def shards():
    with shards_noted() as found:
        yield found


def rounds_of(settings, shards, entities):
    """The batches of each round."""
    samplers = [
        Sampler(ArrayEdgeSampler(*shard.edges), entities, settings, rank, None, shard.locality)
        for rank, shard in sorted(shards.items())
    ]
    size, steps = len(samplers), settings.train.steps
    return [[s.batch(k) for s in samplers[: steps - k * size]] for k in range(settings.rounds)]


def joined_step(trainer, settings, batches):
    """One step on the batches as one, with its loss scaled from their mean to their sum."""
    count, columns = len(batches), zip(*(astuple(batch)[1:] for batch in batches), strict=True)
    batch = Batch(batches[0].side, *(np.concatenate(c) for c in columns if c[0] is not None))
    wide = settings.changed(
        batch_size=count * settings.batch.triples,
        chunk_size=settings.batch.chunk,
        regularization_coef=count * settings.loss.regularization_coef,
    )
    joined = Trainer(wide, trainer.values)
    _, gradients = joined.compute(replace(batch, weights=count * batch.weights))
    trainer.store.push(gradients, settings.train.lr)


def check_against_one_process(cli, shards, line, step=joined_step, is_real=False):
    cli(f"{line} --steps 0 --output start")
    with patch.object(workers, "leading", supervisor.leading if is_real else threads.leading):
        cli(f"{line} --steps 13 --output run")  # which leaves some ranks out of the last round
    settings, start = Settings.pick(saved_settings("run")), tables_of("start")
    alone = Trainer(settings, start)
    for batches in rounds_of(settings, shards, len(start["entities"])):
        step(alone, settings, batches)
    for name, table in tables_of("run").items():
        assert_close(table - start[name], alone.values[name] - start[name], 1e-3)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_real_ranks_give_the_tables_of_one_process_on_the_joined_batches(cli, shards, ranks):
    line = f"kgtrain train graph {EXACT} -rc 0.05 --sharded --num_proc {ranks}"
    check_against_one_process(cli, shards, line, is_real=True)


@pytest.mark.parametrize(
    "ranks", [pytest.param(n, marks=[pytest.mark.slow] * (n != 3)) for n in (2, 3, 4)]
)
@pytest.mark.parametrize(
    "flags",
    [
        *(f"{MARGINS} --model_name {name}{WIDENED.get(name, '')}" for name in MODELS),
        f"{MARGINS} --rel_part --neg_deg_sample --no_fused",
        "-rc 0.05 --model_name RESCAL --rel_part --num_thread 2",
        "-rc 0.05 --relation_prediction 0.5 --rel_part --neg_sample_size -1",
        "-rc 0.05 --optimizer RowAdagrad",
    ],
)
def test_so_does_every_model(cli, shards, flags, ranks):
    line = f"kgtrain train graph {EXACT} {flags} --sharded --num_proc {ranks}"
    check_against_one_process(cli, shards, line)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("flags", ["-rc 0.05", "-rc 0.05 --optimizer RowAdagrad", MARGINS])
def test_so_do_ranks_with_local_negatives(cli, shards, monkeypatch, flags, ranks):
    monkeypatch.setattr("kgtrain.config.settings._LEAST_SHARD", 0.01)
    line = f"kgtrain train graph {EXACT} {flags} --local_negatives 0.8 --sharded --num_proc {ranks}"
    check_against_one_process(cli, shards, line)
    assert shards[0].locality.share == 0.8


def test_answers_and_most_negatives_are_local_and_the_rest_come_from_everywhere(cli, shards):
    triples = random_triples(9000, 900, 3)
    triples[:600, 2] = 7
    lines = (f"e{h}\tr{r}\te{t}\t{1 + h % 5}\n" for h, r, t in triples)
    Path("g.tsv").write_text("".join(lines))
    flags = "--neg_sample_size 20 --chunk_size 20 --has_edge_importance --no_normalize_weights"
    cli(f"kgtrain train g.tsv {EXACT} {flags} --steps 0 --sharded --num_proc 3 --output run")
    graph, owners = shards[0].whole, shards[0].by_entity.owners
    weighted = sorted(np.column_stack([graph.splits["train"], graph.weights]).tolist())
    for side in ("tail", "head"):
        own = [np.column_stack(shard.locality.edges[side]) for shard in shards.values()]
        assert sorted(np.concatenate(own).tolist()) == weighted
        assert {len(each) for each in own} == {3000}
    settings = Settings.pick(saved_settings("run")).changed(steps=3 * 9000)
    batches = [each[1] for each in rounds_of(settings, shards, 900)]
    answers, negatives = (
        np.concatenate([getattr(batch, name) for batch in batches], axis=None)
        for name in ("answers", "negatives")
    )
    is_hub = answers == graph.entities.to_pylist().index("e7")
    assert np.mean(is_hub) == pytest.approx(600 / 9000 / 2, rel=0.2)
    assert np.mean(owners(answers[~is_hub]) == 1) > 0.95
    assert np.mean(owners(negatives) == 1) == pytest.approx(0.95 + 0.05 / 3, abs=0.005)
    assert len(np.unique(negatives)) == 900
    # The correction is that of one process, since a rank's rows stand for all.
    degrees = np.bincount(graph.splits["train"][:, 2])[batches[0].negatives[0]]
    assert_close(batches[0].logq[0, 20:], -np.log(20 / 900 + 19 * degrees / 9000))


@pytest.mark.parametrize(
    "flags", ["--rel_part", "--local_negatives 0", "--neg_sample_size 50", "--num_proc 9", MARGINS]
)
def test_no_negatives_are_local_where_a_shard_would_be_no_fair_sample(cli, shards, flags):
    write_splits(Path("g"), train=random_triples(9000, 900, 3))
    line = f"kgtrain train g {EXACT} --steps 0 --sharded --num_proc 2 --output run --overwrite"
    cli(line)
    assert shards[0].locality
    cli(f"{line} {flags}")
    assert not shards[0].locality


@pytest.mark.parametrize(
    ("flags", "overlaps"),
    [("", True), ("--seed 1", False), ("--no_async_update", False), ("--num_proc 30", False)],
)
def test_ranks_overlap_unless_the_run_must_repeat_or_has_few_edges(cli, flags, overlaps):
    write_splits(Path("g"), train=random_triples(60_000, 900, 3))
    said = cli(f"kgtrain train g --dry_run --sharded --num_proc 2 {flags}").out
    assert tomllib.loads(said)["async_update"] == overlaps


@pytest.mark.parametrize(
    ("flags", "overlaps"),
    [
        ("", True),
        ("--num_proc 3", True),
        ("--no_async_update", False),
        ("--no_sharded --num_proc 1", False),
        ("--num_proc 30", False),
        ("--num_proc 30 --async_update", True),
    ],
)
def test_a_resumed_run_overlaps_only_where_that_is_harmless(cli, shards, flags, overlaps):
    write_splits(Path("g"), train=random_triples(3000, 90, 3))
    sizes = "--hidden_dim 8 --batch_size 20 --steps 2 --no_valid"
    cli(f"kgtrain train g {sizes} --sharded --num_proc 2 --output run")
    said = cli(f"kgtrain train --resume run --dry_run {flags}").out
    assert tomllib.loads(said)["async_update"] == overlaps


def test_local_negatives_that_the_data_rules_out_get_a_note(cli):
    write_splits(Path("g"), train=random_triples(9000, 900, 3))
    cli("kgtrain partition g --num_parts 2 --method metis --output cut")
    flags = f"{EXACT} --dry_run --sharded --local_negatives 0.5 --num_proc"
    assert "--local_negatives has no effect" not in cli(f"kgtrain train g {flags} 2").err
    assert "so few entities" in cli(f"kgtrain train g {flags} 9").err
    assert "no effect on a partition by METIS" in cli(f"kgtrain train cut {flags} 2").err


def test_a_dry_run_plans_for_each_number_of_hosts(cli):
    said = cli("kgtrain train sample --dry_run --sharded --num_proc 6").out.replace(",", "")
    each, sent = (float(re.search(rf"{n}: (\S+) MB", said)[1]) for n in ("6 ranks", "in a step"))
    rows = [[*map(float, re.findall(r"[\d.]+", line))] for line in said.splitlines()[-4:]]
    assert [row[:2] for row in rows] == [[1, 6], [2, 3], [3, 2], [6, 1]]
    for _, ranks, memory, leaving, *_ in rows:
        assert memory == pytest.approx(ranks * each, abs=0.5)
        assert leaving == pytest.approx(ranks * sent * (6 - ranks) / 5, abs=0.15)
    assert rows[0][4] < rows[1][4]


def test_so_do_empty_shards_and_weights(cli, shards):
    Path("g.tsv").write_text("a\tr\tb\t1\nb\tr\tc\t2\nc\tr\ta\t3\na\tr\tc\t4\nb\tr\ta\t5\n")
    line = f"kgtrain train g.tsv {EXACT} {MARGINS} --has_edge_importance --sharded --num_proc 4"
    check_against_one_process(cli, shards, line, is_real=True)
    assert sorted(shards[0].by_entity.count(rank) for rank in range(4)) == [0, 1, 1, 1]
    assert sorted(np.concatenate([shard.edges[1] for shard in shards.values()])) == [1, 2, 3, 4, 5]


def test_a_penalty_on_distinct_rows_counts_them_in_each_ranks_batch(cli, shards):
    def summed_step(trainer, settings, batches):
        parts = [Trainer(settings, trainer.values).compute(batch)[1] for batch in batches]
        total = trainer.store.blank()
        for name, block in total.items():
            for part in (gradients[name] for gradients in parts):
                block.grow(len(part.ids))
                slots, first = block.claim(part.ids)
                block.sums[slots[first]] = block.squares[slots[first]] = 0
                block.sums[slots] += part.sums[: len(slots)]
                block.squares[slots] += part.squares[: len(slots)]
        trainer.store.push(total, settings.train.lr)

    line = f"kgtrain train graph {EXACT} {MARGINS} -rc 0.01 --sharded --num_proc 3"
    check_against_one_process(cli, shards, line, summed_step)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("method", ["random", "relation", "metis"])
def test_a_partition_trains_on_any_ranks_with_negatives_from_everywhere(cli, shards, method, ranks):
    cli(f"kgtrain partition graph --num_parts 2 --method {method} --output cut")
    line = f"kgtrain train cut {EXACT} -rc 0.05 --sharded --num_proc {ranks}"
    check_against_one_process(cli, shards, line)
    edges = np.concatenate([shard.edges[0] for shard in shards.values()])
    assert sorted(edges.tolist()) == sorted(load_graph("graph").splits["train"].tolist())
    settings = Settings.pick(saved_settings("run")).changed(steps=200 * ranks)
    drawn = [batches[-1].negatives for batches in rounds_of(settings, shards, 41)]
    assert len(np.unique(drawn)) == 41 and settings.train.rel_part == (method == "relation")
    if method == "metis" and ranks % 2 == 0:
        owners = shards[0].by_entity.owners(np.arange(41))
        assert np.array_equal(owners // (ranks // 2), np.load("cut/entity_parts.npy"))
        cli("kgtrain train --resume run --steps 20 --num_proc 2")
        assert isinstance(shards[0].by_entity, ListedPlacement)


def test_a_relation_that_one_rank_trains_is_its_own(cli, shards):
    write_splits(Path("g"), train=random_triples(2000, 50, 40))
    cli(f"kgtrain train g {EXACT} --steps 0 --rel_part --sharded --num_proc 3 --output run")
    for rank, shard in shards.items():
        rows = np.concatenate([shard.edges[0][:, 1], shard.edges[0][:, 1] + 40])
        assert set(shard.placement("relations", 80).owners(rows)) == {rank}


@pytest.mark.parametrize("optimizer", ["Adagrad", "RowAdagrad"])
def test_an_overlapped_round_lacks_only_the_update_before_it(cli, shards, optimizer, monkeypatch):
    # With the trader's work put off until it is awaited, a rank's own rows lag as far as any.
    class Late:
        def __init__(self, *_, **__):
            self.done = None

        def submit(self, work, *arguments):
            late = Late()
            late.work = lambda: work(*arguments)
            return late

        def result(self):
            self.done = self.done or self.work()
            return self.done

    def stale_step(trainer, settings, batches):
        history.append(Trainer(settings, trainer.values))
        old = history[-2:][0]
        old.store = trainer.store
        joined_step(old, settings, batches)

    history = []
    monkeypatch.setattr("kgtrain.storage.sharded.ThreadPoolExecutor", Late)
    monkeypatch.setattr("kgtrain.training.schedule.CheckpointTrigger.is_due", lambda *_: False)
    flags = f"-rc 0.05 --optimizer {optimizer} --async_update --log_interval 99"
    line = f"kgtrain train graph {EXACT} {flags} --sharded --num_proc 3"
    check_against_one_process(cli, shards, line, stale_step)


@pytest.mark.parametrize(
    ("training", "ranking"),
    [
        ("--async_update", ""),
        ("--model_name TransR --rel_part", "--num_thread 3"),
        ("--model_name RotatE --no_fused", "--no_eval_filter"),
        ("--model_name RESCAL", "--eval_percent 0.5"),
        ("", "--neg_sample_size_eval 9 --batch_size_eval 4 --neg_deg_sample_eval"),
    ],
)
def test_ranks_are_those_of_the_saved_model(cli, monkeypatch, training, ranking):
    monkeypatch.setattr("kgtrain.inference.evaluator.TRIPLES_PER_BLOCK", 7)
    monkeypatch.setattr("kgtrain.inference.evaluator.CANDIDATES_PER_BLOCK", 3)
    flags = f"{SMALL} -rc 0.01 --steps 30 --eval_interval 5 --no_keep_best --patience 0 {training}"
    cli(f"kgtrain train graph {flags} {ranking} --sharded --num_proc 3 --output run")
    for event in events("run", "evaluated")[-2:]:
        line = f"kgtrain eval run --split {event['split']} --seed 0 --json {ranking}"
        assert event["metrics"] == metrics_in(cli(line + " --no_fused" * ("fused" in flags)).out)


def test_a_stopped_run_resumes_to_the_same_bytes_and_at_any_size(cli, monkeypatch):
    monkeypatch.setattr("kgtrain.training.schedule._SECONDS_BETWEEN_LOOKS", 0)
    flags = "-rc 0.01 --steps 40 --eval_interval 3 --patience 0 --sharded --num_proc 3"
    line = f"kgtrain train graph {SMALL} {flags} --output"
    cli(f"{line} whole")
    for other in ("", "--num_proc 2", "--num_proc 4", "--num_proc 1", "--no_sharded --num_proc 1"):
        with at_call(14, Meter, "record", interrupt):
            assert cli.run(f"{line} run --overwrite").status == 143
        cli(f"kgtrain train --resume run {other}")
        assert (
            0 < events("run", "started")[-1]["first"] < 40 == events("run", "trained")[-1]["steps"]
        )
        assert (contents("run/model") == contents("whole/model")) == (not other)


def test_a_checkpoint_passes_through_any_ranks_unchanged(cli):
    cli(f"kgtrain train graph {SMALL} -rc 0.01 --steps 9 --no_valid --output run")
    before = tables_of("run")
    cli("kgtrain train --resume run --sharded --num_proc 4 --steps 9")
    assert all(np.array_equal(before[name], table) for name, table in tables_of("run").items())
    assert events("run", "started")[-1]["workers"] == 4


def test_trials_a_time_limit_and_a_refit(cli, monkeypatch):
    monkeypatch.setattr("kgtrain.heads.link.recipe._EPOCHS", (1, 1))
    monkeypatch.setattr("kgtrain.training.workers._LEAST_TRIAL_ROUNDS", 5)
    flags = "--hidden_dim 8 --steps 100 --refit --time_limit 900 --sharded --num_proc 2"
    assert "The trials chose --reg" in cli(f"kgtrain train graph {flags} --output run").err
    assert len(events("run", "tried")) == 4 and len(events("run", "trained")) == 2
    assert {event["worker"] for event in events("run", "interval")} == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["", "--async_update"])
def test_the_summed_steps_of_ranks_do_not_overshoot(cli, shards, flag):
    line = "kgtrain train sample --hidden_dim 32 -g 8 --lr 0.2 --neg_sample_size 50 -adv --no_valid"
    out = cli(f"{line} --seed 0 --steps 800 --sharded --num_proc 4 {flag} --output run").out
    assert float(out.split()[1]) > 0.7  # one process has .75


def test_growth_keeps_the_known_rows_and_trains_the_new(cli):
    cli(f"kgtrain train graph {SMALL} -rc 0.01 --steps 9 --output old")
    write_splits(Path("more"), train=random_triples(900, 47, 6))
    with open("more/train.tsv", "a") as file:
        file.write(Path("graph/train.tsv").read_text())
    line = "kgtrain train more --init_from old --freeze_known --seed 0"
    cli(f"{line} --steps 0 --output guess")
    for steps in (0, 9):
        cli(f"{line} --steps {steps} --sharded --num_proc 3 --output new{steps}")
    old, guess, start, new = (
        tables_of(run)["entities"] for run in ("old", "guess", "new0", "new9")
    )
    assert np.array_equal(start, guess) and np.array_equal(new[:41], old)
    assert (new[41:] != start[41:]).any(axis=1).all()


def test_no_rank_has_room_for_the_table_or_the_edges(cli, shards, monkeypatch):
    heights, height = [], Shard._height
    monkeypatch.setattr(
        Shard, "_height", lambda shard: heights.append(height(shard)) or heights[-1]
    )
    monkeypatch.setattr(arrays, "_MOST_IN_MEMORY", 1000)
    monkeypatch.setattr(files, "_BYTES_AT_ONCE", 1 << 16)
    write_splits(Path("g"), train=random_triples(100_000, 60_000, 3))
    flags = "-rc 0.01 --steps 8 --valid_size 100 --sharded --num_proc 4"
    cli(f"kgtrain train g {SMALL} {flags} --output run")
    assert len(tables_of("run")["entities"]) > 2.5 * max(heights)
    assert max(len(shard.edges[0]) for shard in shards.values()) <= 25_000


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["", "--precision float32", "--recipe dglke", "--local_negatives 0"]
)
def test_a_dry_run_writes_nothing_and_foretells_the_settings_and_the_bytes(cli, flags):
    write_splits(Path("g"), train=random_triples(40_000, 20_000, 30))
    flags += " --hidden_dim 64 -rc 0.01 --steps 30 --seed 0 --no_valid --sharded --num_proc 3"
    said = cli(f"kgtrain train g {flags} --dry_run --output run").out
    assert not Path("run").exists()
    cli(f"kgtrain train g {flags} --output run")
    assert tomllib.loads(said) == saved_settings("run")
    sent = sum(event["sent"] for event in events("run", "exchanged"))
    triples = 30 * events("run", "started")[0]["triples_per_step"]
    foretold = re.search(r"([\d,]+) bytes a triple", said)[1]
    assert sent / triples == pytest.approx(float(foretold.replace(",", "")), rel=0.1)


def test_diverged_shards_are_not_saved(cli):
    line = f"kgtrain train graph {SMALL} -rc 0.01 --sharded --num_proc 2 --checkpoint_interval 2"
    with patch.object(ShardedStore, "push", lambda s, g, lr: setattr(s, "_held", (g, 1e30))):
        assert "diverged" in cli.refusal(f"{line} --steps 8 --no_valid --output run")
    assert not events("run", "checkpointed") and not Path("run/model").exists()


@given(st.integers(1, 70), st.booleans(), st.integers(0, 99))
def test_rows_cross_the_wire_exactly_or_as_bfloat16(width, halved, seed):
    import torch

    table = np.random.default_rng(seed).normal(size=(5, width)).astype(np.float32)
    words, out = -(-width // (1 + halved)), np.ones((2, width), np.float32)
    message, starts = np.full(3 * words + 3, np.nan, np.float32), np.arange(3) * (words + 1)
    pack(table, np.array([4, 0, 2]), halved, message, starts)
    unpack(message, starts, halved, out, np.array([0, 1, 0]), np.array([True, False, False]))
    rows = torch.from_numpy(table).bfloat16().float().numpy() if halved else table
    assert np.array_equal(out, [rows[4] + rows[2], 1 + rows[0]])
    assert np.isnan(message[starts + words]).all()


@given(st.lists(st.integers(0, 9)), st.integers(1, 20), st.integers(1, 9))
def test_triples_on_disk_are_those_in_memory(sizes, most, rows):
    parts = [random_triples(size, 50, 5, seed) for seed, size in enumerate([0, *sizes])]
    with patch.object(arrays, "_MOST_IN_MEMORY", most):
        whole = arrays.joined(parts)
    assert whole.flags.writeable == (sum(sizes) <= most)
    for _ in range(2):  # its pages have been dropped once
        again = np.concatenate([parts[0], *arrays.blocks_of(whole, rows)])
        assert np.array_equal(again, np.concatenate(parts))
