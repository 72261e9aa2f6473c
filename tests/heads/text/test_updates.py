"""`kgtrain update` of a model with a retrieval head."""

from pathlib import Path

import numpy as np
import pytest

import kgtrain
from kgtrain.config.spec import ENTITIES
from kgtrain.inference.model_folder import load_model
from tests.support import contents


@pytest.mark.parametrize("objective", ["retrieval", "link retrieval"])
def test_a_new_entity_is_encoded_and_a_forgotten_one_leaves_every_table(cli, train, objective):
    cli(f"{train} --output run --steps 30 --objective {objective}")
    old, stored = kgtrain.load("run", objective="retrieval"), load_model(Path("run"))
    place, count = old.entities.index("key_11_12"), len(old.entities)
    rows = [own[place] for own in stored.arrays.values() if own.shape[0] == count]
    sought = [b"key_11_12", *(row[:4].tobytes() for row in rows if len(row) > 4)]
    assert len(sought) > len(objective.split()) and ENTITIES in stored.vectors

    Path("new.tsv").write_text("spare\topens\tlock_1_2\n")
    Path("texts.tsv").write_text("spare\tkey colour1 shape2\n")
    cli("kgtrain update run --add new.tsv --entity_text texts.tsv --forget key_11_12 --output run")
    assert not [path for path, own in contents("run").items() if any(s in own for s in sought)]
    model = kgtrain.load("run", objective="retrieval")
    np.testing.assert_allclose(*model.entity_vectors(["spare", "key_1_2"]), atol=1e-3)
    kept = model.entities[:-1]
    np.testing.assert_array_equal(model.entity_vectors(kept), old.entity_vectors(kept))
    assert kgtrain.load("run").predict("spare", "opens", "lock_1_2")[0]["known"] == "train"

    Path("new.tsv").write_text("spare\tjams\tlock_1_2\n")
    assert "--init_from" in cli.refusal("kgtrain update run --add new.tsv --output run")
