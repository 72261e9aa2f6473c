"""The workers of a job as each sees the others, and their collectives. None carries a pickle."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kgtrain.core.arrays import Ids
from kgtrain.distributed.watchdog import Heartbeat


class Group:
    """A lone worker, who always agrees."""

    rank = 0
    size = 1

    def __init__(self, heartbeat: Heartbeat | None = None) -> None:
        self.heartbeat = heartbeat or Heartbeat()

    def barrier(self) -> None:
        """Wait until every worker is here."""

    def sum(self, values: np.ndarray) -> None:
        """Replace `values` by their sum over the workers."""
        self.start_sum(values)()

    def start_sum(self, values: Ids) -> Callable[[], None]:
        """The same, in the background. `values` hold the sum once the result has been called."""
        return lambda: None

    def broadcast(self, values: np.ndarray) -> None:
        """Replace `values` by the first worker's."""

    def exchange(self, outgoing: np.ndarray, sent: Ids, incoming: np.ndarray, due: Ids) -> None:
        """Worker k gets the next `sent[k]` rows of `outgoing`, and fills `due[k]` of `incoming`."""
        incoming[...] = outgoing

    def link_devices(self, device: Any, timeout: float, is_shared: bool = False) -> None:
        """Prepare for collectives between this `torch.device` and the other workers'.

        `is_shared` if any two workers have the same one.
        """

    def sum_on_device(self, values: Any) -> None:
        """`sum` for a contiguous tensor. One on a GPU needs linked devices."""
        if self.size > 1:
            self.sum(values.numpy())

    def exchange_on_device(self, outgoing: Any, sent: Ids, incoming: Any, due: Ids) -> None:
        """`exchange` for tensors. It is queued on the device's current stream."""
        incoming.copy_(outgoing)

    def close(self) -> None:
        pass


def is_unanimous(group: Group, vote: bool) -> bool:
    group.sum(votes := np.array([vote], np.int64))
    return bool(votes[0] == group.size)


def all_to_all_counts(group: Group, counts: Ids) -> Ids:
    """Row k of `counts` goes to worker k, and row k of the result comes from it."""
    ones, theirs = np.ones(group.size, np.int64), np.empty_like(counts)
    group.exchange(counts, ones, theirs, ones)
    return theirs


def all_to_all(group: Group, rows: np.ndarray, receivers: np.ndarray) -> np.ndarray:
    """Each row goes to its receiver. Returns those that came, in order, sender by sender."""
    sent = np.bincount(receivers, minlength=group.size)
    due = all_to_all_counts(group, sent)
    incoming = np.empty((due.sum(), *rows.shape[1:]), rows.dtype)
    outgoing = np.ascontiguousarray(rows[np.argsort(receivers, kind="stable")])
    group.exchange(outgoing, sent, incoming, due)
    return incoming


def all_gather(group: Group, rows: np.ndarray) -> tuple[np.ndarray, slice]:
    """The rows of all workers, who may have any number each, and the place of this one's."""
    sent = np.full(group.size, len(rows))
    due = all_to_all_counts(group, sent)
    incoming = np.empty((due.sum(), *rows.shape[1:]), rows.dtype)
    group.exchange(np.concatenate([rows] * group.size), sent, incoming, due)
    start = int(due[: group.rank].sum())
    return incoming, slice(start, start + len(rows))


def broadcast_rows(group: Group, rows: np.ndarray) -> np.ndarray:
    """The first worker's rows. The others give any rows of the same kind."""
    count = np.array([len(rows)], np.int64)
    group.broadcast(count)
    rows = np.empty((count[0], *rows.shape[1:]), rows.dtype) if group.rank else rows.copy()
    group.broadcast(rows)
    return rows


def broadcast_object(group: Group, value: Any = None) -> Any:
    """The first worker's value."""
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    return json.loads(broadcast_rows(group, text).tobytes())


def broadcast_arrays(group: Group, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The first worker's."""
    kinds, found = {name: (each.shape, each.dtype.str) for name, each in arrays.items()}, {}
    for name, (shape, dtype) in broadcast_object(group, kinds).items():
        found[name] = np.empty(shape, dtype) if group.rank else arrays[name].copy()
        group.broadcast(found[name])
    return found


def gather_lines(group: Group, lines: list[str]) -> list[bytes]:
    """For the first worker, the lines of all."""
    text = np.frombuffer("".join(f"{line}\n" for line in lines).encode(), np.uint8)
    return all_to_all(group, text, np.zeros(len(text), np.int16)).tobytes().splitlines()
