"""Baselines, intervals, a user's own question, classification and calibration."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kgtrain
from kgtrain.data.graph import numbered
from kgtrain.inference import baselines, calibration
from kgtrain.inference.evaluator import Evaluator, Ranking
from kgtrain.inference.metrics import report, roc_auc, threshold
from kgtrain.inference.scope import Scope
from tests.support import (
    distinct_triples,
    events,
    metrics_in,
    random_tables,
    random_triples,
    saved_model,
    saved_settings,
    settings_for,
    write_splits,
)

QUICK = "--hidden_dim 32 --num_proc 1 --regularization_coef 0.01 --seed 0"


def baseline_scores(train, entities, column, triple, votes):
    anchor, edges = triple[2 - column], defaultdict(list)
    for head, _, tail in train:
        edges[head].append(tail)
        edges[tail].append(head)
    likeness = Counter()
    for between in edges[anchor] if votes else ():
        for voter in edges[between]:
            likeness[voter] += (voter != anchor) / len(edges[between])
    facts = [fact for fact in train if fact[1] == triple[1]]
    voters = [[f[2 - column] for f in facts if f[column] == answer] for answer in range(entities)]
    sums = [sum(likeness[voter] for voter in own) for own in voters]
    return [1000 + total if total else len(own) for total, own in zip(sums, voters, strict=True)]


@given(st.integers(0, 999), st.integers(1, 60), st.booleans(), st.booleans())
def test_baselines_rank_as_their_definitions_say(seed, size, is_filtered, is_listed):
    settings, triples = settings_for("DistMult", eval_filter=is_filtered), 15
    train, test = random_triples(size, 14, 3, seed), random_triples(triples, 14, 3, seed + 1)
    scope = Scope(candidates=np.arange(0, 14, 2)) if is_listed else Scope()
    evaluator = Evaluator(Ranking(14, test, [train, test], settings.eval, settings.compute, scope))
    known = {*map(tuple, np.concatenate([train, test]).tolist())} if is_filtered else set()
    for name, scorer in baselines.baseline_scorers(train, 14, 3).items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(baselines, "_SCORES_AT_ONCE", 20)
            ranks = evaluator.ranks(scorer)
        for own, column in zip(ranks, (2, 0), strict=True):
            for rank, triple in zip(own, scope.within(test).tolist(), strict=True):
                scores = baseline_scores(train.tolist(), 14, column, triple, name != "frequency")
                true, candidates = scores[triple[column]], range(0, 14, 1 + is_listed)
                others = [
                    scores[c] - true
                    for c in candidates
                    if c != triple[column]
                    and (*triple[:column], c, *triple[column + 1 :]) not in known
                ]
                above, tied = sum(g > 1e-6 for g in others), sum(abs(g) <= 1e-6 for g in others)
                if triple[column] not in candidates:
                    assert rank == 0
                elif true > 1000:  # sums of votes that are equal may be rounded apart
                    assert above < rank <= 1 + above + tied
                else:
                    assert rank == 1 + above + (tied + 1) // 2


def test_intervals_hold_the_true_value_as_often_as_they_claim():
    random, held = np.random.default_rng(0), Counter()
    truths = {"MRR": np.mean(1 / np.arange(1, 21)), "MR": 10.5, "HITS@1": 0.05, "HITS@10": 0.5}
    for _ in range(400):
        ranks = random.integers(1, 21, 100)  # with both sides alike, there are only 100 draws
        found = report(np.stack([ranks, ranks]), {}, np.zeros(100, int), numbered(1))["intervals"]
        held.update(name for name, true in truths.items() if found[name][0] < true < found[name][1])
    assert all(0.91 < held[name] / 400 < 0.99 for name in truths), held


@pytest.fixture
def made(cli):
    settings, triples = settings_for("DistMult"), distinct_triples(500, 30, 4)
    splits = dict(zip(("train", "valid", "test"), np.split(triples, [300, 400]), strict=True))
    return saved_model("model", settings, random_tables(settings), splits), splits


def test_a_question_of_ones_own_is_ranked_as_predict_ranks_it(cli, made):
    model, splits = made
    names = [f"e{k}" for k in range(0, 30, 2)]
    Path("list.txt").write_text("\n".join(names))
    flags = "--eval_relations r1 r2 --eval_side head --eval_candidates list.txt"
    found = json.loads(cli(f"kgtrain eval model --json {flags}").out)
    ranks = defaultdict(list)
    for head, relation, tail in splits["test"].tolist():
        if relation in (1, 2) and head % 2 == 0:
            triple = f"e{head}", f"r{relation}", f"e{tail}"
            others = model.predict(None, *triple[1:], candidates=names, top=30)
            ranks[triple[1]].append(1 + sum(r["score"] > model.score(triple)[0] for r in others))
    assert found["MR"] == pytest.approx(np.mean(ranks["r1"] + ranks["r2"]))
    by_relation = {name: (own["queries"], own["MR"]) for name, own in found["relations"].items()}
    assert by_relation == {name: (len(own), np.mean(own)) for name, own in ranks.items()}
    assert [*found["sides"]] == ["head"]
    keywords = {"eval_relations": ["r1", "r2"], "eval_side": "head", "eval_candidates": names}
    assert model.evaluate(**keywords, num_proc=2) == found
    assert model.evaluate()["sides"]["tail"]["MR"] == model.evaluate(eval_side="tail")["MR"]
    assert "no relation 'r9'" in cli.refusal("kgtrain eval model --eval_relations r9")
    text = cli("kgtrain eval model --by_relation").out
    assert "neighbour_vote" in text and "\nr3 " in text
    assert "frequency" not in cli("kgtrain eval model --no_baselines").out


@pytest.mark.parametrize("workers", ["--num_proc 1", "--num_proc 2 --sharded"])
def test_a_run_validates_on_the_question_and_keeps_its_list(cli, workers):
    write_splits(Path("data"), train=random_triples(9000, 300, 3))
    names = [f"e{k}" for k in range(200)]
    Path("list.txt").write_text("\n".join([*names, "🙂\x7f"]))
    flags = "--eval_relations r1 --eval_side tail --eval_candidates list.txt"
    cli(f"kgtrain train data --output run --steps 6 {QUICK} {workers} {flags}")
    valid = np.load("run/model/valid_triples.npy")
    assert len(valid) >= 100 and len({*valid[:, 1]}) == 1
    (kept,) = events("run", "kept")
    assert kept["metrics"] == metrics_in(cli(f"kgtrain eval run --split valid --json {flags}").out)
    assert saved_settings("run")["eval_candidates"] == [*names, "🙂\x7f"]
    cli(f"kgtrain train --resume run --num_proc 1 {flags}")
    Path("list.txt").unlink()
    cli("kgtrain train --resume run --steps 8")


def test_a_run_warns_only_if_it_loses_to_a_baseline(cli):
    err = cli(f"kgtrain train sample --output run --steps 2 {QUICK}").err
    theirs = json.loads(cli("kgtrain eval run --split valid --json").out)["baselines"]
    assert "loses to the shared-neighbour vote" in err
    assert f"against {theirs['neighbour_vote']['MRR']:.2f}" in err
    assert "loses" not in cli(f"kgtrain train sample --output long --epochs 30 {QUICK}").err


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=1, max_size=20))
def test_the_threshold_is_the_best_and_the_area_counts_pairs(pairs):
    scores, is_true = np.array(pairs, np.float32)[:, 0], np.array(pairs)[:, 1] == 1
    most = max(np.sum((scores > cut) == is_true) for cut in np.arange(-3.5, 4))
    assert np.sum((scores.astype(float) > threshold(scores, is_true, 0.2)) == is_true) == most
    if 0 < is_true.sum() < len(pairs):
        wins = (1 + np.sign(scores[is_true, None] - scores[~is_true])) / 2
        assert roc_auc(scores, is_true) == pytest.approx(wins.mean())


def test_each_relation_is_classified_by_a_threshold_from_validation(cli):
    settings = settings_for("DistMult", hidden_dim=1)
    rows = np.arange(9, dtype=np.float32)[:, None]  # a score is h * r * t
    tables = {"entities": rows, "relations": np.float32([[1], [10]])}
    true = {"valid": [(1, 0, 5), (1, 1, 5)], "test": [(1, 0, 6), (1, 0, 2), (1, 1, 4)]}
    false = {"valid_negatives": [(1, 0, 1), (1, 1, 1)], "test_negatives": [(1, 0, 1), (1, 1, 2)]}
    splits = {name: np.int32(own) for name, own in {"train": [(0, 0, 1)], **true}.items()}
    model = saved_model("model", settings, tables, splits)
    write_splits(Path("data"), **splits, **false)
    found = json.loads(cli("kgtrain eval model data --json").out)["classification"]
    sizes = {"true_triples": 3, "false_triples": 2}
    assert found == sizes | {"accuracy": 4 / 5, "F1": 4 / 5, "ROC_AUC": pytest.approx(4 / 6)}
    alone = model.evaluate(false_triples="data/test_negatives.tsv")["classification"]
    assert alone == found | {"accuracy": None, "F1": None}
    assert model.evaluate("data", eval_relations="r1")["classification"]["accuracy"] == 1
    Path("some.tsv").write_text("e1\tr1\te2\n")
    assert "67% of the true" in cli("kgtrain eval model data --false_triples some.tsv").err


def test_calibration_recovers_the_law_that_drew_the_facts():
    random = np.random.default_rng(0)

    def law(relation, scores):
        ranks = 1 + np.argsort(np.argsort(-scores))
        return ranks, 1 / (1 + np.exp(6 + relation - 2 * scores + 0.5 * np.log(ranks)))

    def query(relation):
        scores = (random.normal(size=500) + random.normal() / 2).astype(np.float32)
        return relation, scores, np.flatnonzero(random.random(500) < law(relation, scores)[1])

    curve = calibration.fit([query(k % 2) for k in range(1000)])
    for relation in (0, 1):
        scores = query(relation)[1]
        ranks, probabilities = law(relation, scores)
        found = curve.probabilities(np.full(500, relation), scores, ranks)
        assert np.abs(found - probabilities).max() < 0.05 < probabilities.max()


def test_probabilities_hold_on_test_facts_and_owe_them_nothing(cli):
    cli(f"kgtrain train sample --output run --epochs 20 {QUICK}")
    model, kept = kgtrain.load("run"), Path("run/model/calibration.json").read_text()
    test = np.load("run/model/test_triples.npy").tolist()
    facts = {(model.entities[h], model.relations[r], model.entities[t]) for h, r, t in test}
    config = json.loads(Path("run/model/config.json").read_text())
    del config["triples"]["test"]
    Path("run/model/config.json").write_text(json.dumps(config))
    Path("run/model/calibration.json").unlink()
    queries = sorted({q for h, r, t in facts for q in [(h, r, "?"), ("?", r, t)]})
    rows = kgtrain.load("run").predict(queries=queries)
    assert json.loads(Path("run/model/calibration.json").read_text()) == json.loads(kept)
    probabilities = np.array([row["probability"] for row in rows])
    is_fact = [(row["head"], row["relation"], row["tail"]) in facts for row in rows]
    errors = np.bincount((probabilities * 10).astype(int), probabilities - is_fact)
    assert np.abs(errors).sum() / len(rows) < 0.05 and np.mean(probabilities > 0.5) > 0.03


def test_a_refitted_or_saved_model_keeps_its_probabilities(cli):
    model = kgtrain.train("sample", hidden_dim=16, steps=20, refit=True, progress=False)
    model.save("copy")
    assert not Path("copy/valid_triples.npy").exists()
    rows = kgtrain.load("copy").predict("person_7", "lives_with")
    assert rows == model.predict("person_7", "lives_with") and rows[0]["probability"] > 0
    cli(f"kgtrain train sample --output blind --steps 2 {QUICK} --no_valid")
    assert "Calibrating" in cli("kgtrain predict blind --head person_7 --relation lives_with").err
    assert "Calibrating" not in cli("kgtrain predict blind --head firm_7 --relation employs").err
