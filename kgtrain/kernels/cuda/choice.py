"""The kernels of a run. A fused one must first agree with the plain one, on this device."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from kgtrain.config.options import ComputeSettings
from kgtrain.config.settings import Settings
from kgtrain.config.spec import ScoreSpec
from kgtrain.core.errors import log
from kgtrain.kernels import scores
from kgtrain.kernels.cpu.rows import Penalty
from kgtrain.kernels.cuda import products, updates
from kgtrain.kernels.cuda.devices import Device, first_line
from kgtrain.kernels.cuda.products import Matrices
from kgtrain.kernels.cuda.updates import DeviceTable, Layout, Merged, Runs, Update

Pairwise = Callable[[str, Tensor, Tensor], Tensor]
Trial = Callable[[Any], list[Tensor]]  # what a kernel gives for fixed operands

_ROWS = 9  # of a checked table
SHARE, ROUNDED_SHARE = 1e-3, 0.05  # of the largest value, by which a kernel may differ


def comparator(settings: Settings, device: Device) -> tuple[str, Pairwise]:
    """With the precision of its products."""
    spec, wanted = ScoreSpec.of(settings.model), settings.numerics.precision
    if not settings.compute.fused:
        return "float32", products.pairwise if spec.comparator == "dot" else scores.pairwise
    has_products = spec.comparator in ("dot", "l2")
    may_round = wanted != "float32" and (has_products or spec.projected)
    precision = "TF32" if may_round and device.has_tensor_cores else "float32"
    if not has_products:
        return precision, distances(spec, device)
    exact, rounded = products.pairwise, partial(products.pairwise, rounds=True)
    trial = partial(_compared, spec, device)
    if wanted == "bfloat16" and agrees(
        "bfloat16 product", trial, lambda: rounded, exact, ROUNDED_SHARE
    ):
        return wanted, rounded
    return precision, exact


def for_ranking(spec: ScoreSpec, compute: ComputeSettings, device: Device) -> Pairwise:
    """Products are float64 and rounded once, so that their order of summing cannot break a tie."""
    if spec.comparator == "dot" or (spec.comparator == "l2" and compute.gpus):
        return products.pairwise
    if compute.gpus and compute.fused and (fused := distances(spec, device)) is not scores.pairwise:
        return lambda comparator, q, c: fused(comparator, q.float(), c.float())
    return scores.pairwise


def row_kernels(layout: Layout, row_wise: bool, device: Device, fused: bool) -> Any:
    """The module `triton_rows`, or else `updates`."""
    trial = partial(_updated, layout, row_wise, device)
    return _checked("rows", "update", trial, updates) if fused and device.has_triton else updates


def matrix_kernels(layout: Layout, shape: tuple[int, int, int], device: Device, fused: bool) -> Any:
    """The module `triton_matrices`, or else `products`.

    `shape` has the vectors that a triple's matrix multiplies at once, its height and its width.
    """
    if not (fused and device.has_triton):
        return products
    trial = partial(_multiplied, layout, shape, device)
    return _checked("matrices", "matrix product", trial, products, 0.01)


def distances(spec: ScoreSpec, device: Device) -> Pairwise:
    """For the comparators that have no products."""
    trial, name = partial(_compared, spec, device), f"{spec.comparator} comparator"
    plain = scores.pairwise
    has_kernel = device.has_triton and not spec.model.is_scaled
    if has_kernel and agrees(name, trial, lambda: triton_module("pairs").pairwise, plain):
        return triton_module("pairs").pairwise
    return plain


def triton_module(name: str) -> Any:
    return import_module(f"kgtrain.kernels.cuda.triton_{name}")


def _checked(module: str, name: str, trial: Trial, plain: Any, share: float = SHARE) -> Any:
    """That Triton module if it agrees with the plain one, and else the plain one."""
    fused = partial(triton_module, module)
    return fused() if agrees(name, trial, fused, plain, share) else plain


def agrees(
    name: str, trial: Trial, fused: Callable[[], Any], plain: Any, share: float = SHARE
) -> bool:
    expected = trial(plain)
    try:
        pairs = zip(trial(fused()), expected, strict=True)
        if all((got - right).abs().max() <= share * right.abs().max() for got, right in pairs):
            return True
        reason = "disagrees with the plain formula on this device"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing Triton or C compiler, an old driver, an old GPU
        reason = f"cannot be built ({first_line(error)})"
    _note_once(f"the fused {name} {reason}, so the plain one is used, which is slower")
    return False


@cache
def _note_once(message: str) -> None:
    log.warning(message)


def fixed_noise(device: Device) -> Callable[..., Tensor]:
    random = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=random).to(device.place)


def _compared(spec: ScoreSpec, device: Device, pairwise: Pairwise) -> list[Tensor]:
    """Scores and both gradients, at sizes that fill no tile."""
    noise, width = fixed_noise(device), spec.query_dim
    queries, candidates = (noise(2, count, width).requires_grad_() for count in (35, 19))
    result = pairwise(spec.comparator, queries, candidates)
    with torch.autograd.set_multithreading_enabled(False):  # as in a step
        gradients = torch.autograd.grad(result, [queries, candidates], noise(2, 35, 19))
    return [result.detach(), *gradients]


def _updated(layout: Layout, row_wise: bool, device: Device, kernels: Any) -> list[Tensor]:
    """A small table after each of the run's kinds of update."""
    noise, results = fixed_noise(device), []
    ids = torch.tensor([7, 1, 1, 4, 1, 1, 0, 1, 7, 1, 2], device=device.place)
    runs, lr = Runs.of(ids, _ROWS), device.zeros() + 0.5
    frozen = (torch.arange(_ROWS, device=device.place) == 4).to(torch.uint8)
    for each in layout.updates:
        width = layout.specs[each.table].width
        state = (noise(_ROWS) if row_wise else noise(_ROWS, width)).square() + 1
        table = DeviceTable(noise(_ROWS, width), state, frozen)
        out = Merged(device.zeros(_ROWS, width), device.zeros(_ROWS), device.zeros(_ROWS))
        update = Update(each.table, slice(0, len(ids)), each.once, _felt(each), 9, 5)
        kernels.merge(update, noise(len(ids), width), table.values / 3, runs, out)
        kernels.adagrad(table, runs.ids, out, lr)
        results += [table.values, table.state, out.penalties]
    return results


def _multiplied(
    layout: Layout, shape: tuple[int, int, int], device: Device, kernels: Any
) -> list[Tensor]:
    """Products both ways, their gradients, and the run's merges of the matrices' own."""
    (count, height, width), noise, results = shape, fixed_noise(device), []
    ids = torch.tensor([1, 0, 1], device=device.place)
    matrices, runs = Matrices(noise(2, height * width), ids, kernels), Runs.of(ids, 2)
    for each in layout.updates:
        if each.table == layout.matrices:
            for transposes in (False, True)[: 2 if count == 1 else 1]:
                matrices.factors.clear()
                vectors = noise(3, count, width if transposes else height).requires_grad_()
                found = matrices.times(vectors, transposes)
                with torch.autograd.set_multithreading_enabled(False):
                    results += [found, *torch.autograd.grad(found, vectors, noise(*found.shape))]
            matrices.factors *= layout.uses
            out = Merged(device.zeros(2, height * width), device.zeros(2), device.zeros(2))
            matrices.merge(
                each._replace(span=slice(0, 3), penalty=_felt(each), penalised=3), runs, out
            )
            results += out
    return results


def _felt(update: Update) -> Penalty:
    return update.penalty._replace(coefficient=0.3 * bool(update.penalty.coefficient))
