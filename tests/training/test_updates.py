"""`kgtrain update`: what it adds, what it keeps, and what it must leave no trace of."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import kgtrain
from kgtrain.api import memory, update
from kgtrain.core import files
from kgtrain.data.sample import sample_graph
from kgtrain.inference.model_folder import load_model
from tests.support import MODELS, at_call, contents, disk_full, named, stopped

RERANKS = True
SMALL = {"hidden_dim": 32, "regularization_coef": 0.01, "num_proc": 1, "seed": 0, "progress": False}
SECRET, LABEL = "person_1007", "Ada Zyxwv"
LATE = {f"person_{k}" for k in range(100, 130)}


def facts(run):
    graph = load_model(Path(run)).graph
    return {split: {*named(graph, split)} for split in graph.splits}


def write(path, rows):
    Path(path).write_text("".join("\t".join(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run without the `LATE` people, and their facts."""
    graph, run = sample_graph(), tmp_path_factory.mktemp("trained") / "run"
    whole = {split: named(graph, split) for split in graph.splits}
    early = {split: [f for f in own if LATE.isdisjoint(f)] for split, own in whole.items()}
    write(labels := run.with_name("labels.tsv"), [(SECRET, LABEL), ("city_7", "Springfield")])
    kgtrain.train(early, output=run, epochs=20, entity_labels=labels, **SMALL)
    return run, [fact for own in whole.values() for fact in own if not LATE.isdisjoint(fact)]


@pytest.fixture
def run(cli, trained):
    return shutil.copytree(trained[0], Path("run"))


def test_new_entities_are_learned_and_nothing_earlier_is_lost(cli, run, trained):
    hidden = [fact for fact in trained[1] if fact[1] == "lives_in"]
    write("new.tsv", new := {*trained[1]} - {*hidden})
    before, old = contents(run), kgtrain.load(run)
    assert (
        f"{len(new)} added, 0 removed.\nNew entities: 30 ('person_1"
        in cli("kgtrain update run --add new.tsv --output new").err
    )
    assert contents(run) == before
    assert facts("new") == facts(run) | {"train": facts(run)["train"] | new}
    model = kgtrain.load("new")
    assert model.entities[: len(old.entities)] == old.entities
    for rerank in (True, False):
        rows = model.predict(queries=[(h, r, "?") for h, r, _ in hidden], top=1, rerank=rerank)
        assert np.mean([row["name"] == own[2] for row, own in zip(rows, hidden, strict=True)]) > 0.8
        assert all(row["probability"] > 0 for row in rows)
    assert model.update(add=hidden).evaluate()["MRR"] > old.evaluate()["MRR"] - 0.01


def test_a_small_change_hardly_moves_the_known_rows(run):
    old = kgtrain.load(run)
    model = old.update(add=[("ann", "lives_in", "city_1"), ("ann", "works_for", "firm_1")])
    moved = model.entity_vectors(old.entities) - old.entity_vectors()
    assert np.linalg.norm(moved) < 0.15 * np.linalg.norm(old.entity_vectors())
    assert model.predict("ann", "citizen_of", top=1, rerank=False)[0]["name"] == "country_1"


def test_a_new_relation_gets_a_vector_and_rules(run):
    lives = [fact for fact in facts(run)["train"] if fact[1] == "lives_in"]
    (first, *rest) = [(city, "is_home_of", person) for person, _, city in sorted(lives)]
    model = kgtrain.load(run).update(add=rest)
    assert "lives_in" in model.rules("is_home_of", top=1)[0]["rule"]
    for rerank in (True, False):
        rows = model.predict(relation="is_home_of", tail=first[2], top=1, rerank=rerank)
        assert rows[0]["name"] == first[0]


def test_facts_among_known_names_move_their_scores(run):
    old, gone = kgtrain.load(run), sorted(facts(run)["train"])[-40:]
    new = [(f"person_{k}", "lives_in", f"city_{(k + 7) % 60}") for k in range(40)]
    model = old.update(add=new, remove=gone, output="new")
    assert facts("new")["train"] == facts(run)["train"] - {*gone} | {*new}
    assert (model.score(new) > old.score(new)).mean() > 0.9
    assert model.score(gone).mean() < old.score(gone).mean()
    assert {row["known"] for row in model.predict(queries=gone)} == {""}
    assert model.update(add=gone, remove=new).evaluate()["MRR"] > old.evaluate()["MRR"] - 0.01


def test_held_out_facts_stay_held_out_and_a_removed_one_is_not_ranked_later(cli, run):
    before = facts(run)
    held, trained = [min(before["valid"]), min(before["test"])], min(before["train"])
    write("held.tsv", [*held, new := ("person_1", "lives_in", "city_9")])
    write("gone.tsv", [trained])
    said = cli("kgtrain update run --add held.tsv --remove gone.tsv --output run").err
    assert "2 of the facts are held out, and stay so" in said
    assert facts(run) == before | {"train": before["train"] - {trained} | {new}}
    with pytest.raises(kgtrain.KgtrainError, match="trained on"):
        kgtrain.load(run).evaluate([trained])


