import numpy as np
import torch

from kgtrain.config.spec import TableSpec
from kgtrain.core.arrays import SIDES
from kgtrain.heads.link.device_layout import StepLayout
from kgtrain.heads.link.device_step import Step
from kgtrain.kernels.cuda.updates import DeviceTable
from tests.support import Trainer, random_triples, write_splits


class DeviceTrainer:
    """A step over copies of some tables, whose Adagrad has the history `state`."""

    def __init__(self, settings, tables, device, state=0.0):
        homes = Trainer(settings, tables).tables
        for table in homes.values():
            table.state.array[...] = state
        specs = {name: TableSpec(*values.shape, 1.0) for name, values in tables.items()}
        self.layout = StepLayout(settings, specs)
        self.tables = {name: DeviceTable.of(table, device) for name, table in homes.items()}
        self.step = Step(settings, self.layout, self.tables, device)

    def load(self, batch):
        turn = SIDES.index(batch.side)
        columns = batch.anchors, batch.relations, batch.answers, batch.negatives
        slot = self.step.slots[turn]
        slot.words.copy_(self.layout.pack(self.layout.ids(turn, *map(torch.from_numpy, columns))))
        slot.floats.copy_(torch.from_numpy(np.concatenate([batch.weights, batch.shifts.ravel()])))
        return turn

    def take(self, batch, lr):
        self.step.run(self.load(batch), lr)
        return self.step.losses()

    def arrays(self, part):
        return {name: getattr(table, part).cpu().numpy() for name, table in self.tables.items()}


def small_graph(folder):
    """Of 41 entities. --rel_part spreads relation 0, which is frequent, and no other."""
    triples = random_triples(1200, 41, 60)
    triples[:, 1] = np.maximum(triples[:, 1] - 30, 0)
    triples = np.random.default_rng(0).permutation(np.unique(triples, axis=0))
    return write_splits(folder, train=triples[150:], valid=triples[:120], test=triples[120:150])
