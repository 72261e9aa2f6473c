"""The newer models' quality and speed, and what a search gains. The speed part needs PyKEEN."""

import argparse
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import kgtrain as api
from benchmarks.long_runs import Table, print_table
from kgtrain.cli.entry import command
from kgtrain.core.machine import allowed_cores
from kgtrain.data.graph import Graph
from kgtrain.data.sources import load_graph

_BATCH, _NEGATIVES, _SECONDS = 1000, 32, 12
_AS_OURS = {"embedding_height": 2, "input_dropout": 0.0, "feature_map_dropout": 0.0}  # of ConvE
# The sizes of the automatic recipe, for kgtrain and for PyKEEN.
_SIZES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "TuckER": ({"hidden_dim": 64}, {"embedding_dim": 128, "relation_dim": 64}),
    "ConvE": ({"hidden_dim": 64}, {"embedding_dim": 64, **_AS_OURS}),
    "QuatE": ({"hidden_dim": 800}, {"embedding_dim": 200}),
    "PairRE": ({"hidden_dim": 400}, {"embedding_dim": 400}),
}


def quality(data: Path, work: Path, names: Sequence[str]) -> Table:
    """Test MRR of the embeddings alone, by a model's file of settings, or else with no flags."""
    yield "Model", "MRR", "Minutes"
    for name in names or _SIZES:
        start, values = time.monotonic(), dict[str, Any](model_name=name, seed=0, overwrite=True)
        if (config := Path(__file__).parent / f"recipes/models/{name}.toml").exists():
            values |= {"config": config, "rerank": False}
        model = api.train(data, output=work / name, repeats=None, **values)
        minutes = (time.monotonic() - start) / 60
        yield name, f"{model.evaluate(rerank=False)['MRR']:.3f}", f"{minutes:.1f}"


def tuning(data: Path, work: Path, names: Sequence[str]) -> Table:
    """Validation MRR of the embeddings, by the automatic recipe and after ten minutes of search."""
    yield (
        "Model",
        "Automatic",
        "Tuned",
        "95% interval of the gain",
        "Test, automatic",
        "Test, tuned",
    )
    for name in names or ("TransE_l2", "ComplEx"):
        values: dict[str, Any] = {"model_name": name, "seed": 0, "overwrite": True}
        models = [api.train(data, output=work / name, **values)]
        models.append(api.tune(data, output=work / f"{name}-tuned", time_limit=600, **values))
        valid, test = (
            api.compare(models, split=split, rerank=False, baselines=False)["rows"]
            for split in ("valid", "test")
        )
        interval = "{:+.3f} to {:+.3f}".format(*valid[1]["difference"]["intervals"]["MRR"])
        figures = [f"{row['MRR']:.3f}" for row in valid + test]
        yield name, *figures[:2], interval, *figures[2:]


def speed(data: Path, work: Path, names: Sequence[str]) -> Table:
    """Queries a second in training, under one recipe and on all cores."""
    graph = load_graph(data)
    yield "Model", "Candidates", "kgtrain", "PyKEEN", "Times as fast"
    cases = [(name, _NEGATIVES) for name in names or _SIZES]
    cases += [(name, -1) for name, _ in cases if name in ("TuckER", "ConvE")]
    for name, negatives in cases:
        ours, theirs = _ours(graph, name, negatives), _pykeen(graph, name, negatives)
        kind = f"{negatives} sampled" if negatives > 0 else "all"
        yield name, kind, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.1f}"


def _ours(graph: Graph, name: str, negatives: int) -> float:
    def note(step: int, values: dict[str, float]) -> None:
        if "train/loss" in values:
            marks.append((time.perf_counter(), step))

    marks: list[tuple[float, int]] = []
    values = {"loss_genre": "Softmax", "gradient_samples": 0, "neg_sample_size": negatives}
    if negatives > 0:
        values |= {"loss_genre": "Logsigmoid", "neg_adversarial_sampling": True}
    values |= {"regularizer": "Lp", "regularization_coef": 0.0, "optimizer": "Adagrad"}
    values |= {"valid": False, "test": False, "rerank": False, "inverse_relations": True}
    values |= {"batch_size": _BATCH, "steps": 400 if negatives > 0 else 100, "log_interval": 10}
    values |= {"num_proc": allowed_cores(), "model_name": name, **_SIZES[name][0]}
    api.train(graph, callback=note, progress=False, repeats=None, **values)
    (start, first), (end, last) = marks[0], marks[-1]  # so the first steps only warm it up
    return _BATCH * (last - first) / (end - start)


def _pykeen(graph: Graph, name: str, negatives: int) -> float:
    import torch
    from pykeen import models, training, triples

    class Clock(training.TrainingCallback):
        def post_batch(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())
            if len(marks) > 3 and marks[-1] - marks[1] > _SECONDS:
                raise StopIteration

    marks: list[float] = []
    torch.set_num_threads(allowed_cores())
    facts = triples.CoreTriplesFactory.create(
        torch.from_numpy(graph.splits["train"]).long(),
        len(graph.entities),
        len(graph.relations),
        create_inverse_triples=True,
    )
    own = _SIZES[name][1] | {"loss": "nssa" if negatives > 0 else "crossentropy", "random_seed": 0}
    own |= {"entity_regularizer": None, "relation_regularizer": None} if name == "QuatE" else {}
    model = getattr(models, name)(triples_factory=facts, **own)
    parts = {"model": model, "triples_factory": facts, "automatic_memory_optimization": False}
    parts["optimizer"] = torch.optim.Adagrad(model.parameters(), lr=0.05)
    sampling = {"num_negs_per_pos": negatives, "corruption_scheme": ["tail"]}
    if negatives > 0:
        loop = training.SLCWATrainingLoop(negative_sampler_kwargs=sampling, **parts)
    else:
        loop = training.LCWATrainingLoop(**parts)
    with suppress(StopIteration):
        loop.train(facts, 1000, _BATCH, use_tqdm=False, callbacks=Clock())
    return _BATCH * (len(marks) - 2) / (marks[-1] - marks[1])


if __name__ == "__main__":
    parts: dict[str, Any] = {part.__name__: part for part in (quality, speed, tuning)}
    parser = argparse.ArgumentParser("benchmarks/run.sh research", description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, help="a data folder")
    parser.add_argument("--work", type=Path, help="a folder to keep the runs in")
    parser.add_argument("--models", nargs="+", default=[], help="only these")
    given = parser.parse_args()
    with command(parser.prog), tempfile.TemporaryDirectory() as passing:
        part = parts[given.part]
        print_table(part.__doc__, part(given.data, given.work or Path(passing), given.models))
