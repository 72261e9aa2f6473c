"""Copies a peer's ComplEx tables while it trains, so that one program can rank them all."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

CORES = len(os.sched_getaffinity(0))
DATA, OUT = map(Path, sys.argv[1:3])
_MARKS = sys.argv[3:]


def record(
    entity_names: Sequence[str],
    relation_names: Sequence[str],
    entities: Callable[[], Any],
    relations: Callable[[], Any],
) -> None:
    """Start copying. A row is its real half, then its imaginary; inverse relations come last.

    The clock starts at the first update, and the process group ends with the last copy.
    """
    (OUT / "names.json").write_text(json.dumps([list(entity_names), list(relation_names)]))
    untrained = np.array(relations())

    def copy() -> None:
        while np.array_equal(relations(), untrained):
            time.sleep(0.05)
        start = time.monotonic()
        for mark in _MARKS:
            time.sleep(max(0, start + float(mark) - time.monotonic()))
            np.savez(OUT / f"{mark}.npz", entities=entities(), relations=relations())
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=copy, daemon=True).start()
