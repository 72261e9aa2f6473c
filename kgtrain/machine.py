"""The memory and the cores that this process may use, a container's limits included."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

from kgtrain.errors import KgtrainError

_ROOT = Path("/sys/fs/cgroup")
# (limit, use, statistics) of memory, and the files of the CPU's quota and period, in v2 and v1.
_MEMORY = [
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
]
_QUOTAS = [("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")]


def available_bytes(cgroups: Path = _ROOT) -> int:
    available = int(psutil.virtual_memory().available)
    for names in _MEMORY:
        with suppress(OSError, ValueError):  # no such group, or no limit on it
            limit, use, statistics = ((cgroups / name).read_text() for name in names)
            counts = dict(line.split() for line in statistics.splitlines())
            cached = sum(int(counts.get(name, 0)) for name in ("active_file", "inactive_file"))
            available = min(available, int(limit) - int(use) + cached)
    return available


def allowed_cores(cgroups: Path = _ROOT) -> int:
    """Physical ones: two threads of a core share the vector unit that sets the pace."""
    cores = int(psutil.cpu_count(logical=False) or os.cpu_count() or 1)
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for names in _QUOTAS:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroups / n).read_text() for n in names).split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def require_memory(needed: int, what: str, remedy: str, available: int = 0) -> None:
    """Refuse now what the system would grant lazily, and later kill the process for."""
    available = available or available_bytes()
    if needed > available:
        raise KgtrainError(
            f"{what} need {needed:,} bytes of memory, and {available:,} are available: {remedy}"
        )
