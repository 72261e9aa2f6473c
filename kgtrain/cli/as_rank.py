"""A training command as one rank of a job that torchrun, or another launcher, has started."""

import os
import signal
import traceback
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from kgtrain.actions.request import Job
from kgtrain.cli.entry import exit_on_error
from kgtrain.errors import Interrupted
from kgtrain.options import ComputeSettings, ShardSettings
from kgtrain.system import SIGNALS, require_unix


def as_rank(
    name: str,
    flags: Mapping[str, Any],
    data: list[Path] | str | None,
    checkpoint: tuple[list[int], list[str] | None],
    lead: Callable[[Job], None],
) -> NoReturn:
    """Meet the other ranks. One of them then does `lead`, and the rest follow it.

    All must have the same `flags`, and the same `data` (its files, or else its name) or none.
    `checkpoint` is the progress of the one that this rank sees, and the launchers that may go on
    with it, or None for any.
    """
    status = 1
    try:
        with exit_on_error(name):
            _take_part(flags, data, checkpoint, lead)
        status = 0
    except SystemExit as stop:
        status = int(stop.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:  # a collective with a rank that has gone would never let Python shut down
        os._exit(status)


def _take_part(
    flags: Mapping[str, Any],
    data: list[Path] | str | None,
    checkpoint: tuple[list[int], list[str] | None],
    lead: Callable[[Job], None],
) -> None:
    require_unix("a job under a launcher")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # we name a fault, in one line
    from kgtrain.distributed.cluster import Cluster, Member
    from kgtrain.training.preflight import Ranks
    from kgtrain.training.ranks import Follower, ShardedTeam

    timeouts = ShardSettings.pick(flags).peer_timeout, ComputeSettings.pick(flags).hang_timeout
    cluster = Cluster(*timeouts)
    cluster.meet(Member(dict(flags), _digest(data), *checkpoint))

    def hear(number: int, _: object) -> None:
        if cluster.watch.lead in (None, cluster.rank):  # and it is not yet training
            raise Interrupted(number)
        cluster.watch.signal = number

    for number in SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, hear)
    try:
        group = cluster.join()
        if group.rank:
            Follower().run(group)
        else:
            ranks, has_data = Ranks(group, cluster.memory), cluster.members[cluster.rank].data
            lead(Job(ranks, sorted(cluster.launchers), cluster.resumes, has_data is not None))
            ShardedTeam(group).dismiss()
        group.barrier()
    except BaseException as cause:
        _ignore(SIGNALS)
        cluster.watch.leave(cause)
        raise
    _ignore(SIGNALS)
    cluster.watch.leave(None)


def _ignore(signals: Iterable[int]) -> None:
    """A launcher ends all ranks when one ends, and each has yet to say why."""
    for number in signals:
        signal.signal(number, signal.SIG_IGN)


def _digest(paths: list[Path] | str | None) -> str | None:
    from kgtrain.data.sources import is_builtin
    from kgtrain.model.files import checksum

    if isinstance(paths, str):
        return f"the built-in {paths.lower()}" if is_builtin(paths) else None
    if not (paths and all(map(Path.is_file, paths))):
        return None
    crc = zlib.crc32(str([checksum(path) for path in paths]).encode())
    return f"{sum(path.stat().st_size for path in paths):,} bytes with the checksum {crc:08x}"
