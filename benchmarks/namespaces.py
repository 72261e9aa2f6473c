"""Two hosts on this machine, each with a network and a name of its own. It takes root."""

import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from threading import Event, Thread

from benchmarks.runs import first_cores

_ADDRESSES = "10.214.0.1", "10.214.0.2"
_TUNSETIFF, _PLAIN_PACKETS, _LARGEST_PACKET = 0x400454CA, 0x1001, 65535


def _ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


@contextmanager
def _hosts(delay: float | None) -> Iterator[list[str]]:
    names = [f"kg{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as stack:
        for name in names:
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
        if delay is None:
            ends = [f"name {name} netns {name}" for name in names]
            _ip(f"link add {ends[0]} type veth peer {ends[1]}")
        else:
            tunnels, is_over = [_tunnel(name, stack) for name in names], Event()
            (relay := Thread(target=_relay, args=(tunnels, delay, is_over))).start()
            stack.callback(relay.join)
            stack.callback(is_over.set)
        for name, address in zip(names, _ADDRESSES, strict=True):
            _ip(f"-n {name} address add {address}/24 dev {name}")
            for link in ("lo", name):
                _ip(f"-n {name} link set {link} up")
        yield names


def _tunnel(name: str, stack: ExitStack) -> int:
    stack.callback(os.close, tunnel := os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
    fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _PLAIN_PACKETS))
    _ip(f"link set {name} mtu {_LARGEST_PACKET} netns {name}")
    return tunnel


def _relay(tunnels: list[int], delay: float, is_over: Event) -> None:
    """Holds each packet for so long. Not every kernel has netem, which would do this."""
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))  # a link does not wait for a core
    other, held = dict(zip(tunnels, tunnels[::-1], strict=True)), deque[tuple[float, int, bytes]]()
    while not is_over.is_set():
        wait = max(held[0][0] - time.monotonic(), 0) if held else 0.1
        for tunnel in select.select(tunnels, [], [], wait)[0]:
            with suppress(BlockingIOError):
                while packet := os.read(tunnel, _LARGEST_PACKET):
                    held.append((time.monotonic() + delay, other[tunnel], packet))
        while held and held[0][0] <= time.monotonic():
            with suppress(OSError):  # that end is not up yet
                os.write(*held.popleft()[1:])


def on_two_hosts(*arguments: object, delay: float | None = None) -> str:
    """The output of a command of kgtrain's, with a rank on each. `delay` is each way's seconds."""
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": _ADDRESSES[0], "MASTER_PORT": "29500"}
    with _hosts(delay) as names, ExitStack() as stack:
        ranks = []
        for rank, name in enumerate(names):
            named = "unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', name
            pinned = "taskset", "--cpu-list", ",".join(map(str, first_cores(2)))
            command = "ip", "netns", "exec", name, *named, *pinned, sys.executable, "-m", "kgtrain"
            process = subprocess.Popen(
                [*command, *map(str, arguments)],
                env=os.environ | job | {"RANK": str(rank)},
                stdout=subprocess.PIPE,
                text=True,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        out = "".join(each.communicate()[0] for each in ranks)
    if any(each.returncode for each in ranks):
        sys.exit("a rank has failed")
    return out
