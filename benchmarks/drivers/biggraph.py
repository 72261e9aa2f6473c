"""PyTorch-BigGraph, with the FB15k settings that it ships."""

from __future__ import annotations

import json
from typing import Any

import torch
from torchbiggraph.config import parse_config
from torchbiggraph.converters.import_from_tsv import convert_input_data
from torchbiggraph.examples.configs.fb15k_config import get_torchbiggraph_config
from torchbiggraph.model import make_model
from torchbiggraph.train import train
from torchbiggraph.types import Side

from benchmarks.drivers.recorder import CORES, DATA, OUT, record


def main() -> None:
    splits = ("train", "valid", "test")
    edges = [str(OUT / split) for split in splits]
    places = {"entity_path": str(OUT), "checkpoint_path": str(OUT / "model")}
    changes = {**places, "edge_paths": edges[:1], "workers": CORES, "num_epochs": 10**6}
    config = parse_config({**get_torchbiggraph_config(), **changes})
    files = [DATA / f"{split}.tsv" for split in splits]
    convert_input_data(
        config.entities, config.relations, str(OUT), edges, files, 0, 2, 1, dynamic_relations=True
    )
    model = make_model(config)
    model.share_memory()

    def relations() -> Any:
        # The left operator asks for tails, and the right one for heads.
        sides = model.lhs_operators[0], model.rhs_operators[0]
        return torch.cat([torch.cat([s.real, s.imag], 1) for s in sides]).detach().numpy()

    record(
        json.loads((OUT / "entity_names_all_0.json").read_bytes()),
        json.loads((OUT / "dynamic_rel_names.json").read_bytes()),
        lambda: model.get_embeddings("all", Side.LHS).detach().numpy(),
        relations,
    )
    train(config, model)


if __name__ == "__main__":  # its workers import this module
    main()
