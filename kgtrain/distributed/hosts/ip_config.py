"""DGL-KE's list of machines: `address base_port server_count`, one to a line."""

import ipaddress
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kgtrain.core.errors import KgtrainError, require

DEFAULT_PORT = 30050  # that of DGL-KE's examples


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
                machines.append(_machine(fields))
                check_beside(machines[-1].address, [each.address for each in machines[:-1]])
            except KgtrainError as error:
                raise KgtrainError(f"{path}, line {number}: {error}: {line[:80]!r}") from None
    require(bool(machines), f"{path} lists no machine")
    return machines


def _machine(fields: list[str]) -> Machine:
    require(not {"\0", "\ufffd"} & set("".join(fields)), "not UTF-8 text; save the file as UTF-8")
    require(len(fields) <= 3, "more than an address, a port and a server count")
    address, *rest = fields
    check_address(address)
    require(
        all(re.fullmatch("[0-9]{1,9}", field) for field in rest),
        "the port and the server count must be whole numbers",
    )
    machine = Machine(address, *map(int, rest))
    require(machine.port is None or 0 < machine.port < 2**16, "a port is from 1 to 65535")
    return machine


def check_address(address: str) -> None:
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


def check_beside(address: str, others: Sequence[str]) -> None:
    require(address.lower() not in map(str.lower, others), "this machine is listed twice")
    require(
        not others or _is_loopback(address) == _is_loopback(others[0]),
        "other machines cannot reach a loopback address",
    )


def _is_loopback(address: str) -> bool:
    return bool(re.fullmatch(r"localhost|127\.[0-9.]+", address))


def meeting_point(machines: Sequence[Machine]) -> tuple[str, int]:
    return machines[0].address, machines[0].port or DEFAULT_PORT


def unused_flags(machines: Sequence[Machine]) -> list[str]:
    """A line for each kind of column that has no effect."""
    notes, port = [], meeting_point(machines)[1]
    if any(machine.servers is not None for machine in machines):
        notes.append("the server counts of --ip_config have no effect: each rank is its own server")
    if any(machine.port is not None for machine in machines[1:]):
        notes.append(f"only the first port of --ip_config is used: the ranks meet at {port}")
    return notes


def own_index(machines: Sequence[Machine]) -> int:
    """Which of them this is."""
    own = [index for index, machine in enumerate(machines) if _is_own(machine.address)]
    require(bool(own), "no line of --ip_config has an address of this machine")
    listed = " and ".join(machines[index].address for index in own)
    require(len(own) == 1, f"--ip_config lists this machine more than once, as {listed}")
    return own[0]


def _is_own(address: str) -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.bind((address, 0))
        return True
    return False
