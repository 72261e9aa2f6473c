"""`kgtrain tune`."""

import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import optuna
import pytest

import kgtrain
from kgtrain import KgtrainError
from kgtrain.config.recipes import resolve
from kgtrain.config.space import Range, default_space, space_of
from kgtrain.core.score_models import MODEL_NAMES
from kgtrain.data.sample import sample_graph
from kgtrain.training import tuning
from tests.support import contents, write_splits

SMALL = "--hidden_dim 16 --steps 80 --seed 0 --no_rerank --num_proc 1 -rc 0.01"
TUNE = f"kgtrain tune sample --output run {SMALL}"


def trials_in(folder):
    return optuna.load_study(
        study_name="kgtrain", storage=f"sqlite:///{Path(folder).resolve()}/study.db"
    ).trials


def finished(folder):
    return [each for each in trials_in(folder) if each.state.name == "COMPLETE"]


def test_it_starts_from_the_recipe_prunes_and_leaves_the_best(cli, monkeypatch):
    reads, load = [], tuning.load_data
    monkeypatch.setattr(tuning, "load_data", lambda *given: reads.append(0) or load(*given))
    said = cli(f"{TUNE} --trials 12").err
    trials, best = trials_in("run"), max(finished("run"), key=lambda each: each.value)
    assert len(trials) == 12 and len(reads) == 1 and "pruned" in said
    assert any(0 < len(each.intermediate_values) < 8 for each in trials)
    assert f"{trials[0].value:.4f}" in cli(f"kgtrain train sample --output auto {SMALL}").err
    assert tomllib.loads(Path("run/settings.toml").read_text()).items() >= best.params.items()
    assert Path("run/search.png").read_bytes().startswith(b"\x89PNG")
    assert (
        f"{best.value:.4f}"
        in cli("kgtrain train sample --output again --config run/settings.toml").err
    )
    assert np.array_equal(*(kgtrain.load(each).entity_vectors() for each in ("run", "again")))
    assert len(kgtrain.compare(["auto", "run"], baselines=False)["rows"]) == 2


def test_the_test_split_has_no_say(cli):
    splits = sample_graph().splits
    for name, test in {"a": splits["test"], "b": splits["test"][:5, ::-1]}.items():
        write_splits(Path(name), **splits | {"test": test})
        cli(f"kgtrain tune {name} --output {name}_run {SMALL} --trials 2")
    first, second = (
        [(t.params, t.intermediate_values) for t in trials_in(f"{n}_run")] for n in "ab"
    )
    assert first == second


@pytest.mark.slow
def test_a_kill_loses_no_finished_trial(cli):
    command = [sys.executable, "-m", *f"{TUNE} --num_proc 2 --trials 500".split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        lines = (line for line in process.stderr if line.startswith("trial") and "MRR" in line)
        heard = {
            int(words[1]): words[3].strip(",") for words in (next(lines).split() for _ in range(3))
        }
        assert "another run is writing" in cli.refusal(f"{TUNE} --trials 1")
        process.kill()
    before = {each.number: each.value for each in finished("run")}
    assert heard.items() <= {k: f"{value:.4f}" for k, value in before.items()}.items()
    assert kgtrain.load("run").evaluate(split="valid")["MRR"] >= max(before.values())
    assert f"Going on from {len(before)} finished" in cli(f"{TUNE} --trials 2").err
    assert {each.number: each.value for each in finished("run")}.items() >= before.items()
    assert not [each for each in trials_in("run") if each.state.name == "RUNNING"]


def test_another_search_or_a_run_is_not_replaced_unasked(cli):
    cli(f"{TUNE} --trials 1")
    before = contents("run/model")
    assert "other flags" in cli.refusal(f"{TUNE} --model_name DistMult")
    assert "holds a run" in cli.refusal("kgtrain train sample --output run")
    cli("kgtrain train sample --output trained --steps 2")
    assert "holds a training run" in cli.refusal("kgtrain tune sample --output trained --overwrite")
    assert contents("run/model") == before
    cli(f"{TUNE} --model_name DistMult --trials 1 --overwrite")
    assert len(trials_in("run")) == 1 and "DistMult" in repr(kgtrain.load("run"))
    assert Path("run/study.db.1.bak").exists()


def test_a_file_replaces_the_space_and_a_trial_that_fails_ends_nothing(cli):
    space = (
        'model_name = ["ComplEx", "TransE"]\nregularizer = ["N3"]\nlr = {low = 0.01, high = 0.02}'
    )
    Path("space.toml").write_text(space)
    said = cli(f"{TUNE} --space space.toml --trials 6").err
    assert "failed (--regularizer N3 suits" in said
    assert all(0.01 <= each.params["lr"] <= 0.02 for each in trials_in("run"))
    assert "both held fixed" in cli.refusal(f"{TUNE} --space space.toml --lr 0.1")


def test_python_tunes_a_score_function_and_adds_a_reranker(tmp_path):
    def score(h, r, t):
        return (h * r * t).sum(-1)

    values = {"hidden_dim": 8, "steps": 30, "num_proc": 1, "space": {"lr": [0.05, 0.2]}}
    model = kgtrain.tune("sample", output=tmp_path / "a?b%20", score=score, trials=2, **values)
    assert "embeddings" in model.evaluate() and (tmp_path / "a?b%20/study.db").exists()


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_value_of_a_models_usual_space_is_allowed(name):
    given = {"model_name": name}
    for key, values in default_space(recipe := resolve("auto", given).settings).items():
        own = values[:2] if isinstance(values, Range) else values
        assert min(own) <= recipe.flat()[key] <= max(own)
        for value in own:
            assert resolve("auto", given | {key: value}).settings.flat()[key] == value


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        ({}, "is empty"),
        ({"lr": 0.1}, "a list of choices"),
        ({"lr": {"low": 0.1, "high": 1, "step": 2}}, "a list of choices"),
        ({"lr": {"low": 1, "high": 0.1}}, "below its high"),
        ({"lr": {"low": 0, "high": 1, "log": True}}, "above 0"),
        ({"lr": [-1]}, "at least 0"),
        ({"learning_rate": [1]}, "the nearest is lr"),
        ({"hidden_dim": {"low": 1.5, "high": 9}}, "a whole number"),
        ({"optimizer": {"low": "Adagrad", "high": "RowAdagrad"}}, "no number"),
        ({"valid_size": [1, 2]}, "cannot be searched"),
    ],
)
def test_a_mistake_in_a_space_is_named(space, cause):
    with pytest.raises(KgtrainError, match=cause):
        space_of(space)


def test_the_winner_is_in_the_space_and_no_values_are_tried_twice(cli):
    Path("space.toml").write_text("lr = [0.001, 0.002]\nmargin = [1, 5]\n")
    assert "--margin has no effect" in cli(f"{TUNE} --space space.toml").err
    tried = [(*t.params.values(),) for t in trials_in("run") if t.state.name != "FAIL"]
    assert len(tried) == len({*tried}) == 4 and tried[0] == (0.002, 1)
    assert tomllib.loads(Path("run/settings.toml").read_text())["lr"] <= 0.002
