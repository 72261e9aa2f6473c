"""`kgtrain index`."""

import argparse

from kgtrain.cli.models import add_foreign_flags, add_model, opened

SUMMARY = "make predict and similar faster on a large model, by approximate search"
USAGE = "%(prog)s MODEL [flags]"
EXAMPLE = "kgtrain index runs/sample"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, has_heads=False)
    add_foreign_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from kgtrain.answers.indexes import Indexes

    for use, recall in Indexes(opened(arguments.model, arguments)).build().items():
        print(f"{use}  recall@10 {recall:.3f}")
