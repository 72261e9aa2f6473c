import numpy as np
import pytest

from kgtrain.config import cost
from kgtrain.config.spec import TableSpec
from kgtrain.core.arrays import Rows
from kgtrain.data.edges import ArrayEdgeSampler
from kgtrain.heads.link.loss import gradient_blocks
from kgtrain.heads.link.sampler import Sampler
from kgtrain.heads.link.scsg import Scsg, Snapshot
from kgtrain.storage.tables import GradientSpec, allocate, cleared
from tests.support import (
    MODELS,
    Trainer,
    assert_close,
    contents,
    events,
    random_batch,
    random_tables,
    random_triples,
    settings_for,
    stopped,
    tables_of,
)

RUN = "kgtrain train sample --seed 1 --hidden_dim 16 --num_proc 1 -rc 0.02 --no_valid --no_test"
SCSG = f"{RUN} --variance_reduction scsg"


def snapshot_of(settings, tables, batches, keeps=True):
    then = Trainer(settings, tables)
    specs = {name: TableSpec(*values.shape, 1.0) for name, values in tables.items()}
    rows = {name: spec.rows for name, spec in specs.items()}
    snapshot = Snapshot(gradient_blocks(specs, settings), rows, len(batches), keeps)
    snapshot.take(
        lambda k, out: then.head.step(batches[k], then.store.pull(then.head.needs(batches[k])), out)
    )
    return snapshot


def gradients_of(trainer, batches, snapshot=None):
    """By table: (batches, rows, width)."""
    found = []
    for number, batch in enumerate(batches):
        _, gradients = trainer.compute(batch)
        if snapshot:
            snapshot.correct(number, gradients)
        found.append(trainer.dense(gradients))
    return {name: np.array([each[name] for each in found]) for name in found[0]}


def some_batches(settings, entities, count=4):
    return [random_batch(settings, ("tail", "head")[k % 2], entities, seed=k) for k in range(count)]


@pytest.mark.parametrize("keeps", [True, False])
@pytest.mark.parametrize("model", MODELS)
def test_the_correction_is_the_sparse_formula_and_keeps_the_mean(model, keeps):
    settings = settings_for(model, num_thread=2, neg_adversarial_sampling=True)
    old, new = (random_tables(settings, 200, seed=seed) for seed in range(2))
    batches, now = some_batches(settings, 200), Trainer(settings, new)
    then, plain = gradients_of(Trainer(settings, old), batches), gradients_of(now, batches)
    corrected = gradients_of(now, batches, snapshot_of(settings, old, batches, keeps))
    for name in old:
        touched = np.array(
            [np.isin(range(len(old[name])), now.head.needs(b)[name]) for b in batches]
        )
        counts = touched.sum(axis=0)
        correction = then[name].sum(axis=0) / np.maximum(counts, 1)[:, None] - then[name]
        assert_close(corrected[name], plain[name] + touched[..., None] * correction)
        assert_close(corrected[name].mean(axis=0), plain[name].mean(axis=0))
        if name == "entities":
            assert {1, 2} <= {*counts}
            assert np.array_equal(corrected[name][:, counts == 1], plain[name][:, counts == 1])


def test_at_the_snapshot_every_gradient_is_the_mean_if_its_negatives_are_locked():
    settings = settings_for("ComplEx")
    tables, batches = random_tables(settings, 8), some_batches(settings, 8)
    for batch in batches:
        batch.negatives[0, :8] = range(8)  # so that every batch touches every row
    snapshot, trainer = snapshot_of(settings, tables, batches), Trainer(settings, tables)
    mean = gradients_of(trainer, batches)["entities"].mean(axis=0)
    assert_close(gradients_of(trainer, batches, snapshot)["entities"], [mean] * len(batches))
    for batch in batches:
        batch.negatives[1:] = np.random.default_rng(0).integers(8, size=batch.negatives[1:].shape)
    unlocked = gradients_of(trainer, batches, snapshot)["entities"]
    assert np.abs(unlocked - mean).max() > 0.02 * np.abs(mean).max()


def test_svrg_solves_least_squares_at_a_rate_at_which_sgd_stalls():
    random, blocks = np.random.default_rng(0), {"x": GradientSpec("x", 1, 5)}
    a, b = random.normal(size=(20, 4, 5)), random.normal(size=(20, 4))
    best = np.linalg.lstsq(a.reshape(-1, 5), b.ravel())[0]

    def error(is_corrected):
        x, out = np.zeros((1, 5), np.float32), allocate(blocks)
        snapshot = Snapshot(blocks, {"x": 1}, 20, True)

        def grad(k, out):
            gradient = (a[k] @ x[0] - b[k]) @ a[k] / 4
            out["x"].add(Rows(x, np.zeros(1, np.int64)), gradient[None].astype(np.float32))

        for _ in range(30):
            snapshot.take(grad)
            for k in random.permutation(20):
                grad(k, cleared(out))
                if is_corrected:
                    snapshot.correct(k, out)
                x -= 0.05 * out["x"].sums
        return np.linalg.norm(x - best)

    assert error(True) < 1e-5 and error(False) > 1e-2


