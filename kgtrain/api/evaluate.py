"""Ranking and classifying held-out triples with a trained model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from kgtrain.api.predict import on_other_graph, with_memory
from kgtrain.config.options import ComputeSettings, EvalSettings
from kgtrain.config.reading import DESCRIBING, NAMES, Reading
from kgtrain.config.recipes import workers_for
from kgtrain.core import atomic
from kgtrain.core.arrays import SIDES, Ids, Triples
from kgtrain.core.errors import KgtrainError, log, require, warn
from kgtrain.core.scorer import Scorer
from kgtrain.core.terminal import for_tsv
from kgtrain.data.domains import Domains
from kgtrain.data.graph import Graph, places_of
from kgtrain.data.holdout import HeldOut, among
from kgtrain.data.loading import triples_of, with_descriptions
from kgtrain.data.negatives import read_negatives
from kgtrain.data.sources import with_other_files
from kgtrain.inference.baselines import MOST_TRIPLES
from kgtrain.inference.context import Context
from kgtrain.inference.evaluator import Ranking
from kgtrain.inference.interpolation import MemoryContext
from kgtrain.inference.metrics import Judged, classify, metrics_of, report
from kgtrain.inference.mixtures import Ensemble
from kgtrain.inference.model import StoredModel
from kgtrain.inference.ranking import is_sampled, note_loss, rank_against, rank_model, rank_reranked
from kgtrain.inference.scope import Scope, protocol_of
from kgtrain.inference.shortlists import Component

_FEW = 0.05
_RANKS_HEADER = "head\trelation\ttail\tside\trank\n"
_WITH_NEGATIVES = "eval_side", "eval_relations"


class Evaluated(NamedTuple):
    report: dict[str, Any]
    graph: Graph
    triples: Triples
    ranks: Any  # (2, n), with 0 for what was not asked
    baselines: dict[str, Ids]

    def write_ranks(self, path: Path) -> None:
        names = self.graph.entities, self.graph.relations, self.graph.entities
        columns = (
            own.take(ids).to_pylist() for own, ids in zip(names, self.triples.T, strict=True)
        )
        with atomic.new_file(path) as new, open(new, "w", encoding="utf-8", newline="") as file:
            file.write(_RANKS_HEADER)
            for *triple, ranks in zip(*columns, self.ranks.T.tolist(), strict=True):
                start = "\t".join(map(for_tsv, triple))
                asked = ((side, rank) for side, rank in zip(SIDES, ranks, strict=True) if rank)
                file.writelines(f"{start}\t{side}\t{rank:.15g}\n" for side, rank in asked)


def _require_place(ranks: Path) -> None:
    require(not ranks.is_dir(), f"{ranks} is a folder: --ranks names the file to write")
    require(ranks.absolute().parent.is_dir(), f"there is no folder {ranks.parent} for --ranks")
    if ranks.is_file() and not atomic.is_stream(ranks):
        with open(ranks, "rb") as file:
            is_ours = file.read(len(_RANKS_HEADER)) in (b"", _RANKS_HEADER.encode())
        require(is_ours, f"{ranks} exists, and holds no ranks: choose another file for --ranks")


@dataclass(frozen=True)
class Evaluation:
    """The fields are named as the flags of `kgtrain eval` are."""

    models: Sequence[StoredModel]  # the first gives the ids, and any splits that DATA does not
    data: Any  # or None for the splits that the model has
    reading: Reading
    split: str
    baselines: bool
    false_triples: Any = None
    valid_false_triples: Any = None
    memory: Path | None = None
    memory_weight: Any = None
    rerank: bool = True
    graph: Any = None
    negatives: Any = None
    ranks: Path | None = None
    label: str = ""  # of the model, where it is one of several

    @property
    def model(self) -> StoredModel:
        return self.models[0]

    def report(self, typed: Mapping[str, Any]) -> dict[str, Any]:
        if self.ranks:
            _require_place(self.ranks)
        found = self.ranked(typed)
        if self.ranks:
            found.write_ranks(self.ranks)
        return found.report

    def ranked(self, typed: Mapping[str, Any]) -> Evaluated:
        if self.negatives is not None:
            require(self.data is None, "--negatives has the triples to rank: drop it, or DATA")
            self.reading.note_unused(NAMES, "--negatives")
            return self._against_negatives(read_negatives(self.negatives, self.split), typed)
        if self.graph is not None:
            return self._on_graph(typed)
        model, split = self.model, self.split
        settings, compute = self._settings(typed)
        data = None if self.data is None else triples_of(self.data, self.reading, split)
        if data and split in data.negatives:
            return self._against_negatives(data, typed)
        if data is None and self.false_triples is None:
            used = {"encoding": None} if settings.eval_candidates else {}
            replace(self.reading, **used).note_formless("the triples that are kept with the model")
        triples, known = model.questions(split, data)
        train = self._kept("train", data)
        scope = self._scope(settings, data, train)
        scope.require_some(triples, split)
        first, *others = models = self._components(data, settings)
        held, scorer = self._held_out(scope.within(triples), train, models), first.ranker
        memory = first.context if isinstance(first.context, MemoryContext) else None
        if others:
            scorer = Ensemble([each.scorer for each in models], first.context.excluded)
        for other in others:
            known += map(other.back.triples, other.context.graph.splits.values())
        classes = self._classified(scorer, triples := held.triples, data, scope)
        self._warn_of(models, triples, bool(classes and memory))
        if memory:
            known += memory.retriever.facts
        ranking = Ranking(len(model.graph.entities), triples, known, settings, compute, scope)
        has_tables = bool(model.tables and not others)
        ranked = rank_model(
            model, ranking, self._for_baselines(train), None if has_tables else scorer
        )
        ranks, seconds = ranked.ranks, ranked.seconds
        if is_reranked := has_tables and first.context.reranks:
            start, is_said = perf_counter(), typed.keys() & {"num_proc", "num_thread"}
            threads = compute.num_proc * compute.num_thread if is_said else 0
            ranks = rank_reranked(memory.unmixed if memory else scorer, ranking, threads)
            seconds += perf_counter() - start
        unmixed = ranks
        if memory and memory.mix.weight and not others:
            mixed = rank_model(model, ranking, None, scorer)
            ranks, seconds = mixed.ranks, seconds + mixed.seconds
        is_file = isinstance(self.data, str | os.PathLike) and Path(self.data).is_file()
        self._say(self.data if is_file else f"the {split} split", seconds)
        found = report(ranks, ranked.baselines, ranked.triples[:, 1], model.graph.relations)
        protocol = protocol_of(settings, model.graph, scope, triples, is_held_out=split != "train")
        found |= {"split": split, "protocol": protocol, "left_out": held.left_out}
        if is_reranked:
            found["embeddings"] = metrics_of(ranked.ranks)
        if memory and not others:
            found["memory"] = memory.comparison(ranked.triples, ranks, unmixed)
        baselines = {name: own["MRR"] for name, own in found["baselines"].items()}
        note_loss(found["MRR"], baselines, split)
        found |= {"classification": classes} if classes else {}
        return Evaluated(found, model.graph, ranked.triples, ranks, ranked.baselines)

    def _against_negatives(self, data: Graph, typed: Mapping[str, Any]) -> Evaluated:
        model, graph, split = self.model, self.model.graph, self.split
        others = "false_triples", "valid_false_triples", "memory", "memory_weight", "graph"
        flags = [name for name in others if getattr(self, name) is not None]
        flags += typed.keys() & vars(EvalSettings()).keys() - {*_WITH_NEGATIVES}
        for flag in flags + ["together_with"] * (len(self.models) > 1):
            raise KgtrainError(f"--{flag} does not go with given negatives, as OGB's folders have")
        require(bool(model.tables), "a model of rules alone cannot rank given negatives")
        if model.reranker is not None and self.rerank:
            log.warning("the embeddings rank alone, since the reranker chooses among all entities")
        settings, compute = EvalSettings.pick(typed), ComputeSettings.pick(workers_for(typed))
        self._require_device(compute)
        triples, scope = data.renumbered(split, graph, strict=True), Scope.of(graph, settings, None)
        ids, negatives = places_of(data.entities, graph.entities).fill_null(-1).to_numpy(), {}
        for side, own in data.negatives[split].items():
            negatives[side] = own._replace(ids=(new := ids.astype(np.int32)[own.ids]))
            if new.min(initial=0) < 0:
                name = data.entities[own.ids[new.argmin()]].as_py()
                raise KgtrainError(
                    f"the model has no entity {name!r}, which is among the negatives"
                )
        start = perf_counter()
        ranks = rank_against(model, triples, negatives, scope.asks(triples), compute)
        require(bool(ranks.any()), "no triple that is asked for has any negatives")
        triples, ranks = triples[ranks.any(axis=0)], ranks[:, ranks.any(axis=0)]
        self._say(f"{len(triples):,} triples", perf_counter() - start)
        protocol = {"given_negatives": True, **protocol_of(settings, graph, scope, triples)}
        found = report(ranks, {}, triples[:, 1], graph.relations)
        found |= {"split": split, "protocol": protocol, "left_out": HeldOut(triples, 0, 0).left_out}
        return Evaluated(found, graph, triples, ranks, {})

    def _say(self, ranked: object, seconds: float) -> None:
        by, end = (f" by {self.label}", ".") if self.label else ("", ":")
        log.info(f"Ranked {ranked}{by} in {seconds:.1f} s{end}")

    def _on_graph(self, typed: Mapping[str, Any]) -> Evaluated:
        require(self.data is None, "give DATA or --graph, not both")
        require(self.split != "train", "--graph walks the training triples, so it cannot rank them")
        require(not ComputeSettings.pick(typed).gpus, "--graph is ranked on the CPU: drop --gpu")
        model = on_other_graph(self.models, self.graph, self.reading, self.rerank, self.memory)
        own, remedy = self.model.graph, ": hold some out with `kgtrain split`"
        count = len(model.graph.split(self.split, "ranking by --graph", remedy))
        asked, learned = model.graph.renumbered(self.split, own, strict=False), own.to_rank("valid")
        if (known := among(own, asked, learned, *own.trained).sum()) > _FEW * count:
            log.warning(f"the model has learned from {known:,} of these triples, which flatters it")
        reading = Reading(encoding=self.reading.encoding if "eval_candidates" in typed else None)
        if self.false_triples is not None:
            reading = replace(self.reading, **dict.fromkeys(DESCRIBING))
        return replace(self, models=[model], graph=None, reading=reading).ranked(typed)

    def _components(self, data: Graph | None, settings: EvalSettings) -> list[Component]:
        found, why = [], "has walked the training triples" * (self.split == "train")
        if is_sampled(settings, len(self.model.graph.entities)):
            why = why or "chooses among all entities, and not among a sample"
        has_any = any(model.tables and model.reranker is not None for model in self.models)
        if why and has_any and self.rerank:
            log.warning(f"the embeddings rank alone, since the reranker {why}")
        reranks = not self.model.tables or (self.rerank and not why)
        for model in self.models:
            model.settings.require_function()
            model.verify()
            needs_facts = not model.graph.splits and (self.memory or self.models[1:])
            context = Context(model, data if needs_facts else None, reranks=reranks)
            context = with_memory(context, self.memory, self.memory_weight)
            found.append(Component(context, self.model.graph, context.judged))
        return found

    def _held_out(
        self, triples: Triples, train: Triples | None, models: list[Component]
    ) -> HeldOut:
        """Only the training split itself is ranked with triples that were trained on."""
        graph, learner = self.model.graph, "a model" if self.models[1:] else "the model"
        if self.split == "train":
            return HeldOut.of(graph, triples)
        trained = graph.trained or ([] if train is None else [train])
        for other in models[1:]:
            trained += map(other.back.triples, (own := other.context.graph).trained)
            if "train" not in own.splits or own.has_unknown_ancestor:
                log.warning(
                    f"{other.context.model.folder or 'a model'} does not keep all that it was "
                    "trained on, so some of that may be ranked"
                )
        if isinstance(first := models[0].context, MemoryContext):
            trained += first.retriever.trained
            learner += f" or its {first.retriever.kind}"
        held = HeldOut.of(graph, triples, *trained)
        require(
            len(held.triples) > 0,
            f"{learner} was trained on all {held.trained_on:,} triples to rank: give held-out "
            "ones, or rank these with --split train",
        )
        return held

    @staticmethod
    def _warn_of(models: list[Component], triples: Triples, classifies: bool) -> None:
        """Each model's reranker and mix are fitted on that model's own validation split."""
        parts = {
            "reranker": [
                each for each in models if each.context.reranks and each.context.model.tables
            ],
            "mix": [each for each in models if getattr(each.context, "gain", None) is not None],
        }
        for part, fitted in parts.items():
            fitted_on = [each.back.triples(each.context.held_out) for each in fitted]
            if fitted and among(models[0].context.graph, triples, *fitted_on).mean() > _FEW:
                log.warning(
                    f"these figures are optimistic, since the {part} was fitted on these triples"
                )
        if classifies:
            log.warning("--memory has no effect on classification")

    def _settings(self, typed: Mapping[str, Any]) -> tuple[EvalSettings, ComputeSettings]:
        unused = typed.keys() & vars(ComputeSettings()).keys() - {"seed"}
        for name in sorted(unused) if self.models[1:] else ():
            flag = "no_" * (typed[name] is False) + name
            log.warning(f"--{flag} has no effect on several models, which NumPy scores")
        typed, implied = workers_for(typed), {}
        is_typed = any(model.trained_with.get("typed_eval") for model in self.models)
        if is_typed and "typed_eval" not in typed:
            log.info(
                "Ranking is by type, as in the model's run; --no_typed_eval ranks all entities."
            )
            implied["typed_eval"] = True
        settings, compute = EvalSettings.pick(typed | implied), ComputeSettings.pick(typed)
        warn(settings.unused_flags(typed) + compute.unused_in_ranking(typed))
        self._require_device(compute)
        return settings, compute

    def _require_device(self, compute: ComputeSettings) -> None:
        if (score := self.model.settings.score).is_custom or score.module:
            name = "a score function of your own" if score.is_custom else score.name
            require(not compute.gpus, f"{name} runs on the CPU: drop --gpu")

    def _kept(self, split: str, data: Graph | None) -> Triples | None:
        """The model's own split, or else DATA's."""
        graph = self.model.graph
        if split not in graph.splits and data and split in data.splits:
            return data.renumbered(split, graph, strict=False)
        return graph.splits.get(split)

    def _scope(self, settings: EvalSettings, data: Graph | None, train: Triples | None) -> Scope:
        graph, domains = self.model.graph, None
        if settings.typed_eval:
            for other in self.models[1:]:
                graph = graph.described_by(other.graph) if graph.types is None else graph
            graph = with_descriptions(graph.described_by(data) if data else graph, self.reading)
            if train is None:
                raise KgtrainError("--typed_eval needs training triples: give DATA that has them")
            domains = Domains.of(graph, train, "--typed_eval")
        else:
            self.reading.note_unused(DESCRIBING, "ranking without --typed_eval")
        return Scope.of(graph, settings, domains, says=True)

    def _for_baselines(self, train: Triples | None) -> Triples | None:
        """What the baselines go by, if there are to be any."""
        if self.baselines and train is not None and 0 < len(train) <= MOST_TRIPLES:
            return train
        if self.baselines:
            log.warning(f"there are no baselines: they take 1 to {MOST_TRIPLES:,} training triples")
        return None

    def _classified(
        self, scorer: Scorer, triples: Triples, data: Graph | None, scope: Scope
    ) -> dict[str, Any] | None:
        def judged(true: Triples | None, false: Graph | None) -> Judged | None:
            if true is None or false is None:
                return None
            false = false.false_triples.get("test", false)  # of a file that has both kinds
            both = [scope.within(true), scope.within(false.renumbered("test", graph, strict=True))]
            return Judged.of(scorer, *both) if all(map(len, both)) else None

        graph, (false, valid_false) = self.model.graph, self._false_triples(data)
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

    def _false_triples(self, data: Graph | None) -> list[Graph | None]:
        """Of the split that is ranked, and of the validation split: those of a flag, or DATA's."""
        if data and isinstance(self.data, str | os.PathLike):
            data = with_other_files(data, Path(self.data), self._form, is_for_model=True)
        own = data.false_triples if data else {}
        named = [(self.split, self.false_triples), ("valid", self.valid_false_triples)]
        return [
            own.get(split) if source is None else triples_of(source, self._form, "test")
            for split, source in named
        ]

    @property
    def _form(self) -> Reading:
        """Of a table of false triples, which need not have the column that tells them."""
        return replace(self.reading, **dict.fromkeys([*DESCRIBING, "truth_column"]))
