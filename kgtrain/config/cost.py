"""What a run will take. The times are nominal, never measured, so that a seeded run repeats."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kgtrain.config.buffer import BufferLayout
from kgtrain.config.compatibility import against_disk
from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, ScoreSpec, TableSpec
from kgtrain.config.weights import WEIGHTS

# With fewer, the standard error of an MRR is above 0.03, which exceeds what there is to decide.
LEAST_VALID = 100
PROCESS_BYTES = 300_000_000  # a worker with its libraries loaded
START_SECONDS = 5  # for workers to load their libraries
_CHUNK_SECONDS = 2.5e-4  # Python's share. A step has that of two chunks at least.
_ROW_SECONDS = 4e-9  # to read, differentiate and update one value of a row
_SCORE_SECONDS = 1.5e-9  # to take one score through the loss
_DRAW_SECONDS = 2e-10  # for one value of a sampled gradient
LINK_BITS = 1e10  # a second, from a host
_WIRE_SECONDS = 8 / LINK_BITS  # for a byte
_PACKING_SECONDS, _SOCKET_SECONDS = 8e-10, 4e-10  # of a core, for a byte that it sends and receives
_EXCHANGE_SECONDS, _PEER_SECONDS = 3e-3, 5e-5  # of a core, for a round and for each rank in it
_IN_STEP = 1.05  # ranks that are not overlapped wait for the slowest
_HUB_ANSWERS = 0.25  # the distinct hubs among a batch's answers, for each triple
_DISK_SECONDS = 1e-9  # for a byte read or written, as on a modest NVMe drive
_SEEK_SECONDS = 1.5e-5  # for a row that is read on its own
TRIPLES_A_SAMPLE = 500  # that share the sampled candidates of a validation
_SHARE_FOR_BUFFER = 0.95  # of the memory, with the workers. The rest is for files being written.
_STAGE_BYTES = 70_000_000  # that a worker takes to sort edges, and to hold those of a stage
SCSG_SLOWDOWN = 2.2  # a second gradient, and the sums
_KEPT_GRADIENT_BYTES = 2**28  # that a snapshot may take, however small the tables are
_AUTOGRAD_ROWS = 2  # whose updates take as long as a query without a kernel does
_WEIGHT_SECONDS = 1.5e-10  # for one use of a module's weight, forward and backward
_AUTOGRAD_SLOWDOWN = 15  # of a score that has no kernel, beside a fused distance
DEVICE_BYTES = 1_000_000_000  # CUDA's own, and a modest step's buffers
# The same for a recent GPU. These are estimates from its published rates.
_GPU_STEP_SECONDS, _GPU_ROW_SECONDS, _GPU_SCORE_SECONDS = 1e-4, 3e-11, 2e-11
_GPU_FLOPS, _GPU_DISTANCE_FLOPS = 1e14, 2e13
GPU_START_SECONDS = 15  # for further ranks to load their libraries, and to start CUDA and NCCL
_STAGING_SECONDS, _PLANNING_SECONDS = 6e-4, 7e-8  # of the host, for a step and a row that travel
_GPU_LINK_SECONDS = 1 / 5e10  # for a byte from one GPU to another
_HOST_ROW_SECONDS = 1.5e-9  # for it to gather and update one value


_RERANKER_PRODUCTS, _SHORTLIST_SECONDS, _NETWORK_SECONDS = 1e12, 1.5e-3, 1.5e-3  # two for a query
LEAST_JUDGED = 10  # validation triples, by which a reranker can be told to gain
RERANK_SHARE = 0.3  # of a time limit


@dataclass(frozen=True)
class RunFacts:
    """The defaults describe no real run. They serve to check flags before the data is read."""

    entities: int = 1000
    relations: int = 10
    train: int = 10_000
    valid: int = 1000  # as many as the user's flags let a validation rank
    has_test: bool = True
    cores: int = 1
    memory: int = 2**34  # bytes
    flops: float = 1e11  # of one core, in matrix products
    inputs: Mapping[str, Any] = field(default_factory=dict)  # that the heads have prepared
    linked: float = 0.0  # the share of validation triples whose two entities training links
    gpu_memory: int = 0  # bytes of the smallest GPU
    is_seeded: bool = False  # by the user, who may then expect the run to repeat


def step_seconds(settings: Settings, facts: RunFacts) -> float:
    batch, loss, model = settings.batch, settings.loss, settings.model
    width, triples = model.entity_dim, batch.triples
    negatives = settings.negatives(facts.entities)
    # A row that recurs is updated once, and a target's takes no part in the matrix products.
    rows = 4 * triples + triples // batch.chunk * negatives + target_rows(settings) // 4
    scores = negatives + batch.neg_deg_sample * batch.chunk
    if loss.relation_prediction:
        rows += 3 * triples + 2 * facts.relations
        scores += 2 * facts.relations
    # A distance gains less from a low precision, and takes more operations than a product.
    flops = (2 if loss.gradient_samples else 6 if model.score.is_product else 20) * width
    if not model.score.query:
        flops *= _AUTOGRAD_SLOWDOWN
    elif not model.score.fused:
        rows += _AUTOGRAD_ROWS * triples * (3 if loss.regularizer == "DURA" else 1)
    if model.score.has_matrices or model.score.is_projected:
        rows += (triples // 4 + min(triples, facts.relations)) * width
    if settings.compute.gpus:
        return _gpu_seconds(settings, facts, rows, triples * scores)
    draws = loss.gradient_samples * (1 + bool(loss.relation_prediction))
    by_triple = scores * (flops / facts.flops + _SCORE_SECONDS) + draws * width * _DRAW_SECONDS
    seconds = max(triples // batch.chunk, 2) * _CHUNK_SECONDS
    seconds += rows * width * _ROW_SECONDS + triples * by_triple
    seconds += _module_seconds(settings, facts)
    if settings.shards.sharded:
        sent = wire_bytes(settings, *pulled_rows(settings, facts.entities, facts.relations))
        seconds = round_seconds(settings, seconds, sent, leaving=sent, on_host=1)
    if settings.is_on_disk:  # which works while the workers compute
        moved = swapped_bytes(settings, facts.entities) / settings.epoch_steps(facts.train)
        seconds = max(seconds, moved * _DISK_SECONDS * settings.compute.num_proc)
    return seconds * (SCSG_SLOWDOWN if settings.variance.is_on else 1)


def _module_seconds(settings: Settings, facts: RunFacts) -> float:
    """As if each of its weights multiplied once in each use."""
    uses, weights = settings.batch.triples, _module_weights(settings)
    if settings.model.score.weights_by_relation:
        uses = min(uses, facts.relations)
    return weights * (_ROW_SECONDS + uses * _WEIGHT_SECONDS)


def _module_weights(settings: Settings) -> int:
    return math.prod(ScoreSpec.of(settings.model).module_shapes.get(WEIGHTS, (0,)))


def target_rows(settings: Settings) -> int:
    return settings.batch.triples * sum(head.targets for head in settings.heads)


def _gpu_seconds(settings: Settings, facts: RunFacts, rows: int, scores: int) -> float:
    model, compute, values = settings.model, settings.compute, rows * settings.model.entity_dim
    has_products = model.score.comparator in ("dot", "l2")
    by_float = 6 / _GPU_FLOPS if has_products else 20 / _GPU_DISTANCE_FLOPS
    seconds = _GPU_STEP_SECONDS + values * _GPU_ROW_SECONDS
    seconds += scores * (_GPU_SCORE_SECONDS + model.entity_dim * by_float)
    pulled = pulled_rows(settings, facts.entities, facts.relations)
    staging = _STAGING_SECONDS + sum(pulled) * _PLANNING_SECONDS
    if compute.mix_cpu_gpu:
        return seconds + staging + values * _HOST_ROW_SECONDS
    if settings.shards.sharded and compute.num_proc > 1:
        return seconds + staging + wire_bytes(settings, *pulled) * _GPU_LINK_SECONDS
    return seconds


def device_bytes(settings: Settings, entities: int, relations: int, edges: int) -> int:
    """The least that a GPU needs if it holds the tables, or its shard of them."""
    ranks = settings.compute.num_proc
    tables = table_bytes(settings, -(-entities // ranks), relations)[1]
    return DEVICE_BYTES + tables + edge_bytes(settings) * edges * (ranks == 1)


def edge_bytes(settings: Settings) -> int:
    return 12 + 4 * settings.loss.has_edge_importance


def run_seconds(settings: Settings, facts: RunFacts) -> float:
    return settings.rounds * step_seconds(settings, facts)


def ranking_seconds(settings: Settings, facts: RunFacts) -> float:
    """For one triple and one candidate, on one core or GPU."""
    width = settings.model.entity_dim
    if settings.compute.gpus:
        return 2 * (2 * width / _GPU_DISTANCE_FLOPS + _GPU_SCORE_SECONDS)
    seek = settings.is_on_disk * _SEEK_SECONDS / min(max(facts.valid, 1), TRIPLES_A_SAMPLE)
    return 2 * (4 * width / facts.flops + _SCORE_SECONDS + seek)


def reranker_queries(entities: int, dimension: int) -> int:
    """The most that a reranker learns from. Each is scored against all entities."""
    return int(min(max(_RERANKER_PRODUCTS / (entities * dimension), 2000), 32_000))


def reranker_seconds(settings: Settings, facts: RunFacts, queries: int = 0) -> float:
    """On all cores: to learn from so many queries or its usual number, and to rank the test.

    That is taken to be as large as the validation split.
    """
    width = settings.model.entity_dim
    queries = min(queries or reranker_queries(facts.entities, width), 2 * facts.valid)
    each = _SHORTLIST_SECONDS + 2 * width * facts.entities / facts.flops
    seconds = queries * (each + _NETWORK_SECONDS) + facts.valid * each * facts.has_test
    return seconds / facts.cores


def reranker_bytes(entities: int, triples: int, threads: int) -> int:
    return 20 * triples + (24 + 16 * threads) * entities + (1 + threads) * 2**27


def worker_bytes(settings: Settings, entities: int, relations: int) -> int:
    """An estimate that follows the batch, not the tables."""
    batch, model, negatives = settings.batch, settings.model, settings.negatives(entities)
    width, chunks = max(model.entity_dim, model.relation_dim), batch.triples // batch.chunk
    matrices = model.score.has_matrices + 2 * model.score.is_projected
    rows = 4 * batch.triples + chunks * negatives + target_rows(settings)
    gradients = min(rows, 2 * entities) * width
    gradients += min(batch.triples, 2 * relations) * (width + matrices * width**2)
    candidates = negatives + batch.neg_deg_sample * batch.chunk
    scores = batch.chunk * (candidates + bool(settings.loss.relation_prediction) * 2 * relations)
    if settings.is_fused:
        threads = min(settings.compute.num_thread, chunks)
        working = threads * (3 * scores + (6 * batch.chunk + 4 * negatives) * width)
    else:
        pairs = scores * (1 if model.score.is_product else width)
        working = 6 * (pairs + (batch.chunk * (1 + matrices * width) + negatives) * width)
    gradients += 3 * (weights := _module_weights(settings))
    # A module's layers keep their outputs, which are about its weights over its width.
    working += 4 * weights // width * (batch.triples if model.score.is_one_way else batch.chunk)
    drawn = 200 * batch.triples + 50 * chunks * negatives
    held = 4 * (gradients * (1 + settings.train.async_update) + working) + drawn
    return PROCESS_BYTES + held + _snapshot_bytes(settings, entities, relations, 4 * gradients)


def keeps_gradients(gradient_bytes: float, model_bytes: int) -> bool:
    """Whether a snapshot holds its batches' gradients, or else a copy of the model."""
    return gradient_bytes <= max(model_bytes, _KEPT_GRADIENT_BYTES)


