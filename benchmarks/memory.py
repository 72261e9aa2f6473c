"""The memory and its decoder: `quality DATA`, `transfer DATA`, or `steps`."""

import argparse
import tempfile
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.long_runs import Table, kgtrain, print_table
from benchmarks.published import MODELS, flags_of
from kgtrain.config.cost import RunFacts
from kgtrain.config.options import MOST_TARGETS, ComputeSettings, EvalSettings
from kgtrain.config.recipes import resolve
from kgtrain.core.arrays import SIDES, Ids, SharedArray
from kgtrain.core.timers import Timers
from kgtrain.data.graph import Graph, numbered
from kgtrain.data.targets import DTYPES, query_codes
from kgtrain.distributed.group import Group
from kgtrain.inference.context import Context
from kgtrain.inference.evaluator import Ranking
from kgtrain.inference.interpolation import MemoryContext
from kgtrain.inference.metrics import paired, sparse_only
from kgtrain.inference.model_folder import load_model
from kgtrain.inference.ranking import rank_model
from kgtrain.training.shared_graph import SharedGraph
from kgtrain.training.state import TrainingState

HEADER = "", "Weight", "MRR", "Gain", "Sparse queries' MRR", "Gain"
_KINDS = {
    "Decoder, targets by Zipf's law": ("memory", 1.0),
    "Decoder, uniform targets": ("memory", 0.0),
    "Link": ("link", 0.0),
}
_RELATIONS, _ROUNDS, _STEPS = 50, 7, 40


def made(path: Path, *command: object) -> Path:
    if not path.exists():
        done = kgtrain(*command, "--output", path)
        print(f"{path.name}: {done.seconds:.0f} s, {done.peak_bytes / 1e6:,.0f} MB", flush=True)
    return path


def prepare(data: Path, work: Path) -> None:
    base = made(work / "base", "train", data, "--seed", 1, "--no_rerank")
    memory = made(work / "memory", "memory", "build", base, data)
    decoder = "train", data, "--seed", 1, "--objective", "memory", "--memory", memory
    made(work / "decoder", *decoder)
    made(work / "control", *decoder, "--distillation", 0)


def quality(work: Path) -> Table:
    yield HEADER
    yield from rows_of(work / "base", [work / name for name in ("memory", "decoder", "control")])


def dglke_run(name: str, data: Path, work: Path) -> Path:
    flags = f"--recipe dglke {flags_of(name)} --steps {MODELS[name].steps} --num_proc 2"
    return made(work / name, "train", data, "--seed", 1, *flags.split())


def transfer(data: Path, work: Path) -> Table:
    runs = [dglke_run(name, data, work) for name in ("TransE_l2", "DistMult", "ComplEx")]
    yield HEADER
    for run in runs:
        yield from rows_of(run, [work / "decoder", work / "control"])


def rows_of(run: Path, memories: list[Path]) -> Table:
    base = Context(load_model(run))
    triples, known = base.model.questions("test", None)
    ranking = Ranking(len(base.graph.entities), triples, known, EvalSettings(), ComputeSettings())

    def cells(ranks: Ids, others: Ids) -> Iterator[str]:
        for part in (ranks, sparse_only(base.graph, triples, ranks)):
            found = paired(part, others)
            yield f"{found['MRR']:.4f}" if found else ""
            yield f"{found['gain']:+.4f} ± {np.ptp(found['interval']) / 2:.4f}" if found else ""

    alone = rank_model(base.model, ranking).ranks
    counts = [np.count_nonzero(part) for part in (alone, sparse_only(base.graph, triples, alone))]
    mrr, _, sparse, _ = cells(alone, alone)
    yield "{}: {:,} queries, {:,} sparse".format(run.name, *counts), "", mrr, "", sparse, ""
    ranks = {}
    for path in memories:
        mixture = MemoryContext(base, path, None)
        weight = mixture.mix.weight
        ranks[path.name] = (
            rank_model(base.model, ranking, None, mixture.scorer).ranks if weight else alone
        )
        yield f"+ {path.name}", f"{weight:g}", *cells(ranks[path.name], alone)
    for name in (name for name in ranks if name not in ("memory", "control")):
        _, gain, _, sparse = cells(ranks[name], ranks["control"])
        yield f"{name} over control", "", "", gain, "", sparse


