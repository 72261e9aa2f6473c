"""kgtrain deletes or replaces only what it wrote, and a failure leaves the old files whole."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import tarfile
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import kgtrain
from kgtrain.data.descriptions import read_texts
from tests import stored
from tests.support import at_call, contents, disk_full, random_triples, write_splits

TRAIN = "kgtrain train sample --hidden_dim 8 --steps 4 --no_valid --no_test"


def put(*paths):
    """Files of a user's, and a check that they are still as they were."""
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"mine: {path}")
    return lambda: all(Path(p).is_file() and Path(p).read_text() == f"mine: {p}" for p in paths)


def hidden(folder):
    return [path.name for path in Path(folder).rglob(".*") if path.name != ".lock"]


def in_a_process(line, before):
    """Runs a command after some statements, and returns its status."""
    code = f"import os, signal\n{before}\nfrom kgtrain.cli.main import main\nmain({line.split()!r})"
    return subprocess.run([sys.executable, "-c", code], capture_output=True).returncode


def test_a_run_replaces_only_its_own_tensorboard_logs(cli):
    are_whole = put("run/tensorboard/events.out.tfevents.1.host")
    for flags in ("", "--overwrite --tensorboard", "--overwrite --tensorboard"):
        cli(f"{TRAIN} --output run --log_interval 1 {flags}")
        assert are_whole()
    assert len([*Path("run/tensorboard").iterdir()]) == 2


@pytest.mark.parametrize("name", ["settings.toml", "metrics.jsonl", "checkpoints/checkpoint.json"])
def test_overwrite_is_for_runs_and_not_for_files_of_their_names(cli, name):
    are_whole = put(f"project/{name}")
    assert name in cli.refusal(f"{TRAIN} --output project --overwrite") and are_whole()


@pytest.mark.parametrize(
    "line", ["kgtrain train --resume run --steps 8", f"{TRAIN} --output run --overwrite"]
)
def test_what_the_user_put_in_a_model_folder_stays(cli, line):
    cli(f"{TRAIN} --output run")
    cli("kgtrain export run --output run/model/vectors")
    cli("kgtrain memory build run --output run/model/memory")
    are_whole = put("run/model/README.md", "run/model/projections.npy", "run/model/encoder/a.json")
    put("run/model/similar.faiss", "run/model/index.json")
    Path("run/model/mixture-notes.json").write_text('{"stamp": 1}')
    Path("run/model/link").symlink_to("README.md")
    Path("run/model/empty").mkdir()
    before = contents("run/model")
    cli(line)
    changed = {name.name for name, now in contents("run/model").items() if now != before[name]}
    assert (
        {"entities.npy", "config.json"}
        <= changed
        <= {"entities.npy", "relations.npy", "config.json"}
    )
    assert contents("run/model").keys() == before.keys() and are_whole()
    assert Path("run/model/link").is_symlink() and Path("run/model/empty").is_dir()


def test_the_earlier_models_own_files_go(cli):
    cli(f"{TRAIN} --output run --model_name TransR --type_separator _")
    cli("kgtrain index run")
    cli("kgtrain predict run --head person_7 --relation lives_with")
    cli(f"{TRAIN} --output run --overwrite")
    cli(f"{TRAIN} --output fresh")
    assert contents("run/model").keys() == contents("fresh/model").keys()


def test_so_they_do_of_a_model_that_lists_none(cli):
    with tarfile.open(stored.archive(1)) as file:
        file.extractall(filter="data")
    cli(f"{TRAIN} --output fresh")
    for run in ("link", "text", "transr"):
        are_whole = put(f"{run}/model/README.md")
        Path(run, "model/.predict.faiss.123").touch()
        cli(f"{TRAIN} --output {run} --overwrite")
        left = {*os.listdir(f"{run}/model")} - {*os.listdir("fresh/model")}
        assert are_whole() and left == {"README.md"}


