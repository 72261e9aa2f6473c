"""A model mixed with a memory or a decoder, against the formulas."""

import json
import shutil
from collections import Counter
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import kgtrain
from kgtrain.inference import calibration, interpolation, mixtures, retrievers
from kgtrain.inference.metrics import paired
from kgtrain.inference.ranks import inverse_ranks
from tests.heads.memory.support import (
    ENTITIES,
    RELATIONS,
    answers_of,
    chances_of,
    key_of,
    kindred_model,
    kindred_splits,
    neighbours_of,
    reordered,
    scores_of,
    write_graph,
)
from tests.support import metrics_in, random_tables, random_triples, saved_model, settings_for


class Mixture:
    """The base is "model". A decoder's tables are random."""

    def __init__(self, kind, name="DistMult", splits=None):
        self.settings, self.tables, self.splits = kindred_model("model", name, splits)
        self.model, self.answers = kgtrain.load("model"), answers_of(self.splits["train"])
        self.key, self.decoder = cache(partial(key_of, self.settings, self.tables)), None
        if kind == "memory":
            self.model.build_memory("memory")
            return
        values = {"objective": ["memory"], "loss_genre": "Softmax", "inverse_relations": True}
        settings = settings_for("ComplEx", **values)
        self.decoder = settings, random_tables(settings, ENTITIES, RELATIONS, seed=3, scale=1)
        reordered("memory", *self.decoder, self.splits)

    def probabilities(self, query, mix):
        known = [*self.answers.get(query, ())]

        def normalised(values):
            return values / np.delete(values, known).sum()

        scores = scores_of(self.settings, self.tables, query).numpy()
        own = normalised(np.exp((scores - scores.max()) / mix["base_temperature"]))
        if self.decoder:
            other = np.exp(scores_of(*self.decoder, query).numpy() / mix["temperature"])
        else:
            votes = chances_of(self.key, self.answers, query, mix["neighbours"], mix["temperature"])
            other = np.array([votes[e] for e in range(ENTITIES)])
        if not np.delete(other, known).any():
            return own
        return max(1 - mix["weight"], 1e-30) * own + mix["weight"] * normalised(other)

    def ranks(self, mix, split="test", filters=("train", "valid", "test")):
        every = answers_of(np.vstack([self.splits[name] for name in filters]))
        for query, own in answers_of(self.splits[split]).items():
            probabilities = self.probabilities(query, mix)
            for answer in own:
                others = np.delete(probabilities, [*every[query]])
                yield (
                    query,
                    1 + np.sum(others >= probabilities[answer] * (1 - 1e-7)),
                )  # float32's ties

    def mrr(self, *arguments):
        return np.mean([1 / rank for _, rank in self.ranks(*arguments)])


KINDS = [("memory", "DistMult"), ("memory", "TransR"), ("decoder", "TransE_l2")]


@pytest.mark.parametrize("weight", [0, 0.3, 1])
@pytest.mark.parametrize(("kind", "name"), KINDS)
def test_ranks_and_scores_are_those_of_the_formulas(cli, monkeypatch, kind, name, weight):
    monkeypatch.setattr(mixtures, "_QUERIES_AT_ONCE", 7)
    monkeypatch.setattr(
        retrievers, "_MOST_KEPT", 500
    )  # the tails' keys stream, and the heads' stay
    both = Mixture(kind, name)
    found = both.model.evaluate(memory="memory", memory_weight=weight)
    mix, alone = found["memory"], both.model.evaluate()
    assert mix["kind"] == kind and mix["all"]["base_MRR"] == pytest.approx(alone["MRR"])
    assert found["MRR"] == pytest.approx(both.mrr(mix), abs=1e-3)
    degrees = Counter(both.splits["train"][:, ::2].ravel().tolist())
    sparse = [1 / rank for query, rank in both.ranks(mix) if degrees[query[2]] <= 10]
    assert (mix["sparse"]["queries"], mix["sparse"]["MRR"]) == pytest.approx(
        (len(sparse), np.mean(sparse)), abs=1e-3
    )
    head, relation, tail = both.splits["test"][0].tolist()
    for query, parts in [
        (("tail", relation, head), (f"e{head}", f"r{relation}")),
        (("head", relation, tail), (None, f"r{relation}", f"e{tail}")),
    ]:
        flags = {"top": ENTITIES, "include_known": True}
        rows = both.model.predict(*parts, **flags, memory="memory", memory_weight=weight)
        if not weight:
            assert metrics_in(found) == metrics_in(alone)
            assert rows == both.model.predict(*parts, **flags)
            continue
        expected = np.log(both.probabilities(query, mix))[[int(row["name"][1:]) for row in rows]]
        assert [row["score"] for row in rows] == pytest.approx(expected, rel=1e-4, abs=1e-4)
        open_ones = [row["score"] for row in rows if row["known"] != "train"]
        assert np.exp(open_ones).sum() == pytest.approx(1, abs=1e-4)