def test_a_folder_adds_to_each_split(run):
    new = {"train": [("ann", "lives_in", "city_1")], "test": [("ann", "citizen_of", "country_1")]}
    kgtrain.load(run).update(add=new, output="new")
    assert facts("new") == {s: own | {*new.get(s, ())} for s, own in facts(run).items()}


def traces(folder, *texts):
    return {str(path) for path, own in contents(folder).items() if any(t in own for t in texts)}


@pytest.mark.parametrize("name", [SECRET, LABEL])
def test_forgetting_leaves_no_byte_of_an_entity(cli, run, name):
    cli("kgtrain index run")
    cli("kgtrain memory build run --output run/memory")
    added = [(SECRET, "lives_in", "city_3"), ("person_2", "lives_in", "city_3")]
    kgtrain.add_to_memory("run/memory", added)
    old, before = kgtrain.load(run), facts(run)
    vector = old.entity_vectors(SECRET)
    sought = SECRET.encode(), LABEL.encode(), vector[:4].tobytes(), vector[-4:].tobytes()
    assert {path.split(os.sep)[0] for path in traces(run, *sought)} == {
        *("model", "checkpoints", "memory")
    }
    indexes = {path.name for path in run.glob("model/*.faiss")}
    said = cli("kgtrain update run --output run --forget", name).err
    assert "once shaped by them" in said and "may still hold" not in said
    assert not traces(run, *sought)
    assert facts(run) == {s: {f for f in own if SECRET not in f} for s, own in before.items()}

    model = kgtrain.load(run)
    assert model.entities == [each for each in old.entities if each != SECRET]
    assert indexes and indexes == {path.name for path in run.glob("model/*.faiss")}
    asked = "person_999", "lives_with"
    assert model.predict(*asked, top=1) == model.predict(*asked, top=1, exact=True)
    assert model.similar("Springfield")[0] == model.similar("city_7", exact=True)[0]
    assert model.predict(*added[1], memory="run/memory")[0]["known"] == "memory"
    assert model.evaluate()["MRR"] > old.evaluate()["MRR"] - 0.02
    cli.refusal("kgtrain train --resume run --epochs 30")
    assert not traces(run, *sought)


def test_a_forgotten_name_leaves_the_settings_and_the_users_own_file_is_named(cli):
    Path("list.txt").write_text(f"{SECRET}\nperson_1\nperson_2\ncity_1\n")
    flags = "--hidden_dim 8 --steps 20 --no_rerank --eval_candidates list.txt"
    cli(f"kgtrain train sample --output run {flags}")
    shutil.copy("list.txt", "run/mine.txt")
    assert "settings.toml" in traces("run", SECRET.encode())
    assert (
        "mine.txt may still hold" in cli(f"kgtrain update run --output run --forget {SECRET}").err
    )
    assert traces("run", SECRET.encode()) == {"mine.txt"}


@pytest.mark.parametrize("name", MODELS)
def test_every_model_takes_every_change_and_repeats_with_a_seed(name):
    small = SMALL | {"hidden_dim": 8, "rerank": False}
    small |= {"batch_size": 40, "neg_sample_size": 10}
    some = [fact for fact in named(sample_graph()) if fact[1] in ("based_in", "city_of")]
    old = kgtrain.train([*some, ("bob", "lives_in", "city_1")], model_name=name, steps=20, **small)
    change = {
        "add": [("ann", "likes", "city_1"), ("ann", "lives_in", "city_2")],
        "forget": "city_3",
    }
    first, second = (old.update(**change) for _ in range(2))
    assert {*first.entities} ^ {*old.entities} == {"ann", "city_3"}
    np.testing.assert_array_equal(first.entity_vectors(), second.entity_vectors())
    assert np.isfinite(first.score(change["add"])).all()


def test_a_full_disk_at_any_write_leaves_the_old_model_whole(cli):
    cli("kgtrain train sample --output run --hidden_dim 8 --steps 20 --no_rerank --no_checkpoints")
    line, before = "kgtrain update run --forget person_1 --output run", contents("run")
    for number in count(1):
        with at_call(number, files, "write", disk_full):
            if not (result := cli.run(line)).status:
                break
        assert "No space" in result.err and contents("run") == before
    assert number > 10 and "person_1" not in kgtrain.load("run").entities


def test_an_update_does_not_undo_one_that_came_between(run):
    first, second = kgtrain.load(run), kgtrain.load(run)
    first.update(forget="person_1", output=run)
    with pytest.raises(kgtrain.KgtrainError, match="replaced meanwhile"):
        second.update(forget="person_2", output=run)
    assert {"person_1", "person_2"} & {*kgtrain.load(run).entities} == {"person_2"}


