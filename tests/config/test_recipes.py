"""The automatic recipe, and its trials."""

import math
import shutil
from dataclasses import replace
from itertools import chain, cycle, repeat
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import kgtrain
from kgtrain.config import cost
from kgtrain.config.cost import RunFacts
from kgtrain.config.recipes import SEARCH_SHARE, WEIGHTS, Search, resolve
from kgtrain.config.settings import Settings
from kgtrain.core.score_models import MODEL_NAMES
from kgtrain.data.known import linked_share
from kgtrain.data.sample import sample_graph
from tests.support import contents, events, named, random_triples, saved_settings, write_splits

MIDDLING = RunFacts(20_000, 300, 400_000, 20_000, cores=2, memory=2**33)
HUGE = RunFacts(10**7, 1000, 10**8, 10**6, cores=16, memory=2**35)


def sizes(most):
    return st.floats(0, math.log(most)).map(lambda power: int(math.exp(power)))


FACTS = st.builds(
    RunFacts,
    entities=sizes(10**8),
    relations=sizes(10**4),
    train=sizes(10**9),
    valid=sizes(10**6).map(lambda count: count - 1),
    cores=sizes(128),
    memory=sizes(2**40),
)
WISHES = st.fixed_dictionaries(
    {},
    optional={
        "model_name": st.sampled_from(MODEL_NAMES),
        "hidden_dim": sizes(1000).map(lambda quarter: 4 * quarter),
        "batch_size": sizes(10**5),
        "neg_sample_size": sizes(10**5),
        "loss_genre": st.sampled_from(["Softmax", "Hinge"]),
        "steps": sizes(10**7),
        "time_limit": st.floats(0.01, 1e5),
        "lr": st.floats(0, 1),
        "num_proc": sizes(64),
        "valid": st.booleans(),
        "patience": st.integers(0, 9),
        "regularization_coef": st.floats(0, 1),
    },
)


@given(WISHES, FACTS)
def test_whatever_the_user_sets_wins_on_any_graph(wishes, facts):
    if wishes.get("model_name") in ("TuckER", "ConvE"):  # which refuse these, and say why
        assume(wishes.get("lr") != 0 and wishes.get("batch_size") != 1)
    plan = resolve("auto", wishes, facts)
    assert plan.settings.flat().items() >= wishes.items()
    assert "num_proc" in wishes or plan.settings.compute.num_proc <= facts.cores
    assert not (plan.search and "regularization_coef" in wishes)


@given(sizes(10**5))
def test_the_recipes_chunks_leave_the_users_batch_as_it_is(batch):
    assert resolve("auto", {"batch_size": batch}, MIDDLING).settings.batch.triples == batch


def test_ten_million_entities_fit_in_memory_and_are_validated_on_a_sample():
    settings = resolve("auto", {}, HUGE).settings
    _, held = cost.table_bytes(settings, HUGE.entities, HUGE.relations)
    assert held < HUGE.memory and settings.model.hidden_dim >= 128
    assert settings.compute.num_proc == 16 and 0 < settings.batch.neg_sample_size <= 1000
    validation = settings.validation
    assert 1000 <= validation.valid_size <= 5000 and 0 < validation.neg_sample_size_valid <= 10**6
    assert settings.train.steps * settings.batch.triples >= 2 * HUGE.train


@pytest.mark.parametrize("limit", [30, 60, 300, 3000])
def test_a_time_limit_is_planned_for(limit):
    plan = resolve("auto", {"time_limit": limit}, MIDDLING)
    assert cost.run_seconds(plan.settings, MIDDLING) < limit
    if plan.search:
        assert 2 * cost.run_seconds(plan.search.trial, MIDDLING) < SEARCH_SHARE * limit


@pytest.mark.parametrize("limit", [30, 45, 60, 120])
def test_a_short_time_limit_is_filled_by_every_core(limit):
    settings = resolve("auto", {"time_limit": limit}, MIDDLING).settings
    assert cost.run_seconds(settings, MIDDLING) > 0.8 * limit
    assert settings.compute.num_proc == MIDDLING.cores


