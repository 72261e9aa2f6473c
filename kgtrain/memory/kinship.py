"""Whether two sets of triples are of one graph. Shared names, like 0 to 999, do not prove it."""

from kgtrain.arrays import Triples
from kgtrain.data.graph import Graph
from kgtrain.evaluation.held_out import among
from kgtrain.sections import require

_SAMPLE = 1000
_LEAST_SHARE = 0.5  # of the smaller set, since either may have grown


def require_kin(graph: Graph, triples: Triples, whose: str) -> None:
    """`whose` names their two owners. Of a graph with no training triples, nothing is known."""
    if not (count := len(graph.splits.get("train", ()))):
        return
    sample = triples[:: max(1, len(triples) // _SAMPLE)]
    share = among(graph, sample, *graph.splits.values()).mean() * max(1, len(triples) / count)
    require(
        share >= _LEAST_SHARE,
        f"{whose} are not of one graph: they have the same names, but only {share:.0%} of their "
        "triples in common",
    )
