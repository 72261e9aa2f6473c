"""The parent's part in a run: check, allocate, start the workers, save."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from kgtrain.arrays import Floats, Triples
from kgtrain.data.graph import Graph
from kgtrain.data.holdout import without_validation
from kgtrain.distributed.shared import SharedArray
from kgtrain.errors import KgtrainError, log
from kgtrain.evaluation.held_out import held_out_notes
from kgtrain.machine import require_memory
from kgtrain.model.folder import StoredModel
from kgtrain.recipes import cost
from kgtrain.recipes.resolve import Plan
from kgtrain.recipes.search import SEARCH_SHARE, WEIGHTS
from kgtrain.sampling import partitions
from kgtrain.scoring.spec import ScoreSpec
from kgtrain.settings import ComputeSettings, EvalSettings, Settings
from kgtrain.training.events import (
    Chosen,
    Evaluated,
    Event,
    Kept,
    Progress,
    Report,
    Saved,
    Stalled,
    Trained,
)
from kgtrain.training.jobs import RankJob, SharedGraph, TrainJob
from kgtrain.training.run_folder import RunFolder
from kgtrain.training.supervisor import run_job
from kgtrain.training.trials import TrialJob

_LARGEST = 1e11  # a score sums products of three values, which beyond this may overflow


def train(
    graph: Graph,
    plan: Plan,
    make_folder: Callable[[], RunFolder] | None,
    report: Report,
    began: float,
) -> None:
    """Train, and save into a folder that is made only once the run is known to be possible.

    A time limit counts from `began`, on the monotonic clock.
    """
    settings = plan.settings
    workers, model_bytes = _check(graph, settings)
    folder = make_folder() if make_folder else None
    if folder:
        folder.begin(settings, model_bytes)
    run = _Run(workers, folder, report, began + (settings.train.time_limit or math.inf))

    if plan.search:
        job = TrialJob(plan.search, SharedGraph.of(graph), run.deadline(SEARCH_SHARE))
        run_job(job, min(workers, len(WEIGHTS)), run.note)
        settings = settings.changed(**run.chosen)
        if folder:
            folder.revise(settings)
    if not (settings.validation.valid and settings.validation.refit):
        run.fit(graph, settings, settings, 1)
        return
    start = time.monotonic()
    run.fit(graph, settings.changed(test=False), settings.changed(refit=False), 0.5)
    if run.deadline(1) - time.monotonic() < (time.monotonic() - start) / 2:
        log.warning("--time_limit leaves no time to refit or test, so the first model stays")
        return
    whole = without_validation(graph)
    steps = math.ceil(run.steps * len(whole.splits["train"]) / len(graph.splits["train"]))
    log.info("Training again, on the validation triples too.")
    run.fit(whole, settings.changed(valid=False, steps=steps), settings, 1)


class _Run:
    """What the jobs of one run have in common, and what each leaves for the next."""

    def __init__(self, workers: int, folder: RunFolder | None, report: Report, end: float) -> None:
        self._workers, self._folder, self._report, self._end = workers, folder, report, end
        self.chosen: dict[str, float] = {}
        self.steps = 0  # that went into the model

    def deadline(self, share: float) -> float:
        """For a job that may have this share of the time that is left."""
        return (1 - share) * time.monotonic() + share * self._end

    def note(self, event: Event) -> None:
        if self._folder and not isinstance(event, Progress):
            self._folder.record(event)
        self._report(event)
        match event:
            case Chosen():
                self.chosen = event.values
            case Kept():
                self.steps = event.step * self._workers
            case Trained():
                self.steps = min(self.steps or event.steps, event.steps)

    def fit(self, graph: Graph, settings: Settings, recorded: Settings, share: float) -> None:
        owners = SharedArray.copy_of(_partition(graph.splits["train"], settings, self._workers))
        job = TrainJob(settings, SharedGraph.of(graph), owners, self.deadline(share))
        planned = settings.train.steps

        def relay(event: Event) -> None:
            nonlocal planned
            self.note(event)
            if isinstance(event, Stalled):
                planned = event.end * self._workers
            if isinstance(event, Trained):  # workers may go on to test, which only reads
                if event.steps < planned / 2:
                    log.warning(f"--time_limit left time for {event.steps:,} of {planned:,} steps")
                _require_bounded(job.values)
                if self._folder:
                    self._folder.save(recorded, graph, job.values)
                    self._report(Saved(str(self._folder.path)))

        run_job(job, self._workers, relay)


def _require_bounded(tables: Mapping[str, Floats]) -> None:
    for name, table in tables.items():
        if not -_LARGEST < table.min() <= table.max() < _LARGEST:  # a NaN fails too
            raise KgtrainError(
                f"training diverged: the model's {name} are too large to score; lower --lr"
            )


def _check(graph: Graph, settings: Settings) -> tuple[int, int]:
    """Refuse a run that cannot work. Returns its workers, and the bytes of its model."""
    for split, wanted in {"valid": settings.validation.valid, "test": settings.train.test}.items():
        for note in (
            held_out_notes(graph, split, graph.split(split, f"--{split}")) if wanted else ()
        ):
            log.warning(note)
    _check_sample("neg_sample_size_eval", settings.eval.neg_sample_size_eval, graph)
    _check_sample("valid_candidates", settings.validation.valid_candidates, graph)
    workers, sizes = _count_workers(graph, settings), (len(graph.entities), len(graph.relations))
    triples = sum(split.nbytes for split in graph.splits.values())
    model, tables = cost.table_bytes(settings, *sizes)
    require_memory(tables + triples, "the tables and triples", "lower --hidden_dim")
    require_memory(
        tables + triples + workers * cost.worker_bytes(settings, *sizes),
        "the tables, triples and workers",
        "lower --num_proc, --batch_size, --neg_sample_size or --hidden_dim",
    )
    return workers, model + triples


def rank(
    model: StoredModel,
    split: str,
    triples: Triples,
    known: Sequence[Triples],
    settings: EvalSettings,
    compute: ComputeSettings,
) -> Evaluated:
    """Rank triples that are in the model's ids."""
    _check_sample("neg_sample_size_eval", settings.neg_sample_size_eval, model.graph)
    if compute.num_proc > 1:
        require_memory(compute.num_proc * cost.PROCESS_BYTES, "the workers", "lower --num_proc")
    job = RankJob(
        ScoreSpec.of(model.settings),
        model.table_files,
        split,
        SharedArray.copy_of(triples),
        [SharedArray.copy_of(part) for part in known if settings.eval_filter],
        settings,
        compute,
    )
    events: list[Event] = []
    run_job(job, compute.num_proc, events.append)
    return next(event for event in events if isinstance(event, Evaluated))


def _check_sample(flag: str, size: int, graph: Graph) -> None:
    if size >= len(graph.entities):
        log.warning(f"--{flag} has no effect: all {len(graph.entities):,} are ranked")


def _count_workers(graph: Graph, settings: Settings) -> int:
    triples = len(graph.splits["train"])
    if triples < settings.compute.num_proc:
        log.warning(f"--num_proc is lowered to {triples}, one worker for each training triple")
    return min(triples, settings.compute.num_proc)


def _partition(triples: Triples, settings: Settings, workers: int) -> partitions.Owners:
    if not settings.train.rel_part or workers == 1:
        return partitions.partition_randomly(len(triples), workers, settings.compute.seed)
    shared = int(partitions.cross_relations(triples[:, 1], workers).sum())
    kind = f"soft: all workers share the {shared} most frequent" if shared else "strict"
    log.info(f"The partition by relation is {kind}.")
    return partitions.partition_by_relation(triples[:, 1], workers, settings.compute.seed)
