"""The shell scripts of launch/, with fakes of the programs that they call."""

import json
import os
import re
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
    chosen = [] if command or flags else ["--choose_gpus"]
    assert out.split("\0")[2:-1] == [*module, AWKWARD, *chosen, "--gpu", *gpus.split()]
    _, line, _ = script("multi_gpu.sh", *command, AWKWARD, "--dry_run", *flags, **environment)
    assert subprocess.check_output(["bash", "-c", line], env={"PATH": path}, text=True) == out


def test_multi_gpu_sh_does_not_guess_a_count():
    status, _, err = script("multi_gpu.sh", "--dry_run", "sample", CUDA_VISIBLE_DEVICES="")
    assert status == 1 and "--gpu" in err


SBATCH = """echo "$@" >&2
for option; do case $option in
    --ntasks-per-node=*) export SLURM_NTASKS_PER_NODE=${option#*=} ;;
    --cpus-per-task=*) export SLURM_CPUS_PER_TASK=${option#*=} ;;
esac; done
cat >job; SLURM_JOB_NODELIST="n[1-2]" SLURM_JOB_ID=7 bash job"""


def slurm(folder):
    return programs(
        folder,
        sbatch=SBATCH,
        scontrol=r"printf 'n1\nn2\n'",
        srun='echo "$1 $LOCAL_WORLD_SIZE" >step; shift; SLURM_PROCID=5 SLURM_NTASKS=6 exec "$@"',
        fake=r"""printf '%s\0' "$RANK/$WORLD_SIZE $MASTER_ADDR:$MASTER_PORT" "$@" """,
    )


@pytest.mark.parametrize(
    ("flags", "ranks", "asked", "cores", "gpus"),
    [
        ("", 1, "", None, ""),
        ("--num_thread 8 -g 12", 1, "--cpus-per-task=8", 8, ""),
        ("--gpu -1", 1, "", None, "-1"),
        ("--gpu 0 1 2 3", 4, "--gres=gpu:4 --cpus-per-task=4", 4, "0 1 2 3"),
        ("--gpu 0 1 -g 12 --steps 9", 2, "--gres=gpu:2 --cpus-per-task=4", 4, "0 1"),
        ("--sbatch --gpus-per-node=4 --gpu 0 1 2 3", 4, "--cpus-per-task=4", 4, "0 1 2 3"),
        ("--sbatch --gpus-per-node=a100:2 --sbatch --cpus-per-gpu=6", 2, "", None, "0 1"),
        ("--sbatch --gres=tmp:9,gpu:3 --sbatch --cpus-per-task=7", 3, "", 7, "0 1 2"),
        ("--mix_cpu_gpu --gpu 0 1", 1, "--gres=gpu:2 --cpus-per-task=8", 8, "0 1"),
        ("--ranks_per_host 1 --gpu 0 1 --sbatch --exclusive", 1, "--gres=gpu:2", None, "0 1"),
    ],
)
def test_slurm_sh_gives_each_gpu_a_rank_and_its_cores(folder, flags, ranks, asked, cores, gpus):
    _, out, err = script("slurm.sh", "d", *flags.split(), PATH=slurm(folder), KGTRAIN_PYTHON="fake")
    assert " ".join([f"--ntasks-per-node={ranks}", *asked.split(), "--requeue"]) in err
    step = f"--cpus-per-task={cores}" if cores else "--cpu-bind=none"
    assert (folder / "step").read_text() == f"{step} {ranks}\n"
    named = out.replace("\0", " ").partition("--gpu ")[2].partition(" -g")[0]
    assert named.strip() == gpus


def test_slurm_sh_makes_a_rank_of_each_task(folder):
    path = slurm(folder)
    flags = "--nodes=2", AWKWARD, "--ranks_per_host", "3", "--sbatch", "--time=9", "--resume", "JOB"
    _, out, err = script("slurm.sh", *flags, PATH=path, KGTRAIN_PYTHON="fake")
    place, *words = out.split("\0")[:-1]
    assert (place, words[2:]) == ("5/6 n1:20007", ["kgtrain", "train", AWKWARD, "--resume", "JOB"])
    assert "--nodes=2 --ntasks-per-node=3" in err and err.endswith("--time=9\n")
    _, text, _ = script("slurm.sh", "--dry_run", *flags, KGTRAIN_PYTHON="fake")
    assert subprocess.check_output(["bash", "-c", text], env={"PATH": path}, text=True) == out


@pytest.mark.parametrize(
    "line",
    [
        *("", "d --nodes 0", "d --nodes", "d --sbatch x", "d --num_proc 2"),
        *("d --sbatch --gpus=4", "d --sbatch --gres=gpu", "d --gpu 0 --sbatch --gpus-per-task=1"),
        *("d --gpu 0 1 2 --sbatch --gpus-per-node=2", "d --gpu 0 1 --ranks_per_host 8"),
        "d --gpu 0 1 --mix_cpu_gpu --nodes 2",
    ],
)
def test_slurm_sh_refuses_bad_flags(line):
    status, out, err = script("slurm.sh", "--dry_run", *line.split())
    assert status == 1 and not out and "error" in err


