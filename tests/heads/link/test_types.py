"""Negatives and ranking that are held to the types which a relation takes."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.core.arrays import ANSWER_COLUMN, SIDES
from kgtrain.data.domains import Domains
from kgtrain.data.edges import ArrayEdgeSampler
from kgtrain.data.graph import Graph, numbered
from kgtrain.heads.link.sampler import Sampler
from kgtrain.inference.model_folder import load_model
from kgtrain.inference.scope import Scope
from tests import oracle
from tests.heads.link.test_heads import VARIANTS, check_step
from tests.support import (
    events,
    metrics_in,
    named,
    random_tables,
    random_triples,
    ranks_of,
    settings_for,
    stopped,
    tables_of,
)

TYPED = "sample --type_separator _ --hidden_dim 32 --seed 0 --regularization_coef 0.01"


def typed_graph(entities=30, types=5, size=12, seed=0):
    """With its domains, and the entities of each (side, relation)."""
    kinds = np.random.default_rng(seed).integers(types, size=entities)
    train = random_triples(size, entities, 3, seed)  # the fourth relation has none
    graph = Graph(
        numbered(entities), numbered(4), {"train": train}, types=pa.array(map(str, kinds))
    )
    members = {}
    for side in SIDES:
        for relation in range(4):
            taken = kinds[train[train[:, 1] == relation, ANSWER_COLUMN[side]]]
            members[side, relation] = np.flatnonzero(np.isin(kinds, taken) | (len(taken) == 0))
    return graph, Domains.of(graph, train, ""), members


@given(st.integers(1, 40), st.integers(1, 8), st.integers(1, 20), st.integers(0, 5))
def test_a_domain_has_the_entities_of_its_types(entities, types, size, seed):
    _, domains, members = typed_graph(entities, types, size, seed)
    for (side, relation), expected in members.items():
        (domain,) = domains.asked(side, [relation])
        assert sorted(domains.members(domain, np.arange(domains.sizes[domain]))) == [*expected]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("variant", ["in-chunk", "pairwise-hinge", "softmax-mixed", "softmax-all"])
@pytest.mark.parametrize("model", ["TransE_l2", "TransR", "SimplE"])
def test_a_step_counts_only_the_types_that_each_triple_takes(model, variant, fused):
    def with_types(batch):
        random = np.random.default_rng(0)
        takes = random.random((len(batch.anchors), 4)) < 0.5
        takes[0] = False
        return replace(batch, takes=takes, types=random.integers(3, size=batch.logq.shape))

    settings = settings_for(model, fused=fused, **VARIANTS[variant])
    check_step(settings, random_tables(settings), "head", changed=with_types)


@pytest.mark.parametrize("in_chunk", [False, True])
def test_a_softmax_over_typed_negatives_estimates_the_sum_over_the_domain(in_chunk):
    graph, domains, members = typed_graph(size=9)
    flags = {"loss_genre": "Softmax", "neg_deg_sample": in_chunk, "typed_negatives": True}
    settings = settings_for("DistMult", batch_size=8, neg_sample_size=4, **flags)
    # So many copies make the triples of a chunk independent, as those of a real graph are.
    edges = ArrayEdgeSampler(np.tile(graph.splits["train"], (500, 1)), None)
    sampler, sums = Sampler(edges, 30, settings, 0, domains), {}
    for step in range(4000):
        batch = sampler.batch(step)
        ids = np.hstack([batch.answers.reshape(2, 4)] * in_chunk + [batch.negatives])
        for i, relation in enumerate(batch.relations):
            domain, own = members[batch.side, relation], ids[i // 4]
            counted = batch.takes[i, batch.types[i // 4]]
            assert (counted == np.isin(own, domain)).all()
            assert batch.takes[i, -1] == (batch.anchors[i] in domain)
            estimate = np.exp(batch.logq[i // 4])[counted & (own != batch.answers[i])].sum()
            sums.setdefault((batch.side, relation), []).append(estimate / (len(domain) - 1))
    assert all(0.75 < np.mean(each) < 1.25 for each in sums.values()), sums.keys()


@pytest.mark.parametrize("flags", [{}, {"fused": False}, {"neg_sample_size_eval": 29}])
def test_typed_ranks_are_those_among_the_domain(flags):
    _, domains, members = typed_graph(types=12, size=9)
    settings = settings_for("ComplEx", typed_eval=True, **flags)
    tables, known = random_tables(settings), random_triples(150, 30, 3, seed=1)
    ranks = ranks_of(settings, tables, known[:40], known, scope=Scope(domains=domains))
    for i, triple in enumerate(known[:40]):
        for row, side in enumerate(SIDES):
            scores, column = oracle.all_scores(settings.model, tables, triple, side), 2 - 2 * row
            is_same = (np.delete(known, column, 1) == np.delete(triple, column)).all(axis=1)
            others = np.setdiff1d(members[side, triple[1]], known[is_same, column])
            assert ranks[row, i] == 1 + np.sum(scores[others] >= scores[triple[column]])


@pytest.mark.parametrize("workers", ["", "--num_proc 2", "--num_proc 2 --sharded"])
def test_a_typed_run_learns_and_its_model_is_ranked_alike(cli, workers):
    cli(f"kgtrain train {TYPED} --output run --typed_negatives --steps 600 {workers}")
    tested = events("run", "evaluated")[-1]["metrics"]
    assert metrics_in(cli("kgtrain eval run --json").out) == tested
    assert json.loads(cli("kgtrain eval run --json --no_typed_eval").out)["MR"] > tested["MR"]
    assert tested["MRR"] > 0.6


def test_types_outlast_a_partition_a_stop_and_growth(cli):
    cli("kgtrain partition sample --type_separator _ --num_parts 2 --output parts")
    flags = "--typed_negatives --steps 20 --hidden_dim 8 --seed 0 --no_valid"
    cli(f"kgtrain train parts --output whole {flags}")
    stopped(cli, f"kgtrain train parts --output run {flags}", 3)
    cli("kgtrain train --resume run")
    assert (tables_of("run")["entities"] == tables_of("whole")["entities"]).all()
    facts = [*named(load_model(Path("run")).graph), ("zed", "lives_in", "city_1")]
    Path("new.tsv").write_text("".join("\t".join(fact) + "\n" for fact in facts))
    Path("types.tsv").write_text("zed\trobot\n")
    cli("kgtrain train new.tsv --entity_types types.tsv --init_from run --output grown --steps 2")
    graph = load_model(Path("grown")).graph
    expected = [name.split("_")[0] for name in graph.entities.to_pylist()[:-1]]
    assert graph.types.to_pylist() == [*expected, "robot"]


def test_types_can_be_given_at_ranking_and_are_asked_for(cli):
    assert "needs the entities' types" in cli.refusal(
        "kgtrain train sample --output a --typed_eval"
    )
    assert not Path("a").exists()
    cli("kgtrain train sample --output run --steps 5 --hidden_dim 8")
    assert "--type_separator" in cli.refusal("kgtrain eval run --typed_eval")
    plain, typed = (
        metrics_in(cli(f"kgtrain eval run --json {flags}").out)
        for flags in ("", "--typed_eval --type_separator _")
    )
    assert typed["MR"] < plain["MR"]
