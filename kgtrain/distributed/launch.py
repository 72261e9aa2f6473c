"""Starts torchrun's agent on each host of a job, and holds on to all of them until they end."""

import argparse
import ipaddress
import math
import os
import re
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from subprocess import PIPE, Popen

from kgtrain.core.errors import Interrupted, KgtrainError, require
from kgtrain.core.system import signals_handled
from kgtrain.distributed.agent import GO_ON, KILL, STOP, JobSpec, relay, say
from kgtrain.distributed.watchdog import (
    HEARTBEAT_SECONDS,
    STOPPED,
    describe,
    exit_status,
    root_causes,
)

_LONGEST = 10**6  # seconds; ssh refuses huge waits
_ECHO = 0.5  # a wrapper passes Ctrl-C to its child, which has had it from the terminal too
_LAST_WORDS = 3.0  # for the other hosts to name the cause of a failure, before they are stopped
_AFTER_FAULT = 10.0  # with a shard lost, there is no checkpoint to wait for
_ANSWER = 5.0  # that a host has to obey an order to kill
_SSH_FAILED = 255
_REASONS = {
    _SSH_FAILED: "was lost, or ssh could not log in",
    127: "has no such Python: name it with --remote_python",
}


def add_arguments(group: "argparse._ActionsContainer", over_ssh: bool = True) -> None:
    add = group.add_argument
    text = "seconds that stopped ranks get to save, before they are killed [300]"
    add("--stop_timeout", type=_seconds, default=300.0, metavar="X", help=text)
    if over_ssh:
        add("--path", metavar="DIR", help="the working folder on every host [this one's path]")
        add("--ssh_key", metavar="FILE", help="an identity file for ssh")
        text = "for ssh -o, such as User=ann or Port=2222; may be repeated"
        add("--ssh_option", action="append", default=[], metavar="NAME=VALUE", help=text)
        text = "the hosts' Python that has kgtrain [this one's path]"
        add("--remote_python", default=sys.executable, metavar="FILE", help=text)
        add("--dry_run", action="store_true", help="print the commands, and start nothing")


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= _LONGEST:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {_LONGEST:,}")


def check_host(address: str, earlier: Sequence[str]) -> None:
    if re.fullmatch("[0-9.]+", address):
        # Resolvers would take 10.1 or 010.0.0.1 too, each for another machine than was meant.
        try:
            ipaddress.IPv4Address(address)
        except ValueError:
            raise KgtrainError("not an IPv4 address") from None
    require(
        bool(re.fullmatch(r"(\w[\w-]{0,62}\.)*\w[\w-]{0,62}\.?", address, re.ASCII)),
        "a machine is an IPv4 address or a host name, with no user or port attached",
    )
    require(address.lower() not in map(str.lower, earlier), "this machine is listed twice")
    kinds = {bool(re.fullmatch(r"localhost|127\.[0-9.]+", a)) for a in (address, *earlier[:1])}
    require(len(kinds) == 1, "other machines cannot reach a loopback address")


def over_ssh(spec: JobSpec, module: Sequence[str], flags: argparse.Namespace) -> None:
    """Run `python -m` on `module` as the ranks of every host. `flags` are `add_arguments`'s."""
    # Longer than the ranks wait, so that they name the cause first.
    patience = math.ceil(min(spec.peer_timeout, _LONGEST)) + 5
    options = (
        *flags.ssh_option,  # of two values for an option, ssh takes the first
        "BatchMode=yes", "ControlMaster=no", "ConnectTimeout=20",
        "ServerAliveInterval=1", f"ServerAliveCountMax={patience}",
    )  # fmt: skip
    ssh = ["ssh", "-T", *(word for option in options for word in ("-o", option))]
    if flags.ssh_key is not None:
        ssh += ["-i", key := os.path.expanduser(flags.ssh_key)]
        require(os.path.isfile(key), f"--ssh_key {flags.ssh_key} is not a file")
    path, python = map(_shell_path, (flags.path or os.getcwd(), flags.remote_python))
    commands = {}
    for index, host in enumerate(spec.hosts):
        line = f"cd -- {path} && exec {python} {shlex.join(spec.arguments(index, module))}"
        commands[host] = [*ssh, "--", host, line]
    if flags.dry_run:
        sys.stdout.buffer.writelines(os.fsencode(shlex.join(c) + "\n") for c in commands.values())
    else:
        require(bool(shutil.which("ssh")), "there is no ssh on PATH: install an OpenSSH client")
        _Launcher(spec.stop_timeout).run(commands)


