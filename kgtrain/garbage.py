"""Python's collector, in a process that is ours alone."""

import atexit
import gc
from functools import cache


@cache
def collect_rarely() -> None:
    """Full collections go through all that PyTorch and numba hold: a second of a short command."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)
