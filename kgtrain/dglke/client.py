"""`dglke_client`."""

import sys
from collections.abc import Sequence

from kgtrain.cli.entry import command
from kgtrain.dglke.job import JobParser, parse
from kgtrain.distributed.hosts import ip_config, ssh, starter
from kgtrain.distributed.hosts.watch import ProcessWatch


def main(argv: Sequence[str] | None = None) -> None:
    with command("dglke_client"):
        parser = JobParser(
            "dglke_client",
            "Start this machine's ranks of a job. Run it with the same flags on every machine of "
            "--ip_config, or let dglke_dist_train start them all.",
            "--num_client",
        )
        ssh.add_stop_timeout(parser.hosts)
        flags, job = parse(parser, argv)
        ranks = job.ranks(ip_config.own_index(job.machines))
        sys.exit(starter.run(job.module, ranks, ProcessWatch(flags.stop_timeout)))


if __name__ == "__main__":
    main()
