"""A lone worker whose edges and tables are all on its device."""

from collections.abc import Mapping

from kgtrain.arrays import Floats, Triples
from kgtrain.gpu.devices import Device
from kgtrain.gpu.layout import Layout
from kgtrain.gpu.sampler import DeviceSampler
from kgtrain.gpu.step import Step
from kgtrain.gpu.tables import DeviceTable
from kgtrain.heads.steps import Steps
from kgtrain.settings import Settings
from kgtrain.store.tables import Table
from kgtrain.timers import Timers


class ResidentSteps(Steps):
    """The host's tables stand as they were until they are published."""

    is_queued = True

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        tables: Mapping[str, Table],
        edges: tuple[Triples, Floats | None],
        device: Device,
        timers: Timers,
    ) -> None:
        self._homes, self._timers = tables, timers
        self._tables = {name: DeviceTable.of(table, device) for name, table in tables.items()}
        self._sampler = DeviceSampler(*edges, settings, layout, device)
        self._step = Step(settings, layout, self._tables, device)
        self.precision = self._step.kernels.precision

    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        assert step is not None, "a lone worker has a step in every round"
        self._timers.enter("sample")
        slot, (words, floats) = self._step.slots[step % 2], self._sampler.batch(step)
        slot.words.copy_(words)
        slot.floats.copy_(floats)
        self._timers.enter("forward")
        self._step.run(step % 2, lr)

    def losses(self) -> dict[str, float]:
        self._timers.enter("forward")
        return self._step.losses()

    def publish(self) -> None:
        for name, table in self._tables.items():
            table.write_back(self._homes[name])
