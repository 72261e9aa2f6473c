"""Asking for like entities or relations."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kgtrain.actions.predict import list_flags
from kgtrain.data.reading import Reading
from kgtrain.sections import require

if TYPE_CHECKING:
    from kgtrain.answers.source import Source

MEASURES = ("cosine", "dot", "l1", "l2", "ext_jaccard")
_STRANGER = "<text>"


def texts_of(flags: Mapping[str, Any]) -> dict[str, str]:
    require((flags["name"] is None) != (flags["text"] is None), "give NAME or --text, and not both")
    if (text := flags["text"]) is None:
        return {}
    require(isinstance(text, str) and bool(text.strip()), "--text must be one text")
    require(not flags["relations"], "--text describes an entity: drop --relations")
    return {_STRANGER: text}


def rows_for(source: "Source", flags: Mapping[str, Any], reading: Reading) -> list[dict[str, Any]]:
    from kgtrain.answers.similar import similar

    require(flags["measure"] in MEASURES, f"--measure must be one of {MEASURES}")
    top, names, types = list_flags(flags, reading)
    return similar(
        source,
        _STRANGER if flags["name"] is None else str(flags["name"]),
        top=top,
        measure=flags["measure"],
        of_relations=flags["relations"],
        names=names,
        types=types,
        is_exact=flags["exact"],
    )