def on_this_host(spec: JobSpec, module: Sequence[str], index: int) -> None:
    """The same for one host, which is this one."""
    command = [sys.executable, *spec.arguments(index, module)]
    _Launcher(spec.stop_timeout).run({spec.hosts[index]: command})


def _shell_path(path: str) -> str:
    """Quoted, but for a `~` that stands for the home folder on the host."""
    home, _, rest = path.partition("/")
    return f"~/{shlex.quote(rest)}" if home == "~" else shlex.quote(path)


class _Launcher:
    """When a host fails, or a signal comes, all are told to stop, and later to kill their ranks."""

    def __init__(self, stop_timeout: float) -> None:
        self._stop_timeout = stop_timeout
        self._signal = 0  # the first
        self._signal_at = self._stop_at = self._kill_at = math.inf

    def run(self, commands: Mapping[str, Sequence[str]]) -> None:
        """Raises unless each host's command succeeds."""
        with signals_handled(self._hear), ExitStack() as stack:
            agents = {host: _start(command, host, stack) for host, command in commands.items()}
            statuses = self._supervise(agents)
            silent = [host for host, agent in agents.items() if agent.poll() is None]
        reasons = [
            f"host {host} " + _REASONS.get(status, f"failed: a process {describe(status)}")
            for host, status in root_causes(statuses).items()
        ] + [f"host {host} does not answer" for host in silent]
        require(not reasons, "; ".join(reasons))
        if any(agent.returncode for agent in agents.values()):
            raise Interrupted(self._signal or next(iter(statuses.values())) - 128)

    def _supervise(self, agents: Mapping[str, "Popen[bytes]"]) -> dict[str, int]:
        """Returns the statuses of the hosts that failed before any order to kill."""
        running, statuses = dict(agents), {}
        while running and (now := time.monotonic()) < self._kill_at + _ANSWER:
            order = KILL if now >= self._kill_at else STOP if now >= self._stop_at else GO_ON
            for host, agent in list(running.items()):
                if (code := agent.poll()) is None:
                    with suppress(OSError):
                        os.write(agent.stdin.fileno(), order)  # type: ignore[union-attr]
                    continue
                del running[host]
                if code and order != KILL:
                    statuses[host] = status = exit_status(code)
                    can_save = status in (*STOPPED, _SSH_FAILED)  # ranks outlive a connection
                    self._stop(_LAST_WORDS, math.inf if can_save else _AFTER_FAULT)
            time.sleep(HEARTBEAT_SECONDS * bool(running))
        return statuses

    def _stop(self, after: float, kill_after: float = math.inf) -> None:
        now = time.monotonic()
        self._stop_at = min(self._stop_at, now + after)
        self._kill_at = min(self._kill_at, self._stop_at + self._stop_timeout, now + kill_after)

    def _hear(self, number: int, _: object) -> None:
        if not self._signal:
            self._signal, self._signal_at = number, time.monotonic()
            self._stop(0)
            say("Stopping every host. Ctrl-C again kills the ranks before they have saved.")
        elif number == signal.SIGINT and time.monotonic() > self._signal_at + _ECHO:
            self._stop(0, kill_after=0)


def _start(command: Sequence[str], host: str, stack: ExitStack) -> "Popen[bytes]":
    """The process ends with `stack`."""
    # In a session of its own, ssh outlasts Ctrl-C, and brings back the ranks' last lines.
    process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True)
    assert process.stdin and process.stdout and process.stderr
    os.set_blocking(process.stdin.fileno(), False)
    for thread in relay(process.stdout, 1), relay(process.stderr, 2, f"[{host}] ".encode()):
        stack.callback(thread.join)
    stack.callback(_kill, process)
    stack.enter_context(process.stdin)
    return process


def _kill(process: "Popen[bytes]") -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)  # with any ProxyCommand
        process.wait()
