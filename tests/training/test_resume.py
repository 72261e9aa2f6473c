"""Checkpoints: what a resumed run repeats, changes and refuses, and what a bad disk costs."""

import json
import shutil
import signal
from collections import Counter
from contextlib import closing
from itertools import count
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.config.options import TrainSettings
from kgtrain.core import files
from kgtrain.inference.evaluator import Evaluator
from kgtrain.storage.tables import LocalStore
from kgtrain.training import jobs, schedule
from kgtrain.training.run_folder import RunFolder
from kgtrain.training.schedule import Schedule, TrainerState
from tests.support import (
    at_call,
    contents,
    disk_full,
    events,
    interrupt,
    random_triples,
    saved_settings,
    stopped,
    write_splits,
)

SMALL = "--hidden_dim 8 --batch_size 50 --neg_sample_size 10 -rc 0.01 --seed 0"
TRAIN = f"kgtrain train graph {SMALL} --eval_interval 3"
DGLKE = (
    "dglke_train --dataset g --data_path graph --format raw_udd_hrt --hidden_dim 8 --seed 0 "
    "--batch_size 50 --neg_sample_size 10 --max_step 12 --data_files train.tsv"
)


@pytest.fixture(autouse=True)
def graph(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "_SECONDS_BETWEEN_LOOKS", 0)  # so that any step can be the last
    triples = np.random.default_rng(0).permutation(np.unique(random_triples(900, 40, 3), axis=0))
    train, valid, test = triples[150:], triples[:120], triples[120:150]
    return write_splits(tmp_path / "graph", train=train, valid=valid, test=test)


def checkpoint_step(run):
    return json.loads(Path(run, "checkpoints/checkpoint.json").read_bytes())["position"]["steps"]


def scores(run):
    return [(event["step"], event["metrics"]) for event in events(run, "evaluated")]


@pytest.mark.parametrize(
    "flags",
    [
        "--patience 0",
        pytest.param("--patience 1 --lr 3 --steps 40", marks=pytest.mark.slow),
        pytest.param("--refit --patience 0", marks=pytest.mark.slow),
        "--model_name TransR --no_valid",
        "--no_fused --optimizer RowAdagrad --no_keep_best",
    ],
)
def test_a_run_stopped_at_any_step_gives_the_bytes_of_an_unbroken_one(cli, flags):
    line = f"{TRAIN} --steps 10 {flags}"
    printed = cli(f"{line} --output whole").out
    assert bool(events("whole", "stalled")) == ("--patience 1" in flags)
    updates, resumed_at = sum(event["steps"] for event in events("whole", "trained")), set()
    for update in range(1, updates + 1):
        shutil.rmtree("run", ignore_errors=True)
        stopped(cli, f"{line} --output run", update)
        resumed_at.add(checkpoint_step("run"))
        cli("kgtrain eval run")
        assert cli("kgtrain train --resume run").out == printed
        assert contents("run/model") == contents("whole/model")
        assert scores("run") == scores("whole")
    assert len(resumed_at) >= 6


def test_a_run_that_resumes_from_each_of_its_checkpoints_in_turn(cli):
    line = f"{TRAIN} --steps 12 --checkpoint_interval 1 --patience 0 --resume"
    cli(f"{line} whole")
    for step in range(1, 12):
        with at_call(2, LocalStore, "push", disk_full):
            assert cli.run(f"{line} run").status == 1
        assert checkpoint_step("run") == step and not Path("run/model").exists()
    cli("kgtrain train --resume run")
    assert contents("run/model") == contents("whole/model")


