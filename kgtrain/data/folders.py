"""Which files hold a split: in a data folder, a folder of parts, or by a glob."""

import glob
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from kgtrain.config.reading import FILES, TEXTS
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.data.formats import FORMATS, suffix_of
from kgtrain.data.graph import SPLITS
from kgtrain.data.text_files import COMPRESSIONS

_STEMS = {"train": "train|training", "valid": "valid|validation|val|dev", "test": "test|testing"}
_PLAINEST = r"(\.(tsv|txt|tab|csv|psv|sif|nt|parquet|pq))?(\.gz)?"
_ANY = "({})?({})?".format(*("|".join(map(re.escape, own)) for own in (FORMATS, COMPRESSIONS)))
_SHARD = re.compile(r"-\d+-of-(\d+)")  # as Hugging Face names them
_NUMBERING = re.compile(r"[\da-f-]*\d[\da-f-]*")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
NEGATIVES = {split: f"{split}_negatives" for split in SPLITS}  # false triples, as CoDEx has them


@dataclass(frozen=True)
class Parts:
    """Files whose rows make one table."""

    root: Path  # the file, or the folder that they are under
    files: list[Path]
    table: str | None = None  # of a database or a workbook

    def keys(self, file: Path) -> dict[str, str]:
        """The columns that Spark and Hive write as folders named KEY=VALUE."""
        pairs = (name.partition("=") for name in file.relative_to(self.root).parts[:-1])
        return {unquote(k): "" if v == _NO_VALUE else unquote(v) for k, mark, v in pairs if mark}


def is_glob(source: str) -> bool:
    return bool(re.search(r"[*?\[]", source)) and not os.path.exists(source)


def exists(source: str) -> bool:
    return bool(_matches(source)) if is_glob(source) else os.path.exists(source)


def _matches(pattern: str) -> list[Path]:
    root, found = _root(pattern), map(Path, glob.glob(pattern, recursive=True))
    shown = (path for path in found if not any(map(_is_hidden, path.relative_to(root).parts)))
    return _in_order(path for path in shown if not path.is_dir())


def _root(pattern: str) -> Path:
    return Path(*takewhile(lambda part: not is_glob(part), Path(pattern).parts[:-1]))


def parts_of(source: str | os.PathLike[str]) -> Parts:
    """Of a file, a glob, or a folder that has nothing but parts."""
    if is_glob(name := os.fspath(source)):
        require(bool(files := _matches(name)), f"no file matches {name}")
        return _checked(Parts(_root(name), files))
    if not (path := Path(name)).is_dir():
        return Parts(path, [path])
    require(bool(files := _under(path)), f"{path} has no file of a table")
    return _checked(Parts(path, files))


def _checked(parts: Parts) -> Parts:
    """That they are a whole table, and of one split."""
    below = [file.relative_to(parts.root) for file in parts.files]
    for folder in {parts.root / each for path in below for each in path.parents}:
        require(
            not (folder / "_delta_log").exists(),
            f"{folder} is a Delta table, whose files hold deleted rows too: write it as Parquet",
        )
    splits = {next(filter(None, map(split_mentioned, path.parts)), ""): path for path in below}
    for split in splits.keys() - {"", "train"} if len(splits) > 1 else ():
        raise KgtrainError(
            f"{parts.root / splits[split]} is named like a {split} split, and would be one table "
            f"with the other files: leave it out, or give a folder with a train and a {split} split"
        )
    return parts


def split_named(name: str) -> str:
    """The split that a table, a sheet or a key of just this name holds, if any."""
    return next((s for s, stems in _STEMS.items() if re.fullmatch(stems, name, re.IGNORECASE)), "")


def split_mentioned(name: str) -> str:
    """The split that a word of this name stands for, if any."""
    return next(filter(None, map(split_named, re.split(r"[\W\d_]+", name))), "")


