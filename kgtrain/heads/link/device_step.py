"""The link head's batches and steps on a device. A step reads nothing back, to be replayed."""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core.arrays import (
    ANCHOR_COLUMN,
    ANSWER_COLUMN,
    OTHER_SIDE,
    ROWS_AT_ONCE,
    SIDES,
    Floats,
    Ids,
    Side,
    Triples,
    blocks_of,
)
from kgtrain.core.seeds import Stream, generator
from kgtrain.core.timers import Timers
from kgtrain.data.edges import EdgeOrder
from kgtrain.distributed.group import Group
from kgtrain.heads.base import Worker
from kgtrain.heads.link.loss import (
    NEGATIVES,
    POSITIVES,
    RELATION_ROWS,
    SupportLosses,
    damping,
    named_losses,
    row_penalties,
)
from kgtrain.heads.link.sampler import ANCHOR_TYPE, Batch
from kgtrain.heads.link.steps import Objective, host_batches
from kgtrain.heads.steps import Steps
from kgtrain.kernels.cuda import choice
from kgtrain.kernels.cuda.devices import Device, device_of
from kgtrain.kernels.cuda.updates import Layout, Update
from kgtrain.kernels.losses import sampled_softmax_losses, triple_losses
from kgtrain.kernels.scores import bounded, matched, project, query
from kgtrain.storage.device import DeviceBatch, DevicePlan, DeviceStore
from kgtrain.storage.tables import Specs

Tensors = Mapping[str, Tensor]
Ends = tuple[Tensor, ...]
_STRIDES = 1 << 14  # that are tried; at least a seventh share no factor
# A draw takes some hundred launches, so it serves many steps.
_WORDS_PER_DRAW, _MOST_STEPS = 1 << 21, 128


class StepLayout(Layout):
    """The entities are the anchors, the answers, the negatives, and then any supports.

    The input "floats" has the triples' weights, and then the candidates' logQ corrections.
    """

    def __init__(self, settings: Settings, specs: Specs, support_width: int = 0) -> None:
        batch, size = settings.batch, settings.batch.triples
        self._spec = ScoreSpec.of(settings.model)
        self.triples, self.chunks, self.support_width = size, size // batch.chunk, support_width
        self.negatives = settings.negatives(specs[ENTITIES].rows)
        self.floats = size * (1 + batch.neg_deg_sample) + self.chunks * self.negatives
        self._every = specs[RELATIONS].rows if settings.loss.relation_prediction else 0
        ends, drawn = 2 * size, self.chunks * self.negatives
        entities = ends + drawn + size * support_width
        penalties = row_penalties(self._spec, settings)
        reads = {ENTITIES: entities, RELATIONS: size + self._every}

        on_ends, on_negatives = penalties[POSITIVES], penalties[NEGATIVES]
        single = ends * on_ends.once
        if settings.train.row_wise:
            updates = [Update(ENTITIES, slice(0, ends), True, on_ends, ends, single)]
            updates += [Update(ENTITIES, slice(ends, entities), False, on_negatives, drawn)]
        else:
            penalised = ends + drawn * bool(on_negatives.coefficient)
            updates = [Update(ENTITIES, slice(0, entities), False, on_ends, penalised, single)]
        relations = slice(0, reads[RELATIONS])
        updates += [Update(RELATIONS, relations, False, penalties[RELATION_ROWS], size)]
        if PROJECTIONS in specs:  # once for the positive scores, and once for the negative
            reads[PROJECTIONS], part = ends, size if settings.train.row_wise else ends
            updates += [Update(PROJECTIONS, slice(at, at + part)) for at in range(0, ends, part)]
        damped = [each._replace(damping=damping(each.table, settings)) for each in updates]
        super().__init__(specs, reads, damped)

    def ids(self, turn: int, relations: Tensor, *entities: Tensor) -> dict[str, Tensor]:
        """Each table's occurrences (..., n), in batches that ask for tails (`turn` 0) or heads."""
        if self._spec.inverse and turn:
            relations = relations + self.specs[RELATIONS].rows // 2
        every = torch.arange(self._every, device=relations.device)
        ids = {
            ENTITIES: torch.cat(entities, -1),
            RELATIONS: torch.cat([relations, every.expand(*relations.shape[:-1], -1)], -1),
        }
        return ids | {PROJECTIONS: relations.tile(2)} if self._spec.projected else ids

    def of_host(self, batch: Batch) -> DeviceBatch:
        columns = [batch.relations, batch.anchors, batch.answers, batch.negatives.ravel()]
        inputs: dict[str, Any] = {"floats": np.concatenate([batch.weights, batch.logq.ravel()])}
        if support := batch.support:  # whose masks allow for types
            columns.append(support.entities.ravel())
            counted = np.hstack([support.counted, support.candidates])
            inputs |= {"probabilities": support.probabilities, "counted": counted}
        elif batch.takes is not None:
            inputs |= {"takes": batch.takes, "types": batch.types}
        turn = SIDES.index(batch.side)
        return DeviceBatch(turn, self.ids(turn, *map(torch.from_numpy, columns)), inputs)


