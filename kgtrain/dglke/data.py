"""The data that DGL-KE's flags name, the mappings that are left with it, and `dglke_convert`."""

import argparse
import filecmp
import re
import shutil
from pathlib import Path

from kgtrain.core import atomic
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.core.files import writing
from kgtrain.data import downloads, mappings
from kgtrain.data.graph import SPLITS, Graph
from kgtrain.data.mappings import TripleLayout, read_dglke, write_mapping
from kgtrain.data.writing import in_blocks, write_rows
from kgtrain.dglke.flags import check_data


def data_paths(flags: argparse.Namespace) -> list[Path]:
    """Where the data would be on this host."""
    if flags.format != "built_in":
        return [Path(flags.data_path, name) for name in flags.data_files or ()]
    name = downloads.builtin_name(flags.dataset, downloads.DGLKE_ARCHIVES) or flags.dataset
    return [Path(flags.data_path, name, f"{split}.txt") for split in SPLITS]


def read_data(flags: argparse.Namespace, weighted: bool) -> tuple[Graph, tuple[str, str]]:
    """The graph, and the names that DGL-KE records for its entity and relation mappings."""
    folder, names = Path(flags.data_path), flags.data_files or []
    if flags.format == "built_in":
        if names or flags.delimiter != "\t":
            raise KgtrainError("--data_files and --delimiter need a --format, such as raw_udd_hrt")
        name = downloads.builtin_name(flags.dataset, downloads.DGLKE_ARCHIVES)
        if name is None:
            raise KgtrainError(
                f"--dataset {flags.dataset} is not one of {', '.join(downloads.DGLKE_ARCHIVES)}; "
                "for your own data, give --format and --data_files"
            )
        downloads.fetch(downloads.DGLKE_ARCHIVES[name], folder / name)
        return mappings.read_builtin(name, folder / name, weighted), mappings.builtin_mappings(name)

    match = re.fullmatch("(raw_)?udd_([hrt]{3})", flags.format)
    if not match or len(set(match[2])) < 3:
        raise KgtrainError(
            f"--format {flags.format} is not built_in, raw_udd_XYZ or udd_XYZ, "
            "where XYZ is an order of h, r and t"
        )
    mapping_count = 0 if match[1] else 2
    if len(names) - mapping_count not in (1, 3):
        lead = "" if match[1] else "entities relations "
        raise KgtrainError(f"--format {flags.format} needs --data_files {lead}train [valid test]")
    paths = [folder / name for name in names]
    files = dict(zip(SPLITS, paths[mapping_count:], strict=False))
    layout = TripleLayout(match[2], flags.delimiter, weighted)
    if match[1]:
        return read_dglke(files, layout), mappings.FILES
    return mappings.read_numbered((paths[0], paths[1]), files, layout), (names[0], names[1])


def write_mappings(folder: Path, graph: Graph, delimiter: str) -> list[Path]:
    paths = [folder / name for name in mappings.FILES]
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
            backup = atomic.keep_backup(target)
            log.warning(f"{target} held something else, which is now in {backup}")


def convert(flags: argparse.Namespace) -> None:
    check_data(flags)
    formats = ("input", flags.format, "raw_udd"), ("output", flags.output_format, "udd")
    for flag, value, kind in formats:
        require(
            value[:-3] == f"{kind}_" and {*value[-3:]} == {*"hrt"},
            f"--{flag}_format {value} is not {kind}_XYZ, where XYZ is an order of h, r and t",
        )
    graph, _ = read_data(flags, weighted=False)
    folder = Path(flags.output_path)
    targets = {split: folder / f"{split}_output.txt" for split in graph.splits}
    read = {path.resolve() for path in data_paths(flags)}
    for target in targets.values():
        is_read = target.resolve() in read
        require(not is_read, f"{target} is one of --data_files: change --output_path")
    with atomic.new_files(folder) as new:
        for split, triples in graph.splits.items():
            columns = (triples[:, "hrt".index(letter)] for letter in flags.output_format[-3:])
            write_rows(new / targets[split].name, in_blocks(*columns), flags.delimiter)
        for path in write_mappings(new, graph, flags.delimiter):
            with writing(Path(flags.data_path, path.name)):
                copy_to_data(path, flags)
            path.unlink()
    for split, target in targets.items():
        log.info(f"Wrote {len(graph.splits[split]):,} triples to {target}.")