def split_parts(folder: Path) -> dict[str, Parts]:
    """Each split is a file, a folder of parts, or numbered shards. They may lie in `data`."""
    found = {split: Parts(path, [path]) for split, path in named_files(folder, SPLITS).items()}
    for split in (split for split in SPLITS if split not in found):
        folders = _named(folder, rf"(split=)?({_STEMS[split]}){_ANY}", are_folders=True)
        # Beside a file of training triples, a folder called test may well be a program's.
        is_bare = "train" in found and found["train"].root.is_file()
        others = [
            _checked(Parts(each, files))
            for each in folders
            if (files := _under(each)) and (each.suffix or not is_bare or _are_numbered(files))
        ]
        if shards := _named(folder, rf"({_STEMS[split]}){_SHARD.pattern}(-[\da-f]+)?{_ANY}"):
            counts = {int(count) for each in shards for count in _SHARD.findall(each.name)}
            require(
                counts == {len(shards)},
                f"{folder} has {len(shards):,} {split} shards, and their names say {max(counts):,}",
            )
            others.append(Parts(folder, shards))
        require(len(others) < 2, f"{folder} has more than one {split} split: keep one")
        found |= {split: others[0]} if others else {}
    if not found and (folder / "data").is_dir():
        return split_parts(folder / "data")
    return {split: found[split] for split in SPLITS if split in found}


def numbered_parts(folder: Path) -> Parts | None:
    """Its files, if their names differ only by their numbers."""
    others = named_files(folder, (*FILES, *TEXTS)).values()
    files = [path for path in _under(folder) if path not in others]
    return _checked(Parts(folder, files)) if _are_numbered(files) else None


def _are_numbered(files: list[Path]) -> bool:
    has_numbers = all(_NUMBERING.search(path.name) or "=" in path.parent.name for path in files)
    return has_numbers and len({_NUMBERING.sub("", path.name) for path in files}) == 1


def named_files(folder: Path, kinds: Collection[str]) -> dict[str, Path]:
    """The file of each of these kinds that it has, such as train or entity_types."""
    files = {}
    for kind in kinds:
        stems = f"({_STEMS.get(kind, kind)})"
        # A copy in a richer format often stands beside the plain one.
        if not (found := _named(folder, stems + _PLAINEST)):
            # A test.json is as likely to hold a program's results.
            has_json = _named(folder, rf"({_STEMS['train']})\.json{_ANY}")
            found = [p for p in _named(folder, stems + _ANY) if has_json or suffix_of(p) != ".json"]
        if len(found) > 1:
            names = " and ".join(path.name for path in found)
            raise KgtrainError(f"{folder} has more than one {kind} file ({names}): keep one")
        if found:
            files[kind] = found[0]
    return files


def warn_of_misnamed(place: Path, names: Iterable[str], found: Collection[str]) -> None:
    """Of the files of a folder, or the tables of a file."""
    unread = {split_mentioned(name): name for name in sorted(names, reverse=True)}
    for split in (split for split in SPLITS if split in unread and split not in found):
        like = f"a file named like {split}.tsv" if place.is_dir() else f"a table named {split}"
        log.warning(f"{place / unread[split]} is not read: a {split} split is {like}")


def within(folder: Path) -> Path:
    """What an archive holds: the innermost of folders that each stand alone, or its one table."""
    entries = [path for path in folder.iterdir() if not _is_hidden(path.name)]
    folders = [path for path in entries if path.is_dir()]
    tables = [path for path in entries if path not in folders and _is_table(path)]
    if len(folders) + len(tables) != 1:
        return folder
    return tables[0] if tables else folder if "=" in folders[0].name else within(folders[0])


def _named(folder: Path, pattern: str, are_folders: bool = False) -> list[Path]:
    found = (path for path in folder.iterdir() if re.fullmatch(pattern, path.name, re.IGNORECASE))
    return _in_order(path for path in found if path.is_dir() == are_folders)


def _under(folder: Path) -> list[Path]:
    """Its tables, and those of its folders that are named KEY=VALUE."""
    files = []
    for path in _in_order(path for path in folder.iterdir() if not _is_hidden(path.name)):
        if not path.is_dir() and _is_table(path):
            files.append(path)
        elif "=" in path.name and path.is_dir() and not path.is_symlink():
            files += _under(path)
    return files


def warn_of_subfolders(parts: Parts) -> None:
    if parts.root.is_dir() and not _SHARD.search(parts.files[0].name):
        for path in parts.root.iterdir():
            if path.is_dir() and not (_is_hidden(path.name) or "=" in path.name):
                log.warning(f"{path} is not read: to read subfolders too, give a glob with **")


def _is_hidden(name: str) -> bool:
    """As Spark's _SUCCESS and its checksums are."""
    return name.startswith((".", "_")) and "=" not in name


def _is_table(path: Path) -> bool:
    if re.match(r"readme|licen[cs]e|dataset_info", path.name, re.IGNORECASE):
        return False
    return suffix_of(path) in FORMATS or path.name.startswith("part-")


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """Part 10 comes after part 9."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))
