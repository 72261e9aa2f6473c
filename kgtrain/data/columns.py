"""Which row of a table is its header, and which column holds what. In doubt, the user is asked."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from kgtrain.config.reading import Column, Reading, Weights
from kgtrain.core.errors import KgtrainError, UnclearColumns, log, require
from kgtrain.data import headers
from kgtrain.data.strings import shown
from kgtrain.data.tables import ENDS, TRIPLE, NumberedRow, Table, Wanted

ONLY_RELATION = "linked_to"  # of an edge list
_MOST_SHOWN = 40
TRUE, FALSE = ["1", "+1", "1.0", "true"], ["-1", "0", "-1.0", "0.0", "false"]  # of a triple


@dataclass(frozen=True)
class Columns:
    header: list[str]  # empty if there is none
    wanted: Wanted
    constants: dict[str, str]  # the roles that no column has, with the value of every row
    is_scoped: bool


def choose_columns(
    table: Table, reading: Reading, weights: Weights, may_have_false: bool = False
) -> Columns:
    """The table has names or rows. If it `may_have_false` triples, a fourth column tells them."""
    return _Choice(table, reading, weights).columns(may_have_false)


def is_header(reading: Reading, fields: list[str]) -> bool:
    """Whether these are surely the names of columns."""
    if names := _names_asked(reading):
        return {*names} <= {*fields}
    filled = sum(map(bool, fields))
    return len(headers.by_words(fields)) >= min(3, filled) > 1 or bool(headers.by_layout(fields))


class _Choice:
    def __init__(self, table: Table, reading: Reading, weights: Weights) -> None:
        self._table, self._reading, self._weights = table, reading, weights
        self._header = self._first = [name.strip() for name in table.names or ()]
        self._where, self._after, self._most = table.name, -1, len(self._header)
        self._is_numbered = False  # its header, which no flag has told of
        if self._header:
            return
        rows = table.first_rows
        width = _usual(row.width for row in rows)
        self._refuse_row_names(rows, width)
        header = None if reading.header is False else self._find_header(rows, width)
        if not (header or reading.columns) and rows[0].width == _usual(len(r.fields) for r in rows):
            width = rows[0].width  # its last columns are empty in most rows, but they are there
        first = header or next(row for row in rows if row.width == width)
        self._first, self._most = first.fields[: first.width], first.width
        self._where = self._at(first)
        if header:
            self._header, self._after = self._first, header.number
        elif table.is_text and (
            rows[0].width < min(width, 3) or width == 1 < max(row.width for row in rows)
        ):
            start = next(row for row in rows if row.width >= max(2, min(width, 3)))
            raise KgtrainError(
                f"{self._at(rows[0])} has too few fields; if it is a title, add --skip_rows "
                f"{start.number - 1}: {_title(rows[0])}"
            )
        elif reading.columns:  # the last columns may be empty in most rows
            self._most = max(width, _usual(len(row.fields) for row in rows))

    def _at(self, row: NumberedRow) -> str:
        return f"{self._table.place} {row.number}"

    def _refuse_row_names(self, rows: list[NumberedRow], width: int) -> None:
        if self._table.is_text and 1 < rows[0].width == width - 1 and _count_up(rows[1:]):
            places = " ".join(map(str, range(2, min(width, 4) + 1)))
            raise UnclearColumns(
                f"{self._at(rows[0])} lacks a field for the rows' numbers, as R's headers do: add "
                f"--skip_rows {rows[0].number}, and give places, as in --columns {places}: "
                + _listed(["", *rows[0].fields])
            )

    def _find_header(self, rows: list[NumberedRow], width: int) -> NumberedRow | None:
        reading, full = self._reading, [row for row in rows if row.width >= width]
        header = next((row for row in full if is_header(reading, row.fields)), None)
        has_words = len(rows) > 1 and not any(row.fields[0].isdecimal() for row in rows[1:])
        is_no_triple = has_words or not rows[0].fields[0]  # as it could be, among ids
        if not header and is_no_triple and headers.is_numbered(rows[0].fields[: rows[0].width]):
            header, self._is_numbered = rows[0], not reading.header
        if header is None:
            header = full[0]
            is_named = {*_names([reading.weight_column, reading.truth_column])} & {*header.fields}
            if not (reading.header or _names_asked(reading) or is_named):
                if len({*map(headers.role_of, header.fields)} - {None}) < 2:
                    return None
                require(
                    bool(reading.columns) or header.width > 3,
                    f"{self._at(header)} may be a header: say what its columns hold, as in "
                    f"--columns {_example(header.fields)}, or add --no_header: "
                    + _listed(header.fields),
                )
        if above := rows[: rows.index(header)]:
            require(
                all(row.width < header.width for row in above),
                f"{self._at(header)} looks like a header, but has rows above it: pass over those "
                f"with --skip_rows {header.number - 1}, or add --no_header: "
                + _listed(header.fields),
            )
            log.info(f"{self._at(header)} is a header, below a title: {_title(above[0])}")
        return header

    def columns(self, may_have_false: bool) -> Columns:
        reading, further = self._reading, self._further()
        signs = set() if 3 in further.values() else self._marks()
        if may_have_false and signs:
            further["truth"] = 3
        if reading.columns:
            roles = TRIPLE if len(reading.columns) == 3 else ENDS
            found = (self._place(column, "columns") for column in reading.columns)
            places = dict(zip(roles, found, strict=True))
            require(len({*places.values()}) == len(places), "--columns has one column twice")
        else:
            places = dict(self._table.triple) or headers.by_layout(self._header)
            places = places or self._unaided({*further.values()})
        constants = {} if "relation" in places else {"relation": ONLY_RELATION}
        layouts = {end: headers.end_layout(self._header, places[end]) for end in ENDS}
        for end, layout in layouts.items():
            if layout.type_place is not None and layout.label_place is not None:
                places |= {f"{end}_type": layout.type_place, f"{end}_label": layout.label_place}
            elif any(each.type for each in layouts.values()) and not reading.type_columns:
                constants[f"{end}_type"] = layout.type
        if further.get("truth") in places.values() and reading.truth_column is None:
            del further["truth"]
        places |= further | headers.node_places(self._header)
        if self._weights is not Weights.READ:
            places.pop("weight", None)
        elif "weight" not in places:
            places["weight"] = self._spare({*places.values()})
        if signs and 3 not in places.values():
            places["mark"] = 3  # which is only watched
        is_scoped = reading.scoped_ids
        if is_scoped is None:
            is_scoped = any(each.is_scoped for each in layouts.values())
        require(
            not is_scoped or {"head_type", "tail_type"} <= {*places, *constants},
            "--scoped_ids needs --type_columns",
        )
        least = max(len(self._first), 1 + max(places.values()))
        is_kgtk = headers.is_kgtk(self._header) and self._header[places["tail"]] == "node2"
        sparse = ("negated",) if reading.negated_column is None else ()
        wanted = Wanted(places, self._after, least, self._most, is_kgtk, sparse)
        return Columns(self._header, wanted, constants, is_scoped)

    def _values(self, place: int) -> list[str]:
        return self._table.first_values(place, self._after)

    def _marks(self) -> set[str]:
        """The first values of a last, fourth column, if they could mark false triples."""
        is_open = self._reading.truth_column is None and len(self._first) == 4
        if not is_open or any(map(headers.is_no_name, self._header[3:])):
            return set()
        found = {value.lower() for value in self._values(3)}
        return found if found <= {*TRUE, *FALSE} else set()

    def _further(self) -> dict[str, int]:
        """The places of all but the triple, as far as flags give them."""
        reading, places, names = self._reading, {}, [*map(str.lower, self._header)]
        for kind in ("type", "label"):
            for end, column in zip(ENDS, getattr(reading, f"{kind}_columns") or (), strict=False):
                places[f"{end}_{kind}"] = self._place(column, f"{kind}_columns")
        if reading.weight_column is not None and self._weights is Weights.READ:
            places["weight"] = self._place(reading.weight_column, "weight_column")
        elif (place := self._find(reading.weight_column)) is not None:
            places["weight"] = place
        if (place := self._find(reading.truth_column)) is not None:  # which a split may lack
            places["truth"] = place
        if reading.negated_column not in (None, ""):
            places["negated"] = self._place(reading.negated_column, "negated_column")
        elif reading.negated_column is None and "negated" in names:
            places["negated"] = names.index("negated")
        return places

    def _unaided(self, taken: set[int]) -> dict[str, int]:
        """Without --columns: those that are left must be just a triple, or just its ends."""
        left = [place for place in range(len(self._first)) if place not in taken]
        while len(left) > 3 and not (self._first[left[0]] or any(self._values(left[0]))):
            del left[0]  # a table need not begin at its sheet's edge
        names = [self._first[place] if self._header else "" for place in left]
        named = {role: left[at] for role, at in headers.by_words(names).items()}
        has_spare = self._weights is not Weights.REFUSED and self._reading.weight_column is None
        if len(left) == 4 and has_spare:
            left = [*named.values()] if len(named) == 3 else left[:3]
        if len(left) == len(named):
            return named
        if len(left) not in (2, 3):
            raise self._question(f"has {len(self._first)} column{'s' * (len(self._first) != 1)}")
        places = dict(zip(TRIPLE if len(left) == 3 else ENDS, left, strict=True))
        roles = {role: headers.role_of(self._first[place]) for role, place in places.items()}
        if self._header and (
            any(said not in (None, role) for role, said in roles.items())
            or any(headers.is_no_name(self._header[place]) for place in left)
        ):
            raise self._question("does not name its columns as head, relation and tail")
        heads, tails = ([] if self._table.names else self._values(k) for k in (left[0], left[-1]))
        if len(left) == 3 and len(heads) >= 5 and _are_decimals(tails) and not _are_decimals(heads):
            raise self._question("ends in decimal numbers, as a weighted edge list does")
        return places

    def _question(self, cause: str) -> KgtrainError:
        first = self._first
        example = _example(first) if self._header else "1 2 3" if len(first) > 2 else "1 2"
        how = f"as in --columns {example}"
        if not self._header and self._reading.header is not False:
            how = f"by name if this row is a header, and otherwise {how}"
        weights = "; if one has weights, give it as --weight_column" * (len(first) in (3, 4))
        if self._marks() & {*FALSE}:
            return UnclearColumns(
                f"{self._where} {cause}: {_listed(first)}. If the fourth tells true triples from "
                "false ones, add --truth_column 4. Otherwise say which are head, relation and "
                f"tail, {how}"
            )
        return UnclearColumns(
            f"{self._where} {cause}: {_listed(first)}. Say which are head, relation and tail, or "
            f"just head and tail, {how}{weights}"
        )

    def _spare(self, taken: set[int]) -> int:
        left = [place for place in range(len(self._first)) if place not in taken]
        require(
            len(left) == 1,
            f"{self._where}: --has_edge_importance needs one more column, of weights, or a "
            f"--weight_column: {_listed(self._first)}",
        )
        return left[0]

    def _find(self, column: Column | None) -> int | None:
        if isinstance(column, str) and column in self._header and not self._is_position(column):
            require(self._header.count(column) == 1, f"{self._where} has two columns {column!r}")
            return self._header.index(column)
        if isinstance(column, str):
            column = int(column) - 1 if column.isdecimal() and len(column) < 10 else None
        return column if column is not None and 0 <= column < self._most else None

    def _is_position(self, column: str) -> bool:
        """Where columns are named by numbers, those of --columns are all names or all positions."""
        numbers = [c for c in self._reading.columns or () if isinstance(c, str) and c.isdecimal()]
        are_positions = all(len(each) < 10 and 0 < int(each) <= self._most for each in numbers)
        are_names = {*numbers} <= {*self._header} and not self._is_numbered
        return column in numbers and are_positions and not are_names

    def _place(self, column: Column | None, flag: str) -> int:
        if (place := self._find(column)) is None:
            raise KgtrainError(
                f"{self._where} has no column {column!r}, for --{flag}: {_listed(self._first)}"
            )
        return place


def _names_asked(reading: Reading) -> list[str]:
    """But for those of weights and of truth, which only some splits need have."""
    lists = reading.columns, reading.type_columns, reading.label_columns, [reading.negated_column]
    return _names(column for columns in lists for column in columns or ())


def _names(columns: Iterable[Column | None]) -> list[str]:
    return [name for name in columns if isinstance(name, str) and name and not name.isdecimal()]


def _usual(widths: Iterable[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width == 3, width))


def _count_up(rows: list[NumberedRow]) -> bool:
    return len(rows) > 1 and all(row.fields[0] == str(n) for n, row in enumerate(rows, 1))


def _are_decimals(fields: list[str]) -> bool:
    numbers = [re.fullmatch(r"-?(?:\d+|\d*(\.)\d+)(?:e-\d+)?", field) for field in fields]
    return all(numbers) and any(number[1] for number in numbers if number)


def _example(header: list[str]) -> str:
    """The likeliest --columns: by their words, and then in their order."""
    left = [name for name in header if not headers.is_no_name(name)]
    roles = TRIPLE if len(left) > 2 else ENDS
    named = {role: name for name in reversed(left) if (role := headers.role_of(name)) in roles}
    others = [name for name in left if name not in named.values()]
    if len(named) + len(others) != len(roles):
        return " ".join(shlex.quote(named.get(role, role.upper())) for role in roles)
    return shlex.join(named.get(role) or others.pop(0) for role in roles)


def _title(row: NumberedRow) -> str:
    return shown(next(filter(None, row.fields)))


def _listed(fields: list[str]) -> str:
    listed = (f"({place}) {shown(name, 30)}" for place, name in enumerate(fields[:_MOST_SHOWN], 1))
    return ", ".join(listed) + ", ..." * (len(fields) > _MOST_SHOWN)
