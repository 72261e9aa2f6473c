"""A model in daily use: updates, compound queries, audits and the server."""

import argparse
import http.client
import json
import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from subprocess import PIPE
from typing import Any, Literal

import numpy as np
import psutil
from sklearn.metrics import roc_auc_score

import kgtrain as api
from benchmarks.long_runs import Table, kgtrain, print_table
from benchmarks.runs import first_cores, write_plain
from kgtrain.cli.entry import command
from kgtrain.data.graph import Graph
from kgtrain.data.sources import load_graph
from kgtrain.data.tables import TRIPLE
from kgtrain.inference.context import Context
from kgtrain.inference.model_folder import load_model
from kgtrain.inference.questions import ids_named

_UPDATES, _QUERIES, _MOST_HARD = 10, 500, 100
_CLIENTS, _REQUESTS, _REPLACEMENTS = 16, 20_000, 10
# Of each shape: for each branch from the answer, the number of links.
_SHAPES = {"2p": [2], "3p": [3], "2i": [1, 1], "3i": [1, 1, 1]}
Links = dict[int, dict[int, set[int]]]  # by entity and role: twice the relation, plus 1 for a tail


def _named(graph: Graph, *splits: str) -> list[tuple[str, str, str]]:
    entities, relations = graph.entities.to_pylist(), graph.relations.to_pylist()
    ids = (row for split in splits for row in graph.splits[split].tolist())
    return [(entities[h], relations[r], entities[t]) for h, r, t in ids]


