"""`updates` in Triton. Each distinct row has one program, so there are no atomic sums."""

import triton
import triton.language as tl
from torch import Tensor

from kgtrain.kernels.cuda.updates import DeviceTable, Merged, Runs, Update

_FLOATS, _OCCURRENCES = 512, 4  # that a program takes at once


@triton.jit(do_not_specialize=["order", "starts", "squares", "penalties", "single", "penalised"])
def _merge(
    gradients: tl.tensor,
    rows: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    sums: tl.tensor,
    squares: tl.tensor,
    penalties: tl.tensor,
    width: tl.tensor,
    coefficient: tl.tensor,
    single: tl.tensor,
    penalised: tl.tensor,
    NORM: tl.constexpr,
    COMPLEX: tl.constexpr,
    ONCE: tl.constexpr,
    OCCURRENCES: tl.constexpr,
    FLOATS: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    first, last = tl.load(starts + slot), tl.load(starts + slot + 1)
    square, penalty = tl.zeros((FLOATS,), tl.float32), tl.zeros((OCCURRENCES, FLOATS), tl.float32)
    start = 0
    while (start < width) & (first < last):
        columns = start + tl.arange(0, FLOATS)
        k = columns[None, :]
        total = tl.zeros((OCCURRENCES, FLOATS), tl.float32)
        apart = tl.zeros((OCCURRENCES, FLOATS), tl.float32)
        at = first
        while at < last:
            place = at + tl.arange(0, OCCURRENCES)[:, None]
            occurrence = tl.load(order + place, place < last, 0)
            inside = (place < last) & (k < width)
            g = tl.load(gradients + occurrence * width + k, inside, 0.0)
            if NORM > 0:
                counts = (occurrence < penalised) & ((occurrence >= single) | (place == first))
                row = rows + occurrence * width
                x = tl.load(row + k, inside & counts, 0.0)
                if COMPLEX:
                    partner = tl.where(k < width // 2, k + width // 2, k - width // 2)
                    y = tl.load(row + partner, inside & counts, 0.0)
                    grad = x * tl.sqrt(x * x + y * y)
                else:
                    grad = tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))
                    for _ in tl.static_range(NORM - 1):
                        grad *= tl.abs(x)
                penalty += grad * x
                g += coefficient * NORM * grad
            total += g
            apart += g * g
            at += OCCURRENCES
        merged = tl.sum(total, 0)
        tl.store(sums + slot * width + columns, merged, columns < width)
        square += merged * merged if ONCE else tl.sum(apart, 0)
        start += FLOATS
    tl.store(squares + slot, tl.sum(square, 0) / width)
    tl.store(penalties + slot, coefficient * tl.sum(tl.sum(penalty, 0), 0))


@triton.jit(do_not_specialize=["ids", "squares"])
def _adagrad(
    table: tl.tensor,
    state: tl.tensor,
    frozen: tl.tensor,
    ids: tl.tensor,
    sums: tl.tensor,
    squares: tl.tensor,
    lr: tl.tensor,
    width: tl.tensor,
    ROW_WISE: tl.constexpr,
    FLOATS: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    row = tl.load(ids + slot)
    if tl.load(frozen + row, row >= 0, 1) == 0:
        rate = tl.load(lr)
        if ROW_WISE:
            mean_square = tl.load(state + row) + tl.load(squares + slot)
            tl.debug_barrier()  # every warp reads the old sum before one writes the new
            tl.store(state + row, mean_square)
            rate = rate / (tl.sqrt(mean_square) + 1e-10)
        start = 0
        while start < width:
            k = start + tl.arange(0, FLOATS)
            places, inside = row * width + k, k < width
            g = tl.load(sums + slot * width + k, inside, 0.0)
            if not ROW_WISE:
                accumulated = tl.load(state + places, inside, 0.0) + g * g
                tl.store(state + places, accumulated, inside)
                g = g / (tl.sqrt(accumulated) + 1e-10)
            tl.store(table + places, tl.load(table + places, inside, 0.0) - rate * g, inside)
            start += FLOATS


def _floats(width: int) -> int:
    return min(triton.next_power_of_2(width), _FLOATS)


def merge(update: Update, gradients: Tensor, rows: Tensor, runs: Runs, out: Merged) -> None:
    (coefficient, norm, _, is_complex), width = update.penalty, gradients.shape[1]
    _merge[len(runs.ids),](
        *(gradients.contiguous(), rows, runs.order, runs.starts, *out),
        *(width, float(coefficient), update.single, update.penalised),
        *(norm if coefficient else 0, is_complex, update.once, _OCCURRENCES, _floats(width)),
    )


def adagrad(table: DeviceTable, ids: Tensor, merged: Merged, lr: Tensor) -> None:
    width, row_wise = table.values.shape[1], table.state.ndim == 1
    _adagrad[len(ids),](
        *table, ids, merged.sums, merged.squares, lr, width, row_wise, _floats(width)
    )
