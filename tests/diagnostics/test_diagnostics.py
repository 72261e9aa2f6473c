import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import kgtrain
from kgtrain.data.edges import ArrayEdgeSampler
from kgtrain.diagnostics.measurement import AT_SNAPSHOT, Trials, measure
from kgtrain.distributed.group import Group
from kgtrain.heads.link.steps import LinkProbe
from tests.support import (
    Trainer,
    batch_of,
    contents,
    events,
    random_tables,
    random_triples,
    settings_for,
    stopped,
    tables_of,
    write_splits,
)

RUN = "kgtrain train sample --seed 1 --hidden_dim 16 --num_proc 1 -rc 0.02 --no_valid --no_test"
QUICK = "--diagnostics --diagnostics_repeats 2 --megabatch_size 3"
ENTITIES = 60
TRIPLES = random_triples(190, ENTITIES, 4)


def probe_of(triples=TRIPLES, **values):
    settings = settings_for(
        "ComplEx",
        **{"loss_genre": "Softmax", "regularization_coef": 0.0, "optimizer": "Adagrad"} | values,
    )
    trainer = Trainer(settings, random_tables(settings, ENTITIES))
    for table in trainer.tables.values():
        table.state.array[...] = 0.01
    return LinkProbe(settings, trainer.tables, ArrayEdgeSampler(triples, None), None, None), trainer


def full_gradient(settings, values):
    """Of one batch of all the triples, on each side."""
    whole = Trainer(settings.changed(batch_size=len(TRIPLES), chunk_size=0), values)
    every = np.arange(ENTITIES)[None]
    both = [whole.dense(whole.compute(batch_of(TRIPLES, every, s))[1]) for s in ("tail", "head")]
    return {name: (both[0][name] + both[1][name]) / 2 for name in values}


def test_the_exact_form_is_what_dense_arrays_give(monkeypatch):
    probe, trainer = probe_of(
        batch_size=16, neg_sample_size=-1, megabatch_size=4, exact_gradient=True
    )
    batches, batch = [], probe.batch
    monkeypatch.setattr(probe, "batch", lambda *a: batches.append(batch(*a)) or batches[-1])
    before = {name: values.copy() for name, values in trainer.values.items()}
    figures = Trials(probe, bool).run(0, 0, 0.1)
    assert all(np.array_equal(before[name], trainer.values[name]) for name in before)

    then = [trainer.dense(trainer.compute(each)[1]) for each in batches[:4]]
    state = {name: np.full_like(values, 0.01) for name, values in before.items()}
    for position, expected in enumerate(figures[len(AT_SNAPSHOT) :].reshape(4, 3, 2)):
        full = full_gradient(probe.settings, trainer.values)
        plain = trainer.dense(trainer.compute(batches[position])[1])
        for (name, values), own in zip(trainer.values.items(), expected.T, strict=True):
            touched = np.array([each[name].any(axis=1, keepdims=True) for each in then])
            mean = sum(each[name] for each in then) / np.maximum(touched.sum(axis=0), 1)
            corrected = plain[name] + touched[position] * (mean - then[position][name])
            gaps = plain[name] - full[name], corrected - full[name], values - before[name]
            np.testing.assert_allclose(own, [np.square(gap).sum() for gap in gaps], 2e-3, 1e-9)
            state[name] += corrected**2
            values -= 0.1 * corrected / np.sqrt(state[name])


def assert_agree(rough, exact):
    gaps = [
        abs(value - true) / error
        for part, own in rough["parts"].items()
        for name in ("plain_error", "corrected_error", "ratio")
        for (value, error), (true, _) in zip(own[name], exact["parts"][part][name], strict=True)
    ]
    assert np.mean(np.array(gaps) < 2) > 0.9 and np.median(gaps) < 1


def test_the_estimate_agrees_with_the_exact_form():
    flags = {"batch_size": 16, "neg_sample_size": 8, "megabatch_size": 4, "diagnostics_repeats": 24}
    probes = (probe_of(**flags, exact_gradient=each)[0] for each in (False, True))
    assert_agree(*(measure(probe, 0, 0.1, Group()) for probe in probes))


