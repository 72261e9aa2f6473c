"""Measures kgtrain, and prints Markdown tables. With no arguments, those are the headline ones."""

import argparse
import runpy
import sys
from pathlib import Path

from benchmarks.long_runs import print_table
from benchmarks.parts import PARTS
from benchmarks.published import MODELS
from benchmarks.runs import Bench, write_plain
from kgtrain.cli.entry import command
from kgtrain.data.sources import load_graph

HEADLINE = "accuracy", "speed", "whole"
GRAPHS = "FB15k-237", "wn18rr", "FB15k", "wn18"
# Modules that take arguments of their own.
SUITES = {
    "reranking": "Unseen entities, and what the reranker costs",
    "retrieval": "The retrieval head",
    "memory": "What a memory and its decoder gain",
    "daily": "Updates, compound queries, audits and the server",
    "calibration": "The calibration error of a run's probabilities",
    "research": "TuckER, ConvE, QuatE and PairRE, and what tuning gains",
    "variance": "Gradient diagnostics and SCSG",
    "keep_best": "The model that --keep_best saves",
    "faults": "Runs that are killed and resumed",
    "cluster": "The launchers, between network namespaces (needs root)",
}


def main(words: list[str]) -> None:
    if words and words[0] in SUITES:
        sys.argv[1:] = words[1:]
        runpy.run_module(f"benchmarks.{words[0]}", run_name="__main__", alter_sys=True)
        return
    parts = {name: (part.__doc__ or "").splitlines()[0] for name, part in PARTS.items()}
    lists = {"parts": parts, "suites, each with its own --help": SUITES}
    parser = argparse.ArgumentParser(
        "benchmarks/run.sh",
        "%(prog)s [flags]\n       %(prog)s SUITE ...",
        __doc__,
        "\n\n".join(
            "\n".join([f"{title}:", *(f"  {name:<13} {text}" for name, text in own.items())])
            for title, own in lists.items()
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=HEADLINE, metavar="PART")
    add("--data", default="FB15k", help="as for kgtrain train [FB15k, downloaded]")
    add("--graphs", nargs="+", default=GRAPHS, metavar="DATA", help=f"[{' '.join(GRAPHS)}]")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="MODEL")
    add("--rounds", type=int, default=3, help="of each short timing [3]")
    add("--configs", nargs="+", type=Path, default=[], metavar="FILE", help="recipes")
    flags = parser.parse_args(words)
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")

    with command(parser.prog):
        work = Path(__file__).resolve().with_name(".work")
        data = write_plain(load_graph(flags.data), work / "data")
        bench = Bench(work, data, flags.configs, flags.graphs)
        bench.train(bench.ours, "--max_step 1")  # warms the caches of files and kernels
        for name in flags.parts:
            print_table(parts[name], PARTS[name](bench, flags.models, flags.rounds))


if __name__ == "__main__":
    main(sys.argv[1:])
