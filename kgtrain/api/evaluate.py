"""Ranking and classifying held-out triples with a trained model."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

from kgtrain.api.predict import with_memory
from kgtrain.config.custom import CUSTOM
from kgtrain.config.options import ComputeSettings, EvalSettings
from kgtrain.config.recipes import workers_for
from kgtrain.core.arrays import Triples
from kgtrain.core.errors import KgtrainError, log, require, warn
from kgtrain.data.domains import Domains
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import HeldOut, among
from kgtrain.data.loading import triples_of, with_descriptions
from kgtrain.data.reading import DESCRIBING, Reading
from kgtrain.data.sources import negatives_file
from kgtrain.inference.baselines import MOST_TRIPLES
from kgtrain.inference.classification import Judged, classify
from kgtrain.inference.interpolation import Remembering
from kgtrain.inference.memory_ranks import comparison, mixed_ranks
from kgtrain.inference.metrics import report
from kgtrain.inference.model import StoredModel
from kgtrain.inference.ranking import rank
from kgtrain.inference.scope import Scope, protocol_of
from kgtrain.inference.source import Source
from kgtrain.training.trainer import note_loss

_FEW = 0.05


@dataclass(frozen=True)
class Evaluation:
    model: StoredModel
    source: Any  # DATA, or None for the splits that the model has
    reading: Reading
    split: str
    has_baselines: bool
    false_triples: Any
    valid_false_triples: Any
    memory: Path | None = None
    memory_weight: Any = None

    def report(self, typed: Mapping[str, Any]) -> dict[str, Any]:

        model, split = self.model, self.split
        settings, compute = self._settings(typed)
        data = None if self.source is None else triples_of(self.source, self.reading, split)
        if data is None and self.false_triples is None:
            used = {"encoding": None} if settings.eval_candidates else {}
            replace(self.reading, **used).note_formless("the triples that are kept with the model")
        triples, known = model.questions(split, data)
        train = self._kept("train", data)
        scope = self._scope(settings, data, train)
        scope.require_some(triples, split)
        mixture = self._mixture(data)
        held = self._held_out(scope.within(triples), train, mixture)
        classes = self._classified(triples := held.triples, data, scope)
        if mixture:
            self._doubt(mixture, triples, bool(classes))
            known += mixture.recall.facts
        ranked = rank(model, split, triples, known, settings, compute, scope, self._taught(train))
        ranks, start = ranked.ranks, perf_counter()
        if mixture and mixture.mix.weight:
            ranks = mixed_ranks(mixture, ranked.triples, known, settings, compute, scope)
        seconds = ranked.result.seconds + perf_counter() - start
        is_file = isinstance(self.source, str | os.PathLike) and Path(self.source).is_file()
        log.info(f"Ranked {self.source if is_file else f'the {split} split'} in {seconds:.1f} s:")
        found = report(ranks, ranked.baselines, ranked.triples[:, 1], model.graph.relations)
        protocol = protocol_of(settings, model.graph, scope, triples)
        found |= {"split": split, "protocol": protocol, "left_out": held.left_out}
        if mixture:
            found["memory"] = comparison(mixture, ranked.triples, ranks, ranked.ranks)
        note_loss(
            found["MRR"], {name: own["MRR"] for name, own in found["baselines"].items()}, split
        )
        return found | ({"classification": classes} if classes else {})

    def _held_out(
        self, triples: Triples, train: Triples | None, mixture: Remembering | None
    ) -> HeldOut:
        """Only the training split itself is ranked with triples that were trained on."""
        graph = self.model.graph
        if self.split == "train":
            return HeldOut.of(graph, triples)
        trained = graph.trained or ([] if train is None else [train])
        held = HeldOut.of(graph, triples, *trained, *(mixture.recall.trained if mixture else ()))
        learner = f"the model or its {mixture.recall.kind}" if mixture else "the model"
        require(
            len(held.triples) > 0,
            f"{learner} was trained on all {held.trained_on:,} triples to rank: give held-out "
            "ones, or rank these with --split train",
        )
        return held

    def _mixture(self, data: Graph | None) -> Remembering | None:
        base = Source(self.model, None if self.model.graph.splits or not self.memory else data)
        source = with_memory(base, self.memory, self.memory_weight)
        return source if isinstance(source, Remembering) else None

    @staticmethod
    def _doubt(source: Remembering, triples: Triples, classifies: bool) -> None:
        if source.gain is not None and among(source.graph, triples, source.unseen).mean() > _FEW:
            log.warning("the mix is fitted on some of these very triples, which flatters it")
        if classifies:
            log.warning("--memory has no effect on classification")

    def _settings(self, typed: Mapping[str, Any]) -> tuple[EvalSettings, ComputeSettings]:
        typed, implied = workers_for(typed), {}
        if self.model.trained_with.get("typed_eval") and "typed_eval" not in typed:
            log.info(
                "Ranking is by type, as in the model's run; --no_typed_eval ranks all entities."
            )
            implied["typed_eval"] = True
        settings, compute = EvalSettings.pick(typed | implied), ComputeSettings.pick(typed)
        warn(settings.unused_flags(typed) + compute.unused_in_ranking(typed))
        if self.model.settings.model_name == CUSTOM:
            require(not compute.gpus, "a score function of your own runs on the CPU: drop --gpu")
        return settings, compute

    def _kept(self, split: str, data: Graph | None) -> Triples | None:
        """The model's own split, or else DATA's."""
        graph = self.model.graph
        if split not in graph.splits and data and split in data.splits:
            return data.renumbered(split, graph, strict=False)
        return graph.splits.get(split)

    def _scope(self, settings: EvalSettings, data: Graph | None, train: Triples | None) -> Scope:

        graph, domains = self.model.graph, None
        if settings.typed_eval:
            graph = with_descriptions(graph.described_by(data) if data else graph, self.reading)
            if train is None:
                raise KgtrainError("--typed_eval needs training triples: give DATA that has them")
            domains = Domains.of(graph, train, "--typed_eval")
        else:
            self.reading.note_unused(DESCRIBING, "ranking without --typed_eval")
        return Scope.of(graph, settings, domains, says=True)

    def _taught(self, train: Triples | None) -> Triples | None:
        """What the baselines go by, if there are to be any."""

        if self.has_baselines and train is not None and 0 < len(train) <= MOST_TRIPLES:
            return train
        if self.has_baselines:
            log.warning(f"there are no baselines: they take 1 to {MOST_TRIPLES:,} training triples")
        return None

    def _classified(
        self, triples: Triples, data: Graph | None, scope: Scope
    ) -> dict[str, Any] | None:

        def judged(true: Triples | None, false: Any) -> Judged | None:
            if true is None or false is None:
                return None
            false = triples_of(false, self.reading, "test").renumbered("test", graph, strict=True)
            both = [scope.within(true), scope.within(false)]
            return Judged.of(self.model.links(), *both) if all(map(len, both)) else None

        graph, (false, valid_false) = self.model.graph, self._false_sources()
        if false is None:
            require(self.valid_false_triples is None, "--valid_false_triples needs --false_triples")
            return None
        if not (asked := judged(triples, false)):
            log.warning("no false triple is of the question that is asked, so none is classified")
            return None
        if not (valid := judged(self._kept("valid", data), valid_false)):
            log.warning("accuracy and F1 need thresholds: a valid split, and --valid_false_triples")
        elif self.split == "valid":
            log.warning("the thresholds are fitted on these very triples, which flatters them")
        if (share := asked.unopposed) > _FEW:
            log.warning(
                f"{share:.0%} of the true triples are of relations that have no false ones, which "
                "flatters the figures: name the others in --eval_relations"
            )
        return classify(asked, valid)

    def _false_sources(self) -> Iterator[Any]:

        is_folder = isinstance(self.source, str | os.PathLike) and Path(self.source).is_dir()
        for split, named in [(self.split, self.false_triples), ("valid", self.valid_false_triples)]:
            yield negatives_file(Path(self.source), split) if named is None and is_folder else named
