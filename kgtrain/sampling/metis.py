"""Parts of the entities that few edges run between, by METIS."""

from types import ModuleType

import numpy as np

from kgtrain.arrays import Ids, Triples, runs
from kgtrain.errors import KgtrainError
from kgtrain.sampling.partitions import Owners
from kgtrain.seeds import Stream, generator

_MOST_ENTITIES_OVER_MEAN = 1.03  # METIS's own default tolerance


def require_metis() -> ModuleType:
    try:
        import pymetis
    except ImportError as error:
        raise KgtrainError(
            f"METIS needs pymetis ({error}): `pip install pymetis`, or use --method random"
        ) from error
    if not hasattr(pymetis, "CSRAdjacency"):
        raise KgtrainError("METIS needs pymetis 2025.2 or newer: `pip install --upgrade pymetis`")
    return pymetis


def metis_parts(triples: Triples, entities: int, parts: int, seed: int) -> Owners:
    """The part of each entity. Parts get about as many entities, and as many edges by tail."""
    pymetis = require_metis()
    if parts > entities:
        raise KgtrainError(f"METIS cannot cut {entities:,} entities into {parts:,} parts")
    if parts == 1:
        return np.zeros(entities, np.int16)
    starts, neighbours, weights = adjacency(triples, entities)
    # pymetis balances one weight only, so it is the edges, and the entities are evened after.
    loads = np.bincount(triples[:, 2], minlength=entities) + 1
    # METIS goes wrong, and prints about it, when one vertex outweighs a part.
    loads = loads.clip(max=max(1, int(loads.sum()) // parts))
    options = pymetis.Options(seed=int(generator(seed, Stream.PARTITION).integers(2**31 - 1)))
    try:
        _, owners = pymetis.part_graph(
            parts,
            pymetis.CSRAdjacency(starts, neighbours),
            vweights=loads,
            eweights=weights,
            recursive=False,
            options=options,
        )
    except RuntimeError as error:
        raise KgtrainError(f"METIS failed ({error}); --method random needs less memory") from error
    degrees = np.bincount(triples[:, 0], minlength=entities) + loads
    return _evened(np.asarray(owners).astype(np.int16), degrees, parts)


def adjacency(triples: Triples, entities: int) -> tuple[Ids, Ids, Ids]:
    """The undirected graph without loops, in CSR: row starts, neighbours, and triples a pair."""
    heads, tails = triples[triples[:, 0] != triples[:, 2], ::2].T
    keys = np.concatenate([heads, tails], dtype=np.int64)
    keys *= entities
    keys += np.concatenate([tails, heads])
    keys.sort()
    bounds = runs(keys) if len(keys) else np.zeros(1, np.int64)
    keys = keys[bounds[:-1]]
    starts = np.searchsorted(keys, np.arange(entities + 1) * entities)
    keys %= entities
    return starts, keys, np.diff(bounds)


def _evened(owners: Owners, degrees: Ids, parts: int) -> Owners:
    """Move a crowded part's least connected entities, which cuts and shifts the fewest edges."""
    mean = len(owners) / parts
    most = max(int(np.ceil(mean)), int(mean * _MOST_ENTITIES_OVER_MEAN))
    sizes = np.bincount(owners, minlength=parts)
    order = np.lexsort((-degrees, owners))
    places = np.arange(len(owners)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    surplus = order[places >= most]
    # A vacancy is named by the size that it brings its part to, so the smallest fill first.
    vacancies = np.maximum(most - sizes, 0)
    takers = np.repeat(np.arange(parts, dtype=np.int16), vacancies)
    levels = np.arange(len(takers)) - np.repeat(np.cumsum(vacancies) - most, vacancies)
    owners[surplus] = takers[np.argsort(levels, kind="stable")[: len(surplus)]]
    return owners
