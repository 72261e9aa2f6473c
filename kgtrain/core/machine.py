"""The memory and the cores that this process may use, within any cgroup's or ulimit's limits."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path, PurePosixPath

import psutil

from kgtrain.core.errors import KgtrainError

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The files of a limit on memory and of its use, and those of the CPU's quota and period: v2, v1.
_MEMORY = [
    ("memory.max", "memory.current"),
    ("memory.high", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
]
_QUOTAS = [("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
# What PyTorch and DGL map when they are loaded, and the threads and allocators after them.
_LIBRARY_BYTES, _THREAD_BYTES = 700_000_000, 500_000_000
_LIMIT = ContextVar("limit", default=math.inf)  # the user's, in bytes
_MARGIN = 1.05  # what a process holds varies from run to run


@contextmanager
def memory_limit() -> Iterator[None]:
    """A limit that is set in here ends with it."""
    token = _LIMIT.set(_LIMIT.get())
    try:
        yield
    finally:
        _LIMIT.reset(token)


def limit_memory(size: float) -> None:
    """From now on, what is available leaves this process and its workers within so many bytes."""
    _LIMIT.set(size)


def release_unused() -> None:
    import pyarrow as pa

    pa.default_memory_pool().release_unused()


def _resident_bytes() -> int:
    """Without mapped files, which the system can drop, where it tells them apart."""
    sizes = psutil.Process().memory_info()
    return sizes.rss - getattr(sizes, "shared", 0)


def require_memory(needed: int, what: str, remedy: str, available: int = 0) -> None:
    """Refuse now what the system would grant lazily, and later kill the process for."""
    available = available or available_bytes()
    if needed > available:
        limit = " under `ulimit -v`" * (address_bytes() < shared_bytes())
        if (least := needed + _resident_bytes()) > _LIMIT.get():
            limit, megabytes = " under --ram_limit", math.ceil(least * _MARGIN / 1e7) * 10
            remedy = f"raise that to {megabytes}MB, or {remedy}"
        left = f"{available:,}" if available > 1 else "none"
        raise KgtrainError(
            f"{what} need {needed:,} bytes of memory, and {left} are available{limit}: {remedy}"
        )


def available_bytes(processes: int = 1) -> int:
    """For each of so many."""
    return max(min(shared_bytes() // processes, address_bytes()), 1)


def shared_bytes(cgroups: Path = _ROOT, membership: Path = _MEMBERSHIP) -> int:
    """What this process and those that it starts may take between them."""
    available = int(min(psutil.virtual_memory().available, _LIMIT.get() - _resident_bytes()))
    for group in _groups(cgroups, membership, "memory"):
        for names in _MEMORY:
            with suppress(OSError, ValueError):  # no such group, or no limit on it
                limit, use = (int((group / name).read_text()) for name in names)
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                # In v1, only the totals count the groups below.
                kinds = "active_file", "inactive_file"
                cached = sum(int(counts.get(f"total_{k}", counts.get(k, 0))) for k in kinds)
                available = min(available, limit - use + cached)
    return max(available, 1)


def address_bytes() -> int:
    """What `ulimit -v` leaves a process, each for itself, once it has its libraries."""
    if sys.platform != "linux":  # the others do not enforce it
        return sys.maxsize
    process = psutil.Process()
    if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) == psutil.RLIM_INFINITY:
        return sys.maxsize
    to_come = _THREAD_BYTES + _LIBRARY_BYTES * ("torch" not in sys.modules)
    return max(int(limit - process.memory_info().vms - to_come), 1)


def allowed_cores(cgroups: Path = _ROOT, membership: Path = _MEMBERSHIP) -> int:
    """Physical ones: two threads of a core share the vector unit that sets the pace."""
    cores = int(psutil.cpu_count(logical=False) or os.cpu_count() or 1)
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _groups(cgroups, membership, "cpu"):
        for names in _QUOTAS:
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def _groups(root: Path, membership: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, since each one's limit holds."""
    own = {"": "/", controller: "/"}  # by hierarchy: v2's, and v1's for the controller
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own |= dict.fromkeys(own.keys() & controllers.split(","), path)
    for hierarchy, path in own.items():
        for group in [PurePosixPath(path), *PurePosixPath(path).parents]:
            yield root / hierarchy / str(group).lstrip("/")
