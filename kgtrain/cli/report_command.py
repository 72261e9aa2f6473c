"""`kgtrain report`."""

import argparse
from pathlib import Path

from kgtrain.core.errors import log, require

SUMMARY = "draw one or several runs in a page that opens offline"
USAGE = "%(prog)s RUN [RUN ...] --output FILE [flags]"
EXAMPLES = "kgtrain report runs/sample --output report.html"

_MOST_RUNS = 10  # as many as have a colour of their own


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", type=Path, nargs="+", help="a run folder, finished or not")
    add("--output", metavar="FILE", type=Path, required=True, help="the HTML file")
    add("--overwrite", action="store_true", help="replace a file that is no report")
    add("--split", choices=("valid", "test"), help="what to rank [valid, if the run has one]")


def run(arguments: argparse.Namespace) -> None:
    paths, output = [*{path.resolve(): path for path in arguments.runs}.values()], arguments.output
    require(len(paths) <= _MOST_RUNS, f"a report takes at most {_MOST_RUNS} runs")
    require(not output.is_dir(), f"{output} is a folder: --output names the file to write")

    from kgtrain.cli.report.page import is_report, page
    from kgtrain.cli.report.runs import open_runs
    from kgtrain.core import atomic, files

    require(
        arguments.overwrite or not output.is_file() or is_report(output),
        f"{output} exists, and is no report: choose another --output, or add --overwrite",
    )
    content = page(open_runs(paths), arguments.split).encode(errors="backslashreplace")
    with files.writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    with atomic.new_file(output) as new:
        new.write_bytes(content)
    log.info(f"Saved the report in {output}")
