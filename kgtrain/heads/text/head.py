"""The retrieval head: an encoder of texts, and a small network that a relation modulates."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from kgtrain.config.cost import RunFacts
from kgtrain.config.options import ComputeSettings, ModelSettings
from kgtrain.config.reading import TEXTS
from kgtrain.config.recipes import Plan, require_unchanged
from kgtrain.config.settings import Settings
from kgtrain.heads.base import Arrays, Folders, Found, Head, Inputs, Shapes, Sources, Values, Worker
from kgtrain.heads.text import recipe as auto
from kgtrain.heads.text.recipe import ENCODERS, TextSettings

if TYPE_CHECKING:
    import pyarrow as pa

    from kgtrain.core.scorer import Scorer
    from kgtrain.data.graph import Graph
    from kgtrain.heads.steps import Probe, Steps
    from kgtrain.inference.model import StoredModel

_INHERITED = "encoder", "max_tokens", "head_dropout", "fine_tune", "separate_encoders"


class RetrievalHead(Head):
    name, section, sources, passes = "retrieval", TextSettings, TEXTS, 1
    shown = "batch_size", "neg_sample_size", "lr", "encoder", "fine_tune"
    vectors = "text_entities", "text_relations"
    is_inductive, needs_all_edges, is_whole_in_checkpoints = True, True, False

    def chosen(self) -> Collection[str]:
        return auto.CHOSEN

    def plan(self, recipe: str, given: Values, facts: RunFacts) -> Plan:
        return Plan(auto.alone(given, facts))

    def beside(self, settings: Settings, given: Values, facts: RunFacts) -> Settings:
        return auto.beside(settings, given, facts)

    def apart(self, trained_with: Values) -> Values:
        names = "batch_size", "neg_sample_size", "lr"
        own = {name: trained_with[f"retrieval_{name}"] for name in names}
        return own | {"chunk_size": 0, "typed_negatives": False}

    def inherited(self, earlier: StoredModel, given: Values) -> Values:
        then = vars(TextSettings.pick(earlier.trained_with))
        fixed = ["encoder", *["fine_tune", "separate_encoders"] * (len(earlier.folders) > 1)]
        require_unchanged({name: then[name] for name in fixed}, given)
        values = {name: then[name] for name in _INHERITED} | {"warmup_steps": 0}
        # Beside another head, --typed_negatives is that one's.
        if len(given["objective"]) == len(earlier.trained_with.get("objective", ())) == 1:
            values["typed_negatives"] = earlier.trained_with.get("typed_negatives", False)
        return values

    def check_sources(self, is_used: bool, given: Collection[str]) -> None:
        super().check_sources(is_used, given)
        if is_used:
            from kgtrain.heads.text.encoder import library

            library()

    def prepare(self, graph: Graph, settings: Settings, sources: Sources) -> tuple[Graph, Inputs]:
        from kgtrain.heads.text.encoder import read_corpus

        return graph, read_corpus(graph, settings.of(TextSettings), sources)

    def arrays(self, settings: Settings, entities: int, relations: int, inputs: Inputs) -> Shapes:
        from kgtrain.heads.text.steps import array_shapes

        return array_shapes(entities, relations, inputs, settings.of(TextSettings).tuned)

    def states(self, settings: Settings, arrays: Shapes) -> Shapes:
        from kgtrain.heads.text.steps import state_shapes

        return state_shapes(arrays, settings.of(TextSettings).tuned)

    def initialise(self, settings: Settings, values: Arrays) -> None:
        from kgtrain.heads.text.network import randomise

        randomise(values, settings.compute.seed)

    def grow(self, values: Arrays, earlier: StoredModel, graph: Graph) -> None:
        from kgtrain.heads.text.network import take_weights

        take_weights(values, earlier.arrays)

    def step_bytes(self, settings: Settings, entities: int, inputs: Inputs) -> tuple[int, str]:
        remedy = "lower its batch size or its negatives"
        remedy += ", or give --encode_chunk_size 32" * settings.of(TextSettings).fine_tune
        return auto.step_bytes(settings, entities, inputs), remedy

    def steps(self, worker: Worker) -> Steps:
        from kgtrain.heads.text.steps import RetrievalSteps

        return RetrievalSteps(worker)

    def probe(self, worker: Worker) -> Probe:
        from kgtrain.heads.text.steps import TextProbe

        return TextProbe(worker)

    def shapes(self, model: ModelSettings, entities: int, relations: int, found: Found) -> Shapes:
        from kgtrain.heads.text.network import VECTORS, shapes

        return shapes(entities, relations, found(VECTORS)[-1])

    def folders(self, trained_with: Values) -> Sequence[str]:
        return ENCODERS[: max(1, TextSettings.pick(trained_with).tuned)]

    def files(self, settings: Settings, values: Arrays, inputs: Inputs) -> Folders:
        from kgtrain.heads.text.encoder import Corpus

        found = Corpus(inputs).trained_files(values, settings.of(TextSettings).tuned)
        return dict(zip(ENCODERS, found, strict=False))

    def scorer(
        self, model: ModelSettings, arrays: Arrays, compute: ComputeSettings | None
    ) -> Scorer:
        from kgtrain.heads.text.network import TextScorer

        return TextScorer(arrays, compute)

    def embed(self, model: StoredModel, texts: pa.Array) -> Iterator[Arrays]:
        from kgtrain.heads.text.encoder import embedded

        most = TextSettings.pick(model.trained_with).max_tokens
        return embedded([*model.folders.values()], model.arrays, texts, most)


RETRIEVAL = RetrievalHead()
