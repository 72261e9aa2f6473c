"""The link head: a row for each entity and relation, under one of the score models."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

from kgtrain.config.cost import RunFacts
from kgtrain.config.options import ComputeSettings, ModelSettings, RerankSettings
from kgtrain.config.recipes import Plan
from kgtrain.config.sections import Section
from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, RELATIONS, ScoreSpec, TableSpec
from kgtrain.config.weights import BUFFERS, WEIGHTS
from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.score_models import BY_NAME
from kgtrain.core.score_models.parts import ScoreModel
from kgtrain.heads.base import Arrays, Found, Head, Inputs, Shapes, Values, Worker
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
_SHARE_OF_MODULE_RATE = 0.05
_SUITS: dict[str, Callable[[ScoreModel], bool]] = {
    "regularizer N3": lambda score: score.is_product,
    "regularizer DURA": lambda score: score.is_product and not score.is_one_way,
    "relation_prediction": lambda score: score.is_linear,
    "gradient_samples": lambda score: score.is_product,
}


class LinkHead(Head):
    name, vectors, has_embeddings = "link", (ENTITIES, RELATIONS), True
    section: type[Section] | None = RerankSettings
    shown = "model_name", "hidden_dim", "batch_size", "neg_sample_size", "optimizer", "lr"
    support_width = 0  # as in its `Objective`

    def check(self, settings: Settings) -> None:
        score, loss, batch = settings.model.score, settings.loss, settings.batch
        for flag, is_given in [
            (f"regularizer {loss.regularizer}", loss.regularizer != "Lp"),
            ("relation_prediction", loss.relation_prediction),
            ("gradient_samples", loss.gradient_samples),
        ]:
            if is_given and not _SUITS[flag](score):
                models = ", ".join(name for name, each in BY_NAME.items() if _SUITS[flag](each))
                raise KgtrainError(f"--{flag} suits {models}, not {settings.model.model_name}")
        require(
            batch.triples > 1 or not score.module,
            f"{score.name} normalises by the batch, so --batch_size must be 2 or more",
        )
        require(
            settings.train.lr > 0 or not settings.model.has_weights,
            "a module's rate follows --lr as that decays, so --lr must be above 0",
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
        if WEIGHTS in earlier.tables:
            weights = np.sqrt(np.mean(np.square(earlier.arrays[WEIGHTS], dtype=float)))
            values["module_lr"] = float(f"{_SHARE_OF_MODULE_RATE * weights:.2g}")
        return values | ({} if earlier.reranker is None else {"rerank": True})

    def tables(self, settings: Settings, entities: int, relations: int) -> dict[str, TableSpec]:
        return ScoreSpec.of(settings.model).tables(entities, relations, settings.train.init_size)

    def rows_pulled(self, settings: Settings, tables: Mapping[str, TableSpec]) -> int:
        from kgtrain.heads.link.loss import NEGATIVES, gradient_blocks

        return gradient_blocks(tables, settings, self.support_width)[NEGATIVES].capacity

    def arrays(self, settings: Settings, entities: int, relations: int, inputs: Inputs) -> Shapes:
        shapes = ScoreSpec.of(settings.model).module_shapes
        return {BUFFERS: shapes[BUFFERS]} if BUFFERS in shapes else {}

    def initialise(self, settings: Settings, values: Arrays) -> None:
        if (spec := ScoreSpec.of(settings.model)).layout:
            from kgtrain.heads.link.modules import first_values

            for name, first in first_values(spec, settings.compute.seed).items():
                values[name][:] = first

    def grow(self, values: Arrays, earlier: StoredModel, graph: Graph) -> None:
        from kgtrain.heads.link.new_rows import start_rows

        start_rows(ScoreSpec.of(earlier.settings), values, earlier.arrays, graph, earlier.graph)

    def steps(self, worker: Worker) -> Steps:
        from kgtrain.heads.link.steps import link_steps

        return link_steps(worker, self._objective(worker))

    def probe(self, worker: Worker) -> Probe:
        from kgtrain.data.edges import ArrayEdgeSampler
        from kgtrain.heads.link.steps import LinkProbe, buffers_of

        parts = ArrayEdgeSampler(*worker.edges), worker.domains, self.name, self._objective(worker)
        tables = worker.tables.tables  # type: ignore[attr-defined]
        return LinkProbe(worker.settings, tables, *parts, buffers_of(worker))

    def _objective(self, worker: Worker) -> Objective:
        from kgtrain.heads.link.steps import LINKS

        return LINKS

    def title(self, model: ModelSettings) -> str:
        return model.model_name

    def shapes(self, model: ModelSettings, entities: int, relations: int, found: Found) -> Shapes:
        tables = (spec := ScoreSpec.of(model)).tables(entities, relations)
        return {
            **{name: (own.rows, own.width) for name, own in tables.items()},
            **spec.module_shapes,
        }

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
