import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.core.arrays import Rows
from kgtrain.kernels.cpu import jit
from kgtrain.kernels.cpu.losses import loss_and_gradient
from kgtrain.kernels.cpu.low_precision import Bfloat16Products, Int16Products
from kgtrain.kernels.cpu.products import Products
from kgtrain.kernels.scan import Scan
from kgtrain.kernels.scores import pairwise
from kgtrain.storage.tables import GradientBlock, GradientSpec
from tests.support import assert_close

sizes = st.integers(1, 70)
KINDS = [Products, Bfloat16Products, Int16Products]


@given(sizes, sizes, sizes, st.sampled_from(KINDS), st.sampled_from(["a_b", "at_b", "a_bt"]))
def test_products_equal_numpys_and_stay_in_bounds(m, k, n, kind, form):
    random = np.random.default_rng(m * k * n)
    # Small whole numbers are exact at any precision.
    a, b = (random.integers(-9, 9, shape).astype(np.float32) for shape in [(m, k), (k, n)])
    frame = np.full((m + 2, n + 2), 7, np.float32)
    expected = frame.copy()
    expected[1:-1, 1:-1] = a @ b
    operands = {"a_b": (a, b), "at_b": (a.T.copy(), b), "a_bt": (a, b.T.copy())}[form]
    getattr(kind(), form)(*operands, frame[1:-1, 1:-1])
    assert np.array_equal(frame, expected)


@pytest.mark.parametrize("measure", ["dot", "l1", "l2"])
def test_a_scan_projects_its_rows_under_any_measure(measure):
    queries, rows = np.split(np.random.default_rng(0).random((12, 4), np.float32), [3])
    found = Scan(rows, measure).scores(queries, None, lambda own: 2 * own[:, ::-1])
    assert_close(found, pairwise(measure, queries, 2 * rows[:, ::-1]))


@pytest.mark.parametrize("ids", [[], [4], [2, 3, 4], [4, 3, 2], [2, 2, 4], [2, 4, 3, 5], [7, 8]])
def test_a_scan_takes_any_rows(ids):
    queries, rows = np.split(np.random.default_rng(0).random((12, 4), np.float32), [3])
    found = Scan(rows, "dot").scores(queries, np.array(ids, int))
    assert found == pytest.approx((queries @ rows.T)[:, ids], abs=1e-5)


def test_bfloat16_operands_are_rounded_to_nearest():
    values = np.random.default_rng(0).normal(size=(9, 33)).astype(np.float32)
    out = np.empty_like(values)
    Bfloat16Products().a_b(values, np.eye(33, dtype=np.float32), out)
    assert np.array_equal(out, torch.from_numpy(values).bfloat16().float().numpy())


def test_the_logistic_loss_is_exact_over_the_whole_range():
    scores = np.concatenate([np.linspace(-80, 80, 321), [-1e30, 1e30]]).astype(np.float32)
    for score in scores:
        positive, negative = np.array([score]), np.array([[score]])
        arguments = np.ones(1, np.float32), np.empty(0, np.int64), False, 0.0, False, 1.0
        losses = loss_and_gradient(positive, negative, *arguments)
        expected = np.logaddexp(0, np.array([-score, score], np.float64))
        np.testing.assert_allclose(losses, expected, rtol=1e-5)
        np.testing.assert_allclose([positive[0], -negative[0, 0]], np.expm1(-expected) / 2, 1e-5)


@given(st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=30), min_size=1, max_size=4))
def test_a_block_sums_gradients_and_squares_by_id(calls):
    block, table = GradientBlock(GradientSpec("entities", 41, 19)), np.zeros((41, 19), np.float32)
    sums, squares, random = np.zeros((41, 19)), np.zeros(41), np.random.default_rng(0)
    for ids in map(np.array, calls):
        gradients = random.normal(size=(len(ids), 19)).astype(np.float32)
        block.add(Rows(table, ids), gradients)
        np.add.at(sums, ids, gradients)
        np.add.at(squares, ids, (gradients**2).mean(axis=1))
    assert sorted(block.ids) == sorted({i for ids in calls for i in ids})
    assert_close(block.sums[: len(block.ids)], sums[block.ids])
    assert_close(block.squares[: len(block.ids)], squares[block.ids])


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")
@pytest.mark.parametrize(
    ("name", "features", "lanes"), [("haswell", "+avx,+avx2,+fma", 8), ("x86-64", "+sse2", 4)]
)
def test_the_kernels_of_a_lesser_cpu(name, features, lanes):
    if lanes >= jit.LANES:
        pytest.skip("this CPU is no greater")
    check = (
        f"from kgtrain.kernels.cpu.jit import LANES; assert LANES == {lanes}; import pytest; exit("
        "pytest.main(['-q', '-k', 'in-chunk or precision or wide or one_score or products', "
        "'tests/heads/link/test_heads.py', 'tests/inference/test_ranking.py', "
        "'tests/kernels/test_kernels.py', 'tests/kernels/test_precision.py']))"
    )
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", check], env=environment, cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
