import gzip
import io
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from kgtrain.core.errors import KgtrainError
from kgtrain.data.sources import load_graph
from tests.support import named

SPLITS = {
    "train.txt": "a\tr\tb\r\nb\tr\tc\r\n",
    "valid.txt": "a\tr\tc\r\n",
    "test.txt": "c\tr\ta\r\n",
}
DICTS = {"entities.dict": "0\tc\n1\tb\n2\ta\n3\tunused\n", "relations.dict": "0\tr\n"}


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The folder that a loopback server offers."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    folder = tmp_path / "mirror"
    folder.mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("KGTRAIN_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("KGTRAIN_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def publish(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, text in files.items():
                archive.writestr(f"{path.stem}/{name}", text)
        return
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))


def test_a_set_is_fetched_once(mirror):
    publish(mirror / "YAGO3-10.tar.gz", SPLITS)
    assert named(load_graph("yago3-10")) == [("a", "r", "b"), ("b", "r", "c")]
    (mirror / "YAGO3-10.tar.gz").unlink()
    assert named(load_graph("YAGO3-10"), "test") == [("c", "r", "a")]


def test_dglke_fetches_into_its_data_path_and_keeps_the_sets_ids(mirror, cli):
    publish(mirror / "wn18.zip", SPLITS | DICTS)
    cli("dglke_train --dataset wn18 --max_step 2 --hidden_dim 4 --test")
    assert {path.name for path in Path("data/wn18").iterdir()} == {*SPLITS, *DICTS}
    assert Path("ckpts/TransE_wn18_0/entities.tsv").read_text() == DICTS["entities.dict"]


def test_freebase_holds_ids_with_the_relation_last(mirror):
    counts = {"entity2id.txt": "3\nnot read\n", "relation2id.txt": "2\n"}
    publish(mirror / "Freebase.zip", dict.fromkeys(SPLITS, "0\t2\t1\n") | counts)
    assert load_graph("Freebase").splits["train"].tolist() == [[0, 1, 2]]


def test_a_failed_download_leaves_nothing_and_can_be_tried_again(mirror, tmp_path):
    archive = mirror / "wn18.zip"
    faults = {
        "404": lambda: None,
        "not a zip": lambda: archive.write_text("<html>Please sign in</html>"),
        "has no entities.dict": lambda: publish(archive, SPLITS),
    }
    for message, prepare in faults.items():
        prepare()
        with pytest.raises(KgtrainError, match=f"cannot get .*wn18.zip.*{message}"):
            load_graph("wn18")
        assert not list((tmp_path / "cache/data").iterdir())
    publish(archive, SPLITS | DICTS)
    assert len(load_graph("wn18").entities) == 4


def test_a_wrong_checksum_is_refused(mirror):
    publish(mirror / "WN18RR.tar.gz", SPLITS)
    with pytest.raises(KgtrainError, match="checksum"):
        load_graph("wn18rr")


def test_the_real_fb15k_passes_its_checksums(mirror, shared):
    files = {
        f"FB15k/freebase_mtr100_mte100-{name}": gzip.decompress(
            (shared / f"data/fb15k/{Path(name).stem}.tsv.gz").read_bytes()
        ).decode()
        for name in SPLITS
    }
    publish(mirror / "fb15k.tgz", files)
    assert len(load_graph("FB15k").splits["test"]) == 59071


@pytest.mark.parametrize(
    "line", ["kgtrain train wikikg90M --output r", "dglke_train --dataset wikikg90M"]
)
def test_an_unsupported_protocol_is_refused_by_name(cli, line):
    assert "wikikg90M is not supported" in cli.refusal(line)