def test_a_users_file_is_not_replaced_by_a_new_one_of_its_name(cli):
    cli(f"{TRAIN} --output run")
    put("run/model/projections.npy")
    assert (
        "projections.npy.1.bak" in cli(f"{TRAIN} --output run --overwrite --model_name TransR").err
    )
    assert Path("run/model/projections.npy.1.bak").read_text().startswith("mine")
    assert kgtrain.load("run").predict("person_7", "lives_in")


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
def test_resuming_mends_a_model_whose_config_is_damaged(cli, damage):
    cli(f"{TRAIN} --output run")
    put("run/model/README.md")
    before = contents("run/model")
    damage(Path("run/model/config.json"))
    cli("kgtrain train --resume run")
    assert contents("run/model") == before


def test_a_model_folder_that_is_a_link_stays_one(cli):
    cli(f"{TRAIN} --output run")
    Path("run/model").symlink_to(Path("run/model").rename("elsewhere").resolve())
    before = contents("elsewhere")
    cli("kgtrain train --resume run --steps 8")
    assert Path("run/model").is_symlink() and contents("elsewhere") != before


@pytest.mark.parametrize("name", ["index.json", "similar.faiss"])
def test_an_index_replaces_no_file_of_another_program(cli, name):
    cli(f"{TRAIN} --output run")
    are_whole = put(f"run/model/{name}")
    assert f"{name} is not kgtrain's" in cli.refusal("kgtrain index run") and are_whole()


def test_a_memory_is_not_built_over_a_file_like_its_keys(cli):
    cli(f"{TRAIN} --output run")
    cli("kgtrain memory build run --output memory")
    are_whole = put("memory/key_points.npy")
    assert "key_points" in cli.refusal("kgtrain memory build run --output memory --overwrite")
    assert are_whole()


def test_split_deletes_no_file_that_it_does_not_replace(cli):
    write_splits(Path("g"), train=random_triples(400, 30, 3))
    cli("kgtrain split g/train.tsv --output data")
    are_whole, valid = put("data/entity_labels.tsv"), Path("data/valid.tsv").read_bytes()
    cli("kgtrain split g/train.tsv --output data --overwrite --valid_size 0")
    assert are_whole() and not Path("data/valid.tsv").exists()
    assert Path("data/valid.tsv.1.bak").read_bytes() == valid

    Path("labels.tsv").write_text("e1\tone\n")
    for _ in range(2):
        cli("kgtrain split g/train.tsv --output data --overwrite --entity_labels labels.tsv")
    (backup,) = Path("data").glob("entity_labels*.bak")
    assert backup.read_text() == "mine: data/entity_labels.tsv"


@pytest.mark.parametrize("command", ["split", "partition --num_parts 2"])
def test_texts_go_with_their_graph(cli, command):
    write_splits(Path("g"), train=random_triples(400, 30, 3))
    Path("g/entity_text.csv").write_text('id,text\ne1,"a ""b"",\tc"\ne2,é\n', encoding="cp1252")
    Path("g/relation_text.tsv").write_text("r0\tis near\n")
    for _ in range(2):
        cli(f"kgtrain {command} g --output data --overwrite --encoding cp1252")
    texts = (read_texts(f"data/{kind}_text.tsv", None) for kind in ("entity", "relation"))
    found = [[part.to_pylist() for part in each] for each in texts]
    assert found == [[["e1", "e2"], ['a "b",\tc', "é"]], [["r0"], ["is near"]]]


@pytest.mark.parametrize("flags", ["--output run --overwrite", "--output new --freeze_known"])
def test_growth_on_only_the_new_facts_is_refused(cli, flags):
    old, new = np.split(random_triples(1000, 50, 3), [900])
    write_splits(Path("old"), train=old), write_splits(Path("new_facts"), train=new)
    cli("kgtrain train old --output run --steps 4")
    before = contents("run")
    said = cli.refusal(f"kgtrain train new_facts --init_from run {flags}")
    assert "of the 900 facts" in said and "old triples with the new" in said
    assert contents("run") == before


def test_growth_in_place_loses_few_facts(cli):
    facts = random_triples(1000, 50, 3)
    write_splits(Path("old"), train=facts), write_splits(Path("less"), train=facts[200:])
    cli("kgtrain train old --output run --steps 4")
    line = "kgtrain train less --init_from run --steps 4 --overwrite --output"
    assert "would be lost" in cli.refusal(f"{line} run")
    assert "which the new one drops" in cli(f"{line} other").err


