"""A run from its checks to its last model."""

import math
import shlex
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from kgtrain.config.recipes import Plan
from kgtrain.config.settings import Settings
from kgtrain.core.arrays import Floats, Sliced
from kgtrain.core.errors import KgtrainError, log
from kgtrain.core.launcher import is_rank
from kgtrain.data.domains import Domains
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import with_held_out, without_validation
from kgtrain.data.weights import with_normalized_weights
from kgtrain.distributed import events
from kgtrain.distributed.events import Event, Report
from kgtrain.heads.link.recipe import SEARCH_SHARE
from kgtrain.heads.text.network import MIX
from kgtrain.inference.baselines import BASELINES, MOST_TRIPLES, baseline_rankers
from kgtrain.inference.evaluator import for_other_rankers
from kgtrain.inference.metrics import metrics_of
from kgtrain.inference.model_folder import find_model, load_model
from kgtrain.inference.scope import Scope
from kgtrain.inference.source import Source
from kgtrain.training.checkpoints import BEST, STATE, VALUES, RunState
from kgtrain.training.jobs import TrainJob
from kgtrain.training.preflight import (
    Ranks,
    check_run,
    disk_bytes,
)
from kgtrain.training.run_folder import RunFolder
from kgtrain.training.schedule import Stop, TrainerState
from kgtrain.training.state import Holdings, Ranking
from kgtrain.training.workers import Team, assembled

_LARGEST = 1e11  # a score sums products of three values, which beyond this may overflow
_UNRECORDED = events.Progress, events.Improved, events.Paused, events.Saved


