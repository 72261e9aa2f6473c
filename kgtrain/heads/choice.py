"""Which implementation of the head a run gets."""

from collections.abc import Mapping

from kgtrain.heads.decoder import FusedDecoderHead
from kgtrain.heads.fused import FusedLinkHead
from kgtrain.heads.link import Head
from kgtrain.heads.projected import ProjectedLinkHead
from kgtrain.kernels.cpu import BFLOAT16_IS_FASTER
from kgtrain.scoring.spec import PROJECTIONS, TableSpec
from kgtrain.settings import Settings
from kgtrain.timers import Timers


def uses_bfloat16(settings: Settings) -> bool:
    precision = settings.numerics.precision
    wanted = BFLOAT16_IS_FASTER if precision == "auto" else precision == "bfloat16"
    return wanted and settings.is_fused


def make_head(settings: Settings, tables: Mapping[str, TableSpec], timers: Timers) -> Head:
    if not settings.is_fused:
        from kgtrain.heads.plain import PlainLinkHead

        return PlainLinkHead(settings, tables, timers)
    link = ProjectedLinkHead if PROJECTIONS in tables else FusedLinkHead
    head = FusedDecoderHead if settings.distils else link
    return head(settings, tables, timers, uses_bfloat16(settings))
