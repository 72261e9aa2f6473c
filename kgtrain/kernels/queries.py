"""One entry to the fused query operators, for training and ranking alike."""

import numpy as np

from kgtrain.arrays import Floats, Ids, Rows, Side, runs
from kgtrain.kernels import bilinear, operators
from kgtrain.scoring.spec import ScoreSpec


def by_relation(relations: Ids) -> tuple[Ids, Ids]:
    """An order of the triples that brings each relation together, and the bounds of its runs."""
    order = np.argsort(relations, kind="stable")
    return order, runs(relations[order])


def _vector_operator(spec: ScoreSpec, side: Side) -> tuple[int, float, float]:
    assert spec.model.fused, "the others take the plain head and scorer"
    return operators.OPERATORS[spec.model.fused], 1.0 if side == "tail" else -1.0, spec.init_range


def make_queries(spec: ScoreSpec, side: Side, anchors: Rows, relations: Rows, out: Floats) -> None:
    if spec.model.has_matrices:
        bilinear.apply(side == "tail", *anchors, *relations, *by_relation(relations.ids), out)
    else:
        operators.apply(*_vector_operator(spec, side), *anchors, *relations, out)


def vector_queries_backward(
    spec: ScoreSpec, side: Side, anchors: Rows, relations: Rows, d: Floats, d_relations: Floats
) -> None:
    """Turn `d` from the queries' gradients into the anchors', and write the relations'."""
    operators.backward(*_vector_operator(spec, side), *anchors, *relations, d, d_relations)
