"""`dglke_dist_train`."""

from collections.abc import Sequence

from kgtrain.cli.entry import command
from kgtrain.dglke.job import JobParser, parse
from kgtrain.distributed.hosts import ssh


def main(argv: Sequence[str] | None = None) -> None:
    with command("dglke_dist_train"):
        parser = JobParser(
            "dglke_dist_train",
            "Train on the machines of --ip_config, over ssh, with DGL-KE's flags.",
            "--num_client_proc",
        )
        ssh.add_arguments(parser.hosts)
        flags, job = parse(parser, argv)
        remote = ssh.Remote.of(flags, job.peer_timeout)
        commands = {
            machine.address: remote.command(machine.address, job.module, job.ranks(index).flags())
            for index, machine in enumerate(job.machines)
        }
        ssh.launch(commands, flags.stop_timeout, flags.dry_run)


if __name__ == "__main__":
    main()