def _state(entities: int, objective: str, skew: float) -> TrainingState:
    """With two edges for each entity, and full targets, drawn by rank to the power of -`skew`."""
    random, sizes = np.random.default_rng(0), (entities, _RELATIONS, entities)
    train = random.integers(sizes, size=(2 * entities, 3))
    sides = [query_codes(side, train[:, 1], train[:, 2 * k]) for k, side in enumerate(SIDES)]
    codes, answers = np.concatenate(sides), train[:, ::-2].T.ravel()
    order = np.lexsort((answers, codes))
    queries, starts = np.unique(codes[order], return_index=True)
    count, shares = len(queries) * MOST_TARGETS, np.arange(1, entities + 1) ** -skew
    ids = random.choice(entities, count, p=random.permutation(shares / shares.sum()))
    arrays: tuple[np.ndarray, ...] = (
        *(queries, np.append(starts, len(codes)), answers[order], np.ones(len(codes))),
        *(np.arange(0, count + 1, MOST_TARGETS), ids),
        *(np.ones(count, np.float32), np.zeros(len(queries))),
    )
    pairs = zip(DTYPES.items(), arrays, strict=True)
    targets = {name: SharedArray.copy_of(a.astype(kind)) for (name, kind), a in pairs}
    graph = Graph(
        numbered(entities),
        numbered(_RELATIONS),
        {"train": train.astype(np.int32)},
    )
    given = {"objective": [objective], "hidden_dim": 256, "neg_sample_size": 500, "num_proc": 1}
    settings = resolve("auto", given, RunFacts(entities, _RELATIONS, len(train))).settings
    state = TrainingState(settings, SharedGraph.of(graph, settings), targets, None)
    state.initialise()
    for each in state.states.values():  # so that no step pays for its first touch
        each.fill(1)
    return state


def steps() -> Table:
    """The sizes take turns, on one core."""
    yield "Head", "Entities", "Milliseconds a step", "Ratio", "A worker's MB", "MB more in a step"
    for name, kind in _KINDS.items():
        yield from ((name, *row) for row in _sizes(*kind))


def _sizes(objective: str, skew: float) -> Table:
    held = {entities: _state(entities, objective, skew) for entities in (100_000, 1_000_000)}
    steppers, sizes = {}, {}
    for entities, state in held.items():
        state.steps(Group(), Timers()).take(0, None, 0.1)  # which imports what it needs
        tracemalloc.start()
        steppers[entities] = state.steps(Group(), Timers())
        for step in range(_STEPS):
            steppers[entities].take(step, None, 0.1)
        now, peak = tracemalloc.get_traced_memory()
        sizes[entities] = f"{now / 1e6:.0f}", f"{(peak - now) / 1e6:.1f}"
        tracemalloc.stop()
    times = np.empty((len(held), _ROUNDS))
    for turn in range(_ROUNDS):
        for own, stepper in zip(times, steppers.values(), strict=True):
            start = perf_counter()
            for step in range(_STEPS):
                stepper.take((turn + 1) * _STEPS + step, None, 0.1)
            own[turn] = 1000 * (perf_counter() - start) / _STEPS
    for own, entities in zip(times, held, strict=True):
        ratio = f"{np.median(own / times[0]):.2f}x"
        yield f"{entities:,}", f"{np.median(own):.1f}", ratio, *sizes[entities]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("benchmarks/run.sh memory", description=__doc__)
    parser.add_argument("part", choices=("quality", "transfer", "steps"))
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--work", type=Path, help="keep the runs here, and reuse those that are")
    given = parser.parse_args()
    if given.part == "steps":
        if given.data or given.work:
            parser.error("steps takes no data and no folder")
        print_table("A decoder's step.", steps())
    elif not given.data:
        parser.error("give DATA")
    else:
        with tempfile.TemporaryDirectory() as folder:
            prepare(given.data, work := given.work or Path(folder))
            rows = quality(work) if given.part == "quality" else transfer(given.data, work)
            print_table(str(given.data), rows)
