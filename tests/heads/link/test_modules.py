"""Scorers with weights of their own: TuckER, ConvE, and a user's modules."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import kgtrain
from kgtrain import KgtrainError
from kgtrain.config.options import ComputeSettings
from kgtrain.config.spec import ScoreSpec
from kgtrain.config.weights import BUFFERS, WEIGHTS, Entry, packed, unpacked
from kgtrain.core.arrays import SIDES
from kgtrain.core.score_models.parts import dropped
from kgtrain.data.sample import sample_graph
from kgtrain.inference.model import scorer_of
from tests import oracle
from tests.support import (
    Trainer,
    assert_close,
    contents,
    metrics_in,
    named,
    random_batch,
    random_tables,
    settings_for,
)

RERANKS = True
NAMES = ["TuckER", "ConvE"]
QUICK = {"hidden_dim": 16, "seed": 0, "progress": False, "rerank": False, "num_proc": 1}
SMALL = "--hidden_dim 32 --seed 0 --batch_size 250 --neg_sample_size 125"
# The steps that each needs to learn. Giving the regularisation weight spares the trials.
BRIEF = {"TuckER": "--steps 200", "ConvE": "--steps 600 -rc 0.1"}


@pytest.fixture(autouse=True)
def modules_start_alike():
    torch.manual_seed(0)


class Mixer(nn.Module):
    def __init__(self, width=16, comparator="dot"):
        super().__init__()
        self.linear, self.norm = nn.Linear(width, width), nn.BatchNorm1d(width)
        self.dropout, self.comparator = nn.Dropout(0.1), comparator
        self.register_buffer("order", torch.randperm(width))

    def query(self, anchors, relations):
        return self.dropout(self.norm(self.linear(anchors[:, self.order] * relations)))


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.scales = nn.Parameter(torch.ones(16))

    def forward(self, h, r, t):
        return -((h + r - t) * self.scales).square().sum(-1)


def random_model(name, **values):
    """The settings, random tables, and the module's state in float64."""
    settings = settings_for(name, **{"inverse_relations": True, "hidden_dim": 24} | values)
    spec, tables = ScoreSpec.of(settings.model), random_tables(settings)
    buffers = np.random.default_rng(1).uniform(0.5, 1.5, spec.module_shapes[BUFFERS])
    tensors = unpacked(spec.layout, tables | {BUFFERS: buffers})
    state = {key: torch.tensor(own).double() for key, own in tensors.items()}
    return settings, tables | packed(spec.layout, tensors), state


@pytest.mark.parametrize("compute", [None, ComputeSettings(), ComputeSettings(fused=False)])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("TuckER", {}),
        ("TuckER", {"double_ent": True}),
        ("ConvE", {}),
        ("ConvE", {"hidden_dim": 200}),
    ],
)
def test_scores_equal_the_published_formula(name, values, compute):
    settings, tables, state = random_model(name, **values)
    entities, relations = (torch.tensor(tables[t]).double() for t in ("entities", "relations"))
    scorer, ids = scorer_of(settings.model, tables, compute), np.arange(30)
    for turn, side in enumerate(SIDES):
        queries = oracle.module_query(name, state, entities, relations[ids % 4 + 4 * turn], False)
        expected = (queries @ entities.T).numpy()
        assert_close(scorer.prepare(side, ids, ids % 4).scores(ids), expected)
        triples = np.stack([ids, ids % 4, ids[::-1]], 1)[:, :: 1 - 2 * turn].astype(np.int32)
        assert_close(scorer.answer_scores(side, triples), expected[ids, ids[::-1]], 1e-12)


