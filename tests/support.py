"""Small graphs, tables and batches, and ways to run the commands."""

import errno
import json
import os
import shlex
import shutil
import signal
import tomllib
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa

import kgtrain
from kgtrain.config.settings import Settings
from kgtrain.config.spec import ScoreSpec, TableSpec
from kgtrain.core.arrays import SharedArray
from kgtrain.core.timers import Timers
from kgtrain.data.graph import Graph
from kgtrain.heads.link.loss import gradient_blocks
from kgtrain.heads.link.sampler import Batch
from kgtrain.heads.link.steps import LINKS, make_loss
from kgtrain.heads.memory.decoder import Distillation
from kgtrain.heads.memory.head import DecoderSettings
from kgtrain.inference.evaluator import Evaluator, Ranking
from kgtrain.inference.model import StoredModel
from kgtrain.inference.model_folder import copy_model
from kgtrain.inference.ranking import ranking_scorer
from kgtrain.storage.tables import LocalStore, SharedTables
from kgtrain.training import workers
from kgtrain.training.graph_shard import GraphShard
from tests.commands import entry_point

MODELS = ["TransE_l1", "TransE_l2", "TransR", "RESCAL", "DistMult", "ComplEx", "RotatE", "SimplE"]
MODELS += ["QuatE", "PairRE"]  # TuckER and ConvE, which have weights, are in test_modules.py
WIDENED = {"RotatE": " -de", "PairRE": " -dr", "QuatE": " -de -dr"}


def settings_for(model, **values):
    small = {"hidden_dim": 22, "gamma": 4.0, "batch_size": 39, "neg_sample_size": 13}
    exact = {"precision": "float32", "double_ent": model == "RotatE"}
    values = {"model_name": model, "double_rel": model == "PairRE", **small, **exact, **values}
    values["hidden_dim"] += -values["hidden_dim"] % 4 * (model == "QuatE")
    return Settings.pick(values)


def random_tables(settings, entities=30, relations=4, seed=0, scale=0.5):
    random = np.random.default_rng(seed)
    return {
        name: random.uniform(-scale, scale, (spec.rows, spec.width)).astype(np.float32)
        for name, spec in ScoreSpec.of(settings.model).tables(entities, relations).items()
    }


def random_triples(count, entities, relations, seed=0):
    limits = entities, relations, entities
    return np.random.default_rng(seed).integers(limits, size=(count, 3)).astype(np.int32)


def distinct_triples(count, entities, relations):
    """For splits that share none."""
    picks = np.random.default_rng(0).choice(entities * relations * entities, count, replace=False)
    return np.stack(np.unravel_index(picks, (entities, relations, entities)), 1).astype(np.int32)


def batch_of(triples, negatives, side, weights=None, logq=None):
    """negatives: (chunks, n). Only a softmax reads `logq`."""
    heads, relations, tails = np.ascontiguousarray(triples.T, np.int64)
    anchors, answers = (heads, tails) if side == "tail" else (tails, heads)
    weights = np.ones(len(triples)) if weights is None else weights
    logq = np.zeros(negatives.shape) if logq is None else logq
    dither = np.zeros(len(triples), np.float32)
    columns = anchors, relations, answers, weights.astype(np.float32), dither
    return Batch(side, *columns, negatives.astype(np.int64), logq.astype(np.float32))


