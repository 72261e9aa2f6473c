"""The state of PyTorch and of the CPU in which steps are taken."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with torch.inference_mode(False), torch.enable_grad():  # whatever the caller has
            yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Softmax weights often fall among the denormals, which some CPUs take 100 cycles over."""
    import torch

    before = bool(np.finfo(np.float32).smallest_subnormal * np.float32(2) == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)
