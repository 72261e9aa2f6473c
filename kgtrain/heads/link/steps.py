"""The steps that a worker takes, by where its tables lie and what computes."""

from collections.abc import Callable, Mapping

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, TableSpec
from kgtrain.core.arrays import Floats, Triples
from kgtrain.core.errors import log
from kgtrain.core.timers import Timers
from kgtrain.data.domains import Domains
from kgtrain.data.edges import edge_sampler
from kgtrain.data.targets import Targets
from kgtrain.distributed.group import Group
from kgtrain.heads.link.fused import FusedLinkLoss
from kgtrain.heads.link.loss import BatchLoss, gradient_blocks
from kgtrain.heads.link.projected import ProjectedLinkLoss
from kgtrain.heads.link.sampler import Batch, Sampler
from kgtrain.heads.link.scsg import Scsg, ScsgSteps
from kgtrain.heads.memory.decoder import FusedDecoderLoss, collating
from kgtrain.heads.steps import HostSteps, Steps
from kgtrain.kernels.cpu.jit import BFLOAT16_IS_FASTER
from kgtrain.storage.sharded import OverlappedStore, ShardedStore
from kgtrain.storage.shards import Shard
from kgtrain.storage.tables import AsyncStore, EmbeddingTable, LocalStore, Store


def uses_bfloat16(settings: Settings) -> bool:
    precision = settings.numerics.precision
    wanted = BFLOAT16_IS_FASTER if precision == "auto" else precision == "bfloat16"
    return wanted and settings.is_fused


def make_loss(settings: Settings, tables: Mapping[str, TableSpec], timers: Timers) -> BatchLoss:
    if not settings.is_fused:
        from kgtrain.heads.link.plain import PlainLinkLoss

        return PlainLinkLoss(settings, tables, timers)
    link = ProjectedLinkLoss if PROJECTIONS in tables else FusedLinkLoss
    head = FusedDecoderLoss if settings.distils else link
    return head(settings, tables, timers, uses_bfloat16(settings))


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

    def on_tables(self, tables: Mapping[str, EmbeddingTable]) -> Steps:
        settings = self._settings
        if not settings.compute.gpus:
            store = AsyncStore if settings.train.async_update else LocalStore
            blocks, sampler = gradient_blocks(self._specs, settings), self._sampler()
            parts = self._on_host(sampler, store(tables, blocks))
            if not settings.variance.is_on:
                return HostSteps(*parts)
            values, beat = (
                {n: t.values.array for n, t in tables.items()},
                self._group.heartbeat.beat,
            )
            scsg = Scsg(settings.variance, values, blocks, sampler.epoch, beat)
            if scsg.first >= max(settings.rounds, 1):
                log.warning("--variance_reduction has no effect: --vr_from_epoch is past the end")
            return ScsgSteps(*parts, scsg)
        from kgtrain.heads.link import device_step
        from kgtrain.heads.link.device_layout import StepLayout
        from kgtrain.kernels.cuda import devices
        from kgtrain.storage import staged_host

        layout, device = StepLayout(settings, self._specs), devices.device_of(settings.compute)
        if not settings.compute.mix_cpu_gpu:
            return device_step.ResidentSteps(
                settings, layout, tables, self._edges, device, self._timers
            )
        kept = staged_host.owned_rows(settings, layout, self._edges[0], self._group)
        return staged_host.MixedSteps(
            settings, layout, tables, kept, self._sampler(), device, self._timers
        )

    def on_shards(self, shards: Mapping[str, Shard], ranks: Group) -> Steps:
        settings = self._settings
        if not settings.compute.gpus:
            store = OverlappedStore if settings.train.async_update else ShardedStore
            blocks = gradient_blocks(self._specs, settings)
            own = store(shards, blocks, ranks, settings.halves_rows)
            return HostSteps(*self._on_host(self._sampler(), own))
        from kgtrain.heads.link.device_layout import StepLayout
        from kgtrain.kernels.cuda import devices
        from kgtrain.storage import staged_shards

        layout, device = StepLayout(settings, self._specs), devices.device_of(settings.compute)
        ranks.link_devices(device.place, settings.compute.hang_timeout)
        sampler = self._sampler()
        return staged_shards.ShardedSteps(
            settings, layout, shards, ranks, sampler, device, self._timers
        )

    def _on_host(
        self, sampler: Sampler, store: Store
    ) -> tuple[Callable[[int], Batch], Store, BatchLoss, Timers, str]:
        head = make_loss(self._settings, self._specs, self._timers)
        precision = "bfloat16" if uses_bfloat16(self._settings) else "float32"
        entities = self._specs[ENTITIES].rows
        batches = collating(sampler, self._targets, entities) if self._targets else sampler.batch
        return batches, store, head, self._timers, precision

    def _sampler(self) -> Sampler:
        entities = self._specs[ENTITIES].rows
        edges = edge_sampler(*self._edges, entities)
        return Sampler(edges, entities, self._settings, self._group.rank, self._domains)
