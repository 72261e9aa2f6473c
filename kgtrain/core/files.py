"""Files that are written and read in blocks, with a checksum, and the names that several know."""

import io
import json
import math
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pyarrow as pa

from kgtrain.core.arrays import Readable, Sliced, blocks_of
from kgtrain.core.errors import KgtrainError
from kgtrain.core.system import flush

# In a run folder.
MODEL_FOLDER, CHECKPOINTS = "model", "checkpoints"
SETTINGS, METRICS = "settings.toml", "metrics.jsonl"
CONFIG = "config.json"  # of a model, ours or DGL-KE's
# Of a graph.
ENTITY_NAMES, RELATION_NAMES = "entity_names.json", "relation_names.json"
Blocks = Iterable[Any]  # of bytes, or of contiguous arrays
_BYTES_AT_ONCE = 1 << 22
_NAMES_AT_ONCE = 1 << 16
_TEXT_AT_ONCE = 1 << 16  # bytes, whose strings then reuse the memory of the last


def is_repeat(run: Path) -> bool:
    """Whether it has the name of a run of `kgtrain train --repeats`."""
    return bool(re.fullmatch(r"run-[1-9][0-9]*", run.name))


def repeats_in(folder: Path) -> list[Path]:
    """The runs of `kgtrain train --repeats`, in order, unless the folder is a run itself."""
    found = [] if (folder / SETTINGS).exists() else filter(is_repeat, folder.glob("run-*"))
    runs = (path for path in found if (path / SETTINGS).exists())
    return sorted(runs, key=lambda path: int(path.name.removeprefix("run-")))


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    try:
        yield
    except (SyntaxError, TokenError, OverflowError) as error:  # from NumPy's reader of headers
        raise KgtrainError(f"cannot use {path}: it is damaged") from error
    except (OSError, EOFError, ValueError, KeyError, TypeError, KgtrainError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise KgtrainError(f"cannot use {path}: {reason}") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KgtrainError(f"cannot write {path}: {error.strerror or error}") from error


def write(path: Path, blocks: Blocks) -> int:
    """Returns the file's CRC-32."""
    crc = 0
    with open(path, "wb") as file:
        for block in blocks:
            file.write(block)
            crc = zlib.crc32(block, crc)
    return crc


def checksum(path: Path) -> int:
    with open(path, "rb") as file:
        return checksum_of(iter(lambda: file.read(_BYTES_AT_ONCE), b""))


def checksum_of(blocks: Blocks) -> int:
    """That of the file which they would make."""
    return reduce(lambda crc, block: zlib.crc32(block, crc), blocks, 0)


def flush_folder(folder: Path) -> None:
    for path in [*folder.iterdir(), folder]:
        flush(path)


def link(source: Path, target: Path) -> None:
    """Give a file a second name, which must be free."""
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        shutil.copy2(source, target)


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """A JSON object with that `format_version`, or an earlier one."""
    with reading(path):
        values = dict(json.loads(path.read_bytes()))
        if (found := values["format_version"]) not in range(1, version + 1):
            raise ValueError(
                f"it has format {found!r}, and this version reads format {version}: upgrade kgtrain"
            )
    return values


def json_blocks(value: Any) -> Blocks:
    return [json.dumps(value, indent=2).encode() + b"\n"]


def rows_at_once(array: Readable) -> int:
    return max(1, _BYTES_AT_ONCE // (math.prod(array.shape[1:]) * array.dtype.itemsize))


def array_blocks(array: Readable) -> Blocks:
    """A row-major .npy file."""
    header = io.BytesIO()
    description = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(header, description)
    yield header.getvalue()
    yield from map(np.ascontiguousarray, blocks_of(array, rows_at_once(array)))


def read_into(path: Path, out: Sliced) -> int:
    """Fill an array from a .npy file, which is not mapped. Returns the file's CRC-32."""
    with open(path, "rb") as file:
        np.lib.format.read_magic(file)
        if np.lib.format.read_array_header_1_0(file) != (out.shape, False, out.dtype):
            raise ValueError(f"it does not hold {out.dtype} values of shape {out.shape}")
        header = file.tell()
        file.seek(0)
        crc = zlib.crc32(file.read(header))
        buffer = np.empty((min(rows := rows_at_once(out), len(out)), *out.shape[1:]), out.dtype)
        for start in range(0, len(out), rows):
            block = buffer[: len(out) - start]
            if file.readinto(block.data) < block.nbytes:
                raise EOFError("it is cut short")
            crc = zlib.crc32(block.data, crc)
            out[start : start + len(block)] = block
    return crc


def name_blocks(names: pa.Array) -> Blocks:
    """A JSON list, with a name on each line."""
    for start in range(0, len(names), _NAMES_AT_ONCE):
        block = names[start : start + _NAMES_AT_ONCE].to_pylist()
        items = json.dumps(block, ensure_ascii=False, separators=(",\n", ":"))[1:-1]
        yield (",\n" if start else "[\n").encode() + items.encode()
    yield b"\n]\n"


def read_names(path: Path) -> Iterator[pa.Array]:
    """In blocks. No JSON string spans lines, so any run of a list's lines holds whole ones."""
    with open(path, "rb") as file:
        while lines := file.read(_TEXT_AT_ONCE) + file.readline():
            items = lines.strip(b"[], \t\r\n")
            yield pa.array(json.loads(b"[" + items + b"]"), pa.large_string())
