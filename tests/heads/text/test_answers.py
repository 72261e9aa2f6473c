"""A model with a retrieval head, in use."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import kgtrain
from kgtrain.inference.evaluator import WHOLE
from kgtrain.inference.mixtures import fit_mix
from kgtrain.inference.model import scorer_of
from kgtrain.inference.model_folder import load_model
from kgtrain.inference.scope import Scope
from tests.heads.text.support import WIDTH, oracle_query, oracle_vector, tables_in
from tests.support import contents, metrics_in


@pytest.fixture(scope="module", params=[["retrieval"], ["link", "retrieval"]], ids=" ".join)
def run(request, tmp_path_factory, encoder, data):
    link = {"hidden_dim": 16, "regularization_coef": 0.01} if "link" in request.param else {}
    folder = tmp_path_factory.mktemp("run")
    kgtrain.train(
        data,
        output=folder,
        objective=request.param,
        encoder=encoder,
        steps=120,
        seed=1,
        num_thread=1,
        **link,
    )
    return folder


def oracle_scores(run, anchor, relation, is_turned):
    """Of all entities."""
    arrays = tables_in(run)
    tables = {name: torch.tensor(array) for name, array in arrays.items()}
    query, loop = oracle_query(tables, tables["text_anchors"][anchor].double(), relation, is_turned)
    scores = (tables["text_entities"].double() @ query).numpy()
    scores[anchor] += loop.item()
    if "entities" in arrays:  # ComplEx, with inverse relations
        entities, relations = (
            arrays[n][:, :8] + 1j * arrays[n][:, 8:].astype(float)
            for n in ("entities", "relations")
        )
        link = (entities.conj() @ (entities[anchor] * relations[relation + 2 * is_turned])).real
        (share, offset), seen = arrays["text_mix"][0], np.unique(arrays["train_triples"][:, ::2])
        if anchor in seen:
            scores[seen] = (share * link + (1 - share) * scores - offset)[seen]
    return scores


def oracle_mrr(run, split):
    arrays, inverses = tables_in(run), []
    known = np.concatenate([arrays[f"{name}_triples"] for name in ("train", "valid", "test")])
    for triple in arrays[f"{split}_triples"]:
        for is_turned, order in enumerate((1, -1)):
            (anchor, relation, answer), facts = triple[::order], known[:, ::order]
            true = (scores := oracle_scores(run, anchor, relation, is_turned))[answer]
            scores[facts[(facts[:, :2] == (anchor, relation)).all(axis=1), 2]] = -np.inf
            inverses.append(1 / (1 + np.sum(scores >= true)))
    return np.mean(inverses)


def test_the_stored_vectors_follow_from_the_features(run):
    tables = {name: torch.tensor(array) for name, array in tables_in(run).items()}
    wanted = torch.stack([oracle_vector(tables, row.double()) for row in tables["text_anchors"]])
    np.testing.assert_allclose(kgtrain.load(run).entity_vectors(), wanted, atol=1e-5)


@pytest.mark.parametrize("flags", ["", "--no_fused"])
def test_ranks_are_those_of_brute_force(cli, run, flags):
    found = metrics_in(cli(f"kgtrain eval {run} --split valid --json {flags}").out)
    assert found["MRR"] == pytest.approx(oracle_mrr(run, "valid"), abs=1e-6)


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("anchor", [0, 511], ids=["trained", "unseen"])
def test_answers_are_those_of_brute_force(run, anchor, is_turned):
    model = kgtrain.load(run)
    question = {
        "tail" if is_turned else "head": model.entities[anchor],
        "relation": model.relations[1],
    }
    scores = oracle_scores(run, anchor, 1, is_turned)
    for among in (np.arange(512), np.array([0, 3, 100, 200, 511])):
        listed = {} if len(among) == 512 else {"candidates": [model.entities[k] for k in among]}
        rows = model.predict(**question, **listed, top=512, include_known=True)
        among = among[among != anchor]  # the relation has no loop
        assert [row["score"] for row in rows] == pytest.approx(
            np.sort(scores[among])[::-1], abs=1e-4
        )
        assert rows[0]["name"] == model.entities[among[scores[among].argmax()]]


def test_a_relation_is_asked_for(run):
    rows = kgtrain.load(run).predict(head="key_1_2", tail="lock_1_2", include_known=True)
    assert [row["name"] for row in rows] == ["opens", "like"]


def test_an_added_entity_and_free_text_answer_as_an_unseen_one_does(cli, run):
    model, before = kgtrain.load(run), contents(run / "model")
    unseen = next(name for name in reversed(model.entities) if name.startswith("key"))
    _, colour, shape = unseen.split("_")
    text = f"key colour{colour} shape{shape}"
    Path("new.tsv").write_text(f"drug\tDescription\ntwin\t{text}\n{unseen}\tlock\nlock\t\n")
    assert "the model has 1 of the names" in cli(f"kgtrain add {run} new.tsv --output grown").err
    assert contents(run / "model") == before
    assert kgtrain.load("grown").entities == [*model.entities, "twin", "lock"]

    def answers(line):
        rows = json.loads(
            cli(f"kgtrain predict {line} --relation opens --top 600 --include_known --json").out
        )
        return {
            row["name"]: row["score"] for row in rows if row["name"] not in (unseen, "twin", "lock")
        }

    wanted = pytest.approx(answers(f"{run} --head {unseen}"), abs=0.3)  # which may be in bfloat16
    assert answers("grown --head twin") == wanted
    assert answers(f"{run} --head_text '{text}'") == wanted
    assert model.similar(text=text)[0]["name"] == unseen
    assert json.loads(cli("kgtrain similar grown twin --json").out)[0]["name"] == unseen
    assert "--overwrite" in cli.refusal(f"kgtrain add {run} new.tsv --output grown")
    assert "nothing to add" in cli.refusal("kgtrain add grown new.tsv --output more")


def test_export_gives_every_entitys_text_vector(cli, run):
    cli(f"kgtrain export {run} --output out --format numpy")
    np.testing.assert_array_equal(
        np.load("out/entity_vectors.npy"), tables_in(run)["text_entities"]
    )


def test_an_index_finds_the_answers_of_exact_search(run, tmp_path):
    random = np.random.default_rng(0)
    texts = {
        f"new{k}": "key colour{} shape{} colour{}".format(*random.integers(16, size=3))
        for k in range(500)
    }
    kgtrain.load(run, objective="retrieval").with_entities(texts).save(tmp_path / "large")
    model = kgtrain.load(tmp_path / "large")
    assert min(model.build_index().values()) > 0.8
    question = {"head": "key_1_2", "relation": "opens", "top": 1, "include_known": True}
    assert model.predict(**question) == model.predict(**question, exact=True)


@pytest.mark.parametrize("run", [["link", "retrieval"]], indirect=True)
def test_each_head_serves_alone(cli, run):
    assert kgtrain.load(run, objective="link").entity_vectors().shape == (512, 16)
    assert kgtrain.load(run, objective="retrieval").entity_vectors().shape == (512, WIDTH)
    mrrs = {
        head: metrics_in(cli(f"kgtrain eval {run} --json {head and '--objective'} {head}").out)[
            "MRR"
        ]
        for head in ("", "link", "retrieval")
    }
    assert mrrs[""] == mrrs["retrieval"] > 10 * mrrs["link"]  # training has none of those entities
    line = f"kgtrain predict {run} --objective link --head_text key --relation opens"
    assert "needs a retrieval head" in cli.refusal(line)


@pytest.mark.parametrize("run", [["link", "retrieval"]], indirect=True)
def test_the_mix_goes_to_the_head_that_knows_the_validation_triples(run):
    model, random = load_model(run), np.random.default_rng(0)

    def share(noisy, splits=model.graph.splits, scope=WHOLE):
        noise = {noisy: random.normal(0, 5, model.arrays[noisy].shape).astype(np.float32)}
        heads = scorer_of(model.settings, model.arrays | noise, None).components
        has_row = model.arrays["text_has_row"][:, 0] > 0
        return fit_mix(lambda _: heads, has_row, splits, scope, lambda: None)[0]

    assert (share("entities"), share("text_entities")) == (0, 1)
    assert share("entities", {"train": model.graph.splits["train"]}) == 0.5
    assert share("entities", scope=Scope(relations=np.array([0]))) == 0.5  # which has too few


@pytest.mark.parametrize("lost", ["text_layers.npy", "encoder"])
def test_a_folder_that_lacks_a_part_is_refused(cli, run, lost):
    shutil.copytree(run / "model", "model", ignore=shutil.ignore_patterns(lost))
    assert lost in cli.refusal("kgtrain eval model")
