"""A model that is opened is the one that was saved, whole, and the same to every thread."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kgtrain
from kgtrain.core import files
from kgtrain.inference import calibration, model_folder
from tests.support import at_call, random_tables, random_triples, saved_model, settings_for

QUICK = {"hidden_dim": 8, "steps": 4, "valid": False, "test": False, "progress": False}
QUESTION = "--head person_7 --relation lives_with"


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(files, "read_names", 1), (files, "read_names", 2), (model_folder, "open_arrays", 1)],
)
def test_a_model_that_is_replaced_while_it_is_opened_is_one_or_the_other(cli, owner, name, call):
    settings, names = settings_for("DistMult"), [f"e{k}" for k in range(30)]
    splits = {"train": random_triples(50, 30, 4)}
    old = saved_model("live", settings, random_tables(settings), splits, names)
    new = saved_model("next", settings, random_tables(settings, seed=1), splits, names[::-1])
    with at_call(call, owner, name, lambda: new.save("live", overwrite=True)):
        found = kgtrain.load("live").entity_vectors("e3")
    assert any(np.array_equal(found, each.entity_vectors("e3")) for each in (old, new))


def test_threads_get_the_probability_that_one_of_them_is_fitting(monkeypatch):
    model, fits = kgtrain.train("sample", **QUICK), []
    fit, is_fitting, is_asked = calibration.fit, threading.Event(), threading.Event()

    def slowly(queries):
        fits.append(is_fitting.set())
        is_asked.wait(0.5)  # for the other thread's answer, if that does not wait for this fit
        return fit(queries)

    def ask():
        return model.predict("person_7", "lives_with", top=1)[0]["probability"]

    monkeypatch.setattr(calibration, "fit", slowly)
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(ask)
        assert is_fitting.wait(120)
        second = ask()
        is_asked.set()
    assert second == first.result() > 0 and len(fits) == 1


def test_threads_that_ask_all_kinds_of_question_get_the_answers_of_one(cli):
    kgtrain.train("sample", output="run", **QUICK | {"steps": 60}).build_index()
    kgtrain.load("run").build_memory("memory")
    asks = [
        lambda m, k: m.predict(f"person_{k}", "lives_with", top=1 + 30 * (k % 2), explain=True),
        lambda m, k: m.predict(None, "lives_in", f"city_{k}"),
        lambda m, k: m.predict(f"person_{k}", "lives_in", memory="memory", memory_weight=k % 2 / 2),
        lambda m, k: m.similar(f"person_{k}"),
        lambda m, k: m.evaluate(eval_percent=0.05, seed=k, baselines=False)["MRR"],
    ]
    shared, work = kgtrain.load("run"), [(ask, k) for k in range(1, 5) for ask in asks]
    with ThreadPoolExecutor(8) as threads:
        found = [*threads.map(lambda each: each[0](shared, each[1]), work)]
    alone = kgtrain.load("run")
    assert found == [ask(alone, k) for ask, k in work]


@pytest.fixture
def large(cli, monkeypatch):
    """A model whose tables count as too large to verify for one question."""
    kgtrain.train("sample", output="run", **QUICK).predict("person_7", "lives_with")
    monkeypatch.setattr(model_folder, "_READ_AT_ONCE", 0, raising=False)
    return np.load("run/model/entities.npy", "r+")


@pytest.mark.parametrize("line", [f"predict run {QUESTION}", "similar run city_7"])
def test_a_large_hole_stops_even_one_question(cli, large, line):
    large[len(large) // 2 :] = 0
    assert "entities.npy: it has been damaged" in cli.refusal(f"kgtrain {line}")


@pytest.mark.parametrize(
    "line",
    [
        "eval run",
        "export run --output vectors",
        "index run",
        "memory build run --output memory",
        "diagnose run",
        "report run --output report.html",
        "train sample --init_from run --output grown",
        "predict run --relation lives_with --head " + " ".join(f"person_{k}" for k in range(20)),
    ],
)
def test_one_changed_value_stops_whatever_reads_a_table_whole(cli, large, line):
    large[1, 1] += 1
    assert "entities.npy: it has been damaged" in cli.refusal(f"kgtrain {line}")


def test_one_question_does_not_wait_for_a_large_table(cli, large):
    large[1, 1] += 1
    (model := kgtrain.load("run")).predict("person_7", "lives_with")
    for use in (model.entity_vectors, lambda: model.save("copy"), lambda: model.export("vectors")):
        with pytest.raises(kgtrain.KgtrainError, match="damaged"):
            use()

    config = json.loads((path := Path("run/model/config.json")).read_text())
    del config["checksums"]
    path.write_text(json.dumps(config))
    assert np.array_equal(kgtrain.load("run").entity_vectors(), large)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    settings, path = settings_for("DistMult", hidden_dim=2), tmp_path_factory.mktemp("small") / "m"
    saved_model(path, settings, random_tables(settings), {"train": random_triples(9, 30, 4)})
    return path


@given(
    st.sampled_from(["entities.npy", "relations.npy", "train_triples.npy", "entity_names.json"]),
    st.one_of(st.integers(0, 70), st.integers(0, 400)),
    st.sampled_from(b"\0\1\xff({'\"\\ 07-x"),
)
def test_any_changed_byte_is_refused_by_name_or_does_no_harm(small, name, place, value):
    def read():
        model = kgtrain.load(small)
        return model.entities, model.entity_vectors().tolist(), model.predict("e1", "r1", top=30)

    before, content = read(), (small / name).read_bytes()
    place %= len(content)
    (small / name).write_bytes(content[:place] + bytes([value]) + content[place + 1 :])
    try:
        assert read() == before
    except kgtrain.KgtrainError as error:
        assert name in str(error)
    finally:
        (small / name).write_bytes(content)


def test_a_partitions_names_are_checked(cli):
    cli("kgtrain partition sample --num_parts 2 --output parts")
    path = Path("parts/entity_names.json")
    path.write_text(path.read_text().replace("person_7", "person_x"))
    assert "entity_names.json has changed" in cli.refusal("kgtrain stats parts")


def distance(h, r, t):
    return -(h + r - t).square().sum(-1)


@pytest.mark.parametrize(
    "other",
    [
        lambda h, r, t: (h * r * t).sum(-1),
        lambda h, r, t: distance(t, r, h),
        lambda h, r, t: distance(h, r, t).clamp(min=-20),
    ],
)
def test_another_score_function_is_refused(cli, other):
    kgtrain.train("sample", score=distance, output="run", **QUICK).save("copy")
    uses = [
        lambda score: kgtrain.load("copy", score=score),
        lambda score: kgtrain.train(resume="run", score=score, steps=8),
        lambda score: kgtrain.train("sample", init_from="run", score=score, **QUICK),
    ]
    for use in uses:
        with pytest.raises(kgtrain.KgtrainError, match="not the function"):
            use(other)
        use(lambda h, r, t: -((t - r - h) ** 2).sum(-1))
