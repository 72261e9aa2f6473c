"""The built-in data sets: where they are published, and fetching them once."""

import hashlib
import os
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from kgtrain.core.errors import KgtrainError, log
from kgtrain.data.archives import members
from kgtrain.data.graph import SPLITS
from kgtrain.data.mappings import builtin_mappings

_SPLIT_FILES = {f"{split}.txt": f"{split}.txt" for split in SPLITS}
_CONVE = "https://github.com/TimDettmers/ConvE/raw/master"
_FAILURES = OSError, ValueError, EOFError, zlib.error, tarfile.TarError, zipfile.BadZipFile


@dataclass(frozen=True)
class Archive:
    url: str
    members: Mapping[str, str]  # a file's name in the archive -> its name here
    sha256: str | None = None
    member_sha256: Mapping[str, str] = field(default_factory=dict)  # by name here


def _dglke_archive(name: str) -> Archive:
    mappings = {file: file for file in builtin_mappings(name)}
    return Archive(f"https://data.dgl.ai/dataset/{name}.zip", _SPLIT_FILES | mappings)


DGLKE_ARCHIVES = {
    name: _dglke_archive(name)
    for name in ("FB15k", "FB15k-237", "wn18", "wn18rr", "Freebase", "wikikg2", "biokg")
}

# Where a set's own publishers serve a copy that can be checked, `kgtrain` prefers it.
ARCHIVES = DGLKE_ARCHIVES | {
    "FB15k": Archive(
        "https://dl.fbaipublicfiles.com/starspace/fb15k.tgz",
        {f"freebase_mtr100_mte100-{file}": file for file in _SPLIT_FILES},
        member_sha256={
            "train.txt": "f9cdfd2685f6483bd3a499d433919b15d62f0715c6cf18b2ca30c2aa5c47a704",
            "valid.txt": "471929cde9cf74b1caa8348c2b601c8010d6b2f2a56bae49b4ebfd14c9bce855",
            "test.txt": "5b60b4de325482c3368e22d0b7452d465b09a610fea0ce3768d8b1e8b5a7e42a",
        },
    ),
    "FB15k-237": Archive(
        f"{_CONVE}/FB15k-237.tar.gz",
        _SPLIT_FILES,
        "311df7930f842a02979eaa7a802484a6afe62303c07f915f1e6edbc30cbe05e8",
    ),
    "wn18rr": Archive(
        f"{_CONVE}/WN18RR.tar.gz",
        _SPLIT_FILES,
        "1eb9152f804c140d163462c0d49f65e5a0b30ab5fbb375c5e3353c11a6249060",
    ),
    "YAGO3-10": Archive(f"{_CONVE}/YAGO3-10.tar.gz", _SPLIT_FILES),
}


def builtin_name(typed: str, archives: Mapping[str, Archive]) -> str | None:
    """The set that `typed` names, in any case."""
    if typed.lower() == "wikikg90m":
        raise KgtrainError(
            "wikikg90M is not supported: OGB's protocol ranks it against supplied candidates"
        )
    return next((name for name in archives if name.lower() == typed.lower()), None)


def fetch(archive: Archive, folder: Path) -> None:
    """Fill `folder` from the archive unless it exists. It appears whole, or not at all."""
    if folder.exists():
        return
    import pooch

    file_name = PurePosixPath(archive.url).name
    mirror = os.environ.get("KGTRAIN_MIRROR")
    url = f"{mirror.rstrip('/')}/{file_name}" if mirror else archive.url
    log.info(f"Downloading {url} to {folder}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=folder.parent) as aside:
        download, unpacked = Path(aside, file_name), Path(aside, "unpacked")
        try:
            pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=60)(url, download, None)
            _check(download, archive.sha256)
            _unpack(download, archive, unpacked)
        except (KgtrainError, *_FAILURES) as error:
            raise KgtrainError(f"cannot get {url}: {error}") from error
        try:
            unpacked.rename(folder)
        except OSError:
            if not folder.exists():  # otherwise another run was quicker
                raise


def _check(path: Path, sha256: str | None) -> None:
    with open(path, "rb") as file:
        if sha256 and hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            raise ValueError(f"the checksum of {path.name} is not the published one")


def _unpack(download: Path, archive: Archive, folder: Path) -> None:
    # Only the listed files are written, under our own names, so no path in an archive matters.
    folder.mkdir()
    for member, content in members(download):
        if content and (name := archive.members.get(PurePosixPath(member).name)):
            with open(folder / name, "wb") as file:
                shutil.copyfileobj(content, file)
    for member, name in archive.members.items():
        if not (folder / name).exists():
            raise ValueError(f"the archive has no {member}")
        _check(folder / name, archive.member_sha256.get(name))
