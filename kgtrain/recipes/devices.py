"""What follows from the GPUs that are named: how many workers, and where their tables lie."""

from collections.abc import Mapping
from typing import Any

from kgtrain.errors import log
from kgtrain.launcher import is_rank, ranks_on_host
from kgtrain.options import ComputeSettings
from kgtrain.sections import require

_ARRANGEMENT = "num_proc", "sharded", "mix_cpu_gpu"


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


def arranged(given: Mapping[str, Any], shards: bool, launched: int = 0) -> dict[str, Any]:
    """`given`, completed. `shards`: whether several GPUs take a shard each, unless it says how.

    `launched` is for a job that is yet to be started, with so many ranks on each host.
    """
    compute = ComputeSettings.pick(given)
    if not (gpus := compute.gpus):
        return dict(given)
    if is_launched := bool(launched or is_rank()):  # and each host has these GPUs
        values, on_host = {**given, "sharded": True}, launched or ranks_on_host()
    else:
        values = workers_for(given)
        on_host = values["num_proc"]
    has_own_gpu = on_host <= len(gpus) == len(set(gpus))
    if on_host > 1 and not compute.mix_cpu_gpu:
        is_joint = len({*given.get("objective", ())}) > 1
        values.setdefault("sharded", shards and has_own_gpu and not is_joint)
        if not values["sharded"]:
            require("mix_cpu_gpu" not in given, "these workers share tables: drop --no_mix_cpu_gpu")
            values["mix_cpu_gpu"] = True
    if values.get("sharded") and (on_host > 1 or is_launched):
        require(
            not compute.mix_cpu_gpu, "--mix_cpu_gpu is for one host's tables, and cannot be sharded"
        )
        require(
            has_own_gpu,
            f"each of a host's {on_host} ranks needs a GPU of its own: name as many in --gpu",
        )
    return values


def carried(saved: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, without those parts of its arrangement that typed flags unsettle."""
    if "gpu" not in saved or not typed.keys() & {"gpu", *_ARRANGEMENT}:
        return dict(saved)
    before = ComputeSettings.pick(saved)
    if not (gpus := ComputeSettings.pick({**saved, **typed}).gpus):
        return dict(saved)
    stays = {
        "num_proc": gpus == before.gpus,
        "sharded": False,
        "mix_cpu_gpu": before.mix_cpu_gpu and not typed.get("sharded"),  # the tables may not fit
    }
    return {name: value for name, value in saved.items() if stays.get(name, True)}
