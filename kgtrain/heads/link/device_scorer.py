"""The link head's scores by PyTorch, on a device or on the CPU."""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.options import ComputeSettings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core.arrays import Floats, Ids, Side, find, runs
from kgtrain.core.errors import require
from kgtrain.heads.text.fused_scorer import Multiply
from kgtrain.inference.ranks import with_excluded
from kgtrain.kernels import scores
from kgtrain.kernels.cuda import choice, products
from kgtrain.kernels.cuda.devices import device_of
from kgtrain.kernels.scores import compare, project, query, scored
from kgtrain.kernels.top import NOT_FINITE
from kgtrain.storage.device import upload

_QUERIES_AT_ONCE = 8  # bounds a distance's (queries, candidates, width) tensor
_GAPS_AT_ONCE = 1 << 24  # floats of a plain distance's (queries, candidates, width) tensor


class PlainScorer:
    """Works in float64 and rounds once, so that BLAS's order of summing cannot break a tie."""

    def __init__(self, spec: ScoreSpec, tables: Mapping[str, Floats]) -> None:
        self._spec, self._tables = spec, tables

    def ask(self, side: Side, anchors: Ids, relations: Ids) -> None:
        side, relations = self._spec.directed(side, relations, len(self._tables[RELATIONS]))
        self._relation, self._side = relations[0], side
        if self._spec.own:
            self._operands = self._entities(anchors), self._rows(RELATIONS, relations)
            return
        if not self._spec.model.has_matrices:
            rows = self._entities(anchors), self._rows(RELATIONS, relations)
            self._queries = query(self._spec, *rows, side)
            return
        starts = runs(relations)[:-1]  # a matrix is not copied for each query
        groups = zip(np.split(anchors, starts[1:]), relations[starts], strict=True)
        self._queries = torch.cat(
            [
                query(self._spec, self._entities(group), self._rows(RELATIONS, relation), side)
                for group, relation in groups
            ]
        )

    def scores(self, candidates: Ids) -> Floats:
        rows = self._entities(candidates)
        if self._spec.own:
            pairs = zip(*(each.split(_QUERIES_AT_ONCE) for each in self._operands), strict=True)
            parts = [scored(self._spec, a, r, rows, self._side) for a, r in pairs]
        else:
            parts = [compare(self._spec, q, rows) for q in self._queries.split(_QUERIES_AT_ONCE)]
        return torch.cat(parts).float().numpy()

    def _rows(self, table: str, ids: Ids) -> Tensor:
        dtype = np.float32 if self._spec.own else np.float64  # which is what it was trained on
        return torch.from_numpy(np.array(self._tables[table][ids], dtype))

    def _entities(self, ids: Ids) -> Tensor:
        return self._projected(self._rows(ENTITIES, ids))

    def _projected(self, rows: Tensor) -> Tensor:
        if self._spec.projected:
            return project(rows, self._rows(PROJECTIONS, self._relation))
        return rows


def ranking_kernel(spec: ScoreSpec, compute: ComputeSettings) -> choice.Pairwise:
    """Products are float64 and rounded once, so that their order of summing cannot break a tie."""
    if spec.comparator in ("dot", "l2"):
        return partial(products.pairwise, torch.bmm)
    fused = choice.distances(spec, device_of(compute)) if compute.fused else scores.pairwise
    if fused is not scores.pairwise:
        return lambda comparator, q, c: fused(comparator, q.float(), c.float())

    def in_parts(comparator: str, queries: Tensor, candidates: Tensor) -> Tensor:
        parts = queries.split(max(1, _GAPS_AT_ONCE // candidates.numel()), 1)
        return torch.cat([scores.pairwise(comparator, part, candidates) for part in parts], 1)

    return in_parts


def multiplier(compute: ComputeSettings) -> Multiply:
    send = device_of(compute).send

    def multiply(queries: Floats, rows: Floats, out: Floats) -> None:
        out[...] = (send(queries).double() @ send(rows).double().T).float().cpu().numpy()

    return multiply


class DeviceRanker(PlainScorer):
    """Reads the host's tables. It keeps a copy of the candidates, if there is room to spare."""

    def __init__(
        self,
        spec: ScoreSpec,
        tables: Mapping[str, Floats],
        compute: ComputeSettings,
        pairwise: choice.Pairwise,
    ) -> None:
        super().__init__(spec, tables)
        self._device, self._pairwise = device_of(compute), pairwise
        entities, self._held = tables[ENTITIES], None
        if not compute.mix_cpu_gpu and 2 * entities.nbytes < self._device.free_bytes():
            self._held = upload(entities, self._device.zeros(*entities.shape), self._device)

    def rank(
        self, queries: Ids, answers: Ids, excluded: tuple[Ids, Ids], blocks: Iterable[Ids]
    ) -> Ids:
        """As `search.ranks.Ranker.rank`."""
        send = self._device.send
        rows, every = send(queries), send(np.arange(len(answers)))
        true = self._scores(self._rows(ENTITIES, answers))[rows, every]
        ranks, is_finite = torch.ones_like(rows), true.isfinite().all()
        for candidates, struck in with_excluded(blocks, excluded):
            if self._held is None:
                block = self._scores(self._rows(ENTITIES, candidates))
            else:
                block = self._scores(self._held[send(candidates)].double())
            is_finite &= block.isfinite().all()
            block.view(-1).index_fill_(0, send(struck[0] * len(candidates) + struck[1]), -torch.inf)
            is_rival = block[rows] >= true[:, None]
            columns, found = find(candidates, answers)
            ranks += is_rival.sum(1) - (is_rival[every, send(columns)] & send(found)).long()
            self._device.wait()  # or the copies of a large table would pile up in pinned memory
        require(bool(is_finite), NOT_FINITE)
        return ranks.cpu().numpy()

    def scores(self, candidates: Ids) -> Floats:
        return self._scores(self._rows(ENTITIES, candidates)).cpu().numpy()

    def _scores(self, entities: Tensor) -> Tensor:
        queries, candidates = self._queries[None], self._projected(entities)[None]
        compared = self._pairwise(self._spec.comparator, queries, candidates)[0]
        return scores.bounded(self._spec, compared).float().contiguous()

    def _rows(self, table: str, ids: Ids) -> Tensor:
        return self._device.send(self._tables[table][ids]).double()
