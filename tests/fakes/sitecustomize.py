"""On PYTHONPATH, turns any rank into one that only tells how it was started and stopped.

PARTS gives each rank's part: `ends` at once, `waits` for a signal and saves, or is `deaf` to it.
"""

import json
import os
import signal
import sys
from pathlib import Path


def _tell(name, text=""):
    path = Path(os.environ["REPORTS"], f"{name}{os.environ['RANK']}")
    path.with_suffix(".tmp").write_text(text)
    path.with_suffix(".tmp").rename(path.with_suffix(".json"))


if "RANK" in os.environ and sys.orig_argv[1:3] == ["-u", "-m"]:
    part = os.environ["PARTS"].split()[int(os.environ["RANK"])]
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
    facts = {"argv": sys.orig_argv, "cwd": os.getcwd(), "pid": os.getpid(), "parent": os.getppid()}
    names = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    _tell("started", json.dumps(facts | {name: os.environ[name] for name in names}))
    os.write(1, f"rank {os.environ['RANK']} is here\n".encode())
    if part == "ends":
        os._exit(0)
    heard = [signal.SIGUSR1, *[signal.SIGTERM] * (part == "waits")]
    if signal.sigwait(heard) == signal.SIGUSR1:
        print("error: the disk is full", file=sys.stderr, flush=True)
        os._exit(1)
    print("saving\n" * 20000, flush=True)  # more than a pipe holds
    _tell("saved")
    os._exit(128 + signal.SIGTERM)
