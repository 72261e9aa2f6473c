"""The calibration error of a model's probabilities, on the shortlists of its test queries."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.long_runs import Table, print_table
from kgtrain import Model
from kgtrain.cli.entry import command
from kgtrain.inference.model_folder import load_model

_BINS, _MOST_QUERIES = 10, 5000


def errors(run: Path) -> Table:
    """Test facts are unknown to it, and a row is right if it is one. Bins are a tenth wide."""
    stored = load_model(run)
    splits = dict(stored.graph.splits)
    test = splits.pop("test").tolist()
    model = Model(replace(stored, graph=replace(stored.graph, splits=splits)))
    facts = {(model.entities[h], model.relations[r], model.entities[t]) for h, r, t in test}
    queries = sorted({query for h, r, t in facts for query in [(h, r, "?"), ("?", r, t)]})
    chosen = np.random.default_rng(0).permutation(len(queries))[:_MOST_QUERIES]
    found = model.predict(queries=[queries[place] for place in chosen], exact=True)
    yield "Rows", "Their number", "Mean probability", "Share that are facts", "Calibration error"
    for title, top in {"The top ten": 10, "The first alone": 1}.items():
        rows = [row for row in found if row["rank"] <= top]
        chances = np.array([row["probability"] for row in rows])
        is_fact = np.array([(row["head"], row["relation"], row["tail"]) in facts for row in rows])
        gaps = np.bincount(np.minimum(chances * _BINS, _BINS - 1).astype(int), chances - is_fact)
        figures = chances.mean(), is_fact.mean(), np.abs(gaps).sum() / len(rows)
        yield title, f"{len(rows):,}", *(f"{figure:.3f}" for figure in figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("benchmarks/run.sh calibration", description=__doc__)
    parser.add_argument("run", type=Path, help="a run of kgtrain train, with a test split")
    with command(parser.prog):
        print_table(errors.__doc__, errors(parser.parse_args().run))
