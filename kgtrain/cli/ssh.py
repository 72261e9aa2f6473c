"""`launch/ssh.sh`: `kgtrain train` under torchrun, on each of several hosts."""

import argparse
import math
import secrets
from collections.abc import Sequence

from kgtrain.cli import train
from kgtrain.cli.entry import command
from kgtrain.cli.flags import given
from kgtrain.config.options import ShardSettings
from kgtrain.core.errors import KgtrainError, require
from kgtrain.distributed.hosts import ip_config, ssh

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
    ssh.add_arguments(parser)
    return parser


def _hosts(text: str) -> list[str]:
    hosts = [host.strip() for host in text.split(",")]
    for index, host in enumerate(hosts):
        try:
            ip_config.check_address(host)
            ip_config.check_beside(host, hosts[:index])
        except KgtrainError as error:
            raise KgtrainError(f"--hosts: {error}: {host!r}") from None
    return hosts


def _peer_timeout(forwarded: Sequence[str]) -> float:
    """Also refuses a mistyped flag, before any host is asked."""
    parser = argparse.ArgumentParser("kgtrain train", usage=train.USAGE, allow_abbrev=False)
    train.add_arguments(parser)
    flags = parser.parse_args(forwarded)
    require("num_proc" not in flags, "give --ranks_per_host in place of --num_proc")
    require(
        bool(flags.resume or (flags.data and flags.output)),
        "give DATA and --output DIR, or --resume DIR",
    )
    return ShardSettings.pick(given(flags, [ShardSettings])).peer_timeout


def main(argv: Sequence[str] | None = None) -> None:
    with command(_NAME):
        flags, forwarded = _parser().parse_known_args(argv)
        require(flags.ranks_per_host > 0, "--ranks_per_host must be at least 1")
        require(flags.max_restarts >= 0, "--max_restarts cannot be negative")
        require(0 < flags.port < 2**16, "--port must be from 1 to 65535")
        hosts, remote = _hosts(flags.hosts), ssh.Remote.of(flags, _peer_timeout(forwarded))
        torchrun = [
            "torch.distributed.run",
            f"--nnodes={len(hosts)}",
            f"--nproc-per-node={flags.ranks_per_host}",
            f"--max-restarts={flags.max_restarts}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={hosts[0]}:{flags.port}",
            f"--rdzv-id={secrets.token_hex(4)}",
        ]
        environment = {
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1,  # or restarted ranks dial the old ports
            "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": math.ceil(flags.stop_timeout),
        }
        commands = {}
        for host in hosts:
            # torchrun would guess both from the host's own name, which others may not know.
            own = f"--local-addr={host}", f"--rdzv-conf=is_host={int(host == hosts[0])}"
            module = [*torchrun, *own, "-m", "--", "kgtrain", "train", *forwarded]
            commands[host] = remote.command(host, module, environment=environment)
        ssh.launch(commands, flags.stop_timeout, flags.dry_run)


if __name__ == "__main__":
    main()
