"""From a query's neighbours to chances for their answers."""

from typing import NamedTuple

import numpy as np

from kgtrain.arrays import Floats, Ids


class Reach(NamedTuple):
    """How many neighbours count, and how much more the nearer ones do."""

    neighbours: int = 64
    temperature: float = 0.1  # as a share of their median distance


class Ballot:
    """The votes of one query's neighbours, nearest first: each splits one among its answers."""

    def __init__(self, distances: Floats, counts: Ids, voters: Ids, answers: Ids) -> None:
        """Neighbour `voters[i]` votes for `answers[i]`. It has `counts` answers, listed or not."""
        self._distances, self._counts, self.voters = distances.astype(float), counts, voters
        self.entities, self.choices = np.unique(answers, return_inverse=True)
        self.is_whole = len(answers) == counts.sum()

    def votes(self, reach: Reach) -> np.ndarray:
        """The weight that each of `voters` gives to its one of `choices`. All would sum to 1."""
        weights, near = np.zeros(len(self._counts)), self._distances[: reach.neighbours]
        if count := len(near):
            median = (near[(count - 1) // 2] + near[count // 2]) / 2
            weights[:count] = np.exp((near[0] - near) / max(reach.temperature * median, 1e-100))
            weights /= weights.sum() * self._counts
        return weights[self.voters]

    def chances(self, reach: Reach) -> np.ndarray:
        """Of `entities`."""
        return np.bincount(self.choices, self.votes(reach), len(self.entities))