def test_a_stop_while_saving_leaves_the_finished_model_and_the_test_for_later(cli):
    cli(f"{TRAIN} --steps 12 --output whole")
    with at_call(1, RunFolder, "saving", interrupt):
        assert cli.run(f"{TRAIN} --steps 12 --output run").status == 143
    assert (
        Path("run/model/entities.npy").read_bytes() == Path("whole/model/entities.npy").read_bytes()
    )
    assert RunFolder(Path("run")).has_finished_model
    assert {event["split"] for event in events("run", "evaluated")} == {"valid"}
    cli("kgtrain train --resume run")
    assert events("run", "evaluated")[-1]["metrics"] == events("whole", "evaluated")[-1]["metrics"]


def test_a_stop_does_not_wait_for_a_validation(cli):
    cli(f"{TRAIN} --steps 9 --output whole")
    with at_call(2, Evaluator, "ranks", interrupt):
        cli.run(f"{TRAIN} --steps 9 --output run")
    assert checkpoint_step("run") == 6 and [step for step, _ in scores("run")] == [3]
    cli("kgtrain train --resume run")
    assert scores("run") == scores("whole")


def test_weights_and_a_validation_cut_are_resumed(cli):
    triples = enumerate(random_triples(2500, 100, 3))
    Path("g.tsv").write_text("".join(f"{h}\t{r}\t{t}\t{1 + k % 7}\n" for k, (h, r, t) in triples))
    line = f"kgtrain train g.tsv {SMALL} --steps 12 --has_edge_importance --output"
    assert "held out" in cli(f"{line} whole").err
    stopped(cli, f"{line} run", 4)
    cli("kgtrain train --resume run")
    assert contents("run/model") == contents("whole/model")
    Path("g.tsv").write_text(Path("g.tsv").read_text().replace("\t7\n", "\t8\n", 1))
    assert "train triples" in cli.refusal("kgtrain train --resume run")


def test_a_run_stopped_among_its_trials_starts_afresh(cli, monkeypatch):
    monkeypatch.setattr("kgtrain.heads.link.recipe._EPOCHS", (1, 1))
    line = "kgtrain train graph --hidden_dim 8 --steps 100 --seed 0 --output"
    assert "The trials chose --reg" in cli(f"{line} whole").err
    with at_call(2, jobs.TrialJob, "_train", interrupt):
        assert cli.run(f"{line} run").status == 128 + signal.SIGTERM
    assert "starts from its first step" in stopped(cli, "kgtrain train --resume run", 60).err
    assert "trial" not in cli("kgtrain train --resume run").err
    assert contents("run/model") == contents("whole/model")
    assert saved_settings("run") == saved_settings("whole")


def test_an_extended_run_is_the_longer_run(cli):
    line = f"{TRAIN} --lr_decay 0 --no_valid --output"
    cli(f"{line} whole --steps 20")
    cli(f"{line} run --steps 7")
    assert "--steps extends it" in cli("kgtrain train --resume run").err
    assert "has taken 7 steps" in cli.refusal("kgtrain train --resume run --steps 6")
    cli("kgtrain train --resume run --steps 20")
    assert contents("run/model") == contents("whole/model")


def test_flags_beside_resume_outlast_a_fault(cli):
    cli(f"{TRAIN} --no_valid --steps 4 --output run")
    with at_call(1, LocalStore, "push", disk_full):
        cli.refusal("kgtrain train --resume run --steps 9")
    cli("kgtrain train --resume run")
    assert events("run", "trained")[-1]["steps"] == 9


def test_another_patience_reopens_a_run_that_ended_early(cli):
    line = f"{TRAIN} --steps 40 --lr 3 --patience 1 --resume run"
    cli(line)
    assert "ended early" in cli(line).err
    cli("kgtrain train --resume run --patience 0")
    first, again, reopened = (event["steps"] for event in events("run", "trained"))
    assert first == again < reopened == 40


def test_a_new_time_limit_leaves_a_refit_its_length(cli):
    cli(f"{TRAIN} --steps 20 --refit --no_keep_best --patience 0 --output run")
    before = np.load("run/model/entities.npy")
    cli("kgtrain train --resume run --time_limit 1000")
    assert np.array_equal(before, np.load("run/model/entities.npy"))


