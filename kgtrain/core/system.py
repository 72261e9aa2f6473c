"""What Linux, macOS and Windows each do in their own way, and this process's own state."""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from kgtrain.core.errors import Interrupted, require

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

IS_WINDOWS = sys.platform == "win32"
# Ctrl-C, a scheduler's, and that of a closed terminal.
SIGNALS = tuple(each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP"))
LOCK = ".lock"  # in a folder


def require_unix(what: str) -> None:
    require(not IS_WINDOWS, f"{what} needs Linux or macOS: on Windows, run it in WSL 2")


def lock(descriptor: int, waits: bool) -> None:
    """Until the file is closed, or the process ends. Raises BlockingIOError if another has it."""
    import filelock  # which is slow to load, and of no use to a command that only reads

    if not filelock.lock_descriptor(descriptor, blocking=waits):
        raise BlockingIOError


@contextmanager
def folder_locked(folder: Path, to_write: bool) -> Iterator[None]:
    """For one writer, or for readers, who need no right to write. On Windows these never wait.

    filelock's shared lock is a database, which a read-only folder could not hold.
    """
    if IS_WINDOWS and not to_write:
        yield
        return
    descriptor = os.open(*(folder / LOCK, os.O_CREAT) if IS_WINDOWS else (folder, os.O_RDONLY))
    try:
        if to_write:
            lock(descriptor, waits=True)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


def flush(path: Path) -> None:
    """Return when a file, or the list of a folder's entries, would survive a power cut."""
    if IS_WINDOWS and path.is_dir():  # which cannot be opened
        return
    descriptor = os.open(path, os.O_RDWR if IS_WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # whose fsync stops at the drive's cache
            with suppress(OSError):  # not every file system has this
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def allocate(descriptor: int, size: int) -> None:
    """Give a file that size. Where the system can, a full disk shows now, and not at a write."""
    os.ftruncate(descriptor, size)
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)


class Handed:
    """An open file on its way to a process that is being started."""

    def __init__(self, descriptor: int) -> None:
        from multiprocessing import reduction

        if sys.platform == "win32":
            read_and_write = 0xC0000000
            self._handle = reduction.DupHandle(msvcrt.get_osfhandle(descriptor), read_and_write)
        else:
            self._handle = reduction.DupFd(descriptor)

    def descriptor(self) -> int:
        if sys.platform == "win32":
            return msvcrt.open_osfhandle(self._handle.detach(), os.O_RDWR)
        return self._handle.detach()


@contextmanager
def signals_blocked() -> Iterator[None]:
    """A child that is started in here never hears them. On Windows it must ignore them itself."""
    if sys.platform == "win32":
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # which unblocks signals, and so must come first
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def signals_handled(
    handler: Callable[[int, object], None], only_fatal: bool = False
) -> Iterator[None]:
    """Not those that are ignored, as under nohup. `only_fatal` leaves those that have a handler."""
    with ExitStack() as stack:
        for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
            before = signal.getsignal(number)
            if before == signal.SIG_DFL or (callable(before) and not only_fatal):
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def signals_deferred() -> Iterator[None]:
    """One that comes in here takes its effect at the end."""
    heard: list[int] = []
    try:
        with signals_handled(lambda number, _: heard.append(number)):
            yield
    finally:
        for number in dict.fromkeys(heard):
            signal.raise_signal(number)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """A signal that would end the process at once first runs the `finally` blocks in here."""
    heard: list[int] = []

    def unwind(number: int, _: object) -> None:
        heard.append(number)
        if len(heard) == 1:
            raise Interrupted(number)

    try:
        with signals_handled(unwind, only_fatal=True):
            yield
    finally:
        if heard:
            signal.raise_signal(heard[0])


def exchange(one: Path, other: Path) -> bool:
    """Swap two paths in one step. False if the system or the file system has no way to."""
    import ctypes

    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here, swap = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    return bool(rename and rename(here, os.fsencode(one), here, os.fsencode(other), swap) == 0)


def peak_bytes() -> int:
    """The most that this process has had resident."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


@cache
def collect_rarely() -> None:
    """Full collections go through all that PyTorch and numba hold: a second of a short command."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


def cache_folder() -> Path:
    if chosen := os.environ.get("KGTRAIN_CACHE"):
        return Path(chosen)
    import platformdirs  # which `benchmarks/gpu.sh` can so do without

    return Path(platformdirs.user_cache_dir("kgtrain"))


@contextmanager
def environment(**values: str) -> Iterator[None]:
    """These variables are set in here, for a library or a child that reads them."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