def random_batch(settings, side, entities=30, relations=4, seed=0):
    size, random = settings.batch.triples, np.random.default_rng(seed + 1000)
    triples = random_triples(size, entities, relations, seed)
    chunk, count = settings.batch.chunk, settings.negatives(entities)
    negatives = random.integers(entities, size=(size // chunk, count))
    weights = random.uniform(0.5, 2, size)
    logq = random.uniform(0, 2, (size // chunk, count + chunk * settings.batch.neg_deg_sample))
    return batch_of(triples, negatives, side, weights, logq)


def objective_of(settings):
    """For batches that have been collated."""
    is_decoder = "memory" in settings.model.objective
    return Distillation(None, settings.of(DecoderSettings).distillation) if is_decoder else LINKS


class Trainer:
    """A head and a store over copies of some tables."""

    def __init__(self, settings, tables, store=LocalStore):
        specs = {name: TableSpec(*values.shape, 1.0) for name, values in tables.items()}
        self.tables = SharedTables(specs, settings.train.row_wise, 0).tables
        for name, values in tables.items():
            self.values[name][...] = values
        objective = objective_of(settings)
        self.store = store(self.tables, gradient_blocks(specs, settings, objective.support_width))
        self.head = make_loss(settings, specs, Timers(), objective)

    @property
    def values(self):
        return {name: table.values.array for name, table in self.tables.items()}

    def compute(self, batch):
        """The batch's losses and gradients."""
        gradients = self.store.blank()
        return self.head.step(batch, self.store.pull(self.head.needs(batch)), gradients), gradients

    def dense(self, gradients):
        """The gradients in the shape of their tables."""
        dense = {name: np.zeros_like(values) for name, values in self.values.items()}
        for block in gradients.values():
            dense[block.spec.table][block.ids] += block.sums[: len(block.ids)]
        return dense


def ranks_of(settings, tables, triples, known, group=None, **more):
    """Those of the package's evaluator."""
    ranking = Ranking(
        len(tables["entities"]), triples, [known], settings.eval, settings.compute, **more
    )
    return Evaluator(ranking, group).ranks(ranking_scorer(settings.model, tables, settings.compute))


@contextmanager
def shards_noted():
    """Gives each rank's latest part of the graph, by its number."""
    found = {}

    def noted(graph, settings, group):
        shard = GraphShard(graph, settings, group)
        found[group.rank] = shard
        return shard

    with patch.object(workers, "GraphShard", noted):
        yield found


def assert_close(actual, expected, tolerance=2e-5):
    """Within a share of the largest expected value."""
    expected = np.asarray(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def write_splits(folder, **splits):
    folder.mkdir(parents=True, exist_ok=True)
    for split, triples in splits.items():
        lines = (f"e{head}\tr{relation}\te{tail}\n" for head, relation, tail in triples)
        (folder / f"{split}.tsv").write_text("".join(lines))
    return folder


def saved_model(folder, settings, tables, splits, entities=None, **descriptions):
    """Its names are like e7 and r2, unless `entities` are given."""
    relations = len(tables["relations"]) // (1 + settings.model.inverse_relations)
    texts = {
        "entities": entities or [f"e{k}" for k in range(len(tables["entities"]))],
        "relations": [f"r{k}" for k in range(relations)],
        **descriptions,
    }
    graph = Graph(splits=splits, **{k: pa.array(v, pa.large_string()) for k, v in texts.items()})
    shared = {name: SharedArray.copy_of(table) for name, table in tables.items()}
    copy_model(StoredModel(settings.model, graph, shared), Path(folder), overwrite=False)
    return kgtrain.load(folder)


def package_copy(folder):
    """The package, to change. It borrows the original's kernels, which have been compiled."""
    home = Path(kgtrain.__file__).parent
    copy = shutil.copytree(home, Path(folder, "kgtrain"))
    (copy / "kernels/__init__.py").write_text(f"__path__ = [{str(home / 'kernels')!r}]\n")
    return copy


def metrics_in(report):
    """The five of a whole evaluation, which may still be JSON."""
    report = json.loads(report) if isinstance(report, str) else report
    return {name: report[name] for name in report["intervals"]}


def printed_metrics(out):
    """The first two columns of the lines of `kgtrain train` or `eval` that have metrics."""
    return [line.split()[:2] for line in out.splitlines() if line.startswith(("M", "HITS"))]


def named(graph, split="train"):
    entities, relations = graph.entities.to_pylist(), graph.relations.to_pylist()
    return [(entities[h], relations[r], entities[t]) for h, r, t in graph.splits[split]]


def events(run, kind):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [event for event in lines if event["event"] == kind]


def saved_settings(run):
    return tomllib.loads(Path(run, "settings.toml").read_text())


def tables_of(run):
    names = "entities", "relations", "projections"
    paths = {name: Path(run, f"model/{name}.npy") for name in names}
    return {name: np.load(path) for name, path in paths.items() if path.exists()}


def change_table(model, name, values):
    """As a user may, who then says that the change is meant."""
    Path(model, f"{name}.npy").unlink()
    np.save(Path(model, f"{name}.npy"), values)
    config = json.loads((path := Path(model, "config.json")).read_text())
    del config["checksums"]
    path.write_text(json.dumps(config))


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def at_call(number, owner, name, act):
    """A context in which `act` comes before that call of a function, counted from 1."""
    calls, original = count(1), getattr(owner, name)

    def counted(*arguments):
        if next(calls) == number:
            act()
        return original(*arguments)

    return patch.object(owner, name, counted)


def interrupt():
    signal.raise_signal(signal.SIGTERM)


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def stopped(cli, line, update):
    with at_call(update, LocalStore, "push", interrupt):
        result = cli.run(line)
    assert result.status == 128 + signal.SIGTERM, result.err
    return result


@dataclass
class Result:
    status: int
    out: str
    err: str


class Commands:
    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, line, *more):
        name, *arguments = shlex.split(line)
        status = 0
        try:
            entry_point(name)([*arguments, *map(str, more)])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *self._capsys.readouterr())

    def __call__(self, line, *more):
        result = self.run(line, *more)
        assert result.status == 0, result.err
        return result

    def refusal(self, line, *more):
        """The last line of a command that must fail."""
        result = self.run(line, *more)
        assert result.status in (1, 2), result
        return result.err.splitlines()[-1]