def scrambled(values: Tensor) -> Tensor:
    """`arrays.scrambled`, on signed integers, where >> brings in the sign."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        values = (values ^ (values >> shift & (1 << 64 - shift) - 1)) * (factor - 2**64)
    return values ^ (values >> 31 & (1 << 33) - 1)


class _Walks:
    """A walk starts at a random one of n things, and meets each once: its stride is prime to n."""

    def __init__(self, count: int, random: np.random.Generator, device: Device) -> None:
        strides = random.integers(1, count + 1, _STRIDES)
        self._count, self._strides = count, device.send(strides[np.gcd(strides, count) == 1])

    def at(self, keys: Tensor, steps: Tensor) -> Tensor:
        """Where the walk of each key is after so many steps."""
        strides = self._strides[scrambled(2 * keys) % len(self._strides)]
        return (scrambled(2 * keys + 1) % self._count + strides * steps) % self._count


class DeviceSampler:
    """A batch follows from (seed, step) alone, on any kind of device. It has no types.

    It sorts and stores nothing for a pass, which is a walk over the shuffled edges. A softmax's
    distinct negatives are the start of a walk over the entities.
    """

    def __init__(
        self,
        triples: Triples,
        weights: Floats | None,
        settings: Settings,
        layout: StepLayout,
        device: Device,
    ) -> None:
        self._layout, self._place, seed = layout, device.place, settings.compute.seed
        self._softmax, self._in_chunk = settings.loss.softmax, settings.batch.neg_deg_sample
        self._entities, count = layout.specs[ENTITIES].rows, len(triples)
        self._triples = device.zeros(count, 3, dtype=torch.int32)
        self._weights = None if weights is None else device.zeros(count)
        # How many edges have each entity for their answer, if a softmax needs to know.
        counted = self._entities if self._softmax and self._in_chunk else 0
        self._degrees = device.zeros(2, counted, dtype=torch.int32)
        order = EdgeOrder(count, seed)
        for start in range(0, count, ROWS_AT_ONCE):
            positions = order.positions(start, min(ROWS_AT_ONCE, count - start))
            part = slice(start, start + len(positions))
            block = device.send(triples[positions], self._triples[part])
            if weights is not None and self._weights is not None:
                device.send(weights[positions], self._weights[part])
            for side, degrees in zip(SIDES, self._degrees, strict=True):
                if len(degrees):
                    answers = block[:, ANSWER_COLUMN[side]].contiguous()
                    degrees.index_add_(0, answers, torch.ones_like(answers))
        random = generator(seed, Stream.NEGATIVES)
        self._keys = random.integers(2**60, size=(2, 2)).tolist()  # by turn: passes, negatives
        self._passes, self._samples = (_Walks(n, random, device) for n in (count, self._entities))
        self._steps = min(max(1, _WORDS_PER_DRAW // sum(layout.sizes)), _MOST_STEPS)
        self._drawn: dict[int, tuple[int, Tensor, Tensor]] = {}

    def batch(self, step: int) -> DeviceBatch:
        position, turn = divmod(step, 2)
        draw, index = divmod(position, self._steps)
        if turn not in self._drawn or self._drawn[turn][0] != draw:
            self._drawn[turn] = draw, *self._draw(turn, draw * self._steps)
        _, words, floats = self._drawn[turn]
        return DeviceBatch(turn, words[index], {"floats": floats[index]})

    def _numbers(self, first: int, *shape: int) -> Tensor:
        """(steps, *shape): a number for each place of each step, counted from the run's start."""
        size = int(np.prod(shape))
        numbers = torch.arange(self._steps * size, device=self._place) + first * size
        return numbers.view(self._steps, *shape)

    def _draw(self, turn: int, first: int) -> tuple[Tensor, Tensor]:
        layout, side, edges = self._layout, SIDES[turn], len(self._triples)
        pass_key, negatives_key = self._keys[turn]
        numbers = self._numbers(first, layout.triples)
        positions = self._passes.at(numbers // edges + pass_key, numbers % edges)
        columns = self._triples[positions].long().unbind(-1)
        anchors, answers = columns[ANCHOR_COLUMN[side]], columns[ANSWER_COLUMN[side]]
        floats = torch.ones(self._steps, layout.floats, device=self._place)
        if self._weights is not None:
            floats[:, : layout.triples] = self._weights[positions]
        if self._softmax:
            keys = self._numbers(first, layout.chunks, 1) + negatives_key
            negatives = self._samples.at(keys, torch.arange(layout.negatives, device=self._place))
            floats[:, layout.triples :] = self._logq(turn, answers, negatives)
        else:
            keys = self._numbers(first, layout.chunks, layout.negatives) + negatives_key
            negatives = scrambled(keys) % self._entities
        ids = layout.ids(turn, columns[1], anchors, answers, negatives.flatten(1))
        return layout.pack(ids), floats

    def _logq(self, turn: int, answers: Tensor, negatives: Tensor) -> Tensor:
        """As `Negatives.logq`."""
        expected = torch.full((), self._layout.negatives / self._entities, device=self._place)
        if self._in_chunk:
            answers = answers.unflatten(1, (self._layout.chunks, -1))
            degrees = self._degrees[turn][torch.cat([answers, negatives], -1).flatten(1)]
            expected = expected + (answers.shape[-1] - 1) / len(self._triples) * degrees
        return -expected.log()


class DeviceLoss:
    """Triples are shaped (C, m): by chunk. The penalties on rows are left to the merge."""

    def __init__(
        self, settings: Settings, layout: StepLayout, device: Device, support_losses: SupportLosses
    ) -> None:
        self._spec, self.settings = ScoreSpec.of(settings.model), settings.loss
        self._layout, self._support_losses = layout, support_losses
        self.precision, self._pairwise = choice.comparator(settings, device)
        self._in_chunk, chunk = settings.batch.neg_deg_sample, settings.batch.chunk
        self._zero = device.zeros()
        if not self.settings.softmax:
            shape = chunk, layout.negatives + chunk * self._in_chunk
            self._counted = ~(torch.eye(*shape, device=device.place).bool() & self._in_chunk)

    def losses(self, turn: int, rows: Tensors, ids: Tensors, inputs: Tensors) -> Tensor:
        """(4,): the positive, the negative and the relation loss, and the penalty on queries."""
        size, chunks, loss = self._layout.triples, self._layout.chunks, self.settings
        side: Side = "tail" if self._spec.inverse else SIDES[turn]
        weights, logq = inputs["floats"][:size] / size, inputs["floats"][size:].view(chunks, 1, -1)
        answers, anchors, candidates, support = ends = self._ends(rows[ENTITIES])
        relations, comparator = rows[RELATIONS], self._spec.comparator
        if loss.relation_prediction:
            relations, every = relations.split([size, len(relations) - size])
        relations = relations.unflatten(0, (chunks, -1))

        if self._spec.projected:
            scores = self._projected(side, ends, relations, rows)
        else:
            queries = query(self._spec, anchors, relations, side)
            scores = [matched(comparator, queries, answers)]
            scores.append(self._pairwise(comparator, queries, candidates))
            if loss.softmax:
                scores.append(matched(comparator, queries, anchors))
        positive, negative, *loop = (bounded(self._spec, each) for each in scores)
        admitted = self._admitted(inputs["takes"], inputs["types"]) if "takes" in inputs else None
        if self._layout.support_width:
            own = bounded(self._spec, matched(comparator, queries[:, :, None], support))
            own, shared = own.flatten(0, 1), (negative + logq).flatten(0, 1)
            losses = self._support_losses(own, inputs["probabilities"], shared, inputs["counted"])
            parts = [weights @ losses] * 2
        elif loss.softmax:
            scores = [positive, loop[0], negative + logq]
            losses = sampled_softmax_losses(scores, self._ends(ids[ENTITIES]), admitted)
            parts = [weights @ losses.flatten()] * 2
        else:
            counted = self._counted if admitted is None else self._counted & admitted[..., 1:]
            both = triple_losses(loss, positive, negative, counted)
            parts = [weights @ each.flatten() for each in both]

        relation_loss = penalty = self._zero
        if loss.relation_prediction:
            heads, tails = (anchors, answers) if side == "tail" else (answers, anchors)
            by_triple = self._relation_losses(heads, tails, every, ids[RELATIONS])
            relation_loss = loss.relation_prediction * (weights @ by_triple)
        if loss.regularizer == "DURA":
            back = query(self._spec, answers, relations, OTHER_SIDE[side])
            weight = loss.regularization_coef / size * self._spec.dura_weights[1]
            penalty = weight * (queries.square().sum() + back.square().sum())
        return torch.stack([*parts, relation_loss, penalty])

    def _ends(self, entities: Tensor) -> Ends:
        """Rows or ids: of answers (C, m), anchors, candidates (C, n) and supports (C, m, w)."""
        layout = self._layout
        chunk = layout.chunks, layout.triples // layout.chunks
        shapes = chunk, chunk, (layout.chunks, layout.negatives), (*chunk, layout.support_width)
        parts = entities.split([*map(math.prod, shapes)])
        anchors, answers, drawn, support = map(torch.unflatten, parts, [0] * 4, shapes)
        candidates = torch.cat([answers, drawn], 1) if self._in_chunk else drawn
        return answers, anchors, candidates, support

    def _admitted(self, takes: Tensor, types: Tensor) -> Tensor:
        """(C, m, 1 + n): whether a triple takes the type of its anchor, and of each candidate."""
        takes = takes.unflatten(0, (len(types), -1))
        shared = takes.gather(2, types[:, None].expand(-1, takes.shape[1], -1))
        return torch.cat([takes[..., ANCHOR_TYPE, None], shared], -1)

    def _projected(self, side: Side, ends: Ends, relations: Tensor, rows: Tensors) -> list[Tensor]:
        """Each triple sees candidates of its own, so there are no pairs for a kernel to share."""
        answers, anchors, candidates, _ = ends
        matrices = rows[PROJECTIONS].unflatten(0, (2, self._layout.chunks, -1)).unbind()
        scores, compared = [], (torch.stack([answers, anchors], 2), candidates.unsqueeze(1))
        for others, matrix in zip(compared, matrices, strict=True):
            own = project(anchors.unsqueeze(2), matrix)
            queries = query(self._spec, own, relations.unsqueeze(2), side)
            scores.append(matched(self._spec.comparator, queries, project(others, matrix)))
        positive, loop = scores[0].unbind(2)
        return [positive, scores[1], loop]

    def _relation_losses(self, heads: Tensor, tails: Tensor, every: Tensor, ids: Tensor) -> Tensor:
        # These models' scores are linear in the relation, and this is its coefficient.
        queries = query(self._spec, tails, heads, "head").flatten(0, 1)
        scores = bounded(self._spec, self._pairwise("dot", queries[None], every[None])[0])
        is_true = ids[: len(queries), None] == ids[len(queries) :]
        return scores.logsumexp(-1) - (scores * is_true).sum(-1)


@dataclass(eq=False)
class DeviceSteps(Steps):
    batches: Callable[[int], DeviceBatch]
    store: DeviceStore = field()  # with no default
    loss: DeviceLoss
    timers: Timers
    is_queued = True

    def __post_init__(self) -> None:
        self.precision, device = self.loss.precision, self.store.device
        self._lr, self._totals = device.zeros(), device.zeros(4)
        self._shares = device.send(np.array([0.5, 0.5, 1, 1], np.float32))  # of the four losses
        me = weakref.proxy(self)  # a cycle would keep the tables on the device after their run
        self._works = device.replayed(*(partial(DeviceSteps._compute, me, turn) for turn in (0, 1)))

    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        self.store.pull(partial(self._batch, step))
        self.timers.enter("forward")
        if step is not None:
            self.run(step % 2, lr)
        self.timers.enter("update")
        self.store.push(lr, partial(self._batch, upcoming))

    def run(self, turn: int, lr: float) -> None:
        """Queue the step whose batch is in that turn's slot."""
        self._lr.fill_(lr)
        self._works[turn]()

    def losses(self) -> dict[str, float]:
        self.timers.enter("forward")
        totals = self._totals.tolist()
        self._totals.zero_()
        return named_losses(self.loss.settings, *totals)

    def _batch(self, step: int | None) -> DeviceBatch | None:
        self.timers.enter("sample")
        batch = None if step is None else self.batches(step)
        self.timers.enter("update")
        return batch

    def _compute(self, turn: int) -> None:
        rows, ids, inputs = self.store.gather(turn)
        leaves = {name: each.detach().requires_grad_() for name, each in rows.items()}
        with (
            self.store.device.products(self.precision),
            torch.autograd.set_multithreading_enabled(False),
        ):
            losses = self.loss.losses(turn, leaves, ids, inputs)
            gradients = torch.autograd.grad(losses, [*leaves.values()], self._shares)
        by_table = dict(zip(leaves, gradients, strict=True))
        self._totals += losses.detach()
        self._totals[3:] += self.store.apply(turn, rows, by_table, self._lr)


def owned_rows(settings: Settings, specs: Specs, edges: Triples, group: Group) -> dict[str, Ids]:
    """Under --rel_part and --mix_cpu_gpu, the rows of the relations that no other worker reads."""
    reads_all = settings.loss.relation_prediction and group.size > 1
    if reads_all or not (settings.train.rel_part and settings.compute.mix_cpu_gpu):
        return {}
    directions = 1 + settings.model.inverse_relations
    mine = np.zeros(specs[RELATIONS].rows // directions, np.int64)
    for block in blocks_of(edges):
        mine[block[:, 1]] = 1
    group.sum(readers := mine.copy())
    ids = np.flatnonzero(np.tile(mine & (readers == 1), directions))
    return {name: ids for name in specs if name != ENTITIES}


def device_steps(worker: Worker, objective: Objective) -> DeviceSteps:
    settings, specs, compute = worker.settings, worker.tables.specs, worker.settings.compute
    device, layout = device_of(compute), StepLayout(settings, specs, objective.support_width)
    kept = owned_rows(settings, specs, worker.edges[0], worker.group)
    plan = DevicePlan(device, layout, compute, settings.train.async_update, kept)
    store = worker.tables.device_store(plan)
    rest = store, DeviceLoss(settings, layout, device, objective.support_losses), worker.timers
    if store.is_resident and not (settings.batch.typed_negatives or objective.support_width):
        return DeviceSteps(DeviceSampler(*worker.edges, settings, layout, device).batch, *rest)
    _, batches = host_batches(worker, objective)
    return DeviceSteps(lambda step: layout.of_host(batches(step)), *rest)
