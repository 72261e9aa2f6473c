"""The link head's automatic recipe: the largest model that graph, time and memory allow."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from kgtrain.config import cost
from kgtrain.config.compatibility import against_disk
from kgtrain.config.cost import LEAST_VALID, RunFacts
from kgtrain.config.custom import CUSTOM, model_named
from kgtrain.config.options import (
    BatchSettings,
    ComputeSettings,
    LossSettings,
    ModelSettings,
    RerankSettings,
    TrainSettings,
    ValidationSettings,
)
from kgtrain.config.recipes import (
    LEAST_BATCHES,
    SEARCH_SHARE,
    WEIGHTS,
    Plan,
    Search,
    may_overlap,
    require_unchanged,
    sync_interval,
)
from kgtrain.config.settings import Settings
from kgtrain.core.score_models import BY_NAME, PRODUCTS
from kgtrain.heads.base import Values

Choices = dict[str, Any]
_SECONDS = 360  # for training and the reranker, unless even the smallest size needs more
_SHARE_OF_LIMIT = 0.6  # the rest of a time limit goes to trials, validation and the test
_TRIPLES_A_FLOAT = 32  # of a row. Beyond the least width, a graph with fewer gains nothing.
SHARE_OF_MEMORY = 0.8
_LEAST_BATCH = 125
_MODULE_PENALTY = 0.1  # of N3, where trials cannot choose it
_BY_RELATION, _MANY_TRIPLES = 4, 200_000  # a larger batch shares the work on its relations
_MOST_GPU_FACTOR, _GPU_UPDATES = 8, 4000
_WORKERS_SHARE = 0.35  # of the memory, where they would take it from a buffer
_SECONDS_A_WORKER = 10  # less work than this does not pay for starting one
_VALIDATIONS, _PATIENCE, _VALIDATION_SHARE, _VALID_SIZE = 12, 3, 0.08, 5000
_FEWEST_VALIDATIONS, _LEAST_VALID_SIZE = 4, 2000
_CANDIDATES = 2**16, 2**19  # the fewest and the most that a validation ranks
_LEAST_STEPS, _MOST_EPOCHS = 1500, 10_000
# (width, steps), from the best on. Narrow rows mislead less than a short training does.
_LADDER = (128, 1500), (64, 1500), (32, 1500), (32, 750), (32, 375)
_NEGATIVES, _EPOCHS = 125, (1.5, 20.0)
_LEAST_STEPS_FOR_TRIALS = 100  # of a run that has trials
_TRIAL_VALID_SIZE = 2000
_LEAST_RERANKED = 2000  # queries that a time limit must leave a reranker
_SHORT_RUN = 30  # seconds: the smallest trials are worth this much however short the run is
_FEW_EPOCHS, _SHORT_DECAY = 12, 0.8  # in so few, the last steps still have much to learn
_MOSTLY_LINKED = 2 / 3  # of the validation triples
_SMALL_BYTES = 2**30  # trials may hold this much, however small the tables of the run are
# A trial has sizes of its own. It takes the user's other settings, which say what is trained.
_SIZES = (
    "hidden_dim", "batch_size", "chunk_size", "neg_sample_size", "neg_deg_sample",
    "steps", "epochs", "eval_interval", "log_interval", "valid_size",
)  # fmt: skip


class Size(NamedTuple):
    width: int  # floats in a row
    negatives: int  # that are sampled
    epochs: float

    @property
    def chunk(self) -> int:
        """Its answers are candidates too, and cheap ones, since their rows are read anyway."""
        return max(self.negatives, 500) if self.negatives > _NEGATIVES else self.negatives


# From the cheapest on.
SIZES = [
    Size(32, 125, 2),
    Size(64, 125, 3),
    Size(128, 250, 3),
    Size(256, 250, 3),
    Size(256, 250, 6),
    Size(400, 250, 6),
    Size(400, 250, 10),
    Size(512, 500, 12),
    Size(512, 500, 20),
    Size(800, 500, 20),
    Size(1000, 500, 25),
    Size(1000, 1000, 40),
]
_LEAST = Size(256, 250, 6)  # only a time limit leads below it, unless the disk cannot be used


def plan(given: Values, facts: RunFacts, sizes: Sequence[Size] = SIZES) -> Plan:
    settings = choose(given, facts, sizes)
    return Plan(settings, *plan_search(settings, given, facts))


def plan_reranked(given: Values, facts: RunFacts) -> Plan:
    """With a reranker, unless the run is too brief for that to be worth its time."""
    if "rerank" not in given and given.get("valid", True) and facts.valid >= cost.LEAST_JUDGED:
        settings = (found := plan({**given, "rerank": True}, facts)).settings
        allowed = (settings.train.time_limit or math.inf) * cost.RERANK_SHARE
        least = cost.START_SECONDS + cost.reranker_seconds(settings, facts, _LEAST_RERANKED)
        if least <= allowed and not _is_brief(settings, facts):
            return found
    return plan(given, facts)


def _is_brief(settings: Settings, facts: RunFacts) -> bool:
    steps = settings.train.steps
    return steps < max(_EPOCHS[0] * settings.epoch_steps(facts.train), _LEAST_STEPS_FOR_TRIALS)


def defaults(given: Values, facts: RunFacts) -> Plan:
    """The other recipe: every setting's own default, of which `steps` is for each process."""
    steps = TrainSettings().steps * ComputeSettings.pick(given).num_proc
    settings = Settings.pick({"steps": steps, **given}).in_steps(facts.train)
    return Plan(settings if "buffer_rows" in given else cost.within_memory(settings, facts))


