"""A generated graph of people, firms and places, whose held-out facts follow from the rest."""

import numpy as np
import pyarrow as pa

from kgtrain.data.graph import Graph

_COUNTRIES, _CITIES, _FIRMS, _HOUSEHOLDS, _PEOPLE, _TRADES = 12, 60, 150, 400, 1200, 20
_HELD_OUT = 0.05  # for each of validation and test


def sample_graph() -> Graph:
    random = np.random.default_rng(0)
    facts = np.array(_facts(random))
    entities, ends = np.unique(facts[:, ::2], return_inverse=True)
    relations, kinds = np.unique(facts[:, 1], return_inverse=True)
    triples = random.permutation(np.insert(ends.reshape(-1, 2), 1, kinds, axis=1).astype(np.int32))
    size = int(len(triples) * _HELD_OUT)
    test, valid, train = np.split(triples, [size, 2 * size])
    return Graph(
        pa.array(entities.tolist(), pa.large_string()),
        pa.array(relations.tolist(), pa.large_string()),
        {"train": train, "valid": valid, "test": test},
    )


def _facts(random: np.random.Generator) -> list[tuple[str, str, str]]:
    def country(city: int) -> int:
        return city % _COUNTRIES

    facts = []
    for city in range(_CITIES):
        facts.append((f"city_{city}", "city_of", f"country_{country(city)}"))
    trades = random.integers(_TRADES, size=_FIRMS)
    for firm in range(_FIRMS):
        facts.append((f"firm_{firm}", "based_in", f"city_{firm % _CITIES}"))
        facts.append((f"firm_{firm}", "active_in", f"trade_{trades[firm]}"))
    for person in range(_PEOPLE):
        name, household = f"person_{person}", person % _HOUSEHOLDS
        city = household % _CITIES
        firm = random.choice(np.arange(city, _FIRMS, _CITIES))
        facts += [
            (name, "lives_in", f"city_{city}"),
            (name, "citizen_of", f"country_{country(city)}"),
            (name, "works_for", f"firm_{firm}"),
            (f"firm_{firm}", "employs", name),
            (name, "skilled_in", f"trade_{trades[firm]}"),
        ]
        relatives = (other for other in range(household, _PEOPLE, _HOUSEHOLDS) if other != person)
        facts += [(name, "lives_with", f"person_{other}") for other in relatives]
    return facts