def _snapshot_bytes(settings: Settings, entities: int, relations: int, step: int) -> int:
    if not settings.variance.is_on:
        return 0
    model, _ = table_bytes(settings, entities, relations)
    gradients = step * settings.variance.sizes(2**32)[0]
    return min(gradients, model) + (gradients if keeps_gradients(gradients, model) else model)


def _relation_width(settings: Settings) -> int:
    """The dimension of one relation, over all tables."""
    specs = ScoreSpec.of(settings.model).tables(0, 0)
    return sum(spec.width for name, spec in specs.items() if name not in (ENTITIES, WEIGHTS))


def table_specs(settings: Settings, entities: int, relations: int) -> dict[str, TableSpec]:
    """Of all heads."""
    found = (head.tables(settings, entities, relations) for head in settings.heads)
    return {name: spec for own in found for name, spec in own.items()}


def table_bytes(settings: Settings, entities: int, relations: int) -> tuple[int, int]:
    """Of the model, and of all that training holds: the optimiser's state too."""
    specs = table_specs(settings, entities, relations).values()
    values = sum(spec.rows * spec.width for spec in specs)
    state = sum(spec.rows for spec in specs) if settings.train.row_wise else values
    return 4 * values, 4 * (values + state)


def entity_bytes(settings: Settings) -> int:
    """Of a row, with its optimiser's state."""
    width = settings.model.entity_dim
    return 4 * (width + (1 if settings.train.row_wise else width))