class Run:
    """What the jobs of one run have in common, and what each leaves for the next.

    Only this process writes to the folder. `began` is when it started, on the monotonic clock.
    """

    def __init__(
        self, state: RunState, folder: RunFolder | None, report: Report, began: float
    ) -> None:
        self.state, self.stop = state, Stop()
        self._folder, self._report = folder, report
        self._began = began - state.seconds
        self.steps = 0  # that went into the last model
        self.mrr: tuple[Ranking, float] | None = None  # validation's, or else the test's
        self.calibration: Mapping[str, Any] = {}  # that the next model takes over
        self.mix: Floats | None = None  # likewise, of two heads

    def deadline(self, share: float) -> float:
        """For a job that may have this share of the time that is left."""
        end = self._began + (self.state.plan.settings.train.time_limit or math.inf)
        return (1 - share) * time.monotonic() + share * end

    def search(self, team: Team, graph: Graph) -> None:
        """Run any trials, and take the settings that they choose."""
        settings, search = self.state.plan.settings, self.state.plan.search

        def relay(event: Event) -> None:
            self._note(event)
            if isinstance(event, events.Chosen):
                chosen = settings.changed(**event.values)
                self._commit(replace(self.state, plan=Plan(chosen)))
                if self._folder:
                    self._folder.revise(chosen)

        if search:
            team.search(search, graph, self.deadline(SEARCH_SHARE), relay)

    def begin_training(self) -> float:
        """When the first training began, had the run never been stopped."""
        if self.state.position is None:
            self.state = replace(self.state, seconds_before=time.monotonic() - self._began)
        return self._began + self.state.seconds_before

    def fit(
        self,
        team: Team,
        graph: Graph,
        settings: Settings,
        recorded: Settings,
        deadline: float,
        is_refit: bool,
    ) -> None:
        """Train, from the checkpoint if it is this training's, and save with `recorded`."""
        saved = self.state.position if self.state.is_refitting == is_refit else None
        holdings = self._holdings(team, graph, settings, saved)
        start = saved or TrainerState.first(settings.train)
        job = TrainJob(settings, holdings, start, deadline, self.stop)
        planned, kept = start.end, 0

        @cache
        def protocol(split: str, is_final: bool) -> dict[str, Any]:
            return Ranking.of(settings, split, is_final).protocol(graph)

        def relay(event: Event) -> None:
            nonlocal planned, kept, saved
            if isinstance(event, events.Started) and self._folder:
                self.stop.hold()
            if isinstance(event, events.Evaluated):
                event = replace(event, protocol=protocol(event.split, False))
            elif isinstance(event, events.Revalidated):
                event = replace(event, protocol=protocol("valid", True))
            self._note(event)
            match event:
                case events.Stalled():
                    planned = event.end * team.size
                case events.Improved():
                    self._put(BEST, job.holdings.values)
                case events.Paused():
                    saved, before = TrainerState(**event.position), saved
                    self._checkpoint(job, saved, before, is_refit)
                case events.Kept():
                    kept = event.steps
                    self.mrr = Ranking.of(settings, "valid"), event.metrics["MRR"]
                    if self._folder and not self.stop.is_asked():  # for the test
                        self._folder.checkpoints.read_tables(BEST, job.holdings.values)
                case events.Revalidated():
                    self.mrr = Ranking.of(settings, "valid", is_final=True), event.metrics["MRR"]
                case events.Evaluated(split="test") if not (is_refit or self.mrr):
                    self.mrr = Ranking.of(settings, "test"), event.metrics["MRR"]
                case events.Trained():  # workers may go on to test, which only reads
                    self.steps = kept or event.steps
                    is_stopped = self.stop.is_asked() and event.steps < planned
                    if not is_stopped and event.steps < planned / 2:
                        log.warning(
                            f"--time_limit left time for {event.steps:,} of {planned:,} steps"
                        )
                    # A checkpoint has the encoder's weights, but not its latest vectors.
                    if not kept and (
                        settings.retrieves or not settings.saving.checkpoints or not self._folder
                    ):
                        self._put(VALUES, job.holdings.values)
                    self._save(recorded, graph, BEST if kept else VALUES, not is_stopped)
                    if MIX in (values := job.holdings.values):
                        log.info(f"The link head's share of a score is {values[MIX][:][0, 0]:.2f}.")
                    self.stop.release()

        team.train(job, relay)

    def say_how_to_resume(self) -> None:
        if self._folder and self._folder.has_checkpoint and (position := self.state.position):
            command = shlex.join(["kgtrain", "train", "--resume", str(self._folder.path)])
            how = "To go on, start ranks of" if is_rank() else "To go on"
            log.info(f"The checkpoint is at step {position.steps:,}. {how}: {command}")

    def _holdings(
        self, team: Team, graph: Graph, settings: Settings, saved: TrainerState | None
    ) -> Holdings:
        growth = self.state.growth
        frozen = growth if settings.train.freeze_known else None
        holdings = team.hold(graph, settings, frozen, self.state.corpus)
        if saved and self._folder:
            checkpoints = self._folder.checkpoints
            checkpoints.read_tables(VALUES, holdings.values)
            checkpoints.read_tables(STATE, holdings.states)
            if saved.best and settings.validation.keep_best:  # now, and not after all the training
                checkpoints.verify(BEST)
        else:
            holdings.randomise()
            if self._folder:
                self._folder.checkpoints.drop(BEST)
            if self.mix is not None:
                holdings.values[MIX][:] = self.mix
            if growth:
                with holdings.edited() as values:
                    growth.start(values, graph, settings.model)
        return holdings

    def _note(self, event: Event) -> None:
        if self._folder and not isinstance(event, _UNRECORDED):
            self._folder.record(event)
        try:
            self._report(event)
        except OSError:  # the signal that stops us may have ended the reader of our output too
            if not self.stop.is_asked():
                raise

    def _put(self, kind: str, tables: Mapping[str, Sliced]) -> None:
        for name, table in tables.items():
            if not -_LARGEST < table.min() <= table.max() < _LARGEST:  # a NaN fails too
                raise KgtrainError(
                    f"training diverged: the model's {name} are too large to score; lower --lr"
                )
        if self._folder:
            self._folder.checkpoints.put_tables(kind, tables)

    def _checkpoint(
        self, job: TrainJob, position: TrainerState, before: TrainerState | None, is_refit: bool
    ) -> None:
        if not self._folder:
            return
        start, checkpoints = time.perf_counter(), self._folder.checkpoints
        if not (before and before.steps == position.steps):
            if job.keeps_best and position.best and position.best_step == position.steps:
                checkpoints.put_same(VALUES, BEST)
            else:
                self._put(VALUES, job.holdings.values)
            checkpoints.put_tables(STATE, job.holdings.states)
        self._commit(replace(self.state, position=position, is_refitting=is_refit))
        self._note(events.Checkpointed(position.steps, time.perf_counter() - start))

    def _save(self, settings: Settings, graph: Graph, snapshot: str, is_finished: bool) -> None:
        if not self._folder:
            return
        if is_finished or not self._folder.has_finished_model:
            self._folder.save(
                settings, graph, snapshot, is_finished, self.calibration, self.state.corpus
            )
            self._note(events.Saved(str(self._folder.path)))
        else:
            with suppress(OSError):
                log.info(f"The finished model in {self._folder.path} stays.")

    def _commit(self, state: RunState) -> None:
        state = replace(state, seconds=time.monotonic() - self._began)
        if self._folder and state.plan.settings.saving.checkpoints:
            self._folder.checkpoints.commit(state)
        self.state = state


