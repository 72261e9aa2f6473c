"""Edge weights on the scale that a recipe's regulariser and learning rate are chosen for."""

from dataclasses import replace

import numpy as np

from kgtrain.core.errors import log
from kgtrain.data.graph import Graph

# A weight counts for at most so many times this quantile of all.
_MOST, _QUANTILE = 10, 0.9


def with_normalized_weights(graph: Graph) -> Graph:
    """With a mean of 1, and no outlier that would leave nothing for the rest."""
    if (weights := graph.weights) is None:
        return graph
    high = np.quantile(weights, _QUANTILE, method="lower")
    with np.errstate(over="ignore"):
        weights = weights / high  # which makes equal weights exactly 1
    if count := np.count_nonzero(weights > _MOST):
        log.warning(
            f"{count:,} of the weights would drown the rest, and count as {_MOST * float(high):g}; "
            "--no_normalize_weights takes all as they are"
        )
    np.minimum(weights, _MOST, out=weights)
    weights /= np.float32(weights.mean(dtype=float))
    return replace(graph, weights=weights)
