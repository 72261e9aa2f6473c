"""A model with a memory or a decoder. Their mix is fitted once, and kept in the model's folder."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.answers.mixed_links import MemoryLinks, Voices
from kgtrain.answers.source import Source
from kgtrain.arrays import ANSWER_COLUMN, SIDES, Triples
from kgtrain.data.known import query_keys
from kgtrain.data.lookups import Facts
from kgtrain.errors import KgtrainError, log
from kgtrain.evaluation.held_out import among
from kgtrain.memory import mix as mixing
from kgtrain.memory.mix import Contest, Mix
from kgtrain.memory.recall import open_recall
from kgtrain.model import notes
from kgtrain.model.files import reading
from kgtrain.recipes.facts import LEAST_VALID
from kgtrain.sections import require
from kgtrain.seeds import Stream, generator

_PILOT, _FEWEST, _MOST = 100, 500, 10_000  # queries of each side
_SCORES = 1.5e8  # of each side, which bound their number


class Remembering(Source):
    def __init__(self, base: Source, path: Path, weight: float | None) -> None:
        """Without a `weight`, that is fitted too."""
        require(not base.strangers, "a memory has no queries like a text: drop --memory")
        self.model, self.strangers, self.recall = base.model, 0, open_recall(path, base.graph)
        self.graph = replace(base.graph, splits={"train": self.recall.facts[0]} | base.graph.splits)
        self._facts = [*base._facts, *(("memory", Facts(part)) for part in self.recall.facts)]
        self._voices = Voices(base, self.recall)
        self.learned, train = self._voices.learned, self.graph.splits["train"]
        self.unseen = base.unseen[~among(self.graph, base.unseen, train, *self.recall.trained)]
        self.mix, self.gain, note = self._fitted(weight)
        self._say(weight)
        self.links = MemoryLinks(self._voices, self.mix) if self.mix.weight else base.links
        if self.mix.weight:  # whose scores have probabilities of their own
            folder = self.model.folder if weight is None else None
            self.model = replace(
                self.model, calibration=note, calibration_file=self._note_name, folder=folder
            )

    @property
    def _note_name(self) -> str:
        return notes.MIXTURE.format(self.recall.identity)

    def _fitted(self, weight: float | None) -> tuple[Mix, float | None, dict[str, Any]]:
        model, path = self.model, None
        # What was fitted stays when facts are added, but goes with any that it was fitted with.
        now = {"additions": self.recall.additions}
        if weight is None and model.folder and model.is_in_folder and model.graph.splits:
            path = model.folder / self._note_name
            try:
                note = notes.read_note(path)
                with reading(path):
                    then = note.get("additions", [])
                    is_own = note.get("stamp") == notes.stamp(model.arrays)
                    if is_own and then == now["additions"][: len(then)]:
                        return Mix.of_json(note["mix"]), float(note["gain"]), note | now
            except KgtrainError as error:
                log.warning(f"the mix is fitted again: {error}")
        valid = self.unseen
        if weight == 0 or (weight and len(valid) < LEAST_VALID):
            return Mix(weight, 1.0, self.recall.reaches[0]), None, {}
        require(
            len(valid) >= LEAST_VALID,
            f"to weigh the {self.recall.kind} takes {LEAST_VALID} validation triples that neither "
            f"it nor the model has learned, and there are {len(valid)}: give --memory_weight"
            + ", or DATA with a valid split"
            * (not model.graph.splits),
        )
        model.verify()
        log.info(f"Fitting the mix with the {self.recall.kind} on validation triples.")
        heat = mixing.likeliest_temperature(self._contests(valid, _PILOT))
        count = int(np.clip(_SCORES / len(self.graph.entities), _FEWEST, _MOST))
        mix, gain = mixing.fit(self._contests(valid, count), heat, self.recall.reaches, weight)
        note = notes.stamped({"mix": mix.to_json(), "gain": gain} | now, model.arrays)
        try:
            if path:
                notes.write_note(path, note)
        except KgtrainError as error:
            log.warning(f"the mix is not kept for the next time: {error}")
        return mix, gain, note

    def _contests(self, valid: Triples, count: int) -> Iterator[Contest]:
        """The test split has no part in this, not even as a filter."""
        random, facts = generator(0, Stream.MIXING), Facts(valid)
        for side in SIDES:
            _, first = np.unique(query_keys(valid, side), return_index=True)
            picks = np.sort(random.choice(len(first), min(count, len(first)), replace=False))
            queries, column = valid[first[picks]], ANSWER_COLUMN[side]
            rows, answers = facts.answers(column, queries)
            bounds = np.searchsorted(rows, np.arange(len(queries) + 1))
            for k, (scores, known, opinion) in enumerate(self._voices.of(column, queries)):
                own = answers[bounds[k] : bounds[k + 1]]
                yield Contest(scores, known, np.append(known, own), own, opinion)

    def _say(self, weight: float | None) -> None:
        kind = self.recall.kind
        gain = "" if self.gain is None else f" Its gain in validation MRR is {self.gain:+.4f}."
        if weight is None and not self.mix.weight:
            log.warning(
                f"the {kind} does not help this model beyond chance, so its weight is zero.{gain}"
            )
        else:
            log.info(f"The {kind} has a weight of {self.mix.weight:g}.{gain}")
