"""Ranks that a launcher such as torchrun has started: how they meet, and which of them leads."""

import hashlib
import json
import os
import secrets
import socket
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

import kgtrain
from kgtrain.core.errors import KgtrainError
from kgtrain.core.machine import available_bytes
from kgtrain.distributed.gloo import GlooGroup, interface_of
from kgtrain.distributed.peers import PeerMonitor

_POLL_SECONDS = 0.05
_LEAST_SECONDS_TO_CONNECT = 60  # hosts take their time to start


@dataclass(frozen=True)
class Member:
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


class Cluster:
    """Meets the other ranks at the launcher's store. The lead becomes the group's first rank."""

    def __init__(self, timeout: float, hang_timeout: float) -> None:
        try:
            self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            self._master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        except ValueError as error:
            raise KgtrainError(f"RANK, WORLD_SIZE and MASTER_PORT are numbers: {error}") from None
        if not 0 <= self.rank < self.size:
            raise KgtrainError(f"RANK is {self.rank}, and WORLD_SIZE only {self.size}")
        self._place = "port {1} of {0}".format(*self._master)
        self._timeouts = timeout, hang_timeout
        self._store = self._connect(max(timeout, _LEAST_SECONDS_TO_CONNECT))

    def _connect(self, seconds: float) -> Any:
        serves = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        deadline = time.monotonic() + seconds
        while not serves:  # PyTorch would do this too, with a page of warnings
            try:
                socket.create_connection(self._master, timeout=seconds).close()
                break
            except OSError as error:
                if time.monotonic() > deadline:
                    raise KgtrainError(f"cannot reach {self._place}: {error}") from None
                time.sleep(4 * _POLL_SECONDS)
        try:
            # PyTorch's own socket would listen on every address.
            is_local = serves and self._master[0] == "127.0.0.1"
            listener = socket.create_server(self._master).detach() if is_local else None
            limit = timedelta(seconds=seconds)
            return dist.TCPStore(
                *self._master, None, serves, limit, False, master_listen_fd=listener
            )
        except (RuntimeError, OSError) as error:
            if "address already in use" in str(error).lower():
                raise KgtrainError(f"{self._place} is busy: choose another") from None
            raise KgtrainError(f"cannot meet at {self._place}: {error}".splitlines()[0]) from None

    def meet(self, me: Member) -> None:
        """Learn who the others are, and begin to watch them."""
        try:
            session, self.members = self._greet(replace(me, address=_route(self._master[0])))
        except RuntimeError:
            raise KgtrainError(f"the connection to {self._place} broke before all met") from None
        self.names = [f"rank {k} ({m.host}, {m.address})" for k, m in enumerate(self.members)]
        self._store = dist.PrefixStore(session, self._store)
        self.watch = PeerMonitor(self._store, self._place, self.rank, self.names, *self._timeouts)
        self.launchers = {each.launcher for each in self.members} - {""}
        # The furthest checkpoint first, so that no work is lost where hosts share no files.
        claims = [(self._progress(each), each.data is not None) for each in self.members]
        self._lead = claims.index(max(claims))
        self.resumes = bool(max(claims)[0])

    def _progress(self, member: Member) -> list[int]:
        is_ours = member.began_by is None or self.launchers.intersection(member.began_by)
        return member.progress if is_ours else []

    def join(self) -> GlooGroup:
        """Refuse ranks that differ, and connect the rest."""
        self._require_same("version of", [each.versions for each in self.members])
        self._require_same("value of", [each.flags for each in self.members])
        self._require_same(
            "", [{"data": each.data} if each.data else None for each in self.members]
        )
        rank, store = (self.rank - self._lead) % self.size, dist.PrefixStore("gloo", self._store)
        self.watch.lead = self._lead
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or self._interface()
        return GlooGroup(rank, self.size, store, interface, self.watch.heartbeat, self.watch.alarm)

    @property
    def memory(self) -> int:
        """In bytes, that every rank can count on."""
        crowds = Counter((each.host, each.address) for each in self.members)
        return min(each.memory // crowds[each.host, each.address] for each in self.members)

    def _greet(self, me: Member) -> tuple[str, list[Member]]:
        """A restart finds the last attempt's keys in the store, so each attempt has its own."""
        store, deadline = self._store, time.monotonic() + self._timeouts[1]
        if self.rank == 0:
            store.set("kgtrain", me.nonce)
        missing = [0]
        while time.monotonic() < deadline:
            if store.check(["kgtrain"]):
                session = store.get("kgtrain").decode()
                keys = [f"{session}/member {rank}" for rank in range(self.size)]
                store.set(keys[self.rank], json.dumps(asdict(me)))
                if self.rank == 0 and store.check(keys):
                    store.set(f"{session}/all", b"[" + b",".join(store.multi_get(keys)) + b"]")
                if store.check([f"{session}/all"]):
                    members = [Member(**each) for each in json.loads(store.get(f"{session}/all"))]
                    if me.nonce in (each.nonce for each in members):
                        return session, members
            time.sleep(_POLL_SECONDS)
        if store.check(["kgtrain"]):
            missing = [rank for rank, key in enumerate(keys) if not store.check([key])] or [0]
        raise KgtrainError(
            f"rank {missing[0]} has not come to {self._place} in {self._timeouts[1]:g} s "
            "(--hang_timeout)"
        )

    def _require_same(self, what: str, facts: list[Mapping[str, Any] | None] | list[Any]) -> None:
        named = [
            (name, each) for name, each in zip(self.names, facts, strict=True) if each is not None
        ]
        for name, each in named[1:]:
            first, expected = named[0]
            for key in sorted(each.keys() | expected.keys()):
                if each.get(key) != expected.get(key):
                    raise KgtrainError(
                        f"the ranks differ in their {f'{what} {key}'.strip()}: {first} has "
                        f"{expected.get(key, 'none')}, and {name} has {each.get(key, 'none')}"
                    )

    def _interface(self) -> str:
        """gloo would go by the host's name, which often stands for a loopback address."""
        address = self.members[self.rank].address
        outside = [m.address for m in self.members if not ip_address(m.address).is_loopback]
        if ip_address(address).is_loopback and outside:
            address = _route(outside[0])
        return interface_of(address, "set GLOO_SOCKET_IFNAME")


def _route(host: str) -> str:
    """This host's address on the way to another. Connecting by UDP sends nothing."""
    family, *_, address = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]