def test_it_agrees_on_umls(shared):
    model = kgtrain.train(
        shared / "data/umls", steps=200, hidden_dim=16, valid=False, test=False, seed=1
    )
    flags = {"megabatch_size": 4, "diagnostics_repeats": 6}
    assert_agree(*(model.diagnose(exact_gradient=each, **flags)[0] for each in (False, True)))


def test_the_split_and_the_noise_scale_are_those_of_many_draws():
    probe, trainer = probe_of(
        batch_size=16, neg_sample_size=4, megabatch_size=2, diagnostics_repeats=200
    )
    found = measure(probe, 0, 0.0, Group())["parts"]["entities"]
    random = np.random.default_rng(0)

    def drawn(turn, triples):
        batch = probe.batch(
            turn, triples.T.astype(np.int64, "C"), np.ones(16, np.float32), random, random
        )
        return trainer.dense(trainer.compute(batch)[1])["entities"].ravel()

    picks = [random.permutation(TRIPLES)[:16] for _ in range(150)]
    draws = np.array([[[drawn(t, own) for _ in range(3)] for own in picks] for t in range(2)])
    variance = draws.reshape(2, 450, -1).var(axis=1).sum(axis=1).mean()
    by_negatives = draws.var(axis=2, ddof=1).sum(axis=2).mean()
    signal = np.square(draws.mean(axis=(0, 1, 2))).sum() - variance / 450
    assert found["variance"][0] == pytest.approx(variance, rel=0.05)
    assert found["from_negatives"][0] == pytest.approx(by_negatives / variance, abs=0.03)
    assert found["from_rest"] == [0, 0]
    assert found["noise_scale"][0] == pytest.approx(16 * variance / signal, rel=0.3)


def test_sampled_gradients_are_not_laid_to_the_negatives():
    probe, _ = probe_of(neg_sample_size=-1, gradient_samples=1, diagnostics_repeats=20)
    found = measure(probe, 0, 0.0, Group())
    assert found["parts"]["entities"]["from_negatives"] == [0, 0]
    assert found["parts"]["entities"]["from_rest"][0] > 0.1
    assert "more negatives" not in found["advice"]["options"]


def test_with_no_steps_the_ratio_is_about_one_over_the_megabatch():
    probe, _ = probe_of(
        random_triples(20_000, ENTITIES, 4), neg_sample_size=-1, diagnostics_repeats=8
    )
    found = measure(probe, 0, 0.0, Group())["parts"]["entities"]
    assert found["mean_ratio"][0] == pytest.approx(0.1, rel=0.25)
    assert found["recurring"] == [1, 0] and not np.any(found["distance"])


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--variance_reduction scsg",
        "--model_name TransR --hidden_dim 8 --batch_size 250 --neg_sample_size 25",
        "--no_fused",
    ],
)
def test_diagnostics_change_no_byte(cli, flags):
    line = f"{RUN} --steps 140 --megabatch_size 3 {flags}"
    cli(f"{line} --output off")
    assert "progress a second" in cli(f"{line} {QUICK} --diagnostics_interval 2 --output on").err
    assert all(map(np.array_equal, tables_of("on").values(), tables_of("off").values()))
    assert [each["epoch"] for each in events("on", "diagnosed")] == [1, 2]


def test_workers_share_the_repeats_and_a_resumed_run_keeps_the_schedule(cli):
    cli(f"{RUN} --steps 100 --num_proc 2 {QUICK} --output run")
    cli("kgtrain train --resume run --steps 700 --num_proc 1")
    first, tenth = events("run", "diagnosed")
    assert (first["steps"], first["epoch"], tenth["steps"], tenth["epoch"]) == (32, 1, 600, 10)
    mean, error = first["found"]["parts"]["entities"]["variance"]
    assert 0 < error < mean / 4  # as it would not be if one repeat were missing


def test_a_stop_cuts_a_measurement_short(cli):
    stopped(cli, f"{RUN} --steps 100 {QUICK} --output run", 33)  # its first step on the copy
    assert not events("run", "diagnosed")


