"""The mapping files that DGL-KE's commands leave with the data."""

import argparse
import filecmp
import shutil
from itertools import count
from pathlib import Path

from kgtrain.cli import dglke_flags
from kgtrain.data.graph import Graph
from kgtrain.data.mappings import write_mapping
from kgtrain.errors import log
from kgtrain.model.dglke_folder import MAPPINGS


def write_mappings(folder: Path, graph: Graph, delimiter: str) -> list[Path]:
    paths = [folder / name for name in MAPPINGS.values()]
    for path, names in zip(paths, (graph.entities, graph.relations), strict=True):
        write_mapping(path, names, delimiter)
    return paths


def copy_to_data(source: Path, flags: argparse.Namespace) -> None:
    """An earlier mapping is kept, since it may be all that gives an earlier model its names."""
    target = Path(flags.data_path, source.name)
    if target.resolve() in map(Path.resolve, dglke_flags.data_files(flags)):
        raise FileExistsError(f"{target.name} is one of --data_files")
    if target.exists():
        if filecmp.cmp(source, target, shallow=False):
            return
        backups = (target.with_name(f"{target.name}.{number}.bak") for number in count(1))
        kept = target.rename(next(path for path in backups if not path.exists()))
        log.warning(f"{target} held something else, which is now in {kept}")
    shutil.copyfile(source, target)
