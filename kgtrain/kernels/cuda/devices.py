"""A worker's device: its memory, a side stream for transfers, and the capture of CUDA graphs."""

import gc
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.options import ComputeSettings
from kgtrain.core.errors import KgtrainError, log
from kgtrain.core.launcher import is_rank, place_on_host
from kgtrain.core.machine import available_bytes

Work = Callable[[], None]

_STAND_IN = "KGTRAIN_CPU_AS_GPU"
_LEAST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's version
_REMEDY = (
    "install the build of PyTorch that suits this host, as launch/setup.sh does, or give --gpu -1 "
    "for the CPU"
)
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

    def send(self, values: np.ndarray | Tensor, out: Tensor | None = None) -> Tensor:
        """Queue the transfer of a small array, or the copy of a tensor that is here."""
        if isinstance(values, Tensor):
            return values.clone() if out is None else out.copy_(values)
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
        """In here, products of float32 operands are TF32, unless the `precision` is float32."""
        return nullcontext()

    def replayed(self, *works: Work) -> list[Work]:
        """The same works, faster. They may keep no state on the host, and never run together."""
        return [*works]


class CudaDevice(Device):
    def __init__(self, number: int) -> None:
        self.place = torch.device("cuda", number)
        self.has_tensor_cores = torch.cuda.get_device_capability(number)[0] >= 8
        self._side = torch.cuda.Stream(self.place)

    @property
    def has_triton(self) -> bool:
        return True

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.place)[0]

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
        replays = _Replays(works, torch.cuda.Stream(self.place))
        return [partial(replays.run, number) for number in range(len(works))]


class _Replays:
    """A work's first calls do it as it stands. It is then captured, and replayed from there on.

    The graphs share their memory, and their stream's cuBLAS workspace, which goes with any one of
    them. So they last equally long, and if one cannot be had, none is used.
    """

    def __init__(self, works: Sequence[Work], stream: torch.cuda.Stream) -> None:
        self._works, self._stream, self._pool = works, stream, torch.cuda.graph_pool_handle()
        self._graphs = [torch.cuda.CUDAGraph() for _ in works]
        self._calls, self._has_failed = [0] * len(works), False

    def run(self, number: int) -> None:
        self._calls[number] += 1
        if self._calls[number] == _EAGER_CALLS + 1 and not self._has_failed:
            self._capture(number)
        if self._has_failed:
            self._works[number]()
        elif self._calls[number] > _EAGER_CALLS:
            self._graphs[number].replay()
        else:
            main = torch.cuda.current_stream()
            self._stream.wait_stream(main)
            with torch.cuda.stream(self._stream):
                self._works[number]()
            main.wait_stream(self._stream)

    def _capture(self, number: int) -> None:
        gc.collect()  # to free an earlier graph in the middle would spoil the capture
        try:
            # The outer context restores the stream, which a failed capture leaves as its own.
            # NCCL's watchdog thread asks after events meanwhile, which only this mode allows.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(self._graphs[number], self._pool, self._stream, "thread_local"),
            ):
                self._works[number]()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._has_failed = True
            log.warning(f"the step cannot be a CUDA graph, so it is slower: {first_line(error)}")


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def memory_of(gpus: tuple[int, ...]) -> int:
    """The bytes of the smallest of these GPUs, which must be there. None of them is started."""
    if _stands_in():
        return available_bytes() // len(gpus)
    if not torch.backends.cuda.is_built():
        raise KgtrainError(f"PyTorch {torch.__version__} is built without CUDA: {_REMEDY}")
    count = torch.cuda.device_count()  # by NVML, which works with any driver
    if count and not torch.cuda.is_available():
        cuda = str(torch.version.cuda)
        least = _LEAST_DRIVERS.get(cuda.partition(".")[0])
        raise KgtrainError(
            f"PyTorch is built for CUDA {cuda}, which does not start with this host's NVIDIA driver"
            f"{f' (it needs version {least})' if least else ''}: update the driver, {_REMEDY}"
        )
    if max(gpus) >= count:
        choices = (
            f"give --gpu numbers from 0 to {count - 1}" if count else "give --gpu -1 for the CPU"
        )
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        limit = "" if listed is None else f" under CUDA_VISIBLE_DEVICES={listed}"
        raise KgtrainError(f"there is no GPU {max(gpus)}: PyTorch finds {count}{limit}; {choices}")
    found = {number: torch.cuda.get_device_properties(number) for number in gpus}
    for number, gpu in found.items():
        if not _has_kernels(gpu.major, gpu.minor):
            raise KgtrainError(
                f"GPU {number} ({gpu.name}) has the architecture sm_{gpu.major}{gpu.minor}, and "
                f"this PyTorch is built for {' '.join(torch.cuda.get_arch_list())}: {_REMEDY}"
            )
    return min(gpu.total_memory for gpu in found.values())


def _has_kernels(major: int, minor: int) -> bool:
    """A binary serves the later GPUs of its generation, and PTX ("compute") all later ones."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(
        (int(first), int(second)) <= (major, minor) and (kind == "compute" or int(first) == major)
        for kind, first, second in built
    )


def _stands_in() -> bool:
    return os.environ.get(_STAND_IN) in ("1", "triton")


def say_where(compute: ComputeSettings) -> None:
    """If that is not where its user may think."""
    if compute.gpus and _stands_in():
        log.info(f"{_STAND_IN} is set, so the CPU takes the place of each GPU.")
    elif not compute.gpu and torch.cuda.device_count():
        try:
            memory_of((0,))
            log.info("This run is on the CPU. To use a GPU, add --gpu 0.")
        except KgtrainError as error:
            log.info(f"This run is on the CPU. It could not use the GPU, since {error}.")


def device_of(compute: ComputeSettings) -> Device:
    """This worker's. A host's workers take the GPUs in turn."""
    memory_of(compute.gpus)
    place, count = place_on_host(), len(compute.gpus)
    if is_rank() and place >= count:
        raise KgtrainError(
            f"a host has more ranks than the {count} in --gpu: each needs a GPU of its own"
        )
    if _stands_in():
        return Device()
    number = compute.gpus[place % count]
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
