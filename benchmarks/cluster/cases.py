"""Each case launches a job, perhaps breaks it, and checks what it leaves and resumes to."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.cluster import slurm
from benchmarks.cluster.hosts import (
    PATIENCE,
    ROOT,
    SSH_FLAGS,
    Host,
    cut_launcher,
    do,
    expect,
    wait_until,
)

PEER_TIMEOUT = 10
_LAUNCH = Path(__file__).resolve().parents[2] / "launch"
_STEPS = 3000  # of all ranks together
_LEAST_MRR = 0.3  # untrained rows get 0.005
_SETTINGS = (
    "--model_name ComplEx --hidden_dim 32 --batch_size 200 --neg_sample_size 50 --lr 0.1 -adv "
    f"-rc 1e-7 --test --seed 0 --checkpoint_interval 200 --peer_timeout {PEER_TIMEOUT}"
)
_DATA = "--dataset mine --format raw_udd_hrt --data_files train.tsv valid.tsv test.tsv"
_DGLKE_RUN = "ckpts/ComplEx_mine_0"
_TRAIN = f"data --resume run --recipe dglke --steps {_STEPS} {_SETTINGS}"


@dataclass(frozen=True)
class Outcome:
    mrr: float | None
    ranks_ended: float | None = None  # seconds after the fault
    launcher_ended: float | None = None
    resumed_at: int | None = None


class Launcher:
    def __init__(self, command: Sequence[object], hosts: Sequence[Host]) -> None:
        self._hosts, self._log = hosts, ROOT / "launcher.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*map(str, command), *SSH_FLAGS], stdout=log, stderr=log
            )

    def await_checkpoint(self, run: Path) -> None:
        wait_until(lambda: _saved(run) or self.process.poll() is not None, "a checkpoint")
        expect(self.process.poll() is None, f"the job ended early:\n{self._log.read_text()}")

    def ends(self, status: int, saying: str = "") -> tuple[float, float]:
        """The seconds until the hosts were idle, and until the launcher had ended too."""
        start = time.monotonic()
        if status == 0:
            self.process.wait(PATIENCE)
        wait_until(lambda: not any(host.job() for host in self._hosts), "the ranks to end")
        unused, code = time.monotonic() - start, self.process.wait(PATIENCE)
        seconds, said = time.monotonic() - start, self._log.read_text()
        print(*said.splitlines()[-12:], sep="\n", end="\n\n", file=sys.stderr)
        expect(code == status, f"the launcher ended with {code}:\n{said}")
        expect(saying in said, f"the launcher did not say {saying!r}:\n{said}")
        return unused, seconds


def _saved(run: Path) -> int:
    index = run / "checkpoints/checkpoint.json"
    position = json.loads(index.read_bytes())["position"] if index.exists() else None
    return position["steps"] if position else 0


def _events(run: Path, kind: str) -> list[dict[str, Any]]:
    lines = map(json.loads, (run / "metrics.jsonl").read_bytes().splitlines())
    return [line for line in lines if line["event"] == kind]


def _mrr(run: Path, ranks: int, first: int = 0) -> float:
    started, mrr = _events(run, "started")[-1], _events(run, "evaluated")[-1]["metrics"]["MRR"]
    expect(started["workers"] == ranks, f"{started['workers']} ranks ran, not {ranks}")
    expect(started["first"] == first, f"it began at step {started['first']}, not {first}")
    expect(_events(run, "trained")[-1]["steps"] == _STEPS, "it ended at another step")
    expect(mrr > _LEAST_MRR and (run / "model/entities.npy").exists(), f"no model; MRR is {mrr}")
    return mrr


def _dist_train(
    hosts: Sequence[Host], count: int = 1, resume: bool = False, total: int = _STEPS
) -> Launcher:
    Path("ip_config.txt").write_text("".join(f"{host.address} 30050 8\n" for host in hosts))
    steps = total // (count * len(hosts))
    flags = f"--resume {_DGLKE_RUN}" if resume else f"{_DATA} {_SETTINGS} --max_step {steps}"
    program = Path(sys.executable).with_name("dglke_dist_train")
    return Launcher([program, "--num_client_proc", count, *flags.split()], hosts)


def _recovered(hosts: Sequence[Host], seconds: tuple[float, float]) -> Outcome:
    run = hosts[0].folder / _DGLKE_RUN
    expect(0 < (saved := _saved(run)) < _STEPS, f"the checkpoint is of step {saved}")
    _dist_train(hosts, resume=True).ends(0)
    return Outcome(_mrr(run, len(hosts), saved), *seconds, saved)


def _training(hosts: Sequence[Host]) -> Launcher:
    launcher = _dist_train(hosts)
    launcher.await_checkpoint(hosts[0].folder / _DGLKE_RUN)
    return launcher


def unbroken(hosts: Sequence[Host]) -> Outcome:
    """`dglke_dist_train`, 2 hosts of 2 ranks"""
    _dist_train(hosts[:2], count=2).ends(0, "Test average MRR")
    return Outcome(_mrr(hosts[0].folder / _DGLKE_RUN, 4))


def killed_host(hosts: Sequence[Host]) -> Outcome:
    """One of 3 hosts is killed; resumed on the other 2"""
    launcher = _training(hosts)
    hosts[2].kill()
    seconds = launcher.ends(1, f"error: host {hosts[2].address} was lost")
    hosts[2].boot()
    return _recovered(hosts[:2], seconds)


def cut_link(hosts: Sequence[Host]) -> Outcome:
    """The link to one of 2 hosts is cut; resumed on 3"""
    launcher = _training(hosts[:2])
    hosts[1].cut(True)
    seconds = launcher.ends(1, f"error: host {hosts[1].address} was lost")
    hosts[1].cut(False)
    return _recovered(hosts, seconds)


def _signalled(hosts: Sequence[Host], number: int, status: int) -> Outcome:
    launcher = _training(hosts)
    launcher.process.send_signal(number)
    seconds, run = launcher.ends(status), hosts[0].folder / _DGLKE_RUN
    expect((run / "model").exists(), "the stopped job saved no model")
    return _recovered(hosts, seconds)


def interrupted(hosts: Sequence[Host]) -> Outcome:
    """The launcher gets SIGTERM"""
    return _signalled(hosts[:2], signal.SIGTERM, 128 + signal.SIGTERM)


def killed_launcher(hosts: Sequence[Host]) -> Outcome:
    """The launcher gets SIGKILL"""
    return _signalled(hosts[:2], signal.SIGKILL, -signal.SIGKILL)


def cut_launcher_link(hosts: Sequence[Host]) -> Outcome:
    """The launcher's own link is cut, in an endless run"""
    launcher, run = _dist_train(hosts[:2], total=10**9), hosts[0].folder / _DGLKE_RUN
    launcher.await_checkpoint(run)
    cut_launcher(True)
    seconds = launcher.ends(1, "was lost")
    cut_launcher(False)
    expect((run / "model").exists(), "the stopped job saved no model")
    return Outcome(None, *seconds)