def test_only_a_time_limit_of_few_epochs_keeps_some_of_the_rate():
    def decay(**wishes):
        return resolve("auto", wishes, MIDDLING).settings.train.lr_decay

    assert (decay(time_limit=30), decay(time_limit=300), decay(epochs=3)) == (0.8, 1, 1)


def test_a_time_limit_that_is_never_reached_changes_nothing_else():
    wishes = {"epochs": 6, "hidden_dim": 256, "neg_sample_size": 250, "seed": 0}
    free = resolve("auto", wishes, MIDDLING).settings
    limited = resolve("auto", wishes | {"time_limit": 3600}, MIDDLING).settings
    assert limited.changed(time_limit=0.0) == free


def test_asking_for_the_width_that_the_recipe_chooses_changes_nothing():
    facts = replace(MIDDLING, train=12_000)
    usual = resolve("auto", {"seed": 0}, facts).settings
    assert resolve("auto", {"seed": 0, "hidden_dim": 256}, facts).settings == usual


def test_without_trials_the_penalty_is_low_where_held_out_pairs_are_known(cli):
    train = random_triples(3000, 400, 3)
    reversed_facts = train[:200, ::-1] + np.array([0, 1, 0])
    for valid, weight in (reversed_facts, 0.005), (random_triples(200, 400, 3, seed=1), 0.02):
        write_splits(Path("graph"), train=train, valid=valid)
        cli("kgtrain train graph --output run --overwrite --steps 2")
        assert saved_settings("run")["regularization_coef"] == weight


@given(st.integers(0, 300), st.integers(0, 300), st.integers(1, 40))
def test_the_share_of_linked_pairs_is_the_plain_count(count, known, entities):
    triples, known = random_triples(count, entities, 2), random_triples(known, entities, 2, seed=1)
    pairs = {frozenset((head, tail)) for head, _, tail in known.tolist()}
    found = [frozenset((head, tail)) in pairs for head, _, tail in triples.tolist()]
    assert linked_share(triples, known) == sum(found) / max(len(found), 1)


def test_few_triples_get_narrow_rows():
    def width(train):
        return resolve("auto", {}, replace(MIDDLING, train=train)).settings.model.hidden_dim

    assert [width(train) for train in (1000, 8000, 20_000, 40_000)] == [256, 256, 512, 1000]


@pytest.mark.parametrize("facts", [MIDDLING, replace(MIDDLING, cores=64), HUGE])
@pytest.mark.parametrize(("negatives", "chunk"), [(10, 125), (250, 250), (500, 500), (4000, 1000)])
def test_a_chunk_follows_the_users_negatives(facts, negatives, chunk):
    assert resolve("auto", {"neg_sample_size": negatives}, facts).settings.batch.chunk == chunk


def test_a_length_beyond_the_time_limit_is_planned_as_what_fits():
    usual = resolve("auto", {"time_limit": 300}, MIDDLING).settings
    long = resolve("auto", {"time_limit": 300, "steps": 10**8}, MIDDLING).settings
    assert long.model == usual.model
    seconds = long.validation.eval_interval * cost.step_seconds(long, MIDDLING)
    assert round(300 / seconds) == 6  # validations: half of the twelve that a free run has


def test_a_short_time_limit_is_not_spent_on_starting_workers():
    plan = resolve("auto", {"time_limit": 10, "steps": 10**6}, MIDDLING)
    assert plan.settings.compute.num_proc == 1 and not plan.search


@pytest.mark.parametrize("interval", [1, 7, 100, 10**6])
def test_validating_more_often_does_not_end_a_run_sooner(interval):
    usual = resolve("auto", {}, MIDDLING).settings.validation
    patience = resolve("auto", {"eval_interval": interval}, MIDDLING).settings.validation.patience
    assert patience >= 3 and patience * interval >= usual.patience * usual.eval_interval


def test_less_time_means_a_narrower_model_and_less_memory_only_without_the_disk():
    def width(facts, **wishes):
        return resolve("auto", wishes, facts).settings.model.hidden_dim

    assert width(MIDDLING, time_limit=30) < width(MIDDLING) <= width(MIDDLING, time_limit=3000)
    short = replace(HUGE, memory=2**33)
    assert width(short, buffer_rows=0) < width(short) == width(HUGE) == 256


