"""What workers report. It reaches the parent as JSON, and most of it goes to metrics.jsonl."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar


@dataclass(frozen=True)
class Event:
    # Whether the workers wait, and leave the tables alone, until the parent has dealt with it.
    is_awaited: ClassVar[bool] = False

    def to_json(self) -> str:
        return json.dumps({"event": type(self).__name__.lower(), **vars(self)})


def from_json(text: bytes) -> Event:
    values = json.loads(text)
    kinds = {kind.__name__.lower(): kind for kind in Event.__subclasses__()}
    return kinds[values.pop("event")](**values)


Report = Callable[[Event], None]


@dataclass(frozen=True)
class Started(Event):
    """Training starts. `first` is the number of steps that were taken before it was resumed."""

    workers: int
    steps: int
    triples_per_step: int
    precision: str
    first: int

    def rate(self, interval: "Interval") -> float:
        """Triples a second, if every worker is as fast as that one."""
        return self.workers * interval.steps * self.triples_per_step / interval.seconds


@dataclass(frozen=True)
class Working(Event):
    """A part of the run has begun that has no steps to count."""

    text: str


@dataclass(frozen=True)
class Progress(Event):
    """A few times a second, for a progress bar."""

    worker: int
    step: int
    of: int
    loss: float


@dataclass(frozen=True)
class Interval(Event):
    """A worker's mean losses over its last `steps` steps, and the seconds of each phase."""

    worker: int
    step: int
    of: int
    steps: int
    seconds: float
    losses: dict[str, float]
    phases: dict[str, float]


@dataclass(frozen=True)
class Finished(Event):
    """One worker has taken its last step."""

    worker: int
    seconds: float


@dataclass(frozen=True)
class Exchanged(Event):
    """Over its `seconds` of training, a rank `sent` this many bytes and `waited` for the others."""

    worker: int
    seconds: float
    sent: int
    waited: float


@dataclass(frozen=True)
class Improved(Event):
    """The tables are the best so far, after so many steps of all workers together."""

    is_awaited = True
    steps: int


@dataclass(frozen=True)
class Paused(Event):
    """The tables stand still for a checkpoint, at this `TrainerState`."""

    is_awaited = True
    position: dict[str, Any]


@dataclass(frozen=True)
class Checkpointed(Event):
    """A checkpoint has been written, which took `seconds`."""

    steps: int
    seconds: float


@dataclass(frozen=True)
class Trained(Event):
    """Training has ended."""

    seconds: float
    steps: int


@dataclass(frozen=True)
class Saved(Event):
    folder: str


@dataclass(frozen=True)
class Evaluated(Event):
    """A split has been ranked. With a reranker, `embeddings` has the metrics without it."""

    split: str
    step: int
    seconds: float
    metrics: dict[str, float]
    protocol: dict[str, Any] = field(default_factory=dict)  # where it is not the standard one
    embeddings: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Reranked(Event):
    """A reranker was fitted. `before` and `after` are its cross-validated validation MRRs."""

    rules: int
    queries: int = 0
    before: float = 0.0
    after: float = 0.0
    is_kept: bool = False
    seconds: float = 0.0

    def in_words(self) -> str:
        mined = f"Mined {self.rules:,} path rules"
        if not self.queries:
            outcome = (
                "The earlier reranker stays" if self.is_kept else "No reranker could be fitted"
            )
            return f"{mined} in {self.seconds:.1f} s. {outcome}, for lack of validation triples."
        return (
            f"{mined} and fitted a reranker in {self.seconds:.1f} s. On {self.queries:,} "
            f"validation queries, with test facts not filtered, it takes the MRR from "
            f"{self.before:.4f} to {self.after:.4f}"
            + ("." if self.is_kept else ", which is no clear gain, so it is not kept.")
        )


@dataclass(frozen=True)
class Revalidated(Event):
    """The saved model's validation metrics, with the filter and the candidates of the test."""

    seconds: float
    metrics: dict[str, float]
    protocol: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Compared(Event):
    """The metrics of the model and of the baselines, on the same queries.

    `metrics` is empty if the model has a reranker, but only its embeddings were ranked.
    """

    split: str
    metrics: dict[str, float]
    embeddings: dict[str, float]
    baselines: dict[str, dict[str, float]]
    protocol: dict[str, Any]


@dataclass(frozen=True)
class Ended(Event):
    """The run is complete. `question` is a head and a relation that its model could be asked."""

    folder: str
    seconds: float
    question: tuple[str, str]


@dataclass(frozen=True)
class Diagnosed(Event):
    """The noise of one head's gradients has been measured."""

    steps: int
    epoch: int
    seconds: float
    found: dict[str, Any]


@dataclass(frozen=True)
class Tried(Event):
    """A small trial model was trained with these `values`, and got this validation MRR."""

    values: dict[str, float]
    seconds: float
    metrics: dict[str, float]


@dataclass(frozen=True)
class Chosen(Event):
    """The trials have chosen these settings."""

    values: dict[str, float]


@dataclass(frozen=True)
class Stalled(Event):
    """Validation has stopped gaining, so the run will end at step `end`."""

    step: int
    end: int


@dataclass(frozen=True)
class Kept(Event):
    """The model that is saved had this many `steps`, and these validation metrics."""

    steps: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class TrialValidated(Event):
    """A worker of `kgtrain tune` asks whether its trial is to be pruned."""

    is_awaited = True
    worker: int
    number: int  # of the validation
    mrr: float


@dataclass(frozen=True)
class TrialEnded(Event):
    """It asks for its next trial. The last has `metrics`, unless it was pruned or has failed."""

    is_awaited = True
    worker: int
    seconds: float = 0.0
    steps: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    fault: str = ""


@dataclass(frozen=True)
class Failed(Event):
    """A worker's last word. `expected` marks a KgtrainError; anything else has its traceback."""

    message: str
    expected: bool


@dataclass(frozen=True)
class Logged(Event):
    """A worker's message, for the parent's log."""

    level: int
    message: str


# Those that stay out of metrics.jsonl.
UNRECORDED = (
    *(Working, Progress, Improved, Paused, Saved, Ended),
    *(TrialValidated, TrialEnded, Failed, Logged),
)
