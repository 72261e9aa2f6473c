"""Compiles kernels from their annotations, and caches them on disk."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_args

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from kgtrain.arrays import Floats, Ids
from kgtrain.cache import cache_folder
from kgtrain.errors import log

# Rows may lie at any stride, but vector loads take the floats of a row to be adjacent.
Matrix = Annotated[Floats, types.Array(types.float32, 2, "A", readonly=True)]
OutMatrix = Annotated[Floats, types.Array(types.float32, 2, "A")]
Vector = Annotated[Floats, types.Array(types.float32, 1, "C", readonly=True)]
OutVector = Annotated[Floats, types.Array(types.float32, 1, "C")]
Index = Annotated[Ids, types.Array(types.int64, 1, "C", readonly=True)]
OutIndex = Annotated[Ids, types.Array(types.int64, 1, "C")]
IndexMatrix = Annotated[Ids, types.Array(types.int64, 2, "C", readonly=True)]
OutIndexMatrix = Annotated[Ids, types.Array(types.int64, 2, "C")]
NarrowIndex = Annotated[NDArray[np.int32], types.Array(types.int32, 1, "C", readonly=True)]
OutMaskMatrix = Annotated[NDArray[np.bool_], types.Array(types.boolean, 2, "C")]
Mask = Annotated[NDArray[np.bool_], types.Array(types.boolean, 1, "C", readonly=True)]
MaskMatrix = Annotated[NDArray[np.bool_], types.Array(types.boolean, 2, "C", readonly=True)]
OutMask = Annotated[NDArray[np.bool_], types.Array(types.boolean, 1, "C")]

_SCALARS = {int: types.int64, float: types.float32, bool: types.boolean}
# Kernels allocate nothing, so taking a row need not count references (_nrt).
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile a function on import, so that a parent has cached it before its workers start."""
    signature = tuple(
        _SCALARS.get(annotation) or get_args(annotation)[1]
        for name, annotation in function.__annotations__.items()
        if name != "return"
    )
    users_folder = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = _kernel_cache()
    try:
        return cast(Function, numba.njit(signature, cache=True, nogil=True, **_OPTIONS)(function))
    finally:
        numba.config.CACHE_DIR = users_folder


def inline(function: Function) -> Function:
    """Compile a function into the kernels that call it. It may take and return tiles."""
    compiler = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
    return cast(Function, compiler(function))


@cache
def _kernel_cache() -> str:
    # numba notices a change in a kernel's own file only, so the folder is named for all of them.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder() / "kernels")
    folder = root / hashlib.sha256(sources).hexdigest()[:16]
    is_new = not os.path.isdir(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        log.warning(
            f"cannot write {folder}, so every run compiles its kernels again; "
            "set KGTRAIN_CACHE to a writable folder"
        )
        # Workers inherit the variable, and with it the parent's work.
        os.environ["NUMBA_CACHE_DIR"] = temporary = tempfile.mkdtemp(prefix="kgtrain-kernels-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        return str(Path(temporary) / folder.name)
    if is_new:
        log.info("Compiling kernels for this CPU. This takes up to a minute, once.")
    return str(folder)