@pytest.mark.parametrize("recipe", ["auto", "dglke"])
@given(memory=st.integers(2 * 10**9, 10**11))
def test_tables_go_to_disk_only_if_they_must_and_then_use_the_memory(recipe, memory):
    settings = resolve(recipe, {}, replace(HUGE, memory=memory)).settings
    shared, each = cost.host_bytes(settings, HUGE.entities, HUGE.relations, HUGE.train)
    assert settings.model.hidden_dim >= 256 and shared + each * settings.compute.num_proc <= memory
    if settings.is_on_disk:
        assert shared + each * settings.compute.num_proc > 0.85 * memory
        assert memory < 2 * 4 * HUGE.entities * settings.model.hidden_dim


@pytest.mark.parametrize(
    ("edges", "is_alone", "batch"),
    [(10**8, False, 1000), (600_000, True, 1000), (200_000, True, 250)],
)
def test_a_buffer_with_few_edges_gets_fewer_workers_and_then_smaller_batches(
    edges, is_alone, batch
):
    facts = replace(HUGE, train=edges, valid=1000)
    settings = resolve("auto", {"buffer_rows": 10**6}, facts).settings
    assert (settings.compute.num_proc == 1, settings.triples) == (is_alone, batch)
    assert cost.least_buffer_rows(settings, facts.entities, edges / 2) <= 10**6


@pytest.mark.parametrize(
    "wish", [{"sharded": True}, {"diagnostics": True}, {"variance_reduction": "scsg"}], ids=str
)
def test_what_cannot_be_on_disk_gets_narrower_rows(wish):
    settings = resolve("auto", wish, replace(HUGE, memory=2**33)).settings
    assert not settings.is_on_disk and settings.model.hidden_dim < 256


@pytest.mark.parametrize(
    "wishes",
    [{"steps": 100}, {"valid": False}, {"model_name": "RotatE"}, {"time_limit": 10}],
    ids=str,
)
def test_trials_are_left_out_where_they_cannot_pay(wishes):
    assert resolve("auto", {}, MIDDLING).search and not resolve("auto", wishes, MIDDLING).search


@given(st.floats(0.0065, 0.055))
def test_the_top_of_a_parabola_is_found_between_the_trials(top):
    scores = [100 - math.log(weight / top) ** 2 for weight in WEIGHTS]
    chosen = Search(Settings.pick({}), 1).choose(scores)
    assert chosen == {"regularization_coef": pytest.approx(top, rel=0.06)}


@pytest.mark.parametrize(
    ("scores", "widening", "weight"),
    [
        ([1, 2, 3, 4], 64, 0.11),
        ([4, 3, 2, 1], 1, 0.003),
        ([1, 1, 1, 1], 1, 0.003),
        ([1, 2, 1, 1], 64, 0.02),
        ([1, 2, 0, 0], 1, None),
    ],
)
def test_a_choice_stays_within_what_was_tried(scores, widening, weight):
    assert Search(Settings.pick({}), widening).choose(scores).get("regularization_coef") == weight


@pytest.fixture
def graph(tmp_path):
    train, valid, test = np.split(random_triples(900, 40, 3), [600, 750])
    return write_splits(tmp_path / "graph", train=train, valid=valid, test=test)


def test_trials_choose_the_penalty_and_the_saved_settings_repeat_the_run(cli, graph):
    said = cli("kgtrain train graph --output first --hidden_dim 8 --num_proc 1").err
    (chosen,), saved = events("first", "chosen"), saved_settings("first")
    tried = tuple(event["values"]["regularization_coef"] for event in events("first", "tried"))
    assert tried == WEIGHTS
    assert chosen["values"] == {"regularization_coef": saved["regularization_coef"]}
    assert f"chose --regularization_coef {saved['regularization_coef']}" in said
    assert f"--steps {saved['steps']}" in said and "has no effect" not in said

    cli("kgtrain train graph --output again --config first/settings.toml")
    assert contents("first/model") == contents("again/model") and not events("again", "tried")


