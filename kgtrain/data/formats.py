"""A file as a table, by the end of its name."""

from pathlib import Path

from kgtrain.data.delimited import DelimitedText, IsHeader
from kgtrain.data.frames import parquet_table
from kgtrain.data.ntriples import NTriples
from kgtrain.data.reading import Reading
from kgtrain.data.tables import Table

SUFFIXES = r"(\.(tsv|txt|tab|csv|psv|sif|nt|parquet|pq))?(\.gz)?"  # of the files of a data folder


def open_table(path: Path, reading: Reading, is_header: IsHeader) -> Table:
    name = path.name.lower()
    if name.removesuffix(".gz").endswith(".nt"):
        return NTriples(path, reading.encoding)
    if name.endswith((".parquet", ".pq")):
        return parquet_table(path)
    return DelimitedText(path, reading, is_header)
