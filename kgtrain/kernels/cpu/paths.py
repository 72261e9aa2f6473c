"""Walking the paths from an entity, and counting path rules on them.

A graph is `starts` and `edges`. Entity x has the edges from `starts[x]` to `starts[x + 1]`, sorted,
and each is `relation << 32 | other end`. Relation 2r leads from head to tail, and 2r + 1 back.
A rule's *body* is a sequence of relations. As a number, it has a digit for each: the relation + 1.
"""

import numpy as np

from kgtrain.kernels.cpu.jit import Index, IndexMatrix, Out, Vector, inline, kernel

LOW = 0xFFFFFFFF
END, PARENT = 0, 1  # the columns of `paths`
BODY, FIRST, STOP, LENGTH = 0, 1, 2, 3  # of `bodies`: the paths of one body stand together
BINS = 128  # of paths' probabilities, on a logarithmic scale
EMPTY = -1  # the key of a free slot in a hash table
_HASH = 0x5851F42D4C957F2D


@inline
def place_of(values: Index, first: int, stop: int, value: int) -> int:
    """The first place in that sorted stretch whose value is not lower."""
    while first < stop:
        middle = (first + stop) >> 1
        if values[middle] < value:
            first = middle + 1
        else:
            stop = middle
    return first


@inline
def edges_of(starts: Index, edges: Index, entity: int, relation: int) -> tuple[int, int]:
    """The stretch of an entity's edges that have one relation."""
    first = place_of(edges, starts[entity], starts[entity + 1], relation << 32)
    return first, place_of(edges, first, starts[entity + 1], (relation + 1) << 32)


@inline
def slot_of(table: IndexMatrix, key: int) -> int:
    """The row whose first column has the key, or the free one where it belongs.

    The rows are a power of two, and some are free.
    """
    slot = (key * _HASH >> 32) & (len(table) - 1)
    while table[slot, 0] != key and table[slot, 0] != EMPTY:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@kernel