@pytest.mark.parametrize("flags", ["--output run --overwrite", "--resume run"])
def test_a_stop_replaces_an_unfinished_model_but_not_a_finished_one(cli, flags):
    line, models = f"{TRAIN} --no_valid --steps 20 --resume run", []
    for _ in range(2):
        stopped(cli, line, 2)
        models.append(contents("run/model"))
    assert models[0] != models[1]
    cli(line)
    finished = contents("run/model")
    assert "stays" in stopped(cli, f"{TRAIN} --no_valid --steps 30 {flags}", 2).err
    assert contents("run/model") == finished
    cli("kgtrain train --resume run")
    assert contents("run/model") != finished and saved_settings("run")["steps"] == 30


def test_an_extension_takes_the_rate_up_again(cli):
    cli(f"{TRAIN} --no_valid --steps 6 --lr 0.4 --output run")
    with patch.object(LocalStore, "push") as apply:
        cli("kgtrain train --resume run --steps 8")
    assert [call.args[1] for call in apply.call_args_list] == pytest.approx([0.1, 0.05])


def test_a_time_limit_counts_the_time_before_a_stop(cli, monkeypatch):
    monkeypatch.setattr(LocalStore, "push", apply := Mock())
    monkeypatch.setattr("time.monotonic", lambda: 1000 + apply.call_count / 10)
    stopped(cli, f"{TRAIN} --no_valid --steps 9999 --time_limit 10 --output run", 40)
    cli("kgtrain train --resume run")
    assert 97 <= apply.call_count <= 100
    cli("kgtrain train --resume run --time_limit 15")
    assert 147 <= apply.call_count <= 150


@given(st.integers(1, 60), st.lists(st.tuples(st.integers(1, 5), st.integers(1, 9))))
def test_each_step_is_taken_once_however_the_workers_change(steps, sittings):
    settings, taken = TrainSettings(steps=steps, lr_decay=1), Counter()
    position = TrainerState.first(settings)
    for size, rounds in [*sittings, (3, steps)]:
        schedules = [
            Schedule(Mock(rank=rank, size=size), settings, position) for rank in range(size)
        ]
        for rank, own in enumerate(schedules):
            for _ in range(rounds):
                if own.is_on:
                    taken[own.step * size + rank] += own.next_step is not None
                    own.advance()
        position = schedules[0].position
        assert all(own.position == position for own in schedules)
        assert position.steps == taken.total()
    assert +taken == Counter(range(steps)) and position.lr == pytest.approx(0)


def test_the_number_of_workers_may_change(cli):
    line = "kgtrain train sample --hidden_dim 32 -rc 0.01 --steps 401 --eval_interval 100 --output"
    alone = float(cli(f"{line} whole").out.split()[1])
    stopped(cli, f"{line} run", 33)
    first = checkpoint_step("run")
    mrr = float(cli("kgtrain train --resume run --num_proc 2").out.split()[1])
    assert [(e["workers"], e["first"]) for e in events("run", "started")] == [(1, 0), (2, first)]
    assert events("run", "trained")[-1]["steps"] == 401 and mrr > 0.8 * alone > 0.4
    assert saved_settings("run").items() > {("eval_interval", 50), ("force_sync_interval", 20)}


def test_checkpoints_come_by_steps_and_by_time(cli, monkeypatch):
    def taken(flags):
        cli(f"{TRAIN} --no_valid --steps 30 --output run --overwrite {flags}")
        return [event["steps"] for event in events("run", "checkpointed")]

    monkeypatch.setattr(LocalStore, "push", apply := Mock())
    monkeypatch.setattr(
        schedule, "perf_counter", lambda: 10.0 * apply.call_count + next(ticks) / 1e6
    )
    ticks = count()
    assert taken("") == [13, 26, 30]
    assert taken("--checkpoint_seconds 80") == [9, 18, 27, 30]
    assert taken("--checkpoint_interval 10") == [10, 20, 30]
    monkeypatch.setattr(schedule, "_BYTES_A_SECOND", 100)
    assert taken("") == [30]
    assert len([*Path("run/checkpoints").iterdir()]) == 4  # the index, graph, values and state
    assert taken("--no_checkpoints") == [] and not Path("run/checkpoints").exists()
    assert "--init_from run" in cli.refusal("kgtrain train graph --resume run")


