"""What the user says of the data's form, and the ways to partition it. Flags are made from it."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from typing import Any, Self

from kgtrain.config.sections import option
from kgtrain.core.errors import KgtrainError, log, require

# A name, or a position: digits count from 1, as in a shell, and an int from 0, as in Python.
Column = str | int
# Flags that only some formats have a use for.
FOR_TEXT = ("encoding", "delimiter", "quoted", "comments", "skip_rows")
FOR_FORMATS = (*FOR_TEXT, "data_format", "table", "query")
_RDF = "nt", "nq", "ttl", "trig", "rdf", "jsonld"
FORMATS = ("text", "parquet", "jsonl", "xlsx", "sqlite", "duckdb", *_RDF)
FILES = ("entity_types", "entity_labels", "relation_labels")
TEXTS = ("entity_text", "relation_text")
DESCRIBING = (*FILES, "type_separator")  # which go by names, and so suit any graph
OF_ENTITIES = (*DESCRIBING, "encoding")  # the flags of data that need no DATA
_COUNTS = {"columns": (2, 3), "type_columns": (2,), "label_columns": (2,)}
METHODS = ("random", "relation", "metis")
MOST_PARTS = 2**15 - 1  # a part's number is an int16


class Weights(Enum):
    """What becomes of a fourth column."""

    REFUSED = auto()
    IGNORED = auto()
    READ = auto()  # from the training triples, which alone must have it


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Data"""

    columns: Sequence[Column] | None = option(
        None, "head, relation and tail, or just the ends; by name, or counted from 1"
    )
    weight_column: Column | None = option(None, "the weight of each triple")
    type_columns: Sequence[Column] | None = option(None, "the types of head and tail")
    label_columns: Sequence[Column] | None = option(None, "the labels of head and tail")
    negated_column: Column | None = option(
        None, "skip the rows in which this column is true; '' for none [negated]"
    )
    truth_column: Column | None = option(
        None, "1 for a true triple, and -1 or 0 for a false one; '' for none"
    )
    keep_literals: bool | None = option(None, "make an entity of each literal of RDF or KGTK")
    scoped_ids: bool | None = option(None, "an id is unique only within its type: name it TYPE::ID")
    entity_types: str | None = option(None, "a file of entities and their types", takes="FILE")
    entity_labels: str | None = option(None, "a file of entities and their labels", takes="FILE")
    relation_labels: str | None = option(None, "a file of relations and their labels", takes="FILE")
    type_separator: str | None = option(
        None, "a name's type is what comes before this, such as ::", takes="TEXT"
    )
    data_format: str | None = option(
        None, f"{', '.join(FORMATS)} [by the file's name]", takes="NAME"
    )
    table: str | None = option(
        None, "the table of a database, or the sheet of a workbook", takes="NAME"
    )
    query: str | None = option(None, "a SELECT that gives the rows of a database", takes="SQL")
    header: bool | None = option(None, "the first row names the columns")
    skip_rows: int | None = option(None, "lines to skip at the top of each file", takes="N")
    delimiter: str | None = option(
        None, "the mark between fields [a tab, or , ; or |]", takes="MARK"
    )
    quoted: bool | None = option(None, "double quotes enclose fields, and are not part of names")
    comments: bool | None = option(None, "skip the lines that begin with #")
    encoding: str | None = option(None, "the encoding of text files [UTF-8]", takes="NAME")

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            require(_is_valid(name, value), f"--{name} cannot be {value!r}")
            counts = _COUNTS.get(name)
            if counts and len(value) not in counts:
                wanted = " or ".join(map(str, counts))
                raise KgtrainError(f"--{name} takes {wanted} columns, not {len(value)}")
        require(self.data_format in (None, *FORMATS), f"--data_format must be one of {FORMATS}")
        require(not (self.table and self.query), "give --table or --query, not both")
        sources = self.given().keys() & {"entity_types", "type_separator", "type_columns"}
        require(
            len(sources) < 2, f"give one source of types, not --{' and --'.join(sorted(sources))}"
        )

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """From those of `values` that belong here, in a form that JSON keeps."""
        own = {name: values[name] for name in NAMES if values.get(name) is not None}
        for name, value in own.items():
            if name in FILES and isinstance(value, str | os.PathLike):
                own[name] = os.path.abspath(value)
            elif name == "delimiter" and value in ("\\t", "tab"):
                own[name] = "\t"
        return cls(**own)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def note_unused(self, names: Collection[str], source: str) -> None:
        for name, value in self.given().items():
            if name in names and value != "":
                log.warning(f"--{'no_' * (value is False)}{name} has no effect on {source}")

    @property
    def of_entities(self) -> "Reading":
        return Reading(**{name: getattr(self, name) for name in OF_ENTITIES})

    def note_formless(self, source: str) -> None:
        """For a graph that does not come in tables."""
        used = {*DESCRIBING, "weight_column"}
        used |= {"encoding"} if self.given().keys() & FILES else set()
        self.note_unused({*NAMES} - used, source)


NAMES = tuple(each.name for each in fields(Reading))
SWITCHES = ("keep_literals", "scoped_ids", "header", "quoted", "comments")


def _is_valid(name: str, value: Any) -> bool:
    if name in _COUNTS:
        return type(value) in (list, tuple) and all(type(each) in (str, int) for each in value)
    if name.endswith("_column"):
        return type(value) in (str, int)
    if name in SWITCHES:
        return type(value) is bool
    if name == "skip_rows":
        return type(value) is int and value >= 0
    if name == "delimiter":
        return type(value) is str and len(value) == 1 and value not in '"\r\n'
    return type(value) is str and value != ""
