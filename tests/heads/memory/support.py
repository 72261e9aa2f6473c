"""A graph whose like entities have like answers, and the memory's formulas, one query at a time."""

import math
import statistics
from collections import Counter, defaultdict

import numpy as np
import torch

from tests import oracle
from tests.support import random_tables, saved_model, settings_for, write_splits

ENTITIES, RELATIONS, KINDS = 120, 3, 8


def kindred_splits(seed=0):
    """The entities of a kind draw their tails from one pool."""
    random = np.random.default_rng(seed)
    pools = random.integers(ENTITIES, size=(KINDS, RELATIONS, 6))
    heads, relations = random.integers(ENTITIES, size=1300), random.integers(RELATIONS, size=1300)
    tails = pools[heads % KINDS, relations, random.integers(6, size=1300)]
    triples = np.unique(np.stack([heads, relations, tails], 1).astype(np.int32), axis=0)
    valid, test, train = np.split(random.permutation(triples), [150, 190])
    return {"train": train, "valid": valid, "test": test}


def kindred_model(folder, name="DistMult", splits=None, **values):
    """Its rows tell the kinds apart, and its scores mean nothing."""
    settings, splits = settings_for(name, hidden_dim=8, **values), splits or kindred_splits()
    tables = random_tables(settings, ENTITIES, RELATIONS)
    rows = tables["entities"]
    rows[:] = 2 * rows[np.arange(ENTITIES) % KINDS] + 0.3 * rows
    saved_model(folder, settings, tables, splits)
    return settings, tables, splits


def reordered(folder, settings, tables, splits):
    """The same model, with its entities in another order."""
    order = np.random.default_rng(5).permutation(ENTITIES)
    splits = {name: part.copy() for name, part in splits.items()}
    for part in splits.values():
        part[:, ::2] = np.argsort(order)[part[:, ::2]]
    tables = tables | {"entities": tables["entities"][order]}
    return saved_model(folder, settings, tables, splits, [f"e{k}" for k in order])


def write_graph(folder, splits=None):
    return write_splits(folder, **(splits or kindred_splits()))


def answers_of(triples):
    found = defaultdict(set)
    for head, relation, tail in np.asarray(triples).tolist():
        found["tail", relation, head].add(tail)
        found["head", relation, tail].add(head)
    return dict(found)


def _rows(settings, tables, query):
    side, relation, anchor = query
    if settings.model.inverse_relations and side == "head":
        side, relation = "tail", relation + len(tables["relations"]) // 2
    own = {name: torch.as_tensor(table).double() for name, table in tables.items()}
    projection = own["projections"][relation] if "projections" in own else None
    return side, own["entities"][anchor], own["relations"][relation], projection, own["entities"]


def scores_of(settings, tables, query):
    """Of every entity."""
    side, anchor, relation, projection, entities = _rows(settings, tables, query)
    head, tail = (anchor, entities) if side == "tail" else (entities, anchor)
    return oracle.score(settings.model, head, relation, tail, projection)


def key_of(settings, tables, query):
    """Up to a shift or turn that all the keys of a relation share."""
    side, anchor, relation, projection, _ = _rows(settings, tables, query)
    if settings.model.model_name in ("TransE_l1", "TransE_l2", "RotatE", "TransR"):
        return (anchor if projection is None else anchor @ projection.view(len(anchor), -1)).numpy()
    if settings.model.model_name == "PairRE":
        return (anchor / anchor.norm() * relation.chunk(2)[side == "head"]).numpy()
    other = torch.zeros_like(anchor, requires_grad=True)
    head, tail = (anchor, other) if side == "tail" else (other, anchor)
    (key,) = torch.autograd.grad(oracle.score(settings.model, head, relation, tail), other)
    return (key / key.norm()).numpy()


def neighbours_of(key, answers, query, count):
    """(distance, query) pairs."""
    others = [each for each in answers if each[:2] == query[:2] and each != query]
    return sorted((math.dist(key(each), key(query)) ** 2, each) for each in others)[:count]


def chances_of(key, answers, query, count=64, temperature=0.1):
    probabilities, near = Counter(), neighbours_of(key, answers, query, count)
    scale = temperature * statistics.median([d for d, _ in near] or [0])
    weights = [math.exp((near[0][0] - d) / scale) if scale else d == 0 for d, _ in near]
    for weight, (_, other) in zip(weights, near, strict=True):
        for answer in answers[other]:
            probabilities[answer] += weight / sum(weights) / len(answers[other])
    return probabilities


def stored_rows(folder):
    """By query: the probabilities of its answers, those of its targets, and what was dropped."""
    arrays = {path.stem: np.load(path) for path in folder.glob("*.npy")}

    def row(kind, number):
        at = slice(*arrays[f"{kind}_offsets"][number : number + 2])
        return dict(zip(arrays[f"{kind}_ids"][at], arrays[f"{kind}_chances"][at], strict=True))

    return {
        (("tail", "head")[code >> 32 & 1], code >> 33, code % 2**32): (
            row("answer", number),
            row("target", number),
            arrays["dropped"][number],
        )
        for number, code in enumerate(arrays["queries"].tolist())
    }
