"""Which implementation of the head a run gets."""

from kgtrain.heads.fused import FusedLinkHead
from kgtrain.heads.link import Head
from kgtrain.heads.projected import ProjectedLinkHead
from kgtrain.kernels.cpu import BFLOAT16_IS_FASTER
from kgtrain.kernels.threads import Threads
from kgtrain.scoring.spec import ScoreSpec
from kgtrain.settings import Settings
from kgtrain.timers import Timers


def uses_bfloat16(settings: Settings) -> bool:
    precision = settings.numerics.precision
    wanted = BFLOAT16_IS_FASTER if precision == "auto" else precision == "bfloat16"
    return wanted and settings.compute.fused


def make_head(settings: Settings, timers: Timers) -> Head:
    spec = ScoreSpec.of(settings.model)
    if not settings.compute.fused:
        from kgtrain.heads.plain import PlainLinkHead

        return PlainLinkHead(spec, settings.loss, settings.batch, timers)
    head = ProjectedLinkHead if spec.projected else FusedLinkHead
    threads = Threads(settings.compute.num_thread)
    return head(spec, settings.loss, settings.batch, timers, threads, uses_bfloat16(settings))
