"""The shell scripts of launch/, with fakes of the programs that they call."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from kgtrain.cli import ssh
from kgtrain.distributed.agent import JobSpec
from tests.fakes.hosts import (
    AWKWARD,
    FAKES,
    HOSTS,
    ROOT,
    call,
    remote_words,
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KGTRAIN_PYTHON", sys.executable)
    return tmp_path


def script(name, *arguments, **environment):
    done = subprocess.run(
        [ROOT / "launch" / name, *arguments],
        env={k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"} | environment,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout, done.stderr


def programs(folder, **bodies):
    """A PATH that has these shell scripts first."""
    for name, body in bodies.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def test_ssh_sh_gives_each_host_the_job_and_the_flags_of_train():
    train = [AWKWARD, "--output", "run", "-rc", "1e-7", "-m", "2", "-de", "--peer_timeout", "7"]
    own = "--hosts", ",".join(HOSTS), "--ranks_per_host=3", "--max_restarts=4", "--dry_run"
    status, out, err = script("ssh.sh", *train, *own)
    assert status == 0, err
    assert tuple(remote_words(out)) == HOSTS
    for index, words in enumerate(remote_words(out).values()):
        host, spec, *module = words[words.index("kgtrain.distributed.agent") + 1 :]
        assert (int(host), module) == (index, ["kgtrain", "train", *train])
        assert JobSpec(**json.loads(spec)) == ([*HOSTS], 29400, 3, 4, 300, 7, 600)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("--hosts=-oProxyCommand=true d --output r", "a host name"),
        ("--hosts a,a d --output r", "listed twice"),
        ("--hosts a d --output r --hiden_dim 8", "unrecognized"),
        ("--hosts a d --output r --num_proc 2", "--ranks_per_host"),
        ("--hosts a d", "--output"),
    ],
)
def test_ssh_sh_refuses_bad_flags(line, problem):
    status, out, err = call(ssh.main, "--dry_run", *line.split())
    assert status in (1, 2) and not out and problem in err


@pytest.mark.parametrize(
    ("flags", "environment", "gpus"),
    [
        ([], {}, "0 1"),
        ([], {"CUDA_VISIBLE_DEVICES": "3,1,GPU-8f"}, "0 1 2"),
        ([], {"CUDA_VISIBLE_DEVICES": "3,-1,2"}, "0"),
        (["--gpu", "5", "2"], {"CUDA_VISIBLE_DEVICES": ""}, "5 2"),
    ],
)
@pytest.mark.parametrize("command", [[], ["dglke_train"]])
def test_multi_gpu_sh_names_every_gpu(folder, command, flags, environment, gpus):
    listing = r"printf 'GPU 0: A\n  MIG 1g Device 0\nGPU 1: B\n'"
    path = programs(folder, **{"nvidia-smi": listing, "fake": r"""printf '%s\0' "$@" """})
    environment = environment | {"PATH": path, "KGTRAIN_PYTHON": "fake"}
    _, out, _ = script("multi_gpu.sh", *command, AWKWARD, *flags, **environment)
    module = ["kgtrain.dglke.train"] if command else ["kgtrain", "train"]
    assert out.split("\0")[2:-1] == [*module, AWKWARD, "--gpu", *gpus.split()]
    _, line, _ = script("multi_gpu.sh", *command, AWKWARD, "--dry_run", *flags, **environment)
    assert subprocess.check_output(["bash", "-c", line], env={"PATH": path}, text=True) == out


def test_multi_gpu_sh_does_not_guess_a_count():
    status, _, err = script("multi_gpu.sh", "--dry_run", "sample", CUDA_VISIBLE_DEVICES="")
    assert status == 1 and "--gpu" in err


def test_slurm_sh_makes_a_rank_of_each_task(folder):
    path = programs(
        folder,
        sbatch='echo "$@" >&2; cat >job; SLURM_JOB_NODELIST="n[1-2]" SLURM_JOB_ID=7 bash job',
        scontrol=r"printf 'n1\nn2\n'",
        srun='shift; SLURM_PROCID=5 SLURM_NTASKS=6 exec "$@"',
        fake=r"""printf '%s\0' "$RANK/$WORLD_SIZE $MASTER_ADDR:$MASTER_PORT" "$@" """,
    )
    flags = "--nodes=2", AWKWARD, "--ranks_per_host", "3", "--sbatch", "--time=9", "--resume", "JOB"
    _, out, err = script("slurm.sh", *flags, PATH=path, KGTRAIN_PYTHON="fake")
    place, *words = out.split("\0")[:-1]
    assert (place, words[2:]) == ("5/6 n1:20007", ["kgtrain", "train", AWKWARD, "--resume", "JOB"])
    assert "--nodes=2 --ntasks-per-node=3" in err and err.endswith("--time=9\n")
    _, text, _ = script("slurm.sh", "--dry_run", *flags, KGTRAIN_PYTHON="fake")
    assert subprocess.check_output(["bash", "-c", text], env={"PATH": path}, text=True) == out


@pytest.mark.parametrize("line", ["", "d --nodes 0", "d --nodes", "d --sbatch x", "d --num_proc 2"])
def test_slurm_sh_refuses_bad_flags(line):
    status, out, err = script("slurm.sh", "--dry_run", *line.split())
    assert status == 1 and not out and "error" in err


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_scripts_pass_shellcheck():
    subprocess.run(["shellcheck", *ROOT.glob("launch/*.sh"), FAKES / "ssh"], check=True)