def train(
    graph: Graph,
    state: RunState,
    make_folder: Callable[[], RunFolder] | None,
    report: Report,
    began: float,
    ranks: Ranks | None = None,
) -> None:
    """Train, and save into a folder that is made only once the run is known to be possible.

    A time limit counts from `began`, on the monotonic clock. The graph's triples are reordered.
    This process may lead `ranks` that a launcher has started.
    """
    pa.default_memory_pool().release_unused()  # what reading took, which the tables now need
    settings = state.plan.settings
    workers = check_run(graph, state, ranks)
    folder = make_folder() if make_folder else None
    run = Run(state, folder, report, began)
    try:
        with run.stop.listening():
            if folder:
                folder.begin(state, graph, disk_bytes(graph, state))
            if settings.loss.normalize_weights:
                graph = with_normalized_weights(graph)
            with assembled(settings, workers, ranks.group if ranks else None) as team:
                run.search(team, graph)
                _fit(run, team, graph, folder)
        if folder and "dglke" not in state.origin:
            calibrate(folder.path, run.state.plan.settings)
            if run.mrr:
                compare_with_baselines(graph, run.state.plan.settings, *run.mrr)
    except BaseException:
        with suppress(OSError):
            run.say_how_to_resume()
        raise
    finally:
        if folder:
            folder.close()


def _fit(run: Run, team: Team, graph: Graph, folder: RunFolder | None) -> None:
    settings, end = run.state.plan.settings, run.deadline(1)
    if not (settings.validation.valid and settings.validation.refit):
        run.fit(team, graph, settings.changed(refit=False), settings, end, is_refit=False)
        return
    if not run.state.is_refitting:
        start = run.begin_training()
        first, recorded = settings.changed(test=False), settings.changed(refit=False)
        run.fit(team, graph, first, recorded, (start + end) / 2, is_refit=False)
        if end - time.monotonic() < (time.monotonic() - start) / 2:
            log.warning("--time_limit leaves no time to refit or test, so the first model stays")
            return
    if folder:  # the second model has no held-out facts
        run.calibration = calibrate(folder.path, settings)
        if settings.links and settings.retrieves:
            run.mix = load_model(folder.path).arrays[MIX].copy()
    whole = with_held_out(without_validation(graph))
    steps = math.ceil(run.steps * len(whole.splits["train"]) / len(graph.splits["train"]))
    log.info("Training again, on the validation triples too.")
    if lost := len(graph.to_rank("test")) - len(whole.to_rank("test")):
        log.warning(f"{lost:,} test triples are validation triples too, and are not ranked")
    has_test = len(Scope.of(whole, settings.eval, None).within(whole.to_rank("test"))) > 0
    second = settings.changed(valid=False, steps=steps, test=settings.train.test and has_test)
    run.fit(team, whole, second, settings, end, is_refit=True)


def compare_with_baselines(graph: Graph, settings: Settings, ranking: Ranking, mrr: float) -> None:
    """On the very queries that gave the model its MRR."""
    if len(graph.splits["train"]) > MOST_TRIPLES:
        return
    evaluator = for_other_rankers(
        len(graph.entities),
        graph.to_rank(ranking.split),
        [graph.splits[name] for name in ranking.known if name in graph.splits],
        ranking.settings,
        ranking.compute,
        ranking.most,
        Scope.of(graph, settings.eval, Domains.for_run(graph, settings)),
    )
    rankers = baseline_rankers(graph.splits["train"], len(graph.entities))
    theirs = {name: metrics_of(evaluator.ranks(new))["MRR"] for name, new in rankers.items()}
    note_loss(mrr, theirs, ranking.split)


def note_loss(mrr: float, theirs: Mapping[str, float], split: str) -> None:
    if theirs and theirs[name := max(theirs, key=theirs.__getitem__)] > mrr:
        log.warning(
            f"the model loses to {BASELINES[name]}, which is not trained at all: its {split} MRR "
            f"is {mrr:.3f}, against {theirs[name]:.3f}"
        )


def calibrate(run: Path, settings: Settings) -> dict[str, Any]:
    """Fit the saved model's probabilities, if it has none. Returns them.

    Where that would cost the run its bounds on time or memory, the first prediction does it.
    """
    is_bounded = settings.shards.sharded or settings.train.time_limit > 0
    is_due = settings.validation.valid and (settings.validation.refit or not is_bounded)
    if not (is_due and find_model(run)):
        return {}
    model = replace(load_model(run), settings=settings.model)
    Source(model).chances.prepare()
    return model.calibration
