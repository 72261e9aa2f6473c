import numpy as np

from kgtrain.config.spec import TableSpec
from kgtrain.core.arrays import SIDES
from kgtrain.core.timers import Timers
from kgtrain.heads.link.device_batches import StepLayout
from kgtrain.heads.link.device_loss import device_loss
from kgtrain.heads.link.device_step import DeviceSteps
from kgtrain.storage.device import DevicePlan, DeviceStore
from tests.support import Trainer, objective_of, random_triples, write_splits


class DeviceTrainer:
    """Steps on copies of some tables, whose Adagrad has the history `state`."""

    def __init__(self, settings, tables, device, state=0.0):
        homes, objective = Trainer(settings, tables).tables, objective_of(settings)
        for table in homes.values():
            table.state.array[...] = state
        specs = {name: TableSpec(*values.shape, 1.0) for name, values in tables.items()}
        self.layout = StepLayout(settings, specs, objective.support_width)
        self.store = DeviceStore(
            homes, DevicePlan(device, self.layout, settings.compute, False, {})
        )
        self.loss = device_loss(settings, self.layout, device, objective.support_losses)
        self.batches = {}
        self.steps = DeviceSteps(self.batches.get, self.store, self.loss, Timers())

    def take(self, batch, lr):
        turn = SIDES.index(batch.side)
        self.batches[turn] = self.layout.of_host(batch)
        self.steps.take(turn, None, lr)
        return self.steps.losses()

    def arrays(self, part):
        tables = self.store.tables
        return {name: getattr(table, part).cpu().numpy() for name, table in tables.items()}


def small_graph(folder):
    """Of 41 entities. --rel_part spreads relation 0, which is frequent, and no other."""
    triples = random_triples(1200, 41, 60)
    triples[:, 1] = np.maximum(triples[:, 1] - 30, 0)
    triples = np.random.default_rng(0).permutation(np.unique(triples, axis=0))
    return write_splits(folder, train=triples[150:], valid=triples[:120], test=triples[120:150])
