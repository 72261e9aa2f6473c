"""A first guess at the rows of new names, from the triples that tie them to known ones."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.config.weights import WEIGHTS
from kgtrain.core.arrays import ANCHOR_COLUMN, ANSWER_COLUMN, SIDES, Ids, runs
from kgtrain.core.score_models.parts import translated
from kgtrain.data.graph import Graph
from kgtrain.heads.base import Arrays
from kgtrain.kernels.scores import compare, project, query

_HOPS = 3  # a name that lies further from the known ones keeps its random row
_TRIPLES_AT_ONCE = 4096  # also the most that a relation is guessed from
_ROWS_MEASURED = 10_000
_FITTING_STEPS, _FITTED_TRIPLES = 40, 64
# A guess points straight at its queries, as no trained row does. At full size it would outscore
# the true answers of all that are like them.
_SHARE_OF_NORM = 0.4


def start_rows(spec: ScoreSpec, values: Arrays, old: Arrays, graph: Graph, known: Graph) -> None:
    """Give the `known` names, which come first, their `old` rows. Move the others near them."""
    entities, relations = len(known.entities), len(known.relations)
    tables = {name: values[name] for name in spec.tables(0, 0) if name != WEIGHTS}
    for name in spec.module_shapes:
        values[name][...] = old[name]
    tables[ENTITIES][:entities] = old[ENTITIES]
    for name in tables.keys() - {ENTITIES}:  # inverses come behind
        tables[name][np.arange(len(tables[name])) % len(graph.relations) < relations] = old[name]
    has_entity = np.arange(len(graph.entities)) < entities
    has_relation = np.arange(len(graph.relations)) < relations
    train = graph.splits["train"]
    triples = train[(train >= (entities, relations, entities)).any(axis=1)].astype(np.int64)
    triples = triples[np.argsort(triples[:, 1], kind="stable")]
    rows = {name: torch.from_numpy(table) for name, table in tables.items()}
    norms = _usual_norm(rows[ENTITIES][:entities]), _usual_norm(rows[RELATIONS][:relations])
    for _ in range(_HOPS):
        ready = has_entity[triples[:, ::2]].all(axis=1) & ~has_relation[triples[:, 1]]
        for relation, group in _by_relation(triples[ready]):
            if not has_relation[relation]:
                _start_relation(spec, rows, relation, group, norms[1])
                has_relation[relation] = True
        _start_entities(spec, rows, triples[has_relation[triples[:, 1]]], has_entity, norms[0])


def _usual_norm(rows: Tensor) -> float:
    return float(rows[:: max(1, len(rows) // _ROWS_MEASURED)].norm(dim=1).median())


def _by_relation(triples: Ids) -> Iterator[tuple[int, Ids]]:
    """Blocks of one relation each, from triples that are sorted by it."""
    for first, last in pairwise(runs(triples[:, 1].astype(np.int64))):
        for start in range(first, last, _TRIPLES_AT_ONCE):
            yield int(triples[start, 1]), triples[start : min(start + _TRIPLES_AT_ONCE, last)]


def _start_entities(
    spec: ScoreSpec, rows: Mapping[str, Tensor], triples: Ids, has: np.ndarray, norm: float
) -> None:
    """An entity starts at the mean of the queries that it answers. It then `has` a row."""
    entities, relations = rows[ENTITIES], rows[RELATIONS]
    asked = {
        side: triples[has[triples[:, ANCHOR_COLUMN[side]]] & ~has[triples[:, ANSWER_COLUMN[side]]]]
        for side in SIDES
    }
    answers = np.concatenate([asked[side][:, ANSWER_COLUMN[side]] for side in SIDES])
    new, counts = np.unique(answers, return_counts=True)
    entities[new] = 0
    for side in SIDES:
        for relation, group in _by_relation(asked[side]):
            guesses = entities[group[:, ANCHOR_COLUMN[side]]]
            # With no query among the entities, or none without its weights, neighbours do.
            if not (spec.projected or spec.model.is_scaled or spec.model.is_custom or spec.layout):
                turn, (row,) = spec.directed(side, np.array([relation]), len(relations))
                guesses = query(spec, guesses, relations[row], turn)
            entities.index_add_(0, torch.from_numpy(group[:, ANSWER_COLUMN[side]]), guesses)
    for start in range(0, len(new), _TRIPLES_AT_ONCE):
        ids, sizes = (each[start : start + _TRIPLES_AT_ONCE] for each in (new, counts))
        means = entities[ids] / torch.from_numpy(sizes)[:, None]
        entities[ids] = _sized(means, norm) if spec.model.is_product else means
    has[new] = True


def _sized(rows: Tensor, norm: float) -> Tensor:
    """A product only says in which direction its score rises."""
    return torch.nn.functional.normalize(rows, dim=-1) * (_SHARE_OF_NORM * norm)


def _fitted(
    spec: ScoreSpec, entities: Tensor, anchors: Tensor, answers: Tensor, row: Tensor, norm: float
) -> Tensor:
    """Where no formula gives the best row: some steps of a softmax among a few entities."""
    some, others = (each[:: 1 + len(each) // _FITTED_TRIPLES] for each in (anchors, entities))
    candidates = torch.cat([answers[:: 1 + len(answers) // _FITTED_TRIPLES], others])
    row = (torch.nn.functional.normalize(row, dim=0) * norm).requires_grad_()
    for step in range(_FITTING_STEPS):
        scores = compare(spec, query(spec, some, row.expand(len(some), -1), "tail"), candidates)
        (gradient,) = torch.autograd.grad(scores.log_softmax(1).trace(), row)
        row.data += gradient.sign() * (0.3 * norm / len(row) ** 0.5 * (1 - step / _FITTING_STEPS))
    return row.detach()


def _start_relation(
    spec: ScoreSpec, rows: Mapping[str, Tensor], relation: int, triples: Ids, norm: float
) -> None:
    """A relation starts as what best takes its anchors to their answers."""
    for side in SIDES[: 1 + spec.inverse]:
        _, (row,) = spec.directed(side, np.array([relation]), len(rows[RELATIONS]))
        anchors = rows[ENTITIES][triples[:, ANCHOR_COLUMN[side]]]
        answers = rows[ENTITIES][triples[:, ANSWER_COLUMN[side]]]
        if spec.model.query is translated:
            gaps = answers - anchors
            best = (project(gaps, rows[PROJECTIONS][row]) if spec.projected else gaps).mean(0)
        elif spec.model.has_angles:
            starts, ends = (torch.complex(*each.chunk(2, -1)) for each in (anchors, answers))
            best = (ends * starts.conj()).sum(0).angle() * (spec.init_range / math.pi)
        elif spec.model.is_custom or spec.model.module:
            return
        elif not (spec.model.is_product and spec.model.fused):
            best = _fitted(spec, rows[ENTITIES], anchors, answers, rows[RELATIONS][row], norm)
        else:  # the score is linear in the relation, so its gradient is the same everywhere
            point = rows[RELATIONS][row].clone().requires_grad_()
            score = (query(spec, anchors, point, "tail") * answers).sum()
            best = _sized(torch.autograd.grad(score, point)[0], norm)
        rows[RELATIONS][row] = best
