"""A worker's device: its memory, a side stream for transfers, and the capture of CUDA graphs."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import numpy as np
import torch
from torch import Tensor

from kgtrain.errors import KgtrainError, log
from kgtrain.launcher import place_on_host
from kgtrain.machine import available_bytes
from kgtrain.settings import ComputeSettings

Work = Callable[[], None]

_STAND_IN = "KGTRAIN_CPU_AS_GPU"
_EAGER_CALLS = 2  # before a capture, during which no kernel or library may be loaded


class Device:
    """The CPU in a GPU's place. It does each piece of work as that is queued."""

    place = torch.device("cpu")
    has_tensor_cores = False

    @property
    def has_triton(self) -> bool:
        return os.environ.get(_STAND_IN) == "triton"

    def free_bytes(self) -> int:
        return available_bytes()

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """Host memory that a transfer can use while the host goes on. It outlasts that transfer."""
        return torch.empty(shape, dtype=dtype)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.place)

    def send(self, values: np.ndarray, out: Tensor | None = None) -> Tensor:
        """Queue the transfer of a small array."""
        dtype = torch.from_numpy(np.empty(0, values.dtype)).dtype
        staged = self.pinned(values.shape, dtype)
        staged.numpy()[...] = values
        out = torch.empty(values.shape, dtype=dtype, device=self.place) if out is None else out
        return out.copy_(staged, non_blocking=True)

    def aside(self) -> AbstractContextManager[object]:
        """Work that is queued in here goes to the side stream."""
        return nullcontext()

    def join(self) -> None:
        """From here on, each stream waits for what the other has been given so far."""

    def wait(self) -> None:
        """The host waits for the current stream."""

    def products(self, precision: str) -> AbstractContextManager[object]:
        """In here, products of float32 operands are TF32 if that is the `precision`."""
        return nullcontext()

    def replayed(self, *works: Work) -> list[Work]:
        """The same works, faster. They may keep no state on the host, and never run together."""
        return [*works]


class CudaDevice(Device):
    def __init__(self, number: int) -> None:
        self.place = torch.device("cuda", number)
        self.has_tensor_cores = torch.cuda.get_device_capability(number)[0] >= 8
        self._side, self._capturing = (torch.cuda.Stream(self.place) for _ in range(2))

    @property
    def has_triton(self) -> bool:
        return True

    def free_bytes(self) -> int:
        pooled = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
        return torch.cuda.mem_get_info(self.place)[0] + pooled

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)  # PyTorch pools these

    def aside(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._side)

    def join(self) -> None:
        main = torch.cuda.current_stream()
        main.wait_stream(self._side)
        self._side.wait_stream(main)

    def wait(self) -> None:
        torch.cuda.current_stream().synchronize()

    @contextmanager
    def products(self, precision: str) -> Iterator[None]:
        matmul = torch.backends.cuda.matmul
        before = matmul.fp32_precision
        matmul.fp32_precision = "ieee" if precision == "float32" else "tf32"
        try:
            yield
        finally:
            matmul.fp32_precision = before

    def replayed(self, *works: Work) -> list[Work]:
        pool = torch.cuda.graph_pool_handle()
        return [_Replay(work, self._capturing, pool) for work in works]


class _Replay:
    """The first calls do the work as it stands. It is then captured, and replayed from there on."""

    def __init__(self, work: Work, stream: torch.cuda.Stream, pool: object) -> None:
        self._work, self._stream, self._pool, self._calls = work, stream, pool, 0

    def __call__(self) -> None:
        self._calls += 1
        if self._calls <= _EAGER_CALLS:
            main = torch.cuda.current_stream()
            self._stream.wait_stream(main)
            with torch.cuda.stream(self._stream):
                self._work()
            main.wait_stream(self._stream)
            return
        if self._calls == _EAGER_CALLS + 1:
            self._capture()
        self._work()

    def _capture(self) -> None:
        gc.collect()  # to free an earlier graph in the middle would spoil the capture
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer context restores the stream, which a failed capture leaves as its own.
            # NCCL's watchdog thread asks after events meanwhile, which only this mode allows.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),  # type: ignore[arg-type]
            ):
                self._work()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            log.warning(f"the step cannot be a CUDA graph, so it is slower: {first_line(error)}")
        else:
            self._work = graph.replay


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def memory_of(gpus: tuple[int, ...]) -> int:
    """The bytes of the smallest of these GPUs, which must be there. None of them is started."""
    if os.environ.get(_STAND_IN):
        return available_bytes() // len(gpus)
    if not torch.backends.cuda.is_built():
        raise KgtrainError(
            f"PyTorch {torch.__version__} is built without CUDA: install a CUDA build of it, "
            "or give --gpu -1 for the CPU"
        )
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if max(gpus) >= count:
        choices = (
            f"give --gpu numbers from 0 to {count - 1}" if count else "give --gpu -1 for the CPU"
        )
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        limit = "" if listed is None else f" under CUDA_VISIBLE_DEVICES={listed}"
        raise KgtrainError(f"there is no GPU {max(gpus)}: PyTorch finds {count}{limit}; {choices}")
    return min(torch.cuda.get_device_properties(number).total_memory for number in gpus)


def say_if_idle() -> None:
    """For a run that has named no device."""
    if count := torch.cuda.device_count():
        every = f", or --gpu {' '.join(map(str, range(count)))} for all {count}" * (count > 1)
        log.info(f"This run is on the CPU. To use a GPU, add --gpu 0{every}.")


def device_of(compute: ComputeSettings) -> Device:
    """This worker's. A host's workers take the GPUs in turn."""
    memory_of(compute.gpus)
    if os.environ.get(_STAND_IN):
        return Device()
    number = compute.gpus[place_on_host() % len(compute.gpus)]
    torch.cuda.set_device(number)
    return _started(number)


@cache
def _started(number: int) -> CudaDevice:
    return CudaDevice(number)


@contextmanager
def out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Only PyTorch's own allocator has a class for it. The driver and cuBLAS have these words.
        words = "out of memory", "ALLOC_FAILED"
        if isinstance(error, torch.OutOfMemoryError) or any(each in str(error) for each in words):
            raise KgtrainError(f"the GPU is out of memory: {remedy}") from error
        raise