@pytest.mark.parametrize("options", [{}, {"num_thread": 2}, {"fused": False}], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_a_step_has_the_gradients_and_statistics_of_the_plain_layers(name, options, monkeypatch):
    monkeypatch.setattr("kgtrain.core.score_models.conve._IMAGES_AT_ONCE", 16)
    values = {"loss_genre": "Logistic", "regularization_coef": 0.0, **options}
    settings, tables, state = random_model(name, **values)
    buffers, layout = tables.pop(BUFFERS), ScoreSpec.of(settings.model).layout
    trainer, batch = Trainer(settings, tables), random_batch(settings, "head")
    trainer.compute(random_batch(settings, "tail", seed=9))  # leaves every buffer dirty
    trainer.head.module.use_buffers(buffers)
    losses, gradients = trainer.compute(batch)

    rows = {t: torch.tensor(tables[t]).double().requires_grad_() for t in ("entities", "relations")}
    trained = {e.name: state[e.name].requires_grad_() for e in layout if e.table == WEIGHTS}
    entities, relations = rows["entities"], rows["relations"][batch.relations + 4]
    queries = oracle.module_query(name, state, entities[batch.anchors], relations, True)
    negatives = entities[batch.negatives.repeat(settings.batch.chunk, 0)]
    true, false = (queries * entities[batch.answers]).sum(1), (queries[:, None] * negatives).sum(2)
    each = nn.functional.softplus(-true) + nn.functional.softplus(false).mean(1)
    (loss := (each * torch.tensor(batch.weights)).mean() / 2).backward()

    found = trainer.dense(gradients)
    assert losses["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for table, own in rows.items():
        assert_close(found[table], own.grad, 1e-4)
    expected = packed(layout, state | {key: own.grad for key, own in trained.items()})
    assert_close(found[WEIGHTS], expected[WEIGHTS], 1e-4)
    assert_close(buffers, expected[BUFFERS], 1e-5)


def test_dropout_keeps_the_mean_and_follows_the_batch():
    torch.manual_seed(0)
    rows = dropped(torch.ones(999, 101), 0.3)
    assert float((rows == 0).float().mean()) == pytest.approx(0.3, abs=0.005)
    assert float(rows.mean()) == pytest.approx(1, abs=0.01)
    settings, tables, _ = random_model("TuckER", dropout=0.5)
    trainer, batch, before = (
        Trainer(settings, tables),
        random_batch(settings, "tail"),
        torch.get_rng_state(),
    )
    first, again = (trainer.compute(batch)[0] for _ in range(2))
    batch.dither[:] = 0.5
    assert first == again != trainer.compute(batch)[0] and torch.get_rng_state().equal(before)


@given(st.lists(st.tuples(st.lists(st.integers(0, 40), max_size=2), st.booleans()), min_size=1))
def test_tensors_come_back_from_their_tables(parts):
    layout = tuple(
        Entry(f"{k:03}", tuple(shape), "float32", WEIGHTS if is_trained else BUFFERS)
        for k, (shape, is_trained) in enumerate(parts)
    )
    random = np.random.default_rng(0)
    tensors = {entry.name: random.random(entry.shape, np.float32) for entry in layout}
    np.testing.assert_equal(unpacked(layout, packed(layout, tensors)), tensors)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_commands_take_such_a_model(cli, name):
    out = cli(f"kgtrain train sample --output run --model_name {name} {SMALL} {BRIEF[name]}").out
    found = json.loads(cli("kgtrain eval run --json").out)
    assert f"{found['MRR']:.4f}" in out and found["MRR"] > found["embeddings"]["MRR"] > 0.3
    asked = "--head person_7 --relation lives_in --include_known --top 1"
    assert "\tcity_" in cli(f"kgtrain predict run {asked}").out
    assert not [*Path("run/model").glob("module*")]
    model = kgtrain.load("run")
    np.testing.assert_equal(
        model.weights, {k: v.numpy() for k, v in load_file("run/model/weights.safetensors").items()}
    )
    vector, measure = model.query_vectors("person_7", "lives_in")
    best = model.predict("person_7", "lives_in", include_known=True, rerank=False, top=1)[0]
    assert (measure, model.entities[(model.entity_vectors() @ vector).argmax()]) == (
        "dot",
        best["name"],
    )

    Path("new.tsv").write_text("newcomer\tlives_in\tcity_3\n")
    cli("kgtrain update run --add new.tsv --forget person_9 --output later")
    assert json.loads(cli("kgtrain eval later --json --no_rerank").out)["MRR"] > 0.3
    assert "dense" in cli("kgtrain diagnose run --json --diagnostics_repeats 2").out
    cli("kgtrain memory build run --output memory")
    assert "\tcity_" in cli(f"kgtrain predict run {asked} --memory memory").out
    assert "runs on the CPU" in cli.refusal("kgtrain eval run --gpu 0")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--num_proc 2",
        "--num_proc 2 --sharded",
        "--buffer_rows 900",
        "--no_fused",
        "--variance_reduction scsg",
    ],
)
@pytest.mark.parametrize("name", NAMES)
def test_every_arrangement_saves_the_model_that_it_has_ranked(cli, name, flags):
    line = f"--model_name {name} {SMALL} {BRIEF[name]} --no_rerank {flags}"
    out = cli(f"kgtrain train sample --output run {line}").out
    found = metrics_in(cli("kgtrain eval run --json").out)
    assert out.split() == [w for key, v in found.items() for w in (key, f"{v:.4f}")]
    assert found["MRR"] > 0.2


