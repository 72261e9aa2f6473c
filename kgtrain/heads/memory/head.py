"""The memory decoder: a link head whose softmax also follows a memory's targets."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kgtrain.config.cost import RunFacts
from kgtrain.config.options import MOST_TARGETS, SUPPORT_WIDTH, ModelSettings
from kgtrain.config.recipes import Plan
from kgtrain.config.sections import Section, option
from kgtrain.config.settings import Settings
from kgtrain.core.errors import require
from kgtrain.heads.base import Inputs, Sources, Values, Worker
from kgtrain.heads.link import recipe as auto
from kgtrain.heads.link.head import LinkHead

if TYPE_CHECKING:
    from kgtrain.data.graph import Graph
    from kgtrain.heads.link.steps import Objective
    from kgtrain.inference.model import StoredModel

_MODELS = "ComplEx", "DistMult"
# Rows are narrow. A step teaches dozens of answers for each triple, so it soon has them all.
_SIZES = [size._replace(width=min(size.width, 256)) for size in auto.SIZES if size.epochs <= 12]


@dataclass(frozen=True, kw_only=True)
class DecoderSettings(Section):
    """The memory decoder"""

    distillation: float = option(
        0.5, "share of the loss that follows the memory, and not the triple", least=0, most=1
    )


class DecoderHead(LinkHead):
    name, section, sources, targets = "memory", DecoderSettings, ("memory",), MOST_TARGETS
    support_width = SUPPORT_WIDTH

    def check_model(self, model: ModelSettings) -> None:
        require(len(model.objective) == 1, "--objective memory takes no other head beside it")
        name = model.model_name
        require(name in _MODELS, f"a decoder is {' or '.join(_MODELS)}, not {name}")

    def check(self, settings: Settings) -> None:
        super().check(settings)
        softmax = settings.loss.softmax
        require(softmax, "a decoder learns distributions: it needs --loss_genre Softmax")

    def unused(self, settings: Settings) -> dict[str, str]:
        why = "on a decoder's steps: use --num_proc"
        return {} if settings.compute.gpus else {"num_thread": why}

    def plan(self, recipe: str, given: Values, facts: RunFacts) -> Plan:
        if recipe == "auto":
            return auto.plan(given, facts, _SIZES)
        return auto.defaults({"model_name": _MODELS[0], "loss_genre": "Softmax", **given}, facts)

    def inherited(self, earlier: StoredModel, given: Values) -> Values:
        own = vars(DecoderSettings.pick(earlier.trained_with))
        return {**super().inherited(earlier, given), **own}

    def check_sources(self, is_used: bool, given: Collection[str]) -> None:
        if is_used:
            require(bool(given), "the memory head learns from a memory: name one with --memory")
        else:
            require(not given, "--memory is for the memory head: add --objective memory")

    def in_own_ids(self, graph: Graph, sources: Sources) -> Graph:
        from kgtrain.heads.memory.folder import in_memorys_ids

        return in_memorys_ids(graph, sources.given["memory"])

    def prepare(self, graph: Graph, settings: Settings, sources: Sources) -> tuple[Graph, Inputs]:
        from kgtrain.heads.memory.folder import with_targets

        return with_targets(graph, sources.given["memory"])

    def title(self, model: ModelSettings) -> str:
        return self.name

    def _objective(self, worker: Worker) -> Objective:
        from kgtrain.data.targets import Targets
        from kgtrain.heads.memory.decoder import Distillation

        (targets := Targets(worker.inputs)).check()
        return Distillation(targets, worker.settings.of(DecoderSettings).distillation)


DECODER = DecoderHead()