def test_changed_data_is_refused_but_not_data_that_was_moved_or_sorted(cli, graph):
    cli(f"{TRAIN} --steps 4 --output run")
    lines, before = (graph / "train.tsv").read_text().splitlines(), contents("run")
    for changed in (lines[1:], [*lines, lines[0]], ["e0\tr0\tnew", *lines[1:]]):
        (graph / "train.tsv").write_text("\n".join(changed))
        said = cli.refusal("kgtrain train --resume run --steps 5")
        assert "train triples" in said and "--init_from run" in said
    assert contents("run") == before
    (graph / "train.tsv").write_text("\r\n".join(sorted(lines)))
    cli("kgtrain train --resume run --steps 5")
    graph.rename("moved")
    assert "is gone" in cli("kgtrain train --resume run --steps 6").err
    assert "is gone" not in cli("kgtrain train moved --resume run --steps 7").err
    Path("moved/test.tsv").unlink()
    assert "test triples" in cli.refusal("kgtrain train --resume run")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--resume run --lr 0.123", "lr = 0.3"),
        ("--resume run --overwrite", "--overwrite"),
        ("--resume run --output other", "--output"),
        ("--resume run --init_from run", "did not start from"),
        ("--resume run --steps 9 --epochs 9", "--epochs"),
        ("--resume nowhere", "no checkpoint"),
        ("--resume run/model", "which is run"),
        ("graph --output run", "--resume run"),
        ("graph --overwrite", "--output"),
    ],
)
def test_a_refusal_leaves_the_run_as_it_was(cli, flags, named):
    cli(f"{TRAIN} --steps 4 --output run")
    before = contents(".")
    assert named in cli.refusal(f"kgtrain train {flags}")
    assert contents(".") == before


def test_two_runs_cannot_write_one_folder(cli):
    cli(f"{TRAIN} --steps 4 --output run")
    with closing(RunFolder(Path("run"))) as first:
        first.resume()
        for flags in ("--resume run", "graph --output run --overwrite"):
            assert "another run is writing" in cli.refusal(f"kgtrain train {flags}")
    cli("kgtrain train --resume run")


