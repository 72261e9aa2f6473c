"""What every command does around its work: messages, errors and exit status."""

import io
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kgtrain.errors import Interrupted, KgtrainError, log


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "note: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def messages(alone: bool = False) -> Iterator[None]:
    """In here the log goes to standard error and, if `alone`, to no handler of the caller's."""
    handler, level, propagates = _Messages(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = propagates and not alone
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates


@contextmanager
def command(name: str) -> Iterator[None]:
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
        sys.exit(128 + signal.SIGPIPE)
    except (KgtrainError, OSError, MemoryError) as error:
        sys.stderr.write(f"{name}: error: {str(error) or 'out of memory'}\n")  # whole, among ranks
        sys.exit(1)
    except KeyboardInterrupt as stop:
        with suppress(OSError):  # the signal may have ended the reader too
            sys.stderr.write(f"{name}: interrupted\n")
        sys.exit(128 + (stop.signal if isinstance(stop, Interrupted) else signal.SIGINT))


def warn(notes: list[str]) -> None:
    for note in notes:
        log.warning(note)
