"""When a step is captured, and what becomes of a capture that fails. CUDA is a mock here."""

from contextlib import contextmanager
from unittest.mock import create_autospec

import pytest
import torch

from kgtrain.gpu import devices


@pytest.mark.parametrize("fails", [False, True])
def test_every_call_does_the_work_once(monkeypatch, caplog, fails):
    cuda, done, captured = create_autospec(torch.cuda), [], []
    log = [done]

    @contextmanager
    def capture(*_):
        log.append(captured)
        yield
        log.pop()
        if fails:
            raise RuntimeError("not permitted when stream is capturing")

    cuda.graph.side_effect = capture
    cuda.CUDAGraph.return_value.replay.side_effect = lambda: done.append("replay")
    cuda.get_device_capability.return_value = 9, 0
    monkeypatch.setattr(torch, "cuda", cuda)
    (work,) = devices.CudaDevice(0).replayed(lambda: log[-1].append("eager"))
    for _ in range(5):
        work()
    assert len(captured) == 1 and done == ["eager"] * 2 + ["eager" if fails else "replay"] * 3
    assert ("cannot be a CUDA graph" in caplog.text) == fails


def test_tf32_is_on_only_within_a_step():
    matmul, products = torch.backends.cuda.matmul, devices.CudaDevice.products
    before = matmul.fp32_precision
    for precision, mode in {"TF32": "tf32", "float32": "ieee"}.items():
        with products(None, precision):
            assert matmul.fp32_precision == mode
        assert matmul.fp32_precision == before
