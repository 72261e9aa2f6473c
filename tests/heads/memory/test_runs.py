"""Training a decoder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import kgtrain
from kgtrain.config.settings import Settings
from kgtrain.data.edges import ArrayEdgeSampler
from kgtrain.data.files import read_targets
from kgtrain.heads.link import recipe
from kgtrain.heads.link.sampler import Sampler
from kgtrain.heads.memory.decoder import collated
from kgtrain.training import workers
from tests import threads
from tests.heads.memory.support import ENTITIES, kindred_model, kindred_splits, write_graph
from tests.support import (
    Trainer,
    assert_close,
    events,
    saved_settings,
    shards_noted,
    stopped,
    tables_of,
    write_splits,
)

TRAIN = "kgtrain train graph --objective memory --memory memory --seed 0 --hidden_dim 16"
SHORT = f"{TRAIN} --batch_size 50 --neg_sample_size 25 -rc 0.01"


@pytest.fixture(autouse=True)
def splits(cli):
    _, _, splits = kindred_model("model")
    write_graph(Path("graph"))
    cli("kgtrain memory build model --output memory")
    return splits


def test_a_decoder_learns_what_the_memory_knows_and_the_triples_do_not_say(cli):
    """Early on, a row has met few triples, but each came with its neighbours' answers."""
    found = []
    for share in (0, 1):
        cli(f"{SHORT} --steps 60 --distillation {share} --output d{share}")
        found.append(kgtrain.load(f"d{share}").evaluate(eval_side="tail")["MRR"])
    assert found[1] > found[0] + 0.1


@pytest.mark.slow
def test_two_workers_give_a_decoder_that_lifts_a_model(cli):
    said = cli(f"{TRAIN} --num_proc 2 --async_update --steps 300 -rc 0.01 --output run").err
    assert "on 2 workers" in said
    found = json.loads(cli("kgtrain eval model --memory run --json").out)["memory"]
    assert found["kind"] == "decoder" and found["all"]["interval"][0] > 0.1


def test_the_trials_learn_from_the_targets_too(cli, monkeypatch):
    monkeypatch.setattr(recipe, "_LADDER", [(128, 20)])
    scores = []  # of trials that differ in nothing else
    for share in (0, 1):
        cli(f"{TRAIN} --distillation {share} --steps 300 --num_proc 1 --output d{share}")
        scores.append(max(event["metrics"]["MRR"] for event in events(f"d{share}", "tried")))
    assert scores[1] != scores[0]


def test_a_stopped_run_resumes_to_the_same_bytes_without_its_memory(cli):
    cli(f"{SHORT} --steps 40 --output whole")
    stopped(cli, f"{SHORT} --steps 40 --output run", 7)
    shutil.rmtree("memory")
    assert "--memory is not read" in cli(f"{SHORT} --steps 40 --resume run").err
    assert all(np.array_equal(t, tables_of("whole")[n]) for n, t in tables_of("run").items())


def test_ranks_give_the_tables_of_one_process_on_their_summed_gradients(cli, monkeypatch):
    monkeypatch.setattr(workers, "leading", threads.leading)
    line = f"{SHORT} --sharded --num_proc 3 --precision float32 --no_valid --no_test --lr 0.05"
    for name, steps in [("start", 0), ("run", 12)]:
        with shards_noted() as shards:
            cli(f"{line} --lr_decay 0 --init_size 0.3 --steps {steps} --output {name}")
    settings, start = Settings.pick(saved_settings("run")), tables_of("start")
    alone, targets = Trainer(settings, start), read_targets(Path("memory"))
    edges = [ArrayEdgeSampler(*shards[rank].edges) for rank in range(3)]
    for step in range(4):
        gradients = alone.store.blank()
        for rank in range(3):
            own = Trainer(settings, alone.values)
            batch = Sampler(edges[rank], ENTITIES, settings, rank).batch(step)
            for name, block in own.compute(collated(batch, targets, ENTITIES))[1].items():
                gradients[name].grow(len(block.ids))
                rows = alone.store.pull({block.spec.table: block.ids})[block.spec.table]
                gradients[name].add(rows, block.sums[: len(block.ids)])
        alone.store.push(gradients, 0.05)
    for name, table in tables_of("run").items():
        assert_close(table - start[name], alone.values[name] - start[name], 1e-3)


