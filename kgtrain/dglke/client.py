"""`dglke_client`."""

from collections.abc import Sequence

from kgtrain.cli.entry import command
from kgtrain.dglke.dist_train import JobParser, parse
from kgtrain.dglke.ip_config import own_index
from kgtrain.distributed.launch import on_this_host

_ABOUT = (
    "Start this machine's ranks of a job. Run it with the same flags on every machine of "
    "--ip_config, or let dglke_dist_train start them all."
)


def main(argv: Sequence[str] | None = None) -> None:
    with command("dglke_client"):
        parser = JobParser("dglke_client", _ABOUT, "--num_client", over_ssh=False)
        spec, module, _ = parse(parser, argv)
        on_this_host(spec, module, own_index(spec.hosts))


if __name__ == "__main__":
    main()
