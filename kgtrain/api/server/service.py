"""The model that is served, and the threads that answer from it."""

import asyncio
import gc
import logging
import threading
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kgtrain.api.predict import PredictRequest
from kgtrain.core.arrays import SIDES
from kgtrain.core.errors import log
from kgtrain.data.graph import Graph
from kgtrain.inference import sidecars
from kgtrain.inference.context import Context
from kgtrain.inference.model import StoredModel
from kgtrain.inference.model_folder import version_at
from kgtrain.inference.predict import Predictor, Row
from kgtrain.inference.questions import Questions, labels_of
from kgtrain.inference.shortlists import Options

Answer = dict[str, Any]
_Asked = tuple[PredictRequest, Future[Answer]]
_LOOKS_AFTER = 0.5  # seconds, for another model


class _Served(NamedTuple):
    context: Context
    identity: str

    def answer(self, found: Answer, notes: list[str]) -> Answer:
        labels = _labels(self.context.graph, found.get("rows") or found.get("facts", []))
        return {"model": self.identity, **found, **labels, "warnings": notes}


class Service(logging.Filter):
    """A request takes the model once, so that all of its answer comes from one."""

    def __init__(
        self, model: StoredModel, path: Path | None, opened: Callable[[Path], StoredModel]
    ) -> None:
        self._local, self._is_closed = threading.local(), threading.Event()
        # One thread for each kind, so that memory is bounded and a slow kind holds up no other.
        self._threads = {kind: ThreadPoolExecutor(1) for kind in (*SIDES, "lookup", "other")}
        self._waiting: dict[str, deque[_Asked]] = {side: deque() for side in SIDES}
        _ready(model)
        # The libraries are loaded now. To search them at each replacement would stall all requests.
        gc.collect()
        gc.freeze()
        log.addFilter(self)
        with self._noting():  # or its notes would come twice
            self._served = _ready(model)
        if path:
            # It may have been replaced while the first one was made ready.
            seen = version_at(path) if model.is_in_folder or not model.folder else None
            threading.Thread(target=self._watch, args=(path, seen, opened), daemon=True).start()

    @property
    def identity(self) -> str:
        return self._served.identity

    def close(self) -> None:
        self._is_closed.set()
        for threads in self._threads.values():
            threads.shutdown(cancel_futures=True)
        log.removeFilter(self)
        gc.unfreeze()

    def _watch(self, path: Path, seen: Any, opened: Callable[[Path], StoredModel]) -> None:
        while not self._is_closed.wait(_LOOKS_AFTER):
            if (version := version_at(path)) != seen:
                seen = version
                try:
                    self._served = _ready(opened(path))
                    log.info(f"Serving the new model in {path}, as {self.identity}.")
                except Exception as error:  # whatever it is, the next model may be sound
                    log.warning(f"the earlier model is still served: {error}")
                gc.collect()  # the earlier one's tables

    def filter(self, record: logging.LogRecord) -> bool:
        """What is said about a question goes to whoever asked it, and not into the log."""
        notes = getattr(self._local, "notes", None)
        if notes is not None and record.levelno >= logging.WARNING:
            notes.append(record.getMessage())
        return notes is None

    @contextmanager
    def _noting(self) -> Iterator[list[str]]:
        self._local.notes = notes = list[str]()
        try:
            yield notes
        finally:
            self._local.notes = None

    async def answer(self, work: Callable[[Context], Answer], is_lookup: bool = False) -> Answer:
        def run() -> Answer:
            served = self._served
            with self._noting() as notes:
                return served.answer(work(served.context), notes)

        threads = self._threads["lookup" if is_lookup else "other"]
        return await asyncio.wrap_future(threads.submit(run))

    async def predict(self, request: PredictRequest) -> Answer:
        """Single questions that wait together are answered together, in one pass over the table."""
        names = [part for part in (request.head, request.relation, request.tail) if part]
        if [*map(len, names)] != [1, 1] or request.explain or request.candidates:
            return await self.answer(
                lambda context: {"rows": [*chain(*request.predictor([context]).answers())]}
            )
        side = "head" if request.tail else "tail"
        self._waiting[side].append((request, future := Future[Answer]()))
        self._threads[side].submit(self._predict_waiting, self._waiting[side])
        return await asyncio.wrap_future(future)

    def _predict_waiting(self, waiting: deque[_Asked]) -> None:
        served, groups = self._served, defaultdict(list)
        for request, future in (waiting.popleft() for _ in range(len(waiting))):
            if future.set_running_or_notify_cancel():
                with _failing([future]), self._noting() as notes:
                    own = request.predictor([served.context])
                    groups[repr(own.options)].append((own, future, notes))
        for group in groups.values():
            with _failing([future for _, future, _ in group]), self._noting():
                parts = zip(*(own.questions[:2] for own, *_ in group), strict=True)
                pools, columns = map(np.concatenate, parts)
                questions = Questions(pools, columns, np.ones(len(group), int))
                answers = Predictor([served.context], questions, group[0][0].options).answers()
                for (_, future, notes), rows in zip(group, answers, strict=True):
                    future.set_result(served.answer({"rows": rows}, notes))


@contextmanager
def _failing(futures: list[Future[Answer]]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for future in (future for future in futures if not future.done()):
            future.set_exception(error)


def _ready(model: StoredModel) -> _Served:
    """It has answered once, so that no request waits for what is worked out the first time."""
    model.settings.require_function()
    model.verify()
    context = Context(replace(model, is_read_only=True))
    first = model.graph.splits["train"][0] if "train" in model.graph.splits else np.zeros(3)
    questions = Questions(np.tile(first.astype(np.int32), (2, 1, 1)), np.array([0, 2]))
    for _ in Predictor(
        [context], questions, Options(1, paths=int(bool(model.graph.splits)))
    ).answers():
        pass
    graph = model.graph
    texts = (getattr(graph, name) for name in ("entities", "relations", *graph.descriptions))
    sums = [zlib.crc32(own.buffers()[2] or b"") for own in texts]
    parts = sidecars.fingerprint(model.arrays), graph.counts, model.reranker is None, sums
    return _Served(context, f"{zlib.crc32(repr(parts).encode()):08x}")


def _labels(graph: Graph, rows: list[Row]) -> Answer:
    """Of the names within the rows' facts, paths and links."""
    if graph.labels is None and graph.relation_labels is None:
        return {"labels": {}, "relation_labels": {}}
    linked = [*rows, *(link for row in rows for link in row.get("links", ()))]
    facts: list[Any] = [(own.get("head"), own.get("relation"), own.get("tail")) for own in linked]
    for row in rows:
        facts += chain(*row.get("paths", ()), *(rule["grounding"] for rule in row.get("rules", ())))
    entities = {name for fact in facts for name in fact[::2]} - {None}
    return {
        "labels": labels_of(graph, sorted(entities), are_relations=False),
        "relation_labels": labels_of(graph, sorted({fact[1] for fact in facts} - {None}), True),
    }