# It stands for the new environment's Python too, and lists what pip is asked.
PYTHON = """case "$*" in
    "-m venv .venv") mkdir -p .venv/bin; cp "$0" .venv/bin/python ;;
    *" freeze") ! grep -qs install asked || printf 'nvidia-cublas==13\\ntorch==2.13.0\\na==4\\n' ;;
    *download*) echo "$*" >>asked
        [ -z "$OFFLINE" ] && mkdir .venv/wheel && >.venv/wheel/t.whl ;;
    *install*) echo "$*" >>asked ;;
esac"""


@pytest.fixture
def set_up(folder):
    """Runs a copy of setup.sh on a host with these GPUs. Returns pip's orders, and the notes."""
    shutil.copytree(ROOT / "launch", folder / "launch")
    for name in "pyproject.toml", "constraints.txt":
        shutil.copy(ROOT / name, folder)

    def run(gpus, *arguments, **environment):
        listing = f"printf '{gpus}\\n'" if gpus else "echo 'No devices were found'; exit 6"
        if "," not in gpus:
            listing = (
                f'case $1 in *compute_cap) echo "not a valid field"; exit 2 ;; esac; {listing}'
            )
        path = programs(folder, **{"nvidia-smi": listing}, fake=PYTHON, uname="echo Linux")
        before = len(asked.read_text()) if (asked := folder / "asked").exists() else 0
        environment = {"PATH": path, "PYTHON": "fake", **environment}
        command = [folder / "launch/setup.sh", *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return asked.read_text()[before:], done.stderr

    return run


@pytest.mark.parametrize(
    ("gpus", "build"),
    [
        ("", "cpu"),
        ("580.65.06, 9.0", "pypi"),
        ("610.1, 12.0\\n610.1, 7.5", "pypi"),
        ("580.65.06, 9.0\\n580.65.06, 7.0", "cu126"),  # a V100 among them
        ("535.104.05, 8.0", "cu126"),
        ("515.1, 8.0", "cpu"),
        ("570.86, 12.0", "cpu"),
        ("470.256.02", "cpu"),
    ],
)
def test_setup_sh_installs_the_build_that_suits_the_host(set_up, gpus, build):
    asked, notes = set_up(gpus)
    assert re.findall(r"/whl/(\w+) torch==", asked) == [build] * (build != "pypi")
    source = "torch==" if build == "pypi" else ".venv/wheel/t.whl"
    assert f"constraints.txt {source}" in asked and "uninstall" not in asked
    assert (f"no build for driver {gpus[:3]}" in notes) == (build == "cpu" and bool(gpus))
    assert set_up(gpus) == ("", "")


def test_setup_sh_makes_do_with_pypi(set_up):
    asked, notes = set_up("535.104.05, 8.0", OFFLINE="1")
    assert "constraints.txt torch==" in asked and ".[dev]" in asked and "from PyPI" in notes
    assert set_up("535.104.05, 8.0", OFFLINE="1") == ("", "")
    assert "uninstall" not in set_up("535.104.05, 8.0", OFFLINE="1", KGTRAIN_TORCH="cu126")[0]
    assert "t.whl" in set_up("535.104.05, 8.0", KGTRAIN_TORCH="cu126")[0]


def test_setup_sh_keeps_a_build_that_it_has_no_record_of(set_up, folder):
    set_up("580.65.06, 9.0")
    for name in "torch", "chosen":
        (folder / ".venv" / name).unlink()
    (folder / ".venv/installed").write_text("another")
    asked, _ = set_up("")
    assert ".[dev]" in asked and "uninstall" not in asked and "/whl/" not in asked


def test_setup_sh_changes_the_build_only_for_a_gpu_or_when_told(set_up):
    set_up("")
    asked, _ = set_up("470.256.02", "--gpu")  # a login node
    assert "--yes nvidia-cublas torch\n" in asked and "/whl/" not in asked
    assert "/whl/cu126" in set_up("535.104.05, 8.0")[0]
    assert set_up("") == set_up("", "--gpu") == ("", "")
    assert "/whl/cpu" in set_up("580.65.06, 9.0", KGTRAIN_TORCH="cpu")[0]
    assert set_up("580.65.06, 9.0") == ("", "")
    with pytest.raises(subprocess.CalledProcessError):
        set_up("", KGTRAIN_TORCH="cu99")


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_scripts_pass_shellcheck():
    subprocess.run(["shellcheck", *ROOT.glob("launch/*.sh"), FAKES / "ssh"], check=True)