def test_a_model_without_facts_is_not_grown_on_a_few_of_its_entities(cli):
    Path("bare").mkdir()
    for name, file, rows in [("entity", "entities", 100), ("relation", "relations", 3)]:
        np.save(f"bare/DistMult_{name}.npy", np.ones((rows, 4), np.float32))
        Path(f"bare/{file}.tsv").write_text("".join(f"{k}\t{name[0]}{k}\n" for k in range(rows)))
    write_splits(Path("g"), train=random_triples(200, 20, 3))
    line = "kgtrain train g --init_from bare --output run --steps 4"
    assert "lacks 80 of the 100 entities" in cli.refusal(line)
    write_splits(Path("g"), test=[(0, 0, 50)])
    assert "(maybe with triples that were trained on)" in cli(f"{line} --freeze_known").out
    for model in ("bare", "run"):
        assert "unknown_training" in cli(f"kgtrain eval {model} g --json").out


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_report(cli):
    cli(f"{TRAIN} --output run")
    cli("kgtrain report run --output report.html")
    before = Path("report.html").read_bytes()
    limit = (  # on the size of files, from when the page is ready
        "from resource import *\nfrom kgtrain.cli.report import page\nmake = page.page\n"
        "page.page = lambda *a: (make(*a), setrlimit(RLIMIT_FSIZE, (9000, 9000)))[0]"
    )
    assert in_a_process("report run --output report.html", limit) == 1
    assert Path("report.html").read_bytes() == before and not hidden(".")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("line", ["export run --output run/model --format numpy", "index run"])
def test_a_signal_leaves_nothing_in_the_way(cli, line, name):
    cli(f"{TRAIN} --output run")
    before = contents("run")
    dying = (
        "from kgtrain.core import files\nwrite = files.write\n"
        f"files.write = lambda *a: (write(*a), os.kill(os.getpid(), signal.{name}))"
    )
    assert in_a_process(line, dying) == -signal.Signals[name]
    assert name == "SIGKILL" or (contents("run") == before and not hidden("run"))
    kgtrain.load("run").save("run/model", overwrite=True)
    assert not hidden("run")


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize(
    "line",
    [
        "kgtrain split g/train.tsv --overwrite --output out --seed",
        "dglke_partition --dataset out --data_path . --format raw_udd_hrt --data_files g/train.tsv "
        "-k 2 --method random --seed",
    ],
)
def test_a_fault_at_any_rename_brings_the_old_files_back(cli, line, is_killed):
    from kgtrain.core import atomic

    write_splits(Path("g"), train=random_triples(400, 30, 3))
    cli(f"{line} 1")
    Path("out/test.tsv").unlink(missing_ok=True)  # a new one must not stay beside the old others
    before = contents("out")
    for number in count(1):
        discard = (lambda _: None) if is_killed else atomic._discard
        with at_call(number, Path, "rename", disk_full), patch.object(atomic, "_discard", discard):
            if not cli.run(f"{line} 2").status:
                break
        if is_killed:
            atomic.clear_staging(Path("out"))
        assert contents("out") == before
    assert number > 4 and not before.items() <= contents("out").items()


def test_a_model_that_a_kill_left_out_of_its_place_comes_back(cli, monkeypatch):
    from kgtrain.core import atomic

    cli(f"{TRAIN} --output run")
    shutil.rmtree("run/checkpoints")
    before = contents("run/model")
    with (
        patch.multiple(atomic, exchange=lambda *_: False, _discard=lambda _: None),
        at_call(2, Path, "rename", disk_full),
        pytest.raises(kgtrain.KgtrainError),
    ):
        kgtrain.load("run").save("run/model", overwrite=True)
    assert not Path("run/model").exists()
    assert "holds a run" in cli.refusal(f"{TRAIN} --output run")
    assert contents("run/model") == before


def test_what_was_private_stays_private(cli):
    cli(f"{TRAIN} --output run")
    lines = f"{TRAIN} --output run --overwrite", "kgtrain export run --output v --overwrite"
    cli(lines[1])
    modes = {"run/model": 0o700, "v/entity_vectors.parquet": 0o600}
    for name, mode in modes.items():
        os.chmod(name, mode)
    for line in lines:
        cli(line)
    assert {name: stat.S_IMODE(os.stat(name).st_mode) for name in modes} == modes
