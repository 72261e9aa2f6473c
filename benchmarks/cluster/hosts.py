"""Hosts on a bridge, each with its own network, working folder and sshd."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.faults import Broken

ROOT = Path("/run/cluster")
WORK = ROOT / "work"  # where each host sees its own folder
NAME, ADDRESS = "launcher", "10.213.0.254"
PATIENCE = 180  # seconds before a wait counts as a hang
SSH_FLAGS = (
    f"--path={WORK}", f"--ssh_key={ROOT}/user_key", "--ssh_option=Port=2222",
    f"--ssh_option=UserKnownHostsFile={ROOT}/known_hosts", "--ssh_option=IdentitiesOnly=yes",
)  # fmt: skip


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise Broken(problem)


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        expect(time.monotonic() < deadline, f"waited in vain for {what}")
        time.sleep(0.05)


def do(*command: object) -> str:
    return subprocess.check_output([*map(str, command)], text=True)


def isolate(arguments: Sequence[str]) -> None:
    """Go on as the first process of new namespaces, so that all it makes ends with it."""
    if os.getpid() != 1 or psutil.net_if_stats()["lo"].isup:
        spaces = "--net", "--mount", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"
        os.execvp("unshare", ["unshare", *spaces, sys.executable, "-m", __package__, *arguments])
    # The first process ignores what it does not handle.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    do("mount", "--no-mtab", "-t", "tmpfs", "-o", "mode=755", "cluster", "/run")
    WORK.mkdir(parents=True)
    Path("/run/sshd").mkdir()
    os.chdir(ROOT)
    do("hostname", NAME)
    Path("hosts").write_text(f"127.0.0.1 localhost\n{ADDRESS} {NAME}\n")
    do("mount", "--bind", "hosts", "/etc/hosts")
    do("ip", "link", "set", "lo", "up")
    do("ip", "link", "add", "switch", "up", "type", "bridge")
    do("ip", "address", "add", f"{ADDRESS}/24", "dev", "switch")
    for key in ("host_key", "user_key"):
        do("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    Path("known_hosts").write_text("* " + Path("host_key.pub").read_text())


def cut_launcher(is_cut: bool) -> None:
    """The bridge goes on carrying the hosts' traffic."""
    do("ip", "route", "add" if is_cut else "del", "blackhole", "10.213.0.0/25")


class Host:
    def __init__(self, number: int) -> None:
        self.name, self.address = f"host{number}", f"10.213.0.{number}"
        self.folder = ROOT / self.name
        self.folder.mkdir()
        do("ip", "netns", "add", self.name)
        peer = "peer", "eth0", "netns", self.name
        do("ip", "link", "add", self.name, "master", "switch", "up", "type", "veth", *peer)
        do("ip", "-n", self.name, "address", "add", f"{self.address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            do("ip", "-n", self.name, "link", "set", link, "up")
        self.boot()

    def boot(self) -> None:
        settings = (
            f"ListenAddress={self.address}:2222", f"HostKey={ROOT}/host_key", "PidFile=none",
            f"AuthorizedKeysFile={ROOT}/user_key.pub", "AuthenticationMethods=publickey",
        )  # fmt: skip
        sshd = ["/usr/sbin/sshd", "-D", "-f", os.devnull, *(f"-o{each}" for each in settings)]
        script = 'hostname "$0" && mount --bind "$1" "$2" && shift 2 && exec "$@"'
        own = "unshare", "--uts", "sh", "-c", script, self.name, self.folder, WORK
        inside = "ip", "netns", "exec", self.name
        self._sshd = subprocess.Popen([*inside, *own, *sshd])
        wait_until(lambda: do(*inside, "ss", "-Hlt"), f"the sshd of {self.name}")

    def _processes(self) -> list[psutil.Process]:
        found = []
        for number in do("ip", "netns", "pids", self.name).split():
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(number)))
        return found

    def job(self) -> list[psutil.Process]:
        """Every process that sshd has started."""
        found = []
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                if not process.name().startswith("sshd"):
                    found.append(process)
        return found

    def kill(self) -> None:
        processes = self._processes()
        for act in (psutil.Process.suspend, psutil.Process.kill):  # none may see another end
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    act(process)
        self._sshd.wait()

    def cut(self, is_cut: bool) -> None:
        """Its port goes from forwarding to disabled: packets vanish, and its interface stays up."""
        do("bridge", "link", "set", "dev", self.name, "state", "0" if is_cut else "3")
