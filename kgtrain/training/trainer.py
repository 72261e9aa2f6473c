"""A run, from top to bottom: plan it, and then restore, fit, save and evaluate its model."""

import gc
import math
import shlex
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.cost import RERANK_SHARE
from kgtrain.config.recipes import SEARCH_SHARE, Plan
from kgtrain.config.settings import Settings
from kgtrain.core.arrays import Floats, Sliced
from kgtrain.core.errors import log
from kgtrain.core.files import array_blocks
from kgtrain.core.launcher import is_rank
from kgtrain.core.machine import memory_limit, release_unused
from kgtrain.data.graph import Graph, with_normalized_weights
from kgtrain.data.holdout import with_held_out, without_validation
from kgtrain.data.known import pair_keys
from kgtrain.distributed import events
from kgtrain.distributed.events import Event, Report
from kgtrain.heads.base import Values
from kgtrain.inference.baselines import MOST_TRIPLES, baseline_scorers
from kgtrain.inference.context import Context
from kgtrain.inference.metrics import metrics_of
from kgtrain.inference.mixtures import MIX
from kgtrain.inference.model import StoredModel
from kgtrain.inference.model_folder import find_model, load_model, save_model
from kgtrain.inference.ranking import note_loss
from kgtrain.inference.scope import Scope
from kgtrain.storage.parts import Bounded
from kgtrain.training.checkpoints import BEST, STATE, VALUES, RunState
from kgtrain.training.dry_run import dry_run
from kgtrain.training.front_end import front_end_of
from kgtrain.training.jobs import TrainJob
from kgtrain.training.planning import plan
from kgtrain.training.preflight import Ranks, check_run, disk_bytes
from kgtrain.training.progress import Bar, ProgressLines, Tracker, to_tensorboard
from kgtrain.training.request import LaunchedJob, Request
from kgtrain.training.reranking import add_reranker, earlier_model, is_reranked, reranked_test
from kgtrain.training.run_folder import RunFolder
from kgtrain.training.schedule import Stop, TrainerState
from kgtrain.training.state import RankedSplit, TrainingState
from kgtrain.training.workers import Workers, worker_group

_MOST_LOOKED_AT = 200_000  # triples, for a question to suggest

# Tells the user of an event. It is also given what writes the usual line, and moves the bar.
Show = Callable[[Event, Report], None]


def train(
    request: Request, typed: Values, began: float, show: Show, job: LaunchedJob | None
) -> None:
    """Start or resume a run, alone or as the lead of a launcher's `job`."""
    with ExitStack() as exits:
        folder = RunFolder(request.path, request.overwrite) if request.path else None
        if folder:
            exits.callback(folder.close)
        exits.enter_context(memory_limit())
        graph, state = plan(folder, request, typed, job)
        ranks = job.ranks if job else None
        if request.dry_run or not folder:
            return dry_run(graph, state, folder, ranks)
        lines = ProgressLines(exits.enter_context(closing(Bar())))
        callbacks = [request.callback] if request.callback else []
        if state.plan.settings.watching.tensorboard:
            callbacks.append(to_tensorboard(folder.tensorboard, exits))
        track = Tracker(callbacks, state.is_refitting)

        def report(event: Event) -> None:
            show(event, lines)
            track(event)

        Trainer(graph, state, report, began, ranks).run(lambda: folder)


