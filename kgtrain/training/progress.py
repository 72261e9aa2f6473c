"""A run's events for people: lines and a bar on standard error, and numbers for a tracker."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

from tqdm import tqdm

from kgtrain.core.errors import log, require
from kgtrain.core.terminal import BARS, aligned, is_watched
from kgtrain.diagnostics import tables
from kgtrain.distributed import events
from kgtrain.distributed.events import Event
from kgtrain.inference.scope import Protocol, in_words
from kgtrain.training.summary import Summary

# Is given the steps of all workers together, and some measurements by name.
Callback = Callable[[int, dict[str, float]], object]
LOG_SUFFIX = ".kgtrain"  # tells our TensorBoard logs from the user's
_STEPS = "Training {percentage:3.0f}%|{bar}| {n:,}/{total:,}, {remaining} left{postfix}"


class Bar:
    """One live line: the steps with their loss and time left, or what else the run is doing."""

    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None
        self._closed = threading.Event()
        self._steps: dict[int, int] = {}
        self._ends: dict[int, int] = {}
        self._validation = ""

    def __call__(self, event: Event) -> None:
        match event:
            case events.Working():
                self._open(desc=event.text, bar_format="{desc} [{elapsed}]")
            case events.Started():
                self._open(total=event.steps, initial=event.first, bar_format=_STEPS)
                self._steps = dict.fromkeys(range(event.workers), event.first // event.workers)
                self._ends = dict.fromkeys(range(event.workers), event.steps // event.workers)
                self._validation = ""
            case events.Evaluated(split="valid"):
                self._validation = f", valid MRR {event.metrics['MRR']:.3f}"
            case events.Progress() if self._bar is not None:
                self._steps[event.worker], self._ends[event.worker] = event.step, event.of
                self._bar.total = sum(self._ends.values())  # a run may be cut short
                self._bar.set_postfix_str(f"loss {event.loss:.3f}{self._validation}", False)
                self._bar.update(sum(self._steps.values()) - self._bar.n)
            case events.Trained() | events.Compared() | events.Ended():
                self.close()

    def _open(self, **options: Any) -> None:
        def tick(bar: "tqdm[Any]") -> None:
            while not self._closed.wait(1):
                bar.refresh()

        self.close()
        if is_watched():
            self._bar = tqdm(leave=False, dynamic_ncols=True, **options)
            BARS.append(self._bar)
            self._closed.clear()
            self._clock = threading.Thread(target=tick, args=[self._bar], daemon=True)
            self._clock.start()

    def close(self) -> None:
        if self._bar is not None:
            self._closed.set()
            self._clock.join()  # or it could draw the bar again
            BARS[:] = [each for each in BARS if each is not self._bar]
            self._bar.close()
            self._bar = None


class ProgressLines:
    """`kgtrain train`'s account of a run. It speaks for all workers through the first."""

    def __init__(self, bar: Bar) -> None:
        self._bar, self._summary = bar, Summary()
        self._findings: dict[str, dict[str, Any]] = {}  # the latest of each head

    def __call__(self, event: Event) -> None:
        self._bar(event)
        if line := self._line(event):
            is_resumed = isinstance(event, events.Started) and event.first
            (log.info if is_resumed or isinstance(event, events.Stalled) else log.debug)(line)
        if isinstance(event, events.Trained):
            for found in self._findings.values():
                log.info("\n".join(["", *lines(found, False), ""]))
        self._summary(event)

    def _line(self, event: Event) -> str | None:
        match event:
            case events.Started():
                self._run, self._start = event, perf_counter()
                self._exchanges: list[events.Exchanged] = []
                return (
                    f"Training for {event.steps:,} steps of {event.triples_per_step:,} triples on "
                    f"{event.workers} worker{'s' * (event.workers > 1)}, in {event.precision}"
                    + (f", from step {event.first:,}." if event.first else ".")
                )
            case events.Interval(worker=0):
                run = self._run
                rate = run.rate(event)
                taken = event.step - run.first // run.workers
                left = (perf_counter() - self._start) * (event.of - event.step) / taken
                phases = ", ".join(f"{name} {time:.2f}" for name, time in event.phases.items())
                return (
                    f"step {self._total(event.step):,}/{run.steps:,}  "
                    f"loss {event.losses['loss']:.4f}  {rate:,.0f} triples/s  "
                    f"{tqdm.format_interval(left)} left  ({phases} s)"
                )
            case events.Evaluated(split="valid"):
                scores = in_a_line(event.metrics, event.protocol)
                return f"step {self._total(event.step):,}  validation  {scores}"
            case events.Evaluated():
                return f"Ranked the test split in {event.seconds:.1f} s."
            case events.Revalidated():
                scores = in_a_line(event.metrics, event.protocol)
                return f"Validation, ranked as the test is:  {scores}"
            case events.Diagnosed(found=found):
                self._findings[found["head"]] = found
                parts = found["parts"].items()
                ratios = (f"{name} {own['mean_ratio'][0]:.2f}" for name, own in parts)
                return (
                    f"step {event.steps:,}  diagnostics of epoch {event.epoch:,}, in "
                    f"{event.seconds:.1f} s  corrected over plain error: {', '.join(ratios)}"
                )
            case events.Tried():
                scores = in_a_line(event.metrics)
                return f"trial  {scores} in {event.seconds:.0f} s  {as_flags(event.values)}"
            case events.Chosen():
                return f"The trials chose {as_flags(event.values) or 'nothing, for lack of time'}."
            case events.Stalled():
                end = self._total(event.end)
                return (
                    f"The validation MRR has stopped improving, so training ends at step {end:,}."
                )
            case events.Kept():
                step, mrr = event.steps, event.metrics["MRR"]
                return f"Keeping the model of step {step:,}, with running validation MRR {mrr:.4f}."
            case events.Checkpointed():
                return f"step {event.steps:,}  checkpoint, in {event.seconds:.1f} s"
            case events.Exchanged():
                self._exchanges.append(event)
            case events.Trained():
                steps = event.steps - self._run.first
                took = f"Trained for {steps:,} step{'s' * (steps != 1)} in {event.seconds:.1f} s."
                return took + self._traffic(steps)
            case events.Reranked():
                return event.in_words()
            case events.Saved():
                return f"Saved the run in {event.folder}"
        return None

    def _traffic(self, steps: int) -> str:
        if not (self._exchanges and steps):
            return ""
        sent = sum(each.sent for each in self._exchanges) / (steps * self._run.triples_per_step)
        waited = sum(each.waited / each.seconds for each in self._exchanges) / len(self._exchanges)
        return f" Ranks sent {sent:,.0f} bytes a triple, and waited for {waited:.0%} of the time."

    def _total(self, step: int) -> int:
        return min(step * self._run.workers, self._run.steps)


