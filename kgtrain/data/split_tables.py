"""A table for each split, to a graph, with the checks that take more than one row or one table."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.reading import FILES, FOR_FORMATS, TEXTS, Reading, Weights
from kgtrain.core.errors import KgtrainError, UnclearColumns, log, require
from kgtrain.data import headers
from kgtrain.data.annotations import Annotations, with_kgtk_literals
from kgtrain.data.columns import FALSE, TRUE, Columns, choose_columns, is_header
from kgtrain.data.delimited import QUOTE_REMEDY, DelimitedText
from kgtrain.data.folders import Parts
from kgtrain.data.formats import open_table
from kgtrain.data.frames import Frame, table_in_memory
from kgtrain.data.graph import Graph, places_of, with_one_spelling
from kgtrain.data.headers import SCOPE
from kgtrain.data.strings import are_empty, may_hold, shown
from kgtrain.data.tables import ENDS, TRIPLE, RowBlock, Table
from kgtrain.data.triples import encode_graph

_YES, _NO = ["true", "t", "yes", "1"], ["false", "f", "no", "0", "", "na"]
_MARKS = dict.fromkeys(TRUE, "true") | dict.fromkeys(FALSE, "false")
_PASSED_OVER = {
    "repeats": "rows repeat the header, and are passed over",
    "negated": "rows are negated, so no facts, and are passed over",
    "false": "rows are false triples, and are not trained on",
}


class SplitTables:
    """`main` is the split that is to be trained on, or ranked."""

    def __init__(self, reading: Reading, weights: Weights, main: str) -> None:
        self._reading, self._weights, self._main = reading, weights, main
        self._read: dict[str, tuple[Table, Columns]] = {}  # of each split's first part
        self._annotations, self._has_files = Annotations(), False
        self._false: dict[str, list[RowBlock]] = defaultdict(list)
        self._marks: dict[str, set[str]] = defaultdict(set)  # in a fourth column that is not read
        self._later_parts: list[tuple[str, int, str]] = []  # with no header: split, triple, place
        self._commented: tuple[str, bool] | None = None  # a line with #, and if all its file's are

    def graph(self, sources: Mapping[str, Any]) -> Graph:
        """A source is some `Parts`, a `Table`, or a table in memory."""
        names = {s: f"the {s} data" if len(sources) > 1 else "the data" for s in sources}
        graph = encode_graph({s: self._blocks(s, sources[s], names[s]) for s in sources})
        graph, (main, _) = self._annotated(with_one_spelling(graph)), self._read[self._main]
        is_for_model = self._weights is Weights.IGNORED  # which refuses unknown names
        has_rows = len(graph.splits[self._main]) > 0 or (is_for_model and self._main in self._false)
        require(has_rows, f"{main.name} holds no triples")
        require(
            self._reading.truth_column in (None, "")
            or any("truth" in columns.wanted.places for _, columns in self._read.values()),
            f"the data has no column {self._reading.truth_column!r}, for --truth_column",
        )
        self._check_comments(graph)
        if not is_for_model:
            self._check_headers(graph)
            self._check_first_rows(graph)
            self._check_later_rows(graph)
            self._check_order(graph)
        false = {split: encode_graph({"test": blocks}) for split, blocks in self._false.items()}
        return replace(graph, false_triples=false)

    def _tables(self, split: str, source: Any, name: str) -> Iterator[tuple[Table, bool]]:
        """Each with whether its folders name columns that it lacks."""
        if not isinstance(source, Parts):
            yield source if isinstance(source, Table) else table_in_memory(name, source), False
            return
        reading = replace(self._reading, table=source.table or self._reading.table)
        self._has_files = True
        if len(source.files) > 1:
            first, last = source.files[0], source.files[-1]
            log.info(f"{len(source.files):,} files are read as one table, from {first} to {last}.")
        for number, file in enumerate(source.files):
            scope, keys = f"{split}{number}", source.keys(file)
            with open_table(file, reading, partial(is_header, reading), scope, keys) as table:
                yield table, bool(keys.keys() - {*(table.names or ())})

    def _blocks(self, split: str, source: Any, name: str) -> Iterator[RowBlock]:
        """`name` is for a source that has none."""
        reading, weights, counts = self._reading, self._weights, Counter[str]()
        if weights is Weights.READ and split != "train":
            weights = Weights.IGNORED
        # A column that varies among the training triples too is likelier to be a sign or a time.
        _, train = self._read.get("train", (None, None))
        is_plain = not train or train.wanted.most < 4 or self._marks.get("train") == {"true"}
        may_have_false = split != "train" and is_plain
        for table, lacks_keys in self._tables(split, source, name):
            if not (table.names or table.first_rows):
                continue
            columns = choose_columns(table, reading, weights, may_have_false)
            require(
                not (lacks_keys and "relation" in columns.constants),
                f"{table.name} has no relations, and only in Parquet are the names of its folders "
                "read as a column: write the parts as Parquet",
            )
            self._admit(split, table, columns)
            before = counts["facts"]
            if before and not columns.header:
                self._later_parts.append((split, before, f"{table.place} {table.first_rows[0][0]}"))
            yield from self._facts(split, table, columns, counts)
            if isinstance(table, DelimitedText) and table.comments and not self._commented:
                is_whole = table.comments >= counts["facts"] - before
                self._commented = f"{table.place} {table.first_comment}", is_whole
        if split not in self._read:
            part = " past --skip_rows" if reading.skip_rows else ""
            require(split != self._main, f"{table.name} is empty{part}, and holds no triples")
            return
        name = name if len(getattr(source, "files", ())) > 1 else table.name
        for kind, outcome in _PASSED_OVER.items():
            if counts[kind] and (kind != "false" or split == "train"):
                log.warning(f"{name}: {counts[kind]:,} {outcome}")
        if self._marks.get(split) == {"true", "false"}:
            log.warning(
                f"the fourth column of {name} may mark false triples, and every row counts as a "
                "fact: if it does, add --truth_column 4, and otherwise --truth_column ''"
            )
        if split in self._false:
            log.info(
                f"{name}: {counts['false']:,} rows are marked as false, for `kgtrain eval MODEL "
                "DATA` to classify. If the mark means something else, add --truth_column ''."
            )

    def _admit(self, split: str, table: Table, columns: Columns) -> None:
        for earlier in self._read.values():
            _check_alike(earlier, (table, columns))
        if first := self._read.get(split):
            ours, theirs = (_names_read(each) for each in (first[1], columns))
            require(
                not (ours and theirs) or ours == theirs or bool(headers.by_words(theirs)),
                f"the columns of {table.name} ({_shown(theirs)}) are not those of {first[0].name} "
                f"({_shown(ours)}): give every part the same header",
            )
            return
        self._read[split] = table, columns
        if split == self._main:
            self._warn_of_unused_flags(table, columns)

    def _facts(
        self, split: str, table: Table, columns: Columns, counts: Counter[str]
    ) -> Iterator[RowBlock]:
        def counted(kind: str, rest: RowBlock) -> RowBlock:
            counts[kind] += len(block) - len(rest)
            return rest

        for block in table.read(columns.wanted):
            if columns.header and not table.names:
                block = counted("repeats", _without_header(block, columns))
            if columns.wanted.has_literals and not self._reading.keep_literals:
                block = with_kgtk_literals(block)
            if not len(block := self._annotations.facts(block)):
                continue
            block = counted("negated", _affirmed(block))
            _check_names(table, block)
            block = _completed(block, columns)
            if "mark" in block.columns:
                words = pc.utf8_lower(block.columns["mark"]).unique().to_pylist()
                self._marks[split] |= {_MARKS.get(word, "other") for word in words}
            if "truth" in block.columns:
                is_false = _are_false(block, is_strict=self._reading.truth_column is not None)
                if split != "train" and is_false.true_count:
                    self._false[split].append(block.only(*TRIPLE).without(pc.invert(is_false)))
                block = counted("false", block.without(is_false))
            if len(block):
                if split == self._main and not counts["facts"]:
                    _log_first_triple(columns, block)
                counts["facts"] += len(block)
                yield block

    def _annotated(self, graph: Graph) -> Graph:
        """With the types, labels and texts that other rows gave."""
        found, texts = self._annotations, {}
        for kind, names, values in found.lists():
            for known, flag in zip((graph.entities, graph.relations), TEXTS, strict=True):
                if (own := values.take(places_of(known, names))).null_count == len(own):
                    continue
                if kind == "text":
                    texts[flag] = known.filter(own.is_valid()), own.drop_null()
                elif known is graph.entities or kind == "label":
                    field = f"{kind}s" if known is graph.entities else "relation_labels"
                    bare = Graph(graph.entities, graph.relations, {})
                    graph = graph.described_by(replace(bare, **{field: own}))
        if found.described:
            log.info(f"{found.described:,} rows give labels, types or texts, and are no triples.")
        if found.left_out:
            log.warning(
                f"{found.left_out:,} triples have a literal for their tail, and are left out; "
                "--keep_literals makes entities of all literals"
            )
        return replace(graph, texts=texts)

    def _warn_of_unused_flags(self, table: Table, columns: Columns) -> None:
        used = {
            *table.uses,
            *["data_format"] * self._has_files,
            *["keep_literals"] * columns.wanted.has_literals,
        }
        used |= {"encoding"} if self._reading.given().keys() & FILES else set()
        unused = {*FOR_FORMATS, "keep_literals", *["header"] * bool(table.names)} - used
        self._reading.note_unused(unused, table.name)

    def _check_comments(self, graph: Graph) -> None:
        if not self._commented or self._reading.comments is not None:
            return
        (place, is_whole), are_comments = self._commented, headers.are_commented_out(graph)
        if are_comments is not False and not is_whole:
            text = (
                f"{place} begins with #: if such lines are comments, add --comments, and if they "
                "are triples, add --no_comments"
            )
            require(not are_comments, text)
            log.warning(text)

    def _check_headers(self, graph: Graph) -> None:
        """pandas, for one, takes the first triple of a file for the names of its columns."""
        among = {"head": graph.entities, "relation": graph.relations, "tail": graph.entities}
        for table, columns in self._read.values():
            places = columns.wanted.places
            names = {role: columns.header[places[role]] for role in places if columns.header}
            known = [r for r in TRIPLE if r in names and pc.index(among[r], names[r]).as_py() >= 0]
            if len(known) >= 2:
                log.warning(
                    f"the header of {table.name} looks like a triple, and is not used as one"
                )

    def _check_first_rows(self, graph: Graph) -> None:
        if self._reading.header is not None:
            return
        bare = {s: table for s, (table, columns) in self._read.items() if not columns.header}
        is_likely = headers.undeclared_headers(graph, bare)
        for split, table in bare.items():
            number, fields = table.first_rows[0]
            if split in is_likely:
                cause = "most of its names are in no other row"
            elif table.is_text and len(fields) > 2 and headers.is_numbered(fields):
                cause = "pandas numbers columns so"
            else:
                continue
            text = (
                f"{table.place} {number} may be a header, since {cause} ({_shown(fields)}): "
                "add --header if it is one, or --no_header if it is a triple"
            )
            require(not is_likely.get(split), text)
            log.warning(text)
        starts = [graph.splits[split][at : at + 1] for split, at, _ in self._later_parts]
        for number in headers.with_lone_names(graph, starts)[:1]:
            log.warning(
                f"{self._later_parts[number][2]} may be a header, since no other row has its "
                "names: give every part a header or none, or add --no_header if it is a triple"
            )

    def _check_later_rows(self, graph: Graph) -> None:
        tables = [table for table, _ in self._read.values() if isinstance(table, DelimitedText)]
        may_have_one = tables and self._reading.header is not False
        if may_have_one and (row := headers.header_among_rows(graph)):
            text = (
                f"{' or '.join(table.name for table in tables)} has a row like a header "
                f"({_shown(row)}): give joined files one header, and one order of columns"
            )
            flag = "--header" if self._read[self._main][1].header else "--no_header"
            require(bool(self._reading.header), f"{text}; if it is a triple, add {flag}")
            log.warning(text)

    def _check_order(self, graph: Graph) -> None:
        table, columns = self._read[self._main]
        places = [columns.wanted.places.get(role, -1) for role in TRIPLE]
        is_named = "relation" in map(headers.role_of, columns.header)
        is_known = table.triple or headers.by_layout(columns.header)
        if self._reading.columns or is_named or is_known or "relation" in columns.constants:
            return
        if found := headers.likelier_order(graph, self._main):
            order, is_clear = found
            likely, usual = (" ".join(str(places[k] + 1) for k in own) for own in (order, range(3)))
            text = (
                f"column {places[order[1]] + 1} of {table.name} looks more like relations than "
                f"column {places[1] + 1} does: if it holds them, add --columns {likely}, and if "
                f"the order is head, relation, tail, add --columns {usual}; a column of weights is "
                "--weight_column"
            )
            if is_clear:
                raise UnclearColumns(text)
            log.warning(text)


def _completed(block: RowBlock, columns: Columns) -> RowBlock:
    """With what no column has, and with the types in the names if ids are scoped."""
    block = block.changed(**{r: pa.repeat(v, len(block)) for r, v in columns.constants.items()})
    for end in ENDS if columns.is_scoped else ():
        names, types = block.columns[end], block.columns[f"{end}_type"]
        scoped = pc.binary_join_element_wise(types, names, SCOPE)
        block = block.changed(**{end: pc.if_else(pc.equal(types, ""), names, scoped)})
    return block


def _are_false(block: RowBlock, is_strict: bool) -> pa.Array:
    """A column that no flag has named may turn out to hold weights."""
    words = pc.utf8_lower(block.columns["truth"])
    if is_strict:
        is_known = pc.is_in(words, pa.array(TRUE + FALSE))
        block.refuse(pc.invert(is_known), "--truth_column must be 1 or true, or -1, 0 or false")
    return pc.is_in(words, pa.array(FALSE))


def _names_read(columns: Columns) -> list[str]:
    places = columns.wanted.places
    return [columns.header[places[role]] for role in TRIPLE if role in places and columns.header]


def _without_header(block: RowBlock, columns: Columns) -> RowBlock:
    """Files that were joined have it again."""
    places = columns.wanted.places.items()
    is_same = (pc.equal(block.columns[role], columns.header[place]) for role, place in places)
    return block.without(reduce(pc.and_, is_same))


def _affirmed(block: RowBlock) -> RowBlock:
    if "negated" not in block.columns:
        return block
    words = pc.utf8_lower(block.columns["negated"])
    block.refuse(
        pc.invert(pc.is_in(words, pa.array(_YES + _NO))),
        "whether it is negated must be true, false or empty (or add --negated_column '')",
    )
    return block.without(pc.is_in(words, pa.array(_YES)))


def _check_names(table: Table, block: RowBlock) -> None:
    is_text = isinstance(table, DelimitedText)
    hint = " (pandas takes NA and null for that, unless keep_default_na=False)"
    for role in TRIPLE:
        if (column := block.columns.get(role)) is not None:
            block.refuse(are_empty(column), f"the {role} is empty{hint * isinstance(table, Frame)}")
            if may_hold(column, "\n\r\0"):
                block.refuse(
                    pc.match_substring_regex(column, r"[\n\r\x00]"),
                    "a name holds a line break or a NUL" + f" ({QUOTE_REMEDY})" * is_text,
                )


def _log_first_triple(columns: Columns, block: RowBlock) -> None:
    """A misread file shows in its first triple."""

    def source(role: str) -> str:
        if (place := columns.wanted.places.get(role)) is None:
            return "no column"
        return f"column {shown(columns.header[place], 30) if columns.header else place + 1}"

    parts = (f"{r} {shown(block.columns[r][0].as_py(), 50)} ({source(r)})" for r in TRIPLE)
    log.info(f"{block.place} {block.numbers[0]} is read as {', '.join(parts)}.")


def _check_alike(*both: tuple[Table, Columns]) -> None:
    (bare, ours), (named, theirs) = sorted(both, key=lambda each: bool(each[1].header))
    orders = [[each.wanted.places.get(role) for role in TRIPLE] for each in (ours, theirs)]
    if (orders[0][1] is None) != (orders[1][1] is None):
        raise KgtrainError(f"only one of {bare.name} and {named.name} has a column of relations")
    if theirs.header and not ours.header and orders[0] != orders[1]:
        raise KgtrainError(
            f"the header of {named.name} changes the order of the columns, and {bare.name} has "
            "none: give every file a header"
        )


def _shown(fields: list[str]) -> str:
    return ", ".join(shown(field, 30) for field in fields[:9])
