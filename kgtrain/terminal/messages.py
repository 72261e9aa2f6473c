"""The log, on standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from kgtrain.errors import log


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
