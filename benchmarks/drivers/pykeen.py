"""PyKEEN, with the recipe of the best published ComplEx, as far as it can state it.

That is inverse relations, cross-entropy over all entities, a small start and Adagrad. Its own
FB15k settings for ComplEx aim lower (MRR .69), and need 1,000 epochs.
"""

from typing import Any

import numpy as np
import torch
from pykeen.models import ComplEx
from pykeen.training import LCWATrainingLoop
from pykeen.triples import TriplesFactory

from benchmarks.drivers.recorder import CORES, DATA, record

torch.set_num_threads(CORES)
paths = [DATA / f"{split}.tsv" for split in ("train", "valid", "test")]
splits = [[line.split("\t") for line in path.read_text("utf-8").splitlines()] for path in paths]
names = TriplesFactory.from_labeled_triples(np.concatenate(splits))
triples = TriplesFactory.from_labeled_triples(
    np.array(splits[0]),
    create_inverse_triples=True,
    entity_to_id=names.entity_to_id,
    relation_to_id=names.relation_to_id,
)


def small(rows: torch.Tensor) -> torch.Tensor:
    return 1e-3 * torch.randn_like(rows)


model = ComplEx(
    triples_factory=triples,
    embedding_dim=200,
    loss="crossentropy",
    regularizer=None,
    entity_initializer=small,
    relation_initializer=small,
    random_seed=0,
)


def rows(representation: Any) -> Any:
    (weights,) = representation.parameters()  # real and imaginary parts alternate
    return weights.detach().view(len(weights), -1, 2).mT.flatten(1).numpy()


def relations() -> Any:
    table = rows(model.relation_representations[0])  # each relation, then its inverse
    return np.concatenate([table[::2], table[1::2]])


record(
    [names.entity_id_to_label[number] for number in range(names.num_entities)],
    [names.relation_id_to_label[number] for number in range(names.num_relations)],
    lambda: rows(model.entity_representations[0]),
    relations,
)
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
loop = LCWATrainingLoop(model=model, triples_factory=triples, optimizer=optimizer)
loop.train(triples_factory=triples, num_epochs=10**6, batch_size=256, use_tqdm=False)
