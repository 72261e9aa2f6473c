"""Importing this loads every kernel, so that no test waits for one or sees it announced."""

import importlib
import os
import pkgutil

from kgtrain.kernels import cpu
from kgtrain.kernels.cpu.jit import Kernel

if "NUMBA_CPU_NAME" not in os.environ:  # the few tests on a lesser CPU compile only their own
    for module in pkgutil.iter_modules(cpu.__path__, f"{cpu.__name__}."):
        for each in vars(importlib.import_module(module.name)).values():
            if isinstance(each, Kernel):
                each.load()
