"""`dglke_dist_train`, and what `dglke_client` shares: from flags to the command of a rank."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from kgtrain.cli.entry import command
from kgtrain.cli.flags import given
from kgtrain.config.options import TrainSettings
from kgtrain.config.sections import check
from kgtrain.config.settings import SECTIONS
from kgtrain.core.errors import log, require
from kgtrain.core.system import require_unix
from kgtrain.dglke import ip_config, train
from kgtrain.dglke.flags import Parser, check_data
from kgtrain.distributed import launch
from kgtrain.distributed.agent import JobSpec
from kgtrain.distributed.watchdog import timeouts

_FIELDS = {setting.name: setting for section in SECTIONS for setting in fields(section)}
# DGL-KE has these in dglke_train alone, so here a prefix means one only if it fits nothing else.
_BORROWED = ("gpu", "valid", "mix_cpu_gpu", "rel_part", "async_update", "has_edge_importance")


class JobParser(Parser):
    """Takes the flags of dglke_train, and keeps their text for the ranks."""

    added = (*Parser.added, "resume", "dry_run", "ssh_option", "remote_python", "stop_timeout")

    def __init__(self, name: str, description: str, count_flag: str, over_ssh: bool) -> None:
        example = f"--ip_config ip_config.txt {count_flag} 16 --dataset FB15k --max_step 500"
        super().__init__(name, description, example, SECTIONS)
        steps = TrainSettings().steps
        self.add_argument("--max_step", type=int, help=f"for each rank [{steps}]")
        self.add_argument("--save_path", help="parent of the run folder [ckpts]")
        self.add_argument("--no_save_emb", action="store_true", help="write no run folder")
        self._for_ranks = {action.dest for action in self._actions}
        self.typed: dict[str, list[str]] = {}  # for each of those, its full name and its values
        self.count_flag = count_flag
        hosts = self.add_argument_group("Hosts")
        add = hosts.add_argument
        add(
            "--ip_config",
            type=Path,
            default="ip_config.txt",
            metavar="FILE",
            help="a line for each machine: address, port, server count [ip_config.txt]",
        )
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
    typed, machines = parser.typed, ip_config.read_machines(flags.ip_config)
    if (count := flags.count) is None:
        count = max(1, sum(number >= 0 for number in getattr(flags, "gpu", ())))
    check(_FIELDS["num_proc"], count, parser.count_flag)
    world_size = count * len(machines)
    check(_FIELDS["num_proc"], world_size, f"{parser.count_flag} times the number of machines")
    hosts, port = [machine.address for machine in machines], ip_config.rendezvous_port(machines)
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


def main(argv: Sequence[str] | None = None) -> None:
    with command("dglke_dist_train"):
        about = "Train on the machines of --ip_config, over ssh, with DGL-KE's flags."
        parser = JobParser("dglke_dist_train", about, "--num_client_proc", over_ssh=True)
        launch.over_ssh(*parse(parser, argv))


if __name__ == "__main__":
    main()
