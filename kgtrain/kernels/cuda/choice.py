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
from kgtrain.kernels.cuda import updates
from kgtrain.kernels.cuda.devices import Device, first_line
from kgtrain.kernels.cuda.updates import DeviceTable, Layout, Merged, Runs, Update

Pairwise = Callable[[str, Tensor, Tensor], Tensor]
Trial = Callable[[Any], list[Tensor]]  # what a kernel gives for fixed operands

_WIDEST = 1088  # of a checked row: more than a kernel takes at once
_ROWS = 9  # of a checked table
Product = Callable[[Tensor, Tensor], Tensor]

_RESOLUTION = {torch.float32: 1e-6, torch.float64: 1e-15}  # of a square, beside the rows' own


def comparator(settings: Settings, device: Device) -> tuple[str, Pairwise]:
    """With the precision of its products."""
    spec, wanted = ScoreSpec.of(settings.model), settings.numerics.precision
    if not settings.compute.fused:
        return "float32", scores.pairwise
    has_products = spec.comparator in ("dot", "l2")
    may_round = wanted != "float32" and (has_products or spec.projected)
    precision = "TF32" if may_round and device.has_tensor_cores else "float32"
    if not has_products:
        return precision, distances(spec, device)
    exact, rounded = (partial(_by_products, p) for p in (torch.bmm, _Bfloat16.apply))
    trial = partial(_compared, spec, device)
    if wanted == "bfloat16" and _agrees("bfloat16 product", trial, lambda: rounded, exact, 0.05):
        return wanted, rounded
    return precision, exact


def for_ranking(spec: ScoreSpec, compute: ComputeSettings, device: Device) -> Pairwise:
    """Products are float64 and rounded once, so that their order of summing cannot break a tie."""
    if spec.comparator == "dot" or (spec.comparator == "l2" and compute.gpus):
        return partial(_by_products, torch.bmm)
    if compute.gpus and compute.fused and (fused := distances(spec, device)) is not scores.pairwise:
        return lambda comparator, q, c: fused(comparator, q.float(), c.float())
    return scores.pairwise


def row_kernels(layout: Layout, row_wise: bool, device: Device, fused: bool) -> Any:
    """The module `triton_rows`, or else `updates`."""
    trial = partial(_updated, layout, row_wise, device)
    if fused and device.has_triton and _agrees("update", trial, lambda: _triton("rows"), updates):
        return _triton("rows")
    return updates


def distances(spec: ScoreSpec, device: Device) -> Pairwise:
    """For the L1 and modulus comparators."""
    trial, name = partial(_compared, spec, device), f"{spec.comparator} comparator"
    plain = scores.pairwise
    if device.has_triton and _agrees(name, trial, lambda: _triton("pairs").pairwise, plain):
        return _triton("pairs").pairwise
    return plain


def _triton(name: str) -> Any:
    return import_module(f"kgtrain.kernels.cuda.triton_{name}")


def _agrees(
    name: str, trial: Trial, fused: Callable[[], Any], plain: Any, share: float = 1e-3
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


def _narrowed(width: int) -> int:
    """Triton compiles anew for a width that 16 does not divide, or whose half it does not."""
    return min(width, _WIDEST + width % 32)


def _noise(device: Device) -> Callable[..., Tensor]:
    random = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=random).to(device.place)


def _compared(spec: ScoreSpec, device: Device, pairwise: Pairwise) -> list[Tensor]:
    """Scores and both gradients, at sizes that fill no tile."""
    noise, width = _noise(device), _narrowed(spec.query_dim)
    queries, candidates = (noise(2, count, width).requires_grad_() for count in (35, 19))
    result = pairwise(spec.comparator, queries, candidates)
    with torch.autograd.set_multithreading_enabled(False):  # as in a step
        gradients = torch.autograd.grad(result, [queries, candidates], noise(2, 35, 19))
    return [result.detach(), *gradients]


def _updated(layout: Layout, row_wise: bool, device: Device, kernels: Any) -> list[Tensor]:
    """A small table after each of the run's kinds of update."""
    noise, results = _noise(device), []
    ids = torch.tensor([7, 1, 1, 4, 1, 1, 0, 1, 7, 1, 2], device=device.place)
    runs, lr = Runs.of(ids, _ROWS), device.zeros() + 0.5
    frozen = (torch.arange(_ROWS, device=device.place) == 4).to(torch.uint8)
    for each in layout.updates:
        width = _narrowed(layout.specs[each.table].width)
        state = (noise(_ROWS) if row_wise else noise(_ROWS, width)).square() + 1
        table = DeviceTable(noise(_ROWS, width), state, frozen)
        out = Merged(device.zeros(_ROWS, width), device.zeros(_ROWS), device.zeros(_ROWS))
        penalty = each.penalty._replace(coefficient=0.3 * bool(each.penalty.coefficient))
        update = Update(each.table, slice(0, len(ids)), each.once, penalty, 9, 5)
        kernels.merge(update, noise(len(ids), width), table.values[ids] / 3, runs, out)
        kernels.adagrad(table, runs.ids, out, lr)
        results += [table.values, table.state, out.penalties]
    return results


class _Bfloat16(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor) -> Tensor:
        a, b = a.bfloat16(), b.bfloat16()
        context.save_for_backward(a, b)
        return _widened(a, b)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        (a, b), rounded = context.saved_tensors, grads[0].bfloat16()
        return _widened(rounded, b.mT), _widened(a.mT, rounded)


def _widened(a: Tensor, b: Tensor) -> Tensor:
    """A float32 result, which PyTorch offers on CUDA only."""
    return torch.bmm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()


def _by_products(product: Product, comparator: str, queries: Tensor, candidates: Tensor) -> Tensor:
    """`scores.pairwise` for the dot and L2 comparators, which so need no kernel of our own."""
    dots = product(queries, candidates.mT)
    if comparator == "dot":
        return dots
    norms = queries.square().sum(-1, keepdim=True) + candidates.square().sum(-1).unsqueeze(-2)
    # Below this a square is rounding error, whose root would have a huge gradient.
    floor = norms.detach() * _RESOLUTION[dots.dtype] + 1e-30
    return -norms.add(dots, alpha=-2).clamp_min(floor).sqrt()
