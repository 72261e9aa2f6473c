"""What every command does around its work, alone or as one rank of a launcher's job."""

import io
import os
import signal
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from kgtrain.core.errors import Interrupted, KgtrainError
from kgtrain.core.system import collect_rarely, require_unix
from kgtrain.core.terminal import messages
from kgtrain.training.request import LaunchedJob


@contextmanager
def command(name: str) -> Iterator[None]:
    collect_rarely()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack the script of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    with messages(), exit_on_error(name):
        yield


@contextmanager
def exit_on_error(name: str) -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would try the pipe again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + 13)  # as if by SIGPIPE
    except (KgtrainError, OSError, MemoryError) as error:
        sys.stderr.write(f"{name}: error: {str(error) or 'out of memory'}\n")  # whole, among ranks
        sys.exit(1)
    except KeyboardInterrupt as stop:
        with suppress(OSError):  # the signal may have ended the reader too
            sys.stderr.write(f"{name}: interrupted\n")
        sys.exit(128 + (stop.signal if isinstance(stop, Interrupted) else signal.SIGINT))


def as_rank(
    name: str,
    flags: Mapping[str, Any],
    data: list[Path] | str | None,
    checkpoint: tuple[list[int], list[str] | None],
    lead: Callable[[LaunchedJob], None],
) -> NoReturn:
    """Meet the other ranks. One of them then does `lead`, and the rest follow it.

    All must have the same `flags`, and the same `data` (its files, or else its name) or none.
    `checkpoint` is the progress of the one that this rank sees, and the launchers that may go on
    with it, or None for any.
    """
    status = 1
    try:
        with exit_on_error(name):
            require_unix("a job under a launcher")
            os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # we name a fault, in one line
            from kgtrain.distributed.cluster import Cluster, RankInfo
            from kgtrain.training.preflight import Ranks
            from kgtrain.training.workers import Follower, ShardedWorkers

            cluster = Cluster(me := RankInfo(dict(flags), _digest(data), *checkpoint))
            with cluster.group() as group:
                if group.rank:
                    Follower().run(group)
                else:
                    ranks, has_data = Ranks(group, cluster.memory), me.data is not None
                    lead(LaunchedJob(ranks, cluster.launchers, cluster.resumes, has_data))
                    ShardedWorkers(group).dismiss()
        status = 0
    except SystemExit as stop:
        status = int(stop.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:  # a collective with a rank that has gone would never let Python shut down
        os._exit(status)


def _digest(paths: list[Path] | str | None) -> str | None:
    from kgtrain.core.files import checksum
    from kgtrain.data.sources import is_builtin

    if isinstance(paths, str):
        return f"the built-in {paths.lower()}" if is_builtin(paths) else None
    if not (paths and all(map(Path.is_file, paths))):
        return None
    crc = zlib.crc32(str([checksum(path) for path in paths]).encode())
    return f"{sum(path.stat().st_size for path in paths):,} bytes with the checksum {crc:08x}"
