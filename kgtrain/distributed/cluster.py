"""Ranks that a launcher such as torchrun has started: how they meet, and which of them leads."""

import hashlib
import json
import os
import secrets
import signal
import socket
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from ipaddress import ip_address
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

import kgtrain
from kgtrain.core.errors import Interrupted, KgtrainError, require
from kgtrain.core.machine import available_bytes
from kgtrain.core.system import SIGNALS
from kgtrain.distributed.gloo import GlooGroup, interface_of
from kgtrain.distributed.peers import PeerMonitor
from kgtrain.distributed.watchdog import timeouts

LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.05
_LEAST_SECONDS_TO_CONNECT = 60  # hosts take their time to start


@dataclass(frozen=True)
class RankInfo:
    """What a rank tells the others."""

    flags: dict[str, Any]
    data: str | None  # a digest, if this host has the data
    progress: list[int]  # of the run's checkpoint, if this host sees one
    began_by: list[str] | None  # the launchers that may go on with it, or None for any
    versions: dict[str, str] = field(default_factory=lambda: _versions())
    host: str = field(default_factory=socket.gethostname)
    address: str = ""
    memory: int = field(default_factory=available_bytes)
    launcher: str = field(default_factory=lambda: _launcher())
    nonce: str = field(default_factory=secrets.token_hex)