def test_each_damaged_file_of_a_checkpoint_is_named(cli):
    stopped(cli, f"{TRAIN} --steps 9 --output run", 4)
    assert len([*Path("run/checkpoints").glob("*-*")]) == 4
    for name, whole in contents("run/checkpoints").items():
        path = Path("run/checkpoints", name)
        for damaged in (whole[: len(whole) // 2], whole[:-2] + bytes([whole[-2] ^ 1]) + whole[-1:]):
            path.write_bytes(damaged)
            assert str(name) in cli.refusal("kgtrain train --resume run")
        assert len(events("run", "started")) == 1
        path.write_bytes(whole)
    Path("run/checkpoints/checkpoint.json").write_text('{"format_version": 3}')
    assert "upgrade kgtrain" in cli.refusal("kgtrain train --resume run")


@pytest.mark.slow
@pytest.mark.parametrize("function", ["write", "flush"])
def test_a_disk_that_fills_at_any_point_spares_the_last_checkpoint(cli, function):
    line = f"{TRAIN} --steps 6 --checkpoint_interval 2 --resume"
    with patch.object(files, function, wraps=getattr(files, function)) as calls:
        cli(f"{line} whole")
    for number in range(1, calls.call_count + 1, 1 + 2 * (function == "flush")):
        with at_call(number, files, function, disk_full):
            assert "No space left" in cli.refusal(f"{line} run")
        done = events("run", "checkpointed") if Path("run/metrics.jsonl").exists() else []
        cli(f"{line} run")
        assert events("run", "started")[-1]["first"] >= max([0, *(e["steps"] for e in done)])
        assert contents("run/model") == contents("whole/model")
        assert len(contents("run")) == len(contents("whole"))
        shutil.rmtree("run")


def test_a_checkpoint_is_flushed_before_it_is_current_and_current_before_the_last_goes(cli):
    cli(f"{TRAIN} --steps 2 --no_valid --output run")
    folder, seen = Path("run/checkpoints"), []
    old = set(folder.glob("values-*/*"))

    def flush(path):
        seen.append((path, checkpoint_step("run") == 4, all(map(Path.exists, old))))

    with patch.object(files, "flush", flush):
        cli("kgtrain train --resume run --steps 4")
    assert set(folder.glob("*/*")) <= {path for path, is_current, _ in seen if not is_current}
    assert (folder, True, True) in seen and not any(map(Path.exists, old))


def test_a_disk_that_is_too_small_or_read_only_is_found_before_training(cli, monkeypatch):
    cli(f"{TRAIN} --steps 4 --output kept")
    monkeypatch.setattr("shutil.disk_usage", lambda _: Mock(free=20_000))
    assert "--no_checkpoints" in cli.refusal(f"{TRAIN} --steps 4 --output run")
    cli(f"{TRAIN} --steps 4 --output run --no_checkpoints")
    monkeypatch.setattr("os.access", lambda *_: False)
    assert "read-only" in cli.refusal("kgtrain train --resume kept")
    assert "read-only" in cli.refusal(f"{TRAIN} --output deep/down")


def test_diverged_tables_never_replace_a_checkpoint(cli):
    cli(f"{TRAIN} --steps 4 --no_valid --output run")
    with patch.object(
        LocalStore, "push", lambda s, *_: s._tables["entities"].values.array.fill(2e11)
    ):
        assert "diverged" in cli.refusal("kgtrain train --resume run --steps 5")
    assert checkpoint_step("run") == 4


def test_an_overwritten_model_stays_until_the_resumed_run_has_one(cli):
    cli(f"{TRAIN} --steps 4 --output run")
    before = contents("run/model"), saved_settings("run")
    with at_call(6, LocalStore, "push", disk_full):
        cli.refusal(f"{TRAIN} --steps 9 --checkpoint_interval 2 --output run --overwrite")
    assert (contents("run/model"), saved_settings("run")) == before
    with open("run/metrics.jsonl.new", "a") as file:
        file.write('{"event": "inter')
    cli("kgtrain train --resume run")
    assert saved_settings("run")["steps"] == 9 and not [*Path("run").glob("*.new")]
    assert [event["first"] for event in events("run", "started")] == [0, 4]


def test_the_users_own_files_among_the_checkpoints_stay(cli):
    write_splits(Path("run/checkpoints/values-of-mine"), train=[(0, 0, 1)])
    cli(f"{TRAIN} --steps 4 --output run --no_checkpoints")
    assert [*contents("run/checkpoints")] == [Path("values-of-mine/train.tsv")]


def test_a_run_of_dglke_train_is_resumed_with_its_files(cli, monkeypatch):
    cli(DGLKE)
    stopped(cli, DGLKE, 4)
    monkeypatch.chdir("ckpts")
    cli("kgtrain train --resume TransE_g_1")
    for name in ("g_TransE_entity.npy", "g_TransE_relation.npy", "entities.tsv"):
        assert Path("TransE_g_1", name).read_bytes() == Path("TransE_g_0", name).read_bytes()
    Path("../graph/train.tsv").write_text("a\tb\tc\n")
    assert "--init_from" in cli.refusal("kgtrain train --resume TransE_g_1")
