"""A file as a table, in the format that its name or --data_format tells."""

import json
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any
from warnings import catch_warnings
from zipfile import BadZipFile, ZipFile

import pyarrow as pa
import pyarrow.compute as pc

from kgtrain.config.reading import Reading
from kgtrain.core.errors import KgtrainError, require
from kgtrain.data.archives import is_archive, require_bounded
from kgtrain.data.delimited import DelimitedText, IsHeader
from kgtrain.data.frames import Frame, Rows, of_batches
from kgtrain.data.headers import NODE_WORDS
from kgtrain.data.rdf import Statements
from kgtrain.data.strings import shown, trimmed
from kgtrain.data.tables import ROWS_AT_ONCE, Table
from kgtrain.data.text_files import COMPRESSIONS, ENCODING_REMEDY, read_lines

_SUFFIXES = {
    "text": "tsv txt tab csv psv sif",
    "parquet": "parquet pq",
    "jsonl": "jsonl ndjson json",
    "xlsx": "xlsx xlsm",
    "sqlite": "sqlite sqlite3 db",
    "duckdb": "duckdb ddb",
    "rdf": "rdf owl xml",
    **{name: name for name in ("nt", "nq", "ttl", "trig", "jsonld")},
}
FORMATS = {f".{suffix}": name for name, own in _SUFFIXES.items() for suffix in own.split()}
_HAVE_TABLES = "xlsx", "sqlite", "duckdb"
_DENIED = {sqlite3.SQLITE_ATTACH: sqlite3.SQLITE_DENY}
_MOST_LISTED = 20


def suffix_of(path: Path) -> str:
    """The one before any of a compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def format_of(path: Path, reading: Reading) -> str:
    if suffix_of(path) == ".db" and not reading.data_format and path.is_file():
        with open(path, "rb") as file:  # both databases are named so
            return "duckdb" if file.read(12)[8:] == b"DUCK" else "sqlite"
    return reading.data_format or FORMATS.get(suffix_of(path), "text")


@contextmanager
def open_table(
    path: Path,
    reading: Reading,
    is_header: IsHeader,
    scope: str = "",
    keys: Mapping[str, str] | None = None,
) -> Iterator[Table]:
    """`scope` keeps its blank nodes apart from those of other files.

    `keys` are further columns of Parquet, which have one value throughout the file.
    """
    require(not is_archive(path), f"{path} is an archive: unpack it, or give it alone as DATA")
    kind = format_of(path, reading)
    with ExitStack() as stack:
        if kind == "text":
            yield stack.enter_context(closing(DelimitedText(path, reading, is_header)))
        elif kind == "parquet":
            yield _parquet(path, keys or {}, stack)
        elif kind == "jsonl":
            yield _JsonLines(str(path), _json_rows(path, reading.encoding), unit="line")
        elif kind in _HAVE_TABLES:
            names, read = stack.enter_context(_opened(path, kind))
            yield read(_chosen(path, names, reading, kind), reading)
        else:
            yield Statements(path, kind, reading, scope)


def table_names(path: Path, reading: Reading) -> list[str]:
    """Of a database's tables or a workbook's sheets, unless a flag has chosen the rows."""
    if (kind := format_of(path, reading)) not in _HAVE_TABLES or reading.table or reading.query:
        return []
    with _opened(path, kind) as (names, _):
        return names


def _chosen(path: Path, names: list[str], reading: Reading, kind: str) -> str:
    if reading.query and kind != "xlsx":
        return ""
    listed = ", ".join(map(shown, names[:_MOST_LISTED])) + ", ..." * (len(names) > _MOST_LISTED)
    if reading.table:
        require(reading.table in names, f"{path} has no table {reading.table!r}, only {listed}")
        return reading.table
    require(bool(names), f"{path} is empty")
    other = ", or give a --query" * (kind != "xlsx")
    require(len(names) == 1, f"{path} has {listed}: name one of those in --table{other}")
    return names[0]


@contextmanager
def _as(path: Path, kind: str, *errors: type[Exception]) -> Iterator[None]:
    require(
        path.suffix.lower() not in COMPRESSIONS,
        f"{path}: {kind} is not read from start to end, so decompress the file first",
    )
    errors = OSError, *errors
    try:
        yield
    except errors as error:
        raise KgtrainError(f"cannot read {path} as {kind}: {error}") from error


def _extra(module: str, extra: str, path: Path) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise KgtrainError(
            f"{path} needs the package {module}: install it, or kgtrain's {extra} extra"
        ) from None


def _parquet(path: Path, keys: Mapping[str, str], stack: ExitStack) -> Table:
    import pyarrow.parquet

    stack.enter_context(_as(path, "Parquet", pa.ArrowException))
    # It would otherwise keep each row group that it has read, until it is closed.
    file = stack.enter_context(pyarrow.parquet.ParquetFile(path, pre_buffer=False))
    # pandas shows an index first, but stores it last.
    index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    own = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    names = [*dict.fromkeys([*sorted(own, key=lambda name: name not in index), *keys])]

    def batches(places: Sequence[int]) -> Iterator[list[pa.Array]]:
        wanted = [names[place] for place in places]
        for batch in file.iter_batches(ROWS_AT_ONCE, columns=[*{*wanted} & {*own}]):
            yield [batch[n] if n in own else pa.repeat(keys[n], len(batch)) for n in wanted]

    return Frame(str(path), names, batches)


class _JsonLines(Rows):
    uses = ("encoding",)


def _json_rows(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Numbers stay as they were typed."""
    decode = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode
    for lines in read_lines(path, encoding, ENCODING_REMEDY):
        numbers = lines.numbers.tolist()
        for index, text in enumerate(trimmed(lines.text).to_pylist()):
            try:
                row, end = decode(text)
                row = row if end == len(text) else None
            except (ValueError, RecursionError):
                row = None
            if type(row) is list and not {*map(type, row)} & {dict, list}:
                yield numbers[index], row
            elif type(row) is dict and "@context" not in row:
                yield numbers[index], _flattened(row) if "type" in row else row
            else:
                is_linked = pc.match_substring(lines.text, '"@').true_count > 0
                remedy = "for JSON-LD, add --data_format jsonld" if is_linked else "save it so"
                raise lines.error(index, f"JSON Lines has one whole row on each line; {remedy}")


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    """A line of APOC's JSON export as a row of its CSV export, and any other as it is."""
    own = row["properties"] if type(row.get("properties")) is dict else {}
    columns = dict.fromkeys(
        ["_id", "_labels", "_start", "_end", "_type", *chain(*NODE_WORDS.values())]
    )
    match row:
        case {"type": "node", "id": name} if row.keys() <= {"type", "id", "labels", "properties"}:
            labels = "".join(f":{label}" for label in row.get("labels") or ())
            return columns | own | {"_id": name, "_labels": labels}
        case {"type": "relationship", "label": kind, "start": {"id": head}, "end": {"id": tail}}:
            return columns | own | {"_start": head, "_end": tail, "_type": kind}
    return row


