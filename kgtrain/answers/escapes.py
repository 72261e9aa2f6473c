"""Names in formats that cannot hold them all as they are. Each escape can be undone."""

import re
from urllib.parse import quote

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
