"""A step's losses, gradients and update, fused and plain, against the oracle."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kgtrain.core import score_models
from kgtrain.core.arrays import SIDES
from tests import oracle
from tests.support import (
    MODELS,
    Trainer,
    assert_close,
    random_batch,
    random_tables,
    settings_for,
)

PRODUCTS = [name for name in MODELS if name in score_models.PRODUCTS]
ADVERSARIAL = {"neg_adversarial_sampling": True, "regularization_coef": 1e-3}
SOFTMAX = {"loss_genre": "Softmax", "inverse_relations": True}
VARIANTS = {
    "uniform": {"regularization_coef": 0.0},
    "adversarial": ADVERSARIAL | {"adversarial_temperature": 0.7},
    "in-chunk": ADVERSARIAL | {"neg_deg_sample": True, "regularization_norm": 2},
    "hinge": {"loss_genre": "Hinge", "margin": 0.5, "regularization_norm": 1},
    "pairwise-hinge": {"loss_genre": "Hinge", "pairwise": True, "neg_deg_sample": True},
    "pairwise-logistic": {"loss_genre": "Logistic", "pairwise": True, "regularization_norm": 4},
    "threads": ADVERSARIAL | {"num_thread": 2, "neg_deg_sample": True},
    "wide": ADVERSARIAL | {"hidden_dim": 150, "neg_sample_size": 51, "batch_size": 102},
    "one-by-one": ADVERSARIAL | {"hidden_dim": 2, "neg_sample_size": 1, "batch_size": 3},
    "inverse": ADVERSARIAL | {"inverse_relations": True, "neg_sample_size": 50},
    "softmax": {"loss_genre": "Softmax", "neg_sample_size": 20, "chunk_size": 13},
    "softmax-mixed": SOFTMAX | {"neg_deg_sample": True, "num_thread": 2},
    "softmax-in-batch": SOFTMAX | {"neg_deg_sample": True, "neg_sample_size": 0},
    "softmax-all": SOFTMAX | {"neg_sample_size": -1},
}
TERMS = {
    "N3": {"regularizer": "N3", "regularization_coef": 0.3, "hidden_dim": 38},
    "DURA": {"regularizer": "DURA", "regularization_coef": 0.3},
    "relations": {"relation_prediction": 0.7, "regularization_coef": 1e-3},
}


def check_step(settings, tables, side, tolerance=2e-5, changed=lambda batch: batch):
    trainer = Trainer(settings, tables)
    trainer.compute(random_batch(settings, side, seed=9))  # leaves every buffer dirty
    batch = changed(random_batch(settings, side))
    losses, gradients = trainer.compute(batch)
    expected, blocks = oracle.step(settings, tables, batch)
    assert losses == pytest.approx(expected, rel=tolerance)
    for name, gradient in oracle.dense(tables, blocks).items():
        assert_close(trainer.dense(gradients)[name], gradient, tolerance)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("model", MODELS)
def test_fused_step_equals_autograd(model, variant, side):
    settings = settings_for(model, **VARIANTS[variant])
    check_step(settings, random_tables(settings), side, 1e-4 if variant == "wide" else 2e-5)


@pytest.mark.parametrize(
    "variant", ["in-chunk", "pairwise-hinge", "uniform", "softmax", "softmax-mixed"]
)
@pytest.mark.parametrize("model", MODELS)
def test_plain_step_equals_autograd(model, variant):
    settings = settings_for(model, fused=False, **VARIANTS[variant])
    for side in SIDES:
        check_step(settings, random_tables(settings), side)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("variant", ["uniform", "softmax-mixed"])
@pytest.mark.parametrize(
    ("model", "term"),
    [(m, t) for m in PRODUCTS for t in TERMS if t != "relations" or m not in ("RESCAL", "QuatE")],
)
def test_added_terms_equal_autograd(model, term, variant, fused):
    settings = settings_for(model, fused=fused, **VARIANTS[variant] | TERMS[term])
    for side in SIDES:
        check_step(settings, random_tables(settings), side)


def test_a_softmax_survives_scores_that_would_overflow():
    settings = settings_for("ComplEx", **VARIANTS["softmax-mixed"])
    check_step(settings, random_tables(settings, scale=3.5), "tail")


@pytest.mark.parametrize("samples", [1, 8])
@pytest.mark.parametrize("model", ["ComplEx", "RESCAL"])
def test_sampled_gradients_are_exact_on_average(model, samples):
    values = VARIANTS["softmax-mixed"] | {"relation_prediction": float(model == "ComplEx")}
    settings = settings_for(model, gradient_samples=samples, **values)
    tables, batch = random_tables(settings, scale=0.8), random_batch(settings, "head")
    trainer, draws = Trainer(settings, tables), []
    for dither in np.arange(0.5, 500) / 500:
        _, gradients = trainer.compute(replace(batch, dither=np.full(39, dither, np.float32)))
        draws.append(trainer.dense(gradients))
    for name, exact in oracle.dense(tables, oracle.step(settings, tables, batch)[1]).items():
        assert_close(np.mean([draw[name] for draw in draws], axis=0), exact, 0.004)
        assert np.abs(draws[0][name] - exact).max() > 0.02 * np.abs(exact).max()


@pytest.mark.parametrize("model", ["ComplEx", "RESCAL", "TransR"])
def test_adagrad_by_coordinate_is_pytorchs(model):
    settings = settings_for(model, optimizer="Adagrad", **VARIANTS["softmax"])
    trainer = Trainer(settings, random_tables(settings))
    tables = {name: values.astype(np.float64) for name, values in trainer.values.items()}
    parameters = [torch.from_numpy(table) for table in tables.values()]
    optimizer = torch.optim.Adagrad(parameters, 0.05, initial_accumulator_value=1e-4)
    for table in trainer.tables.values():
        table.state.array[...] = 1e-4  # or a first step would blow rounding errors up to ±lr
    for seed, side in enumerate(SIDES * 2):
        batch = random_batch(settings, side, seed=seed)
        gradients = oracle.dense(tables, oracle.step(settings, tables, batch)[1]).values()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = torch.from_numpy(gradient)
        optimizer.step()
        trainer.store.push(trainer.compute(batch)[1], 0.05)
    for name, table in tables.items():
        assert_close(trainer.values[name], table, 1e-4)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.01), ("int16", 0.002)])
def test_a_step_at_low_precision_is_close(model, side, precision, tolerance):
    settings = settings_for(model, precision=precision, **VARIANTS["in-chunk"])
    # Rounding can flip the sign of a gap, which TransR's L1 gradient feels in full.
    check_step(settings, random_tables(settings), side, 0.1 if model == "TransR" else tolerance)


@pytest.mark.parametrize("variant", ["in-chunk", "softmax-mixed"])
@pytest.mark.parametrize("model", PRODUCTS)
def test_a_step_at_the_precision_of_int8_is_close(model, variant):
    settings = settings_for(model, precision="int8", **VARIANTS[variant])
    check_step(settings, random_tables(settings), "tail", 0.02)


@pytest.mark.parametrize("doubled", ["double_ent", "double_rel"])
def test_transr_projects_between_widths(doubled):
    settings = settings_for("TransR", **{doubled: True}, **ADVERSARIAL)
    check_step(settings, random_tables(settings), "head")


def test_simple_has_no_gradient_where_it_is_clamped():
    settings = settings_for("SimplE", **ADVERSARIAL)
    tables = random_tables(settings, scale=4)
    assert (np.abs(oracle.all_scores(settings.model, tables, (0, 0, 0), "tail")) == 20).any()
    check_step(settings, tables, "tail")


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int16"])
@pytest.mark.parametrize("model", ["TransE_l1", "TransE_l2", "TransR", "RotatE"])
def test_a_distance_of_zero_has_no_gradient(model, precision):
    settings = settings_for(model, precision=precision, regularization_coef=0.0)
    tables = random_tables(settings)
    tables["entities"][:], tables["relations"][:] = 0.25, 0
    trainer = Trainer(settings, tables)
    _, gradients = trainer.compute(random_batch(settings, "tail"))
    assert not any(gradient.any() for gradient in trainer.dense(gradients).values())


@pytest.mark.parametrize("options", [{}, {"num_thread": 2}, {"fused": False}], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_updates_follow_dglkes_adagrad(model, options):
    settings = settings_for(model, **VARIANTS["in-chunk"], **options)
    trainer = Trainer(settings, random_tables(settings))
    tables = {name: values.astype(np.float64) for name, values in trainer.values.items()}
    states = {name: np.zeros(len(values)) for name, values in tables.items()}
    for seed, side in enumerate(SIDES):
        batch = random_batch(settings, side, seed=seed)
        oracle.adagrad(tables, states, oracle.step(settings, tables, batch)[1], 0.05)
        trainer.store.push(trainer.compute(batch)[1], 0.05)
        for name, table in trainer.tables.items():
            assert_close(table.values.array, tables[name], 1e-4)
            np.testing.assert_allclose(table.state.array, states[name], rtol=1e-3)


@pytest.mark.parametrize("model", MODELS)
def test_a_head_changes_no_parameter(model):
    settings = settings_for(model)
    tables = random_tables(settings)
    trainer = Trainer(settings, tables)
    trainer.compute(random_batch(settings, "tail"))
    assert all(np.array_equal(trainer.values[name], table) for name, table in tables.items())
