"""Compiles, for a GPU that is not there, the kernels that real steps launch. It runs none."""

import re
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from kgtrain.kernels.cuda import choice, triton_pairs, triton_rows
from kgtrain.kernels.cuda.devices import CudaDevice, Device
from kgtrain.kernels.cuda.updates import Merged, Runs, Update
from tests.gpu.support import DeviceTrainer
from tests.support import random_batch, random_tables, settings_for

target, run = GPUTarget("cuda", int(sys.argv[1]), 32), triton.JITFunction.run
seen, checked = set(), set()  # binaries: all so far, and those of the checks at the start
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
)


def build(kernel, *arguments, **options):
    built = run(kernel, *arguments, **options | {"warmup": True})
    assert built.asm["cubin"]
    print(built.name, re.search(r"\.target (\w+)", built.asm["ptx"])[1], end=" ")
    print("unchecked" if checked and built.hash not in checked else "checked")
    seen.add(built.hash)


def agrees(name, trial, fused, *_):
    trial(fused())
    return True


with (
    patch.object(triton.JITFunction, "run", build),
    patch.object(Device, "has_triton", True),
    patch.object(Device, "has_tensor_cores", True),
    patch.object(Device, "products", CudaDevice.products),
    patch.object(choice, "agrees", agrees),
):
    softmax = {"loss_genre": "Softmax", "regularizer": "N3", "optimizer": "Adagrad"}
    hinge = {"loss_genre": "Hinge", "pairwise": True, "neg_deg_sample": True}
    for model, values in {
        **{name: {} for name in ("RotatE", "TransE_l1", "TransE_l2")},
        "ComplEx": softmax | {"precision": "bfloat16", "neg_deg_sample": True},
        "SimplE": hinge,
        "DistMult": hinge | {"pairwise": False},
        "RESCAL": softmax | {"hidden_dim": 100, "regularizer": "DURA"},
        "TransR": {"hidden_dim": 80, "precision": "auto"},
    }.items():
        sizes = {"hidden_dim": 400, "batch_size": 32, "neg_sample_size": 16}
        settings = settings_for(model, **sizes | values)
        trainer = DeviceTrainer(settings, random_tables(settings), Device())
        checked.update(seen)
        trainer.take(random_batch(settings, "tail"), 0.1)
        checked.clear()

    # Triton makes a constant of an argument that is 1.
    one = torch.ones(1, 1, 1, requires_grad=True)
    triton_pairs.pairwise("l1", one, one).backward(one)
    runs, out = Runs.of(torch.tensor([0]), 1), Merged(one[0], one[0, 0], one[0, 0])
    triton_rows.merge(Update("", slice(0, 1)), one[0], one[0], runs, out)