def as_flags(values: Mapping[str, Any]) -> str:
    def flag(name: str, value: Any) -> str:
        if isinstance(value, bool):
            return f"--{'no_' * (not value)}{name}"
        return " ".join(map(str, [f"--{name}", *(value if isinstance(value, tuple) else [value])]))

    return " ".join(flag(*each) for each in values.items())


def in_a_line(metrics: dict[str, float], protocol: Protocol | None = None) -> str:
    figures = (f"{name} {value:.4f}" for name, value in metrics.items())
    return "  ".join([*figures, in_words(protocol or {})]).rstrip()


def lines(found: Mapping[str, Any], by_position: bool = True) -> Iterator[str]:
    yield tables.title(found)
    positions = [tables.by_position(found, part) for part in found["parts"] if by_position]
    for rows in [*positions, tables.by_part(found), tables.by_change(found)]:
        yield ""
        yield from aligned([*rows], left={0})
    yield ""
    yield found["advice"]["text"]


class Tracker:
    """Its steps never go back, which some trackers would refuse."""

    def __init__(self, callbacks: Sequence[Callback], is_refitting: bool) -> None:
        self._callbacks, self._is_refitting = callbacks, is_refitting
        self._run: events.Started | None = None
        self._before = self._step = 0

    def __call__(self, event: Event) -> None:
        if isinstance(event, events.Started):
            self._is_refitting |= self._run is not None
            self._run, self._before = event, self._step
        elif self._run and (found := _measurements(event, self._run)):
            self._step = max(self._step, self._before + min(found[0], self._run.steps))
            named = {"refit/" * self._is_refitting + name: v for name, v in found[1].items()}
            for callback in self._callbacks:
                callback(self._step, dict(named))


def _measurements(event: Event, run: events.Started) -> tuple[int, dict[str, float]] | None:
    match event:
        case events.Interval():
            own = {f"worker_{event.worker}/{name}": each for name, each in event.phases.items()}
            if event.worker == 0:
                whole = event.losses | {"triples_a_second": run.rate(event)}
                own |= {f"train/{name}": value for name, value in whole.items()}
            return event.step * run.workers, own
        case events.Evaluated():  # some trackers take no @ in a name
            metrics = event.metrics.items()
            named = {f"{event.split}/{name.replace('@', '_')}": value for name, value in metrics}
            return event.step * run.workers, named
        case events.Diagnosed():
            return event.steps, dict(_figures(event.found))
    return None


def _figures(found: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for part, own in found["parts"].items():
        prefix = f"variance/{found['head']}/{part}"
        for name, figure in own.items():
            match figure:
                case [[_, _], *_]:
                    for position, (value, _) in zip(found["positions"], figure, strict=True):
                        yield f"{prefix}/{name}/{position}", value
                case [value, _] | (float() as value):
                    yield f"{prefix}/{name}", value


def to_tensorboard(folder: Path, exits: ExitStack) -> Callback:
    """It makes the folder only when there is something to write."""
    require(bool(find_spec("tensorboard")), "--tensorboard needs `pip install tensorboard`")
    from torch.utils.tensorboard import SummaryWriter

    @cache
    def writer() -> SummaryWriter:
        return exits.enter_context(SummaryWriter(str(folder), filename_suffix=LOG_SUFFIX))

    def write(step: int, measurements: dict[str, float]) -> None:
        for name, value in measurements.items():
            writer().add_scalar(name, value, step)
        writer().flush()

    return write
