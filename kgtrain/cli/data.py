"""DATA on a command line: any source of triples, or a partition folder."""

from dataclasses import replace
from pathlib import Path

from kgtrain.data.graph import Graph
from kgtrain.data.sources import is_path, load_graph, split_files
from kgtrain.data.triples import Weights
from kgtrain.model.partition_folder import partition_method, read_partition
from kgtrain.sections import require


def load_data(source: str, weights: Weights, split: str = "train") -> Graph:
    if not partition_method(Path(source)):
        return load_graph(source, weights, split)
    graph = read_partition(Path(source))
    if graph.weights is None:
        require(weights is not Weights.READ, f"{source} has no weights: drop --has_edge_importance")
    else:
        require(weights is not Weights.REFUSED, f"{source} has weights: add --has_edge_importance")
    return graph if weights is Weights.READ else replace(graph, weights=None)


def data_files(source: str | None) -> list[Path]:
    """Those that DATA stands for on this host."""
    if source is None or not is_path(source):
        return []
    if not (path := Path(source)).is_dir():
        return [path]
    return sorted(path.glob("*.*")) if partition_method(path) else [*split_files(path).values()]
