"""A Slurm of one node, inside the namespaces of `hosts.isolate`."""

import os
import subprocess
from pathlib import Path

from benchmarks.cluster.hosts import ADDRESS, NAME, ROOT, do, wait_until

_FOLDER = ROOT / "slurm"
_SETTINGS = f"""
ClusterName=test
SlurmctldHost={NAME}({ADDRESS})
SlurmUser=root
AuthInfo=socket={_FOLDER}/munge.socket,cred_expire=5
StateSaveLocation={_FOLDER}/state
SlurmdSpoolDir={_FOLDER}/spool
SlurmctldLogFile={_FOLDER}/slurmctld.log
SlurmdLogFile={_FOLDER}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName={NAME} NodeAddr={ADDRESS} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def start() -> None:
    _FOLDER.mkdir()
    # Slurm must not rearrange the machine's control groups.
    do("mount", "-t", "tmpfs", "none", "/sys/fs/cgroup")
    (_FOLDER / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (_FOLDER / "slurm.conf").write_text(_SETTINGS)
    os.environ["SLURM_CONF"] = str(_FOLDER / "slurm.conf")
    do("mungekey", "--keyfile", _FOLDER / "munge.key")
    files = [f"--{kind}-file={_FOLDER}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
    do("munged", f"--socket={_FOLDER}/munge.socket", *files)
    for daemon in ("slurmctld", "slurmd"):
        subprocess.Popen([daemon, "-D"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_until(lambda: "idle" in do("sinfo", "--noheader"), "Slurm's node")


def state(job: str) -> str:
    return do("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}").strip()


def output(job: str) -> str:
    return Path(f"slurm-{job}.out").read_text()
