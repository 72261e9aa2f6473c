"""Products at low precision, the choice among them, and ranking that stays exact."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.core.arrays import SIDES
from kgtrain.core.errors import KgtrainError
from kgtrain.heads.link import fused_scorer
from kgtrain.heads.link.loss import NEGATIVE_PROJECTIONS
from kgtrain.kernels.cpu import low_precision, near, precision
from kgtrain.kernels.cpu.comparators import Distance, Dot
from kgtrain.kernels.cpu.int8_scores import Int8Scores
from kgtrain.kernels.cpu.low_precision import AmxProducts, Int16Products
from kgtrain.kernels.cpu.products import DOT, L2
from tests import oracle
from tests.support import (
    Trainer,
    assert_close,
    random_batch,
    random_tables,
    random_triples,
    ranks_of,
    settings_for,
)

FORMS = {
    "a_b": lambda a, b: (a, b),
    "at_b": lambda a, b: (a.T.copy(), b),
    "a_bt": lambda a, b: (a, b.T.copy()),
}
AVX2, AVX512 = {"avx", "avx2"}, {"avx", "avx2", "avx512f"}


def vectors(random, count, width, shape):
    """Of any norm. Constant ones round alike in every place, and reach the greatest products."""
    rows = {
        "normal": lambda: random.normal(size=(count, width)),
        "spiky": lambda: random.normal(size=(count, width)) ** 9,
        "constant": lambda: np.ones((count, width)),
        "one": lambda: np.eye(width)[np.zeros(count, int)],
    }[shape]()
    return (rows * 10 ** random.uniform(-4, 4, (count, 1))).astype(np.float32)


shapes = st.sampled_from(["normal", "spiky", "constant", "one"])


@given(st.integers(1, 40), st.integers(1, 900), shapes, st.sampled_from([*FORMS]))
def test_int16_products_never_overflow(count, width, shape, form):
    random = np.random.default_rng(width)
    a, b = vectors(random, count, width, shape), -vectors(random, 37, width, shape).T.copy()
    getattr(Int16Products(), form)(*FORMS[form](a, b), out := np.empty((count, 37), np.float32))
    a, b = a.astype(float), b.astype(float)
    norms = np.outer(*(np.linalg.norm(x, axis=1).clip(1e-12) for x in (a, b.T)))  # the least scale
    assert (np.abs(out - a @ b) <= norms * 2.01 * np.sqrt(width) / low_precision.NORM).all()


@pytest.mark.parametrize(
    ("kind", "form"), [(Int8Scores, "a_bt"), *((Int16Products, f) for f in FORMS)]
)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_integer_products_do_not_hide_a_divergence(kind, form, poison):
    a, b, out = np.ones((3, 9), np.float32), np.ones((9, 4), np.float32), np.empty((3, 4), "f")
    a[1, 5], a[2] = poison, 0
    getattr(kind(), form)(*FORMS[form](a, b), out)
    assert out[0] == pytest.approx([9] * 4, rel=1e-6)
    assert not np.isfinite(out[1]).any() and not out[2].any()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [20, 110])
def test_amx_products_stay_in_bounds_and_leave_pytorch_as_it_was(form, size, monkeypatch):
    random, matmul, seen = np.random.default_rng(0), torch.backends.mkldnn.matmul, []
    mm, before = torch.mm, matmul.fp32_precision
    monkeypatch.setattr(
        torch, "mm", lambda *a, out: seen.append(matmul.fp32_precision) or mm(*a, out=out)
    )
    a, b = (random.integers(-9, 9, (size + n, size + n + 1)).astype(np.float32) for n in (0, 1))
    frame = np.full((size + 2, size + 4), 7, np.float32)
    expected = frame.copy()
    expected[1:-1, 1:-1] = a @ b
    getattr(AmxProducts(), form)(*FORMS[form](a, b), frame[1:-1, 1:-1])
    assert np.array_equal(frame, expected)
    assert (seen, matmul.fp32_precision) == (["bf16"] * (size > 100), before)


@pytest.mark.parametrize("model", ["ComplEx", "TransE_l2", "TransR"])
def test_a_step_by_amx_products_is_close(model, monkeypatch):
    monkeypatch.setattr(low_precision, "has_amx", lambda: True)
    monkeypatch.setattr(low_precision, "_LEAST_FOR_AMX", 0)
    settings = settings_for(model, precision="bfloat16", num_thread=2)
    tables, batch = random_tables(settings), random_batch(settings, "head")
    trainer, before = Trainer(settings, tables), torch.backends.mkldnn.matmul.fp32_precision
    found = trainer.dense(trainer.compute(batch)[1])
    for name, exact in oracle.dense(tables, oracle.step(settings, tables, batch)[1]).items():
        assert_close(found[name], exact, 0.1 if model == "TransR" else 0.01)
    assert torch.backends.mkldnn.matmul.fp32_precision == before


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ({"neon"}, "float32"),
        (AVX2, "int16"),
        (AVX2 | {"sse4a"}, "float32"),
        (AVX2 | {"sse4a", "vaes"}, "int16"),
        (AVX512, "float32"),
        (AVX512 | {"avx512vnni", "avx512bf16"}, "int16"),
        (AVX512 | {"avx512vnni", "avx512bf16", "sse4a"}, "bfloat16"),
    ],
)
def test_the_precision_follows_the_features(features, expected):
    assert precision.fastest(features, amx=False) == expected


@pytest.mark.parametrize(("is_granted", "expected"), [(True, "bfloat16"), (False, "int16")])
def test_amx_gives_way_unless_the_system_grants_it(is_granted, expected, monkeypatch):
    monkeypatch.setattr(precision, "FEATURES", AVX512 | {"avx512vnni", "avx512bf16", "amx-bf16"})
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: is_granted)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(precision, "has_amx", precision.has_amx.__wrapped__)
    assert precision.precision_of(settings_for("ComplEx", precision="auto")) == expected


@pytest.mark.parametrize(
    ("model", "width", "expected"),
    [("ComplEx", 128, "int8"), ("ComplEx", 64, "int16"), ("TransE_l2", 400, "int16")],
)
def test_only_wide_products_have_int8_scores(model, width, expected, monkeypatch):
    monkeypatch.setattr(precision, "FEATURES", AVX2)
    monkeypatch.setattr(precision, "has_amx", lambda: False)
    settings = settings_for(model, precision="auto", hidden_dim=width)
    assert precision.precision_of(settings) == expected


def test_integers_are_refused_where_no_kernel_takes_them():
    with pytest.raises(KgtrainError, match="int16 are for the CPU"):
        settings_for("ComplEx", precision="int16", gpu=[0])
    with pytest.raises(KgtrainError, match="whose score is a product"):
        settings_for("RotatE", precision="int8")


@given(st.integers(1, 40), st.integers(1, 1100), shapes, st.sampled_from([1, -1]))
def test_int8_scores_never_overflow_and_stay_in_bounds(count, width, shape, sign):
    random, frame = np.random.default_rng(width), np.full((count + 2, 39), 7, np.float32)
    a, b = vectors(random, count, width, shape), sign * vectors(random, 37, width, shape)
    b[0] = sign * a[0]
    Int8Scores().a_bt(a, b, frame[1:-1, 1:-1])
    a, b = a.astype(float), b.astype(float)
    norms = np.outer(*(np.linalg.norm(x, axis=1).clip(1e-12) for x in (a, b)))
    assert (np.abs(frame[1:-1, 1:-1] - a @ b.T) <= norms * (0.01 + np.sqrt(width) / 120)).all()
    frame[1:-1, 1:-1] = 7
    assert (frame == 7).all()


def test_int8_scores_have_a_small_error_and_no_bias():
    a, b = np.random.default_rng(0).normal(0.5, 1, size=(2, 300, 400)).astype(np.float32)
    Int8Scores().a_bt(a, b, out := np.empty((300, 300), np.float32))
    errors = (out - a @ b.T) / np.outer(*np.linalg.norm([a, b], axis=2))
    assert errors.std() < 0.0025 and abs(errors.mean()) < 0.0002


def test_transrs_sampled_squares_are_near_the_exact_ones():
    found = {}
    for name in ("float32", "int16"):
        settings = settings_for("TransR", precision=name, hidden_dim=96)
        batch = random_batch(settings, "tail")
        batch.dither[:] = np.random.default_rng(0).random(len(batch.dither))
        trainer = Trainer(settings, random_tables(settings, scale=0.05))
        block = trainer.compute(batch)[1][NEGATIVE_PROJECTIONS]
        found[name] = block.squares[: len(block.ids)]
    assert found["int16"] == pytest.approx(found["float32"], rel=0.1)
    assert found["int16"] != pytest.approx(found["float32"], rel=0.002)


@given(st.integers(1, 300), shapes, st.sampled_from([DOT, L2]), st.floats(-8, 0))
def test_near_scores_fall_on_the_exact_side_of_each_threshold(width, shape, term, spread):
    random, offset = np.random.default_rng(width), 3.0 * (term == L2)
    q, c = vectors(random, 9, width, shape), vectors(random, 203, width, shape)
    rows, own = random.integers(9, size=14), random.integers(203, size=14)
    for column in own[:3]:  # some rivals that are all but equal to an answer
        noise = 1 + 10**spread * random.normal(size=(4, width))
        c[random.integers(203, size=4)] = c[column] * noise
    exact, rough = np.empty((2, 9, 203), np.float32)
    (Dot("float32") if term == DOT else Distance(L2, offset)).forward(q, c, exact)
    scores = near.NearScores(term, offset)
    thresholds = scores.pairs(q, rows, c, own)
    assert np.array_equal(thresholds, exact[rows, own])
    if scores.forward(q, c, rows, thresholds, rough):
        for each in thresholds, np.nextafter(thresholds, np.inf):
            assert np.array_equal(rough[rows] >= each[:, None], exact[rows] >= each[:, None])
    else:
        assert term == L2 or shape == "spiky" or width < 4


@pytest.mark.parametrize("tied", [0, 30, 600])
@pytest.mark.parametrize("model", ["ComplEx", "TransE_l2", "RESCAL"])
def test_near_scores_change_no_rank(model, tied, monkeypatch):
    settings, served = settings_for(model, hidden_dim=70), []
    tables, known = random_tables(settings, entities=600), random_triples(3000, 600, 4)
    tables["entities"][:tied] = tables["entities"][0]
    tables["entities"][: tied // 2, 3] += 1e-6
    forward = near.NearScores.forward
    monkeypatch.setattr(
        near.NearScores, "forward", lambda *a: served.append(forward(*a)) or served[-1]
    )
    ranks = []
    for screens in False, True:
        monkeypatch.setattr(fused_scorer, "has_fast_int16", lambda _, screens=screens: screens)
        ranks.append(ranks_of(settings, tables, known[:300], known))
    assert np.array_equal(*ranks)
    assert served == [tied < 600] * len(SIDES)
