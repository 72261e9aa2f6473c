"""Text that leaves the program: the log on standard error, and names escaped for each format."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

from kgtrain.core.errors import log

_LETTERS = {"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"}
# A spreadsheet would run it as a formula, or a CSV reader take it for a quoted field.
_ACTIVE = re.compile(r'[=@"]|[-+](?!\d*\.?\d+$)')


def for_tsv(text: str) -> str:
    text = re.sub(r"[\\\t\n\r]", lambda found: _LETTERS[found[0]], text)
    return "\\" * bool(_ACTIVE.match(text)) + text


def for_word2vec(text: str) -> str:
    return re.sub(r"[%\s]", lambda found: quote(found[0]), text)


def for_terminal(text: str) -> str:
    """So that no name can steer it."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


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
