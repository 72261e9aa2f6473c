"""The link head's batches for a device: their fixed layout, and a sampler that runs there."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS, ScoreSpec
from kgtrain.core.arrays import ANCHOR_COLUMN, ANSWER_COLUMN, ROWS_AT_ONCE, SIDES, Floats, Triples
from kgtrain.core.score_models.parts import Array, library
from kgtrain.core.seeds import Stream, generator
from kgtrain.data.edges import EdgeOrder
from kgtrain.heads.link.loss import NEGATIVES, POSITIVES, RELATION_ROWS, damping, row_penalties
from kgtrain.heads.link.sampler import Batch
from kgtrain.kernels.cuda.devices import Device
from kgtrain.kernels.cuda.updates import Layout, Update
from kgtrain.storage.device import DeviceBatch
from kgtrain.storage.tables import Specs

_STRIDES = 1 << 14  # that are tried; at least a seventh share no factor
# A draw takes some hundred launches, so it serves many steps.
_WORDS_PER_DRAW, _MOST_STEPS = 1 << 22, 128


class StepLayout(Layout):
    """The entities are the anchors, the answers, the negatives, and then any supports.

    The input "floats" has the triples' weights, and then the candidates' logQ corrections.
    """

    def __init__(self, settings: Settings, specs: Specs, support_width: int = 0) -> None:
        batch, size = settings.batch, settings.batch.triples
        self._spec = ScoreSpec.of(settings.model)
        self.triples, self.chunks, self.support_width = size, size // batch.chunk, support_width
        self.negatives = settings.negatives(specs[ENTITIES].rows)
        self.candidates = self.negatives + batch.chunk * batch.neg_deg_sample  # of a chunk
        self.floats = size + self.chunks * self.candidates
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
        if PROJECTIONS in specs:
            reads[PROJECTIONS], self.matrices = size, PROJECTIONS
            # Row-wise Adagrad takes the positive scores' gradients apart from the negatives'.
            parts = [slice(2), slice(2, None)] if settings.train.row_wise else [slice(None)]
            updates += [Update(PROJECTIONS, slice(0, size), vectors=each) for each in parts]
        elif self._spec.model.fused == "bilinear":
            self.matrices, self.uses = RELATIONS, 1 + (settings.loss.regularizer == "DURA")
        damped = [each._replace(damping=damping(each.table, settings)) for each in updates]
        super().__init__(specs, reads, damped)

    def ids(self, turn: int, relations: Array, *entities: Array) -> dict[str, Array]:
        """Each table's occurrences (..., n), in batches that ask for tails (`turn` 0) or heads."""
        on = library(relations)
        if self._spec.inverse and turn:
            relations = relations + self.specs[RELATIONS].rows // 2
        ids = {ENTITIES: on.concat(entities, -1), RELATIONS: relations}
        if self._every:
            every = on.arange(self._every, device=relations.device)
            every = on.broadcast_to(every, (*relations.shape[:-1], self._every))
            ids[RELATIONS] = on.concat([relations, every], -1)
        return ids | {PROJECTIONS: relations} if self._spec.projected else ids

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
        return DeviceBatch(turn, self.ids(turn, *columns), inputs)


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
