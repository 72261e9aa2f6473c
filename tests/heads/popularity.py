"""A head from outside the package: how likely each entity is to answer each relation."""

from dataclasses import dataclass

import numpy as np

from kgtrain.config.sections import Section, option
from kgtrain.config.spec import TableSpec
from kgtrain.core.arrays import SIDES
from kgtrain.core.scorer import Prepared, Scorer
from kgtrain.heads.base import Head
from kgtrain.heads.steps import HostSteps
from kgtrain.storage.tables import GradientSpec

TABLE = "popularity"  # (entities, a column for each relation and side)


@dataclass(frozen=True, kw_only=True)
class PopularitySettings(Section):
    """The popularity head"""

    popularity_negatives: int = option(4, "for each triple", least=1)


class Popularity(Head):
    name, section, stored = "popularity", PopularitySettings, (TABLE,)

    def tables(self, settings, entities, relations):
        return {TABLE: TableSpec(entities, 2 * relations, 0.001)}

    def steps(self, worker):
        settings, (triples, _), spec = worker.settings, worker.edges, worker.tables.specs[TABLE]
        size, count = (
            settings.batch.batch_size,
            settings.of(PopularitySettings).popularity_negatives,
        )

        def batch(step):
            random = np.random.default_rng([settings.compute.seed, worker.group.rank, step])
            own = triples[random.integers(len(triples), size=size)]
            answers = np.append(
                own[:, 2 - step % 2 * 2], random.integers(spec.rows, size=size * count)
            )
            return (
                answers,
                np.tile(2 * own[:, 1] + step % 2, 1 + count),
                np.arange(len(answers)) < size,
            )

        store = worker.tables.store(
            {TABLE: GradientSpec(TABLE, spec.rows, spec.width)}, False, False
        )
        return HostSteps(batch, store, LogisticLoss(), worker.timers, "float32")

    def scorer(self, model, arrays, compute):
        return PopularityScorer(arrays[TABLE])


class LogisticLoss:
    def needs(self, batch):
        return {TABLE: batch[0]}

    def step(self, batch, rows, out):
        (_, columns, is_true), own = batch, rows[TABLE]
        probabilities = 1 / (1 + np.exp(-own.table[own.ids, columns]))
        gradients = np.zeros((len(columns), own.table.shape[1]), np.float32)
        gradients[np.arange(len(columns)), columns] = probabilities - is_true
        out[TABLE].add(own, gradients)
        return {"loss": float(-np.log(np.where(is_true, probabilities, 1 - probabilities)).mean())}


class PopularityScorer(Scorer):
    def __init__(self, table):
        super().__init__(len(table), table.shape[1] // 2)
        self._table = table

    def prepare(self, side, anchors, relations):
        columns = self._table.T[2 * relations + SIDES.index(side)]
        return Prepared.of_rows(np.ascontiguousarray(columns))
