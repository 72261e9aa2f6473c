"""A head at work on private copies of its tables, with batches of any triples."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from kgtrain.config import cost
from kgtrain.config.cost import RunFacts
from kgtrain.config.settings import Settings
from kgtrain.core.arrays import Floats, Ids
from kgtrain.data.edges import EdgeSampler
from kgtrain.storage.gradients import Gradients, GradientSpec

Random = np.random.Generator


class Point(Protocol):
    """Parameters and their optimiser's state, which nothing else sees."""

    @property
    def values(self) -> Mapping[str, Floats]: ...

    def slope(self, batch: Any, out: Gradients) -> None:
        """Add the batch's gradients. A batch gives the same ones each time."""

    def move(self, gradients: Gradients, lr: float) -> None:
        """`lr` is the run's."""


class Probe(ABC):
    head: str
    has_chunks = True  # its batches are those of the batch settings
    settings: Settings
    edges: EdgeSampler  # all of training's
    entities: int
    triples: int  # in a batch
    turns: int  # the kinds of batch, which take turns
    blocks: dict[str, GradientSpec]
    rows: dict[str, int]  # of each table
    parts: dict[str, str]  # under which a table's figures are summed, unless it is all frozen

    @cached_property
    def is_sampled(self) -> bool:
        """Whether no entity comes twice among its negatives."""
        return self.settings.loss.softmax

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Of a worker's batch, and of its negatives, by their flags."""
        batch = self.settings.batch
        return {"batch_size": batch.triples, "neg_sample_size": batch.neg_sample_size}

    @staticmethod
    def step_seconds(settings: Settings, facts: RunFacts) -> float:
        return cost.step_seconds(settings, facts)

    @abstractmethod
    def batch(
        self, turn: int, triples: Ids, weights: Floats, negatives: Random, rest: Random
    ) -> Any:
        """Of triples (3, B). `rest` decides what is random beside the negatives."""

    @abstractmethod
    def point(self) -> Point:
        """A new one, where training stands."""
