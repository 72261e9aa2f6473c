"""A run's metrics.jsonl as curves."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.model.files import reading

Record = dict[str, Any]
_AT_STEPS = "interval", "evaluated", "diagnosed"


@dataclass
class Training:
    """One from noise, however often it was resumed. `at` is in the steps of all workers."""

    planned: int = 0
    triples: int = 0  # in a step
    end: int | None = None  # unless it is going on, or was killed
    events: dict[str, list[Record]] = field(default_factory=lambda: defaultdict(list))
    _workers: int = 1
    _clock: list[tuple[int, float]] = field(default_factory=lambda: [(0, 0.0)])
    _began: float = 0.0
    _kept: Record | None = None  # the validation of the model that was saved

    def start(self, started: Record) -> None:
        """What came after the checkpoint was lost, and is done again."""
        first, self._workers = int(started["first"]), int(started["workers"])
        self.planned, self.triples = int(started["steps"]), int(started["triples_per_step"])
        self._began, self.end, self._kept = self.seconds(first), None, None
        self._clock = [*(each for each in self._clock if each[0] < first), (first, self._began)]
        for own in self.events.values():
            own[:] = [each for each in own if each["at"] <= first and each.get("split") != "test"]

    def note(self, event: Record) -> None:
        if (kind := event["event"]) == "trained":
            self.end = int(event["steps"])
            self._clock.append((self.end, max(self._began + event["seconds"], self._clock[-1][1])))
        elif kind in ("kept", "revalidated"):
            self._kept = (self.last_ranking("valid") or {}) | event
        elif kind in _AT_STEPS:
            at = event["steps"] if kind == "diagnosed" else event["step"] * self._workers
            self.events[kind].append(event | {"at": (at := min(int(at), self.planned))})
            if kind == "interval" and event["worker"] == 0:
                self._clock.append((at, self._clock[-1][1] + float(event["seconds"])))

    @property
    def steps(self) -> int:
        return self._clock[-1][0]

    def seconds(self, steps: int) -> float:
        """Of training until then, with its pauses. Past the last record, at the mean pace."""
        known, seconds = self._clock[-1]
        if steps > known:
            return seconds * steps / known if known else math.nan
        return float(np.interp(steps, *np.transpose(self._clock)))

    @property
    def losses(self) -> list[tuple[int, float]]:
        """The mean of the workers."""
        by_step = defaultdict(list)
        for event in self.events["interval"]:
            by_step[event["at"]].append(float(event["losses"]["loss"]))
        return [(at, float(np.mean(own))) for at, own in sorted(by_step.items())]

    def last_ranking(self, split: str) -> Record | None:
        """That of the saved model, if it has one of its own."""
        own = [event for event in self.events["evaluated"] if event["split"] == split]
        return self._kept if split == "valid" and self._kept else next(reversed(own), None)

    def mrrs(self, split: str) -> list[tuple[int, float]]:
        own = (event for event in self.events["evaluated"] if event["split"] == split)
        return [(event["at"], float(event["metrics"]["MRR"])) for event in own]

    @property
    def times(self) -> dict[int, Counter[str]]:
        """Each worker's seconds by phase."""
        found: dict[int, Counter[str]] = defaultdict(Counter)
        for event in self.events["interval"]:
            rest = max(0, event["seconds"] - sum(event["phases"].values()))
            found[event["worker"]].update(event["phases"] | {"other": rest})
        return dict(sorted(found.items()))


def read_history(path: Path, refits: bool) -> list[Training]:
    """The run's training, and then any refit. A last line may be half written."""
    trainings = [Training()]
    with reading(path), open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if not (line.endswith(b"\n") and line.strip()):
                continue
            with reading(f"line {number:,}"):
                event = dict(json.loads(line))
                if event["event"] != "started":
                    trainings[-1].note(event)
                    continue
                if refits and not event["first"] and len(trainings) == 1 and trainings[0].end:
                    trainings.append(Training())
                trainings[-1].start(event)
    return trainings
