"""Ranking on a device. Only the counts of rivals come back."""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kgtrain.arrays import Floats, Ids, find
from kgtrain.gpu import kernels, products
from kgtrain.gpu.devices import device_of
from kgtrain.gpu.tables import upload
from kgtrain.options import ComputeSettings
from kgtrain.scoring import scores
from kgtrain.scoring.spec import ENTITIES, ScoreSpec
from kgtrain.search.plain_scorer import PlainScorer
from kgtrain.search.ranks import NOT_FINITE, with_excluded
from kgtrain.search.text_scorer import Multiply
from kgtrain.sections import require

_GAPS_AT_ONCE = 1 << 24  # floats of a plain distance's (queries, candidates, width) tensor


def ranking_kernel(spec: ScoreSpec, compute: ComputeSettings) -> kernels.Pairwise:
    """Products are float64 and rounded once, so that their order of summing cannot break a tie."""
    if spec.comparator in ("dot", "l2"):
        return partial(products.pairwise, torch.bmm)
    fused = kernels.distances(spec, device_of(compute)) if compute.fused else scores.pairwise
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
        pairwise: kernels.Pairwise,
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
