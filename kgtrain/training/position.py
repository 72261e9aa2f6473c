"""How far a training has come: all that its workers need to go on, but for the tables."""

from dataclasses import dataclass, field, replace
from typing import Self

from kgtrain.options import TrainSettings


@dataclass(frozen=True)
class Position:
    """Steps are those of all workers together, whose number may change.

    Samplers have no state to keep: a batch follows from the seed and the step.
    """

    steps: int
    end: int
    lr: float  # of the next step
    validated: int = 0  # the step of the last validation
    stalls: int = 0
    best_step: int = 0
    best: dict[str, float] = field(default_factory=dict)
    best_batches: list[float] = field(default_factory=list)  # its MRR on each part of the triples

    @classmethod
    def first(cls, settings: TrainSettings) -> Self:
        return cls(0, settings.steps, float(settings.lr))

    def replanned(self, settings: TrainSettings) -> Self:
        """With a new end, and the rate that a run planned so from the start would have here."""
        lr = settings.lr * (1 - settings.lr_decay * self.steps / max(1, settings.steps))
        return replace(self, end=settings.steps, lr=lr, stalls=0)
