"""--init_from: which rows are kept, where new ones start, and what is refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.data.graph import Graph, numbered
from kgtrain.data.sample import sample_graph
from kgtrain.inference.model_folder import load_model
from kgtrain.storage.tables import LocalStore
from tests.support import (
    MODELS,
    at_call,
    contents,
    disk_full,
    events,
    random_triples,
    saved_settings,
    stopped,
    write_splits,
)

SMALL = "--hidden_dim 16 --neg_sample_size 50 --no_valid --no_test --seed 0"


@pytest.fixture
def data(tmp_path):
    """The sample, and an earlier state of it without a tenth of its entities and one relation."""
    splits = sample_graph().splits
    train, test = splits["train"], splits["test"]
    is_early = (train[:, ::2] % 10 != 3).all(axis=1) & (train[:, 1] != 1)
    write_splits(tmp_path / "early", train=train[is_early])
    write_splits(tmp_path / "late", train=train[::-1], test=test)
    write_splits(tmp_path / "entities", test=test[(test[:, ::2] % 10 == 3).any(axis=1)])
    write_splits(tmp_path / "relations", test=test[test[:, 1] == 1])


def rows_by_name(run):
    model, rows = load_model(Path(run)), {}
    for table, shared in model.tables.items():
        names = (model.graph.entities if table == "entities" else model.graph.relations).to_pylist()
        for number, row in enumerate(shared.array):
            rows[table, names[number % len(names)], number // len(names)] = row.tobytes()
    return rows


def mean_rank(cli, run, split):
    return json.loads(cli(f"kgtrain eval {run} {split} --json").out)["MR"]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_new_names_start_from_their_neighbours_and_known_rows_can_be_frozen(
    cli, data, model, monkeypatch
):
    cli(f"kgtrain train early --output old {SMALL} --model_name {model} --steps 400")
    grow = "kgtrain train late --init_from old --seed 0 --no_test --output"
    assert "1 relations are new" in cli(f"{grow} start --steps 0").err
    cli(f"{grow} frozen --steps 10 --freeze_known")
    cli(f"{grow} free --steps 10")
    old, start, frozen, free = map(rows_by_name, ("old", "start", "frozen", "free"))
    assert old.items() < start.items() and old.items() < frozen.items()
    assert np.mean([frozen[key] != start[key] for key in start.keys() - old.keys()]) > 0.9
    assert np.mean([free[key] != old[key] for key in old]) > 0.9
    known = load_model(Path("old")).graph.entities
    assert load_model(Path("free")).graph.entities[: len(known)].equals(known)

    monkeypatch.setattr("kgtrain.heads.link.new_rows._HOPS", 0)
    cli(f"{grow} noise --steps 0")
    for split in ("entities", "relations"):
        assert mean_rank(cli, "start", split) < 0.8 * mean_rank(cli, "noise", split)


def test_a_grown_model_is_nearly_as_good_as_a_new_one(cli, data):
    flags = f"{SMALL} --hidden_dim 64 -rc 0.01"
    for graph in ("early", "late"):
        cli(f"kgtrain train {graph} --output {graph}_run {flags}")
    cli("kgtrain train late --init_from early_run --output grown --seed 0")
    whole, grown = (json.loads(cli(f"kgtrain eval {r} --json").out) for r in ("late_run", "grown"))
    assert grown["MRR"] > whole["MRR"] - 0.05 > 0.6
    assert saved_settings("grown")["steps"] < saved_settings("late_run")["steps"] / 5
    assert saved_settings("grown")["regularization_coef"] == 0.01 and not events("grown", "tried")


def test_names_that_the_data_has_lost_keep_their_rows(cli, data):
    cli(f"kgtrain train late --output old {SMALL} --steps 5")
    said = cli("kgtrain train early --init_from old --output new --steps 5 --freeze_known").err
    assert "the data lacks" in said and "nothing to train" in said
    assert rows_by_name("new") == rows_by_name("old")


def test_a_model_grows_in_place_and_resumes_without_the_old_one(cli, data):
    cli(f"kgtrain train early --output run {SMALL} --steps 5")
    flags = "--init_from run --freeze_known --steps 40 --seed 0"
    cli(f"kgtrain train late --output whole {flags}")
    stopped(cli, f"kgtrain train late --output run --overwrite {flags}", 3)
    assert contents("run/model") != contents("whole/model")
    cli("kgtrain train --resume run")
    assert contents("run/model") == contents("whole/model")


def test_growth_may_change_the_loss(cli, data):
    cli(f"kgtrain train early --output old {SMALL} --steps 1 --neg_sample_size -1")
    cli("kgtrain train late --init_from old --output new --steps 1 --loss_genre Hinge")
    assert saved_settings("new")["neg_sample_size"] > 0


def test_a_run_that_starts_again_refuses_another_model_in_the_old_ones_place(cli, data):
    cli(f"kgtrain train early --output old {SMALL} --steps 1")
    with at_call(1, LocalStore, "push", disk_full):
        cli.refusal("kgtrain train late --init_from old --output new")
    for other in (f"early {SMALL} --hidden_dim 8", f"late {SMALL}"):
        cli(f"kgtrain train {other} --output old --overwrite --steps 1")
        assert "no longer the model" in cli.refusal("kgtrain train --resume new")


def test_held_out_triples_that_the_old_model_saw_are_counted(cli):
    triples = np.unique(random_triples(100, 30, 3), axis=0)
    write_splits(Path("a"), train=triples)
    write_splits(Path("b"), train=triples[7:], test=triples[:7])
    cli(f"kgtrain train a --output old {SMALL} --steps 1")
    said = cli("kgtrain train b --init_from old --output new --steps 1").err
    assert "every test triple is trained on" in said and not events("new", "evaluated")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("late --init_from old --hidden_dim 32", "hidden_dim = 16"),
        ("late --init_from old --model_name DistMult", "--model_name"),
        ("late --init_from old --refit", "--refit"),
        ("late --init_from early", "early is not a model folder"),
        ("sample --init_from old", "knows none"),
        ("late --freeze_known", "--init_from"),
    ],
)
def test_what_cannot_grow_is_refused(cli, data, flags, named):
    cli(f"kgtrain train early --output old {SMALL} --steps 1")
    assert named in cli.refusal(f"kgtrain train {flags} --output new")
    assert not Path("new").exists()


@pytest.mark.parametrize("model", ["ComplEx", "RotatE", "TransR", "RESCAL", "TransE_l1"])
def test_a_folder_of_dglke_grows_by_its_mapping_files(shared, umls, cli, model):
    old = Path(shutil.copytree(shared / f"dglke-runs/{model}_umls_0", "old"))
    old.chmod(0o755)
    lines = Path("umls/train.tsv").read_text().splitlines()
    Path("umls/train.tsv").write_text("\n".join(["new\tisa\tentity", *lines[::-1]]))
    grow = "kgtrain train umls --init_from old --seed 0 --output"
    assert "copy entities.tsv" in cli.refusal(f"{grow} new")
    for name in ("entities.tsv", "relations.tsv"):
        shutil.copyfile(shared / "dglke-runs" / name, old / name)
    before = float(cli(f"{grow} frozen --freeze_known --steps 5").out.split()[1])
    rows = np.load("frozen/model/entities.npy")
    assert rows[:-1].tobytes() == np.load(old / f"umls_{model}_entity.npy").tobytes()
    assert float(cli(f"{grow} free").out.split()[1]) > before - 0.03 > 0.4


@given(st.permutations(range(12)), st.integers(1, 12), st.integers(1, 12), st.integers(0, 9))
def test_appending_names_keeps_old_ids_and_every_triple(order, old, new, seed):
    def named(graph):
        vocabularies = graph.entities, graph.relations, graph.entities
        columns = zip(vocabularies, graph.splits["train"].T, strict=True)
        return [names.take(ids).to_pylist() for names, ids in columns]

    names = numbered(12).take(order)
    earlier = Graph(numbered(old), numbered(new), {})
    data = Graph(names[:new], names[:old], {"train": random_triples(20, new, old, seed)})
    grown = data.after(earlier)
    assert named(grown) == named(data) and grown.entities[:old].equals(earlier.entities)
    assert sorted(grown.entities.to_pylist()) == sorted({*map(str, [*range(old), *order[:new]])})
