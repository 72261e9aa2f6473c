"""Replacing files and folders so that a failure leaves the old ones, and the folders we store.

What is new is written in a hidden staging folder beside its place, and then renamed.

Models, checkpoints, memories and partitions are each a `FolderFormat`. One is written aside and
renamed into place or, if it grows in place, changed by a rename of its index.
"""

import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from kgtrain.core import files
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.core.files import flush_folder, link, writing
from kgtrain.core.system import LOCK, exchange, flush, lock, signals_deferred, unwinding_on_signals

_STAGING = ".kgtrain-aside-"
# In a staging folder: what is to come, what has left, and a mark for each name that may have come.
_NEW, _OLD, _COMING = "new", "old", "coming"
Contents = Mapping[str, files.Blocks]  # by the file's path within a folder
DAMAGED = "cannot use {path}: it has been damaged or changed since it was written"


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once it is whole."""
    with writing(path):
        if is_stream(path):
            yield path
            return
        path = path.resolve()
        with _staging(path.parent) as staging:
            yield (new := staging / _NEW / path.name)
            flush(new)
            _keep_mode(path, new)
            new.replace(path)


@contextmanager
def new_files(folder: Path, removed: Callable[[], Sequence[Path]] = tuple) -> Iterator[Path]:
    """A folder to fill, whose entries then go into `folder`, and replace those of their names.

    All the old ones leave before any new one comes, so a reader never finds some of each. With
    them go those that `removed` lists at that time.
    """
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with _staging(folder) as staging:
            yield (new := staging / _NEW)
            flush_folder(new)
            names, gone = sorted(path.name for path in new.iterdir()), [*removed()]
            for name in names:
                if (folder / name).is_dir() and folder / name not in gone:
                    raise KgtrainError(f"{folder / name} is a folder, and is in the way: move it")
                _keep_mode(folder / name, new / name)
                (staging / _COMING / name).touch()
            with signals_deferred():
                for path in dict.fromkeys([*gone, *(folder / name for name in names)]):
                    if os.path.lexists(path):
                        path.rename(staging / _OLD / path.name)
                for name in names:
                    (new / name).rename(folder / name)
            flush(folder)


@contextmanager
def new_folder(folder: Path, own: Callable[[], Collection[str]] | None = None) -> Iterator[Path]:
    """One to fill, which then takes the place of `folder`.

    Of an old one, only the files that `own` lists by their relative paths are lost. The others
    pass into the new one. Without `own`, the caller has made sure that there are no others.
    """
    with writing(folder), _staging(folder.parent) as staging:
        (new := staging / _NEW / folder.name).mkdir()
        yield new
        flush_folder(new)
        if own and folder.is_dir():
            _carry(folder, new, {folder / name for name in own()})
        _keep_mode(folder, new)
        with signals_deferred():
            if not os.path.lexists(folder):
                new.rename(folder)
            elif not exchange(new, folder):
                folder.rename(staging / _OLD / folder.name)
                new.rename(folder)
        flush(folder.parent)


def keep_backup(path: Path) -> Path:
    """Give a user's file that is about to go a second name, NAME.N.bak, which is returned."""
    link(path.resolve(), backup := _backup_name(path, path.parent))
    return backup


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, or names one of this process's open files."""
    is_open_file = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_open_file or (path.exists() and not (path.is_file() or path.is_dir()))


def is_staging(path: Path) -> bool:
    return path.name.startswith(_STAGING)


def clear_staging(parent: Path) -> None:
    """Undo what killed processes left half done in a folder."""
    for staging in parent.glob(_STAGING + "*"):
        with suppress(OSError):  # such as that its lock is held
            if (staging / _NEW).exists():  # which is made once it is locked
                with open(staging / LOCK, "a") as file:
                    lock(file.fileno(), waits=False)
                _discard(staging)


@contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    """It is locked while it is in use, so that one which a killed process left can be told."""
    clear_staging(parent)
    with unwinding_on_signals(), ExitStack() as stack:
        with signals_deferred():
            folder = Path(tempfile.mkdtemp(prefix=_STAGING, dir=parent))
            stack.callback(_discard, folder)
            descriptor = os.open(folder / LOCK, os.O_CREAT | os.O_RDWR)
            stack.callback(os.close, descriptor)
        with suppress(OSError):  # a file system without locks, where nothing is cleared
            lock(descriptor, waits=True)
        for name in (_OLD, _COMING, _NEW):
            (folder / name).mkdir()
        yield folder


def _discard(staging: Path) -> None:
    """What was moved out of the way goes back first, unless all that was to replace it came."""
    with signals_deferred():
        if waiting := {path.name for path in staging.glob(f"{_NEW}/*")}:
            for name in {path.name for path in staging.glob(f"{_COMING}/*")} - waiting:
                (staging.parent / name).rename(staging / _NEW / name)
            for old in [*staging.glob(f"{_OLD}/*")]:
                if not os.path.lexists(place := staging.parent / old.name):  # or a newer has come
                    old.rename(place)
        shutil.rmtree(staging, ignore_errors=True)


def _carry(old: Path, new: Path, own: Collection[Path]) -> None:
    """Give the rest of `old` second names in `new`."""
    for path in old.iterdir():
        target, is_folder = new / path.name, path.is_dir() and not path.is_symlink()
        if is_staging(path) or (path in own and not is_folder):
            continue
        if os.path.lexists(target) and not (is_folder and target.is_dir()):
            target = _backup_name(path, new)
            log.warning(f"{path} has the name of a new file, and is kept as {target.name}")
        if is_folder:
            target.mkdir(exist_ok=True)
            _carry(path, target, own)
            _keep_mode(path, target)
            if path in own and not any(target.iterdir()):
                target.rmdir()
        elif path.is_symlink():
            target.symlink_to(os.readlink(path))
        else:
            link(path, target)


def _keep_mode(old: Path, new: Path) -> None:
    """What its owner has made private, or has shared, stays so. The owner may still write it."""
    if old.exists():
        new.chmod(stat.S_IMODE(old.stat().st_mode) | stat.S_IRUSR | stat.S_IWUSR)


def _backup_name(path: Path, folder: Path) -> Path:
    """In `folder`. It is free both there and beside the file."""
    names = (f"{path.name}.{number}.bak" for number in count(1))
    taken = {*os.listdir(folder), *os.listdir(path.parent)}
    return folder / next(name for name in names if name not in taken)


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
            names = {path.name for path in folder.iterdir() if not is_staging(path)}
            if others := names - self.own_files(folder):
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
            return self.own_files(folder, successor=new)

        with files.writing(folder):
            (place := folder.resolve()).parent.mkdir(parents=True, exist_ok=True)
        with new_folder(place, own_files if self.keeps_users_files else None) as new:
            yield new
            if overwrite is not None:  # hours may have passed since the caller's check
                self.require_place(folder, overwrite)

    def write_index(self, new: Path, values: Mapping[str, Any]) -> None:
        files.write(new / self.index, self._index_blocks(values))

    def commit(self, folder: Path, values: Mapping[str, Any]) -> None:
        """Replace the index of a folder that is in use. The files that it names must be flushed."""
        with new_file(folder / self.index) as new:
            files.write(new, self._index_blocks(values))
        with files.writing(folder):
            files.flush(folder)

    def _index_blocks(self, values: Mapping[str, Any]) -> files.Blocks:
        return files.json_blocks({"format_version": self.version, **values})

    def own_files(self, folder: Path, successor: Path | None = None) -> set[str]:
        """With their inner folders. If its index is damaged, its successor's stands in."""
        names = {self.index, *self.unlisted(folder)}
        for each in filter(None, (folder, successor)):
            with suppress(KgtrainError), files.reading(each):
                names.update(self.peek(each).get("checksums", ()))
                break
        return names | {name.partition("/")[0] for name in names}
