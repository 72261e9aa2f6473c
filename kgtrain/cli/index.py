"""`kgtrain index`."""

import argparse

from kgtrain.cli.flags import add_model, add_model_flags, opened

SUMMARY = "make predict and similar faster on a large model, by approximate search"
USAGE = "%(prog)s MODEL [flags]"
EXAMPLES = "kgtrain index runs/sample"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_model_flags(parser, has_heads=False)


def run(arguments: argparse.Namespace) -> None:
    from kgtrain.inference.indexes import Indexes

    for use, recall in Indexes(opened(arguments.model, arguments)).build().items():
        print(f"{use}  recall@10 {recall:.3f}")
