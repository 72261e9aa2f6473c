"""Heartbeats and exit statuses, and workers that last between calls."""

from dataclasses import dataclass

import numpy as np
import pytest

from kgtrain.core.errors import log
from kgtrain.distributed import watchdog
from kgtrain.distributed.events import Finished
from kgtrain.distributed.supervisor import worker_pool
from kgtrain.distributed.watchdog import HUNG, Watchdog, describe, exit_status, root_causes


def test_the_longest_silence_is_named_but_not_the_watchers_own_sleep(monkeypatch):
    now = 0.0
    monkeypatch.setattr(watchdog.time, "monotonic", lambda: now)
    dog = Watchdog(2.5, HUNG)
    for now, beats in [(0, (0, 0, 0)), (1, (1, 1, 0)), (1000, (2, 1, 0))]:  # noqa: B007
        assert dog.check(dict(zip("abc", beats, strict=True))) is None
    now += 1
    assert dog.check({"a": 3, "b": 1, "c": 0}).startswith(
        "c hangs: it has made no progress for 2.5"
    )
    now += 1
    assert dog.check({"a": 4, "b": 1, "c": 0}).startswith("c hangs")
    assert dog.check({"a": 4, "b": 1}).startswith("b hangs")
    assert dog.check({"a": 4, "b": 2}) is None


def test_a_death_comes_before_the_failures_that_follow_from_it():
    statuses = {"done": 0, "stopped": exit_status(-15), "failed": 1}
    assert root_causes(statuses) == {"failed": 1}
    assert root_causes(statuses | {"killed": exit_status(-9)}) == {"killed": 137}
    assert "died of signal 9" in describe(137) and describe(255) == "ended with status 255"


@dataclass
class Tally:
    total: int = 0

    def add(self, group, report):
        group.sum(values := np.array([group.rank + 1]))
        self.total += int(values[0])

    def tell(self, group, report):
        log.warning("100% the same")
        report(Finished(group.rank, self.total))


@pytest.mark.parametrize(("workers", "total"), [(1, 2), (2, 6)])
def test_workers_keep_their_job_between_calls_and_say_a_thing_once(caplog, workers, total):
    events = []
    with worker_pool(Tally(), workers, 120) as call:
        for method in ("add", "add", "tell"):
            call(method, events.append)
        assert set(events) == {Finished(rank, total) for rank in range(workers)}
    assert caplog.messages == ["100% the same"]