def swapped_bytes(settings: Settings, entities: int) -> float:
    """That an epoch reads and writes, with the entity table on disk."""
    layout = BufferLayout.of(entities, settings.memory.buffer_rows)
    return 2 * max(layout.loads, 1) * entities * entity_bytes(settings)


def least_buffer_rows(settings: Settings, entities: int, edges: float) -> int:
    distinct = settings.negatives(entities) if settings.loss.softmax else 1
    batches = edges / (settings.triples * settings.compute.num_proc)
    return BufferLayout.least_rows(entities, distinct, batches)


def host_bytes(settings: Settings, entities: int, relations: int, edges: int) -> tuple[int, int]:
    """The memory that one host's workers share, and that of each. `edges` are of all splits."""
    each, rows = worker_bytes(settings, entities, relations), settings.memory.buffer_rows
    if not settings.is_on_disk:
        return table_bytes(settings, entities, relations)[1] + 12 * edges, each
    each += _STAGE_BYTES + 8 * entities * settings.needs_degrees
    rows = min(rows, entities)
    each += 30 * rows * settings.batch.typed_negatives  # which are sorted by type
    # A parent that starts workers loads their libraries too.
    libraries = PROCESS_BYTES * (settings.compute.num_proc > 1)
    return table_bytes(settings, rows, relations)[1] + libraries, each