def test_the_fitted_mix_is_the_best_on_validation_and_is_kept(cli, monkeypatch):
    for module in (interpolation, calibration):
        monkeypatch.setattr(module, "LEAST_VALID", 50)
    splits = kindred_splits()
    for ends in (slice(2), slice(1, 3)):  # so that no query has two answers, to excuse a candidate
        splits["valid"] = splits["valid"][np.unique(splits["valid"][:, ends], True, axis=0)[1]]
    both = Mixture("memory", splits=splits)
    first = cli("kgtrain eval model --memory memory --json")
    mix = json.loads(first.out)["memory"]
    assert "Fitting the mix" in first.err and mix["all"]["interval"][0] > 0.1
    best = both.mrr(mix, "valid", ("train", "valid"))
    for change in [{"weight": 0.02}, {"temperature": 0.05}, {"temperature": 0.3}]:
        assert both.mrr(mix | change, "valid", ("train", "valid")) <= best + 1e-6
    again = cli("kgtrain eval model --memory memory --json")
    assert "Fitting" not in again.err and again.out == first.out
    line = "kgtrain predict model --head e1 --relation r1 --memory memory --json"
    plain = both.model.predict("e1", "r1")
    first, again = cli(line), cli(line)
    assert "Calibrating" in first.err and "Calibrating" not in again.err and first.out == again.out
    assert json.loads(first.out) == both.model.predict("e1", "r1", memory="memory") != plain
    assert kgtrain.load("model").predict("e1", "r1") == plain
    next(Path("model").glob("mixture-*")).write_text("{")
    assert "fitted again" in (third := cli(line)).err and third.out == first.out
    both.model.save("model", overwrite=True)


def test_the_test_split_has_no_part_in_the_mix(cli):
    both = Mixture("memory")
    splits = both.splits | {"test": random_triples(3000, ENTITIES, RELATIONS)}
    other = saved_model("other", both.settings, both.tables, splits)
    for model in (both.model, other):
        model.predict("e1", "r1", memory="memory")
    assert len({path.read_text() for path in Path().glob("*/mixture-*")}) == 1


def test_a_memory_that_does_not_help_gets_no_weight_and_says_so(cli):
    # Seeded, since by chance a test of significance passes for a few models in a hundred.
    flags = "--output good --steps 300 -rc 0.01 --seed 0"
    cli("kgtrain train", write_graph(Path("graph")), *flags.split())
    Mixture("decoder")
    result = cli("kgtrain eval good --memory memory --json")
    found = json.loads(result.out)
    assert "does not help this model" in result.err and found["memory"]["weight"] == 0
    assert metrics_in(found) == metrics_in(cli("kgtrain eval good --json").out)
    assert "at a weight of 0\n" in cli("kgtrain eval good --memory memory").out


@pytest.mark.parametrize("kind", ["memory", "decoder"])
def test_it_serves_a_model_whose_names_are_in_another_order(cli, monkeypatch, kind):
    monkeypatch.setattr(interpolation, "_PILOT", 999)
    both = Mixture(kind)
    models = both.model, reordered("other", both.settings, both.tables, both.splits)
    write_graph(Path("graph"))
    flags = {"memory": "memory", "memory_weight": 0.5}
    first, second = (model.evaluate("graph", **flags) for model in models)
    assert metrics_in(first) == pytest.approx(metrics_in(second))
    rows = [model.predict(None, "r1", "e3", explain=True, **flags) for model in models]
    for column in ("name", "support"):
        assert [row.get(column) for row in rows[0]] == [row.get(column) for row in rows[1]]
    together = both.model.predict(None, "r1", "e3", together_with=models[1], **flags)
    assert [row["name"] for row in together] == [row["name"] for row in rows[0]]


def test_workers_samples_and_candidates_give_the_mixture_the_bases_questions(cli):
    both = Mixture("decoder")
    flags = {"neg_sample_size_eval": 30, "eval_candidates": both.model.entities[::2]}
    flags |= {"eval_percent": 0.8, "memory": "memory"}
    found = both.model.evaluate(**flags, memory_weight=1e-12, num_proc=2)["memory"]["all"]
    assert found["interval"] == [0, 0] and 0 < found["queries"] < 64