class Trainer:
    """Only its process writes to the run folder. A time limit counts from `began`, on the monotonic
    clock. It may lead `ranks` that a launcher has started. The graph's triples are reordered.
    """

    def __init__(
        self,
        graph: Graph,
        state: RunState,
        report: Report,
        began: float,
        ranks: Ranks | None = None,
    ) -> None:
        self._graph, self._run_state, self._report, self._ranks = graph, state, report, ranks
        self._began, self._stop = began - state.seconds, Stop()
        self._front_end = front_end_of(state.origin)
        self._folder: RunFolder | None = None
        self._latest: dict[type, Any] = {}  # event of each kind, in this training
        # The split on which the baselines are ranked too, and the model's metrics there.
        self._judged: tuple[RankedSplit, events.Evaluated | events.Revalidated | events.Kept] | None
        self._judged = None
        self._fitted: events.Reranked | None = None  # the first, since a refit only takes it over
        # What a refitted model takes over from the first, since it has no held-out triples.
        self._calibration: Mapping[str, Any] = {}
        self._mix: Floats | None = None
        self._earlier: StoredModel | None = None  # whose reranker it takes, as a grown one may
        self._test: events.Evaluated | None = None  # that waits for the reranker's figures

    @property
    def _settings(self) -> Settings:
        return self._run_state.plan.settings

    def run(self, make_folder: Callable[[], RunFolder] | None) -> None:
        """The folder is made only once the run is known to be possible."""
        release_unused()  # what reading took, which the tables now need
        size = check_run(self._graph, self._run_state, self._ranks)
        folder = self._folder = make_folder() if make_folder else None
        try:
            with self._stop.listening():
                if folder:
                    folder.begin(
                        self._run_state, self._graph, disk_bytes(self._graph, self._run_state)
                    )
                if growth := self._run_state.growth:  # now, since this run may replace it
                    self._earlier = earlier_model(Path(growth.model), self._settings)
                if self._settings.loss.normalize_weights:
                    self._graph = with_normalized_weights(self._graph)
                ranks = self._ranks.group if self._ranks else None
                scratch = folder.path if folder else Path(tempfile.gettempdir())
                with worker_group(self._settings, size, ranks, scratch) as workers:
                    self._search(workers)
                    graph, settings = self._train(workers)
            if settings.is_on_disk:
                gc.collect()  # the buffer, whose memory the rest needs
            if folder and self._front_end.is_own:
                self._calibrate(folder)
                self._rerank(folder, graph, settings)
                self._compare_with_baselines()
            if folder:
                seconds = time.monotonic() - self._began
                self._emit(events.Ended(str(folder.path), seconds, _question(self._graph)))
        except BaseException:
            with suppress(OSError):
                self._say_how_to_resume()
            raise
        finally:
            if folder:
                folder.close()

    def _search(self, workers: Workers) -> None:
        """Run any trials, and take the settings that they choose."""
        if not (search := self._run_state.plan.search):
            return
        inputs = self._run_state.inputs if search.trial.heads == self._settings.heads else {}
        self._working("Choosing the regularisation weight")
        workers.search(search, self._graph, inputs, self._deadline(SEARCH_SHARE), self._emit)
        chosen = self._settings.changed(**(values := self._latest[events.Chosen].values))
        if not values:
            log.debug(f"--regularization_coef is {chosen.loss.regularization_coef:g} by rule.")
        self._commit(replace(self._run_state, plan=Plan(chosen)))
        if self._folder:
            self._folder.revise(self._settings)

    def _train(self, workers: Workers) -> tuple[Graph, Settings]:
        """Once or, for --refit, a second time on the validation triples too. Returns the last's."""
        graph, settings = self._graph, self._settings
        # The first model of two gets its reranker in between, and the second only new rules.
        spared = RERANK_SHARE * settings.train.time_limit * self._reranks
        end = self._deadline(1) - spared
        if not (settings.validation.valid and settings.validation.refit):
            self._train_once(workers, graph, settings.changed(refit=False), end)
            return graph, settings
        steps = 0
        if not self._run_state.is_refitting:
            if self._run_state.position is None:
                self._run_state = replace(
                    self._run_state, seconds_before=time.monotonic() - self._began
                )
            start = self._began + self._run_state.seconds_before  # had the run never been stopped
            steps = self._train_once(
                workers, graph, settings.changed(test=False), (start + end) / 2
            )
            if end - time.monotonic() < (time.monotonic() - start) / 2:
                log.warning(
                    "--time_limit leaves no time to refit or test, so the first model stays"
                )
                return graph, settings.changed(test=False)
        if self._folder:
            self._calibration = self._calibrate(self._folder)
            if self._reranks and not self._run_state.is_refitting:
                first, until = settings.changed(test=False), time.monotonic() + (spared / 2 or end)
                add_reranker(self._folder.path, first, None, until, self._emit)
                end += spared / 2
            self._earlier = earlier_model(self._folder.path, settings)
            if len(settings.heads) > 1:
                self._mix = load_model(self._folder.path).arrays[MIX].copy()
        whole = with_held_out(without_validation(graph))
        steps = math.ceil(steps * len(whole.splits["train"]) / len(graph.splits["train"]))
        log.info("Training again, on the validation triples too.")
        if lost := len(graph.to_rank("test")) - len(whole.to_rank("test")):
            log.warning(f"{lost:,} test triples are validation triples too, and are not ranked")
        has_test = len(Scope.of(whole, settings.eval, None).within(whole.to_rank("test"))) > 0
        second = settings.changed(valid=False, steps=steps, test=settings.train.test and has_test)
        self._train_once(workers, whole, second, end)
        return whole, second

    def _train_once(self, workers: Workers, graph: Graph, settings: Settings, end: float) -> int:
        """Restore, fit, save and evaluate a model. Returns the steps that went into it."""
        frozen = self._run_state.growth if settings.train.freeze_known else None
        state = workers.allocate(graph, settings, self._run_state.inputs, frozen)
        job = TrainJob(state, self._restore(state, graph), end, self._stop)
        relay, latest = self._relay(state, graph), self._latest
        latest.clear()
        with workers.running(job) as call:
            call("fit", relay)
            taken, stall = latest[events.Trained].steps, latest.get(events.Stalled)
            planned = stall.end * workers.size if stall else job.start.end
            is_stopped = self._stop.is_asked() and taken < planned
            if not is_stopped and taken < planned / 2:
                log.warning(f"--time_limit left time for {taken:,} of {planned:,} steps")
            self._save(state, graph, is_finished=not is_stopped)
            self._stop.release()
            self._working("Evaluating")
            call("evaluate", relay)
        kept = latest.get(events.Kept)
        if final := latest.get(events.Revalidated) or kept:
            self._judged = RankedSplit.of(settings, "valid", final is not kept), final
        elif settings.train.test and not state.is_refit:
            self._judged = RankedSplit.of(settings, "test"), latest[events.Evaluated]
        return kept.steps if kept and kept.steps else taken

    def _restore(self, state: TrainingState, graph: Graph) -> TrainerState:
        """From the checkpoint, from an earlier model, or from noise. Returns where to start."""
        settings, checkpoints = state.settings, self._folder and self._folder.checkpoints
        if checkpoints and (saved := self._position(state)):
            checkpoints.read_tables(VALUES, state.values)
            checkpoints.read_tables(STATE, state.states)
            if saved.best and settings.validation.keep_best:  # now, and not after all the training
                checkpoints.verify(BEST)
            return saved
        state.initialise()
        if checkpoints:
            checkpoints.drop(BEST)
        if self._mix is not None:
            state.arrays[MIX][:] = self._mix
        if growth := self._run_state.growth:
            with state.tables.edited() as tables:
                growth.start({**tables, **state.arrays}, graph, settings.model)
        return TrainerState.first(settings.train)

    def _position(self, state: TrainingState) -> TrainerState | None:
        """The checkpoint's, if that is of this training."""
        return self._run_state.position if self._run_state.is_refitting == state.is_refit else None

    def _relay(self, state: TrainingState, graph: Graph) -> Report:
        """Passes the workers' events on, and takes the snapshots that they stand still for."""

        @cache
        def protocol(split: str, is_final: bool) -> dict[str, Any]:
            return RankedSplit.of(state.settings, split, is_final).protocol(graph)

        def relay(event: Event) -> None:
            match event:
                case events.Started() if self._folder:
                    self._stop.hold()
                case events.Evaluated():
                    event = replace(event, protocol=protocol(event.split, False))
                    if event.split == "test" and self._reranks:
                        self._latest[events.Evaluated] = self._test = event
                        return
                case events.Revalidated():
                    event = replace(event, protocol=protocol("valid", True))
                case events.Improved():
                    self._put(BEST, state.values)
                case events.Paused() if self._folder:
                    self._checkpoint(self._folder, state, TrainerState(**event.position))
            self._emit(event)

        return relay

    def _checkpoint(self, folder: RunFolder, state: TrainingState, position: TrainerState) -> None:
        start, earlier = time.perf_counter(), self._position(state)
        if not (earlier and earlier.steps == position.steps):
            is_best = position.best and position.best_step == position.steps
            if is_best and state.settings.validation.keep_best:
                folder.checkpoints.put_same(VALUES, BEST)
            else:
                self._put(VALUES, state.values)
            folder.checkpoints.put_tables(STATE, state.states, in_parts=True)
        self._commit(replace(self._run_state, position=position, is_refitting=state.is_refit))
        self._emit(events.Checkpointed(position.steps, time.perf_counter() - start))

    def _save(self, state: TrainingState, graph: Graph, is_finished: bool) -> None:
        """The best validation's model, which then goes back for the test, or else the last."""
        folder, settings, is_best = self._folder, self._settings, events.Kept in self._latest
        if state.settings.validation.refit and not state.is_refit:  # this is the first of two
            settings = settings.changed(refit=False)
        is_kept = folder and settings.saving.checkpoints and settings.model.is_whole_in_checkpoints
        if is_best and folder and not self._stop.is_asked():
            folder.checkpoints.read_tables(BEST, state.values)
        elif not (is_best or is_kept):
            self._put(VALUES, state.values)
        if folder and (is_finished or not folder.has_finished_model):
            whole = folder.checkpoints.whole(BEST if is_best else VALUES, folder.checkpoints.folder)
            with whole as tables, folder.saving() as path:
                reranker = self._earlier.reranker if self._earlier and state.is_refit else None
                taken = self._calibration, self._run_state.inputs, reranker
                save_model(path, settings, graph, tables, is_finished, *taken)
            self._front_end.saved(self._run_state, graph, folder.path)
            self._emit(events.Saved(str(folder.path)))
        elif folder:
            with suppress(OSError):
                log.info(f"The finished model in {folder.path} stays.")
        if MIX in state.arrays:
            first, share = settings.heads[0].name, state.arrays[MIX][0, 0]
            log.info(f"The {first} head's share of a score is {share:.2f}.")

    def _calibrate(self, folder: RunFolder) -> dict[str, Any]:
        """Fit the saved model's probabilities, if it has none. Returns them.

        Where that would cost the run its bounds on time or memory, the first prediction does it.
        """
        settings, validation = self._settings, self._settings.validation
        is_bounded = settings.shards.sharded or settings.train.time_limit > 0
        is_due = validation.valid and (validation.refit or not is_bounded)
        if not (is_due and find_model(folder.path)):
            return {}
        model = replace(load_model(folder.path), settings=settings.model)
        Context(model, reranks=False).calibration.prepare()
        return model.calibration

    @property
    def _reranks(self) -> bool:
        return bool(self._folder and self._front_end.is_own and is_reranked(self._settings))

    def _rerank(self, folder: RunFolder, graph: Graph, settings: Settings) -> None:
        if not self._reranks:
            return
        add_reranker(folder.path, settings, self._earlier, self._deadline(1), self._emit)
        if self._test:
            self._working("Evaluating")
            self._emit(test := reranked_test(folder.path, settings, graph, self._test))
            if graph is self._graph:
                self._judged = RankedSplit.of(settings, "test"), test

    def _compare_with_baselines(self) -> None:
        """On the very queries that gave the model its MRR."""
        if not self._judged:
            return
        (split, found), graph, theirs = self._judged, self._graph, {}
        if len(train := graph.splits["train"]) <= MOST_TRIPLES:
            self._working("Evaluating the baselines")
            rank = split.whole(graph, self._settings).ranks
            scorers = baseline_scorers(train, len(graph.entities), len(graph.relations))
            theirs = {name: metrics_of(rank(scorer)) for name, scorer in scorers.items()}
        metrics, embeddings = found.metrics, getattr(found, "embeddings", {})
        mrr, fitted = metrics["MRR"], self._fitted
        if fitted and fitted.is_kept and not embeddings:  # the split was ranked without it
            metrics, embeddings = {}, metrics
            mrr = max(mrr, fitted.after if fitted.queries else math.inf)
        self._emit(events.Compared(split.split, metrics, embeddings, theirs, split.protocol(graph)))
        note_loss(mrr, {name: own["MRR"] for name, own in theirs.items()}, split.split)

    def _working(self, text: str) -> None:
        if self._front_end.is_own:
            self._emit(events.Working(text))

    def _deadline(self, share: float) -> float:
        """For a job that may have this share of the time that is left."""
        end = self._began + (self._settings.train.time_limit or math.inf)
        return (1 - share) * time.monotonic() + share * end

    def _emit(self, event: Event) -> None:
        self._latest[type(event)] = event
        if isinstance(event, events.Reranked):
            self._fitted = self._fitted or event
        if self._folder and not isinstance(event, events.UNRECORDED):
            self._folder.record(event)
        try:
            self._report(event)
        except OSError:  # the signal that stops us may have ended the reader of our output too
            if not self._stop.is_asked():
                raise

    def _put(self, kind: str, tables: Mapping[str, Sliced]) -> None:
        if self._folder:  # without checkpoints, the files are those of the model
            self._folder.checkpoints.put_tables(kind, tables, self._settings.saving.checkpoints)
        else:
            for name, table in tables.items():
                deque(array_blocks(Bounded(name, table)), maxlen=0)

    def _commit(self, state: RunState) -> None:
        state = replace(state, seconds=time.monotonic() - self._began)
        if self._folder and state.plan.settings.saving.checkpoints:
            self._folder.checkpoints.commit(state)
        self._run_state = state

    def _say_how_to_resume(self) -> None:
        if self._folder and self._folder.has_checkpoint and (position := self._run_state.position):
            command = shlex.join(["kgtrain", "train", "--resume", str(self._folder.path)])
            how = "To go on, start ranks of" if is_rank() else "To go on"
            log.info(f"The checkpoint is at step {position.steps:,}. {how}: {command}")


def _question(graph: Graph) -> tuple[str, str]:
    """One that is likely to have answers left: of a many-to-many relation, and with few known."""
    triples = graph.splits["train"][:_MOST_LOOKED_AT]
    counts = np.bincount(triples[:, 1])
    distinct = (np.unique(pair_keys(triples[:, 1], triples[:, end])) >> 32 for end in (0, 2))
    relation = int(np.argmax(counts - np.maximum(*map(np.bincount, distinct)) + counts.clip(0, 1)))
    heads, answers = np.unique(triples[triples[:, 1] == relation, 0], return_counts=True)
    return graph.entities[int(heads[answers.argmin()])].as_py(), graph.relations[relation].as_py()
