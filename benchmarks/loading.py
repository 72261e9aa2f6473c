"""How long a graph of named triples takes to read, and in how much memory."""

import gzip
import json
import re
import shutil
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from benchmarks.long_runs import Table, kgtrain
from benchmarks.runs import Bench
from kgtrain.data.graph import numbered
from kgtrain.data.sources import load_graph
from kgtrain.data.writing import in_blocks, write_rows

_TRIPLES, _RELATIONS, _LONG_NAME = 10**7, 500, 10_000
# (triples, entities, the file's name). Names have some 20 characters.
_CASES = [
    (_TRIPLES // 10, 10**5, "plain.tsv"),
    (_TRIPLES, 10**6, "plain.tsv"),
    (_TRIPLES, 10**6, "one long name.tsv"),
    (_TRIPLES, 10**4, "plain.tsv"),
    (_TRIPLES, 5 * 10**6, "plain.tsv"),
    *((_TRIPLES, 10**6, name) for name in ("plain.csv.gz", "all quoted.csv", "a.parquet", "a.nt")),
    *((n, 10**5, name) for name in ("Parquet parts", "a.ttl") for n in (10**6, 5 * 10**6)),
    *((5 * 10**6, 10**6, name) for name in ("Parquet parts", "a.ttl", "a.jsonl")),
]
_PART = 250_000
_LINES = {".nt": "<%> <%> <%> .", ".ttl": "<%> <%> <%> .", ".jsonl": '{"h":"%","r":"%","t":"%"}'}


def loading(bench: Bench, models: Sequence[str], rounds: int) -> Table:
    """Reading generated triples whose ends are uniform, which is the worst for the caches."""
    yield "Triples", "Entities", "File", "Its MB", "Seconds", "Ids and names, MB", "Peak growth, MB"
    for triples, entities, name in _CASES:
        (folder := bench.work / "loading").mkdir(exist_ok=True)
        write_triples(path := folder / name, triples, entities)
        runs = [json.loads(kgtrain(path, module=__name__).out) for _ in range(rounds)]
        seconds, held, grown = map(statistics.median, zip(*runs, strict=True))
        stored = sum(file.stat().st_size for file in folder.rglob("*.*"))
        sizes = (f"{size / 1e6:,.0f}" for size in (stored, held, grown))
        yield f"{triples:,}", f"{entities:,}", name, next(sizes), f"{seconds:.1f}", *sizes
        shutil.rmtree(folder)


def write_triples(path: Path, triples: int, entities: int) -> None:
    random = np.random.default_rng(0)

    def column(prefix: str, count: int) -> pa.Array:
        ids = numbered(count).cast(pa.string())
        names = pc.binary_join_element_wise(prefix, ids, "")
        return names.take(random.integers(count, size=triples))

    heads, tails = (column("Compound::DB00", entities) for _ in range(2))
    if "long" in path.name:
        heads = pa.concat_arrays([heads[1:], pa.array(["x" * _LONG_NAME])])
    table = pa.table({"head": heads, "relation": column("relates_to_", _RELATIONS), "tail": tails})
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
    elif "parts" in path.name:
        path.mkdir()
        for start in range(0, triples, _PART):
            pyarrow.parquet.write_table(
                table[start : start + _PART], path / f"part-{start}.parquet"
            )
    elif path.suffix in _LINES:
        marks = _LINES[path.suffix].split("%")
        own = (
            pc.binary_join_element_wise(m, c.combine_chunks(), "")
            for m, c in zip(marks, table.columns, strict=False)
        )
        write_rows(path, in_blocks(*own, pa.repeat(marks[-1], triples)), "")
    else:
        options = pyarrow.csv.WriteOptions(
            include_header=False,
            delimiter="\t" if path.suffix == ".tsv" else ",",
            quoting_style="all_valid" if "quoted" in path.name else "none",
        )
        with gzip.open(path, "wb", 1) if path.suffix == ".gz" else open(path, "wb") as file:
            pyarrow.csv.write_csv(table, file, options)


if __name__ == "__main__":
    load_graph([("a", "b", "c")])  # loads the libraries
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    graph = load_graph(sys.argv[1])
    held = sum(part.nbytes for part in (graph.entities, graph.relations, graph.splits["train"]))
    seconds = time.perf_counter() - start
    # The peak that getrusage gives may be that of the process which started this one.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps([seconds, held, 1024 * int(peak) - before]))