def test_two_updates_of_a_model_folder_at_once_do_not_both_succeed(run):
    models, rebuild = (
        [kgtrain.load(shutil.copytree(run / "model", "own")), kgtrain.load("own")],
        update.rebuild_memories,
    )
    barrier = threading.Barrier(2)

    def meeting(*arguments):  # where both would be past the check, if nothing kept them apart
        with suppress(threading.BrokenBarrierError):
            barrier.wait(3)
        rebuild(*arguments)

    with patch.object(update, "rebuild_memories", meeting), ThreadPoolExecutor(2) as threads:
        held = min(facts(run)["test"]), max(facts(run)["test"])
        jobs = [
            threads.submit(m.update, remove=[f], output="own")
            for m, f in zip(models, held, strict=True)
        ]
    assert sum("replaced meanwhile" in str(job.exception()) for job in jobs) == 1
    assert facts(run)["test"] - facts("own")["test"] == {held[bool(jobs[0].exception())]}


@pytest.mark.slow
def test_memories_change_together_and_only_if_they_are_the_models(cli, run):
    model, fact = kgtrain.load(run), ("person_2", "lives_in", "city_3")
    model.build_memory("run/a")
    model.build_memory("z")
    kgtrain.add_to_memory("run/a", [fact])
    other = kgtrain.train([("a", "r", "b"), ("b", "r", "c")], steps=2, rerank=False, **SMALL)
    other.build_memory("run/other")
    before = contents(".")
    with pytest.raises(kgtrain.KgtrainError, match="another graph"):
        model.update(forget="person_1", memory="run/other", output=run)
    with pytest.raises(kgtrain.KgtrainError, match="need an output"):
        model.update(forget="person_1", memory="z")
    with at_call(2, memory, "target_arrays", disk_full):
        assert "No space" in cli.refusal(
            "kgtrain update run --forget person_1 --memory z --output run"
        )
    assert contents(".") == before
    foreign, model = contents("run/other"), model.update(remove=[fact], output=run)
    assert model.predict(*fact, memory="run/a")[0]["known"] == ""
    assert contents("run/other") == foreign


def test_labels_alone_change_nothing_else(run):
    write("labels.tsv", [("city_7", "Shelbyville"), ("city_8", "Ogden")])
    old = kgtrain.load(run)
    model = old.update(entity_labels="labels.tsv")
    np.testing.assert_array_equal(
        model.entity_vectors(["Shelbyville", "Ogden", LABEL]),
        old.entity_vectors(["city_7", "city_8", SECRET]),
    )


def test_an_unfinished_run_keeps_its_checkpoint(cli):
    stopped(cli, "kgtrain train sample --output run --hidden_dim 8 --steps 90 --num_proc 1", 20)
    before = contents("run")
    assert "resume" in cli.refusal("kgtrain update run --forget person_1 --output run")
    assert contents("run") == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --add, --remove or --forget"),
        ("--forget persn_1", "no entity 'persn_1'; the nearest are 'person_1'"),
        ("--remove new.tsv", "lacks a name of every fact"),
        ("--add new.tsv --add known.tsv", "give --add once"),
        ("--add titled.tsv", "add --header"),
        ("--add known.tsv --remove known.tsv", "in both"),
        ("--add new.tsv --forget city_1", "an entity of --forget"),
        ("--add swapped.tsv", "--columns 1 3 2"),
        ("--add nothing.tsv", "nothing.tsv"),
        ("--add new.tsv --memory run", "not a memory"),
        ("--add new.tsv --output other", "--overwrite"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(cli, run, flags, message):
    write("new.tsv", [("ann", "lives_in", "city_1")])
    write("titled.tsv", [("Person", "Link", "Town"), ("ann", "lives_in", "city_1")])
    write("swapped.tsv", [("ann", "city_1", "lives_in")])
    write("known.tsv", [min(facts(run)["train"])])
    shutil.copytree(run / "model", "other")
    before = contents(".")
    assert message in cli.refusal(f"kgtrain update run --output run {flags}")
    assert contents(".") == before


def test_a_label_in_the_changes_stands_for_its_entity(cli, run):
    write("new.tsv", [(LABEL, "lives_in", "Springfield"), (SECRET, "lives_in", "city_8")])
    assert "New entities" not in cli("kgtrain update run --add new.tsv --output run").err
    assert (SECRET, "lives_in", "city_7") in facts(run)["train"]
    cli("kgtrain update run --remove new.tsv --output run")
    asked = f"kgtrain predict run --json --head {SECRET} --relation lives_in --tail city_7"
    assert json.loads(cli(asked).out)[0]["known"] == ""
