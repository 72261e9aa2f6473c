"""`launch/ssh.sh`: `kgtrain train` under torchrun, on each of several hosts."""

import argparse
from collections.abc import Sequence

from kgtrain.cli.commands import COMMANDS
from kgtrain.cli.entry import command
from kgtrain.core.errors import KgtrainError, require
from kgtrain.distributed import launch
from kgtrain.distributed.agent import JobSpec
from kgtrain.distributed.watchdog import timeouts

_NAME = "launch/ssh.sh"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        _NAME,
        usage="%(prog)s --hosts A,B,... [flags] DATA --output DIR [flags of kgtrain train]",
        description="Train on several hosts, with torchrun on each. They meet at the first.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--hosts", required=True, metavar="A,B,...", help="as the hosts know each other")
    add("--ranks_per_host", type=int, default=1, metavar="N", help="[1]")
    add("--port", type=int, default=29400, metavar="N", help="where the hosts meet [29400]")
    add("--max_restarts", type=int, default=0, metavar="N", help="after a rank has failed [0]")
    launch.add_arguments(parser)
    return parser


def _hosts(text: str) -> list[str]:
    hosts = [host.strip() for host in text.split(",")]
    for index, host in enumerate(hosts):
        try:
            launch.check_host(host, hosts[:index])
        except KgtrainError as error:
            raise KgtrainError(f"--hosts: {error}: {host!r}") from None
    return hosts


def _train_flags(forwarded: Sequence[str]) -> argparse.Namespace:
    """Refuses a mistyped flag before any host is asked."""
    flags = COMMANDS["train"].fill(argparse.ArgumentParser("kgtrain train")).parse_args(forwarded)
    require("num_proc" not in flags, "give --ranks_per_host in place of --num_proc")
    has_run = flags.resume or (flags.data and flags.output)
    require(bool(has_run), "give DATA and --output DIR, or --resume DIR")
    return flags


def main(argv: Sequence[str] | None = None) -> None:
    with command(_NAME):
        flags, forwarded = _parser().parse_known_args(argv)
        require(flags.ranks_per_host > 0, "--ranks_per_host must be at least 1")
        require(flags.max_restarts >= 0, "--max_restarts cannot be negative")
        require(0 < flags.port < 2**16, "--port must be from 1 to 65535")
        layout = _hosts(flags.hosts), flags.port, flags.ranks_per_host, flags.max_restarts
        spec = JobSpec(*layout, flags.stop_timeout, *timeouts(vars(_train_flags(forwarded))))
        launch.over_ssh(spec, ["kgtrain", "train", *forwarded], flags)


if __name__ == "__main__":
    main()
