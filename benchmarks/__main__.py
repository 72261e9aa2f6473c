"""Prints a Markdown table for each part of the benchmark."""

import argparse
from pathlib import Path

from benchmarks.long_runs import print_table
from benchmarks.parts import PARTS
from benchmarks.published import MODELS
from benchmarks.runs import Bench, write_plain
from kgtrain.cli.entry import command
from kgtrain.data.sources import load_graph

parser = argparse.ArgumentParser(
    "benchmarks/run.sh",
    epilog="parts:\n" + "\n".join(f"  {name:<13} {part.__doc__}" for name, part in PARTS.items()),
    formatter_class=argparse.RawDescriptionHelpFormatter,
    allow_abbrev=False,
)
parser.add_argument("--data", default="FB15k", help="as for kgtrain train [FB15k, downloaded]")
parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART")
parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="MODEL")
parser.add_argument("--rounds", type=int, default=3, help="of each short timing [3]")
parser.add_argument("--configs", nargs="+", type=Path, default=[], metavar="FILE", help="recipes")
flags = parser.parse_args()
if flags.rounds < 1:
    parser.error("--rounds must be at least 1")

with command(parser.prog):
    work = Path(__file__).resolve().with_name(".work")
    bench = Bench(work, write_plain(load_graph(flags.data), work / "data"), flags.configs)
    bench.train(bench.ours, "--max_step 1")  # warms the caches of files and kernels
    for name in flags.parts:
        print_table(PARTS[name].__doc__, PARTS[name](bench, flags.models, flags.rounds))
