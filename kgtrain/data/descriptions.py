"""The types, labels and texts of entities and relations, from files of their own or from names."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.reading import Reading
from kgtrain.core.arrays import first_true
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.data.formats import open_table
from kgtrain.data.graph import Graph, Names, places_of
from kgtrain.data.strings import shown
from kgtrain.data.tables import Table, Wanted

# The names of the columns, from the likeliest on.
_ENTITY = ("id", "entity", "node", "relation", "name")
_WORDS = {
    "type": ("type", "kind", "category", "class"),
    "label": ("label", "name", "title"),
    "text": ("text", "description", "definition", "abstract", "summary"),
}


def described(graph: Graph, reading: Reading, keeps_others: bool = False) -> Graph:
    """With the types and labels that `reading` gives, in the place of any that it has."""
    before = graph
    if path := reading.entity_types:
        graph = replace(graph, types=_from_file(graph.entities, "type", path, reading.encoding))
    if path := reading.entity_labels:
        graph = replace(graph, labels=_from_file(graph.entities, "label", path, reading.encoding))
    if path := reading.relation_labels:
        labels = _from_file(graph.relations, "label", path, reading.encoding, "relations")
        graph = replace(graph, relation_labels=labels)
    if separator := reading.type_separator:
        parts = pc.split_pattern(graph.entities, separator, max_splits=1)
        has_prefix = pc.equal(pc.list_value_length(parts), 2)
        require(
            has_prefix.true_count > 0,
            f"no name has the --type_separator {separator!r}: {shown(graph.entities[0].as_py())}",
        )
        graph = replace(graph, types=pc.if_else(has_prefix, pc.list_element(parts, 0), ""))
    graph = graph.described_by(before) if keeps_others else graph
    if graph.types is not None and (count := pc.equal(graph.types, "").true_count):
        log.warning(f"{count:,} entities have no type, and together count as one more")
    return graph


def _from_file(
    known: Names, kind: str, path: str, encoding: str | None, of: str = "entities"
) -> pa.Array:
    listed, values = (own.cast(known.type) for own in read_described(kind, path, encoding))
    rows = _rows_of(known, listed, path, of)
    if unknown := places_of(listed, known).null_count:
        log.info(f"{path}: {unknown:,} rows name none of the graph's {of}.")
    return values.take(rows).fill_null("")


def texts_of(known: Names, source: Any, encoding: str | None, kind: str) -> pa.Array:
    """Of the graph's entities or relations, as `kind` says. Null for those that have none."""
    names, texts = read_texts(source, encoding)
    place = os.fspath(source) if isinstance(source, str | os.PathLike) else f"the texts of {kind}"
    rows = _rows_of(known, names, place, kind)
    if len(unknown := names.filter(places_of(names.cast(known.type), known).is_null())):
        log.warning(
            f"{place}: {len(unknown):,} texts are for {kind} that no triple has, such as "
            f"{shown(unknown[0].as_py())}" + "; `kgtrain add` adds them" * (kind == "entities")
        )
    found = texts.take(rows)
    if lacking := pc.equal(found.fill_null(""), "").true_count:
        log.info(f"{lacking:,} {kind} have no text, and go by their names.")
    return found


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


def read_described(kind: str, path: str, encoding: str | None) -> tuple[pa.Array, pa.Array]:
    """The names of a file's rows, and their values of this kind."""
    try:
        form = Reading(encoding=encoding)
        with open_table(Path(path), form, lambda row: bool(_places(row, kind))) as table:
            blocks = [*table.read(_wanted(table, kind))]
    except KgtrainError as error:
        if not re.search(
            "--(delimiter|skip_rows|(no_)?quoted|comments|data_format|table)", str(error)
        ):
            raise
        raise KgtrainError(
            f"{error}. Such flags are for the triples alone, so save this file as plain TSV or "
            f"CSV, with a column of names and one of {kind}s"
        ) from None
    none = pa.array([], pa.large_string())
    listed, values = (
        pa.concat_arrays([none, *(b.columns[role].cast(none.type) for b in blocks)])
        for role in ("entity", kind)
    )
    earlier = values.take(pc.index_in(listed, value_set=listed))
    if kind != "label" and (row := first_true(pc.not_equal(earlier, values))) is not None:
        name, *both = (shown(each[row].as_py()) for each in (listed, earlier, values))
        raise KgtrainError(f"{path} gives {name} two {kind}s, {' and '.join(both)}: keep one")
    return listed, values


def _wanted(table: Table, kind: str) -> Wanted:
    """A header in other words does no harm, since it names no entity."""
    names, after = table.names or [], -1
    if table.first_rows:
        first = max(table.first_rows, key=lambda row: row.width)
        names = first.fields[: max(2, first.width)]
        after = first.number if _places(names, kind) else -1
    require(bool(names), f"{table.name} is empty")
    places = _places(names, kind)
    require(
        bool(places or len(names) == 2),
        f"{table.name} must have two columns, of names and their {kind}s, or a header that "
        f"calls them id and {kind}; it has {', '.join(shown(name, 30) for name in names[:20])}",
    )
    return Wanted(places or {"entity": 0, kind: 1}, after, len(names), len(names))


def _places(header: list[str], kind: str) -> dict[str, int]:
    names = [re.sub("^(entity|node|relation)_", "", name.lower()) for name in header]
    entity = next((names.index(word) for word in _ENTITY if word in names), None)
    words = _WORDS[kind]
    if kind == "text":  # whose names may be of relations, or new, so that none can show a header
        entity = names.index("id") if "id" in names else 0 if {*words} & {*names[1:]} else entity
        words += _WORDS["label"] * (len(names) == 2)
    found = (names.index(word) for word in words if word in names)
    value = next((place for place in found if place != entity), None)
    return {} if entity is None or value is None else {"entity": entity, kind: value}


def _rows_of(known: Names, listed: pa.Array, source: str, kind: str) -> pa.Array:
    """The row of each known name, or null."""
    rows = places_of(known, listed.cast(known.type))
    require(
        rows.null_count < len(known),
        f"{source} names none of the graph's {kind}, such as {shown(known[0].as_py())}",
    )
    return rows


def as_text(strings: list[str]) -> pa.Array:
    """A shell may give any bytes."""
    return pa.array([each.encode(errors="replace") for each in strings], pa.large_string())


def or_else(texts: pa.Array | None, others: pa.Array) -> pa.Array:
    if texts is None:
        return others
    texts = texts.cast(others.type).fill_null("")
    return pc.if_else(pc.equal(texts, ""), others, texts)
