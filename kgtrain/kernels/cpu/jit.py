"""Compiles kernels from their annotations for this CPU, and caches them on disk."""

import atexit
import hashlib
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import cache, update_wrapper
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_args

import numba
import numpy as np
from numba import types
from numba.core import codegen, config, event
from numba.core.compiler_lock import global_compiler_lock
from numpy.typing import NDArray

from kgtrain.core.arrays import Floats, Ids
from kgtrain.core.errors import log
from kgtrain.core.system import cache_folder

# numba's own override is honoured, which lets the tests run the kernels of a lesser CPU.
_listed = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = frozenset(name[1:] for name in _listed.split(",") if name.startswith("+"))
# Floats in one vector register.
LANES = 16 if "avx512f" in FEATURES else 8 if "avx" in FEATURES else 4
REGISTERS = 32 if LANES == 16 or platform.machine() in ("arm64", "aarch64") else 16
HAS_BFLOAT16 = LANES == 16 and "avx512bf16" in FEATURES
# Rows may lie at any stride, but vector loads take the floats of a row to be adjacent.
Matrix = Annotated[Floats, types.Array(types.float32, 2, "A")]
Vector = Annotated[Floats, types.Array(types.float32, 1, "C")]
Index = Annotated[Ids, types.Array(types.int64, 1, "C")]
IndexMatrix = Annotated[Ids, types.Array(types.int64, 2, "C")]
NarrowIndex = Annotated[NDArray[np.int32], types.Array(types.int32, 1, "C")]
Bytes = Annotated[NDArray[np.int8], types.Array(types.int8, 2, "C")]
Matrices = Annotated[Floats, types.Array(types.float32, 3, "A")]
Cube = Annotated[Floats, types.Array(types.float32, 3, "C")]
DenseMatrix = Annotated[Floats, types.Array(types.float32, 2, "C")]
Flags = Annotated[NDArray[np.bool_], types.Array(types.boolean, 1, "C")]
FlagMatrix = Annotated[NDArray[np.bool_], types.Array(types.boolean, 2, "C")]
T = TypeVar("T")
Out = Annotated[T, "written"]  # any other array may be read-only
_SCALARS = {int: types.int64, float: types.float32, bool: types.boolean}
# Kernels allocate nothing, so taking a row need not count references (_nrt).
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
Function = TypeVar("Function", bound=Callable[..., Any])


class Kernel:
    """A function that is compiled, or read from the cache, when it is first needed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._folder = function, _kernel_cache()
        self._compiled: Any = None
        update_wrapper(self, function)

    def __call__(self, *arguments: Any) -> Any:
        return (self._compiled or self.load())(*arguments)

    @property
    def _numba_type_(self) -> Any:
        """What another kernel sees, when it calls this one."""
        return numba.typeof(self.load())

    def load(self) -> Any:
        with global_compiler_lock:
            if not self._compiled:
                began = working_time()
                self._compiled = self._compile()
                _loading.seconds = time.perf_counter() - began  # with any that it loaded
        return self._compiled

    def _compile(self) -> Any:
        kinds = self._function.__annotations__
        signature = tuple(_type(kind) for name, kind in kinds.items() if name != "return")
        users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, self._folder
        try:
            with event.install_listener("numba:compile", _loading):
                return numba.njit(signature, cache=True, nogil=True, **_OPTIONS)(self._function)
        finally:
            numba.config.CACHE_DIR = users_folder


class _Loading(event.Listener):
    """Hears of each kernel that the cache lacks."""

    seconds, _is_told = 0.0, False

    def on_start(self, _: object) -> None:
        if not self._is_told:
            self._is_told = True
            log.info("Compiling kernels for this CPU. Later runs will reuse them.")

    def on_end(self, _: object) -> None: ...


_loading = _Loading()


def loading_seconds() -> float:
    """That kernels have taken so far, and that a forecast of later work must leave out."""
    return _loading.seconds


def working_time() -> float:
    """A clock that stands still while kernels load."""
    return time.perf_counter() - loading_seconds()


def kernel(function: Function) -> Function:
    return cast(Function, Kernel(function))


def _type(annotation: Any) -> Any:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    _, array, *written = get_args(annotation)
    return array.copy(readonly=not written)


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
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        log.warning(
            f"cannot write {folder}, so every run compiles its kernels again; "
            "set KGTRAIN_CACHE to a writable folder"
        )
        # Workers inherit the variable, and so share their work.
        os.environ["NUMBA_CACHE_DIR"] = temporary = tempfile.mkdtemp(prefix="kgtrain-kernels-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        return str(Path(temporary) / folder.name)
    return str(folder)
