"""`kgtrain.train`, `kgtrain.load` and their model."""

import json
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import kgtrain
from kgtrain import KgtrainError
from kgtrain.data.sample import sample_graph
from kgtrain.data.sources import load_graph
from kgtrain.inference.model_folder import load_model
from tests import oracle
from tests.support import (
    MODELS,
    assert_close,
    events,
    metrics_in,
    named,
    saved_settings,
    tables_of,
)

SMALL = {"hidden_dim": 8, "steps": 20, "seed": 0, "progress": False}
FLAGS = "--hidden_dim 8 --steps 20 --seed 0"


def distmult(heads, relations, tails):
    return (heads * relations * tails).sum(-1)


def with_dropout(*rows):
    return torch.dropout(distmult(*rows), 0.5, True)


with_lock = lambda *rows, lock=threading.Lock(): distmult(*rows)  # noqa: B008, E731


def with_parameters(*rows):
    return torch.ones((), requires_grad=True) * distmult(*rows)


@pytest.fixture(scope="module")
def splits():
    graph = load_graph("sample")
    return {split: named(graph, split) for split in graph.splits}


@pytest.mark.slow
def test_it_gives_the_numbers_of_the_commands(cli, splits):
    Path("data").mkdir()
    frames = {split: pd.DataFrame(rows, columns=[*"hrt"]) for split, rows in splits.items()}
    for split, frame in frames.items():
        frame.to_csv(f"data/{split}.csv", index=False)
    cli(f"kgtrain train data --output run {FLAGS}")
    for data in ("data", Path("data"), frames, splits):
        model = kgtrain.train(data, **SMALL)
        assert (model.entity_vectors() == tables_of("run")["entities"]).all()
    assert metrics_in(model.evaluate()) == events("run", "evaluated")[-1]["metrics"]
    expected = json.loads(cli("kgtrain eval run data/valid.csv --json --no_eval_filter").out)
    assert model.evaluate(frames["valid"], eval_filter=False, num_proc=2) == expected
    assert {path.name for path in Path().iterdir()} == {"data", "run"}


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_scores_and_vectors_by_name(tmp_path, splits, name, inverse):
    flags = {"model_name": name, "inverse_relations": inverse, "valid": False, "init_size": 0.5}
    model = kgtrain.train(splits["train"][:300], output=tmp_path, **SMALL | flags)
    settings, tables, expected = load_model(tmp_path).settings, tables_of(tmp_path), []
    for head, relation, tail in (facts := splits["train"][:7]):
        ids = (
            model.entities.index(head),
            model.relations.index(relation),
            model.entities.index(tail),
        )
        both = [oracle.all_scores(settings, tables, ids, s) for s in ("tail", "head")]
        expected.append((both[0][ids[2]] + both[1][ids[0]]) / 2)
        assert (model.entity_vectors(head) == tables["entities"][ids[0]]).all()
        assert (model.relation_vectors([relation] * 2) == tables["relations"][[ids[1]] * 2]).all()
    assert_close(model.score(facts), expected)
    assert model.score(facts[3]) == model.score(pd.DataFrame(facts))[3]
    assert len(model.relation_vectors()) == len(model.relations)


def test_a_model_outlives_its_folder_and_saves_whole(cli):
    model = kgtrain.train("sample", output="run", type_separator="_", **SMALL)
    metrics, vectors = model.evaluate(), model.entity_vectors().copy()
    kgtrain.train("sample", output="run", overwrite=True, **SMALL | {"seed": 1})
    assert model.evaluate(num_proc=2) == metrics != kgtrain.load("run").evaluate()
    model.save("deep/copy")
    assert json.loads(cli("kgtrain eval deep/copy --json").out) == metrics
    assert kgtrain.load("deep/copy").evaluate(typed_eval=True) == model.evaluate(typed_eval=True)
    for path, message in {"deep/copy": "overwrite=True", "run": "not a model folder"}.items():
        with pytest.raises(KgtrainError, match=message):
            model.save(path)
    kgtrain.load("deep/copy").save("deep/copy", overwrite=True)
    assert (kgtrain.load("deep/copy").entity_vectors() == vectors).all()
    Path("deep/copy/notes.txt").touch()
    model.save("deep/copy", overwrite=True)
    assert Path("deep/copy/notes.txt").exists()


def test_a_run_on_an_object_is_extended_and_checked(cli, splits):
    kgtrain.train(splits, output="run", valid=False, **SMALL)
    kgtrain.train(resume="run", steps=30, progress=False)
    cli("kgtrain train --resume run --steps 40")
    assert [event["steps"] for event in events("run", "trained")] == [20, 30, 40]
    with pytest.raises(KgtrainError, match="the data has changed"):
        kgtrain.train(splits | {"train": splits["train"][1:]}, resume="run", steps=50)


