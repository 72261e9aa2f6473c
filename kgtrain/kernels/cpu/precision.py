"""Which products are the fastest on this CPU.

That follows from its features and never from a timing, so a seeded run repeats.
"""

from collections.abc import Set
from functools import cache

from kgtrain.config.settings import Settings
from kgtrain.kernels.cpu.jit import FEATURES, LANES

FLOAT32, BFLOAT16, INT16, INT8 = "float32", "bfloat16", "int16", "int8"
# Some CPUs with AVX2 take each vector in two halves, and nothing in their features says so.
_FLOAT32_FLOPS = {16: 9e10, 8: 6e10, 4: 3e10}
_AMX_FLOPS = 3.5e11
_INT8_WIDTHS = range(128, 4097)  # with fewer floats it gains little, and with more it is too coarse


@cache
def has_amx() -> bool:
    """Whether this process may use Intel's matrix unit, which the system has to grant."""
    if "amx-bf16" not in FEATURES:
        return False
    import torch

    return bool(torch.backends.mkldnn.is_available() and torch.cpu._init_amx())


def has_fast_int16(features: Set[str]) -> bool:
    """Without VNNI a product takes two instructions, and so gains only where units are to spare."""
    if "avx512f" in features:
        return "avx512vnni" in features
    is_before_zen3 = "sse4a" in features and "vaes" not in features  # AMD alone has SSE4a
    return "avx2" in features and not is_before_zen3


def fastest(features: Set[str], amx: bool) -> str:
    # The vector instruction for bfloat16 doubles the rate of products on AMD, and halves Intel's.
    if amx or {"avx512bf16", "sse4a"} <= features:
        return BFLOAT16
    return INT16 if has_fast_int16(features) else FLOAT32


def precision_of(settings: Settings) -> str:
    """Of a step's products."""
    if not settings.is_fused:
        return FLOAT32
    wanted = settings.numerics.precision
    if wanted != "auto":
        return wanted
    suits = settings.model.score.is_product and settings.model.entity_dim in _INT8_WIDTHS
    return INT8 if suits and has_fast_int16(FEATURES) and not has_amx() else beside_scores(INT8)


def beside_scores(precision: str) -> str:
    """That of the other products, since int8 is for scores alone."""
    return fastest(FEATURES, has_amx()) if precision == INT8 else precision


def uses_bfloat16(settings: Settings) -> bool:
    """For a head that computes in PyTorch, and so has no integer products."""
    is_own = settings.numerics.precision != INT8 or settings.model.has_embeddings
    return is_own and beside_scores(precision_of(settings)) == BFLOAT16


def nominal_flops(precision: str) -> float:
    """What one core of this kind does in matrix products, roughly."""
    precision = beside_scores(precision)
    if precision == BFLOAT16 and has_amx():
        return _AMX_FLOPS
    is_fast = (
        has_fast_int16(FEATURES) if precision == INT16 else precision == fastest(FEATURES, False)
    )
    return _FLOAT32_FLOPS[LANES] * (2 if is_fast and precision != FLOAT32 else 1)