def _torchrun(hosts: Sequence[Host], *flags: str) -> Launcher:
    listed = ",".join(host.address for host in hosts)
    return Launcher([_LAUNCH / "ssh.sh", "--hosts", listed, *flags, *_TRAIN.split()], hosts)


def torchrun_restart(hosts: Sequence[Host]) -> Outcome:
    """`ssh.sh --max_restarts 2`, 2 hosts; a rank is killed"""
    launcher, run = _torchrun(hosts[:2], "--max_restarts=2"), hosts[0].folder / "run"
    launcher.await_checkpoint(run)
    next(process for process in hosts[1].job() if "RANK" in process.environ()).kill()
    launcher.ends(0)
    expect((first := _events(run, "started")[-1]["first"]) > 0, "it started afresh")
    return Outcome(_mrr(run, 2, first), resumed_at=first)


def torchrun_cut_link(hosts: Sequence[Host]) -> Outcome:
    """`ssh.sh`, 2 hosts; a link is cut, and it is run again"""
    launcher, run = _torchrun(hosts[:2]), hosts[0].folder / "run"
    launcher.await_checkpoint(run)
    hosts[1].cut(True)
    seconds, saved = launcher.ends(1, f"host {hosts[1].address} "), _saved(run)
    hosts[1].cut(False)
    _torchrun(hosts[:2]).ends(0)
    return Outcome(_mrr(run, 2, saved), *seconds, saved)


def torchrun_interrupted(hosts: Sequence[Host]) -> Outcome:
    """`ssh.sh`, 2 hosts; it gets SIGTERM, and is run again"""
    launcher, run = _torchrun(hosts[:2]), hosts[0].folder / "run"
    launcher.await_checkpoint(run)
    launcher.process.terminate()
    seconds, saved = launcher.ends(128 + signal.SIGTERM), _saved(run)
    expect((run / "model").exists(), "the stopped job saved no model")
    _torchrun(hosts[:2]).ends(0)
    return Outcome(_mrr(run, 2, saved), *seconds, saved)


def slurm_job(hosts: Sequence[Host]) -> Outcome:
    """`slurm.sh`, 2 tasks; `scancel`, and it is submitted again"""
    slurm.start()
    os.symlink(hosts[0].folder / "data", "data")
    submit = _LAUNCH / "slurm.sh", "--ranks_per_host=2", "--sbatch=--parsable", *_TRAIN.split()
    job, run = do(*submit).strip(), Path("run")
    wait_until(lambda: _saved(run) or slurm.state(job) == "FAILED", "a checkpoint")
    start = time.monotonic()
    do("scancel", job)
    wait_until(lambda: slurm.state(job) in ("CANCELLED", "FAILED"), "the job to end")
    seconds, saved = time.monotonic() - start, _saved(run)
    print(slurm.output(job), file=sys.stderr)
    expect((run / "model").exists(), "the cancelled job saved no model")
    job = do(*submit).strip()
    wait_until(lambda: slurm.state(job) in ("COMPLETED", "FAILED"), "the job to end")
    expect(slurm.state(job) == "COMPLETED", f"the job failed:\n{slurm.output(job)}")
    return Outcome(_mrr(run, 2, saved), seconds, None, saved)


def clear(hosts: Sequence[Host]) -> None:
    """Only the first host has data, and none has a run."""
    for name in ("ckpts", "run"):
        shutil.rmtree(hosts[0].folder / name, ignore_errors=True)
    for host in hosts[1:]:
        expect(not any(host.folder.iterdir()), f"{host.name} has written files")


_CASES: list[Callable[[Sequence[Host]], Outcome]] = [
    unbroken, killed_host, cut_link, interrupted, killed_launcher, cut_launcher_link,
    torchrun_restart, torchrun_cut_link, torchrun_interrupted, slurm_job,
]  # fmt: skip
CASES = {case.__name__: case for case in _CASES}
