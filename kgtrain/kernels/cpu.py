"""What the CPU that numba compiles for has to offer.

The choices here follow from its features and never from a timing, so a seeded run repeats.
"""

import platform

from numba.core import codegen, config

# numba's own override is honoured, which lets the tests run the kernels of a lesser CPU.
_listed = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = frozenset(name[1:] for name in _listed.split(",") if name.startswith("+"))

# Floats in one vector register.
LANES = 16 if "avx512f" in FEATURES else 8 if "avx" in FEATURES else 4
REGISTERS = 32 if LANES == 16 or platform.machine() in ("arm64", "aarch64") else 16

HAS_BFLOAT16 = LANES == 16 and "avx512bf16" in FEATURES
# The instruction doubles the rate of products on AMD, which alone has SSE4a. No gain has been
# measured on Intel, where fast bfloat16 means another unit (AMX).
BFLOAT16_IS_FASTER = HAS_BFLOAT16 and "sse4a" in FEATURES


def nominal_flops(bfloat16: bool) -> float:
    """What one core of this kind does in matrix products, roughly."""
    # Some CPUs with AVX2 take each vector in two halves, and nothing in their features says so.
    return 1.8e11 if bfloat16 and BFLOAT16_IS_FASTER else {16: 9e10, 8: 5e10, 4: 3e10}[LANES]
