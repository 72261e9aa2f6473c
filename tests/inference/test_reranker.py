"""The reranker: its network, its honesty, and its place in every command."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import kgtrain
from kgtrain.core.errors import KgtrainError
from kgtrain.data.known import TripleIndex
from kgtrain.inference.completeness import Completeness
from kgtrain.inference.context import Context
from kgtrain.inference.model_folder import load_model
from kgtrain.inference.reranker import building, fitting, network, shortlists
from kgtrain.inference.reranker.fitting import as_predicted
from kgtrain.inference.reranker.network import Forward, Weights, loss_gradients
from tests.support import assert_close, contents, distinct_triples, events, write_splits

WEAK = {"hidden_dim": 8, "steps": 100, "regularization_coef": 0.01, "seed": 1, "num_proc": 1}
UNTRAINED = WEAK | {"lr": 1e-4}  # on a smaller graph, WEAK learns much with some seeds
FLAGS = " ".join(f"--{name} {value}" for name, value in WEAK.items())
FAMILIES, RERANKS = 400, True


def family_splits(first=0, families=FAMILIES):
    """r1 is two steps of r0, which narrow embeddings cannot learn. r2 has one of 4 values."""
    starts = first + 3 * np.arange(families)
    parents = [(k + step, 0, k + step + 1) for k in starts for step in (0, 1)]
    values = [(k, 2, 9000 + k % 4) for k in starts]
    skips, part = [(k, 1, k + 2) for k in starts], families * 3 // 10
    train = [*parents, *values, *skips[2 * part :]]
    return {"train": train, "valid": skips[:part], "test": skips[part : 2 * part]}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranked")
    write_splits(folder / "data", **family_splits())
    kgtrain.train(folder / "data", output=folder / "run", progress=False, **WEAK)
    return folder


@pytest.fixture
def run(cli, home):
    shutil.copytree(home, ".", dirs_exist_ok=True)
    return kgtrain.load("run")


def mrr(cli, line):
    return json.loads(cli(f"kgtrain eval {line} --json").out)["MRR"]


def test_the_networks_gradients_are_those_of_autograd():
    random, size = np.random.default_rng(0), len(Weights.zeros(5, 4).flat)
    flat, features = random.normal(0, 0.2, size), random.normal(size=(6, 7, 5))
    relations, is_listed = np.array([0, 3, 3, 1, 0, 3]), random.random((6, 7)) < 0.8
    is_answer = is_listed & (random.random((6, 7)) < 0.3)
    forward, found = Forward(Weights(flat, 5), features, relations, is_listed), np.zeros(size)
    forward.backward(loss_gradients(forward.logits, is_listed, is_answer), Weights(found, 5))

    leaf, places = torch.tensor(flat, requires_grad=True), Weights(np.arange(size), 5)
    w, loss = {name: leaf[at] for name, at in vars(places).items() if name != "features"}, 0
    for x, relation, listed, answers in zip(features, relations, is_listed, is_answer, strict=True):
        x, answers = torch.tensor(x[listed]), torch.tensor(answers[listed])
        shift, top, linear = (w["shared"] + w["own"][relation]).split([64, 32, 5])
        first = (x @ w["first"] + shift).relu()
        context = first.sum(0) / (len(x) + 1) @ w["context"]
        logits = (first @ w["second"] + context + w["bias"]).relu() @ top + x @ linear + w["offset"]
        for own in logits[answers]:
            loss += torch.cat([own[None], logits[~answers]]).logsumexp(0) - own
        loss += network._POINTWISE * (logits.exp().log1p() - logits * answers).sum()
    loss.backward()
    assert_close(found, leaf.grad, 1e-9)


def test_a_run_reranks_by_default_and_every_figure_is_told_apart(cli, run):
    found, (test,) = run.evaluate(), events("run", "evaluated")[-1:]
    assert found["MRR"] > 0.95 and found["embeddings"]["MRR"] < 0.5
    assert (test["metrics"]["MRR"], test["embeddings"]) == (found["MRR"], found["embeddings"])
    assert [each["split"] for each in events("run", "evaluated")].count("test") == 1
    assert mrr(cli, "run --no_rerank") == found["embeddings"]["MRR"]
    assert "embeddings" in cli("kgtrain eval run").out.splitlines()[0]
    assert "are optimistic" in cli("kgtrain eval run --split valid").err
    for flags in ("--split train", "--neg_sample_size_eval 50"):
        result = cli(f"kgtrain eval run {flags}")
        assert "embeddings rank alone" in result.err and "embeddings" not in result.out


@pytest.mark.parametrize("flags", ["--no_rerank", "--recipe dglke", "--steps 20"])
def test_these_runs_have_no_reranker(cli, run, flags):
    cli(f"kgtrain train data --output other {FLAGS} {flags}")
    assert not (Path("other/model/reranker.npz").exists() or events("other", "reranked"))


def test_the_rank_of_eval_is_the_place_that_predict_gives(cli):
    """On a graph that leaves the reranker unsure, so that many answers are off the shortlist."""
    splits, noise = family_splits(), distinct_triples(300, 3 * FAMILIES, 2) + np.array([0, 3, 0])
    parts = zip(splits, np.split(noise, [200, 250]), strict=True)
    write_splits(Path("data"), **{name: [*splits[name], *more] for name, more in parts})
    model = kgtrain.train("data", output="run", progress=False, **WEAK)
    context, test = Context(load_model(Path("run"))), model._graph.splits["test"]
    context.ranker = context.judged
    ranks = np.concatenate([context.ranks(column, test)[0] for column in (2, 0)])
    assert (ranks > shortlists.WIDTH).sum() > 20
    # Predictions leave a question's own entity out, and ties go either way.
    assert model.evaluate()["MRR"] == pytest.approx(np.mean(1 / ranks), abs=1e-3)
    rows = model.predict("e0", "r3", top=150)
    judged = model.predict("e0", "r3", [row["name"] for row in rows])
    assert [row["rank"] for row in judged] == [*range(1, 151)]
    expected = [row["probability"] for row in rows]
    assert [row["probability"] for row in judged] == pytest.approx(expected, rel=0.02)


def test_scores_keep_their_meaning_and_lists_only_filter(run):
    rows, plain = (run.predict("e3", "r0", top=2000, rerank=each) for each in (True, False))
    assert {r["name"]: r["score"] for r in rows} == {r["name"]: r["score"] for r in plain}
    names = [row["name"] for row in rows]
    assert names != [row["name"] for row in plain]
    assert [row["name"] for row in run.predict("e3", "r0", candidates=names[::200])] == names[::200]
    first, second = run.predict("e3", "r0", include_known=True, top=2)
    assert (first["name"], first["known"], second["name"]) == ("e4", "train", names[0])


def test_a_shortlist_is_the_same_in_blocks_of_candidates(run, monkeypatch):
    lister, query = run._context.judged.lister, ("tail", np.arange(0, 90, 3), np.arange(30) % 3)
    whole = lister.of(*query)
    monkeypatch.setattr(shortlists, "_CANDIDATES_AT_ONCE", 100)
    monkeypatch.setattr(shortlists, "_SCORES_AT_ONCE", 1)
    blocks = lister.of(*query)
    assert np.array_equal(blocks.ids, whole.ids)
    assert_close(blocks.scores, whole.scores)


def test_some_candidates_have_the_scores_that_they_have_among_all(run):
    prepared = run._context.judged.prepare("tail", np.arange(0, 90, 3), np.arange(30) % 3)
    every, random = prepared.scores(None), np.random.default_rng(0)
    ids = np.arange(every.shape[1])
    for some in [*np.array_split(ids, 40), random.choice(ids, 500), random.choice(ids[20:60], 90)]:
        assert_close(prepared.scores(some), every[:, some])
    assert prepared.scores(ids[:0]).shape == (30, 0)


def test_the_test_split_changes_nothing_that_is_stored(cli, run):
    splits = family_splits()
    write_splits(
        Path("changed"), **splits | {"test": [(h, 0, t) for h, _, t in splits["test"][:50]]}
    )
    cli(f"kgtrain train changed --output other {FLAGS}")
    ours, theirs = (contents(f"{each}/model") for each in ("run", "other"))
    differing = {path.name for path in ours if ours[path] != theirs[path]}
    assert Path("reranker.npz") in ours and differing == {"config.json", "test_triples.npy"}


def test_on_a_random_graph_it_is_at_chance_though_held_out_entities_have_no_edge(cli):
    train, valid, test = np.split(distinct_triples(3000, 300, 3), [2000, 2500])
    for part, first in [(valid, 300), (test, 305)]:
        part[::2, 2] = first + np.arange(250) % 5
    write_splits(Path("data"), train=train, valid=valid, test=test)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kgtrain.inference.reranker.fitting._Z", -np.inf)  # so that it is kept
        found = kgtrain.train("data", progress=False, **WEAK).evaluate()
    assert "embeddings" in found and found["MRR"] < 0.035  # chance is 0.02
    result = cli(f"kgtrain train data --output run {FLAGS}")
    assert "not kept" in result.err and "embeddings" not in kgtrain.load("run").evaluate()


@pytest.mark.slow
def test_with_few_validation_triples_it_learns_from_training_triples(cli):
    splits = family_splits(families=100)
    write_splits(Path("data"), **splits | {"valid": splits["valid"][:12]})
    model = kgtrain.train("data", output="run", progress=False, **UNTRAINED)
    found, triple = model.evaluate(), ("e0", "r1", "e5")
    assert found["MRR"] > 0.95 and found["embeddings"]["MRR"] < 0.5
    assert model.predict(*triple)[0]["score"] == pytest.approx(model.score(triple)[0])
    write_splits(Path("more"), valid=splits["valid"][12:])
    assert "On 60 validation queries" in cli("kgtrain rerank run more --output added").err


def test_a_few_validation_triples_teach_it_what_kind_of_fact_is_missing(cli):
    """Each member has its group's two values. All held-out facts are of the rarer kind."""
    members = [(k, 0, 1000 + k // 5) for k in range(300)]
    first = [(k, 1, 2000 + k // 5) for k in range(300) if k % 5]
    second = [(k, 1, 3000 + k // 5) for k in range(300) if k % 5 > 1]
    marks = [(3000 + k, 2, 4000) for k in range(60)]
    held_out = [(k, 1, 3000 + k // 5) for k in range(0, 300, 5)]
    train = members + first + second + marks
    write_splits(Path("data"), train=train, valid=held_out[:30], test=held_out[30:])
    model = kgtrain.train("data", progress=False, **WEAK)
    assert model.evaluate(eval_side="tail")["HITS@1"] > 0.9


def test_a_question_with_more_answers_than_a_usual_shortlist_gets_them_all(cli):
    splits, fans = family_splits(), range(0, 3 * FAMILIES, 2)
    splits["train"] += [(k, 3, 9000) for k in fans] + [(9000, 4, k) for k in fans[:450]]
    splits["valid"] += [(9000, 4, k) for k in fans[450:525]]
    splits["test"] += [(9000, 4, k) for k in fans[525:]]
    write_splits(Path("data"), **splits)
    model = kgtrain.train("data", output="run", progress=False, **UNTRAINED)
    context, test = Context(load_model(Path("run"))), model._graph.splits["test"]
    context.ranker = context.judged
    ranks = context.ranks(2, test)[0]
    assert ranks[-75:].tolist() == [1] * 75
    # Queries of several widths, asked together, each keep their own scores.
    anchors, relations = test[[-1, 0, -2, 1], :2].T.astype(np.int64).copy()
    assert context.judged.lister.widths("tail", anchors, relations).tolist() == [384, 96, 384, 96]
    together = context.judged.prepare("tail", anchors, relations).scores(None)
    for k, row in enumerate(together):
        alone = context.judged.prepare("tail", anchors[k, None], relations[k, None]).scores(None)
        assert_close(row, alone[0], 1e-3)


def test_wide_shortlists_are_dealt_to_examples_and_gathered_again():
    values = np.arange(3 * 4 * shortlists.WIDTH).reshape(3, -1)
    examples = fitting._dealt(values)
    assert np.array_equal(examples[5], values[1, 1::4])
    assert np.array_equal(fitting._gathered(examples, 3), values)


def test_a_candidate_with_no_edge_keeps_its_place(run):
    stored = run._stored
    train = stored.graph.splits["train"]
    names = [row["name"] for row in run.predict("e3", "r0", top=40, rerank=False)][::8]
    is_kept = ~np.isin(train[:, ::2], [*map(run.entities.index, names)]).any(axis=1)
    assert "e4" not in names and "e3" not in names
    model = kgtrain.Model(
        replace(stored, graph=replace(stored.graph, splits={"train": train[is_kept]}))
    )
    ranks = (model.predict("e3", "r0", names, rerank=each) for each in (True, False))
    reranked, plain = ([row["rank"] for row in rows] for rows in ranks)
    assert np.abs(np.subtract(reranked, plain)).max() <= 1  # e3 itself is listed, and then left out


def test_predictions_walk_held_out_facts_and_eval_does_not(cli):
    splits, lost = family_splits(), (0, 0, 1)
    splits["train"].remove(lost)
    splits["valid"].remove((0, 1, 2))
    write_splits(Path("data"), **splits | {"test": [lost]})
    model = kgtrain.train("data", progress=False, **WEAK)
    (row,) = model.predict("e0", "r1", top=1, explain=True)
    assert row["name"] == "e2" and row["paths"][0] == [["e0", "r0", "e1"], ["e1", "r0", "e2"]]
    assert model.evaluate([("e0", "r1", "e2")])["MRR"] < 0.5


def test_an_explanation_has_rules_in_labels_or_says_that_there_is_none(cli, run, monkeypatch):
    (row,) = run.predict("e0", "r1", "e2", explain=True)
    rule = {"rule": "r1(X, Y) <- r0(X, A), r0(A, Y)", "support": 160, "confidence": 0.97}
    grounding = [["e0", "r0", "e1"], ["e1", "r0", "e2"]]
    assert row["rules"][0] == rule | {"grounding": grounding}
    (back,) = run.predict(None, "r1", "e2", include_known=True, top=1, explain=True)
    assert back["rules"][0] == row["rules"][0]
    Path("labels.tsv").write_text("e1\tthe parent\n")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    line = "kgtrain predict run --head e0 --relation r1 --explain --entity_labels labels.tsv --tail"
    out = cli(line, "e2", "e100").out
    assert "[confidence 0.97, support 160]" in out and "e0 -[r0]-> the parent -[r0]-> e2" in out
    assert out.endswith("no rule supports it, so it rests on the model's scores alone\n")


def test_rules_are_listed_with_or_without_a_reranker(cli, run):
    first = {"relation": "r1", "confidence": 0.97, "support": 160}
    assert run.rules("r1")[0] == first | {"rule": "r1(X, Y) <- r0(X, A), r0(A, Y)"}
    cli(f"kgtrain train data --output plain {FLAGS} --no_rerank")
    assert json.loads(cli("kgtrain rules plain --json").out) == run.rules()
    assert cli("kgtrain rules run --relation r1 --top 1").out.splitlines()[1].startswith("r1\t0.97")
    assert "no relation 'r9'" in cli.refusal("kgtrain rules run --relation r9")


def test_rerank_gives_a_model_what_training_would_have(cli, run):
    cli(f"kgtrain train data --output plain {FLAGS} --no_rerank")
    cli("kgtrain rerank plain --output added")
    assert Path("added/reranker.npz").read_bytes() == Path("run/model/reranker.npz").read_bytes()
    assert "--overwrite" in cli.refusal("kgtrain rerank plain --output added")
    cli("kgtrain train --resume plain --rerank")
    assert mrr(cli, "plain") == mrr(cli, "added") == mrr(cli, "run")
    shutil.copytree("data", "unjudged", ignore=shutil.ignore_patterns("valid*"))
    cli(f"kgtrain train unjudged --output few {FLAGS} --no_valid --overwrite")
    assert "there are 0" in cli.refusal("kgtrain rerank few --output more")
    cli("kgtrain rerank few data/valid.tsv --output more")
    assert mrr(cli, "more") > 0.95


def test_a_model_of_dglke_gets_one_from_its_data(cli, run):
    files = "--data_files train.tsv valid.tsv test.tsv --format raw_udd_hrt"
    sizes = "--max_step 20 --hidden_dim 8 --batch_size 100 --neg_sample_size 10"
    shutil.copytree("data", "theirs")
    cli(f"dglke_train --dataset d --data_path theirs {files} {sizes} --save_path saved")
    assert not [*Path("saved").rglob("reranker.npz")]
    Path("bare").mkdir()
    for table in Path("saved").glob("*/d_*.npy"):
        shutil.copy(table, "bare")
    line = "kgtrain rerank bare --mappings theirs --output added"
    assert "keeps no triples" in cli.refusal(line)
    cli(line, "data")
    assert mrr(cli, "added") > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--refit", "--sharded --num_proc 2", "--time_limit 300"])
def test_it_is_part_of_any_kind_of_run(cli, run, flags):
    result = cli(f"kgtrain train data --output other {FLAGS} {flags}")
    assert float(result.out.split()[1]) == pytest.approx(mrr(cli, "other"), abs=1e-4)
    assert "loses" not in result.err and mrr(cli, "other") > 0.95 > mrr(cli, "other --no_rerank")
    cli("kgtrain train --resume other")
    assert mrr(cli, "other") > 0.95


def test_a_run_that_is_stopped_while_it_reranks_has_a_model_and_resumes(cli, run, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(building, "fit", interrupted)
        assert cli.run(f"kgtrain train data --output other {FLAGS}").status == 130
    assert mrr(cli, "other") == mrr(cli, "run --no_rerank")
    cli("kgtrain train --resume other")
    assert contents("other/model") == contents("run/model")


@pytest.mark.parametrize("has_valid", [True, False])
def test_a_grown_model_has_one_for_its_new_names(cli, run, has_valid):
    splits, new = family_splits(), [(5000, 0, 5001), (5001, 0, 5002), (5000, 3, 0)]
    splits["train"] += new if has_valid else new + splits.pop("valid")
    write_splits(Path("more"), **splits)
    cli("kgtrain train more --init_from run --output run --overwrite")
    (row,) = kgtrain.load("run").predict("e5000", "r1", top=1)
    assert row["name"] == "e5002" and mrr(cli, "run") > 0.95


def test_it_works_with_an_index_types_a_memory_and_other_models(cli, run):
    pytest.importorskip("faiss")
    question = {"head": "e0", "relation": "r1", "include_known": True, "top": 5}
    exact = run.predict(**question)
    run.build_index()
    assert [row["name"] for row in run.predict(**question)] == [row["name"] for row in exact]
    assert mrr(cli, "run --together_with run") > 0.95
    run.build_memory("memory")
    found = run.evaluate(memory="memory", memory_weight=0.01)
    assert found["MRR"] > 0.9 and found["memory"]["all"]["base_MRR"] == mrr(cli, "run")
    assert run.predict("e0", "r2", memory="memory", memory_weight=0.01)[0]["probability"] < 0.05
    Path("types.tsv").write_text("".join(f"e{k}\tt{k % 3}\n" for k in range(3 * FAMILIES)))
    cli(f"kgtrain train data --output typed {FLAGS} --entity_types types.tsv --typed_negatives")
    rows = kgtrain.load("typed").predict("e0", "r1", top=2000)
    assert mrr(cli, "typed") > 0.95 and {row["type"] for row in rows} == {"t2"}


def test_unseen_entities_are_ranked_on_their_own_graph(cli, run, monkeypatch):
    monkeypatch.setattr(building, "_ENOUGH_QUERIES", 600)
    splits = family_splits(3000, 40)
    write_splits(Path("other"), **splits | {"train": [*splits["train"], (3000, 7, 3001)]})
    first = cli("kgtrain eval run --graph other --json")
    assert json.loads(first.out)["MRR"] > 0.95 and "embeddings" not in json.loads(first.out)
    assert "Fitting" in first.err and "1 triples of --graph have a relation" in first.err
    again = cli("kgtrain eval run --graph other --json")
    assert again.out == first.out and "Fitting" not in again.err
    assert "learned from 120" in cli("kgtrain eval run --graph data --split valid").err
    facts = [("a", "r0", "b"), ("b", "r0", "c"), ("c", "r0", "d")]
    row = run.predict("a", "r1", graph=facts, explain=True)[0]
    assert row["name"] == "c" and row["paths"][0] == [[*fact] for fact in facts[:2]]
    assert run.predict("a", None, "c", graph=facts)[0]["name"] == "r1"
    with pytest.raises(KgtrainError, match="none of the model's relations"):
        run.predict("a", "r1", graph=[("a", "likes", "b")])
    for flags in ("data", "--no_rerank", "--split train", "--together_with run"):
        assert "--graph" in cli.refusal(f"kgtrain eval run {flags} --graph other")


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_damaged_reranker_is_refused(cli, run, has_checksums):
    path, config = Path("run/model/reranker.npz"), Path("run/model/config.json")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    if not has_checksums:
        config.write_text(json.dumps(json.loads(config.read_text()) | {"checksums": {}}))
    assert "reranker.npz" in cli.refusal("kgtrain predict run --head e0 --relation r1")


def test_a_question_that_has_all_its_answers_gets_low_probabilities(run):
    for rerank in (True, False):
        assert run.predict("e0", "r2", rerank=rerank)[0]["probability"] < 0.05


@pytest.mark.parametrize("rerank", [True, False])
def test_a_relation_has_the_probability_of_its_whole_triple(run, rerank):
    rows = run.predict("e0", None, "e100", rerank=rerank)
    whole = run.predict(queries=[("e0", row["name"], "e100") for row in rows], rerank=rerank)
    found, expected = ([row["probability"] for row in own] for own in (rows, whole))
    assert found == pytest.approx(expected, rel=0.02)
    assert 0 < max(found) < 0.05  # they are of different families


def test_completeness_goes_by_like_questions():
    born = [(k, 0, 1000) for k in range(195)]
    likes = [(k, 1, 1001 + n) for k in range(200) for n in range(1 + k % 2)]
    places = [(k, 2, 1000) for k in range(2000, 2495)]
    facts = [TripleIndex(np.array(part, np.int32)) for part in (born, likes + places, born)]
    asked = np.array([(0, 0, 0), (199, 0, 0), (2000, 0, 0), (0, 1, 0), (1, 1, 0), (5000, 0, 0)])
    factors = Completeness(facts, 3).factors(2, asked.astype(np.int32))
    assert factors == pytest.approx([5 / 200, 1, 5 / 500, 1, 5 / 105, 1])


def test_calibration_masks_a_likely_candidate_for_each_of_several_facts():
    logits, random = np.array([50, 9, -50, 9, 40, -60, -np.inf]), np.random.default_rng(0)
    masked = as_predicted(logits, np.array([1, 3]), random)
    assert np.flatnonzero(np.isinf(masked)).tolist() == [0, 4, 6]
    assert np.array_equal(as_predicted(logits, np.array([1]), random), logits)