def test_explain_lists_the_facts_of_similar_queries_by_their_votes(cli):
    both = Mixture("memory")
    mix = both.model.evaluate(memory="memory")["memory"]
    near = neighbours_of(both.key, both.answers, ("tail", 1, 9), mix["neighbours"])
    scale = mix["temperature"] * np.median([distance for distance, _ in near])
    near.sort(key=lambda pair: pair[0] / scale + np.log(len(both.answers[pair[1]])))
    rows = both.model.predict("e9", "r1", paths=2, top=40, memory="memory")
    for row in rows:
        voters = [query[2] for _, query in near if int(row["name"][1:]) in both.answers[query]]
        assert row["support"] == [[f"e{voter}", "r1", row["name"]] for voter in voters[:2]]
    assert len(rows[0]["support"]) == 2
    line = "kgtrain predict model --head e9 --relation r1 --explain --memory memory"
    fact = "{} -[{}]-> {}".format(*rows[0]["support"][0])
    assert cli(line).out.splitlines()[1].split("\t")[-1].startswith(f"{fact} | ")
    with patch("sys.stdout.isatty", return_value=True):
        assert f"        similar: {fact}\n" in cli(line).out


def test_added_facts_are_known_and_vote_at_once(cli):
    both = Mixture("memory")
    mix = both.model.evaluate(memory="memory")["memory"]
    before = both.model.predict("e9", "r1", memory="memory")
    tail = min({*range(ENTITIES)} - {*both.splits["train"][:, 2].tolist()})
    new = np.array([[head, 1, tail] for head in range(1, ENTITIES, 8) if head != 9], np.int32)
    write_graph(Path("news"), {"train": np.vstack([new, new[:1], both.splits["train"][:2]])})
    assert "Added 14 facts to memory. It had the other 3" in (
        cli("kgtrain memory add memory news/train.tsv").err
    )
    both.answers = answers_of(np.vstack([both.splits["train"], new]))
    best, *_ = both.model.predict("e9", "r1", memory="memory", explain=True)
    assert best["name"] == f"e{tail}" not in [row["name"] for row in before]
    assert best["score"] == pytest.approx(
        np.log(both.probabilities(("tail", 1, 9), mix)[tail]), 1e-4
    )
    assert best["support"][0][2] == f"e{tail}"
    assert both.model.predict("e1", "r1", f"e{tail}", memory="memory")[0]["known"] == "memory"
    assert (
        kgtrain.add_to_memory("memory", [("e9", "r1", f"e{tail}"), ("e1", "r1", f"e{tail}")]) == 1
    )
    assert both.model.predict("e9", "r1", memory="memory")[0]["name"] != f"e{tail}"
    assert [path.name for path in Path("memory").glob("added*")] == ["added-15.npy"]


def test_triples_that_the_memory_has_learned_fit_no_mix_and_are_not_ranked(cli):
    splits = Mixture("memory").splits
    write_graph(Path("leak"), {"train": np.vstack([splits["valid"][:60], splits["test"][:5]])})
    cli("kgtrain memory add memory leak")
    line = "kgtrain eval model --memory memory"
    assert "there are 90: give --memory_weight" in cli.refusal(line)
    found = json.loads(cli(f"{line} --memory_weight 0.5 --json").out)
    assert found["left_out"]["trained_on"] == 5 and found["queries"] == 2 * 35


def test_a_fit_leaves_added_facts_out_and_does_not_outlive_them(cli):
    both = Mixture("memory")
    line = "kgtrain predict model --head e1 --relation r1 --memory memory --json"
    clean = cli(line).out
    next(Path("model").glob("mixture-*")).unlink()
    assert "are optimistic" in cli("kgtrain eval model --memory memory --split valid").err
    write_graph(Path("leak"), {"train": both.splits["valid"][:60]})
    cli("kgtrain memory add memory leak")
    said = cli(line).err
    assert "there are no probabilities" in said and "Fitting" not in said
    for facts in (both.splits["test"], None):
        both.model.build_memory("memory", overwrite=True)
        if facts is not None:
            cli("kgtrain memory add memory", write_graph(Path("leak"), {"train": facts}))
        result = cli(line)
    assert "Fitting" in result.err and result.out == clean


