"""Dense weights, of which every worker has a copy, and their optimiser."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from kgtrain.core.arrays import Floats
from kgtrain.distributed.group import Group

_RAMP = 10  # steps over which the rate rises, while Adam's moments are rough
_BETAS, _EPSILON = (0.9, 0.999), 1e-8


def moments_for(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Adam's two, and then a row that begins with the count of its steps."""
    return 2 * shape[0] + 1, shape[1]


class DenseStore:
    """Adam on one table, which is laid out as its `weights`, one after another.

    They and their gradients become views of it, so a step is one sum and one update. Unless the
    table `is_set`, the weights keep their values.
    """

    def __init__(
        self, weights: Sequence[Tensor], values: Floats, moments: Floats, is_set: bool = True
    ) -> None:
        self._values, self._moments, place = values, moments, weights[0].device
        self._flat = torch.tensor(values, device=place)
        self._gradient = torch.zeros_like(self._flat)
        self._state = torch.tensor(moments[:-1], device=place)
        self.count, start = int(moments[-1, 0]), 0
        for weight in weights:
            own = slice(start, start := start + weight.numel())
            if not is_set:
                self._flat.view(-1)[own] = weight.detach().view(-1)
            weight.data = self._flat.view(-1)[own].view(weight.shape)
            weight.requires_grad_().grad = self._gradient.view(-1)[own].view(weight.shape)

    def apply(self, group: Group, lr: float) -> None:
        """Every worker calls it, and all take the same step, on the sum of their gradients."""
        group.sum_on_device(self._gradient)
        first, second = self._state.chunk(2)
        adam(
            [self._flat], [self._gradient], [first], [second], [],
            [torch.tensor(float(self.count), device=self._flat.device)],
            fused=True, amsgrad=False, beta1=_BETAS[0], beta2=_BETAS[1], eps=_EPSILON,
            lr=lr * min(1, (self.count + 1) / _RAMP), weight_decay=0.0, maximize=False,
        )  # fmt: skip
        self.count += 1
        self._gradient.zero_()

    def publish(self) -> None:
        self._values[...], self._moments[:-1] = self._flat.cpu().numpy(), self._state.cpu().numpy()
        self._moments[-1, 0] = self.count
