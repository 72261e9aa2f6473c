"""What a sharded run takes of each rank, and of each of so many hosts. The times are nominal."""

from collections.abc import Mapping
from typing import NamedTuple

from kgtrain.config import cost
from kgtrain.config.cost import RunFacts
from kgtrain.config.settings import Settings

_RANK_BYTES = 200_000_000  # beyond a worker's, since a rank counts the libraries that it shares
_RANKED_BYTES = 140  # for a triple, with its queries, its block and its ranks


class HostCost(NamedTuple):
    hosts: int
    memory: int  # bytes of each
    sent: float  # bytes that each sends to the others in a round
    round_seconds: float


def rank_bytes(
    settings: Settings,
    entities: int,
    relations: int,
    splits: Mapping[str, int],
    inputs: int,
    has_parts: bool = False,
) -> dict[str, int]:
    """The memory of one rank, by its use. `splits` counts the triples.

    `has_parts` if METIS has placed the entities.
    """
    ranked = settings.train.test * settings.eval.ranked(splits.get("test", 0))
    validation, edges = settings.validation, splits["train"]
    ranked += validation.valid * settings.eval.ranked(splits.get("valid", 0), validation.valid_size)
    ranks, own = settings.compute.num_proc, -(-entities // settings.compute.num_proc)
    sides = 2 if settings.local_share(entities) and not has_parts else 1
    # Two messages, and copies of the rows in them, which are twice as large.
    messages = 4 * int(cost.wire_bytes(settings, *cost.pulled_rows(settings, entities, relations)))
    return {
        "rows and their state": cost.table_bytes(settings, own, relations)[1] + 2 * own,
        "edges": sides * cost.edge_bytes(settings) * -(-edges // ranks),
        **({"what its heads learn from": inputs} if inputs else {}),
        **({"the entities' ranks": 6 * entities} if has_parts else {}),
        "counts of the entities' edges": 8 * entities * settings.needs_degrees,
        "triples to rank": _RANKED_BYTES * ranked,
        "libraries and a step's buffers": (
            cost.worker_bytes(settings, entities, relations) + _RANK_BYTES + messages
        ),
    }


def on_hosts(settings: Settings, facts: RunFacts, hosts: int, each: int, sent: float) -> HostCost:
    """For ranks that have a core and `each` bytes of memory, and have `sent` so many in a step."""
    ranks = settings.compute.num_proc
    on_one = -(-ranks // hosts)
    leaving = sent * (ranks - on_one) / (ranks - 1)
    alone = cost.step_seconds(settings.changed(sharded=False), facts)
    seconds = cost.round_seconds(settings, alone, sent, leaving, on_one)
    return HostCost(hosts, each * on_one, leaving * on_one, seconds)