def _versions() -> dict[str, str]:
    sources = sorted(Path(kgtrain.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8]
    return {
        "kgtrain": f"{kgtrain.__version__} (source {digest})",
        "torch": torch.__version__.partition("+")[0],
        "numpy": np.__version__,  # ranks must draw the same candidates
    }


def _launcher() -> str:
    """Names torchrun's process, which outlives the ranks that it restarts."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ""
    parent = psutil.Process(os.getppid())
    return f"{socket.gethostname()} {parent.pid} {parent.create_time():.0f}"


def open_store(address: str, port: int, serves: bool, peer_timeout: float) -> Any:
    """That of the rendezvous. A torchrun in this process will share a server that it finds."""
    place, seconds = f"port {port} of {address}", max(peer_timeout, _LEAST_SECONDS_TO_CONNECT)
    deadline = time.monotonic() + seconds
    while not serves:  # PyTorch would do this too, with a page of warnings
        try:
            socket.create_connection((address, port), timeout=seconds).close()
            break
        except OSError as error:
            require(time.monotonic() < deadline, f"cannot reach {place}: {error}")
            time.sleep(4 * _POLL_SECONDS)
    try:
        # PyTorch's own socket would listen on every address.
        is_private = serves and address == LOOPBACK
        own = socket.create_server((address, port)).detach() if is_private else None
        limit = timedelta(seconds=seconds)
        return dist.TCPStore(
            address, port, None, serves, limit, False, multi_tenant=True, master_listen_fd=own
        )
    except (RuntimeError, OSError) as error:
        if "address already in use" in str(error).lower():
            raise KgtrainError(f"{place} is busy: choose another") from None
        raise KgtrainError(f"cannot meet at {place}: {error}".splitlines()[0]) from None


class Cluster:
    """Meets the other ranks at the launcher's store, and begins to watch them."""

    def __init__(self, me: RankInfo) -> None:
        try:
            self._rank, self._world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        except ValueError as error:
            raise KgtrainError(f"RANK, WORLD_SIZE and MASTER_PORT are numbers: {error}") from None
        if not 0 <= self._rank < self._world_size:
            raise KgtrainError(f"RANK is {self._rank}, and WORLD_SIZE only {self._world_size}")
        place, waits = f"port {port} of {address}", timeouts(me.flags)
        try:
            # In a thread, since a call to a host that is frozen or cut off never returns.
            meeting = ThreadPoolExecutor(1).submit(self._meet, me, address, port, place)
            seconds = sum(waits) + _LEAST_SECONDS_TO_CONNECT
            self._ranks, self._store, heartbeats = meeting.result(seconds)
        except TimeoutError:
            raise KgtrainError(f"{place} has stopped answering before all met") from None
        except RuntimeError:
            raise KgtrainError(f"the connection to {place} broke before all met") from None
        self._names = [f"rank {k} ({r.host}, {r.address})" for k, r in enumerate(self._ranks)]
        self._monitor = PeerMonitor(heartbeats, place, self._rank, self._names, *waits)
        self.launchers = sorted({each.launcher for each in self._ranks} - {""})
        # The furthest checkpoint first, so that no work is lost where hosts share no files.
        claims = [(self._progress(each), each.data is not None) for each in self._ranks]
        self._lead, self.resumes = claims.index(max(claims)), bool(max(claims)[0])
        counts = Counter((each.host, each.address) for each in self._ranks)
        # In bytes, that every rank can count on.
        self.memory = min(each.memory // counts[each.host, each.address] for each in self._ranks)

    def _progress(self, info: RankInfo) -> list[int]:
        is_ours = info.began_by is None or {*self.launchers} & {*info.began_by}
        return info.progress if is_ours else []

    @contextmanager
    def group(self) -> Iterator[GlooGroup]:
        """Refuse ranks that differ, and connect the rest. The lead is the group's first rank."""
        monitor, cause = self._monitor, None
        _handle_signals(self._hear)
        try:
            self._require_same("version of ", [each.versions for each in self._ranks])
            self._require_same("value of ", [each.flags for each in self._ranks])
            self._require_same("", [{"data": r.data} if r.data else None for r in self._ranks])
            monitor.lead, size = self._lead, self._world_size
            rank, store = (self._rank - self._lead) % size, dist.PrefixStore("gloo", self._store)
            interface = os.environ.get("GLOO_SOCKET_IFNAME") or self._interface()
            group = GlooGroup(rank, size, store, interface, monitor.heartbeat, monitor.alarm)
            yield group
            _handle_signals(signal.SIG_IGN)  # nothing is left to interrupt
            monitor.finish()
        except BaseException as error:
            cause = error
            raise
        finally:
            # A launcher ends all ranks when one ends, and each has yet to say why.
            _handle_signals(signal.SIG_IGN)
            monitor.leave(cause)

    def _hear(self, number: int, _: object) -> None:
        if self._monitor.lead in (None, self._rank):  # and it is not yet training
            raise Interrupted(number)
        self._monitor.signal = number

    def _meet(
        self, me: RankInfo, address: str, port: int, place: str
    ) -> tuple[list[RankInfo], Any, Any]:
        """All ranks, and two connections to their store: gloo's wait for a key blocks its own."""
        peer_timeout, hang_timeout = timeouts(me.flags)
        serves = self._rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        store = open_store(address, port, serves, peer_timeout)
        second = store.clone()  # now, while rank 0 is sure to wait for this one
        me = replace(me, address=_route(address))
        attempt, ranks = self._rendezvous(store, me, place, hang_timeout)
        return ranks, dist.PrefixStore(attempt, store), dist.PrefixStore(attempt, second)

    def _rendezvous(
        self, store: Any, me: RankInfo, place: str, timeout: float
    ) -> tuple[str, list[RankInfo]]:
        """A restart finds the last attempt's keys in the store, so each attempt has its own."""
        deadline, keys = time.monotonic() + timeout, []
        if self._rank == 0:
            store.set("kgtrain", me.nonce)
        while time.monotonic() < deadline:
            if store.check(["kgtrain"]):
                attempt = store.get("kgtrain").decode()
                keys = [f"{attempt}/rank {rank}" for rank in range(self._world_size)]
                store.set(keys[self._rank], json.dumps(asdict(me)))
                if self._rank == 0 and store.check(keys):
                    store.set(f"{attempt}/all", b"[" + b",".join(store.multi_get(keys)) + b"]")
                if store.check([f"{attempt}/all"]):
                    ranks = [RankInfo(**each) for each in json.loads(store.get(f"{attempt}/all"))]
                    if me.nonce in (each.nonce for each in ranks):
                        return attempt, ranks
            time.sleep(_POLL_SECONDS)
        late = next((rank for rank, key in enumerate(keys) if not store.check([key])), 0)
        raise KgtrainError(f"rank {late} has not come to {place} in {timeout:g} s (--hang_timeout)")

    def _require_same(self, what: str, facts: Sequence[Mapping[str, Any] | None]) -> None:
        named = [(n, each) for n, each in zip(self._names, facts, strict=True) if each is not None]
        for (first, expected), (name, each) in product(named[:1], named[1:]):
            for key in sorted(each.keys() | expected.keys()):
                if each.get(key) != expected.get(key):
                    raise KgtrainError(
                        f"the ranks differ in their {what}{key}: {first} has "
                        f"{expected.get(key, 'none')}, and {name} has {each.get(key, 'none')}"
                    )

    def _interface(self) -> str:
        """gloo would go by the host's name, which often stands for a loopback address."""
        address = self._ranks[self._rank].address
        outside = [r.address for r in self._ranks if not ip_address(r.address).is_loopback]
        if ip_address(address).is_loopback and outside:
            address = _route(outside[0])
        return interface_of(address, "set GLOO_SOCKET_IFNAME")


def _handle_signals(handler: Any) -> None:
    """As `signals_handled`, but for good: a rank must live to say why it ends."""
    for number in SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def _route(host: str) -> str:
    """This host's address on the way to another. Connecting by UDP sends nothing."""
    family, *_, address = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]
