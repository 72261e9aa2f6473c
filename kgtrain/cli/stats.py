"""`kgtrain stats`."""

import argparse
import json
from collections.abc import Iterator, Mapping
from typing import Any

from kgtrain.cli.flags import add_data_flags, load_whole

SUMMARY = "describe a graph, and find what leaks between its splits"
USAGE = "%(prog)s DATA [flags]"
EXAMPLES = "kgtrain stats sample"

_MOST_LISTED = 10
_ROWS = {
    "triples": "Triples",
    "duplicates": "Duplicates",
    "loops": "Loops",
    "also_in_train": "Also in train",
    "also_in_valid": "Also in valid",
    "reversed_in_train": "Reversed in train",
    "with_unseen_names": "With a name not in train",
    "unseen_entities": "Entities not in train",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="as for train")
    parser.add_argument("--json", action="store_true", help="print it all as a JSON object")
    add_data_flags(parser, has_weights=True)


def run(arguments: argparse.Namespace) -> None:
    from kgtrain.data.statistics import statistics

    found = statistics(load_whole(arguments))
    print(json.dumps(found) if arguments.json else "\n".join(_lines(found)))


def _lines(found: Mapping[str, Any]) -> Iterator[str]:
    """Names are given by `repr`, so that none can steer a terminal."""
    splits, types, inverses = found["splits"], [*found["types"].items()], found["inverses"]
    yield f"{found['entities']:,} entities, {found['relations']:,} relations"
    if types:
        listed = ", ".join(f"{count:,} {name!r}" for name, count in types[:_MOST_LISTED])
        yield f"{len(types):,} types: {listed}{', ...' * (len(types) > _MOST_LISTED)}"
    yield "\n" + " " * 24 + "".join(f"{split:>13}" for split in splits)
    for key, title in _ROWS.items():
        cells = [f"{each[key]:,}" if key in each else "" for each in splits.values()]
        if any(cells):
            yield (f"{title:<24}" + "".join(f"{cell:>13}" for cell in cells)).rstrip()
    columns = "min", "median", "mean", "p99", "max"
    yield f"\n{'Training triples of':<24}" + "".join(f"{column:>10}" for column in columns)
    for key, title in {"degrees": "an entity (its degree)", "relation_sizes": "a relation"}.items():
        numbers = "".join(f"{found[key][column]:>10,}" for column in columns)
        yield f"{title:<24}{numbers}  {found[key]['largest']!r}"
    mirrored = {row["relation"] for row in inverses}
    yield f"\nRelations that have an inverse, or are symmetric: {len(mirrored):,}"
    for row in inverses[:_MOST_LISTED]:
        mirror = "itself" if row["inverse"] == row["relation"] else repr(row["inverse"])
        leak = f", which gives away {row['test_triples']:,} test triples" * ("test" in splits)
        yield f"  {row['relation']!r}: {row['share']:.0%} reversed under {mirror}{leak}"
    if len(inverses) > _MOST_LISTED:
        yield "  ... --json lists them all."
    if (test := splits.get("test")) and (count := test["reversed_in_train"]):
        yield (
            f"{count / test['triples']:.0%} of the test triples can be answered by turning a "
            "training triple round."
        )
