"""What DATA may be: a folder of splits, one file, a built-in name, or `sample`."""

import re
from pathlib import Path

from kgtrain.cache import cache_folder
from kgtrain.data import downloads
from kgtrain.data.graph import SPLITS, Graph
from kgtrain.data.mappings import read_builtin
from kgtrain.data.sample import sample_graph
from kgtrain.data.triples import Layout, Weights, read_graph
from kgtrain.errors import KgtrainError

_STEMS = {"train": "train|training", "valid": "valid|validation|val|dev", "test": "test|testing"}


def load_graph(source: str, weights: Weights = Weights.REFUSED, split: str = "train") -> Graph:
    """Load DATA, which must have `split`: a lone file is taken to be that. A path beats a name."""
    path = Path(source)
    if is_path(source):
        files = split_files(path) if path.is_dir() else {split: path}
        if split not in files:
            raise KgtrainError(f"{path} has no {split} file, such as {split}.tsv or {split}.txt.gz")
        return read_graph(files, Layout(weights=weights))
    if not is_builtin(source):
        names = ", ".join(["sample", *downloads.ARCHIVES])
        raise KgtrainError(f"{source} is no file or folder, nor a built-in graph ({names})")
    if weights is Weights.READ:
        raise KgtrainError(f"{source} has no weights: drop --has_edge_importance")
    name = downloads.builtin_name(source, downloads.ARCHIVES)
    return sample_graph() if name is None else _load_builtin(name)


def is_path(source: str) -> bool:
    # A run folder is often named after its built-in set, and must not hide it.
    if (path := Path(source)).is_dir():
        return bool(split_files(path)) or not is_builtin(source)
    return path.exists()


def is_builtin(source: str) -> bool:
    return source == "sample" or downloads.builtin_name(source, downloads.ARCHIVES) is not None


def _load_builtin(name: str) -> Graph:
    archive, folder = downloads.ARCHIVES[name], cache_folder() / "data" / name
    downloads.fetch(archive, folder)
    if archive is downloads.DGLKE_ARCHIVES.get(name):
        return read_builtin(name, folder, Weights.IGNORED)
    return read_graph(split_files(folder), Layout())


def split_files(folder: Path) -> dict[str, Path]:
    files = {}
    for split in SPLITS:
        pattern = re.compile(rf"({_STEMS[split]})(\.(tsv|txt|tab|csv))?(\.gz)?", re.IGNORECASE)
        found = sorted(p for p in folder.iterdir() if pattern.fullmatch(p.name) and not p.is_dir())
        if len(found) > 1:
            names = " and ".join(path.name for path in found)
            raise KgtrainError(f"{folder} has more than one {split} file ({names}): keep one")
        if found:
            files[split] = found[0]
    return files
