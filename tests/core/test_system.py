import mmap
import os

import numpy as np
import pytest

from kgtrain.core import arrays as blocks
from kgtrain.core import arrays as shared
from kgtrain.core import system


@pytest.mark.parametrize("is_windows", [False, True])
def test_windows_gets_copies_of_the_files_that_others_map(tmp_path, monkeypatch, is_windows):
    for module in (blocks, shared):
        monkeypatch.setattr(module, "IS_WINDOWS", is_windows)
    np.save(path := tmp_path / "a.npy", np.arange(6.0))
    arrays = blocks.mapped(path), shared.SharedArray.of_file(path).array
    assert isinstance(arrays[0].base, mmap.mmap) != is_windows
    np.load(path, "r+")[0] = 7
    assert [[*array[:2]] for array in arrays] == [[0 if is_windows else 7, 1]] * 2


def test_a_lock_holds_until_its_file_is_closed(tmp_path):
    first, second = (os.open(tmp_path / "lock", os.O_CREAT) for _ in range(2))
    system.lock(first, waits=False)
    with pytest.raises(BlockingIOError):
        system.lock(second, waits=False)
    os.close(first)
    system.lock(second, waits=False)
    os.close(second)


def test_windows_is_told_of_a_job_across_hosts(cli, monkeypatch):
    monkeypatch.setattr(system, "IS_WINDOWS", True)
    assert "WSL 2" in cli.refusal("dglke_dist_train --dry_run")