@pytest.mark.parametrize("name", NAMES)
def test_a_resumed_run_is_the_unbroken_one_and_so_is_a_measured_one(cli, name):
    line = f"kgtrain train sample --model_name {name} {SMALL} --no_valid --lr_decay 0 --num_proc 1"
    cli(f"{line} --output whole --steps 40")
    cli(f"{line} --output measured --steps 40 --diagnostics --diagnostics_repeats 2")
    cli(f"{line} --output parts --steps 20")
    cli("kgtrain train --resume parts --steps 40")
    for file in ("weights.safetensors", "entities.npy"):
        first, *others = (
            Path(r, "model", file).read_bytes() for r in ("whole", "parts", "measured")
        )
        assert others == [first, first]


def test_damaged_weights_are_refused(cli):
    cli(f"kgtrain train sample --output run --model_name TuckER {SMALL} --steps 2")
    (path := Path("run/model/weights.safetensors")).write_bytes(path.read_bytes()[:-4] + b"1234")
    assert "damaged or changed" in cli.refusal("kgtrain eval run")


@pytest.mark.parametrize(
    ("make", "more"),
    [(Mixer, {}), (lambda: Mixer(comparator="l2"), {}), (Mixer, {"num_proc": 2}), (Weighted, {})],
)
def test_a_users_module_is_trained_and_stored(tmp_path, make, more):
    module = make()
    before = {key: own.clone() for key, own in module.state_dict().items()}
    model = kgtrain.train(
        "sample", score=module, steps=800, output=tmp_path / "run", **QUICK | more
    )
    assert (
        all(own.equal(before[key]) for key, own in module.state_dict().items()) and module.training
    )
    assert (found := model.evaluate(baselines=False))["MRR"] > 0.1  # untrained, it is under 0.02

    (other := make().eval()).load_state_dict(load_file(tmp_path / "run/model/weights.safetensors"))
    assert all(not own.equal(before[key]) for key, own in other.named_parameters())
    h, t = map(torch.tensor, model.entity_vectors(["person_7", "city_3"])[:, None])
    r = torch.tensor(model.relation_vectors(["lives_in"]))
    if make is Weighted:
        expected = other(h, r, t)
    else:
        gaps = other.query(h, r) - t
        expected = (other.query(h, r) * t).sum() if other.comparator == "dot" else 12 - gaps.norm()
    rows = model.predict("person_7", "lives_in", candidates=["city_3"], include_known=True)
    assert rows[0]["score"] == pytest.approx(expected.item(), abs=1e-4)

    kgtrain.load(tmp_path / "run").save(tmp_path / "copy")  # by one who lacks the module
    shutil.rmtree(tmp_path / "run")
    assert kgtrain.load(tmp_path / "copy", score=make()).evaluate(baselines=False) == found
    with pytest.raises(KgtrainError, match="as score="):
        kgtrain.load(tmp_path / "copy").evaluate()


def test_a_users_module_resumes_grows_and_is_reranked(tmp_path):
    module, own = Mixer(), QUICK | {"valid": False, "lr_decay": 0.0}
    whole = kgtrain.train("sample", score=module, steps=200, output=tmp_path / "whole", **own)
    kgtrain.train("sample", score=module, steps=100, output=tmp_path / "parts", **own)
    parts = kgtrain.train(resume=tmp_path / "parts", score=Mixer(), steps=200, progress=False)
    np.testing.assert_equal(parts.weights, whole.weights)
    before, mrr = contents(tmp_path / "whole"), whole.evaluate(baselines=False)["MRR"]
    grown = whole.update(add=[("newcomer", "lives_in", "city_3")])
    assert grown.evaluate(baselines=False)["MRR"] > mrr - 0.05
    assert whole.with_reranker().evaluate(baselines=False)["MRR"] > mrr
    assert contents(tmp_path / "whole").items() >= before.items()


class Other(Mixer):
    def query(self, anchors, relations):
        return super().query(anchors, relations).tanh()


class Random(Mixer):
    def query(self, anchors, relations):
        return nn.functional.dropout(super().query(anchors, relations))


