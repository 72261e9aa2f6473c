"""What every stored folder has in common."""

import json
import zlib
from dataclasses import replace

import pytest

from kgtrain.core.atomic import FolderFormat, write_files
from kgtrain.core.errors import KgtrainError
from tests.support import contents

BOX = FolderFormat("box", "box.json", version=3)


def write(format, folder, overwrite, meanwhile=lambda: None, **files):
    with format.replacing(folder, overwrite) as new:
        blocks = {name.replace("_", "/"): [content] for name, content in files.items()}
        format.write_index(new, {"checksums": write_files(new, blocks)})
        meanwhile()


def test_the_index_has_the_version_and_finds_damage(tmp_path):
    write(BOX, folder := tmp_path / "deep/box", False, a=b"1", inner_b=b"2")
    checksums = {"a": zlib.crc32(b"1"), "inner/b": zlib.crc32(b"2")}
    assert json.loads((folder / "box.json").read_text()) == BOX.read_index(folder)
    assert BOX.read_index(folder) == {"format_version": 3, "checksums": checksums}
    (folder / "inner/b").write_bytes(b"3")
    BOX.verify(folder, checksums, ["a"])
    with pytest.raises(KgtrainError, match="b: it has been damaged"):
        BOX.verify(folder, checksums)


def test_what_comes_while_a_folder_is_written_is_not_lost(tmp_path):
    folder = tmp_path / "box"
    with pytest.raises(KgtrainError, match="holds a box"):
        write(BOX, folder, False, lambda: write(BOX, folder, False, a=b"first"), a=b"second")
    with pytest.raises(KgtrainError, match="holds mine, which is no part of a box"):
        write(BOX, folder, True, (folder / "mine").touch, a=b"second")
    assert (folder / "a").read_bytes() == b"first" and [*tmp_path.iterdir()] == [folder]


def test_only_a_users_files_pass_into_the_successor(tmp_path):
    keeping, folder = replace(BOX, keeps_users_files=True), tmp_path / "box"
    write(keeping, folder, False, a=b"1", inner_b=b"2")
    (folder / "mine").touch()
    write(keeping, folder, True, c=b"3")
    assert {*map(str, contents(folder))} == {"box.json", "c", "mine"}
    assert not (folder / "inner").exists()
