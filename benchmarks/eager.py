"""DGL-KE's recipe in plain eager PyTorch, as a fair first attempt would write it."""

from time import perf_counter

import torch

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import ANCHOR_COLUMN, ANSWER_COLUMN, SIDES
from kgtrain.data.graph import Graph
from kgtrain.kernels.losses import power_sum, triple_losses
from kgtrain.kernels.scores import bounded, compare, matched, query


def eager_step_seconds(settings: Settings, graph: Graph, place: torch.device, steps: int) -> float:
    """Everything is on the device, and the loss is read at each step. As many steps warm it up."""
    spec, batch, loss = ScoreSpec.of(settings.model), settings.batch, settings.loss
    entities, relations = (
        torch.empty(each.rows, each.width, device=place).uniform_(-each.init_range, each.init_range)
        for each in spec.tables(len(graph.entities), len(graph.relations)).values()
    )
    on_entities, on_relations = (torch.zeros(len(t), device=place) for t in (entities, relations))
    tables, states = [entities] * 3 + [relations], [on_entities] * 3 + [on_relations]
    edges = torch.tensor(graph.splits["train"], device=place).long()
    chunks, counted = batch.triples // batch.chunk, torch.ones((), dtype=torch.bool, device=place)
    for step in range(2 * steps):
        if step == steps:
            start = perf_counter()
        side = SIDES[step % 2]
        triples = edges[torch.randint(len(edges), (chunks, batch.chunk), device=place)]
        drawn = torch.randint(len(entities), (chunks, batch.neg_sample_size), device=place)
        columns = triples.unbind(-1)
        ids = columns[ANCHOR_COLUMN[side]], columns[ANSWER_COLUMN[side]], drawn, columns[1]
        rows = [table[each].requires_grad_() for table, each in zip(tables, ids, strict=True)]
        anchors, answers, negatives, kinds = rows
        queries = query(spec, anchors, kinds, side)
        candidates = torch.cat([answers, negatives], 1) if batch.neg_deg_sample else negatives
        positive = bounded(spec, matched(spec.comparator, queries, answers))
        if norm := {"l1": 1, "l2": 2}.get(spec.comparator):
            negative = bounded(spec, -torch.cdist(queries, candidates, norm))
        else:
            negative = compare(spec, queries, candidates)
        parts = triple_losses(loss, positive, negative, counted)
        penalty = sum(power_sum(each, loss.regularization_norm, False) for each in rows)
        total = (parts[0] + parts[1]).mean() / 2 + loss.regularization_coef * penalty
        gradients = torch.autograd.grad(total, rows)
        for table, state, each, gradient in zip(tables, states, ids, gradients, strict=True):
            each, gradient = each.flatten(), gradient.flatten(0, 1)
            roots = state.index_add_(0, each, gradient.square().mean(1))[each].sqrt() + 1e-10
            table.index_add_(0, each, -settings.train.lr * gradient / roots[:, None])
        total.item()
    return (perf_counter() - start) / steps
