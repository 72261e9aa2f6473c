"""A run's events as named numbers, for TensorBoard or a user's own tracker."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kgtrain.core.errors import require
from kgtrain.distributed.events import Diagnosed, Evaluated, Event, Interval, Started

# Is given the steps of all workers together, and some measurements by name.
Callback = Callable[[int, dict[str, float]], object]


LOG_SUFFIX = ".kgtrain"  # tells our TensorBoard logs from the user's


class Tracker:
    """Its steps never go back, which some trackers would refuse."""

    def __init__(self, callbacks: Sequence[Callback], is_refitting: bool) -> None:
        self._callbacks, self._is_refitting = callbacks, is_refitting
        self._run: Started | None = None
        self._before = self._step = 0

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started):
            self._is_refitting |= self._run is not None
            self._run, self._before = event, self._step
        elif self._run and (found := _measurements(event, self._run)):
            self._step = max(self._step, self._before + min(found[0], self._run.steps))
            named = {"refit/" * self._is_refitting + name: v for name, v in found[1].items()}
            for callback in self._callbacks:
                callback(self._step, dict(named))


def _measurements(event: Event, run: Started) -> tuple[int, dict[str, float]] | None:
    match event:
        case Interval():
            own = {f"worker_{event.worker}/{name}": each for name, each in event.phases.items()}
            if event.worker == 0:
                whole = event.losses | {"triples_a_second": run.rate(event)}
                own |= {f"train/{name}": value for name, value in whole.items()}
            return event.step * run.workers, own
        case Evaluated():  # some trackers take no @ in a name
            named = {
                f"{event.split}/{name.replace('@', '_')}": value
                for name, value in event.metrics.items()
            }
            return event.step * run.workers, named
        case Diagnosed():
            return event.steps, dict(_figures(event.found))
    return None


def _figures(found: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for part, own in found["parts"].items():
        lead = f"variance/{found['head']}/{part}"
        for name, figure in own.items():
            match figure:
                case [[_, _], *_]:
                    for position, (value, _) in zip(found["positions"], figure, strict=True):
                        yield f"{lead}/{name}/{position}", value
                case [value, _] | (float() as value):
                    yield f"{lead}/{name}", value


def to_tensorboard(folder: Path, exits: ExitStack) -> Callback:
    """It makes the folder only when there is something to write."""
    require(bool(find_spec("tensorboard")), "--tensorboard needs `pip install tensorboard`")
    from torch.utils.tensorboard import SummaryWriter

    writers: list[SummaryWriter] = []

    def write(step: int, measurements: dict[str, float]) -> None:
        if not writers:
            writers.append(
                exits.enter_context(SummaryWriter(str(folder), filename_suffix=LOG_SUFFIX))
            )
        for name, value in measurements.items():
            writers[0].add_scalar(name, value, step)
        writers[0].flush()

    return write
