"""What is worked out from a model later, and kept in its folder: calibrations, and its index."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.arrays import Floats
from kgtrain.model import files

FORMAT_VERSION = 1
CALIBRATION, INDEX = "calibration.json", "index.json"
MIXTURE = "mixture-{}.json"  # with one memory: the mix, and the calibration of its scores
INDEX_FILES = {"predict": "predict.faiss", "similar": "similar.faiss"}
_ROWS_STAMPED = 64


def stamp(tables: Mapping[str, Floats]) -> str:
    """Tells a model from one that had its folder before."""
    crc = 0
    for _, table in sorted(tables.items()):
        rows = np.linspace(0, len(table) - 1, _ROWS_STAMPED).astype(int)
        crc = zlib.crc32(rows.tobytes() + table[rows].tobytes(), crc)
    return f"{crc:08x}"


def read_note(path: Path) -> dict[str, Any]:
    """Empty if there is none."""
    return files.read_versioned(path, FORMAT_VERSION) if path.exists() else {}


def stamped(note: Mapping[str, Any], tables: Mapping[str, Floats]) -> dict[str, Any]:
    return {**note, "format_version": FORMAT_VERSION, "stamp": stamp(tables)}


@contextmanager
def aside(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once it is whole."""
    new = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with files.writing(path):
            yield new
            files.flush(new)
            new.replace(path)
    finally:
        if new.exists():
            new.unlink()


def write_note(path: Path, note: Mapping[str, Any]) -> None:
    with aside(path) as new:
        new.write_text(json.dumps(note) + "\n")
