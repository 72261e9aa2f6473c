"""Prints a Markdown table of the cases. It needs root, and leaves the machine as it was."""

import argparse
import os
import shutil
import sys

from benchmarks.cluster.cases import CASES, clear
from benchmarks.cluster.hosts import Host, isolate
from benchmarks.runs import write_plain
from kgtrain.data.sample import sample_graph

_PACKAGES = {"unshare": "util-linux", "ip": "iproute2", "sshd": "openssh-server"}
_SLURM = {"munged": "munge", "slurmctld": "slurmctld", "slurmd": "slurmd", "sbatch": "slurm-client"}

parser = argparse.ArgumentParser("benchmarks/run.sh cluster", description=__doc__)
parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
names = list(dict.fromkeys(parser.parse_args().cases))
if os.geteuid():
    parser.error("only root can make network namespaces")
needed = _PACKAGES | (_SLURM if "slurm_job" in names else {})
if missing := [package for program, package in needed.items() if not shutil.which(program)]:
    parser.error(f"install Debian's {' '.join(missing)}")

isolate(sys.argv[1:])
os.environ["KGTRAIN_PYTHON"] = sys.executable
hosts = [Host(number) for number in (1, 2, 3)]
write_plain(sample_graph(), hosts[0].folder / "data")
print("| Case | All ranks ended, s | Launcher ended, s | Resumed at step | Test MRR |")
print("|---" * 5 + "|", flush=True)
for name in names:
    outcome = CASES[name](hosts)
    clear(hosts)
    seconds = [f"{s:.1f}" if s else "" for s in (outcome.ranks_ended, outcome.launcher_ended)]
    mrr = f"{outcome.mrr:.3f}" if outcome.mrr else ""
    row = CASES[name].__doc__, *seconds, outcome.resumed_at or "", mrr
    print("|", " | ".join(map(str, row)), "|", flush=True)
