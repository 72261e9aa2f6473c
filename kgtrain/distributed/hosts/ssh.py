"""Runs a starter on each host over ssh, and holds on to all of them until they end."""

import argparse
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Self

from kgtrain.core.errors import Interrupted, KgtrainError, require
from kgtrain.distributed.hosts.watch import (
    SSH_FAILED,
    STOP_TIMEOUT,
    Order,
    Process,
    ProcessWatch,
    describe,
    relay,
    say,
)

_BEAT = 2.0  # seconds between orders, by which a starter knows that its launcher is there
_ANSWER = 5.0  # seconds that a host has to obey an order to kill
_LONGEST = 10**6  # seconds; ssh and select refuse huge waits
_REASONS = {
    SSH_FAILED: "was lost, or ssh could not log in",
    127: "has no such Python: name it with --remote_python",
}


def add_stop_timeout(group: "argparse._ActionsContainer") -> None:
    group.add_argument(
        "--stop_timeout",
        type=_seconds,
        default=STOP_TIMEOUT,
        metavar="X",
        help=f"seconds that stopped ranks get to save, before they are killed [{STOP_TIMEOUT:g}]",
    )


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= _LONGEST:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {_LONGEST:,}")


def add_arguments(group: "argparse._ActionsContainer") -> None:
    add = group.add_argument
    add("--path", metavar="DIR", help="the working folder on every host [this one's path]")
    add("--ssh_key", metavar="FILE", help="an identity file for ssh")
    add(
        "--ssh_option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="for ssh -o, such as User=ann or Port=2222; may be repeated",
    )
    add(
        "--remote_python",
        default=sys.executable,
        metavar="FILE",
        help="the hosts' Python that has kgtrain [this one's path]",
    )
    add_stop_timeout(group)
    add("--dry_run", action="store_true", help="print the commands, and start nothing")


@dataclass(frozen=True)
class Remote:
    """How every host is reached."""

    path: str
    python: str
    ssh_flags: Sequence[str]
    stop_timeout: float
    patience: int  # seconds of silence that end a connection

    @classmethod
    def of(cls, flags: argparse.Namespace, peer_timeout: float) -> Self:
        ssh_flags = [word for option in flags.ssh_option for word in ("-o", option)]
        if flags.ssh_key is not None:
            key = os.path.expanduser(flags.ssh_key)
            require(os.path.isfile(key), f"--ssh_key {flags.ssh_key} is not a file")
            ssh_flags += ["-i", key]
        # Longer than the ranks wait, so that they name the cause first.
        patience = math.ceil(min(peer_timeout, _LONGEST)) + 5
        path = flags.path or os.getcwd()
        return cls(path, flags.remote_python, ssh_flags, flags.stop_timeout, patience)

    def command(
        self,
        host: str,
        module: Sequence[str],
        starter_flags: Sequence[str] = (),
        environment: Mapping[str, object] | None = None,
    ) -> list[str]:
        """ssh's arguments, to have the host's starter run a module."""
        waits = "--silence", f"{self.patience + 5}", "--stop_timeout", f"{self.stop_timeout:g}"
        starter = ["-P", "-m", f"{__package__}.starter", *starter_flags, *waits, "--", *module]
        values = [f"{name}={shlex.quote(str(v))} " for name, v in (environment or {}).items()]
        line = (
            f"cd -- {_shell_path(self.path)} && {''.join(values)}"
            f"exec {_shell_path(self.python)} {shlex.join(starter)}"
        )
        # Of two values for an option, ssh takes the first, which is the user's.
        options = (
            "BatchMode=yes", "ControlMaster=no", "ConnectTimeout=20",
            "ServerAliveInterval=1", f"ServerAliveCountMax={self.patience}",
        )  # fmt: skip
        defaults = [word for option in options for word in ("-o", option)]
        return ["ssh", "-T", *self.ssh_flags, *defaults, "--", host, line]


def _shell_path(path: str) -> str:
    """Quoted, but for a `~` that stands for the home folder on the host."""
    home, _, rest = path.partition("/")
    return f"~/{shlex.quote(rest)}" if home == "~" else shlex.quote(path)


def launch(commands: Mapping[str, Sequence[str]], stop_timeout: float, is_dry: bool) -> None:
    """Run each host's command. Raises unless all of them succeed."""
    if is_dry:
        for command in commands.values():
            sys.stdout.buffer.write(os.fsencode(shlex.join(command) + "\n"))
        return
    require(bool(shutil.which("ssh")), "there is no ssh on PATH: install an OpenSSH client")
    watch, connections, relays = ProcessWatch(stop_timeout), {}, []
    with watch.listening(), ExitStack() as stack:
        for host, command in commands.items():
            connections[host] = stack.enter_context(_connected(command))
            relays += relay(connections[host], f"[{host}] ")
        silent = _give_orders(connections, watch)
    for thread in relays:
        thread.join()
    reasons = {host: _REASONS.get(code) or describe(code) for host, code in watch.causes().items()}
    reasons |= dict.fromkeys(silent, "does not answer")
    if reasons:
        raise KgtrainError("; ".join(f"host {host} {why}" for host, why in reasons.items()))
    if watch.heard and any(process.returncode for process in connections.values()):
        raise Interrupted(watch.heard)
    if watch.failures:
        raise Interrupted(next(iter(watch.failures.values())) - 128)


@contextmanager
def _connected(command: Sequence[str]) -> Iterator[Process]:
    pipe = subprocess.PIPE
    # In a session of its own, ssh outlasts Ctrl-C, and brings back the ranks' last lines.
    ssh = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
    try:
        yield ssh
    finally:
        if ssh.stdin:
            ssh.stdin.close()
        if ssh.poll() is None:
            os.killpg(ssh.pid, signal.SIGKILL)  # with any ProxyCommand
            ssh.wait()


def _give_orders(connections: Mapping[str, Process], watch: ProcessWatch) -> list[str]:
    """Until all hosts have ended. Returns those that did not obey even the order to kill."""
    inputs = [process.stdin.fileno() for process in connections.values() if process.stdin]
    for descriptor in inputs:
        os.set_blocking(descriptor, False)
    last, since, sent = Order.GO_ON, 0.0, -math.inf
    for order in watch.orders(connections):
        now = time.monotonic()
        if order is not last:
            last, since, sent = order, now, -math.inf
            if order is Order.STOP and watch.heard:
                say("Stopping every host. Ctrl-C again kills the ranks before they have saved.")
        if now > sent + _BEAT:
            sent = now
            for descriptor in inputs:
                with suppress(OSError):
                    os.write(descriptor, order.value)
        if order is Order.KILL and now > since + _ANSWER:
            break
    return [host for host, process in connections.items() if process.poll() is None]
