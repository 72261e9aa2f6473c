"""DGL-KE's list of machines: `address base_port server_count`, one to a line."""

import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.distributed.launch import check_host

_DEFAULT_PORT = 30050  # that of DGL-KE's examples


@dataclass(frozen=True)
class Machine:
    address: str
    port: int | None = None
    servers: int | None = None


def read_machines(path: Path) -> list[Machine]:
    try:
        # Bad bytes are let through here, to be refused with their line.
        text = path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise KgtrainError(f"cannot read {path}: {error.strerror}") from None
    machines: list[Machine] = []
    for number, line in enumerate(text.split("\n"), 1):
        if fields := line.partition("#")[0].split():
            try:
                machines.append(_machine(fields, machines))
            except KgtrainError as error:
                raise KgtrainError(f"{path}, line {number}: {error}: {line[:80]!r}") from None
    require(bool(machines), f"{path} lists no machine")
    return machines


def _machine(fields: list[str], earlier: Sequence[Machine]) -> Machine:
    require(not {"\0", "\ufffd"} & set("".join(fields)), "not UTF-8 text; save the file as UTF-8")
    require(len(fields) <= 3, "more than an address, a port and a server count")
    address, *rest = fields
    check_host(address, [each.address for each in earlier])
    are_numbers = all(re.fullmatch("[0-9]{1,9}", field) for field in rest)
    require(are_numbers, "the port and the server count must be whole numbers")
    machine = Machine(address, *map(int, rest))
    require(machine.port is None or 0 < machine.port < 2**16, "a port is from 1 to 65535")
    return machine


def rendezvous_port(machines: Sequence[Machine]) -> int:
    """With a note for each kind of column that has no effect."""
    port = machines[0].port or _DEFAULT_PORT
    if any(machine.servers is not None for machine in machines):
        log.warning("the server counts of --ip_config have no effect: each rank is its own server")
    if any(machine.port is not None for machine in machines[1:]):
        log.warning(f"only the first port of --ip_config is used: the ranks meet at {port}")
    return port


def own_index(hosts: Sequence[str]) -> int:
    """Which of them this is."""
    own = [*filter(_is_own, hosts)]
    require(bool(own), "no line of --ip_config has an address of this machine")
    require(len(own) == 1, f"--ip_config lists this machine more than once, as {' and '.join(own)}")
    return hosts.index(own[0])


def _is_own(address: str) -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.bind((address, 0))
        return True
    return False