def choose(given: Values, facts: RunFacts, sizes: Sequence[Size] = SIZES) -> Settings:
    no_length = {key: value for key, value in given.items() if key not in ("steps", "epochs")}
    widest = max(_LEAST.width, facts.train // _TRIPLES_A_FLOAT, given.get("hidden_dim", 0))
    sizes = [size for size in sizes if size.width <= widest]
    for size in reversed(sizes):
        if given.get("time_limit"):
            settings = at_size(size, given, facts)
            # The limit will cut a greater length short, so that is no reason for narrower rows.
            runs, seconds = [settings, at_size(size, no_length, facts)], _allowed_seconds(settings)
        else:
            settings = at_size(size._replace(epochs=max(size.epochs, _LEAST.epochs)), given, facts)
            runs, seconds = [settings], _SECONDS if size > _LEAST else math.inf
            seconds -= cost.reranker_seconds(settings, facts) * settings.of(RerankSettings).rerank
        _, held = cost.table_bytes(settings, facts.entities, facts.relations)
        is_in_time = any(cost.run_seconds(run, facts) <= seconds for run in runs)
        fits = held <= facts.memory * SHARE_OF_MEMORY
        if "buffer_rows" in given or against_disk(settings):
            fits = fits or settings.is_on_disk
        else:  # the disk is better than rows that are too narrow, but not worth wider ones
            fits = size <= _LEAST or (fits and not settings.is_on_disk)
        if is_in_time and fits:
            break
    if given.get("time_limit"):  # more epochs fill it, and the clock cuts any that are too many
        epochs = min(_fitting_epochs(settings, facts), sizes[-1].epochs)
        return at_size(size._replace(epochs=max(size.epochs, epochs)), given, facts)
    return settings


def _allowed_seconds(settings: Settings) -> float:
    limit = settings.train.time_limit or math.inf
    limit *= 1 - cost.RERANK_SHARE * settings.of(RerankSettings).rerank
    return limit * _SHARE_OF_LIMIT / (1 + settings.validation.refit)


def _training_seconds(settings: Settings) -> float:
    """The most that a time limit can leave for the steps."""
    allowed = _allowed_seconds(settings)
    return max(allowed, allowed / _SHARE_OF_LIMIT - cost.START_SECONDS)


def _fitting_rounds(settings: Settings, facts: RunFacts) -> float:
    return _training_seconds(settings) / cost.step_seconds(settings, facts)


def _fitting_epochs(settings: Settings, facts: RunFacts) -> float:
    steps = _fitting_rounds(settings, facts) * settings.compute.num_proc
    return steps / settings.epoch_steps(facts.train)


def _likely_rounds(settings: Settings, facts: RunFacts) -> int:
    return math.ceil(min(settings.rounds, _fitting_rounds(settings, facts)))


def at_size(size: Size, given: Values, facts: RunFacts) -> Settings:
    """Where a buffer has few edges, it takes fewer workers, and then smaller batches."""
    fewer: Choices = {}
    while (settings := _as_given(size, {**given, **fewer}, facts)).is_on_disk:
        workers, batch = settings.compute.num_proc, settings.batch.batch_size
        shared, each = cost.host_bytes(settings, facts.entities, facts.relations, facts.train)
        ample = cost.least_buffer_rows(settings, facts.entities, facts.train / 2)
        if ample <= settings.memory.buffer_rows and shared + workers * each <= facts.memory:
            break
        if workers > 1 and "num_proc" not in given:
            fewer["num_proc"] = 2 * workers // 3
        elif batch > _LEAST_BATCH and not given.keys() & {"batch_size", "chunk_size"}:
            fewer = {"num_proc": workers, "batch_size": batch // 2}
        else:
            break
    return settings


def _as_given(size: Size, given: Values, facts: RunFacts) -> Settings:
    name = given.get("model_name", "ComplEx")
    asks_for_margins = given.get("pairwise") or given.get("neg_adversarial_sampling")
    softmax = given.get("loss_genre", "" if asks_for_margins else "Softmax") == "Softmax"
    family = _own if name == CUSTOM else _softmax if softmax and name in PRODUCTS else _margins
    family = _module if model_named(name).is_one_way else family
    values = {"model_name": name, "lr_decay": 1.0, **family(name, size, given, facts)}
    is_asked = any(given.get(name) for name in vars(ValidationSettings()))
    values |= {"test": facts.has_test, "valid": facts.valid >= (1 if is_asked else LEAST_VALID)}
    if "steps" not in given:
        batch = BatchSettings.pick({**values, **given}).triples
        # The ranks of a sharded run make one update of their steps.
        ranks = given.get("num_proc", 1) if given.get("sharded") else 1
        enough = min(_LEAST_STEPS * ranks * batch / (2 * facts.train), _MOST_EPOCHS)
        values["epochs"] = max(values["epochs"], enough)
    else:
        del values["epochs"]
    explicit = {key: value for key, value in given.items() if key != "epochs" or value}
    settings = Settings.pick(values | explicit).in_steps(facts.train)
    if "buffer_rows" not in given:
        settings = cost.within_memory(settings, facts)
    settings = settings.changed(num_proc=given.get("num_proc") or _workers(settings, facts))
    if "buffer_rows" not in given and settings.is_on_disk:  # in what those leave
        settings = own if (own := cost.within_memory(settings, facts)).is_on_disk else settings
    later = _pacing(settings, facts) | _validation(settings, given, facts)
    if family is _softmax and _fitting_epochs(settings, facts) <= _FEW_EPOCHS:
        later["lr_decay"] = _SHORT_DECAY
    return settings.changed(**{key: value for key, value in later.items() if key not in given})


def _softmax(name: str, size: Size, given: Values, facts: RunFacts) -> Choices:
    (width, negatives, epochs), score = size, model_named(name)
    has_matrices = score.has_matrices
    # More floats than twice the entities say nothing new, and RESCAL's relations have their square.
    width = min(width, 2 * _power_of_two(facts.entities), 128 if has_matrices else width)
    usual = _batch(facts) * (1 if has_matrices else _gpu_factor(size, given, facts))
    usual *= _BY_RELATION if score.weights_by_relation and facts.train >= _MANY_TRIPLES else 1
    batch = given.get("batch_size", max(given.get("chunk_size", 0), usual))
    is_whole = not 0 <= given.get("neg_sample_size", 2 * negatives) < facts.entities
    # A chunk's own answers are candidates too, so a chunk follows the number that is sampled.
    wanted = max(given.get("neg_sample_size") or size.chunk, SIZES[0].negatives)
    chunk = batch if is_whole else _divisor(batch, wanted)
    negatives = given.get("neg_sample_size", -1 if is_whole else negatives)
    is_lp = given.get("regularizer", "Lp" if "regularization_norm" in given else "") == "Lp"
    candidates = facts.entities if is_whole else negatives + chunk
    row_bytes = 4 * facts.entities * given.get("hidden_dim", width)
    return {
        "hidden_dim": width,
        "inverse_relations": True,
        "loss_genre": "Softmax",
        "gradient_samples": 8 * (candidates >= 250 and not ComputeSettings.pick(given).gpus),
        "regularizer": "Lp" if is_lp else score.regularizer,
        "regularization_coef": 2e-6 if is_lp else _penalty(facts),
        "batch_size": batch,
        "neg_sample_size": negatives,
        "chunk_size": chunk,
        "neg_deg_sample": not is_whole,
        "epochs": epochs,
        # Where memory is short, a second copy of the tables is better spent on wider rows.
        "optimizer": "Adagrad" if 3 * row_bytes < facts.memory else "RowAdagrad",
        "lr": score.softmax_lr,
        "init_size": 0.0 if "gamma" in given else 0.002,
    }


def _margins(name: str, size: Size, given: Values, facts: RunFacts) -> Choices:
    usual, gamma, lr, coefficient, others = BY_NAME[name].starting_point
    width = min(usual, size.width)
    # Rows start within (gamma + 2) / hidden_dim, and a step must keep its size beside them. A
    # product has no other use for gamma. A distance has, so there the rate gives way instead.
    narrowing = usual / max(1, given.get("hidden_dim", width))
    if name in PRODUCTS:
        gamma = (gamma + 2) / narrowing - 2
    else:
        lr *= narrowing
    batch = given.get("batch_size", max(1000, given.get("chunk_size", 0)))
    is_softmax = given.get("loss_genre") == "Softmax"
    return {
        "hidden_dim": width,
        "gamma": gamma,
        "double_ent": BY_NAME[name].has_angles,
        "double_rel": BY_NAME[name].is_scaled,
        "neg_adversarial_sampling": not (given.get("pairwise") or is_softmax),
        "regularization_coef": coefficient if given.get("regularizer", "Lp") == "Lp" else 0.01,
        "batch_size": batch,
        "neg_sample_size": 200,
        "epochs": size.epochs,
        "lr": lr,
        **others,
    }


def _module(name: str, size: Size, given: Values, facts: RunFacts) -> Choices:
    """A softmax as for a product, with dropout."""
    score, values = model_named(name), _softmax(name, size, given, facts)
    asks_for_margins = given.get("pairwise") or given.get("neg_adversarial_sampling")
    genre = given.get("loss_genre", "Logistic" if asks_for_margins else "Softmax")
    if genre != "Softmax":
        values |= {"neg_sample_size": _NEGATIVES, "chunk_size": 0, "neg_deg_sample": False}
    is_lp = given.get("regularizer", values["regularizer"]) == "Lp"
    usual, _, lr, _, others = score.starting_point
    width = given.get("hidden_dim", min(values["hidden_dim"], usual))
    return values | {
        "hidden_dim": width,
        "loss_genre": genre,
        "gradient_samples": values["gradient_samples"] * (score.is_product and genre == "Softmax"),
        "regularization_coef": 0.0 if is_lp else _MODULE_PENALTY,
        "lr": lr,
        "init_size": 0.0 if "gamma" in given else 0.02 if score.module else 0.1,
        **others,
        # Narrow rows have no floats to spare.
        "dropout": others.get("dropout", 0.0) * min(max(width / usual, 0), 1),
    }


def _own(name: str, size: Size, given: Values, facts: RunFacts) -> Choices:
    """A softmax needs no margin, and Adagrad by coordinate no scale, so they suit any score."""
    asks_for_margins = given.get("pairwise") or given.get("neg_adversarial_sampling")
    return {
        "hidden_dim": min(size.width, model_named(name).starting_point.hidden_dim),
        "loss_genre": "Logistic" if asks_for_margins else "Softmax",
        "batch_size": max(_batch(facts), given.get("chunk_size", 0)),
        "neg_sample_size": 50,
        "epochs": size.epochs,
        "optimizer": "Adagrad",
        "lr": model_named(name).starting_point.lr,
        "init_size": 0.0 if "gamma" in given else 0.1,
    }


def _power_of_two(count: float) -> int:
    return 2 ** max(4, math.ceil(math.log2(count)))


def _divisor(batch: int, wanted: int) -> int:
    """A chunk of about the wanted size, for which the batch need not be rounded up."""
    return batch // next(n for n in range(max(1, batch // wanted), 0, -1) if not batch % n)


def _batch(facts: RunFacts) -> int:
    return 1000 if facts.train >= 50_000 else 500 if facts.train >= 10_000 else 250


def _gpu_factor(size: Size, given: Values, facts: RunFacts) -> int:
    """A GPU needs a larger batch to be busy. It doubles while the run keeps enough updates."""
    compute, factor = ComputeSettings.pick(given), 1
    if not compute.gpus or "steps" in given or given.get("neg_sample_size", 0) < 0:
        return factor
    ranks = compute.num_proc if given.get("sharded") else 1
    updates = 2 * facts.train * (given.get("epochs") or size.epochs) / (ranks * _batch(facts))
    # Shards have more to do in each round, whatever its size.
    while factor < _MOST_GPU_FACTOR * min(ranks, 2) and updates >= 2 * factor * _GPU_UPDATES:
        factor *= 2
    return factor


def _penalty(facts: RunFacts) -> float:
    """Where trials cannot choose it. A graph too large for them has no time to overfit.

    Where held-out facts link the same pairs as training does, it pays to learn those by heart.
    """
    return 0.02 if facts.train < 10**6 and facts.linked < _MOSTLY_LINKED else 0.005


def _workers(settings: Settings, facts: RunFacts) -> int:
    shared, each = cost.host_bytes(settings, facts.entities, facts.relations, facts.train)
    spare = _WORKERS_SHARE * facts.memory if settings.is_on_disk else 0.95 * facts.memory - shared
    limits = (
        facts.cores // settings.compute.num_thread,
        cost.run_seconds(settings, facts) / _SECONDS_A_WORKER,
        math.inf if _training_seconds(settings) >= _SECONDS_A_WORKER else 1,
        facts.train / (LEAST_BATCHES * settings.batch.triples),
        spare / each,
    )
    return max(1, int(min(limits)))


def _pacing(settings: Settings, facts: RunFacts) -> Choices:
    rounds = _likely_rounds(settings, facts)
    values = {"log_interval": max(1, rounds // _VALIDATIONS)}
    if settings.compute.num_proc > 1 and not settings.shards.sharded:
        values["force_sync_interval"] = sync_interval(rounds)
    elif not facts.is_seeded and may_overlap(settings, facts.train):
        values["async_update"] = True
    return values


def _validation(settings: Settings, given: Values, facts: RunFacts) -> Choices:
    """As many triples and candidates as a small share of the run's time pays for."""
    if not settings.validation.valid:
        return {}
    rounds = _likely_rounds(settings, facts)
    steps = rounds * settings.compute.num_proc
    seconds = steps * cost.step_seconds(settings, facts) * _VALIDATION_SHARE
    pairs = seconds / _VALIDATIONS / cost.ranking_seconds(settings, facts)
    size = min(_VALID_SIZE, max(_LEAST_VALID_SIZE, int(pairs / facts.entities) // 500 * 500))
    fewest, most = _CANDIDATES
    candidates = min(max(_power_of_two(1 + pairs / max(1, min(size, facts.valid))), fewest), most)
    # Under a time limit they take their time from the steps, so they get half of their share.
    spared = _training_seconds(settings) * settings.compute.num_proc * _VALIDATION_SHARE / 2
    each = max(min(size, facts.valid), 1) * min(candidates, facts.entities)
    count = spared / (each * cost.ranking_seconds(settings, facts))
    count = int(min(max(count, _FEWEST_VALIDATIONS), _VALIDATIONS))
    interval, decides = max(1, math.ceil(rounds / count)), facts.valid >= LEAST_VALID
    # Validating more often must not end the run sooner.
    patience = _PATIENCE * math.ceil(interval / given.get("eval_interval", interval))
    return {
        "eval_interval": interval,
        "valid_size": size if size < facts.valid else 0,
        "neg_sample_size_valid": candidates if candidates < facts.entities else 0,
        # Each copy of a table on disk is slow, and so large a graph has no time to overfit.
        "keep_best": decides and not settings.is_on_disk,
        "patience": patience * decides,
    }


def chosen() -> set[str]:
    """The settings whose default depends on the recipe."""
    facts, valid = RunFacts(), Settings.pick({"valid": True})
    softmax, margins = (family("ComplEx", SIZES[0], {}, facts) for family in (_softmax, _margins))
    return {
        *("model_name", "lr_decay", "test", "valid", "steps", "num_proc", "force_sync_interval"),
        *("normalize_weights", "rerank", "buffer_rows", "async_update"),
        *("dropout", "module_lr", "adversarial_temperature"),
        *(*_pacing(valid, facts), *_validation(valid, {}, facts)),
    } | {*softmax, *margins}


def inherited(model: ModelSettings, trained_with: Values, given: Values) -> Choices:
    """The settings that an earlier model passes on."""
    own = {name: value for name, value in model.stored().items() if name != "objective"}
    require_unchanged(own, given)
    earlier = Settings.pick({**trained_with, **model.stored()}).flat()
    names = [*vars(LossSettings()), *vars(BatchSettings()), "optimizer", "dropout"]
    names.remove("has_edge_importance")  # which describes the data
    is_weighted = earlier["has_edge_importance"] and given.get("has_edge_importance")
    if not (is_weighted and "normalize_weights" in trained_with):
        names.remove("normalize_weights")
    if given.get("loss_genre", earlier["loss_genre"]) != earlier["loss_genre"]:
        return own  # the rest was chosen to suit the earlier loss
    if "batch_size" in given:
        names.remove("chunk_size")
    return own | {name: earlier[name] for name in names}


def plan_search(settings: Settings, given: Values, facts: RunFacts) -> tuple[Search | None, str]:
    """The largest trials that pay. Where a weight is left open without any, the text says why."""
    if "regularization_coef" in given or settings.loss.regularizer == "Lp":
        return None, ""
    if not (settings.validation.valid and facts.valid >= LEAST_VALID):
        return None, "there is no validation to judge them by"
    if _is_brief(settings, facts):
        return None, "the run is too short to overfit"
    trials = [_trial(settings, given, facts, *size) for size in _LADDER]
    workers = min(settings.compute.num_proc, len(WEIGHTS))
    _, held = cost.table_bytes(trials[0], facts.entities, facts.relations)
    _, own = cost.table_bytes(settings, facts.entities, facts.relations)
    is_small = workers * held <= max(own, _SMALL_BYTES)
    needed = workers * (held + cost.PROCESS_BYTES) + cost.edge_bytes(settings) * facts.train
    if not is_small or needed > facts.memory * SHARE_OF_MEMORY:
        return None, "they would take too much memory"
    share = (settings.train.time_limit or math.inf) * SEARCH_SHARE
    allowed = (share - cost.START_SECONDS * (workers > 1)) / 2
    for trial in trials:
        worth = max(cost.run_seconds(settings, facts), _SHORT_RUN * (trial is trials[-1]))
        seconds = math.ceil(len(WEIGHTS) / workers) * cost.run_seconds(trial, facts)
        if seconds <= min(worth, allowed):
            return Search(trial, settings.model.entity_dim / trial.model.entity_dim), ""
    cause = "much of --time_limit" if allowed < worth else "long beside the run"
    return None, f"they would take too {cause}"


def _trial(settings: Settings, given: Values, facts: RunFacts, width: int, steps: int) -> Settings:
    """It has no more epochs than the run: a longer training wants a greater weight."""
    epochs = settings.train.steps / settings.epoch_steps(facts.train)
    kept = {name: value for name, value in given.items() if name not in _SIZES}
    size = Size(min(width, settings.model.hidden_dim), _NEGATIVES, epochs=0)
    own = {"num_proc": 1, "hidden_dim": size.width, "buffer_rows": 0}
    trial = at_size(size, kept | own, facts)
    fewest, most = (trial.epoch_steps(facts.train) * min(each, epochs) for each in _EPOCHS)
    steps = math.ceil(max(min(steps, most), fewest))
    once = {"steps": steps, "eval_interval": steps, "valid_size": _TRIAL_VALID_SIZE}
    alone = {"test": False, "refit": False, "time_limit": 0.0, "diagnostics": False}
    return trial.changed(**once, **alone, keep_best=True)
