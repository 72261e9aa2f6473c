"""What DGL-KE's commands leave behind: their log lines, and the files of a run folder."""

import argparse
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from time import monotonic
from typing import Any

from kgtrain.core import atomic
from kgtrain.core.errors import KgtrainError, log
from kgtrain.core.terminal import write
from kgtrain.data.graph import Graph
from kgtrain.dglke.data import copy_to_data, data_paths, read_data, write_mappings
from kgtrain.dglke.flags import OFFERED
from kgtrain.dglke.folder import MAPPINGS, write_files
from kgtrain.distributed.events import Evaluated, Event, Finished, Interval, Saved, Started, Trained
from kgtrain.training.checkpoints import RunState
from kgtrain.training.front_end import FrontEnd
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
            write("\n".join(lines), sys.stdout)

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


class DglkeFrontEnd(FrontEnd):
    command, is_own = "dglke_train", False

    def data_paths(self, origin: Mapping[str, Any]) -> list[Path]:
        return data_paths(_data_flags(origin))

    def read_data(self, origin: Mapping[str, Any], source: Any, is_weighted: bool) -> Graph:
        return read_data(_data_flags(origin), is_weighted)[0]

    def saved(self, state: RunState, graph: Graph, run: Path) -> None:
        """DGL-KE's files, once the run's own model is saved."""
        flags, settings = state.origin["dglke"], state.plan.settings
        config = {
            **flags,
            **{name: value for name, value in settings.flat().items() if name in OFFERED},
            "gpu": settings.compute.gpus or [-1],
            "max_step": settings.rounds,
            "batch_size": settings.batch.triples,
            "no_eval_filter": not settings.eval.eval_filter,
            "save_path": str(run),
        }
        # The ids stay with the run and, as DGL-KE has it for names, in the data folder too.
        data_flags = _data_flags(state.origin)
        with atomic.new_files(run) as new:
            write_files(run, config, new)
            write_mappings(new, graph, data_flags.delimiter)
        for name in MAPPINGS.values() if data_flags.format.startswith("raw_udd") else ():
            try:
                copy_to_data(run / name, data_flags)
            except (OSError, KgtrainError) as error:
                cause, target = error.__cause__ or error, Path(data_flags.data_path, name)
                log.warning(f"cannot write {target} ({cause}); use {run / name}")


def _data_flags(origin: Mapping[str, Any]) -> argparse.Namespace:
    return argparse.Namespace(**origin["dglke"] | {"data_path": origin["data"]})


FRONT_END = DglkeFrontEnd()
