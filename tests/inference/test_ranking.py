import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.config.options import ComputeSettings
from kgtrain.config.spec import ScoreSpec
from kgtrain.core.arrays import SIDES, Rows
from kgtrain.core.errors import KgtrainError
from kgtrain.core.scorer import Prepared, Scorer
from kgtrain.distributed.group import Group
from kgtrain.inference import evaluator
from kgtrain.inference import ranks as top
from kgtrain.inference.metrics import metrics_of
from kgtrain.inference.mixtures import Ensemble
from kgtrain.inference.model import scorer_of
from kgtrain.kernels.cpu.comparators import TERMS
from kgtrain.kernels.cpu.distances import matched
from kgtrain.kernels.cpu.queries import make_queries
from tests import oracle
from tests.support import (
    MODELS,
    assert_close,
    random_tables,
    random_triples,
    ranks_of,
    settings_for,
)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(evaluator, "TRIPLES_PER_BLOCK", 7)
    monkeypatch.setattr(evaluator, "CANDIDATES_PER_BLOCK", 19)


@pytest.mark.parametrize("compute", [None, ComputeSettings(), ComputeSettings(fused=False)])
@pytest.mark.parametrize("model", MODELS)
def test_a_triple_has_one_score_as_head_and_as_tail(model, compute):
    settings = settings_for(model)
    tables, entities = random_tables(settings), np.arange(30)
    scorer = scorer_of(settings.model, tables, compute)
    expected = [oracle.all_scores(settings.model, tables, (h, 2, 0), "tail") for h in entities]
    for side in SIDES:
        scores = scorer.prepare(side, entities, np.full(30, 2)).scores(entities)
        assert_close(scores if side == "tail" else scores.T, expected)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("model", MODELS)
def test_heads_are_ranked_by_the_inverse_relation(model, fused):
    settings = settings_for(model, inverse_relations=True, fused=fused)
    tables, known = random_tables(settings), random_triples(200, 30, 4)
    expected = oracle.ranks(settings.model, tables, known[:25], known)
    assert len(tables["relations"]) == 8
    assert (ranks_of(settings, tables, known[:25], known) == expected).all()


@pytest.mark.parametrize(
    "model", [name for name in MODELS if name not in ("TransR", "QuatE", "PairRE")]
)
def test_a_positive_has_that_score_too(model):
    settings = settings_for(model)
    spec, tables = ScoreSpec.of(settings.model), random_tables(settings)
    entities, scores = tables["entities"], np.empty(30, np.float32)
    for side in SIDES:
        queries = np.empty_like(entities)
        anchors, relations = (
            Rows(entities, np.full(30, 5)),
            Rows(tables["relations"], np.full(30, 2)),
        )
        make_queries(spec, side, anchors, relations, queries)
        matched(TERMS[spec.comparator], queries, entities, spec.offset, scores)
        assert_close(scores, oracle.all_scores(settings.model, tables, (5, 2, 5), side))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "options", [{}, {"eval_filter": False}, {"num_thread": 3}, {"fused": False}], ids=str
)
@pytest.mark.parametrize("model", MODELS)
def test_ranks_equal_brute_force(model, options):
    settings = settings_for(model, **options)
    tables, known = random_tables(settings, 45), random_triples(900, 45, 4)
    filters = known if settings.eval.eval_filter else known[:0]
    expected = oracle.ranks(settings.model, tables, known[:30], filters)
    assert np.array_equal(ranks_of(settings, tables, known[:30], known), expected)


@given(st.integers(1, 40), st.integers(1, 25), st.integers(0, 200), st.integers(0, 2**16))
def test_ranks_with_many_ties_equal_brute_force(entities, count, others, seed):
    settings = settings_for("DistMult", hidden_dim=2)
    tables = {k: v.round() for k, v in random_tables(settings, entities, 2, seed, 1.5).items()}
    triples, known = np.split(random_triples(count + others, entities, 2, seed), [count])
    expected = oracle.ranks(settings.model, tables, triples, known)
    assert np.array_equal(ranks_of(settings, tables, triples, known), expected)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("model", MODELS)
def test_equal_rows_rank_last_wherever_they_stand(model, fused):
    settings = settings_for(model, eval_filter=False, fused=fused)
    tables, triples = random_tables(settings, 53), random_triples(20, 53, 4)
    tables["entities"][:] = tables["entities"][0]
    assert (ranks_of(settings, tables, triples, triples) == 53).all()


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("options", [{}, {"neg_sample_size_eval": 10}], ids=str)
@pytest.mark.parametrize("workers", [2, 3, 20])
def test_workers_shares_add_up_to_the_whole(workers, options):
    settings = settings_for("ComplEx", **options)
    tables, triples = random_tables(settings), random_triples(33, 30, 4)
    members = [type("Member", (Group,), {"rank": r, "size": workers})() for r in range(workers)]
    shares = [ranks_of(settings, tables, triples, triples, member) for member in members]
    assert np.array_equal(sum(shares), ranks_of(settings, tables, triples, triples))


