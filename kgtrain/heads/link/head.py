"""The link head: a row for each entity and relation, under one of the score models."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from kgtrain.config.cost import RunFacts
from kgtrain.config.options import ComputeSettings, ModelSettings, RerankSettings
from kgtrain.config.recipes import Plan
from kgtrain.config.sections import Section
from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, RELATIONS, ScoreSpec, TableSpec
from kgtrain.core.errors import require
from kgtrain.core.score_models import PRODUCTS, VECTOR_PRODUCTS
from kgtrain.heads.base import Arrays, Found, Head, Shapes, Values, Worker
from kgtrain.heads.link import recipe as auto

if TYPE_CHECKING:
    from kgtrain.core.scorer import Scorer
    from kgtrain.data.graph import Graph
    from kgtrain.heads.link.steps import Objective
    from kgtrain.heads.steps import Probe, Steps
    from kgtrain.inference.model import StoredModel

_ROWS_MEASURED = 1000
# Adagrad starts with no history, so its first step moves every float by the whole rate.
_RATE_BY_SCALE = 0.5


class LinkHead(Head):
    name, vectors, has_embeddings = "link", (ENTITIES, RELATIONS), True
    section: type[Section] | None = RerankSettings
    shown = "model_name", "hidden_dim", "batch_size", "neg_sample_size", "optimizer", "lr"
    support_width = 0  # as in its `Objective`

    def check(self, settings: Settings) -> None:
        name, loss, batch = settings.model.model_name, settings.loss, settings.batch
        for flag, is_given, models in [
            (f"regularizer {loss.regularizer}", loss.regularizer != "Lp", PRODUCTS),
            ("relation_prediction", loss.relation_prediction, VECTOR_PRODUCTS),
            ("gradient_samples", loss.gradient_samples, PRODUCTS),
        ]:
            require(
                not is_given or name in models, f"--{flag} suits {', '.join(models)}, not {name}"
            )
        require(
            batch.neg_sample_size != 0 or (batch.neg_deg_sample and batch.chunk > 1),
            "--neg_sample_size 0 leaves no negatives: add --neg_deg_sample, in chunks of 2 or more",
        )
        require(
            batch.neg_sample_size >= 0 or loss.softmax,
            "--neg_sample_size -1 needs --loss_genre Softmax",
        )

    def chosen(self) -> Collection[str]:
        return auto.chosen()

    def plan(self, recipe: str, given: Values, facts: RunFacts) -> Plan:
        return (auto.plan_reranked if recipe == "auto" else auto.defaults)(given, facts)

    def apart(self, trained_with: Values) -> Values:
        return {"lr": trained_with["lr"] * trained_with["link_weight"]}

    def inherited(self, earlier: StoredModel, given: Values) -> Values:
        import numpy as np

        rows = earlier.arrays[ENTITIES]
        sample = rows[:: max(1, len(rows) // _ROWS_MEASURED)]
        scale = float(np.sqrt(np.mean(np.square(sample, dtype=float))))
        require(math.isfinite(scale), "the model of --init_from holds values that are not finite")
        rate = float(f"{_RATE_BY_SCALE * scale:.2g}")
        values = auto.inherited(earlier.settings, earlier.trained_with, given) | {"lr": rate}
        return values | ({} if earlier.reranker is None else {"rerank": True})

    def tables(self, settings: Settings, entities: int, relations: int) -> dict[str, TableSpec]:
        return ScoreSpec.of(settings.model).tables(entities, relations, settings.train.init_size)

    def rows_pulled(self, settings: Settings, tables: Mapping[str, TableSpec]) -> int:
        from kgtrain.heads.link.loss import NEGATIVES, gradient_blocks

        return gradient_blocks(tables, settings, self.support_width)[NEGATIVES].capacity

    def grow(self, values: Arrays, earlier: StoredModel, graph: Graph) -> None:
        from kgtrain.heads.link.new_rows import start_rows

        start_rows(ScoreSpec.of(earlier.settings), values, earlier.arrays, graph, earlier.graph)

    def steps(self, worker: Worker) -> Steps:
        from kgtrain.heads.link.steps import link_steps

        return link_steps(worker, self._objective(worker))

    def probe(self, worker: Worker) -> Probe:
        from kgtrain.data.edges import ArrayEdgeSampler
        from kgtrain.heads.link.steps import LinkProbe

        parts = ArrayEdgeSampler(*worker.edges), worker.domains, self.name, self._objective(worker)
        return LinkProbe(worker.settings, worker.tables.tables, *parts)  # type: ignore[attr-defined]

    def _objective(self, worker: Worker) -> Objective:
        from kgtrain.heads.link.steps import LINKS

        return LINKS

    def title(self, model: ModelSettings) -> str:
        return model.model_name

    def shapes(self, model: ModelSettings, entities: int, relations: int, found: Found) -> Shapes:
        specs = ScoreSpec.of(model).tables(entities, relations)
        return {name: (spec.rows, spec.width) for name, spec in specs.items()}

    def scorer(
        self, model: ModelSettings, arrays: Arrays, compute: ComputeSettings | None
    ) -> Scorer:
        from kgtrain.heads.link.scorer import LinkScorer

        spec = ScoreSpec.of(model)
        if compute is None:
            return LinkScorer(spec, arrays)
        if compute.gpus or not compute.for_score(spec.model).fused:
            from kgtrain.heads.link.device_scorer import TensorScorer

            return TensorScorer(spec, arrays, compute)
        from kgtrain.heads.link.fused_scorer import FusedScorer

        return FusedScorer(spec, arrays)


LINK = LinkHead()
