import gc
import gzip
import os
import random
import secrets
import socket
import sys
from pathlib import Path

import hypothesis
import pytest
import torch

import tests.loaded  # noqa: F401
from kgtrain.heads.link import recipe
from tests import warm

if not torch.cuda.is_available():  # Triton reads this when it is imported
    os.environ["TRITON_INTERPRET"] = "1"

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # so that no collection goes through the libraries and the tests again


@pytest.fixture(scope="session", autouse=True)
def disk_is_not_waited_for():
    """No test cuts the power. A command in a process of its own still flushes its files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """A download that a test did not set a server up for fails before it opens a socket."""
    monkeypatch.setenv("KGTRAIN_MIRROR", "offline:")


@pytest.fixture(autouse=True)
def default_seeds_repeat(monkeypatch, request):
    """Runs without --seed differ from each other, but not from one run of the tests to the next."""
    monkeypatch.setattr(secrets, "randbelow", random.Random(request.node.nodeid).randrange)


@pytest.fixture(autouse=True)
def workers_start_warm(monkeypatch):
    """A command in a process of its own still spawns them, as in `test_workers.py`."""
    monkeypatch.setattr(torch.multiprocessing, "get_context", warm.context)


@pytest.fixture(scope="module", autouse=True)
def embeddings_rank_alone(request):
    """A reranker would hide how well the embeddings have learned, which most tests go by.

    So the recipe asks for one only in a module that sets `RERANKS`, and in other processes.
    """
    with pytest.MonkeyPatch.context() as patch:
        if not getattr(request.module, "RERANKS", False):
            patch.setattr(recipe, "plan_reranked", recipe.plan)
        yield


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("KGTRAIN_SHARED")
    if not folder or not Path(folder).is_dir():
        pytest.skip("KGTRAIN_SHARED does not name the folder of real graphs and DGL-KE runs")
    return Path(folder).resolve()


@pytest.fixture
def umls(shared, tmp_path):
    """DGL-KE's data flags for a writable copy of UMLS."""
    folder = tmp_path / "umls"
    folder.mkdir()
    files = ["train.tsv", "valid.tsv", "test.tsv"]
    for name in files:
        (folder / name).write_bytes(gzip.decompress((shared / f"data/umls/{name}.gz").read_bytes()))
    return ["--dataset", "umls", "--data_path", folder, "--format", "raw_udd_hrt",
            "--data_files", *files]  # fmt: skip


@pytest.fixture
def port():
    """A free one. Left in TIME_WAIT, it is not given to another test's listener meanwhile."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()):
            server.accept()[0].close()
        return server.getsockname()[1]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    from tests.support import Commands

    monkeypatch.chdir(tmp_path)
    return Commands(capsys)


@pytest.fixture
def terminal(cli, monkeypatch):
    """The same, but the command takes its output for a terminal."""
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True, raising=False)  # and stdout's
    return cli