def test_workers_share_the_trials_out_and_get_the_same_scores(cli, graph):
    scores = []
    for workers in (1, 2):
        cli(f"kgtrain train graph --output {workers} --hidden_dim 8 --seed 0 --num_proc {workers}")
        scores.append(sorted(event["metrics"]["MRR"] for event in events(str(workers), "tried")))
    assert scores[0] == scores[1] and len(scores[0]) == len(WEIGHTS)
    assert events("1", "chosen") == events("2", "chosen")


def test_neither_the_name_nor_the_test_split_bears_on_the_model(cli, graph):
    shutil.copytree(graph, "FB15k-237")
    write_splits(Path("FB15k-237"), test=random_triples(2000, 40, 3, seed=1))
    for data, run in [("graph", "a"), ("./FB15k-237", "b")]:
        cli(f"kgtrain train {data} --output {run} --hidden_dim 8 --seed 0 --num_proc 1")
    assert saved_settings("a") == saved_settings("b")
    assert events("a", "kept") == events("b", "kept")
    assert np.array_equal(np.load("a/model/entities.npy"), np.load("b/model/entities.npy"))


def test_with_no_flags_a_real_graph_gets_a_good_model(cli, shared):
    printed = cli(f"kgtrain train {shared}/data/umls --output run --seed 0").out
    assert float(printed.split()[1]) > 0.93


SPARSE = RunFacts(entities=12_000, relations=200, train=37_000, valid=2000, cores=2)


@pytest.mark.parametrize(
    "wishes", [{"hidden_dim": 128, "epochs": 15}, {"epochs": 3}, {"time_limit": 30}], ids=str
)
def test_a_short_run_has_trials_no_longer_than_itself(wishes):
    plan = resolve("auto", wishes, SPARSE)
    trial, run = (each.train.steps * each.triples for each in (plan.search.trial, plan.settings))
    assert trial <= run + plan.settings.triples


def test_a_run_says_why_it_has_no_trials(cli, graph):
    assert "since the run is too short" in cli("kgtrain train graph --output a --steps 2").err
    assert "trials" not in cli("kgtrain train graph --output b --steps 2 -rc 0.1").err


def weighted(weights):
    rows = zip(named(sample_graph()), weights, strict=False)
    return [(*fact, weight) for fact, weight in rows]


WEIGHTED = {"weight_column": 3, "hidden_dim": 32, "steps": 300, "seed": 0, "progress": False}


@pytest.mark.parametrize("weight", [1e-6, 0.01, 300.0])
def test_equal_weights_give_the_unweighted_model(cli, weight):
    given = WEIGHTED | {"steps": 20}
    plain = kgtrain.train(named(sample_graph()), output="plain", **given | {"weight_column": None})
    data = weighted(repeat(weight))
    for more in ({}, {"config": "plain/settings.toml"}):
        assert (
            kgtrain.train(data, **given | more).entity_vectors() == plain.entity_vectors()
        ).all()


@pytest.mark.parametrize("every", [10**6, 60])
def test_huge_weights_do_not_ruin_the_rest(every):
    exact = {"neg_sample_size": -1, "gradient_samples": 0, "regularization_coef": 0.01}
    given, test = WEIGHTED | exact | {"steps": 600, "valid": False}, named(sample_graph(), "test")
    even, uneven = (
        kgtrain.train(weighted(chain([1.0] * 900, cycle([large] + [1.0] * every))), **given)
        for large in (1.0, 1e12)
    )
    assert uneven.evaluate(test)["MRR"] > 0.9 * even.evaluate(test)["MRR"] > 0.6


def test_weights_keep_their_ratios_and_dglkes_recipe_their_size(cli):
    def first_loss(weights, **more):
        kgtrain.train(weighted(weights), output="run", overwrite=True, **given | more)
        return events("run", "interval")[0]["losses"]["loss"]

    given = WEIGHTED | {"steps": 1, "log_interval": 1, "valid": False}
    assert first_loss(repeat(0.01), recipe="dglke") == pytest.approx(
        first_loss(repeat(1), recipe="dglke") / 100, rel=1e-4
    )
    assert first_loss(cycle([0.01, 0.99])) == pytest.approx(
        first_loss(cycle([0.02, 1.98]), normalize_weights=False), rel=1e-4
    )
