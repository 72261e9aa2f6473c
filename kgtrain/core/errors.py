"""The error and the logger through which the package speaks to its user."""

import difflib
import logging
from collections.abc import Iterable, Sequence

log = logging.getLogger("kgtrain")
# Other programs' words for ours.
_WORDS = {
    "learning_rate": "lr",
    "max_step": "steps",
    "negatives": "neg_sample_size",
    "embedding_dim": "hidden_dim",
    "dim": "hidden_dim",
    "model": "model_name",
    "save_path": "output",
    "topk": "top",
    "k": "top",
}


class KgtrainError(Exception):
    """A failure that the user can act on. Commands print its message, and no traceback."""


class UnknownName(KgtrainError):
    """`suggestions` are the names that may have been meant."""

    def __init__(self, message: str, suggestions: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.suggestions = [*suggestions]


class UnclearColumns(KgtrainError):
    """Its advice counts columns as flags do. A traceback shows the note, and a command does not."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.add_note(
            "In Python, integer positions count from 0, so subtract 1 from each of those."
        )


class Interrupted(KeyboardInterrupt):
    """A signal has ended the work."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def warn(notes: list[str]) -> None:
    for note in notes:
        log.warning(note)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise KgtrainError(message)


def nearest(word: str, valid: Iterable[str], least: float = 0.0) -> str | None:
    """None if none is alike by that share."""
    spellings = {each.lower(): each for each in valid}
    spellings |= {theirs: ours for theirs, ours in _WORDS.items() if ours in spellings}
    found = difflib.get_close_matches(word.lower().replace("-", "_"), spellings, 1, least)
    return spellings[found[0]] if found else None


def hint(word: str, valid: Iterable[str], lead: str = "") -> str:
    """For the end of a message."""
    found = nearest(word, valid, 0.7)
    return f"; the nearest is {lead}{found}" if found else ""
