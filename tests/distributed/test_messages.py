"""Messages between ranks, of which some share a host."""

import os
import sys
import threading
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kgtrain.distributed import messages
from kgtrain.distributed.messages import Messenger
from tests.threads import ThreadGroup, in_threads

STRIDES = np.array([1, 5])


def record(sender, receiver, turn, section, number):
    return 1e4 * turn + 1e3 * sender + 1e2 * receiver + 50 * section + number


@settings(max_examples=40)
@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=5), st.integers(0, 99))
def test_every_record_comes_and_only_those_for_other_hosts_cross_the_wire(hosts, seed):
    size, host, exchange = len(hosts), threading.local(), ThreadGroup.exchange
    random, on_wire = np.random.default_rng(seed), np.zeros((len(hosts), len(hosts)), int)
    rounds = [random.integers(most, size=(size, size, 2)) for most in random.integers(1, 40, 8)]

    def counted(group, outgoing, sent, incoming, due):
        on_wire[group.rank] += sent * (outgoing.dtype == np.float32)
        exchange(group, outgoing, sent, incoming, due)

    def each_record(message, counts):
        for section, starts in enumerate(message.sections):
            owners = [(rank, k) for rank in range(size) for k in range(counts[rank, section])]
            for start, (rank, number) in zip(starts, owners, strict=True):
                yield message.floats[start : start + STRIDES[section]], rank, (section, number)

    def work(group):
        host.name, me = hosts[group.rank], group.rank
        messenger = Messenger(group)
        for turn, counts in enumerate(rounds):
            out = messenger.blank(counts[me], STRIDES)
            for words, rank, place in each_record(out, counts[me]):
                words[:] = record(me, rank, turn, *place)
            came = messenger.send(out, counts[:, me], STRIDES)
            for words, rank, place in each_record(came, counts[:, me]):
                assert (words == record(rank, me, turn, *place)).all()

    with (
        patch.object(messages.socket, "gethostname", lambda: host.name),
        patch.object(ThreadGroup, "exchange", counted),
    ):
        in_threads(size, work)
    is_near = np.equal.outer(hosts, hosts) & ~np.eye(size, dtype=bool) & (sys.platform == "linux")
    assert np.array_equal(on_wire, np.where(is_near, 2 * len(rounds), sum(rounds) @ STRIDES))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares messages")
def test_another_file_with_a_ranks_numbers_is_not_opened(tmp_path):
    with open(tmp_path / "other", "w") as file:
        assert messages._opened(os.getpid(), file.fileno(), 7) == -1
    for key, is_opened in {7: True, 71: False, 8: False}.items():
        with open(os.memfd_create(messages._name(key))) as file:
            found = messages._opened(os.getpid(), file.fileno(), 7)
        assert (found >= 0) == is_opened
        if is_opened:
            os.close(found)
