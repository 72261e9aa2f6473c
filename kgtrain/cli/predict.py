"""`kgtrain predict`."""

import argparse
import sys
from itertools import chain
from pathlib import Path

from kgtrain.api.predict import ENDS, PARTS, PATHS, TOP, PredictRequest, contexts_of
from kgtrain.cli.flags import add_data_flags, add_memory_flags, add_model, add_model_flags, opened
from kgtrain.config.reading import Reading
from kgtrain.config.sections import picked

SUMMARY = "find missing links, with the evidence for each"
USAGE = (
    "%(prog)s MODEL [MODEL ...] --head H --relation R [flags]\n"
    "       %(prog)s MODEL [MODEL ...] --queries FILE [flags]"
)
EXAMPLES = """kgtrain predict runs/sample --head person_7 --relation lives_with --explain
kgtrain predict runs/sample --queries questions.tsv --top 3"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, several=True)
    add = parser.add_argument_group(
        "Question: leave out the part that you ask for, or none to judge triples"
    ).add_argument
    for part in PARTS:
        add(f"--{part}", metavar="NAME", nargs="+", action="extend", help="several are pooled")
    for part in ENDS:
        add(f"--{part}_text", metavar="TEXT", help=f"describes a {part}, for a retrieval head")
    add("--queries", metavar="FILE", help="instead: rows of head, relation and tail, with one ?")
    add = (group := parser.add_argument_group("Answers")).add_argument
    add_list_flags(group)
    add("--include_known", action="store_true", help="keep known facts among the answers")
    add("--symmetric", action="store_true", help="a fact holds both ways, and none is a loop")
    add(
        "--explain",
        action="store_true",
        help="show the paths that join each to the question, and a memory's facts for it",
    )
    add("--paths", metavar="N", type=int, help=f"so many for each [{PATHS}]")
    add("--data", metavar="DATA", help="more known facts, or the graph of a model that keeps none")
    add_memory_flags(parser)
    add_data_flags(parser)
    add_model_flags(parser)


def add_list_flags(parser: "argparse._ActionsContainer") -> None:
    add = parser.add_argument
    add("--top", metavar="N", type=int, help=f"rows to give [{TOP}]")
    add("--candidates", metavar="FILE", type=Path, help="only the names that this lists")
    add("--type", metavar="TYPE", nargs="+", action="extend", help="only entities of these types")
    add("--exact", action="store_true", help="do not use the model's index")
    add("--json", action="store_true", help="print a JSON list, and not a table or TSV")


def run(arguments: argparse.Namespace) -> None:
    from kgtrain.core.terminal import print_rows
    from kgtrain.data.name_lists import ids_of

    request = picked(PredictRequest, vars(arguments), reading=Reading.pick(vars(arguments)))
    models = [opened(path, arguments) for path in arguments.model]
    contexts = contexts_of(models, request.data, request.reading, request.texts)
    predictor, graph = request.predictor(contexts), contexts[0].graph
    answers = predictor.answers()
    if len(predictor) > 1 and sys.stderr.isatty():
        from tqdm import tqdm

        answers = iter(tqdm(answers, total=len(predictor), unit="query", leave=False, delay=1))

    def labels(names: list[str]) -> dict[str, str]:
        if graph.labels is None:
            return {}
        found = graph.labels.take(ids_of(names, graph.entities, "")).to_pylist()
        return dict(zip(names, found, strict=True))

    print_rows(chain.from_iterable(answers), predictor.columns, arguments.json, labels)
