"""One rank's edges and rows, and through them the whole tables, as the first rank sees them."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES, ScoreSpec
from kgtrain.core import files
from kgtrain.core.arrays import Floats, Ids, Sliced
from kgtrain.core.timers import Timers
from kgtrain.data.graph import Graph
from kgtrain.distributed.group import Group, all_to_all, broadcast_object
from kgtrain.heads.link.loss import gradient_blocks
from kgtrain.heads.link.steps import Stepping
from kgtrain.heads.steps import Steps
from kgtrain.inference.evaluator import TRIPLES_PER_BLOCK, Evaluator
from kgtrain.inference.sharded import NO_TRIPLES, ShardedEvaluator
from kgtrain.storage.shards import Replica, Shard
from kgtrain.storage.tables import randomise
from kgtrain.training.growth import Growth
from kgtrain.training.shared_graph import ShardAssignment
from kgtrain.training.state import Ranking, table_specs


class ShardedHoldings:
    """Every rank makes one at the same point. The first gives the `graph`, and the others None."""

    def __init__(
        self, settings: Settings, graph: Graph | None, frozen: Growth | None, group: Group
    ) -> None:
        self._settings, self._group = settings, group
        self._graph = graph
        self._hand = hand = ShardAssignment.deal(graph, settings, group)
        self.entities = hand.entities.rows
        self.relations = hand.relations.rows // (1 + settings.model.inverse_relations)
        specs, row_wise = (
            table_specs(settings, self.entities, self.relations),
            settings.train.row_wise,
        )
        blocks = gradient_blocks(specs, settings).values()
        room = max(2 * TRIPLES_PER_BLOCK, *(b.capacity for b in blocks if b.table == ENTITIES))
        room = min(room, self.entities - hand.entities.count(group.rank))
        self._shards: dict[str, Shard] = {}
        for name, spec in specs.items():
            if name == ENTITIES:
                shard = Shard(spec, hand.entities, group.rank, row_wise, room)
            else:
                shard = Replica(spec, hand.relations, group.rank, row_wise, 0)
            if frozen:
                shard.freeze(partial(frozen.knows, name, relations=self.relations))
            self._shards[name] = shard

    @property
    def values(self) -> dict[str, Sliced]:
        return self._whole("values")

    @property
    def states(self) -> dict[str, Sliced]:
        return self._whole("state")

    def randomise(self) -> None:
        self._order("randomise")

    @contextmanager
    def edited(self) -> Iterator[Mapping[str, Floats]]:
        """In mapped files, which need not fit in memory."""
        with tempfile.TemporaryDirectory(prefix="kgtrain-") as folder:
            paths = {name: Path(folder, f"{name}.npy") for name in self._shards}
            with files.writing(Path(folder)):
                for name, path in paths.items():
                    files.write(path, files.array_blocks(self.values[name]))
            yield {name: np.asarray(np.load(path, "r+")) for name, path in paths.items()}
            for name, path in paths.items():
                files.read_into(path, self.values[name])

    def steps(self, group: Group, timers: Timers) -> Steps:
        specs = {name: shard.spec for name, shard in self._shards.items()}
        hand = self._hand
        parts = (hand.triples, hand.weights), hand.domains, hand.targets
        stepping = Stepping(self._settings, specs, *parts, group, timers)
        return stepping.on_shards(self._shards, self._group)

    def evaluator(self, ranking: Ranking, group: Group) -> Evaluator:
        """No rank can rank alone, whatever the `group`."""
        splits = self._graph.splits if self._graph else {}
        return ShardedEvaluator(
            ScoreSpec.of(self._settings.model),
            self._shards,
            self._graph.to_rank(ranking.split) if self._graph else NO_TRIPLES,
            [splits[name] for name in ranking.known if name in splits],
            ranking.settings,
            ranking.compute,
            self._group,
            ranking.most,
            ranking.is_cancelled,
            self._hand.scope,
        )

    def obey(self, order: list[Any], rows: Floats | None = None) -> Any:
        """This rank's part in one of the first rank's orders."""
        match order:
            case ["randomise"]:
                for number, shard in enumerate(self._shards.values()):
                    seed = self._settings.compute.seed
                    randomise(shard.trained, shard.spec, seed, number, self._group.rank)
            case ["extremes", name]:
                own = self._shards[name].trained
                ends = np.array([own.min(initial=0), own.max(initial=0)])
                return all_to_all(self._group, ends, np.zeros(2, np.int16))
            case ["read" | "write" as verb, name, part, start, stop]:
                shard, ids = self._shards[name], np.arange(start, stop)
                array = getattr(shard.table, part).array
                places, owners = shard.places(shard.own_among(ids)), shard.placement.owners(ids)
                if verb == "read":
                    return self._gathered(array[places], owners)
                rows, owners = (array[:0], owners[:0]) if rows is None else (rows, owners)
                array[places] = all_to_all(self._group, rows, owners)
        return None

    def _gathered(self, own: Floats, owners: Ids) -> Floats:
        by_rank = all_to_all(self._group, own, np.zeros(len(own), np.int16))
        rows = np.empty_like(by_rank)
        if len(rows):
            rows[np.argsort(owners, kind="stable")] = by_rank
        return rows

    def _order(self, *order: Any, rows: Floats | None = None) -> Any:
        return self.obey(broadcast_object(self._group, order), rows)

    def _whole(self, part: str) -> dict[str, Sliced]:
        shapes = {
            name: (shard.spec.rows, *getattr(shard.table, part).array.shape[1:])
            for name, shard in self._shards.items()
        }
        return {name: _WholeTable(self._order, name, part, shape) for name, shape in shapes.items()}


class _WholeTable:
    """A table's values or state. Each slice travels from or to the ranks that own its rows."""

    dtype = np.dtype(np.float32)

    def __init__(
        self, order: Callable[..., Any], name: str, part: str, shape: tuple[int, ...]
    ) -> None:
        self._order, self._name, self._part, self.shape = order, name, part, shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Floats:
        return self._order("read", self._name, self._part, *rows.indices(len(self))[:2])

    def __setitem__(self, rows: slice, values: Floats) -> None:
        self._order("write", self._name, self._part, *rows.indices(len(self))[:2], rows=values)

    def min(self) -> float:
        return self._order("extremes", self._name).min()

    def max(self) -> float:
        return self._order("extremes", self._name).max()