def test_a_resumed_run_reads_its_data_as_it_first_did(cli, splits):
    Path("a.txt").write_text("".join(f"{t}~{h}~{r}~2\n" for h, r, t in splits["train"]))
    cli(f"kgtrain train a.txt --output run --delimiter ~ --columns 2 3 1 --weight_column 4 {FLAGS}")
    assert saved_settings("run")["has_edge_importance"]
    cli("kgtrain train --resume run --steps 30")
    assert "has changed" in cli.refusal("kgtrain train --resume run --columns 1 3 2")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: kgtrain.train("sample", learning_rate=1), "the nearest is lr"),
        (lambda m: kgtrain.train("sample", colums=[0, 1]), "the nearest is columns"),
        (lambda m: kgtrain.train("sample", epochs="3"), "epochs cannot be '3'"),
        (lambda m: kgtrain.train("sample", columns="abc"), "columns cannot be 'abc'"),
        (lambda m: kgtrain.train("sample", checkpoint_interval=5), "needs an output"),
        (lambda m: kgtrain.train("sample", score=distmult, sharded=True), "one host's CPUs"),
        (lambda m: kgtrain.train("sample", score=lambda h, r, t: (h * r * t).sum(1)), "shape"),
        (lambda m: kgtrain.train("sample", score=with_parameters), "parameters of its own"),
        (lambda m: kgtrain.train("sample", model_name="transE"), "model_name must be one of"),
        (lambda m: kgtrain.train("sample", hidden_dim="8"), "hidden_dim cannot be '8'"),
        (lambda m: kgtrain.train("sample", score=with_dropout), "draws random numbers"),
        (lambda m: kgtrain.train("sample", score=with_lock, num_proc=2), "cannot be sent"),
        (lambda m: m.score(["person_1", "owns", "firm_1"]), "no relation 'owns'"),
        (lambda m: m.evaluate(lr=1), "evaluate does not take lr"),
        (
            lambda m: m.entity_vectors(["Person_1"]),
            "no entity 'Person_1'; the nearest are 'person_1'",
        ),
        (lambda m: m.score([("person_1", "owns", "firm_1")]), "no relation 'owns'"),
        (lambda m: m.score([("",) * 3, ("firm_1", "employs", "person_1")]), "can have no score"),
    ],
)
def test_a_mistake_is_named(model, call, message):
    with pytest.raises(KgtrainError, match=message):
        call(model)


@pytest.fixture(scope="module")
def model():
    return kgtrain.train("sample", **SMALL | {"hidden_dim": np.int64(8)})


@pytest.mark.slow
@pytest.mark.parametrize("loss", [{}, {"loss_genre": "Hinge", "inverse_relations": True}])
def test_an_own_score_trains_and_ranks_as_the_same_built_in_one(cli, loss):
    def transe(heads, relations, tails):
        return 12 - (heads + relations - tails).norm(dim=-1)

    own = kgtrain.train("sample", output="own", score=transe, **SMALL | loss)
    built_in = kgtrain.train("sample", config="own/settings.toml", model_name="TransE_l2")
    assert_close(own.entity_vectors(), built_in.entity_vectors(), 1e-3)
    assert metrics_in(own.evaluate()) == pytest.approx(metrics_in(built_in.evaluate()), rel=0.01)
    assert kgtrain.load("own", score=transe).evaluate() == own.evaluate()

    bare, fact = kgtrain.load("own"), ("firm_1", "employs", "person_1")
    assert (bare.entity_vectors() == own.entity_vectors()).all()
    with pytest.raises(KgtrainError, match="give it as score="):
        bare.score(fact)
    for line in ("eval own", "train --resume own", "train sample --init_from own --output new"):
        assert "score=" in cli.refusal(f"kgtrain {line}")
    kgtrain.train(resume="own", score=transe, steps=25)
    facts = [*named(sample_graph()), ("new", "owns", "firm_1")]
    grown = kgtrain.train(facts, init_from="own", score=transe, steps=2)
    assert grown.entities[-1] == "new"


@pytest.mark.slow
def test_a_script_needs_no_guard_and_keeps_its_global_state(tmp_path):
    script = """
        import logging, multiprocessing, os, random, signal
        import numpy as np, torch
        import kgtrain

        print("the script runs")
        logging.basicConfig(level=logging.ERROR)
        torch.set_num_threads(3)

        def state():
            loggers = [logging.getLogger(name) for name in (None, "kgtrain")]
            return (
                random.getstate(), np.random.get_state()[1].tolist(),
                torch.get_rng_state().tolist(), multiprocessing.get_start_method(True),
                torch.get_num_threads(), torch.is_grad_enabled(), dict(os.environ),
                [(each.level, each.handlers[:], each.propagate) for each in loggers],
                signal.getsignal(signal.SIGINT), float(np.float32(1e-45) * np.float32(2)),
            )

        before, scale = state(), 2.0
        def mine(h, r, t):
            return scale * (h * r * t).sum(-1)

        flags = {"steps": 200, "hidden_dim": 16, "seed": 2, "rerank": False}
        model = kgtrain.train("sample", score=mine, num_proc=2, **flags)
        assert model.evaluate(num_proc=2)["MRR"] > 0.2
        with torch.no_grad():
            kgtrain.train("sample", score=mine, steps=2).evaluate()
        kgtrain.train("sample", steps=20, hidden_dim=8, num_proc=2, sharded=True, rerank=True)
        assert state() == before
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"the script runs\n"), done.stderr.decode()
    assert b"on 2 workers" in done.stderr


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def damage(folder, name, how):
    path = folder / name
    match how:
        case "cut":
            path.write_bytes(path.read_bytes()[:-40])
        case "gone":
            path.unlink()
        case "other":
            np.save(path, np.load(path)[1:])
        case "pickle":
            np.save(path, np.array([Trap()]), allow_pickle=True)
        case "newer":
            path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *(
            (name, how)
            for name in ("entities.npy", "test_triples.npy")
            for how in ("cut", "gone", "other", "pickle")
        ),
        *((name, how) for name in ("config.json", "entity_names.json") for how in ("cut", "gone")),
        ("config.json", "newer"),
    ],
)
def test_a_damaged_folder_is_refused_by_name(cli, model, name, how):
    model.save("model")
    damage(Path("model"), name, how)
    with pytest.raises(
        KgtrainError, match="config.json: it has format 2" if how == "newer" else name
    ):
        kgtrain.load("model")
    assert not Path("sprung").exists()
