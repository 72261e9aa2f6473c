"""Collectives whose sizes only the sender knows. They carry arrays and JSON, and no pickles."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from kgtrain.arrays import Ids
from kgtrain.distributed.group import Group


def swapped(group: Group, counts: Ids) -> Ids:
    """Row k of `counts` goes to worker k, and row k of the result comes from it."""
    ones, theirs = np.ones(group.size, np.int64), np.empty_like(counts)
    group.exchange(counts, ones, theirs, ones)
    return theirs


def dealt(group: Group, rows: np.ndarray, receivers: np.ndarray) -> np.ndarray:
    """Each row goes to its receiver. Returns those that came, in order, sender by sender."""
    sent = np.bincount(receivers, minlength=group.size)
    due = swapped(group, sent)
    incoming = np.empty((due.sum(), *rows.shape[1:]), rows.dtype)
    outgoing = np.ascontiguousarray(rows[np.argsort(receivers, kind="stable")])
    group.exchange(outgoing, sent, incoming, due)
    return incoming


def gathered(group: Group, rows: np.ndarray) -> tuple[np.ndarray, slice]:
    """The rows of all workers, who may have any number each, and the place of this one's."""
    sent = np.full(group.size, len(rows))
    due = swapped(group, sent)
    incoming = np.empty((due.sum(), *rows.shape[1:]), rows.dtype)
    group.exchange(np.concatenate([rows] * group.size), sent, incoming, due)
    start = int(due[: group.rank].sum())
    return incoming, slice(start, start + len(rows))


def shared(group: Group, rows: np.ndarray) -> np.ndarray:
    """The first worker's rows. The others give any rows of the same kind."""
    count = np.array([len(rows)], np.int64)
    group.broadcast(count)
    rows = np.empty((count[0], *rows.shape[1:]), rows.dtype) if group.rank else rows.copy()
    group.broadcast(rows)
    return rows


def told(group: Group, value: Any = None) -> Any:
    """The first worker's value."""
    return json.loads(shared(group, np.frombuffer(json.dumps(value).encode(), np.uint8)).tobytes())


def shared_arrays(group: Group, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The first worker's."""
    kinds = told(group, {name: (each.shape, each.dtype.str) for name, each in arrays.items()})
    found = {}
    for name, (shape, dtype) in kinds.items():
        found[name] = np.empty(shape, dtype) if group.rank else arrays[name].copy()
        group.broadcast(found[name])
    return found


def collected(group: Group, lines: list[str]) -> list[bytes]:
    """For the first worker, the lines of all."""
    text = np.frombuffer("".join(f"{line}\n" for line in lines).encode(), np.uint8)
    return dealt(group, text, np.zeros(len(text), np.int16)).tobytes().splitlines()
