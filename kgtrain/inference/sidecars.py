"""What is worked out from a model later, and kept in its folder: calibrations, indexes and such."""

import json
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.core import atomic, files
from kgtrain.core.arrays import Floats
from kgtrain.core.errors import KgtrainError, require

FORMAT_VERSION = 1
CALIBRATION, INDEX = "calibration.json", "index.json"
INDUCTIVE = "inductive.json"  # the reranker for graphs of other entities
MIXTURE = "mixture-{}.json"  # with one memory: the mix, and the calibration of its scores
INDEX_FILES = {"predict": "predict.faiss", "similar": "similar.faiss"}
_FINGERPRINT_ROWS = 64
# As earlier versions left them in a model folder, if they were stopped.
_HALF_WRITTEN = re.compile(
    r"\.((predict|similar)\.faiss|(calibration|index|mixture-\w+)\.json)\.\d+"
)


def fingerprint(tables: Mapping[str, Floats]) -> str:
    """Tells a model from one that had its folder before."""
    crc = 0
    for _, table in sorted(tables.items()):
        rows = np.linspace(0, len(table) - 1, _FINGERPRINT_ROWS).astype(int)
        crc = zlib.crc32(rows.tobytes() + table[rows].tobytes(), crc)
    return f"{crc:08x}"


def is_of(sidecar: Mapping[str, Any], tables: Mapping[str, Floats]) -> bool:
    return sidecar.get("stamp") == fingerprint(tables)


def read_sidecar(path: Path) -> dict[str, Any]:
    """Empty if there is none."""
    return files.read_versioned(path, FORMAT_VERSION) if path.exists() else {}


def with_fingerprint(sidecar: Mapping[str, Any], tables: Mapping[str, Floats]) -> dict[str, Any]:
    return {**sidecar, "format_version": FORMAT_VERSION, "stamp": fingerprint(tables)}


def write_sidecar(path: Path, sidecar: Mapping[str, Any]) -> None:
    require_own(path.parent, path.name)
    with atomic.new_file(path) as new:
        new.write_text(json.dumps(sidecar) + "\n")


def own_files(folder: Path) -> set[str]:
    """Those that are there. A file of the user may have such a name, but has no fingerprint."""
    paths = [
        folder / CALIBRATION,
        folder / INDEX,
        folder / INDUCTIVE,
        *folder.glob(MIXTURE.format("*")),
    ]
    names = {path.name for path in paths if _own_sidecar(path)}
    names |= {name for use, name in INDEX_FILES.items() if use in _own_sidecar(folder / INDEX)}
    return names | {path.name for path in folder.iterdir() if _HALF_WRITTEN.fullmatch(path.name)}


def require_own(folder: Path, *names: str) -> None:
    """That files of these names may be written."""
    for name in sorted({*names} - own_files(folder)):
        path = folder / name
        require(not path.exists(), f"{path} is not kgtrain's, or is damaged: move it or delete it")


def _own_sidecar(path: Path) -> dict[str, Any]:
    """Empty if it is none."""
    with suppress(KgtrainError):
        if "stamp" in (sidecar := read_sidecar(path)):
            return sidecar
    return {}
