"""Tables in host memory, with their Adagrad state."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import psutil

from kgtrain.distributed.shared import SharedArray
from kgtrain.errors import KgtrainError
from kgtrain.scoring.spec import TableSpec
from kgtrain.seeds import Stream, generator

# (limit, use, statistics) of a container, under cgroup v2 and v1.
_CGROUPS = [
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
]


@dataclass(frozen=True)
class Table:
    values: SharedArray  # (rows, width) float32
    state: SharedArray  # (rows,) float32: the sum of mean(g²) so far

    @classmethod
    def random(cls, spec: TableSpec, seed: int, number: int) -> Self:
        values = SharedArray.zeros((spec.rows, spec.width), np.float32)
        generator(seed, Stream.TABLE, number).random(dtype=np.float32, out=values.array)
        values.array -= 0.5
        values.array *= 2 * spec.init_range
        return cls(values, SharedArray.zeros((spec.rows,), np.float32))


def table_bytes(spec: TableSpec) -> int:
    return 4 * spec.rows * (spec.width + 1)


def available_bytes(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    available = int(psutil.virtual_memory().available)
    for names in _CGROUPS:
        try:
            limit, use, statistics = ((cgroups / name).read_text() for name in names)
            counts = dict(line.split() for line in statistics.splitlines())
            cached = sum(int(counts.get(name, 0)) for name in ("active_file", "inactive_file"))
            available = min(available, int(limit) - int(use) + cached)
        except (OSError, ValueError):  # no such group, or no limit on it
            continue
    return available


def require_memory(needed: int, what: str, remedy: str) -> None:
    """Refuse now what the system would grant lazily, and later kill the process for."""
    available = available_bytes()
    if needed > available:
        raise KgtrainError(
            f"{what} need {needed:,} bytes of memory, and {available:,} are available: {remedy}"
        )
