"""The link head's scores by PyTorch. Ranks are counted on the device: only counts come back."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.options import ComputeSettings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core.arrays import NO_IDS, Floats, Ids, Side, runs
from kgtrain.core.errors import require
from kgtrain.core.scorer import NOT_FINITE, Block, PartialTable, Prepared, located
from kgtrain.heads.base import Arrays
from kgtrain.heads.link.scorer import LinkScorer
from kgtrain.kernels import scores as plain
from kgtrain.kernels.cuda import choice
from kgtrain.kernels.cuda.devices import Device, device_of
from kgtrain.storage.device import upload

_GAPS_AT_ONCE = 1 << 24  # floats of a plain distance's (queries, candidates, width) tensor
_WIDER_ON_A_GPU = 16
Scoring = Callable[[Tensor], Tensor]  # from the rows of candidates to (queries, candidates)


class TensorScorer(LinkScorer):
    """Reads the host's tables. A GPU keeps a copy of the entities, if it has memory to spare."""

    has_threads = True

    def __init__(self, spec: ScoreSpec, tables: Arrays, compute: ComputeSettings) -> None:
        super().__init__(spec, tables)
        self._device = device = device_of(compute) if compute.gpus else Device()
        self._pairwise, self._resident = choice.for_ranking(spec, compute, device), None
        if compute.gpus:
            self.block_scale = _WIDER_ON_A_GPU
            rows = located(tables[ENTITIES], NO_IDS).table
            if not compute.mix_cpu_gpu and 2 * rows.nbytes < device.free_bytes():
                self._resident = upload(rows, device.zeros(*rows.shape), device)

    def prepare(self, side: Side, anchors: Ids, relations: Ids) -> Prepared:
        score = self._scoring(anchors, *self._directed(side, relations))
        # The rows of other ranks come after the copy is made. Only answers can be among them.
        rows = self._pulled if isinstance(self._tables[ENTITIES], PartialTable) else self._kept

        def scores(ids: Ids | None) -> Floats:
            return score(rows(np.arange(self.entities) if ids is None else ids)).cpu().numpy()

        prepared = Prepared(scores)
        prepared.count = partial(self._count, score)
        return prepared

    def _scoring(self, anchors: Ids, side: Side, relations: Ids) -> Scoring:
        spec, table = self._spec, self._tables[RELATIONS]
        matrix = self._sent(self._tables[PROJECTIONS][relations[0]]) if spec.projected else None

        def projected(rows: Tensor) -> Tensor:
            return rows if matrix is None else plain.project(rows, matrix)

        queries = projected(self._pulled(anchors))
        if spec.own:  # a user's function takes the anchors and the relations themselves
            queries = torch.cat([queries, self._sent(table[relations])], 1)
        elif spec.model.has_matrices:  # a matrix is not copied for each query
            groups = ((queries[a:b], table[relations[a]]) for a, b in pairwise(runs(relations)))
            queries = torch.cat([plain.query(spec, q, self._sent(m), side) for q, m in groups])
        else:
            queries = plain.query(spec, queries, self._sent(table[relations]), side)
        return lambda candidates: self._compared(side, queries, projected(candidates))

    def _compared(self, side: Side, queries: Tensor, candidates: Tensor) -> Tensor:
        spec, size = self._spec, len(queries)
        if self._pairwise is plain.pairwise:
            size = max(1, _GAPS_AT_ONCE // candidates.numel())
        if spec.own:
            parts = (q.tensor_split([spec.entity_dim], 1) for q in queries.split(size))
            return torch.cat([plain.scored(spec, a, r, candidates, side) for a, r in parts]).float()
        found = [
            self._pairwise(spec.comparator, part[None], candidates[None])[0]
            for part in queries.split(size)
        ]
        return plain.bounded(spec, torch.cat(found) if len(found) > 1 else found[0]).float()

    def _count(self, score: Scoring, block: Block, queries: Ids, thresholds: Floats) -> Ids:
        scores, send = score(self._kept(block.candidates)), self._device.send
        is_finite, width = scores.isfinite().all(), len(block.candidates)
        present = np.flatnonzero(block.own >= 0)  # the answers that are among the candidates
        (masked_rows, columns), answers = block.masked, block.own[present]
        ids = masked_rows * width + columns, present * width + answers, queries
        masked, own, rows = send(np.concatenate(ids)).split([*map(len, ids)])
        scores = scores.flatten().index_fill_(0, masked, -torch.inf).view(-1, width)[rows]
        scores.view(-1).index_fill_(0, own, -torch.inf)
        # The one read. It waits, so the copies of a large table do not pile up in pinned memory.
        counts = (scores >= send(thresholds)[..., None]).sum(2).where(is_finite, -1).cpu().numpy()
        require(counts.min() >= 0, NOT_FINITE)
        return counts

    def _kept(self, ids: Ids) -> Tensor:
        """These entities, from the device's copy if it has one."""
        if self._resident is None:
            return self._pulled(ids)
        return self._resident[self._device.send(located(self._tables[ENTITIES], ids).ids)].double()

    def _pulled(self, ids: Ids) -> Tensor:
        return self._sent(self._tables[ENTITIES][ids])

    def _sent(self, rows: Floats) -> Tensor:
        sent = self._device.send(rows)
        return sent if self._spec.own else sent.double()  # a user's function was trained on float32