@pytest.mark.parametrize(
    "flags, change",
    [
        (
            "--neg_sample_size 2 --chunk_size 250 --no_neg_deg_sample --batch_size 500",
            "more negatives",
        ),
        ("--batch_size 8 --neg_sample_size 64", "a larger batch"),
        ("--batch_size 1000", "none"),
    ],
)
def test_the_advice_names_flags_that_a_run_takes(cli, flags, change):
    cli(f"{RUN} --hidden_dim 64 --steps 300 {flags} --output run")
    before = contents("run")
    (found,) = json.loads(cli("kgtrain diagnose run --json --megabatch_size 4").out)
    assert found["advice"]["change"] == change and contents("run") == before
    for option in found["advice"]["options"].values():
        more = " ".join(f"--{name} {value}" for name, value in option["flags"].items())
        assert (
            "note"
            not in cli(f"kgtrain train sample --config run/settings.toml --dry_run {more}").err
        )


def test_a_model_without_its_checkpoint_gets_like_figures(cli):
    cli(f"{RUN} --steps 400 --output run")
    shutil.copytree("run/model", "alone")
    kept, guessed = (cli(f"kgtrain diagnose {name} --json") for name in ("run", "alone"))
    assert "estimated" in guessed.err and not kept.err
    kept, guessed = (json.loads(each.out)[0]["parts"]["entities"] for each in (kept, guessed))
    assert guessed["variance"] == kept["variance"]
    assert guessed["distance"][-1][0] == pytest.approx(kept["distance"][-1][0], rel=0.5)


def test_flags_data_and_python(cli):
    data = write_splits(Path("data"), train=TRIPLES)
    cli(
        "dglke_train --dataset d --data_path data --format raw_udd_hrt --data_files train.tsv "
        "--model_name DistMult --hidden_dim 8 --batch_size 32 --neg_sample_size 8 --max_step 20"
    )
    (run,) = Path("ckpts").iterdir()
    text = cli(f"kgtrain diagnose {run} --megabatch_size 2 --batch_size 16").out
    assert "2 batches of 16 triples" in text and "relations: position" in text
    shutil.rmtree(run / "model")
    assert "give DATA" in cli.refusal(f"kgtrain diagnose {run} --mappings data")
    model = kgtrain.load(run, mappings="data")
    (found,) = model.diagnose(data / "train.tsv", megabatch_size=2, lr=0.5)
    assert (found["batch_size"], found["lr"]) == (32, 0.5)
    with pytest.raises(kgtrain.KgtrainError, match="does not take steps"):
        model.diagnose(steps=3)
    assert "has no entity" in cli.refusal(f"kgtrain diagnose {run} sample --mappings data")


def test_a_decoder_is_measured_with_its_targets(cli):
    cli(f"{RUN} --steps 60 --output base")
    cli("kgtrain memory build base --output memory")
    cli(f"{RUN} --steps 40 --objective memory --memory memory {QUICK} --output run")
    assert events("run", "diagnosed")[0]["found"]["head"] == "memory"
    assert "The memory head" in cli("kgtrain diagnose run --megabatch_size 2").out
    shutil.rmtree("run/checkpoints")
    assert "targets" in cli.refusal("kgtrain diagnose run")


def test_frozen_rows_neither_move_nor_count(cli):
    old = write_splits(Path("old"), train=TRIPLES[TRIPLES.max(axis=1) < 50])
    new = write_splits(Path("new"), train=TRIPLES)
    flags = f"--seed 1 --hidden_dim 8 --batch_size 16 --steps 40 -rc 0.02 --no_valid {QUICK}"
    cli(f"kgtrain train {old} {flags} --output base")
    for data in (old, new):
        cli(f"kgtrain train {data} {flags} --output {data}/run --init_from base --freeze_known")
    assert not events("old/run", "diagnosed")
    assert "froze every row" in cli.refusal("kgtrain diagnose old/run")
    (frozen,) = kgtrain.load("new/run").diagnose(diagnostics_repeats=20)
    assert [*frozen["parts"]] == [*events("new/run", "diagnosed")[0]["found"]["parts"]]
    assert [*frozen["parts"]] == ["entities"]
    shutil.rmtree("new/run/checkpoints")
    (whole,) = kgtrain.load("new/run").diagnose(diagnostics_repeats=20)
    assert (
        0
        < frozen["parts"]["entities"]["variance"][0]
        < whole["parts"]["entities"]["variance"][0] / 2
    )


def test_sharded_tables_are_refused(cli):
    assert "kgtrain diagnose" in cli.refusal(
        f"{RUN} --diagnostics --sharded --num_proc 2 --output r"
    )
