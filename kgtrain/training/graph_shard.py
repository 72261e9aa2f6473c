"""A graph as one rank sees it: its edges, and who owns each row. The lead decides both."""

import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from kgtrain.config.settings import Settings
from kgtrain.config.spec import ENTITIES
from kgtrain.config.weights import WEIGHTS
from kgtrain.core.arrays import (
    ANSWER_COLUMN,
    NO_TRIPLES,
    ROWS_AT_ONCE,
    SIDES,
    Side,
    Triples,
    blocks_of,
    file_of,
)
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.data import partitions
from kgtrain.data.domains import Domains
from kgtrain.data.edges import Edges
from kgtrain.data.files import map_array
from kgtrain.data.graph import Graph, occurrences
from kgtrain.data.partitions import Owners
from kgtrain.distributed.group import (
    Group,
    all_to_all,
    broadcast_arrays,
    broadcast_object,
    broadcast_rows,
    is_unanimous,
)
from kgtrain.inference.scope import Scope
from kgtrain.storage.shards import ListedPlacement, Locality, Placement
from kgtrain.training.shared_graph import edge_owners

_NO_OWNERS = np.empty(0, np.int16)
_NO_DEGREES = np.empty(0, np.int32)


class GraphShard:
    """Every rank makes it at the same point. Only the first has the `whole` graph."""

    def __init__(self, graph: Graph | None, settings: Settings, group: Group) -> None:
        self.whole, self.group = graph, group
        ranks, train, weights = group.size, NO_TRIPLES, None
        if graph:
            train, weights = graph.splits["train"], graph.weights
        needs_all = any(head.needs_all_edges for head in settings.heads)
        self.train: Triples = broadcast_rows(group, train) if needs_all else train
        if graph and len(train) < ranks:  # some edges then serve two ranks, so that each has one
            turns = np.arange(ranks) % len(train)
            train, weights = train[turns], None if weights is None else weights[turns]
        sizes = graph and [len(graph.entities), len(graph.relations)]
        self.entities, self.relations = broadcast_object(group, sizes)

        parts = graph.parts if graph else None
        by_entity = _NO_OWNERS if parts is None else partitions.onto_ranks(parts, ranks)
        self.by_entity = self._placed(broadcast_rows(group, by_entity), self.entities)
        source, by_relation = _EdgeSource(train, weights, group), _NO_OWNERS
        self.locality: Locality | None = None
        # A part of a cut is no fair sample of the entities.
        if settings.local_share(self.entities) and type(self.by_entity) is Placement:
            self.locality = self._by_answers(source, train, settings)
            self.edges = self.locality.edges["tail"]
        else:
            owners = _NO_OWNERS
            if graph:
                owners, by_relation = _owners(graph, train, settings, ranks)
            self.edges = source.scatter(owners)
        self._by_relation = broadcast_rows(group, by_relation)

        domains = Domains.for_run(graph, settings) if graph else None
        arrays = {n: getattr(domains, n) for n in ("types", "sets", "numbers")} if domains else {}
        self.domains = Domains(**found) if (found := broadcast_arrays(group, arrays)) else None
        scope = Scope.of(graph, settings.eval, None) if graph else Scope()
        lists = [broadcast_rows(group, ids) for ids in (scope.relations, scope.candidates)]
        typed = self.domains if settings.eval.typed_eval else None
        self.scope = Scope(settings.eval.eval_side, lists[0], lists[1], typed)

    def _by_answers(self, source: "_EdgeSource", train: Triples, settings: Settings) -> Locality:
        group, edges, degrees = self.group, dict[Side, Edges](), dict[Side, np.ndarray]()
        for side in SIDES:
            column, counts, owners = ANSWER_COLUMN[side], _NO_DEGREES, _NO_OWNERS
            if self.whole:
                counts = occurrences([train], [column], self.entities).astype(np.int32)
                is_hub = counts > settings.hub_degree(len(train))
                own = is_hub, group.size, settings.compute.seed
                owners = partitions.partition_by_answer(train[:, column], *own)
            edges[side] = source.scatter(owners)
            degrees[side] = broadcast_rows(group, counts if settings.needs_degrees else _NO_DEGREES)
        share = settings.local_share(self.entities)
        return Locality(self.by_entity, share, edges, degrees, source.count)

    def placement(self, table: str, rows: int) -> Placement:
        """A table with a row for each relation, or for its inverse too, follows the relations."""
        if table == ENTITIES:
            return self.by_entity
        if table == WEIGHTS:
            return Placement(rows, self.group.size)
        return self._placed(np.tile(self._by_relation, rows // self.relations), rows)

    def _placed(self, owners: Owners, rows: int) -> Placement:
        ranks = self.group.size
        return ListedPlacement(owners, ranks) if len(owners) == rows else Placement(rows, ranks)

    def to_rank(self, split: str) -> Triples:
        return self.whole.to_rank(split) if self.whole else NO_TRIPLES

    def partition(self, number: int | None) -> Edges:
        assert number == self.group.rank, "a rank has only its own edges"
        return self.edges


def _owners(graph: Graph, train: Triples, settings: Settings, ranks: int) -> tuple[Owners, Owners]:
    """Of the edges and, if they follow those, of the relations."""
    if graph.parts is not None and not settings.train.rel_part:
        edges = partitions.partition_by_tail(train, graph.parts, ranks, settings.compute.seed)
    else:
        edges = edge_owners(train, settings, ranks)
    if not settings.train.rel_part:
        return edges, _NO_OWNERS
    # A relation goes with its last edge: to the rank that has them all, if one does.
    by_relation = np.zeros(len(graph.relations), np.int16)
    for block, owners in zip(blocks_of(train), blocks_of(edges), strict=True):
        by_relation[block[:, 1]] = owners
    is_whole = partitions.counted(train[:, 1], len(by_relation)) > 0
    is_whole[np.flatnonzero(partitions.cross_relations(train[:, 1], ranks))] = False
    by_relation[~is_whole] = partitions.random_owners(np.flatnonzero(~is_whole), ranks)
    return edges, by_relation


def _checksum(block: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(block).data)


class _EdgeSource:
    """The first rank's edges. If all ranks see their file, each reads a share and passes it on."""

    def __init__(self, triples: Triples, weights: np.ndarray | None, group: Group) -> None:
        self._group, self._triples, self._weights = group, triples, weights
        path = file_of(triples)
        facts = len(triples), weights is not None, path and str(path)
        self.count, self._is_weighted, name = broadcast_object(group, facts)
        self._readers = group.size if name and self._is_shared(Path(name)) else 1

    def _is_shared(self, path: Path) -> bool:
        """Another host may have other data under that name, so each share is compared."""
        group, sums = self._group, np.zeros(self._group.size, np.int64)
        for number, block in enumerate(blocks_of(self._triples)):
            sums[number % group.size] += _checksum(block)
        group.broadcast(sums)
        is_seen = not group.rank
        if group.rank and path.parent.is_dir():
            try:
                self._triples = map_array(path)
                found = sum(map(_checksum, self._share(self._triples, group.size)))
                own = self._triples.shape, self._triples.dtype, found
                is_seen = own == ((self.count, 3), np.int32, sums[group.rank])
                require(is_seen, f"{path} is not as the lead has it")
            except KgtrainError as error:
                log.warning(f"the lead sends all edges, since on one host {error}")
        return is_unanimous(group, is_seen)

    def _share(self, rows: np.ndarray, readers: int) -> Iterator[np.ndarray]:
        """The readers take the blocks in turn."""
        for block in islice(blocks_of(rows), self._group.rank, None, readers):
            self._group.heartbeat.beat()
            yield block

    def scatter(self, owners: Owners) -> Edges:
        """This rank's edges, in their order. The first rank gives the owner of each."""
        group = self._group
        count = broadcast_rows(group, partitions.counted(owners, group.size))[group.rank]
        # By column, which is how a DGLGraph can hold them without a copy.
        triples = np.empty((3, count), np.int32).T
        self._fill(triples, self._triples, owners, self._readers)
        if not self._is_weighted:
            return triples, None
        weights = np.empty(count, np.float32)
        self._fill(weights, weights[:0] if self._weights is None else self._weights, owners, 1)
        return triples, weights

    def _fill(self, out: np.ndarray, rows: np.ndarray, owners: Owners, readers: int) -> None:
        group, filled, size = self._group, 0, readers * ROWS_AT_ONCE
        blocks = self._share(rows, readers) if group.rank < readers else iter(())
        for start in range(0, self.count, size):
            own = owners[start : start + size]
            own = all_to_all(group, own, (np.arange(len(own)) // ROWS_AT_ONCE).astype(np.int16))
            mine = all_to_all(group, next(blocks, out[:0]), own)
            out[filled : filled + len(mine)] = mine
            filled += len(mine)