def test_a_row_wise_step_stays_bounded_where_only_the_correction_is_large():
    blocks, ids, x = (
        {"x": GradientSpec("x", 1, 3)},
        np.zeros(1, np.int64),
        np.zeros((1, 3), np.float32),
    )
    snapshot, out = Snapshot(blocks, {"x": 1}, 2, True), allocate(blocks)
    snapshot.take(lambda k, out: out["x"].add(Rows(x, ids), x + 10 * k))
    out["x"].add(Rows(x, ids), x)
    snapshot.correct(0, out)
    assert out["x"].sums.tolist() == [[5, 5, 5]] and out["x"].squares[0] == 25


def scsg_of(settings, epoch):
    tables = random_tables(settings)
    blocks = gradient_blocks({n: TableSpec(*t.shape, 1) for n, t in tables.items()}, settings)
    return Scsg(settings.variance, tables, blocks, epoch, bool)


@pytest.mark.parametrize("first", [1, 3])
def test_each_megabatch_of_svrg_has_every_triple_on_both_sides(first):
    settings = settings_for(
        "DistMult", variance_reduction="scsg", megabatch_size=-1, vr_from_epoch=first
    )
    triples = np.unique(random_triples(200, 30, 4), axis=0)
    sampler = Sampler(ArrayEdgeSampler(triples, None), 30, settings, 0)
    scsg = scsg_of(settings, sampler.epoch)
    for epoch in range(5):
        _, megabatch, _ = scsg.place(scsg.first + epoch * sampler.epoch)
        batches = [*map(sampler.batch, megabatch)]
        asked = {
            (b.side, *t)
            for b in batches
            for t in zip(b.anchors, b.relations, b.answers, strict=True)
        }
        assert len(asked) == 2 * len(triples)


@pytest.mark.parametrize("size, interval", [(10, 1), (10, 3), (5, 1), (4, 7), (3, 3)])
def test_any_interval_takes_both_sides_alike(size, interval):
    sizes = {"megabatch_size": size, "recalibration_interval": interval}
    settings = settings_for("DistMult", variance_reduction="scsg", **sizes)
    places = map(scsg_of(settings, 50).place, range(840))
    assert sum(megabatch[place] % 2 for _, megabatch, place in places) == 420


def same(one, other):
    return all(
        np.array_equal(table, tables_of(other)[name]) for name, table in tables_of(one).items()
    )


@pytest.mark.parametrize("optimizer", ["Adagrad", "RowAdagrad"])
def test_one_batch_or_an_early_epoch_is_the_plain_optimiser(cli, optimizer):
    flags = f"--steps 60 --optimizer {optimizer} --output"
    cli(f"{RUN} {flags} plain")
    assert "no effect" in cli(f"{SCSG} --megabatch_size 1 {flags} one").err
    assert "no effect" in cli(f"{SCSG} --vr_from_epoch 2 {flags} late").err
    cli(f"{SCSG} {flags} corrected")
    assert same("plain", "one") and same("plain", "late") and not same("plain", "corrected")


def test_a_copy_of_the_model_gives_what_kept_gradients_give(cli, monkeypatch):
    flags = "--steps 50 --megabatch_size 12 --recalibration_interval 17 --output"
    cli(f"{SCSG} {flags} kept")
    monkeypatch.setattr(cost, "_KEPT_GRADIENT_BYTES", 0)
    cli(f"{SCSG} {flags} copied")
    assert same("kept", "copied")


@pytest.mark.parametrize("update", [1, 7, 10, 23])
def test_a_stop_waits_for_a_snapshot_and_so_changes_nothing(cli, update, monkeypatch):
    monkeypatch.setattr("kgtrain.training.schedule._SECONDS_BETWEEN_LOOKS", 0)
    line = f"{SCSG} --steps 80 --vr_from_epoch 1 --output"
    cli(f"{line} whole")
    stopped(cli, f"{line} cut", update)
    assert events("cut", "trained")[0]["steps"] in range(10, 80, 10)
    cli("kgtrain train --resume cut")
    assert contents("whole/model") == contents("cut/model")


@pytest.mark.parametrize(
    "flags",
    ["--megabatch_size -1", "--num_proc 2 --async_update --optimizer RowAdagrad --lr 0.1"],
)
def test_it_learns_across_a_checkpoint_within_a_megabatch(cli, flags):
    cli(f"{SCSG} --hidden_dim 32 --steps 305 {flags} --output run")
    out = cli("kgtrain train --resume run --steps 900 --num_proc 1 --test").out
    assert float(out.split()[1]) > 0.4  # racing workers give about 0.6, and noise 0.005


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--sharded --num_proc 2", "which no rank has"),
        ("--objective retrieval", "has none"),
        ("--megabatch_size 0", "positive, or -1"),
        ("--megabatch_size -1 --time_limit 60", "cannot pace"),
    ],
)
def test_refusals(cli, flags, cause):
    assert cause in cli.refusal(f"{SCSG} --output run {flags}")


def test_unused_flags_get_a_note(cli):
    flags = "--vr_from_epoch 2", "--megabatch_size 3", "--diagnostics_repeats 2", "--exact_gradient"
    notes = cli(f"{RUN} --dry_run {' '.join(flags)}").err
    assert all(f"{flag.split()[0]} has no effect without" in notes for flag in flags)
    repeated = f"{SCSG} --dry_run --megabatch_size 1 --recalibration_interval 20"
    assert "no effect" not in cli(repeated).err
    assert "--diagnostics has no effect" in cli(f"{RUN} --dry_run --diagnostics --steps 1").err
