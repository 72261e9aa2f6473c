"""The harness's arithmetic. Nothing here is timed."""

import json
import sys
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from benchmarks import daily
from benchmarks.published import MODELS, flags_of
from benchmarks.race import best_by, drive, rank_copies, rank_last, with_sample
from benchmarks.runs import Bench, Run
from kgtrain.data.sources import load_graph
from kgtrain.dglke.train import parse
from tests.support import named


def test_rates_leave_out_the_first_interval_and_add_up_over_workers():
    intervals = [(0, 9.0), (1, 9.0), (0, 1.0), (1, 4.0), (0, 3.0)]
    log = "".join(f"[proc {w}][Train] 100 steps take {s:.3f} seconds\n" for w, s in intervals)
    assert Run(log, 0, 0, 0).steps_a_second == pytest.approx(50 + 25)


def test_it_reads_the_real_dglkes_log(shared):
    run = Run((shared / "dglke-runs/ComplEx_umls_0.log").read_text(), 0, 0, 0)
    assert run.steps_a_second == pytest.approx(1000 / (0.830 + 0.758))
    assert (run.mrr, run.number("testing takes")) == (0.8328674628613789, 0.095)


@pytest.mark.parametrize("model", MODELS)
def test_the_published_flags_are_accepted(model):
    assert parse(flags_of(model).split())[1].model.model_name == model


def test_a_curve_counts_only_the_copies_made_by_then():
    curve = [(30.0, 0.4), (60.1, 0.3), (61.0, 0.9)]
    assert [best_by(curve, seconds) for seconds in (5, 60, 90)] == [0, 0.4, 0.9]


def test_a_copy_is_ranked_by_its_names_whatever_their_order(cli, tmp_path):
    cli("kgtrain train sample --output run --hidden_dim 16 --steps 100 --no_valid")
    expected = json.loads(cli("kgtrain eval run --split valid --json").out)["MRR"]
    graph = load_graph("sample")
    names = graph.entities.to_pylist()[::-1], graph.relations.to_pylist()
    (tmp_path / "names.json").write_text(json.dumps(names))
    entities, relations = (np.load(f"run/model/{name}.npy") for name in ("entities", "relations"))
    np.savez(tmp_path / "7.5.npz", entities=entities[::-1], relations=relations)
    graph = replace(graph, splits=graph.splits | {"sample": graph.splits["valid"]})
    assert rank_copies(graph, tmp_path) == [(7.5, pytest.approx(expected))]


def test_the_ranked_triples_leave_the_split_that_a_reranker_learns_from():
    graph = load_graph("sample")
    splits = with_sample(graph).splits
    rest, sample = ({*map(tuple, splits[name])} for name in ("valid", "sample"))
    assert sample and rest and sample.isdisjoint(rest)
    assert sample | rest == {*map(tuple, graph.splits["valid"])}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the race pins its cores")
def test_the_race_ranks_the_reranked_model_after_the_last_copy(shared, tmp_path):
    graph = with_sample(load_graph(str(umls := shared / "data/umls")))
    folder = drive(Bench(tmp_path, umls), graph, "ours")
    (copied, plain), (ready, reranked) = rank_copies(graph, folder)[-1], rank_last(graph, folder)
    assert copied <= ready
    assert min(plain, reranked) > 0.8


def test_each_triple_arrives_once_and_with_a_new_entity(tmp_path):
    graph = load_graph("sample")
    first, *days = (load_graph(str(path)) for path in daily.arrivals(graph, tmp_path))
    for split in graph.splits:
        parts = (named(own, split) for own in [first, *days] if split in own.splits)
        assert sorted(chain(*parts)) == sorted(named(graph, split))
    early = {*first.entities.to_pylist()}
    assert len(early) == pytest.approx(0.9 * len(graph.entities), 0.01)
    assert all({h, t} - early for day in days for h, _, t in named(day))


def test_generated_queries_are_answered_by_a_model_that_can(cli, tmp_path, monkeypatch):
    cli("kgtrain train sample --output run --hidden_dim 32 --epochs 15 --seed 0 --num_proc 1")
    monkeypatch.setattr(daily, "_QUERIES", 8)
    _, *rows = daily.queries(tmp_path / "run", tmp_path, "test")
    assert len(rows) == 4 and min(float(row[1]) for row in rows) > 0.5
