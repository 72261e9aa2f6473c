"""All-to-all messages of records. Between ranks of one host, those go through shared memory.

A rank writes its message in a file in memory. A neighbour on its host is sent only the place of its
part, and reads that from the file, which Linux lets it open through /proc.
"""

import os
import secrets
import socket
import struct
import weakref
from contextlib import suppress
from itertools import accumulate, pairwise
from time import perf_counter

import numpy as np

from kgtrain.core.arrays import Floats, Ids, SharedArray
from kgtrain.distributed.group import Group, all_to_all_counts
from kgtrain.kernels.cpu.messages import record_starts

_WORD = 4  # bytes
_PLACE = struct.Struct("q")  # of a part in its sender's file, in bytes


class Message:
    """Rank by rank, and for each rank section by section, `counts[rank, section]` records.

    The parts of the ranks that are `near` come last, and each leaves room for a place in its stead.
    """

    floats: Floats

    def __init__(self, counts: Ids, strides: Ids, near: list[int]) -> None:
        # In lists, since a step has pushed NumPy's code out of the cache.
        self.sizes: list[int] = (counts @ strides).tolist()
        wire = self.sizes.copy()
        for rank in near:
            wire[rank] = _PLACE.size // _WORD
        *self.starts, self.size = accumulate(wire, initial=0)
        self.wire, self.on_wire, self.places = np.array(wire), self.size, self.starts.copy()
        for rank in near:
            self.starts[rank], self.size = self.size, self.size + self.sizes[rank]
        bounds, starts = np.empty(len(strides) + 1, np.int64), np.empty(counts.sum(), np.int64)
        record_starts(np.ascontiguousarray(counts), strides, np.array(self.starts), bounds, starts)
        self.sections = [starts[a:b] for a, b in pairwise(bounds.tolist())]  # of each record

    @property
    def ints(self) -> np.ndarray:
        return self.floats.view(np.int32)


class Messenger:
    """Every rank makes one at the same point. A message lasts until the next of its direction."""

    def __init__(self, group: Group) -> None:
        self.group, self.sent, self.waited = group, 0, 0.0
        self._outbox = self._inbox = np.empty(0, np.float32)
        self._last = range(0)  # the words of the outbox that a neighbour may still be reading
        self._file, key = -1, secrets.randbits(63)
        if hasattr(os, "memfd_create"):
            self._file = os.memfd_create(_name(key))
            weakref.finalize(self, os.close, self._file)
        own = np.tile([os.getpid(), self._file, key], (group.size, 1))
        self._files = [_opened(*each) for each in all_to_all_counts(group, own).tolist()]
        for each in filter((0).__le__, self._files):
            weakref.finalize(self, os.close, each)
        is_near = (np.array(self._files) >= 0) & (np.arange(group.size) != group.rank)
        self.near = np.flatnonzero(is_near & all_to_all_counts(group, is_near)).tolist()

    def blank(self, counts: Ids, strides: Ids) -> Message:
        """To fill, and then to `send`."""
        message = Message(counts, strides, self.near)
        start = 0 if message.size <= self._last.start else self._last.stop
        self._last = range(start, stop := start + message.size)
        if stop > len(self._outbox):
            self._outbox = self._memory(stop + stop // 4)
        message.floats = self._outbox[start:stop]
        for rank in self.near:
            place = _WORD * (start + message.starts[rank])
            _PLACE.pack_into(message.floats.data, _WORD * message.places[rank], place)
        return message

    def _memory(self, words: int) -> Floats:
        if self._file < 0:
            return np.empty(words, np.float32)
        os.ftruncate(self._file, _WORD * words)
        return SharedArray(os.dup(self._file), (words,), np.float32).array

    def counts_due(self, counts: Ids) -> Ids:
        """Those of the message that will come, for those of the one to send."""
        start = perf_counter()
        due = all_to_all_counts(self.group, counts)
        self.waited += perf_counter() - start
        return due

    def send(self, out: Message, due: Ids, strides: Ids) -> Message:
        """Returns the one that comes. By then every rank has read the one before."""
        came, start = Message(due, strides, self.near), perf_counter()
        if came.size > len(self._inbox):
            self._inbox = np.empty(came.size + came.size // 4, np.float32)
        came.floats = self._inbox[: came.size]
        wire = out.floats[: out.on_wire], out.wire, came.floats[: came.on_wire], came.wire
        self.group.exchange(*wire)
        for rank in self.near:
            (place,) = _PLACE.unpack_from(came.floats.data, _WORD * came.places[rank])
            part = came.floats[came.starts[rank] :][: came.sizes[rank]].data.cast("B")
            while part:  # one call reads 2 GB at most
                count = os.preadv(self._files[rank], [part], place)
                assert count, "a rank's message is shorter than it said"
                part, place = part[count:], place + count
        self.waited += perf_counter() - start
        self.sent += _WORD * sum(out.sizes)
        return came


def _name(key: int) -> str:
    return f"kgtrain {socket.gethostname()} {key}"


def _opened(process: int, descriptor: int, key: int) -> int:
    """That rank's file, or -1. On another host those numbers may stand for any other file."""
    path = f"/proc/{process}/fd/{descriptor}"
    with suppress(OSError):
        if os.readlink(path) == f"/memfd:{_name(key)} (deleted)":
            return os.open(path, os.O_RDONLY)
    return -1