# The names of the tables, and what reads one of those or else the --query.
_Tables = tuple[list[str], Callable[[str, Reading], Table]]


@contextmanager
def _opened(path: Path, kind: str) -> Iterator[_Tables]:
    with ExitStack() as stack:
        yield {"xlsx": _workbook, "sqlite": _sqlite, "duckdb": _duckdb}[kind](path, stack)


class _Sheet(Rows):
    is_text, uses = True, ("skip_rows", "table")


def _workbook(path: Path, stack: ExitStack) -> _Tables:
    openpyxl = _extra("openpyxl", "excel", path)
    stack.enter_context(_as(path, "a workbook", BadZipFile, KeyError, SyntaxError, ValueError))
    file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    require_bounded(path, sum(each.file_size for each in ZipFile(file).infolist()))
    stack.enter_context(catch_warnings(action="ignore"))  # of styles, which are not read
    book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)

    def cells(book: Any, name: str) -> Iterator[tuple[int, Any]]:
        book[name].reset_dimensions()  # which some programs state wrongly
        return enumerate(book[name].iter_rows(), 1)

    def rows(name: str) -> Iterator[tuple[int, list[Any]]]:
        """A cell such as #N/A is empty, but its row is not blank. Nor is one of formulas."""
        blank, place = set(), f"{path}, sheet {shown(name)}, row"
        for number, row in cells(book, name):
            values = [None if cell.data_type == "e" else cell.value for cell in row]
            if any(value is not None for value in values):
                yield number, values
            elif kinds := {cell.data_type for cell in row}:
                require("e" not in kinds, f"{place} {number} has only errors, such as #N/A")
                blank |= {number} if kinds == {"n"} else set()
        for number, row in cells(openpyxl.load_workbook(file, True), name) if blank else ():
            require(
                number not in blank or all(cell.data_type != "f" for cell in row),
                f"{place} {number} has formulas with no values: open the workbook, and save it",
            )

    def read(name: str, reading: Reading) -> Table:
        own = (row for row in rows(name) if row[0] > (reading.skip_rows or 0))
        return _Sheet(f"{path}, sheet {shown(name)}", own, is_padded=True)

    return [sheet.title for sheet in book.worksheets if next(rows(sheet.title), None)], read


def _selection(path: Path, name: str, reading: Reading) -> tuple[str, str]:
    """A name for the rows, and the statement that gives them."""
    if reading.query:
        return f"the --query of {path}", reading.query
    return f"{path}, table {shown(name)}", 'SELECT * FROM "{}"'.format(name.replace('"', '""'))


def _sqlite(path: Path, stack: ExitStack) -> _Tables:
    stack.enter_context(_as(path, "a SQLite database", sqlite3.Error))
    database = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)
    stack.callback(database.close)
    # Even a read-only connection would write other files, by ATTACH or VACUUM INTO.
    database.set_authorizer(lambda action, *_: _DENIED.get(action, sqlite3.SQLITE_OK))

    def read(name: str, reading: Reading) -> Table:
        title, statement = _selection(path, name, reading)
        cursor = database.execute(statement)
        table = Rows(title, enumerate(cursor, 1), [each[0] for each in cursor.description or ()])
        table.uses = "table", "query"
        return table

    listing = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
    return [name for (name,) in database.execute(listing) if not name.startswith("sqlite_")], read


def _duckdb(path: Path, stack: ExitStack) -> _Tables:
    duckdb = _extra("duckdb", "duckdb", path)
    stack.enter_context(_as(path, "a DuckDB database", duckdb.Error))
    # A view or a query could otherwise write files, fetch addresses, or load extensions.
    config = dict.fromkeys(["enable_external_access", "autoinstall_known_extensions"], False)
    database = stack.enter_context(duckdb.connect(str(path.absolute()), True, config))

    def read(name: str, reading: Reading) -> Table:
        title, statement = _selection(path, name, reading)
        require((rows := database.sql(statement)) is not None, f"{title} is no SELECT")
        table = of_batches(title, rows.to_arrow_reader(ROWS_AT_ONCE))
        table.uses = "table", "query"
        return table

    return [name for (name,) in database.execute("SHOW TABLES").fetchall()], read
