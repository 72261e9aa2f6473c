"""The error and the logger through which the package speaks to its user."""

import logging

log = logging.getLogger("kgtrain")


class KgtrainError(Exception):
    """A failure that the user can act on. Commands print its message, and no traceback."""


class Interrupted(KeyboardInterrupt):
    """A signal has ended the work."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def warn(notes: list[str]) -> None:
    for note in notes:
        log.warning(note)
