"""What follows from the GPUs that are named: how many workers, and where their tables lie."""

import os
from collections.abc import Mapping
from typing import Any

from kgtrain.errors import log
from kgtrain.launcher import is_rank
from kgtrain.sections import require
from kgtrain.settings import ComputeSettings


def workers_for(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with as many workers on each of its GPUs, and one at the least."""
    compute = ComputeSettings.pick(given)
    if not (count := len(compute.gpus)):
        return dict(given)
    if "num_proc" in given and compute.num_proc < count:
        log.warning(f"--num_proc is raised to {count}, one worker for each GPU")
    workers = max(compute.num_proc, count)
    require(workers % count == 0, f"--num_proc ({workers}) must be a multiple of the {count} GPUs")
    return {**given, "num_proc": workers}


def arranged(given: Mapping[str, Any], shards: bool) -> dict[str, Any]:
    """`given`, completed. `shards`: whether several GPUs take a shard each, unless it says how."""
    compute = ComputeSettings.pick(given)
    if not (gpus := compute.gpus):
        return dict(given)
    if is_rank():  # the launcher decides the workers, and each host has these GPUs
        values, on_host = {**given, "sharded": True}, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    else:
        values = workers_for(given)
        on_host = values["num_proc"]
    has_own_gpu = on_host <= len(gpus) == len(set(gpus))
    if on_host > 1 and not compute.mix_cpu_gpu:
        values.setdefault("sharded", shards and has_own_gpu)
        if not values["sharded"]:
            require("mix_cpu_gpu" not in given, "these workers share tables: drop --no_mix_cpu_gpu")
            values["mix_cpu_gpu"] = True
    if values.get("sharded") and (on_host > 1 or is_rank()):
        require(
            not compute.mix_cpu_gpu,
            "--mix_cpu_gpu shares the tables of one host, and cannot be sharded: drop one",
        )
        require(
            has_own_gpu,
            f"each of a host's {on_host} ranks needs a GPU of its own: name as many in --gpu",
        )
    return values
