"""`updates` in Triton. A program has some columns of one distinct row, so no sum is atomic."""

import triton
import triton.language as tl
from torch import Tensor

from kgtrain.config.spec import ENTITIES
from kgtrain.kernels.cuda.updates import DeviceTable, Merged, Runs, Update

# The occurrences and the floats that a program takes at once. A relation may be in most of a batch.
_ENTITY_TILE, _RELATION_TILE = (4, 512, 4), (16, 128, 4)
_FLOATS, _SLOTS, _TILES = 1024, 32, 8  # likewise, in the other kernels


@triton.jit
def penalty_gradient(x: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    """That of |x| ** NORM, divided by NORM."""
    grad = tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))
    for _ in tl.static_range(NORM - 1):
        grad *= tl.abs(x)
    return grad


@triton.jit(do_not_specialize=["order", "starts", "ids", "single", "penalised"])
def _merge(
    gradients: tl.tensor,
    values: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    ids: tl.tensor,
    sums: tl.tensor,
    parts: tl.tensor,
    width: tl.constexpr,
    coefficient: tl.tensor,
    single: tl.tensor,
    penalised: tl.tensor,
    NORM: tl.constexpr,
    COMPLEX: tl.constexpr,
    ONCE: tl.constexpr,
    OCCURRENCES: tl.constexpr,
    FLOATS: tl.constexpr,
) -> None:
    """parts: (slots, tiles, 2), as `add_parts` takes them."""
    tile, tiles = tl.program_id(0).to(tl.int64), (width + FLOATS - 1) // FLOATS
    slot, columns = tile // tiles, tile % tiles * FLOATS + tl.arange(0, FLOATS)
    first, last = tl.load(starts + slot), tl.load(starts + slot + 1)
    k, is_used = columns[None, :], first < last
    if NORM > 0:
        row = values + tl.load(ids + slot) * width
        x = tl.load(row + k, is_used & (k < width), 0.0)
        if COMPLEX:
            y = tl.load(row + k + width // 2, is_used & (k < width // 2), 0.0)
            y += tl.load(row + k - width // 2, is_used & (k >= width // 2) & (k < width), 0.0)
            grad = x * tl.sqrt(x * x + y * y)
        else:
            grad = penalty_gradient(x, NORM)
    total = tl.zeros((OCCURRENCES, FLOATS), tl.float32)
    apart = tl.zeros((OCCURRENCES, FLOATS), tl.float32)
    counted = tl.zeros((OCCURRENCES, 1), tl.float32)
    at = first
    while at < last:
        place = at + tl.arange(0, OCCURRENCES)[:, None]
        occurrence = tl.load(order + place, place < last, 0)
        g = tl.load(gradients + occurrence * width + k, (place < last) & (k < width), 0.0)
        if NORM > 0:
            counts = (occurrence < penalised) & ((occurrence >= single) | (place == first))
            weight = tl.where(counts & (place < last), coefficient, 0.0)
            g += weight * NORM * grad
            counted += weight
        total += g
        apart += g * g
        at += OCCURRENCES
    merged = tl.sum(total, 0)
    tl.store(sums + slot * width + columns, merged, is_used & (columns < width))
    tl.store(parts + 2 * tile, (tl.sum(merged * merged) if ONCE else tl.sum(apart)) / width)
    tl.store(parts + 2 * tile + 1, tl.sum(counted) * tl.sum(grad * x) if NORM > 0 else 0.0)


@triton.jit(do_not_specialize=["squares", "penalties", "slots", "tiles"])
def _add_parts(
    parts: tl.tensor,
    squares: tl.tensor,
    penalties: tl.tensor,
    slots: tl.tensor,
    tiles: tl.tensor,
    SLOTS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)
    square, penalty = tl.zeros((SLOTS, TILES), tl.float32), tl.zeros((SLOTS, TILES), tl.float32)
    start = 0
    while start < tiles:
        tile = start + tl.arange(0, TILES)[None, :]
        pairs, inside = parts + 2 * (slot[:, None] * tiles + tile), slot[:, None] < slots
        square += tl.load(pairs, inside & (tile < tiles), 0.0)
        penalty += tl.load(pairs + 1, inside & (tile < tiles), 0.0)
        start += TILES
    tl.store(squares + slot, tl.sum(square, 1), slot < slots)
    before = tl.load(penalties + slot, slot < slots, 0.0)
    tl.store(penalties + slot, before + tl.sum(penalty, 1), slot < slots)


@triton.jit(do_not_specialize=["ids", "squares", "slots"])
def _accumulate(
    state: tl.tensor,
    frozen: tl.tensor,
    ids: tl.tensor,
    squares: tl.tensor,
    slots: tl.tensor,
    SLOTS: tl.constexpr,
) -> None:
    """Row-wise Adagrad's state, which all the programs of a row will then read."""
    slot = tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)
    row = tl.load(ids + slot, slot < slots, -1)
    is_live = tl.load(frozen + row, row >= 0, 1) == 0
    total = tl.load(state + row, is_live, 0.0) + tl.load(squares + slot, is_live, 0.0)
    tl.store(state + row, total, is_live)


@triton.jit(do_not_specialize=["ids"])
def _adagrad(
    table: tl.tensor,
    state: tl.tensor,
    frozen: tl.tensor,
    ids: tl.tensor,
    sums: tl.tensor,
    lr: tl.tensor,
    width: tl.constexpr,
    ROW_WISE: tl.constexpr,
    FLOATS: tl.constexpr,
) -> None:
    tile, tiles = tl.program_id(0).to(tl.int64), (width + FLOATS - 1) // FLOATS
    slot, k = tile // tiles, tile % tiles * FLOATS + tl.arange(0, FLOATS)
    row = tl.load(ids + slot)
    if tl.load(frozen + row, row >= 0, 1) == 0:
        places, inside = row * width + k, k < width
        g = tl.load(sums + slot * width + k, inside, 0.0)
        if ROW_WISE:
            accumulated = tl.load(state + row)
        else:
            accumulated = tl.load(state + places, inside, 0.0) + g * g
            tl.store(state + places, accumulated, inside)
        step = tl.load(lr) * g / (tl.sqrt(accumulated) + 1e-10)
        tl.store(table + places, tl.load(table + places, inside, 0.0) - step, inside)


def _tiled(width: int, most: int) -> tuple[int, int]:
    """How many tiles a row has, and their floats."""
    floats = min(triton.next_power_of_2(width), most)
    return triton.cdiv(width, floats), floats


def add_parts(parts: Tensor, out: Merged) -> None:
    """parts: (slots, tiles, 2), each tile's share of a slot's squares and of its penalty."""
    slots, tiles, _ = parts.shape
    _add_parts[triton.cdiv(slots, _SLOTS),](
        parts, out.squares, out.penalties, slots, tiles, _SLOTS, _TILES
    )


def merge(update: Update, gradients: Tensor, values: Tensor, runs: Runs, out: Merged) -> None:
    (coefficient, norm, _, is_complex), width = update.penalty, gradients.shape[1]
    occurrences, most, warps = _ENTITY_TILE if update.table == ENTITIES else _RELATION_TILE
    tiles, floats = _tiled(width, most)
    parts = gradients.new_empty((len(runs.ids), tiles, 2))
    _merge[len(runs.ids) * tiles,](
        *(gradients.contiguous(), values, *runs, out.sums, parts),
        *(width, float(coefficient), update.single, update.penalised),
        *(norm if coefficient else 0, is_complex, update.once, occurrences, floats),
        num_warps=warps,
    )
    add_parts(parts, out)


def adagrad(table: DeviceTable, ids: Tensor, merged: Merged, lr: Tensor) -> None:
    width, slots, row_wise = table.values.shape[1], len(ids), table.state.ndim == 1
    if row_wise:
        _accumulate[triton.cdiv(slots, _FLOATS),](*table[1:], ids, merged.squares, slots, _FLOATS)
    tiles, floats = _tiled(width, _FLOATS)
    _adagrad[slots * tiles,](*table, ids, merged.sums, lr, width, row_wise, floats)
