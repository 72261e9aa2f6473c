"""`kgtrain tune`: Optuna chooses settings, which workers try on the validation split."""

import json
import math
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from kgtrain.config import cost
from kgtrain.config.compatibility import unused_flags
from kgtrain.config.cost import LEAST_VALID
from kgtrain.config.reading import Reading, Weights
from kgtrain.config.recipes import Plan, resolve
from kgtrain.config.settings import Settings
from kgtrain.config.space import Range, Space, combinations, default_space, nearest_in
from kgtrain.core import atomic, files
from kgtrain.core.errors import KgtrainError, log, require, warn
from kgtrain.core.files import METRICS, MODEL_FOLDER
from kgtrain.data.graph import Graph, with_normalized_weights
from kgtrain.data.holdout import with_held_out
from kgtrain.data.loading import load_data
from kgtrain.distributed import events
from kgtrain.distributed.events import Event, TrialEnded, TrialValidated
from kgtrain.distributed.supervisor import run_job
from kgtrain.inference.model import StoredModel
from kgtrain.inference.model_folder import copy_model, find_model, load_model, open_arrays
from kgtrain.inference.scope import Scope
from kgtrain.training.planning import facts_of, with_validation
from kgtrain.training.progress import as_flags
from kgtrain.training.reranking import add_reranker
from kgtrain.training.run_folder import RunFolder
from kgtrain.training.shared_graph import SharedGraph
from kgtrain.training.trials import TuningJob
from kgtrain.training.workers import SharedWorkers

STUDY, _NAME = "study.db", "kgtrain"
_LEAST_TRIALS = 4  # that each worker should have time for
_STARTUP_TRIALS, _PRUNING_TRIALS = 6, 3  # that are drawn at random, and that end before any is cut
_VALIDATIONS, _SAFE_VALIDATIONS = 8, 3  # of a trial, and those by which it cannot be pruned
_SHARE_FOR_RERANKER, _SHARE_OF_MEMORY = 0.2, 0.8
_MOST_FAULTS = 30  # in a row


@dataclass(frozen=True)
class TuneRequest:
    data: Any
    reading: Reading
    flags: Mapping[str, Any]  # the settings that are held fixed
    output: Path
    time_limit: float
    trials: int | None
    space: Space | None
    overwrite: bool


def _optuna() -> Any:
    try:
        import optuna
    except ImportError:
        raise KgtrainError("tune needs Optuna: pip install 'kgtrain[tune]'") from None
    return optuna


@contextmanager
def tuned(request: TuneRequest, began: float) -> Iterator["Tuner"]:
    """The folder stays locked in here."""
    optuna, limit, path = _optuna(), request.time_limit, request.output
    require(type(limit) in (int, float) and 0 < limit < math.inf, "--time_limit must be above 0")
    count = request.trials
    require(count is None or (type(count) is int and count > 0), "--trials must be 1 or more")
    for name in request.flags.keys() & (request.space or {}).keys():
        raise KgtrainError(f"{name} is both held fixed and in the space: drop one")
    require(not (path / METRICS).exists(), f"{path} holds a training run: choose another --output")
    verbosity = optuna.logging.get_verbosity()
    with closing(RunFolder(path, overwrite=(path / STUDY).exists())) as folder:
        folder.check_free()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            with warnings.catch_warnings(), closing(Tuner(request, folder, began)) as tuner:
                warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
                yield tuner
        finally:
            optuna.logging.set_verbosity(verbosity)


