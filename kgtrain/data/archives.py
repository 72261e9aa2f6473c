"""Zip and tar archives, unpacked within limits."""

import io
import logging
import re
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO

from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.data.strings import shown
from kgtrain.data.text_files import opened

# An archive may unpack to so many times its size, and to so many bytes whatever its size.
MOST_RATIO, LEAST_LIMIT, MOST_FILES = 200, 10**8, 100_000
_FAILURES = tarfile.TarError, zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError


def is_archive(path: Path) -> bool:
    is_named = re.search(r"\.(zip|tgz|tar(\.(gz|bz2|xz|zst))?)$", path.name.lower())
    return bool(is_named) and not path.is_dir()


def require_bounded(path: Path, size: int, files: int = 0) -> None:
    """Of what it unpacks to."""
    most = max(MOST_RATIO * path.stat().st_size, LEAST_LIMIT)
    if size > most or files > MOST_FILES:
        limit = f"{most:,} bytes" if size > most else f"{MOST_FILES:,} files"
        raise KgtrainError(
            f"{path} unpacks to more than its limit of {limit}: if you trust it, unpack it yourself"
        )


def members(path: Path) -> Generator[tuple[str, IO[bytes] | None], None, None]:
    """The name and content of each file. A link has no content."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            found = archive.infolist()
            require_bounded(path, sum(each.file_size for each in found), len(found))
            for each in (each for each in found if not each.is_dir()):
                with archive.open(each) as content:
                    yield each.filename, None if stat.S_ISLNK(each.external_attr >> 16) else content
        return
    with opened(path) as file, tarfile.open(None, "r|", rest := _Bounded(path, file)) as tar:
        size = 0
        for number, member in enumerate(tar, 1):
            require_bounded(path, size := size + member.size, number)
            if not member.isdir():
                yield member.name, tar.extractfile(member) if member.isfile() else None
        # tarfile takes a header that is damaged or missing for the end, where only zeros belong.
        blocks = iter(lambda: rest.read(tarfile.RECORDSIZE), b"")
        is_whole = not any(map(any, blocks)) and rest.size >= tar.offset + tarfile.BLOCKSIZE
        require(is_whole, f"{path} is damaged or cut short")


class _Bounded(io.RawIOBase):
    """A tar's own headers may be of any size."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file, self.size = path, file, 0

    def read(self, size: int = -1) -> bytes:
        self.size += len(block := self._file.read(size))
        require_bounded(self._path, self.size)
        return block


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """A temporary folder with its files. Meanwhile, messages call that by the archive's name."""

    def renamed(record: logging.LogRecord) -> bool:
        record.msg = str(record.msg).replace(folder, str(path))
        return True

    with tempfile.TemporaryDirectory(prefix="kgtrain-") as folder:
        log.addFilter(renamed)
        try:
            _unpack(path, Path(folder))
            yield Path(folder)
        except KgtrainError as error:
            raise KgtrainError(str(error).replace(folder, str(path))) from error
        finally:
            log.removeFilter(renamed)


def _unpack(path: Path, folder: Path) -> None:
    try:
        with closing(members(path)) as files:
            for name, content in files:
                place = PureWindowsPath(name)  # which knows both kinds of slash, and drives
                require(
                    not place.anchor and ".." not in place.parts,
                    f"{path} has a path that leads out of its folder: {shown(name)}",
                )
                if content is None:
                    log.warning(f"{path}: {shown(name)} is a link or a device, and is not read")
                elif "__MACOSX" not in place.parts:
                    (target := folder.joinpath(*place.parts)).parent.mkdir(0o700, True, True)
                    with open(target, "xb") as file:
                        shutil.copyfileobj(content, file)
    except (OSError, *_FAILURES) as error:
        raise KgtrainError(f"cannot unpack {path} under TMPDIR: {error}") from error
