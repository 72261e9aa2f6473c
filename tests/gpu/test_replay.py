"""Captures, a queue of work and NCCL's end, with mocks for what only CUDA has."""

import weakref
from contextlib import contextmanager
from functools import partial
from unittest.mock import Mock, create_autospec

import pytest
import torch

from kgtrain.config.options import TrainSettings
from kgtrain.config.recipes import arranged
from kgtrain.config.settings import Settings
from kgtrain.core.timers import Timers
from kgtrain.distributed import gloo
from kgtrain.distributed.group import Group
from kgtrain.distributed.watchdog import Heartbeat
from kgtrain.heads.text import steps as text_steps
from kgtrain.kernels.cuda import devices
from kgtrain.training import loop
from kgtrain.training.schedule import Schedule, TrainerState
from tests.gpu.support import DeviceTrainer
from tests.support import random_tables, settings_for


@pytest.mark.parametrize("fails", [False, True])
def test_every_call_does_the_work_once(monkeypatch, caplog, fails):
    cuda, done, captured = create_autospec(torch.cuda), [], []
    log = [done]

    @contextmanager
    def capture(*_):
        log.append(captured)
        yield
        log.pop()
        if fails and len(captured) == 2:
            raise RuntimeError("not permitted when stream is capturing")

    cuda.graph.side_effect = capture
    cuda.CUDAGraph.return_value.replay.side_effect = lambda: done.append("replay")
    cuda.get_device_capability.return_value = 9, 0
    monkeypatch.setattr(torch, "cuda", cuda)
    for work in devices.CudaDevice(0).replayed(*[lambda: log[-1].append("eager")] * 2) * 5:
        work()
    assert len(captured) == 2
    assert done == ["eager"] * 4 + ["replay"] + ["eager" if fails else "replay"] * 5
    assert ("cannot be a CUDA graph" in caplog.text) == fails


def test_tf32_is_on_only_within_a_step():
    matmul, products = torch.backends.cuda.matmul, devices.CudaDevice.products
    before = matmul.fp32_precision
    for precision, mode in {"TF32": "tf32", "float32": "ieee"}.items():
        with products(None, precision):
            assert matmul.fp32_precision == mode
        assert matmul.fp32_precision == before


@pytest.mark.parametrize("seconds", [1e-3, 0.05, 1.0])
def test_a_device_is_given_a_moments_work_at_a_time(monkeypatch, seconds):
    """Steps are queued in no time, and take theirs when the losses are read."""
    waits, steps = [], Mock(is_queued=True)

    def losses():
        waits.append(seconds * steps.take.call_count)
        steps.take.reset_mock()
        return {"loss": 0.0}

    steps.losses = losses
    monkeypatch.setattr(loop, "perf_counter", lambda: sum(waits))
    settings, timers = TrainSettings(steps=900), Timers()
    schedule = Schedule(Group(), settings, TrainerState.first(settings))
    loop.run_loop(
        steps, schedule, [], loop.Meter(steps, Group(), schedule, 1000, timers, Mock()), timers
    )
    assert max(waits) == pytest.approx(max(0.2, seconds), rel=0.01)


def test_a_step_frees_its_device_as_soon_as_it_is_dropped(device):
    settings = settings_for("DistMult")
    store = weakref.ref(DeviceTrainer(settings, random_tables(settings), device).store)
    assert store() is None


@pytest.mark.parametrize(
    ("gpus", "backend"), [("0 1", "nccl"), ("0 0", "gloo"), ("0 --num_proc 2", "gloo")]
)
def test_retrieval_sums_through_nccl_unless_workers_share_a_gpu(monkeypatch, gpus, backend):
    numbers, _, workers = gpus.partition(" --num_proc ")
    given = {"gpu": [*map(int, numbers.split())], "num_proc": int(workers or 2)}
    settings = Settings.pick(arranged(given | {"objective": ["retrieval"]}, shards=True))
    group = Mock(size=2, rank=0, _devices=None, _interface="lo")
    group.link_devices = partial(gloo.GlooGroup.link_devices, group)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(gloo.dist, "new_group", new_group := Mock(side_effect=InterruptedError))
    monkeypatch.setattr(text_steps, "_computing", lambda _: (torch.device("cuda", 0), False))
    with pytest.raises(InterruptedError):
        text_steps.RetrievalSteps(Mock(settings=settings, group=group, values={}, states={}))
    assert new_group.call_args.args[-1] == backend


def test_a_fault_aborts_nccl_and_no_collective_follows(tmp_path, monkeypatch):
    alarm, new_group = gloo.Alarm(), Mock()
    monkeypatch.setattr(gloo.dist, "new_group", new_group)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    group = gloo.GlooGroup.local(0, 1, tmp_path / "meeting", Heartbeat(), alarm)
    try:
        group.link_devices(torch.device("cuda", 0), 60)
        alarm.ring(OSError("a rank is lost"))
        assert new_group.call_args.args[-1] == "nccl" and new_group().abort.call_count == 1
        with pytest.raises(OSError, match="is lost"):
            group.barrier()
    finally:
        group.close()
