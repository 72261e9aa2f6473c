"""A fitted reranker, and the file that a model keeps it in: arrays in a zip, and no pickle."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from kgtrain.core.arrays import Floats, Triples, blocks_of
from kgtrain.core.errors import require
from kgtrain.core.files import reading
from kgtrain.data.domains import Domains
from kgtrain.heads.rules.evidence import Evidence
from kgtrain.heads.rules.graph import RuleGraph
from kgtrain.heads.rules.mining import BUDGET, LONGEST, Rules
from kgtrain.inference.model import RERANKER, StoredModel
from kgtrain.inference.reranker.network import Network
from kgtrain.inference.reranker.shortlists import Frequency, Shortlister

_KEPT_BY_SCORES, _KEPT_BY_FREQUENCY = 56, 24  # of a shortlist
_MOST_DIRECTIONS, _MOST_BYTES, _ROWS_MEASURED = 128, 1 << 29, 1 << 14


@dataclass(frozen=True)
class Reranker:
    rules: Rules
    projections: Sequence[Floats]  # of each table of entities, or none to go by the graph alone
    network: Network | None = None  # unless it gained nothing

    def shortlister(
        self, model: StoredModel, graph: RuleGraph, domains: Domains | None
    ) -> Shortlister:
        evidence = Evidence(graph, self.rules)
        if not self.projections:
            return Shortlister(evidence, [Frequency(graph)], [], _KEPT_BY_FREQUENCY, domains)
        scorer, directions = model.scorer(), [*map(_directions, _vectors(model), self.projections)]
        return Shortlister(
            evidence, [scorer, *scorer.others()], directions, _KEPT_BY_SCORES, domains
        )

    def to_bytes(self) -> np.ndarray:
        arrays = {each.name: getattr(self.rules, each.name) for each in fields(Rules)}
        arrays |= {f"projection_{k}": each for k, each in enumerate(self.projections)}
        arrays |= self.network.arrays() if self.network else {}
        np.savez(file := io.BytesIO(), **arrays)
        return np.frombuffer(file.getvalue(), np.uint8)

    @classmethod
    def of(cls, model: StoredModel) -> "Reranker":
        """The one that it keeps. Kernels check no bounds, so all that they rely on is checked."""
        with reading(f"the model's {RERANKER}"):
            try:
                with np.load(io.BytesIO(model.reranker), allow_pickle=False) as file:
                    found: dict[str, Any] = dict(file)
            except zipfile.BadZipFile as error:
                raise ValueError(f"it is damaged: {error}") from error
            relations, budgets = int(found["relations"]), found["budgets"].astype(np.int64).ravel()
            keys, counts, typed = (found[n].astype(np.int64) for n in ("keys", "counts", "typed"))
            shares = found["shares"].astype(np.float32).reshape(len(typed), len(typed))
            rules = Rules(relations, budgets, keys, counts.reshape(-1, 3), typed, shares)
            is_sound = 0 < rules.longest <= LONGEST and 0 < min(budgets) <= max(budgets) <= BUDGET
            is_sound &= len(rules.counts) == len(keys) and bool(
                (np.diff(keys, prepend=-1) > 0).all()
            )
            require(is_sound and rules.relations == len(model.graph.relations), "it is another's")
            projections = [
                found[f"projection_{k}"].astype(np.float32).reshape(vectors.shape[1], -1)
                for k, vectors in enumerate(_vectors(model) if "projection_0" in found else ())
            ]
            network = Network.of_arrays(found) if "members" in found else None
        return cls(rules, projections, network)


def graph_of(model: StoredModel, parts: Sequence[Triples]) -> RuleGraph:
    return RuleGraph(parts, len(model.graph.entities), len(model.graph.relations))


def projections_of(model: StoredModel, graph: RuleGraph) -> list[Floats]:
    """To the principal components, in which likeness is quick to measure."""
    trained, found = np.flatnonzero(np.diff(graph.starts)), []
    for vectors in _vectors(model):
        rows = vectors[trained[:: 1 + len(trained) // _ROWS_MEASURED]]
        count = min(_MOST_DIRECTIONS, max(_MOST_BYTES // len(vectors), 16))
        found.append(np.ascontiguousarray(np.linalg.eigh(rows.T @ rows)[1][:, -count:]))
    return found


def _vectors(model: StoredModel) -> list[Floats]:
    return [model.arrays[head.vectors[0]] for head in model.settings.heads if head.vectors]


def _directions(vectors: Floats, projection: Floats) -> np.ndarray:
    """Unit vectors times 127, as int8."""
    found = np.empty((len(vectors), projection.shape[1]), np.int8)
    for start, out in enumerate(blocks_of(found, _ROWS_MEASURED)):
        rows = vectors[start * _ROWS_MEASURED :][: len(out)] @ projection
        out[:] = (rows * (127 / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-20))).round()
    return found
