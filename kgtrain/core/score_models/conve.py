"""ConvE: a convolution over an entity and a relation, which are stacked as an image."""

import math
from typing import Any

from kgtrain.core.score_models.parts import ScoreModel, StartingPoint, by_module, dropped

_FILTERS, _KERNEL = 32, 3
_HEIGHT = 4  # of an image: so low that every place of a filter has some of both rows
_IMAGES_AT_ONCE = 128  # whose features stay in the cache


def _module(entity_dim: int, relation_dim: int, dropout: float) -> Any:
    import torch
    from torch import Tensor, nn

    floats = entity_dim - 1  # the last is the entity's bias
    pixels, common = floats + relation_dim, math.gcd(floats, relation_dim)
    widths = (width for width in range(1, common + 1) if common % width == 0)
    width = min(widths, key=lambda width: abs(pixels / width - _HEIGHT))
    image = pixels // width, width
    kernel: Any = [min(_KERNEL, size) for size in image]
    places = (image[0] - kernel[0] + 1) * (image[1] - kernel[1] + 1)
    grid = torch.arange(pixels).view(image)
    of_patches = grid.unfold(0, kernel[0], 1).unfold(1, kernel[1], 1).reshape(places, -1)

    class ConvE(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.of_image = nn.BatchNorm2d(1)
            self.convolution = nn.Conv2d(1, _FILTERS, kernel, bias=False)
            self.of_features = nn.BatchNorm2d(_FILTERS)
            self.linear = nn.Linear(places * _FILTERS, floats, bias=False)
            self.of_query = nn.BatchNorm1d(floats)

        def query(self, anchors: Tensor, relations: Tensor) -> Tensor:
            x = torch.cat([anchors[:, :floats], relations], 1)
            x = self.of_image(x.view(-1, 1, *image)).flatten(1)
            filters, biases = self._normalised_filters(x)
            patches = (
                images.index_select(1, of_patches.flatten()).view(-1, len(filters))
                for images in x.split(_IMAGES_AT_ONCE)
            )
            features = (
                torch.addmm(biases, block, filters).relu_().view(-1, places * _FILTERS)
                for block in patches
            )
            x = self.of_query(torch.cat([*map(self.linear, features)])).relu()
            return nn.functional.pad(dropped(x, dropout * self.training), (0, 1), value=1)

        def _normalised_filters(self, images: Tensor) -> tuple[Tensor, Tensor]:
            """The convolution and its batch normalisation as one, which spares many passes.

            The features' mean and variance follow from the moments of the pixels, which are few.
            """
            filters, norm = self.convolution.weight.flatten(1).T, self.of_features
            mean: Any = norm.running_mean
            variance: Any = norm.running_var
            if self.training:
                count, running = len(images) * places, (mean, variance)
                mean = images.sum(0)[of_patches].sum(0) / count @ filters
                moments = (images.T @ images)[of_patches[..., None], of_patches[:, None]].sum(0)
                variance = ((moments / count @ filters * filters).sum(0) - mean**2).clamp(min=0)
                for kept, own in zip(running, (mean, variance * count / (count - 1)), strict=True):
                    kept.lerp_(own.detach(), norm.momentum)
            scales = norm.weight * (variance + norm.eps).rsqrt()
            return filters * scales, norm.bias - mean * scales

    return ConvE()


MODELS = [
    ScoreModel(
        "ConvE",
        by_module,
        "dot",
        StartingPoint(64, 12.0, 0.1, 0.0, {"dropout": 0.2}),
        module=_module,
        has_bias=True,
    )
]