def test_only_the_same_module_opens_a_model(tmp_path):
    kgtrain.train("sample", score=Mixer(), steps=2, output=tmp_path, **QUICK)
    for module, cause in [
        (Mixer(8), "other tensors"),
        (Other(), "other scores"),
        (Weighted(), "not what"),
        (Mixer(comparator="l1"), "not what"),
    ]:
        with pytest.raises(KgtrainError, match=cause):
            kgtrain.load(tmp_path, score=module)


@pytest.mark.parametrize(
    ("module", "values", "cause"),
    [
        (Mixer(), {"hidden_dim": None}, "give hidden_dim"),
        (Mixer(32), {}, "fails on the shapes"),
        (nn.LazyLinear(3), {}, "lazy layers"),
        (Mixer, {}, "give an instance"),
        (Mixer().double(), {}, "only float32"),
        (Mixer(comparator="cosine"), {}, "comparator must be"),
        (Random(), {}, "draws random numbers"),
        (Mixer(), {"inverse_relations": False}, "needs --inverse_relations"),
        (Mixer(), {"regularizer": "DURA"}, "DURA suits"),
        (Mixer(), {"batch_size": 1}, "fails in training"),
        (Mixer(), {"sharded": True}, "one host"),
    ],
)
def test_a_mistake_in_a_module_is_named(module, values, cause):
    with pytest.raises(KgtrainError, match=cause):
        kgtrain.train("sample", score=module, steps=2, **QUICK | values)


def test_frozen_rows_keep_their_scores(cli):
    cli(f"kgtrain train sample --output run --model_name ConvE {SMALL} --steps 20 --no_rerank")
    facts = [*named(sample_graph()), ("newcomer", "lives_in", "city_3")]
    values = {"init_from": "run", "freeze_known": True, "steps": 20, "progress": False}
    grown, earlier = (
        kgtrain.train(
            {
                "train": facts,
                "valid": named(sample_graph(), "valid"),
                "test": named(sample_graph(), "test"),
            },
            **values,
        ),
        kgtrain.load("run"),
    )
    np.testing.assert_equal(grown.weights, earlier.weights)
    assert np.array_equal(grown.score(facts[:50]), earlier.score(facts[:50]))


class Counting(Mixer):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def query(self, anchors, relations):
        if self.training:
            self.total = self.total + 1 + 0 * anchors[0, :2]
        return super().query(anchors, relations)


def test_a_buffer_that_is_assigned_anew_is_kept():
    weights = kgtrain.train("sample", score=Counting(), steps=7, valid=False, **QUICK).weights
    assert [*weights["total"], weights["norm.num_batches_tracked"]] == [7, 7, 7]


def test_modules_are_one_row_only_if_they_are_repeats():
    values = QUICK | {"steps": 2}
    models = kgtrain.train("sample", score=Mixer(), repeats=2, **values)
    (other := Mixer()).dropout.p = 0.8
    models.append(kgtrain.train("sample", score=other, **values | {"seed": 9}))
    rows = kgtrain.compare(models, baselines=False)["rows"]
    assert [len(row["runs"]) for row in rows] == [2, 1]


class Scaled(nn.Module):
    """It learns nothing, and its `query` is only a helper."""

    def __init__(self, scale=2.0):
        super().__init__()
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float64))
        self.shift = nn.Parameter(torch.tensor(0.25), requires_grad=False)

    def query(self, heads, relations):
        return heads * relations * self.scale.float() + self.shift

    def forward(self, heads, relations, tails):
        return (self.query(heads, relations) * tails).sum(-1)


def test_a_module_of_constants_is_a_score_function_as_the_first_release_stored_it(tmp_path):
    flags = {"seed": 0, "progress": False, "rerank": False, "num_proc": 1, "valid": False}
    run, fact = tmp_path / "run", ("person_7", "lives_in", "city_7")
    plain = kgtrain.train("sample", score=Scaled().__call__, steps=6, output=run, **flags)
    assert kgtrain.load(run, score=Scaled()).score(fact) == plain.score(fact)
    again = kgtrain.train("sample", score=Scaled(), steps=6, **flags)
    assert np.array_equal(again.entity_vectors(), plain.entity_vectors())
    kgtrain.train("sample", score=Scaled(), init_from=run, steps=2, **flags)
    longer = kgtrain.train(resume=run, score=Scaled(), steps=8, progress=False)
    assert longer.score(fact) != plain.score(fact)
    with pytest.raises(KgtrainError, match="gives other scores"):
        kgtrain.load(run, score=Scaled(3.0))
