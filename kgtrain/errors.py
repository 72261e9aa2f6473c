"""The error and the logger through which the package speaks to its user."""

import logging

log = logging.getLogger("kgtrain")


class KgtrainError(Exception):
    """A failure that the user can act on. Commands print its message, and no traceback."""