class Tuner:
    """Only its process writes to the folder, and to the study there."""

    def __init__(self, request: TuneRequest, folder: RunFolder, began: float) -> None:
        self._request, self._folder, self._end = request, folder, began + request.time_limit
        self._given = {k: v for k, v in request.flags.items() if k not in ("num_proc", "rerank")}
        draft = resolve("auto", request.flags).settings  # checks them before the data is read
        draft.model.check_function()
        self._sample_scores = draft.model.sample_scores()
        weights = Weights.READ if draft.loss.has_edge_importance else Weights.REFUSED
        whole = load_data(request.data, request.reading, weights)
        self._test = {name: own for name, own in whole.splits.items() if name == "test"}
        graph = replace(whole, splits={k: v for k, v in whole.splits.items() if k != "test"})
        scope = Scope.of(graph, draft.eval, None)
        if not len(graph.splits.get("valid", ())):
            graph = with_validation(graph, scope)
        self._graph = replace(with_held_out(graph), texts={}, false_triples={})
        self._facts = facts_of(self._graph, draft, request.flags.get("valid_size", 0))
        require(
            self._facts.valid >= LEAST_VALID,
            f"tune judges by {LEAST_VALID} validation triples or more, and has {self._facts.valid}",
        )
        self._running: dict[int, tuple[Any, Settings]] = {}
        self._started = self._faults = 0
        self._storage: Any = None
        self.study: Any = None
        self.space: Space = {}

    def close(self) -> None:
        if self._storage:
            self._storage.remove_session()
            self._storage.engine.dispose()

    def run(self) -> None:
        graph, facts = self._graph, self._facts
        self._open_study()
        self._workers = self._request.flags.get("num_proc") or facts.cores
        recipe = self._planned({}, self._saved("sizes", self._sizes))
        self._workers = min(self._workers, self._request.trials or self._workers)
        self._workers = max(
            1, min(self._workers, int(facts.memory // self._bytes(recipe.settings)))
        )
        if recipe.settings.loss.normalize_weights:
            graph = with_normalized_weights(graph)
        # A setting that has no effect in the first trial may have one beside another choice.
        first = nearest_in(self._request.space or {}, recipe.settings.flat())
        are_numbers = all(type(value) in (int, float) for value in first.values())
        warn(unused_flags(recipe.settings, self._given | (first if are_numbers else {})))
        self._chosen = self._saved("chosen", lambda: self._choose(recipe, graph))
        self._recipe = self._settings({})
        found = default_space(self._recipe).items()
        self.space = self._request.space or {k: v for k, v in found if k not in self._given}
        require(bool(self.space), "the flags leave nothing to search: drop some, or give --space")
        log.info(f"Trying values of {', '.join(self.space)}, {self._workers} at a time.")
        spared = cost.START_SECONDS + cost.reranker_seconds(
            self._recipe, replace(facts, has_test=False)
        )
        spared = min(spared, _SHARE_FOR_RERANKER * self._request.time_limit) * self._reranks
        with tempfile.TemporaryDirectory(prefix="kgtrain-") as scratch:
            shared, custom = SharedGraph.of(graph, self._recipe), self._recipe.model.custom
            self._job = TuningJob(shared, custom, Path(scratch), self._end - spared)
            run_job(self._job, self._workers, self._recipe.compute.hang_timeout, self._hear)
        require(bool(self.finished), "no trial has finished: give a longer --time_limit")
        if self._reranks and (model := load_model(self._folder.path)).reranker is None:
            settings = Settings.pick({**model.trained_with, "custom": custom, "test": False})
            add_reranker(self._folder.path, settings, None, self._end, self._hear)

    @property
    def _reranks(self) -> bool:
        return self._request.flags.get("rerank", True)

    @property
    def finished(self) -> list[Any]:
        return self.study.get_trials(False, [_optuna().trial.TrialState.COMPLETE])

    def _open_study(self) -> None:
        optuna, request, path = _optuna(), self._request, self._folder.path / STUDY
        with files.writing(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
        self._folder.claim()
        if request.overwrite and path.exists():  # its model stays until a trial replaces that
            log.info(f"The earlier search's trials are kept in {atomic.keep_backup(path)}")
            path.unlink()
        asked = {
            "data": [self._graph.fingerprints(), len(self._graph.entities)],
            "flags": {name: own for name, own in self._given.items() if name != "custom"},
            "--space": request.space,
            "score": [f"{score:.3g}" for score in self._sample_scores],
        }
        try:
            self._storage = optuna.storages.RDBStorage(f"sqlite:///{_quoted(path)}")
            self.study = optuna.create_study(
                storage=self._storage, study_name=_NAME, direction="maximize", load_if_exists=True
            )
        except Exception as error:  # of SQLite, SQLAlchemy or Optuna
            raise KgtrainError(
                f"cannot use {path}, which --overwrite would replace: {error}"
            ) from error
        for name, value in json.loads(json.dumps(asked)).items():
            if (saved := self._saved(name, lambda value=value: value)) != value:
                then = f" ({as_flags(saved) or 'none':.300})" if name == "flags" else ""
                raise KgtrainError(
                    f"the search in {path.parent} began with other {name}{then}: give those to go "
                    "on with it, choose another --output, or add --overwrite"
                )
        seed = self._saved("seed", lambda: resolve("auto", self._given).settings.compute.seed)
        self._given["seed"] = seed
        for killed in self.study.get_trials(False, [optuna.trial.TrialState.RUNNING]):
            self.study.tell(killed.number, state=optuna.trial.TrialState.FAIL)
        self.study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=_STARTUP_TRIALS,
            seed=(seed + len(self.study.trials)) % 2**32,
            multivariate=True,
            constant_liar=True,
        )
        self.study.pruner = optuna.pruners.MedianPruner(_PRUNING_TRIALS, _SAFE_VALIDATIONS)
        if count := len(self.finished):
            require(
                bool(find_model(path.parent)), f"{path.parent} has lost its model: add --overwrite"
            )
            log.info(f"Going on from {count:,} finished trials.")

    def _saved(self, name: str, make: Any) -> Any:
        """It is made once, so that a search which is resumed stays the same search."""
        if name not in self.study.user_attrs:
            self.study.set_user_attr(name, make())
        return self.study.user_attrs[name]

    def _planned(self, values: Mapping[str, Any], sizes: Mapping[str, Any]) -> Plan:
        """The recipe completes a trial's values, as it does a user's flags."""
        values = {**self._given, **values}
        sizes = {k: v for k, v in sizes.items() if k != "epochs" or "steps" not in values}
        alone = {"num_proc": 1, "buffer_rows": 0, "valid": True, "rerank": self._reranks}
        return resolve("auto", {**sizes, **values, **alone}, self._facts)

    def _sizes(self) -> dict[str, Any]:
        """Smaller ones than the recipe's, if those would leave time for too few trials."""
        seconds, facts = self._request.time_limit / _LEAST_TRIALS, self._facts
        usual = self._planned({}, {}).settings
        if self._request.trials or cost.run_seconds(usual, facts) <= seconds:
            return {}
        small = self._planned({"time_limit": seconds / 0.6}, {}).settings
        steps = min(small.train.steps, seconds / cost.step_seconds(small, facts))
        sizes = {
            "hidden_dim": small.model.hidden_dim,
            "epochs": steps / small.epoch_steps(facts.train),
        }
        log.info("The trials are smaller than the automatic recipe, to fit in --time_limit.")
        return sizes

    def _choose(self, recipe: Plan, graph: Graph) -> dict[str, Any]:
        """What the recipe's own small trials do."""
        if not recipe.search or self.study.user_attrs["sizes"]:
            return {}
        seen: list[Event] = []
        workers = SharedWorkers(self._workers, recipe.settings.compute.hang_timeout, Path())
        until = time.monotonic() + self._request.time_limit / _LEAST_TRIALS
        workers.search(recipe.search, graph, {}, until, seen.append)
        return next(event.values for event in seen if isinstance(event, events.Chosen))

    def _settings(self, values: Mapping[str, Any]) -> Settings:
        plan = self._planned(values, self.study.user_attrs["sizes"])
        settings = plan.settings.changed(**self._chosen) if plan.search else plan.settings
        interval = math.ceil(max(settings.rounds, 1) / _VALIDATIONS)
        alike = {"eval_interval": interval, "keep_best": True, "patience": 0}
        if values:  # so that all are judged by the same queries
            names = "valid_size", "neg_sample_size_valid"
            alike |= {name: self._recipe.flat()[name] for name in names}
        settings = settings.changed(**alike)
        require(
            self._workers * self._bytes(settings) <= self._facts.memory / _SHARE_OF_MEMORY,
            "its tables would not fit in memory: lower --hidden_dim or --num_proc",
        )
        return settings

    def _bytes(self, settings: Settings) -> float:
        sizes = self._facts.entities, self._facts.relations
        needed = sum(cost.table_bytes(settings, *sizes)) + cost.worker_bytes(settings, *sizes)
        return needed / _SHARE_OF_MEMORY

    def _hear(self, event: Event) -> None:
        if isinstance(event, TrialValidated):
            (trial := self._running[event.worker][0]).report(event.mrr, event.number)
            is_weak = bool(trial.should_prune()) and not trial.user_attrs["recipe"]
            self._job.answer(event.worker, is_weak)
        elif isinstance(event, events.Reranked):
            log.info(event.in_words())
        elif isinstance(event, TrialEnded):
            if event.worker in self._running:
                self._record(*self._running.pop(event.worker), event)
            self._job.answer(event.worker, self._next(event.worker))

    def _next(self, worker: int) -> dict[str, Any] | None:
        """The settings of the worker's next trial, unless the search is over."""
        while self._started < (self._request.trials or math.inf) and self._has_time:
            if not (trial := self._ask()):
                break
            try:
                settings = self._settings({} if trial.user_attrs["recipe"] else trial.params)
            except KgtrainError as error:  # some values do not go together
                self._record(trial, self._recipe, TrialEnded(worker, fault=str(error)))
                continue
            self._running[worker], self._started = (trial, settings), self._started + 1
            return settings.flat()
        return None

    @property
    def _has_time(self) -> bool:
        """For half a trial. One that is cut short can still be the best."""
        seconds = sorted(each.user_attrs["seconds"] for each in self.finished) or [0.0]
        return time.monotonic() + seconds[len(seconds) // 2] / 2 < self._job.deadline

    def _ask(self) -> Any:
        """A trial of values that have not been tried, or None if there are no more."""
        failed, own = _optuna().trial.TrialState.FAIL, self._recipe.flat()
        tried = [each.params for each in self.study.get_trials(False) if each.state != failed]
        if not tried:
            self.study.enqueue_trial(nearest_in(self.space, own))
        space = {name: _distribution(values) for name, values in self.space.items()}
        if (trial := self.study.ask(space)).params in tried:
            self.study.tell(trial, state=failed)
            if not (new := next((v for v in combinations(self.space) if v not in tried), None)):
                return None
            self.study.enqueue_trial(new)
            trial = self.study.ask(space)
        trial.set_user_attr("recipe", not tried and trial.params.items() <= own.items())
        return trial

    def _record(self, trial: Any, settings: Settings, ended: TrialEnded) -> None:
        trial.set_user_attr("seconds", ended.seconds)
        self._faults = (self._faults + 1) * bool(ended.fault)
        if ended.metrics:
            mrr, best = ended.metrics["MRR"], max((t.value for t in self.finished), default=0)
            if mrr > best:  # before the study hears of it, so that its best is never missing
                self._keep(settings.changed(steps=ended.steps), self._job.folder(ended.worker))
            self.study.tell(trial, mrr)
            outcome = f"MRR {mrr:.4f}" + ", the best so far" * (mrr > best)
            outcome += ", cut short" * (ended.steps < settings.rounds)
        else:  # the sampler shuns what was pruned, but learns nothing from what has failed
            trial.set_user_attr("fault", ended.fault)
            self.study.tell(trial, state=_optuna().trial.TrialState.PRUNED)
            outcome = f"failed ({ended.fault})" if ended.fault else "pruned"
        values = {k: float(f"{v:.3g}") if type(v) is float else v for k, v in trial.params.items()}
        tried = "the automatic recipe" if trial.user_attrs["recipe"] else as_flags(values)
        log.info(f"trial {trial.number}  {outcome}, in {ended.seconds:.0f} s: {tried}")
        require(
            self._faults < _MOST_FAULTS, f"{_MOST_FAULTS} trials in a row failed: {ended.fault}"
        )

    def _keep(self, settings: Settings, tables: Path) -> None:
        """The test split goes with it, for `kgtrain eval` to rank."""
        settings = settings.changed(test=any(map(len, self._test.values())))
        graph = replace(self._graph, splits=self._graph.splits | self._test)
        arrays, scores = (
            open_arrays(tables, settings.model, graph, {}),
            settings.model.sample_scores(),
        )
        model = StoredModel(settings.model, graph, arrays, settings.flat(), sample_scores=scores)
        copy_model(model, self._folder.path / MODEL_FOLDER, overwrite=True)
        self._folder.revise(settings)


def _distribution(values: Range | list[Any]) -> Any:
    kinds = _optuna().distributions
    if not isinstance(values, Range):
        return kinds.CategoricalDistribution(values)
    return (kinds.IntDistribution if type(values.low) is int else kinds.FloatDistribution)(*values)


def _quoted(path: Path) -> str:
    """In a URL, a question mark would end the path."""
    return quote(str(path.resolve()), safe="/:\\")