def arrivals(graph: Graph, work: Path) -> list[Path]:
    """Data folders: of nine tenths of the entities, and of what comes with each hundredth."""
    places = np.random.default_rng(0).permutation(count := len(graph.entities))
    days = np.where(places < count // 10, 1 + places % _UPDATES, 0)
    due = {name: days[own[:, ::2]].max(axis=1) for name, own in graph.splits.items()}
    return [
        write_plain(
            replace(graph, splits={n: own[due[n] == day] for n, own in graph.splits.items()}),
            work / f"day-{day}",
        )
        for day in range(1 + _UPDATES)
    ]


def updates(data: Path, work: Path, split: Literal["valid", "test"]) -> Table:
    """A tenth of the entities arrive in ten updates, against one training on the whole graph."""
    yield "Model", "MRR", "Embeddings alone", "The command, s", "Facts that it lacks"
    graph, whole, grown = load_graph(str(data)), work / "whole", work / "grown"
    first, *later = arrivals(graph, work)
    scratch = [kgtrain("train", data, "--output", whole, "--overwrite").seconds]
    kgtrain("train", first, "--output", grown, "--overwrite")
    seconds = [kgtrain("update", grown, "--add", day, "--output", grown).seconds for day in later]
    for name, run, times in ("From scratch", whole, scratch), ("Ten updates", grown, seconds):
        model, own = api.load(run), load_model(run).graph
        mrrs = (model.evaluate(split=split, rerank=each, baselines=False) for each in (True, False))
        lost = sum(len({*_named(graph, s)} - {*_named(own, s)}) for s in graph.splits)
        taken = f"{np.median(times):.0f}" + f" (at most {max(times):.0f})" * (len(times) > 1)
        yield name, *(f"{each['MRR']:.4f}" for each in mrrs), taken, str(lost)


def _links(graph: Graph, splits: Sequence[str]) -> Links:
    links: Links = defaultdict(lambda: defaultdict(set))
    for h, r, t in (row for split in splits for row in graph.splits[split].tolist()):
        links[h][2 * r].add(t)
        links[t][2 * r + 1].add(h)
    return links


def _answers(links: Links, branches: Sequence[tuple[int, Sequence[int]]]) -> set[int]:
    found = []
    for anchor, roles in branches:
        reached = {anchor}
        for role in roles[::-1]:
            reached = {end for each in reached for end in links[each].get(role ^ 1, ())}
        found.append(reached)
    return set.intersection(*found)


def _walks(links: Links, lengths: list[int]) -> Iterator[list[tuple[int, tuple[int, ...]]]]:
    """From an answer, by a uniform role and then a uniform end, and never straight back."""
    random, entities = np.random.default_rng(0), sorted(links)
    while True:
        answer, branches = entities[random.integers(len(entities))], []
        for length in lengths:
            at, roles = answer, list[int]()
            for _ in range(length):
                if choices := sorted({*links[at]} - {role ^ 1 for role in roles[-1:]}):
                    roles.append(int(random.choice(choices)))
                    at = int(random.choice(sorted(links[at][roles[-1]])))
            branches += [(at, (*roles,))] * (len(roles) == length)
        if len({*branches}) == len(lengths):
            yield branches


def queries(run: Path, work: Path, split: str) -> Table:
    """Compound queries: the MRR of the answers that take a link of the split, which is hidden."""
    yield "Shape", "MRR", "Median, ms", "Slowest, ms"
    stored = load_model(run)
    graph, seen = stored.graph, ["train", "valid"][: 1 + (split == "test")]
    shown = replace(graph, splits={name: graph.splits[name] for name in seen})
    model, names = api.Model(replace(stored, graph=shown)), graph.entities.to_pylist()
    known, every = _links(graph, seen), _links(graph, [*seen, split])
    ids = {name: id for id, name in enumerate(names)}
    model.query([("?x", model.relations[0], names[0])])  # which loads the reranker
    for shape, lengths in _SHAPES.items():
        walks, mrrs, seconds = _walks(every, lengths), list[float](), []
        while len(mrrs) < _QUERIES:
            answers = _answers(every, branches := next(walks))
            if not 0 < len(hard := answers - _answers(known, branches)) <= _MOST_HARD:
                continue
            where = []
            for anchor, roles in branches:
                ends = [*(f"?{k}" for k in range(len(roles))), names[anchor]]
                for k, role in enumerate(roles):
                    row = ends[k], model.relations[role // 2], ends[k + 1]
                    where.append(row[:: -1 if role % 2 else 1])
            start = time.perf_counter()
            rows = model.query(where, select="?0", top=len(answers) + 1000)
            seconds.append(time.perf_counter() - start)
            scores = np.zeros(len(names))
            scores[[ids[row["name"]] for row in rows]] = [row["score"] for row in rows]
            rivals, own = np.delete(scores, [*answers]), scores[[*hard], None]
            mrrs.append(np.mean(1 / (1 + (rivals >= own).sum(axis=1))))
        times = (f"{1000 * each:.0f}" for each in (np.median(seconds), max(seconds)))
        yield shape, f"{np.mean(mrrs):.3f}", *times


def audit(data: Path, work: Path, split: str) -> Table:
    """The false triples of a split are planted among the training triples."""
    yield "Facts", "Planted", "AUC", "Planted among the first 100", "Seconds"
    (negatives,) = data.glob(f"{split}_negatives.*")
    false = _named(load_graph(str(negatives)), "train")
    facts, start = [*_named(load_graph(str(data)), "train"), *false], time.perf_counter()
    rows, planted = api.audit(facts, top=len(facts)), {*false}
    seconds = time.perf_counter() - start
    rows = [row for row in rows if row["rank"]]
    is_false = [(row["head"], row["relation"], row["tail"]) in planted for row in rows]
    auc = roc_auc_score(is_false, [-row["score"] for row in rows])
    counts = f"{len(rows):,}", f"{sum(is_false):,}"
    yield *counts, f"{auc:.3f}", str(sum(is_false[:100])), f"{seconds:.0f}"


def _asking(port: int, asked: Sequence[bytes], answered: list[Any]) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    for body in asked:
        start = time.perf_counter()
        connection.request("POST", "/api/predict", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer = json.loads(response.read())
        rows = [(row["name"], row["score"]) for row in answer.get("rows", ())]
        seconds = time.perf_counter() - start
        answered.append((seconds, response.status, answer.get("model"), body, rows))


def _is_mixed(row: tuple[Any, ...], context: Context) -> bool:
    """Whether the names and scores are not all those of the model that the answer names."""
    asked, graph, (names, scores) = json.loads(row[3]), context.graph, zip(*row[4], strict=True)
    parts = (ids_named(graph, [asked[p]] if p in asked else names, p == "relation") for p in TRIPLE)
    triples = np.stack(np.broadcast_arrays(*parts), 1, dtype=np.int32)
    own = context.scorer.exact(triples, 0 if "tail" in asked else 2)
    return not np.allclose(own, scores, rtol=1e-5, atol=1e-5)


def server(run: Path, work: Path, split: str) -> Table:
    """Sixteen clients on the server's two cores ask for the split's tails and heads, by turns."""
    yield "While", "Requests", "A second", "Median, ms", "99%, ms", "Errors", "Mixed", "Memory, MB"
    graph, model = load_model(run).graph, api.load(run)
    model.save(work / "model-0", overwrite=True)
    model.update(remove=_named(graph, "train")[:100], output=work / "model-1", overwrite=True)
    facts, models = _named(graph, split), [Context(load_model(work / f"model-{k}")) for k in (0, 1)]
    (served := work / "served").unlink(missing_ok=True)
    served.symlink_to("model-0")
    parts = [
        {"head": h, "relation": r} if k % 2 else {"relation": r, "tail": t}
        for k, (h, r, t) in enumerate(facts)
    ]
    bodies = [json.dumps(parts[k % len(parts)]).encode() for k in range(_REQUESTS)]
    psutil.Process().cpu_affinity(first_cores(2))
    started = [sys.executable, "-m", "kgtrain", "serve", served, "--port", "0"]
    with psutil.Popen(started, stderr=PIPE, text=True) as process:
        try:
            lines = (re.search(r"http://[^/]+:(\d+)/", line) for line in process.stderr)
            port = int(next(filter(None, lines))[1])
            for name, asked, count in (
                ("One model", bodies, 0),
                ("Ten replacements", bodies[: _REQUESTS // 4], _REPLACEMENTS),
            ):
                answered: list[Any] = []
                start, sizes = time.perf_counter(), []
                with ThreadPoolExecutor(_CLIENTS) as clients:
                    jobs = [
                        clients.submit(_asking, port, asked[k::_CLIENTS], answered)
                        for k in range(_CLIENTS)
                    ]
                    for tenth in range(10):
                        while len(answered) < (tenth + 0.5) * len(asked) / 10 and not any(
                            j.done() and j.exception() for j in jobs
                        ):
                            time.sleep(0.05)
                        sizes.append(process.memory_info().rss / 1e6)
                        if count:
                            (link := work / "link").symlink_to(f"model-{(tenth + 1) % 2}")
                            link.replace(served)
                            next(line for line in process.stderr if "new model" in line)
                    for job in jobs:
                        job.result()
                rate = len(answered) / (time.perf_counter() - start)
                times = np.percentile([1000 * row[0] for row in answered], [50, 99])
                identities = [*dict.fromkeys(row[2] for row in answered if row[1] == 200)]
                mixed = sum(
                    _is_mixed(row, models[identities.index(row[2])])
                    for row in answered
                    if row[1] == 200
                )
                yield (
                    *(name, f"{len(answered):,}", *(f"{each:.0f}" for each in (rate, *times))),
                    *(str(sum(row[1] != 200 for row in answered)), str(mixed)),
                    f"{sizes[0]:.0f}, {sizes[4]:.0f}, {sizes[-1]:.0f}",
                )
        finally:
            process.terminate()


if __name__ == "__main__":
    parts: dict[str, Any] = {part.__name__: part for part in (updates, queries, audit, server)}
    parser = argparse.ArgumentParser("benchmarks/run.sh daily", description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("path", type=Path, help="a graph, or a run for queries and server")
    parser.add_argument("--work", type=Path, help="a folder to keep the runs in")
    parser.add_argument("--split", choices=["valid", "test"], default="test")
    given = parser.parse_args()
    with command(parser.prog), tempfile.TemporaryDirectory() as passing:
        part = parts[given.part]
        print_table(part.__doc__, part(given.path, given.work or Path(passing), given.split))
