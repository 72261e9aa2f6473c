"""Building a memory."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from kgtrain.actions.memory_add import facts_of
from kgtrain.actions.predict import count_of
from kgtrain.data.graph import SPLITS, Graph
from kgtrain.data.reading import NAMES, Reading
from kgtrain.errors import log
from kgtrain.evaluation.held_out import among, with_ancestor
from kgtrain.memory.building import coverage, target_arrays
from kgtrain.memory.datastore import Datastore, in_order
from kgtrain.memory.folder import require_place, write_memory
from kgtrain.memory.keys import Keys
from kgtrain.memory.kinship import require_kin
from kgtrain.memory.votes import Reach
from kgtrain.model import files
from kgtrain.model.folder import StoredModel
from kgtrain.sections import require

_MOST_NEIGHBOURS = 1024


def build(model: StoredModel, flags: Mapping[str, Any], reading: Reading) -> None:

    count, heat = count_of(flags, "neighbours", Reach().neighbours), flags["temperature"]
    require(count <= _MOST_NEIGHBOURS, f"--neighbours must be at most {_MOST_NEIGHBOURS}")
    heat = Reach().temperature if heat is None else heat
    is_valid = isinstance(heat, numbers.Real) and 0 < float(heat) < math.inf
    require(is_valid, f"--temperature must be a number above 0, not {heat!r}")
    require_place(folder := flags["output"].resolve(), flags["overwrite"])
    model.verify()
    splits = _splits(model, flags["data"], reading)
    train, reach = in_order(splits["train"]), Reach(count, float(heat))
    store = Datastore(Keys.of_model(model), [train])
    with files.writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tqdm(total=2 * len(train), unit="answer", leave=False, delay=1, disable=None) as bar:
            targets = target_arrays(store, reach, flags["exact"], folder.parent, bar.update)
    graph = Graph(model.graph.entities, model.graph.relations, {"train": train})
    graph = with_ancestor(graph, model.graph) if model.graph.trained else graph  # in the keys
    write_memory(folder, graph, store.keys, reach, targets, flags["overwrite"])
    log.info(
        f"Saved the {len(targets['queries']):,} queries of {len(train):,} triples in "
        f"{flags['output']}. Their targets drop {targets['dropped'].mean():.0%} of the chance."
    )
    for split in ("train", "valid"):
        if len(splits.get(split, ())):
            share, chance = coverage(store, reach, splits[split])
            log.info(
                f"{split}: {share:.0%} of answers get a vote, at a mean chance of {chance:.3f}"
            )


def _splits(model: StoredModel, source: Any, reading: Reading) -> dict[str, Any]:

    graph = model.graph
    if source is None:
        require("train" in graph.splits, "the model's folder holds no triples: give DATA")
        reading.note_idle(NAMES, "the triples that are kept with the model")
        return graph.splits
    data = facts_of(source, reading)
    train = data.renumbered("train", graph, strict=True)
    require_kin(graph, train, "the model and the data")
    own, held = graph.trained, [graph.splits.get(name, train[:0]) for name in SPLITS[1:]]
    # What the model was validated on must stay unknown, to fit a mixture on.
    if (is_held := among(graph, train, *held) & ~among(graph, train, *own)).any():
        log.info(f"{is_held.sum():,} triples stay out, since the model has them held out.")
    require(not is_held.all(), "the model has all those triples held out: give its training data")
    valid = graph.splits.get("valid", train[:0])
    if "valid" in data.splits.keys() - graph.splits.keys():
        valid = data.renumbered("valid", graph, strict=False)
    return {"train": train[~is_held], "valid": valid[~among(graph, valid, *own)]}
