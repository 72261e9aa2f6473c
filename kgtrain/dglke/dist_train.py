"""`dglke_dist_train`, `dglke_client` and `dglke_server`: from flags and machines to a job."""

import argparse
import re
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from kgtrain.cli.entry import command
from kgtrain.cli.flags import given
from kgtrain.config.sections import check
from kgtrain.config.settings import SECTIONS
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.core.system import require_unix
from kgtrain.dglke import train
from kgtrain.dglke.flags import Parser, add_run_flags, check_data
from kgtrain.distributed import launch
from kgtrain.distributed.agent import JobSpec
from kgtrain.distributed.watchdog import timeouts

_FIELDS = {setting.name: setting for section in SECTIONS for setting in fields(section)}
# DGL-KE has these in dglke_train alone, so here a prefix means one only if it fits nothing else.
_BORROWED = ("gpu", "valid", "mix_cpu_gpu", "rel_part", "async_update", "has_edge_importance")


_DEFAULT_PORT = 30050  # that of DGL-KE's examples
_REPLACED = (
    "kgtrain needs no servers, so this starts none: each rank of dglke_client serves its own part "
    "of the tables. Run dglke_client on every machine of --ip_config, or dglke_dist_train on one."
)


class JobParser(Parser):
    """Takes the flags of dglke_train, and keeps their text for the ranks."""

    added = (*Parser.added, "resume", "dry_run", "ssh_option", "remote_python", "stop_timeout")

    def __init__(self, name: str, description: str, count_flag: str, over_ssh: bool) -> None:
        example = f"--ip_config ip_config.txt {count_flag} 16 --dataset FB15k --max_step 500"
        super().__init__(name, description, example, SECTIONS)
        add_run_flags(self, "rank")
        self._for_ranks = {action.dest for action in self._actions}
        self.typed: dict[str, list[str]] = {}  # for each of those, its full name and its values
        self.count_flag = count_flag
        hosts = self.add_argument_group("Hosts")
        add = hosts.add_argument
        text = "a line for each machine: address, port, server count [ip_config.txt]"
        add("--ip_config", type=Path, default="ip_config.txt", metavar="FILE", help=text)
        add(count_flag, dest="count", type=int, metavar="N", help="ranks a host [1, or one a GPU]")
        add("--resume", metavar="RUN", help="go on with this run folder, on any hosts")
        launch.add_arguments(hosts, over_ssh)

    def _get_option_tuples(self, option_string: str) -> list:  # type: ignore[type-arg]
        matches = super()._get_option_tuples(option_string)
        return [match for match in matches if match[0].dest not in _BORROWED] or matches

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        if action.dest in self._for_ranks:
            name = action.option_strings[-1]
            is_like_flag = len(arg_strings) == 1 and arg_strings[0].startswith("-")
            words = [f"{name}={arg_strings[0]}"] if is_like_flag else [name, *arg_strings]
            self.typed[action.dest] = words
        return super()._get_values(action, arg_strings)


def parse(
    parser: JobParser, argv: Sequence[str] | None
) -> tuple[JobSpec, list[str], argparse.Namespace]:
    """The job, what a rank runs after `python -m`, and the flags. Refuses what every rank would."""
    flags = parser.parse_args(argv)
    require_unix(parser.prog)
    typed, machines = parser.typed, read_machines(flags.ip_config)
    if (count := flags.count) is None:
        count = max(1, sum(number >= 0 for number in getattr(flags, "gpu", ())))
    check(_FIELDS["num_proc"], count, parser.count_flag)
    world_size = count * len(machines)
    check(_FIELDS["num_proc"], world_size, f"{parser.count_flag} times the number of machines")
    hosts, port = [machine.address for machine in machines], _rendezvous_port(machines)
    if typed.pop("num_proc", None):
        log.warning(f"--num_proc has no effect: {parser.count_flag} gives the ranks of a host")
    if flags.resume is None:
        module = [train.__name__, *(word for each in typed.values() for word in each)]
        log.disabled = not getattr(flags, "dry_run", False)  # the lead rank gives the same notes
        try:
            train.parse([*module[1:], "--sharded", "--num_proc", str(world_size)], count)
        finally:
            log.disabled = False
    else:
        module = _resuming(typed, flags)
    waits = timeouts({name: getattr(flags, name) for name in typed})
    return JobSpec(hosts, port, count, 0, flags.stop_timeout, *waits), module, flags


def _resuming(typed: dict[str, list[str]], flags: argparse.Namespace) -> list[str]:
    check_data(flags)
    require(not flags.no_save_emb, "a resumed run is saved in its folder: drop --no_save_emb")
    # Whether they fit together depends on the run's other settings, which only its lead knows.
    for name, value in given(flags, SECTIONS).items():
        check(_FIELDS[name], value, f"--{name}")
    if "max_step" in typed:
        log.warning("--max_step has no effect with --resume: the run keeps its total of steps")
    if unused := [name for name in typed if name not in (*_FIELDS, "max_step")]:
        listed = ", ".join(f"--{name}" for name in unused)
        log.warning(f"the run has its data and its folder, so --resume does not use {listed}")
    words = [word for name, each in typed.items() if name in _FIELDS for word in each]
    return ["kgtrain", "train", f"--resume={flags.resume}", *words]


@dataclass(frozen=True)
class Machine:
    """A line of --ip_config."""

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
        if words := line.partition("#")[0].split():
            try:
                machines.append(_machine(words, machines))
            except KgtrainError as error:
                raise KgtrainError(f"{path}, line {number}: {error}: {line[:80]!r}") from None
    require(bool(machines), f"{path} lists no machine")
    return machines


def _machine(words: list[str], earlier: Sequence[Machine]) -> Machine:
    require(not {"\0", "\ufffd"} & set("".join(words)), "not UTF-8 text; save the file as UTF-8")
    require(len(words) <= 3, "more than an address, a port and a server count")
    address, *rest = words
    launch.check_host(address, [each.address for each in earlier])
    are_numbers = all(re.fullmatch("[0-9]{1,9}", word) for word in rest)
    require(are_numbers, "the port and the server count must be whole numbers")
    machine = Machine(address, *map(int, rest))
    require(machine.port is None or 0 < machine.port < 2**16, "a port is from 1 to 65535")
    return machine


def _rendezvous_port(machines: Sequence[Machine]) -> int:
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


def main(argv: Sequence[str] | None = None) -> None:
    with command("dglke_dist_train"):
        about = "Train on the machines of --ip_config, over ssh, with DGL-KE's flags."
        parser = JobParser("dglke_dist_train", about, "--num_client_proc", over_ssh=True)
        launch.over_ssh(*parse(parser, argv))


def client(argv: Sequence[str] | None = None) -> None:
    with command("dglke_client"):
        about = (
            "Start this machine's ranks of a job. Run it with the same flags on every machine of "
            "--ip_config, or let dglke_dist_train start them all."
        )
        parser = JobParser("dglke_client", about, "--num_client", over_ssh=False)
        spec, module, _ = parse(parser, argv)
        launch.on_this_host(spec, module, own_index(spec.hosts))


def server(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("dglke_server", "%(prog)s [any flags]", _REPLACED)
    _, rest = parser.parse_known_args(argv)
    # It succeeds, so that a script which starts its servers and then a client still works.
    print(f"note: {_REPLACED}" + " These flags have no effect." * bool(rest), file=sys.stderr)