def index_bodies(keys: Index, base: int, table: Out[IndexMatrix]) -> None:
    """Each body gets a row of itself and its stretch of the sorted `body * base + relation`."""
    for k in range(len(keys)):
        slot = slot_of(table, keys[k] // base)
        if table[slot, 0] == EMPTY:
            table[slot, 0], table[slot, 1] = keys[k] // base, k
        table[slot, 2] = k + 1


@inline
def _bin(probability: float) -> int:
    """By the exponent of a float32 and its first bit after the point."""
    return min(254 - int(np.float32(probability).view(np.int32) >> 22), BINS - 1)


@inline
def _choose(
    starts: Index,
    paths: IndexMatrix,
    weights: Vector,
    first: int,
    stop: int,
    budget: int,
    bins: Index,
    onward: Vector,
) -> None:
    """Of these paths, those go on whose next steps a random walk is likeliest to take."""
    bins[:] = 0
    for k in range(first, stop):
        if weights[k] > 0:
            degree = starts[paths[k, END] + 1] - starts[paths[k, END]]
            onward[k] = weights[k] / degree
            bins[_bin(onward[k])] += degree
        else:
            onward[k] = 0
    last = 0
    while last < BINS and bins[last] <= budget:
        budget -= bins[last]
        last += 1
    if last == BINS:
        return
    for k in range(first, stop):
        own = _bin(onward[k])
        if onward[k] > 0 and own >= last:
            degree = starts[paths[k, END] + 1] - starts[paths[k, END]]
            if own == last and degree <= budget:
                budget -= degree
            else:
                onward[k] = 0


@inline
def _tally(own: Index, counts: Index, seen: Index, kinds: int) -> int:
    """Count some edges by relation, and list each new relation. Returns how many are listed."""
    last, since = own[0] >> 32, 0
    for e in range(1, len(own) + 1):
        relation = own[e] >> 32 if e < len(own) else -1
        if relation != last:
            if counts[last] == 0:
                seen[kinds] = last
                kinds += 1
            counts[last] += e - since
            last, since = relation, e
    return kinds


@inline
def _extend(
    own: Index,
    path: int,
    weight: float,
    numbers: Index,
    paths: IndexMatrix,
    weights: Vector,
    bodies: IndexMatrix,
) -> None:
    """Append a path with each of these edges to the body that `numbers` has for its relation."""
    visited, earlier = 0, path  # a bit for each of its entities spares most searches
    while earlier >= 0:
        visited |= 1 << (paths[earlier, END] & 63)
        earlier = paths[earlier, PARENT]
    last = own[0] >> 32
    at = bodies[numbers[last], STOP]
    for edge in own:
        if edge >> 32 != last:
            bodies[numbers[last], STOP], last = at, edge >> 32
            at = bodies[numbers[last], STOP]
        if visited >> (edge & 63) & 1:
            earlier = path
            while earlier >= 0 and paths[earlier, END] != edge & LOW:
                earlier = paths[earlier, PARENT]
            if earlier >= 0:
                continue
        place = np.uint64(at)  # which is not checked for a sign
        paths[place, END], paths[place, PARENT], weights[place] = edge & LOW, path, weight
        at += 1
    bodies[numbers[last], STOP] = at


@kernel
def walk(
    starts: Index,
    edges: Index,
    start: int,
    firsts: Index,
    budgets: Index,
    paths: Out[IndexMatrix],
    weights: Out[Vector],
    bodies: Out[IndexMatrix],
    onward: Out[Vector],
    by_relation: Out[IndexMatrix],
    bins: Out[Index],
) -> int:
    """The paths that leave `start` by the edges `firsts` and repeat no entity.

    `budgets` bounds those of each length, from 1 on. A path's weight is its probability in a
    random walk. Returns the number of bodies, of which the first is the empty one. `by_relation` is
    (2, relations), and its first row is zero in between.
    """
    counts, seen, base = by_relation[0], by_relation[1], by_relation.shape[1] + 1
    paths[0, END], paths[0, PARENT], weights[0] = start, -1, 1
    bodies[0, BODY], bodies[0, FIRST], bodies[0, STOP], bodies[0, LENGTH] = 0, 0, 1, 0
    done, found, first, stop, onward[0] = 0, 1, 0, 1, min(len(firsts), 1) / max(len(firsts), 1)
    for length in range(1, len(budgets) + 1):
        if length > 1:
            _choose(starts, paths, weights, first, stop, budgets[length - 1], bins, onward)
        first, shorter = stop, found
        for parent in range(done, shorter):
            kinds = 0
            for k in range(bodies[parent, FIRST], bodies[parent, STOP]):
                if onward[k] > 0:
                    own = edges[starts[paths[k, END]] : starts[paths[k, END] + 1]] if k else firsts
                    kinds = _tally(own, counts, seen, kinds)
            for relation in seen[:kinds]:  # its count becomes the number of its body
                body = bodies[found]
                body[BODY], body[LENGTH] = bodies[parent, BODY] * base + relation + 1, length
                body[FIRST] = body[STOP] = stop
                stop += counts[relation]
                counts[relation] = found
                found += 1
            for k in range(bodies[parent, FIRST], bodies[parent, STOP]):
                if onward[k] > 0:
                    own = edges[starts[paths[k, END]] : starts[paths[k, END] + 1]] if k else firsts
                    _extend(own, k, onward[k], counts, paths, weights, bodies)
            for relation in seen[:kinds]:
                counts[relation] = 0
        for number in range(shorter, found):  # the places that stayed unused
            last = bodies[number + 1, FIRST] if number + 1 < found else stop
            for k in range(bodies[number, STOP], last):
                weights[k] = 0
        done = shorter
    return found


@kernel
def count_support(
    starts: Index,
    edges: Index,
    paths: IndexMatrix,
    bodies: IndexMatrix,
    marks: Out[IndexMatrix],
    links: Out[Index],
    by_relation: Out[IndexMatrix],
    out: Out[IndexMatrix],
) -> int:
    """Of one walk: rows of a rule's key, and how many ends of its body are facts of its relation.

    Returns their number, which `out` bounds. `marks` is (entities, 2), and zero in between. `links`
    is as long as the most edges of the start that count.
    """
    counts, seen, base = by_relation[0], by_relation[1], by_relation.shape[1] + 1
    first, written = starts[paths[0, END]], 0
    own = edges[first : min(starts[paths[0, END] + 1], first + len(links))]
    for k in range(len(own)):  # a chain of the edges to each neighbour, counted from 1
        links[k], marks[own[k] & LOW, 0] = marks[own[k] & LOW, 0], k + 1
    for number in range(1, len(bodies)):
        kinds = 0
        for k in range(bodies[number, FIRST], bodies[number, STOP]):
            mark = marks[paths[k, END]]
            if mark[0] and mark[1] != number:
                link, mark[1] = mark[0], number
                while link:
                    relation, link = own[link - 1] >> 32, links[link - 1]
                    if counts[relation] == 0:
                        seen[kinds] = relation
                        kinds += 1
                    counts[relation] += 1
        for relation in seen[:kinds]:
            if bodies[number, BODY] != relation + 1 and written < len(out):  # no fact proves itself
                out[written, 0] = bodies[number, BODY] * base + relation
                out[written, 1] = counts[relation]
                written += 1
            counts[relation] = 0
        if written == len(out):
            break
    for edge in own:
        marks[edge & LOW, 0] = marks[edge & LOW, 1] = 0
    return written


@kernel
def count_pairs(
    starts: Index,
    edges: Index,
    paths: IndexMatrix,
    bodies: IndexMatrix,
    keys: Index,
    table: IndexMatrix,
    marks: Out[IndexMatrix],
    by_relation: Out[IndexMatrix],
    pairs: Out[IndexMatrix],
) -> None:
    """Of one walk: add the distinct ends of each rule's body to its `pairs`.

    The first column counts them if the start has the rule's relation, and the second always.
    """
    has, base, start = by_relation[0], by_relation.shape[1] + 1, paths[0, END]
    for edge in edges[starts[start] : starts[start + 1]]:
        has[edge >> 32] = 1
    for number in range(1, len(bodies)):
        body = bodies[number]
        slot, ends = slot_of(table, body[BODY]), 0
        if table[slot, 0] == EMPTY:
            continue
        for k in range(body[FIRST], body[STOP]):
            ends += marks[paths[k, END], 0] == 0
            marks[paths[k, END], 0] = 1
        for k in range(body[FIRST], body[STOP]):
            marks[paths[k, END], 0] = 0
        for rule in range(table[slot, 1], table[slot, 2]):
            pairs[rule, 0] += ends * has[keys[rule] - body[BODY] * base]
            pairs[rule, 1] += ends
    for edge in edges[starts[start] : starts[start + 1]]:
        has[edge >> 32] = 0
