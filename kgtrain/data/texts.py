"""The texts of entities and relations, from a file or a mapping."""

import os
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.data.descriptions import read_described
from kgtrain.data.graph import Names
from kgtrain.data.lines import shown
from kgtrain.errors import log
from kgtrain.sections import require


def read_texts(source: Any, encoding: str | None) -> tuple[Names, pa.Array]:
    """Distinct names, and a text for each, which may be empty."""
    if isinstance(source, str | os.PathLike):
        listed, texts = read_described("text", os.fspath(source), encoding)
        names = listed.unique()
        if len(names):
            first = shown(listed[0].as_py(), 50), shown(texts[0].as_py(), 50)
            log.info(f"{source} begins with the name {first[0]} and the text {first[1]}.")
        return names, texts.take(pc.index_in(names, value_set=listed))
    require(hasattr(source, "items"), "texts are given as a file's path, or as a dict by name")
    for name, text in source.items():  # a data frame has NaN for none
        is_none = text is None or (isinstance(text, float) and text != text)
        require(
            isinstance(text, str) or is_none, f"the text of {name!r} is no string: {text!r:.50}"
        )
    found = {str(k).strip(): v.strip() if isinstance(v, str) else "" for k, v in source.items()}
    return as_text([*found]), as_text([*found.values()])


def as_text(strings: list[str]) -> pa.Array:
    """A shell may give any bytes."""
    return pa.array([each.encode(errors="replace") for each in strings], pa.large_string())


def or_else(texts: pa.Array | None, others: pa.Array) -> pa.Array:
    if texts is None:
        return others
    texts = texts.cast(others.type).fill_null("")
    return pc.if_else(pc.equal(texts, ""), others, texts)


def texts_of(known: Names, source: Any, encoding: str | None, kind: str) -> pa.Array:
    """Of the graph's entities or relations, as `kind` says. Null for those that have none."""
    names, texts = read_texts(source, encoding)
    place = os.fspath(source) if isinstance(source, str | os.PathLike) else f"the texts of {kind}"
    rows = pc.index_in(known, value_set=names.cast(known.type))
    require(
        rows.null_count < len(known),
        f"{place} names none of the graph's {kind}, such as {shown(known[0].as_py())}",
    )
    if len(unknown := names.filter(pc.invert(pc.is_in(names, value_set=known.cast(names.type))))):
        log.warning(
            f"{place}: {len(unknown):,} texts are for {kind} that no triple has, such as "
            f"{shown(unknown[0].as_py())}" + "; `kgtrain add` adds them" * (kind == "entities")
        )
    found = texts.take(rows)
    if lacking := pc.equal(found.fill_null(""), "").true_count:
        log.info(f"{lacking:,} {kind} have no text, and go by their names.")
    return found
