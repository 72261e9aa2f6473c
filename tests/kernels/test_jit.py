"""Kernels are compiled when they are first needed."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from kgtrain.kernels.cpu import jit
from tests.support import random_triples, write_splits


@pytest.mark.slow
def test_a_run_compiles_only_what_it_uses_and_only_once(tmp_path):
    write_splits(tmp_path / "graph", train=random_triples(200, 30, 3))
    flags = "--model_name DistMult --precision float32 --steps 2 --no_valid --overwrite"
    command = [sys.executable, "-m", "kgtrain", "train", "graph", "--output", "run", *flags.split()]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    cold, warm = (
        subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
        ).stderr
        for _ in range(2)
    )
    assert cold.count("Compiling kernels") == 1 and "Compiling kernels" not in warm
    modules = {path.name.split(".")[0] for path in (tmp_path / "cache").rglob("*.nbi")}
    assert {"products", "rows", "losses"} <= modules
    assert not {"low_precision", "int8_scores", "matrices", "paths", "features"} & modules


def test_the_clock_of_forecasts_stands_still_while_kernels_compile(monkeypatch):
    now = SimpleNamespace(seconds=100.0)
    monkeypatch.setattr(time, "perf_counter", lambda: now.seconds)
    monkeypatch.setattr(jit._loading, "seconds", 0.0)
    outer, inner = jit.Kernel(lambda: None), jit.Kernel(lambda: None)

    def compile_in(kernel, seconds):
        now.seconds += seconds
        if kernel is outer:
            inner.load()
        return lambda: setattr(now, "seconds", now.seconds + 1)

    monkeypatch.setattr(jit.Kernel, "_compile", lambda kernel: compile_in(kernel, 20))
    outer()
    outer()
    assert (now.seconds, jit.working_time()) == (142, 102)
