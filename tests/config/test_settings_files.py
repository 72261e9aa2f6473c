from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.config.compatibility import unused_flags
from kgtrain.config.file import read_settings, to_toml
from kgtrain.config.recipes import resolve
from kgtrain.config.settings import Settings
from kgtrain.core.errors import KgtrainError
from tests.support import saved_settings

RECIPES = sorted(Path(__file__).parents[2].glob("benchmarks/recipes/*.toml"))


def test_flags_win_over_the_file_and_the_file_over_the_recipe(cli):
    text = "hidden_dim = 6\nlr = 1\nepochs = 9\nvalid = false\nasync_update = true\nmargin = 2\n"
    Path("s.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    flags = "--config s.toml --lr 0.5 --steps 3 --no_async_update"
    assert "--margin has no effect" in cli(f"kgtrain train sample --output run {flags}").err
    expected = {"hidden_dim": 6, "lr": 0.5, "steps": 3, "valid": False, "async_update": False}
    assert saved_settings("run").items() >= (expected | {"loss_genre": "Softmax"}).items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hiden_dim = 4", "no setting 'hiden_dim'; the nearest is hidden_dim"),
        ("max_step = 4", "no setting 'max_step'; the nearest is steps"),
        ('hidden_dim = "40"', "hidden_dim must be a whole number, .* hidden_dim = 40$"),
        ("hidden_dim = 40.0", "hidden_dim = 40$"),
        ("hidden_dim = inf", "hidden_dim must be a whole number, not inf"),
        ('time_limit = "10m"', "time_limit must be a number, .* seconds"),
        ("learning_rate = 1", "the nearest is lr"),
        ("adv = true", "the nearest is neg_adversarial_sampling"),
        ("steps = 9\nepochs = 2", "s.toml: steps and epochs"),
        ("lr = [0.1]", "lr must be a number"),
        ("lr = true", "lr must be a number"),
        ('valid = "yes"', "valid must be true or false, .* valid = true$"),
        ('model_name = "complex"', 'model_name cannot .* "ComplEx"'),
        ("lr = -1", "s.toml: lr must be at least 0"),
        ("[training]\nlr = 1", r"drop the heading \[training\]"),
        ('output = "run"', "command line"),
        ("lr: 0.1", "not TOML.*line 1"),
        pytest.param("#" * 50_000_001, "at most", id="long"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named_with_its_nearest_remedy(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(KgtrainError, match=message):
        read_settings(tmp_path / "s.toml")


@given(st.floats(0, 1e30), st.integers(0, 2**63 - 1), st.booleans())
def test_settings_come_back_from_their_file(tmp_path_factory, lr, seed, valid):
    settings = Settings.pick({"lr": lr, "seed": seed, "valid": valid})
    path = tmp_path_factory.getbasetemp() / "round_trip.toml"
    path.write_text(to_toml(settings))
    assert resolve("auto", read_settings(path)).settings == settings


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_benchmarks_recipe_leaves_nothing_to_trials(path):
    given = read_settings(path)
    plan = resolve("auto", given)
    assert plan.search is None and not unused_flags(plan.settings, given)
