"""The parent's part in a run: check, allocate, start the workers, save."""

from collections.abc import Callable, Mapping, Sequence

from kgtrain.arrays import Triples
from kgtrain.data.graph import Graph
from kgtrain.distributed.shared import SharedArray
from kgtrain.errors import KgtrainError, log
from kgtrain.evaluation.evaluator import require_finite
from kgtrain.evaluation.held_out import held_out_notes
from kgtrain.heads.link import gradient_blocks
from kgtrain.model.folder import StoredModel
from kgtrain.sampling import partitions
from kgtrain.scoring.spec import ScoreSpec, TableSpec
from kgtrain.settings import ComputeSettings, EvalSettings, Settings
from kgtrain.store.tables import Table, require_memory, table_bytes
from kgtrain.training.events import Evaluated, Event, Progress, Report, Saved, Trained
from kgtrain.training.jobs import RankJob, TrainJob
from kgtrain.training.run_folder import RunFolder
from kgtrain.training.supervisor import run_job

_PROCESS_BYTES = 300_000_000  # a worker with its libraries loaded


def train(
    graph: Graph, settings: Settings, make_folder: Callable[[], RunFolder] | None, report: Report
) -> None:
    """Train, and save into a folder that is made only once the run is known to be possible."""
    for split in ("valid", "test"):
        if getattr(settings.train, split):
            for note in held_out_notes(graph, split, graph.split(split, f"--{split}")):
                log.warning(note)
    _check_sample(settings.eval, graph)
    specs = ScoreSpec.of(settings.model).tables(len(graph.entities), len(graph.relations))
    workers = _count_workers(graph, settings)
    stored = sum(map(table_bytes, specs.values())) + sum(t.nbytes for t in graph.splits.values())
    require_memory(stored, "the tables and triples", "lower --hidden_dim")
    require_memory(
        stored + workers * _worker_bytes(specs, settings),
        "the tables, triples and workers",
        "lower --num_proc, --batch_size, --neg_sample_size or --hidden_dim",
    )
    folder = make_folder() if make_folder else None
    if folder:
        folder.begin(settings, stored)

    seed = settings.compute.seed
    job = TrainJob(
        settings,
        specs,
        {
            name: Table.random(spec, seed, number)
            for number, (name, spec) in enumerate(specs.items())
        },
        {split: SharedArray.copy_of(triples) for split, triples in graph.splits.items()},
        None if graph.weights is None else SharedArray.copy_of(graph.weights),
        SharedArray.copy_of(_partition(graph.splits["train"], settings, workers)),
    )

    def relay(event: Event) -> None:
        if folder and not isinstance(event, Progress):
            folder.record(event)
        report(event)
        if isinstance(event, Trained):  # workers may go on to test, which only reads
            tables = {name: table.values.array for name, table in job.tables.items()}
            try:
                require_finite(tables)
            except KgtrainError as error:
                raise KgtrainError(f"training diverged: {error}; lower --lr") from None
            if folder:
                folder.save(settings, graph, tables)
                report(Saved(str(folder.path)))

    run_job(job, workers, relay)


def rank(
    model: StoredModel,
    split: str,
    triples: Triples,
    known: Sequence[Triples],
    settings: EvalSettings,
    compute: ComputeSettings,
) -> Evaluated:
    """Rank triples that are in the model's ids."""
    _check_sample(settings, model.graph)
    if compute.num_proc > 1:
        require_memory(compute.num_proc * _PROCESS_BYTES, "the workers", "lower --num_proc")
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


def _check_sample(settings: EvalSettings, graph: Graph) -> None:
    if settings.neg_sample_size_eval >= len(graph.entities):
        log.warning(f"--neg_sample_size_eval has no effect: all {len(graph.entities):,} are ranked")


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


def _worker_bytes(specs: Mapping[str, TableSpec], settings: Settings) -> int:
    """An estimate that follows the batch, not the tables."""
    batch, chunk = settings.batch, settings.batch.neg_sample_size
    blocks = gradient_blocks(specs, batch).values()
    gradients = sum(b.capacity * b.width for b in blocks) * (1 + settings.train.async_update)
    width = max(settings.model.entity_dim, settings.model.relation_dim)
    scores = chunk * chunk * (1 + batch.neg_deg_sample)
    if settings.compute.fused:
        threads = min(settings.compute.num_thread, batch.triples // chunk)
        working = threads * (3 * scores + 10 * chunk * width)
    else:
        pairs = scores * (1 if ScoreSpec.of(settings.model).comparator == "dot" else width)
        working = 6 * (pairs + chunk * max(spec.width for spec in specs.values()))
    return _PROCESS_BYTES + 4 * (gradients + working) + 200 * batch.triples
