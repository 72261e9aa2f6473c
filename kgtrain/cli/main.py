"""`kgtrain`."""

import argparse
from collections.abc import Sequence

from kgtrain import __version__
from kgtrain.cli import evaluate, partition, train
from kgtrain.cli.entry import command


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "kgtrain", description="Train and evaluate knowledge-graph embeddings.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"kgtrain {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in {"train": train, "eval": evaluate, "partition": partition}.items():
        subparser = commands.add_parser(
            name,
            help=module.SUMMARY,
            usage=module.USAGE,
            description=f"{module.SUMMARY.capitalize()}. For example:\n\n  {module.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    with command("kgtrain"):
        arguments = parser.parse_args(argv)
        arguments.run(arguments)
