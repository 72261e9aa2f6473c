"""The files that DGL-KE's commands leave in a run folder, and with the data."""

import argparse
import filecmp
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kgtrain.core import atomic
from kgtrain.core.errors import KgtrainError, log
from kgtrain.data.graph import Graph
from kgtrain.data.mappings import write_mapping
from kgtrain.dglke.flags import OFFERED, data_paths, read_data
from kgtrain.dglke.folder import (
    MAPPINGS,
    write_files,
)
from kgtrain.training.checkpoints import RunState
from kgtrain.training.front_end import FrontEnd


def write_mappings(folder: Path, graph: Graph, delimiter: str) -> list[Path]:
    paths = [folder / name for name in MAPPINGS.values()]
    for path, names in zip(paths, (graph.entities, graph.relations), strict=True):
        write_mapping(path, names, delimiter)
    return paths


def copy_to_data(source: Path, flags: argparse.Namespace) -> None:
    """An earlier mapping is kept, since it may be all that gives an earlier model its names."""
    target = Path(flags.data_path, source.name)
    if target.resolve() in map(Path.resolve, data_paths(flags)):
        raise FileExistsError(f"{target.name} is one of --data_files")
    if target.exists() and filecmp.cmp(source, target, shallow=False):
        return
    with atomic.new_files(target.parent) as new:
        shutil.copyfile(source, new / target.name)
        if target.exists():
            log.warning(
                f"{target} held something else, which is now in {atomic.keep_backup(target)}"
            )


def write_outputs(state: RunState, graph: Graph, run: Path) -> None:
    """What DGL-KE leaves behind, once the run's own model is saved."""

    flags, settings = state.origin["dglke"], state.plan.settings
    config = {
        **flags,
        **{name: value for name, value in settings.flat().items() if name in OFFERED},
        "gpu": settings.compute.gpus or [-1],
        "max_step": settings.rounds,
        "batch_size": settings.batch.triples,
        "no_eval_filter": not settings.eval.eval_filter,
        "save_path": str(run),
    }
    # The ids stay with the run and, as DGL-KE has it for names, in the data folder too.
    data_flags = _data_flags(state.origin)
    with atomic.new_files(run) as new:
        write_files(run, config, new)
        write_mappings(new, graph, data_flags.delimiter)
    for name in MAPPINGS.values() if data_flags.format.startswith("raw_udd") else ():
        try:
            copy_to_data(run / name, data_flags)
        except (OSError, KgtrainError) as error:
            cause, target = error.__cause__ or error, Path(data_flags.data_path, name)
            log.warning(f"cannot write {target} ({cause}); use {run / name}")


class DglkeFrontEnd(FrontEnd):
    command, is_own = "dglke_train", False

    def data_paths(self, origin: Mapping[str, Any]) -> list[Path]:
        return data_paths(_data_flags(origin))

    def read_data(self, origin: Mapping[str, Any], source: Any, is_weighted: bool) -> Graph:
        return read_data(_data_flags(origin), is_weighted)[0]

    def saved(self, state: RunState, graph: Graph, run: Path) -> None:
        write_outputs(state, graph, run)


def _data_flags(origin: Mapping[str, Any]) -> argparse.Namespace:
    return argparse.Namespace(**origin["dglke"] | {"data_path": origin["data"]})


FRONT_END = DglkeFrontEnd()