def test_a_sample_of_candidates_scales_the_rank():
    tables, triples = random_tables(settings_for("DistMult"), 400), random_triples(403, 400, 4)
    full = ranks_of(settings_for("DistMult"), tables, triples, triples)
    sampled = ranks_of(settings_for("DistMult", neg_sample_size_eval=100), tables, triples, triples)
    assert sampled.min() >= 1 and sampled.max() <= 101 and (sampled <= full).all()
    assert (sampled - 1).mean() == pytest.approx((full - 1).mean() / 4, rel=0.03)


def test_in_chunk_answers_join_the_sample():
    options = {"neg_sample_size_eval": 8, "eval_filter": False}
    settings = settings_for("DistMult", **options, neg_deg_sample_eval=True)
    tables = {name: np.ones_like(t) for name, t in random_tables(settings, 10_000).items()}
    triples = random_triples(8, 10_000, 4)
    assert (ranks_of(settings_for("DistMult", **options), tables, triples, triples) == 1 + 8).all()
    assert (ranks_of(settings, tables, triples, triples) == 1 + 8 + 7).all()


def test_eval_percent_draws_without_replacement():
    settings = settings_for("DistMult", hidden_dim=2, eval_percent=0.9, eval_filter=False)
    tables = {"entities": np.arange(1, 41, dtype=np.float32).repeat(2).reshape(-1, 2)}
    tables["relations"] = np.ones((1, 2), np.float32)
    triples = np.array([[0, 0, tail] for tail in range(40)], np.int32)  # each has its own rank
    assert len(set(ranks_of(settings, tables, triples, triples)[0])) == 36


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("model", ["ComplEx", "SimplE", "TransE_l2", "RotatE"])
def test_what_is_not_finite_is_never_ranked(model, value):
    settings = settings_for(model)
    tables, triples = random_tables(settings), np.array([[29, 0, 1]], np.int32)
    tables["entities"][29] = value  # 1e30 is finite, but its scores are not
    with pytest.raises(KgtrainError, match="not finite"):
        ranks_of(settings, tables, triples, triples)


def test_metrics():
    assert metrics_of(np.array([[1, 2], [4, 20]])) == pytest.approx(
        {"MRR": 0.45, "MR": 6.75, "HITS@1": 0.25, "HITS@3": 0.5, "HITS@10": 0.75}
    )


class Fixed(Scorer):
    """Each anchor has its row of scores."""

    def __init__(self, rows):
        super().__init__(rows.shape[1], 1)
        self.rows = rows

    def prepare(self, side, anchors, relations):
        return Prepared.of_rows(self.rows[anchors])


def test_several_models_are_mixed_by_their_ranks_in_little_more_memory_than_their_scores():
    random = np.random.default_rng(0)
    scores = random.integers(50, size=(3, 64, 2000)).astype(np.float32)  # with many ties
    excluded = random.random(scores.shape[1:]) < 0.2
    ensemble = Ensemble([*map(Fixed, scores)], lambda *_: excluded)
    tracemalloc.start()
    found = ensemble.prepare("tail", np.arange(64), np.zeros(64, int)).scores(np.arange(30))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    beats = (scores[:, :, None] > scores[:, :, :30, None]) & ~excluded[:, None]
    assert_close(found, -np.log(1 + beats.sum(axis=3)).sum(axis=0))
    assert peak < 2 * scores.nbytes


@given(st.integers(0, 99), st.integers(1, 6), st.integers(1, 9), st.integers(1, 9), st.data())
def test_the_best_of_each_group_are_found_whatever_the_blocks(seed, groups, group, width, data):
    scores = np.random.default_rng(seed).integers(6, size=(groups * group, width)).astype("f4")
    count = data.draw(st.integers(1, 12))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(top, "_QUERIES_AT_ONCE", data.draw(st.integers(1, 12)))
        patch.setattr(top, "SPARE", 0)
        parts = top.top_k(scores.shape, group, count, scores.__getitem__, lambda q, c: scores[q, c])
        found = np.concatenate([part.queries * width + part.candidates for part in parts])
    orders = np.argsort(-scores.reshape(groups, -1), kind="stable")[:, :count]
    assert [*found] == [*(orders + np.arange(groups)[:, None] * group * width).ravel()]
