"""The DGL edge sampler. No other module imports DGL."""

from typing import Any

import numpy as np
import torch

from kgtrain.core.arrays import Floats, Ids, Triples
from kgtrain.core.system import environment

# Without the variable, DGL prints a notice and writes a file in the home folder.
with environment(DGLBACKEND="pytorch"):
    import dgl


class DGLEdgeSampler(dgl.dataloading.Sampler):
    """Holds a partition as a DGLGraph. It builds no subgraphs, which would cost half a step."""

    def __init__(self, triples: Triples, weights: Floats | None, entities: int) -> None:
        super().__init__()
        # Triples that lie by column are not copied, here or in DGL, unless they are read-only.
        heads, relations, tails = (
            torch.from_numpy(np.require(c, None, ["C", "W"])) for c in triples.T
        )
        # COO alone: the other formats hold an entry for every entity.
        self.graph = dgl.graph((heads, tails), num_nodes=entities).formats("coo")
        self.graph.edata["relation"] = relations
        if weights is not None:
            self.graph.edata["weight"] = torch.from_numpy(np.require(weights, None, ["C", "W"]))

    def __len__(self) -> int:
        return int(self.graph.num_edges())

    def sample(self, g: Any, indices: torch.Tensor) -> dict[str, torch.Tensor]:
        heads, tails = g.find_edges(indices)
        return {"head": heads, "tail": tails} | {name: g.edata[name][indices] for name in g.edata}

    def draw(self, positions: Ids) -> tuple[Ids, Floats | None]:
        edges = self.sample(self.graph, torch.from_numpy(positions).to(self.graph.idtype))
        columns = [edges[name].numpy() for name in ("head", "relation", "tail")]
        weights = edges["weight"].numpy() if "weight" in edges else None
        return np.stack(columns, dtype=np.int64), weights
