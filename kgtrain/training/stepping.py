"""The steps that a worker takes, by where its tables lie and what computes."""

from collections.abc import Callable, Mapping

from kgtrain.arrays import Floats, Triples
from kgtrain.data.targets import Targets
from kgtrain.distributed.group import Group
from kgtrain.errors import log
from kgtrain.heads.choice import make_head, uses_bfloat16
from kgtrain.heads.collation import collating
from kgtrain.heads.link import Head, gradient_blocks
from kgtrain.heads.steps import HostSteps, Steps
from kgtrain.sampling.batches import Batch, Sampler
from kgtrain.sampling.domains import Domains
from kgtrain.sampling.edges import edge_sampler
from kgtrain.scoring.spec import ENTITIES, TableSpec
from kgtrain.settings import Settings
from kgtrain.store.sharded import OverlappedStore, ShardedStore
from kgtrain.store.shards import Shard
from kgtrain.store.stores import AsyncStore, LocalStore, Store
from kgtrain.store.tables import Table
from kgtrain.timers import Timers
from kgtrain.variance.scsg import Scsg, ScsgSteps


class Stepping:
    """The GPU's modules are imported late, since a command that only ranks may not need PyTorch."""

    def __init__(
        self,
        settings: Settings,
        specs: Mapping[str, TableSpec],
        edges: tuple[Triples, Floats | None],
        domains: Domains | None,
        targets: Targets | None,
        group: Group,
        timers: Timers,
    ) -> None:
        self._settings, self._specs, self._edges = settings, specs, edges
        self._domains, self._group, self._timers = domains, group, timers
        self._targets = targets

    def on_tables(self, tables: Mapping[str, Table]) -> Steps:
        settings = self._settings
        if not settings.compute.gpus:
            store = AsyncStore if settings.train.async_update else LocalStore
            blocks, sampler = gradient_blocks(self._specs, settings), self._sampler()
            parts = self._on_host(sampler, store(tables, blocks))
            if not settings.variance.is_on:
                return HostSteps(*parts)
            values, beat = {n: t.values.array for n, t in tables.items()}, self._group.pulse.beat
            scsg = Scsg(settings.variance, values, blocks, sampler.epoch, beat)
            if scsg.first >= max(settings.rounds, 1):
                log.warning("--variance_reduction has no effect: --vr_from_epoch is past the end")
            return ScsgSteps(*parts, scsg)
        from kgtrain.gpu import devices, mixed, resident
        from kgtrain.gpu.layout import Layout

        layout, device = Layout(settings, self._specs), devices.device_of(settings.compute)
        if not settings.compute.mix_cpu_gpu:
            return resident.ResidentSteps(
                settings, layout, tables, self._edges, device, self._timers
            )
        kept = mixed.owned_rows(settings, layout, self._edges[0], self._group)
        return mixed.MixedSteps(
            settings, layout, tables, kept, self._sampler(), device, self._timers
        )

    def on_shards(self, shards: Mapping[str, Shard], ranks: Group) -> Steps:
        settings = self._settings
        if not settings.compute.gpus:
            store = OverlappedStore if settings.train.async_update else ShardedStore
            blocks = gradient_blocks(self._specs, settings)
            own = store(shards, blocks, ranks, settings.halves_rows)
            return HostSteps(*self._on_host(self._sampler(), own))
        from kgtrain.gpu import devices, sharded
        from kgtrain.gpu.layout import Layout

        layout, device = Layout(settings, self._specs), devices.device_of(settings.compute)
        ranks.link_devices(device.place, settings.compute.hang_timeout)
        sampler = self._sampler()
        return sharded.ShardedSteps(settings, layout, shards, ranks, sampler, device, self._timers)

    def _on_host(
        self, sampler: Sampler, store: Store
    ) -> tuple[Callable[[int], Batch], Store, Head, Timers, str]:
        head = make_head(self._settings, self._specs, self._timers)
        precision = "bfloat16" if uses_bfloat16(self._settings) else "float32"
        entities = self._specs[ENTITIES].rows
        batches = collating(sampler, self._targets, entities) if self._targets else sampler.batch
        return batches, store, head, self._timers, precision

    def _sampler(self) -> Sampler:
        entities = self._specs[ENTITIES].rows
        edges = edge_sampler(*self._edges, entities)
        return Sampler(edges, entities, self._settings, self._group.rank, self._domains)