def test_other_types_have_no_part_in_a_typed_models_probabilities(cli):
    tails = {*kindred_splits()["train"][:, 2].tolist()}
    Path("types.tsv").write_text("".join(f"e{k}\t{k in tails}\n" for k in range(ENTITIES)))
    flags = {"entity_types": "types.tsv", "typed_negatives": True, "progress": False}
    model = kgtrain.train(write_graph(Path("graph")), steps=1, **flags)
    model.build_memory("memory")
    kgtrain.train("graph", steps=1, objective="memory", memory="memory", output="run", **flags)
    kindred_model("untyped")
    rows = kgtrain.load("untyped").predict("e1", "r1", top=999, memory="run", memory_weight=1)
    assert all((int(row["name"][1:]) in tails) == (row["score"] > -50) for row in rows)
    rows = model.predict(
        "e1", "r1", top=999, include_known=True, memory="memory", memory_weight=0.5
    )
    assert len(rows) == len(tails)
    assert sum(np.exp(r["score"]) for r in rows if r["known"] != "train") == pytest.approx(1, 1e-4)


def test_relations_and_whole_triples_keep_the_models_score(cli):
    Mixture("memory")
    for question in ("--head e1 --tail e2", "--head e1 --relation r1 --tail e2"):
        line = f"kgtrain predict model {question} --json --explain"
        mixed, plain = cli(f"{line} --memory memory"), cli(line)
        scores = [[row["score"] for row in json.loads(each.out)] for each in (mixed, plain)]
        assert scores[0] == scores[1]
        assert ("no effect on queries for relations" in mixed.err) == ("r1" not in question)


def test_a_folder_of_dglkes_gets_a_memory_and_is_left_as_it_was(cli, umls):
    cli("dglke_train --model_name TransE_l2 --hidden_dim 8 --max_step 20 --batch_size 64", *umls,
        "--neg_sample_size", 16)  # fmt: skip
    (run,) = Path("ckpts").iterdir()
    shutil.rmtree(run / "model")
    assert "give DATA" in cli.refusal(f"kgtrain memory build {run} --output memory")
    cli(f"kgtrain memory build {run} umls --output memory")
    before = sorted(run.iterdir())
    found = json.loads(cli(f"kgtrain eval {run} umls --memory memory --json").out)
    assert found["memory"]["all"]["interval"][0] > 0.1 and sorted(run.iterdir()) == before
    line = f"kgtrain predict {run} --head alga --relation isa --memory memory"
    assert "DATA with a valid split" in cli.refusal(line)
    assert cli(f"{line} --data umls").out
    bare = cli(f"{line} --memory_weight 0.5 --explain")
    assert "-[isa]->" in bare.out and "known facts stay in" not in bare.err
    assert cli(f"kgtrain eval {run} umls/test.tsv --memory memory --memory_weight 0.5").out


def test_what_is_no_memory_of_this_graph_is_refused(cli):
    both = Mixture("memory")
    kindred_model("twin", splits=kindred_splits(seed=1))
    names = [f"e{k}" for k in range(ENTITIES - 1)]
    saved_model("renamed", both.settings, both.tables, both.splits, [*names, "odd"])
    for line, reason in [
        ("twin --memory memory", "the same names, but only"),
        (
            "renamed --memory memory",
            "entities differ. They have 120 and 120, and only one has 'odd'",
        ),
        ("model --memory twin", "is a model, not a memory"),
        ("model --memory nowhere", "neither a memory"),
        ("model --memory_weight 0.5", "needs --memory"),
        ("model --memory memory --memory_weight nan", "from 0 to 1"),
    ]:
        assert reason in cli.refusal(f"kgtrain eval {line}")
        assert reason in cli.refusal(f"kgtrain predict {line} --head e1 --relation r1")


def test_an_unknown_fact_is_excused_for_each_answer_that_is_ahead():
    answers, others = [9, 7, 3], [8, 6, 5, 4, 0]
    assert inverse_ranks(np.array([*answers, *others]), 3) == pytest.approx(1 + 1 + 1 / 3)


def test_what_is_no_path_is_refused(cli):
    model = Mixture("memory").model
    for call in (lambda: model.predict("e1", "r1", memory=model), lambda: model.build_memory(None)):
        with pytest.raises(kgtrain.KgtrainError, match="is not the path"):
            call()


def test_a_paired_interval_takes_triples_for_its_units():
    random = np.random.default_rng(0)
    own, base = random.integers(1, 9, (2, 2, 50))
    gaps = (1 / own - 1 / base).mean(axis=0)
    half = 1.96 * gaps.std(ddof=1) / 50**0.5
    assert paired(own, base)["interval"] == pytest.approx([gaps.mean() - half, gaps.mean() + half])
