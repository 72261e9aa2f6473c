"""The folders that kgtrain stores: files with checksums, and a versioned JSON index that has them.

Models, checkpoints, memories and partitions are each a `FolderFormat`. One is written aside and
renamed into place or, if it grows in place, changed by a rename of its index.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kgtrain.core import atomic, files
from kgtrain.core.errors import KgtrainError, require

Contents = Mapping[str, files.Blocks]  # by the file's path within a folder
DAMAGED = "cannot use {path}: it has been damaged or changed since it was written"


def write_files(folder: Path, contents: Contents) -> dict[str, int]:
    """Returns their checksums."""
    inner = {(folder / name).parent for name in contents} - {folder}
    for each in inner:
        each.mkdir()
    checksums = {name: files.write(folder / name, blocks) for name, blocks in contents.items()}
    for each in inner:
        files.flush_folder(each)
    return checksums


@dataclass(frozen=True)
class FolderFormat:
    kind: str  # such as "model"
    index: str  # the name of that file
    version: int
    damaged: str = DAMAGED  # the message for a wrong checksum
    # Of a folder with a file of the index's name: whether it is ours, and not another program's.
    is_ours: Callable[[Path], bool] = lambda _: True
    # The files that kgtrain may have written in a folder, besides those that its index lists.
    unlisted: Callable[[Path], Iterable[str]] = lambda _: ()
    # Whether a user's files pass into the folder's successor. Otherwise they prevent one.
    keeps_users_files: bool = False
    # For a refusal: what else would be lost with a folder.
    also_lost: Callable[[Path], str] = lambda _: ""

    def is_at(self, folder: Path) -> bool:
        return (folder / self.index).is_file() and self.is_ours(folder)

    def read_index(self, folder: Path) -> dict[str, Any]:
        return files.read_versioned(folder / self.index, self.version)

    def peek(self, folder: Path) -> dict[str, Any]:
        """The index, of whatever version or program."""
        with files.reading(folder / self.index):
            return dict(json.loads((folder / self.index).read_bytes()))

    def verify(
        self, folder: Path, checksums: Mapping[str, int], names: Iterable[str] | None = None
    ) -> None:
        """Refuse a damaged file, among these or among all."""
        for name in checksums if names is None else names:
            with files.reading(path := folder / name):
                found, expected = files.checksum(path), checksums[name]
            self.compare(path, found, expected)

    def compare(self, path: Path, found: object, expected: object) -> None:
        """Two checksums of a file."""
        require(found == expected, self.damaged.format(path=path))

    def require_place(self, folder: Path, overwrite: bool) -> None:
        """Only an empty folder is replaced or, if told to, one of this kind."""
        kind, remedy = self.kind, "choose another --output"
        is_current = folder.resolve() == Path.cwd()
        require(not is_current, f"a {kind} cannot replace the current folder: {remedy}")
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return
        require(self.is_at(folder), f"{folder} exists, and is not a {kind} folder: {remedy}")
        if not self.keeps_users_files:
            names = {path.name for path in folder.iterdir() if not atomic.is_staging(path)}
            if others := names - self._own_files(folder):
                raise KgtrainError(
                    f"{folder} holds {min(others)}, which is no part of a {kind}: move it, or "
                    f"{remedy}"
                )
        held = kind + self.also_lost(folder)
        require(
            overwrite, f"{folder} holds a {held}: replace it with --overwrite, or overwrite=True"
        )

    @contextmanager
    def replacing(self, folder: Path, overwrite: bool | None) -> Iterator[Path]:
        """A folder to fill by `write_files` and `write_index`, which then takes this one's place.

        `overwrite` is None if the place is the caller's own, whatever state it is in.
        """

        def own_files() -> set[str]:
            return self._own_files(folder, successor=new)

        with files.writing(folder):
            (place := folder.resolve()).parent.mkdir(parents=True, exist_ok=True)
        with atomic.new_folder(place, own_files if self.keeps_users_files else None) as new:
            yield new
            if overwrite is not None:  # hours may have passed since the caller's check
                self.require_place(folder, overwrite)

    def write_index(self, new: Path, values: Mapping[str, Any]) -> None:
        files.write(new / self.index, self._index_blocks(values))

    def commit(self, folder: Path, values: Mapping[str, Any]) -> None:
        """Replace the index of a folder that is in use. The files that it names must be flushed."""
        with atomic.new_file(folder / self.index) as new:
            files.write(new, self._index_blocks(values))
        with files.writing(folder):
            files.flush(folder)

    def _index_blocks(self, values: Mapping[str, Any]) -> files.Blocks:
        return files.json_blocks({"format_version": self.version, **values})

    def _own_files(self, folder: Path, successor: Path | None = None) -> set[str]:
        """With their inner folders. If its index is damaged, its successor's stands in."""
        names = {self.index, *self.unlisted(folder)}
        for each in filter(None, (folder, successor)):
            with suppress(KgtrainError), files.reading(each):
                names.update(self.peek(each).get("checksums", ()))
                break
        return names | {name.partition("/")[0] for name in names}
