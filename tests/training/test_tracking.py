from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kgtrain
from tests.support import events

SMALL = {"steps": 60, "hidden_dim": 16, "regularization_coef": 0.02, "log_interval": 20}


def test_a_callback_and_tensorboard_get_what_the_run_records(tmp_path):
    calls, run = [], tmp_path / "run"
    kgtrain.train(
        "sample",
        output=run,
        callback=lambda *call: calls.append(call),
        tensorboard=True,
        refit=True,
        diagnostics=True,
        diagnostics_repeats=2,
        megabatch_size=2,
        eval_interval=30,
        **SMALL,
    )
    steps = [step for step, _ in calls]
    assert steps == sorted(steps) and steps[-1] > 60

    def series(name):
        return [(step, values[name]) for step, values in calls if name in values]

    assert series("train/loss") == [
        (e["step"], e["losses"]["loss"]) for e in events(run, "interval")[:3]
    ]
    assert series("valid/MRR") == [
        (e["step"], e["metrics"]["MRR"]) for e in events(run, "evaluated")[:2]
    ]
    found = events(run, "diagnosed")[0]["found"]["parts"]["entities"]
    assert series("variance/link/entities/ratio/1") == [(30, found["ratio"][1][0])]
    assert series("refit/train/loss") and series("refit/test/MRR")

    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert {*board.Tags()["scalars"]} == {name for _, values in calls for name in values}
    logged = [(each.step, pytest.approx(each.value)) for each in board.Scalars("train/loss")]
    assert logged == series("train/loss")

    kgtrain.train("sample", output=run, overwrite=True, **SMALL)
    assert not [*(run / "tensorboard").iterdir()]


def test_refusals(cli, monkeypatch):
    with pytest.raises(kgtrain.KgtrainError, match="takes a function"):
        kgtrain.train("sample", callback=3)
    with pytest.raises(kgtrain.KgtrainError, match="needs an output"):
        kgtrain.train("sample", tensorboard=True)
    monkeypatch.setattr("kgtrain.training.progress.find_spec", lambda name: None)
    assert "pip install" in cli.refusal("kgtrain train sample --output run --tensorboard")
    assert not Path("run").exists()
