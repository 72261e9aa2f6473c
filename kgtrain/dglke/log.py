"""DGL-KE's log lines."""

import sys
from collections.abc import Iterator
from time import monotonic

from kgtrain.data.graph import Graph
from kgtrain.distributed.events import Evaluated, Event, Finished, Interval, Saved, Started, Trained
from kgtrain.training.progress import Bar


def print_sizes(graph: Graph, shown: list[str]) -> None:
    for split, triples in graph.splits.items():
        print(f"Reading {split} triples....\nFinished. Read {len(triples)} {split} triples.")
    for split in shown:
        if split in graph.splits:
            print(f"|{'Train' if split == 'train' else split}|: {len(graph.splits[split])}")
    sys.stdout.flush()


def banner(metrics: dict[str, float], separator: str) -> Iterator[str]:
    yield "-------------- Test result --------------"
    yield from (f"Test average {name}{separator}{value}" for name, value in metrics.items())
    yield "-----------------------------------------"


class TrainingLog:
    def __init__(self, bar: Bar, start: float) -> None:
        self._bar, self._start, self._workers = bar, start, 1

    def __call__(self, event: Event) -> None:
        self._bar(event)
        if lines := list(self._lines(event)):
            self._bar.write("\n".join(lines), sys.stdout)

    def _lines(self, event: Event) -> Iterator[str]:
        match event:
            case Started():
                self._workers = event.workers
                yield f"Total initialize time {monotonic() - self._start:.3f} seconds"
            case Interval():
                proc = f"[proc {event.worker}]"
                for name, value in event.losses.items():
                    yield f"{proc}[Train]({event.step}/{event.of}) average {name}: {value}"
                yield f"{proc}[Train] {event.steps} steps take {event.seconds:.3f} seconds"
                yield proc + ", ".join(f"{name}: {time:.3f}" for name, time in event.phases.items())
            case Finished():
                yield f"proc {event.worker} takes {event.seconds:.3f} seconds"
            case Trained():
                yield f"training takes {event.seconds} seconds"
            case Saved():
                yield f"Save model to {event.folder}"
            case Evaluated(split="valid"):
                yield from (f"[0]Valid average {name}: {v}" for name, v in event.metrics.items())
                yield f"[proc 0]validation take {event.seconds:.3f} seconds:"
            case Evaluated():
                if self._workers > 1:
                    yield from banner(event.metrics, " : ")
                else:
                    yield from (f"[0]Test average {name}: {v}" for name, v in event.metrics.items())
                yield f"testing takes {event.seconds:.3f} seconds"
