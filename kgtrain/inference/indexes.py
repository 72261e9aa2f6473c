"""A model's two indexes, for `predict` and for `similar`, and their files."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.config.spec import ENTITIES
from kgtrain.core import atomic, files
from kgtrain.core.arrays import SIDES, Floats, Ids, best, blocks_of
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.core.scorer import queries_of
from kgtrain.core.seeds import Stream, generator
from kgtrain.inference import sidecars
from kgtrain.inference.mixtures import rows_at_once
from kgtrain.inference.model import StoredModel
from kgtrain.kernels.index import AnnIndex, library
from kgtrain.kernels.scan import Scan

FEWEST_ENTITIES, _TOP = 1000, 10
_QUERIES = 200  # that tune an index, and as many others that measure it


class Indexes:
    def __init__(self, model: StoredModel) -> None:
        self._model, self._open = model, dict[str, AnnIndex | None]()
        self._lock = threading.Lock()

    def __getitem__(self, use: str) -> AnnIndex | None:
        """One that cannot be used gets a warning, since exact search does as well."""
        with self._lock:
            if use not in self._open:
                try:
                    self._open[use] = self._read(use)
                except KgtrainError as error:
                    self._open[use] = None
                    log.warning(f"the search is exact, as the index is of no use: {error}")
            return self._open[use]

    def _read(self, use: str) -> AnnIndex | None:
        if not (folder := self._model.folder):
            return None
        if use not in (sidecar := sidecars.read_sidecar(folder / sidecars.INDEX)):
            return None
        faiss, again = library(), "build it again with `kgtrain index`"
        with files.reading(path := folder / sidecars.INDEX_FILES[use]):
            require(sidecars.is_of(sidecar, self._model.arrays), f"it is another model's; {again}")
            own = sidecar[use]
            require(files.checksum(path) == own["crc"], f"it is damaged; {again}")
            try:
                with open(path, "rb") as file:  # on Windows, faiss opens only ASCII paths
                    lists = faiss.read_index(faiss.PyCallbackIOReader(file.read))
            except RuntimeError:
                raise KgtrainError(f"this faiss cannot read it; {again}") from None
            log.info(f"The search is by an index, with a recall@{_TOP} of {own['recall']:.3f}.")
            return AnnIndex(lists, own["measure"], int(own["probes"]), int(own["depth"]))

    @property
    def are_there(self) -> bool:
        folder = self._model.folder
        return bool(folder and sidecars.own_files(folder) & {*sidecars.INDEX_FILES.values()})

    def build(self) -> dict[str, float]:
        """Returns the recall of each."""
        model = self._model
        library()
        if not (model.folder and model.is_in_folder):
            raise KgtrainError(
                "an index is kept in the model's folder: save the model, and load that"
            )
        require(
            len(model.vectors[ENTITIES]) >= FEWEST_ENTITIES,
            f"an index takes {FEWEST_ENTITIES:,} entities or more; exact search is quick on fewer",
        )
        sidecars.require_own(model.folder, sidecars.INDEX, *sidecars.INDEX_FILES.values())
        model.verify()
        with atomic.new_files(model.folder) as new:
            recalls = self.write(new)
        with self._lock:
            self._open.clear()
        return recalls

    def write(self, folder: Path) -> dict[str, float]:
        """Into one that is not yet in use."""
        faiss, rows = library(), self._model.vectors[ENTITIES]
        random, sidecar = generator(0, Stream.INDEX), dict[str, Any]()
        for use, measure, vectors in self._uses(random):
            log.info(f"Building the index for {use}.")
            found = _best(Scan(rows, measure), vectors, use == "similar")
            index = AnnIndex.of(rows, measure, random).tuned(vectors[::2], found[::2])
            content = faiss.serialize_index(index.lists)
            crc = files.write(folder / sidecars.INDEX_FILES[use], [content])
            sidecar[use] = {"measure": measure, "probes": index.probes, "depth": index.depth}
            sidecar[use] |= {"recall": index.recall(vectors[1::2], found[1::2]), "crc": crc}
        whole = sidecars.with_fingerprint(sidecar, self._model.arrays)
        files.write(folder / sidecars.INDEX, files.json_blocks(whole))
        return {use: own["recall"] for use, own in sidecar.items()}

    def _uses(self, random: np.random.Generator) -> Iterator[tuple[str, str, Floats]]:
        """With the measure, and vectors like those that will be asked for."""
        graph, scorer = self._model.graph, self._model.scorer()
        sizes = len(graph.entities), len(graph.relations), len(graph.entities)
        triples = drawn = random.integers(sizes, size=(2 * _QUERIES, 3), dtype=np.int32)
        if (train := graph.splits.get("train")) is not None:
            triples = train[random.integers(len(train), size=2 * _QUERIES)]
        if not scorer.search:
            log.warning("this model's scores are no search among its rows, so predict stays exact")
        else:
            halves = zip(SIDES, np.split(triples, 2), strict=True)
            vectors = [scorer.vectors(side, *queries_of(half, side)) for side, half in halves]
            yield "predict", scorer.search[1], np.concatenate(vectors)
        yield "similar", "cosine", self._model.vectors[ENTITIES][drawn[:, 0]]


def _best(scan: Scan, vectors: Floats, finds_itself: bool) -> Ids:
    blocks = blocks_of(vectors, rows_at_once(len(scan.rows)))
    rows = (row for block in blocks for row in scan.scores(block, None))
    return np.stack([best(row, _TOP + finds_itself)[-_TOP:] for row in rows])