def within_memory(settings: Settings, facts: RunFacts) -> Settings:
    """With the entity table in memory if it fits, and else on disk, with the largest buffer."""

    def needed(rows: int) -> int:
        own = settings.changed(buffer_rows=rows)
        shared, each = host_bytes(own, facts.entities, facts.relations, facts.train + facts.valid)
        return shared + each * settings.compute.num_proc

    rows, least = 0, least_buffer_rows(settings, facts.entities, facts.train)
    fits = needed(0) <= facts.memory
    if (
        not (fits or against_disk(settings))
        and least <= facts.entities
        and needed(least) < needed(0)
    ):
        spare = _SHARE_FOR_BUFFER * facts.memory - needed(least)
        rows = least + max(int(spare / (needed(least + 1) - needed(least))), 0)
        # Free memory varies a little from run to run, and a seeded one should repeat.
        rows = max(min(rows - rows % (1 << max(rows.bit_length() - 5, 0)), facts.entities), least)
    return settings.changed(buffer_rows=rows)


def wire_bytes(settings: Settings, entities: float, relations: float) -> float:
    """What a rank sends in a step that has so many distinct rows which may be any rank's."""
    values = entities * settings.model.entity_dim + relations * _relation_width(settings)
    values += _module_weights(settings)
    # A row goes out and its gradient comes back. Three words go with them.
    sent = 2 * values * (2 if settings.halves_rows else 4) + 12 * (entities + relations)
    return sent * (1 - 1 / settings.compute.num_proc)


def pulled_rows(settings: Settings, entities: int, relations: int) -> tuple[int, int]:
    """Those entities and relations, if few come twice."""
    batch, local = settings.batch, settings.local_share(entities)
    ends = batch.triples * (1 + (_HUB_ANSWERS if local else 1))
    drawn = batch.triples // batch.chunk * settings.negatives(entities) * (1 - local)
    return min(int(ends + drawn) + target_rows(settings), entities), min(batch.triples, relations)


def round_seconds(
    settings: Settings, step: float, sent: float, leaving: float, on_host: int
) -> float:
    """Of ranks whose `step` takes so long alone. Of the bytes `sent`, some are `leaving` a host."""
    working = step + _EXCHANGE_SECONDS + _PEER_SECONDS * settings.compute.num_proc
    working += sent * _PACKING_SECONDS + leaving * _SOCKET_SECONDS
    link = leaving * on_host * _WIRE_SECONDS
    return max(working, link) if settings.train.async_update else working * _IN_STEP + link
