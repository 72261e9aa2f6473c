"""These tests use the GPUs that there are, and the CPU in the place of any that are missing."""

import pytest
import torch

from kgtrain.config.options import ComputeSettings
from kgtrain.kernels.cuda.devices import device_of

stood_in = set()


def pytest_terminal_summary(terminalreporter):
    if stood_in:
        terminalreporter.write_line(f"{len(stood_in)} tests had the CPU in a GPU's place")


@pytest.fixture
def gpus(monkeypatch, request):
    """The flag for so many GPUs."""

    def flag(count, stand_in="1"):
        if torch.cuda.device_count() < count:
            monkeypatch.setenv("KGTRAIN_CPU_AS_GPU", stand_in)
            stood_in.add(request.node.nodeid)
        return f"--gpu {' '.join(map(str, range(count)))}"

    monkeypatch.delenv("KGTRAIN_CPU_AS_GPU", raising=False)
    return flag


@pytest.fixture
def device(gpus):
    gpus(1)
    return device_of(ComputeSettings(gpu=(0,)))


@pytest.fixture
def triton_device(gpus):
    pytest.importorskip("triton")
    gpus(1, "triton")
    return device_of(ComputeSettings(gpu=(0,)))


@pytest.fixture
def stand_in(monkeypatch, request):
    stood_in.add(request.node.nodeid)
    monkeypatch.setenv("KGTRAIN_CPU_AS_GPU", "1")
