"""The link head's scores by PyTorch. Ranks are counted on the device, and only counts come back.

Products are float64 and rounded once, so that their order of summing cannot break a tie.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.options import ComputeSettings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core.arrays import Floats, Ids, Side, runs
from kgtrain.core.errors import require
from kgtrain.core.scorer import NOT_FINITE, Block, Prepared, located
from kgtrain.heads.link.scorer import LinkScorer
from kgtrain.kernels import scores as plain
from kgtrain.kernels.cuda import choice, products
from kgtrain.kernels.cuda.devices import Device, device_of
from kgtrain.storage.device import upload

_GAPS_AT_ONCE = 1 << 24  # floats of a plain distance's (queries, candidates, width) tensor
_WIDER_ON_A_GPU = 16


class TensorScorer(LinkScorer):
    """Reads the host's tables. A GPU keeps a copy of the candidates, if it has room to spare."""

    has_threads = True

    def __init__(
        self, spec: ScoreSpec, tables: Mapping[str, Any], compute: ComputeSettings
    ) -> None:
        super().__init__(spec, tables)
        self._device = device = device_of(compute) if compute.gpus else Device()
        self._pairwise: Callable[..., Tensor] = plain.pairwise
        self._held: Tensor | None = None
        if spec.comparator == "dot" or (spec.comparator == "l2" and compute.gpus):
            self._pairwise = partial(products.pairwise, torch.bmm)
        elif (
            compute.gpus
            and compute.fused
            and (fused := choice.distances(spec, device)) is not plain.pairwise
        ):
            self._pairwise = lambda comparator, q, c: fused(comparator, q.float(), c.float())
        if compute.gpus:
            self.block_scale = _WIDER_ON_A_GPU
            rows = located(tables[ENTITIES], np.empty(0, np.int64)).table
            if not compute.mix_cpu_gpu and 2 * rows.nbytes < device.free_bytes():
                self._held = upload(rows, device.zeros(*rows.shape), device)

    def prepare(self, side: Side, anchors: Ids, relations: Ids) -> Prepared:
        spec, send = self._spec, self._device.send
        side, relations = spec.directed(side, relations, len(self._tables[RELATIONS]))
        matrix = self._rows(PROJECTIONS, relations[:1])[0] if spec.projected else None

        def seen(rows: Tensor) -> Tensor:
            return rows if matrix is None else plain.project(rows, matrix)

        operands = [seen(self._rows(ENTITIES, anchors))]
        if spec.model.has_matrices:  # a matrix is not copied for each query
            bounds = runs(relations)
            groups = zip(operands[0].split(np.diff(bounds).tolist()), bounds[:-1], strict=True)
            rows = ((own, self._rows(RELATIONS, relations[k : k + 1])[0]) for own, k in groups)
            operands = [torch.cat([plain.query(spec, *each, side) for each in rows])]
        else:
            operands.append(self._rows(RELATIONS, relations))
            operands = operands if spec.own else [plain.query(spec, operands[0], operands[1], side)]

        def block(rows: Tensor) -> Tensor:
            rows, is_whole = seen(rows), self._pairwise is not plain.pairwise
            size = len(anchors) if is_whole else max(1, _GAPS_AT_ONCE // rows.numel())
            parts = zip(*(each.split(size) for each in operands), strict=True)
            if spec.own:
                return torch.cat([plain.scored(spec, a, r, rows, side) for a, r in parts]).float()
            found = [self._pairwise(spec.comparator, q[None], rows[None])[0] for (q,) in parts]
            return plain.bounded(spec, torch.cat(found) if len(found) > 1 else found[0]).float()

        def scores(candidates: Ids | None) -> Floats:
            ids = np.arange(self.entities) if candidates is None else candidates
            return block(self._rows(ENTITIES, ids)).cpu().numpy()

        def count(own: Block, queries: Ids, thresholds: Floats) -> Ids:
            if self._held is None:
                found = block(self._rows(ENTITIES, own.candidates))
            else:
                places = located(self._tables[ENTITIES], own.candidates).ids
                found = block(self._held[send(places)].double())
            is_finite = found.isfinite().all()
            found = found.contiguous()
            masked = send(own.masked[0] * len(own.candidates) + own.masked[1])
            found.view(-1).index_fill_(0, masked, -torch.inf)
            reaches = found[send(queries)] >= send(thresholds)[..., None]
            itself = reaches[:, send(np.arange(len(queries))), send(own.own)] & send(own.own >= 0)
            # This waits, so the copies of a large table do not pile up in pinned memory.
            require(bool(is_finite), NOT_FINITE)
            return (reaches.sum(2) - itself.long()).cpu().numpy()

        prepared = Prepared(scores)
        prepared.count = count
        return prepared

    def _rows(self, table: str, ids: Ids) -> Tensor:
        rows = self._device.send(self._tables[table][ids])
        return rows if self._spec.own else rows.double()  # a user's function was trained on float32