def test_typed_negatives_leave_other_types_out_of_the_softmax(cli, splits):
    tails = {*splits["train"][:, 2].tolist()}
    Path("types.tsv").write_text("".join(f"e{k}\t{k in tails}\n" for k in range(ENTITIES)))
    line = (
        f"{TRAIN} --entity_types types.tsv --neg_sample_size -1 -rc 0 --steps 1 --no_valid -log 1"
    )
    losses = []
    for flag in ("--typed_negatives", "--no_typed_negatives"):
        said = cli(f"{line} {flag} --distillation 0 --output run --overwrite").err
        losses.append(float(said.split("  loss ")[1].split()[0]))
    assert losses == pytest.approx(np.log([len(tails), ENTITIES]), abs=0.05)


def test_what_the_memory_lacks_of_a_lone_file_is_validated_on(cli, splits):
    write_graph(Path("lone"), {"train": np.vstack([splits["valid"], splits["train"]])})
    line = SHORT.replace("graph", "lone/train.tsv")
    assert "150 triples that the memory lacks" in cli(f"{line} --steps 9 --output run").err
    assert {*map(tuple, np.load("run/model/valid_triples.npy"))} == {*map(tuple, splits["valid"])}
    cli("kgtrain train --resume run --steps 12")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--objective link", "add --objective memory"),
        ("--objective link memory", "no other head"),
        ("--objective retrieval memory", "no other head"),
        ("--model_name TransE", "ComplEx or DistMult"),
        ("--loss_genre Hinge", "Softmax"),
        ("--refit", "drop --refit"),
        ("--memory model", "is not a memory"),
        ("--distillation 1.5", "at most 1"),
    ],
)
def test_what_a_decoder_cannot_do_is_refused(cli, flags, reason):
    assert reason in cli.refusal(f"{TRAIN} --output run {flags}")
    assert not Path("run").exists()


def test_a_decoder_grows_on_a_memory_that_has_its_names_first(cli, splits):
    cli(f"{SHORT} --output run --steps 20 --distillation 0.25")
    more = np.vstack([[[9999, 0, 1]], splits["train"]])
    write_splits(Path("more"), **splits | {"train": more})
    for name, start in {
        "kept": "--init_from run --objective link",
        "other": "--hidden_dim 8",
    }.items():
        cli(f"kgtrain train more --output {name} --steps 5 {start}")
        cli(f"kgtrain memory build {name} --output {name}_memory")
    line = "kgtrain train more --init_from run --output grown --steps 0 --memory"
    assert "build the memory from the result" in cli.refusal(line, "other_memory")
    cli(line, "kept_memory")
    assert saved_settings("grown")["objective"] == ["memory"]
    assert saved_settings("grown")["distillation"] == 0.25
    np.testing.assert_array_equal(tables_of("grown")["entities"][:-1], tables_of("run")["entities"])


def test_data_that_the_memory_was_not_built_from_is_refused(cli, splits):
    more = splits | {"train": np.vstack([splits["train"], splits["test"]])}
    for name, own, reason in [
        ("other", kindred_splits(seed=1), "are not training triples of the data"),
        ("more", more, "lacks 40 of the training triples"),
        ("fewer", {"train": splits["test"]}, "their entities differ"),
    ]:
        write_graph(Path(name), own)
        assert reason in cli.refusal(f"{TRAIN.replace('graph', name)} --output run")
    assert "with --memory" in cli.refusal("kgtrain train graph --objective memory --output run")


def test_unused_flags_get_a_note(cli):
    assert "--num_thread has no effect" in cli(f"{SHORT} --num_thread 2 --dry_run").err
    assert "--distillation has no" in cli("kgtrain train graph --distillation 0 --dry_run").err
    assert "what its heads learn from" in cli(f"{SHORT} --sharded --num_proc 2 --dry_run").out
