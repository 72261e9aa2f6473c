"""A query's shortlist, and what the graph says of each candidate on it. See `paths.py` for terms.

A query is an anchor and a directed relation. A shortlist ends in -1 where candidates ran out.
`marks` is (entities, 2), and is zero between queries. No feature is negative.
"""

import math

import numpy as np

from kgtrain.kernels.cpu.jit import (
    Bytes,
    Cube,
    DenseMatrix,
    Index,
    IndexMatrix,
    Matrix,
    Out,
    Vector,
    inline,
    kernel,
)
from kgtrain.kernels.cpu.paths import (
    BODY,
    EMPTY,
    END,
    FIRST,
    LENGTH,
    LOW,
    STOP,
    edges_of,
    place_of,
    slot_of,
)

PRIOR = 5  # pairs that are added to a confidence's denominator, so that rare rules count for less
CONFIDENCE, REVERSED, STANDARD, SUPPORT = 0, 1, 2, 3  # the columns of `rules`
_LOCAL, _ENDS, _MASS = 4, 5, 6  # and those that `fired` has besides
FIRED_COLUMNS = 7
PATH_FEATURES, ANCHOR_FEATURES, CANDIDATE_FEATURES, LIKENESS_FEATURES = 27, 13, 20, 7
_KNOWN = -1  # as a mark
_MOST_ITEMS, _MOST_MEMBERS, _MOST_ANSWERS, _MOST_EDGES = 62, 4096, 128, 512
ITEM_SLOTS = 1 << 14
_MOST_ALIKE = 64


@inline
def _stride(count: int, most: int) -> int:
    return max(count - 1, 0) // most + 1


@inline
def _offer(values: Vector, ids: Index, value: float, entity: int) -> None:
    """Replace the root of a min-heap, which the value must exceed."""
    at = 0
    while 2 * at + 1 < len(values):
        child = 2 * at + 1
        child += child + 1 < len(values) and values[child + 1] < values[child]
        if values[child] >= value:
            break
        values[at], ids[at], at = values[child], ids[child], child
    values[at], ids[at] = value, entity


@inline
def _keep(top: Vector, value: float) -> None:
    """Among the highest, in falling order."""
    for k in range(len(top)):
        if value > top[k]:
            top[k], value = value, top[k]


@kernel
def keep_best(
    starts: Index,
    edges: Index,
    anchors: Index,
    relations: Index,
    candidates: Index,
    scores: Matrix,
    values: Out[DenseMatrix],
    ids: Out[IndexMatrix],
) -> None:
    """Offer some candidates to each query's heap, but for its known answers."""
    for row in range(len(anchors)):
        first, stop = edges_of(starts, edges, anchors[row], relations[row])
        own, floor = scores[row], values[row, 0]
        for k in range(len(candidates)):
            if own[k] > floor:
                edge = relations[row] << 32 | candidates[k]
                at = place_of(edges, first, stop, edge)
                if at == stop or edges[at] != edge:
                    _offer(values[row], ids[row], own[k], candidates[k])
                    floor = values[row, 0]


@kernel
def fire(
    starts: Index,
    edges: Index,
    relation: int,
    base: int,
    paths: IndexMatrix,
    weights: Vector,
    bodies: IndexMatrix,
    keys: Index,
    table: IndexMatrix,
    rules: DenseMatrix,
    marks: Out[IndexMatrix],
    fired: Out[DenseMatrix],
    reached: Out[Index],
    votes: Out[Vector],
) -> int:
    """Look up the rule of each body of a walk. List the ends that are no facts, with a vote each.

    Returns their number.
    """
    first, stop = edges_of(starts, edges, paths[0, END], relation)
    for edge in edges[first:stop]:
        marks[edge & LOW, 0] = _KNOWN
    count = 0
    for number in range(1, len(bodies)):
        body, own = bodies[number], fired[number]
        slot, key = slot_of(table, body[BODY]), body[BODY] * base + relation
        own[:] = 0
        if table[slot, 0] != EMPTY:
            rule = place_of(keys, table[slot, 1], table[slot, 2] - 1, key)
            if keys[rule] == key:
                for k in range(SUPPORT + 1):
                    own[k] = rules[rule, k]
        ends, known, mass, vote = 0, 0, np.float32(0), own[CONFIDENCE] ** 2
        for k in range(body[FIRST], body[STOP]):
            mark = marks[paths[k, END]]
            is_new, mark[1] = mark[1] != number, number
            ends += is_new
            mass += weights[k]
            if mark[0] == _KNOWN:
                known += is_new
                continue
            if mark[0] == 0:
                reached[count], votes[count] = paths[k, END], 0
                mark[0] = count = count + 1
            votes[mark[0] - 1] += vote * is_new + (1e-4 + own[CONFIDENCE]) * 0.1 * weights[k]
        if body[BODY] != relation + 1:
            own[_LOCAL] = (known + 2 * own[CONFIDENCE]) / (ends + 2)
        own[_ENDS], own[_MASS] = ends, mass
    for entity in reached[:count]:
        marks[entity, 0] = marks[entity, 1] = 0
    for edge in edges[first:stop]:
        marks[edge & LOW, 0] = marks[edge & LOW, 1] = 0
    return count


@kernel
def add_by_votes(
    reached: Index,
    votes: Vector,
    kept: int,
    marks: Out[IndexMatrix],
    values: Out[Vector],
    ids: Out[Index],
    shortlist: Out[Index],
) -> None:
    """After the first `kept`, give way to those with the highest votes. `ids` has room for them."""
    for k in range(len(shortlist)):
        if shortlist[k] >= 0:
            marks[shortlist[k], 0] = 1 + (k >= kept)
    values[:], ids[:] = 0, -1
    for k in range(len(reached)):
        if votes[k] > values[0] and marks[reached[k], 0] != 1:
            _offer(values, ids, votes[k], reached[k])
    for entity in ids:
        if entity >= 0:
            marks[entity, 1] = 1
    at = len(shortlist) - 1
    for entity in ids:
        if entity >= 0 and marks[entity, 0] == 0:
            while shortlist[at] >= 0 and marks[shortlist[at], 1]:  # which the rules want too
                at -= 1
            if shortlist[at] >= 0:
                marks[shortlist[at], 0] = 0
            shortlist[at] = entity
    for entity in shortlist:
        if entity >= 0:
            marks[entity, 0] = marks[entity, 1] = 0


@kernel
def path_features(
    paths: IndexMatrix,
    weights: Vector,
    bodies: IndexMatrix,
    fired: DenseMatrix,
    shortlist: Index,
    marks: Out[IndexMatrix],
    out: Out[Matrix],
) -> None:
    """The best confidences of the rules that reach each candidate, their sums, and its paths."""
    for k in range(len(shortlist)):
        if shortlist[k] >= 0:
            marks[shortlist[k], 0] = k + 1
    for number in range(1, len(bodies)):
        body, rule = bodies[number], fired[number]
        confidence, length = rule[CONFIDENCE], min(body[LENGTH], 4) - 1
        for k in range(body[FIRST], body[STOP]):
            mark = marks[paths[k, END]]
            if mark[0] == 0:
                continue
            own = out[mark[0] - 1]
            own[0 + length] += 1
            own[4 + length] += weights[k]
            own[8] += confidence * weights[k] / rule[_MASS]
            own[9] += confidence * math.sqrt(weights[k])
            if mark[1] == number:
                continue
            mark[1] = number
            own[10] = own[10] or body[LENGTH]
            own[11 + length] += confidence
            if confidence > own[15]:
                own[18], own[19] = rule[SUPPORT], rule[_ENDS]
            _keep(own[15:18], confidence)
            _keep(own[20:22], rule[REVERSED])
            own[22] = max(own[22], rule[STANDARD])
            own[23] = max(own[23], rule[_LOCAL])
            own[24] += rule[_LOCAL]
            own[25] += confidence / rule[_ENDS]
            own[26] += confidence * rule[REVERSED]
    for entity in shortlist:
        if entity >= 0:
            marks[entity, 0] = marks[entity, 1] = 0


@inline
def _trailing_zeros(bits: int) -> int:
    """The exponent of the lowest bit, as a float."""
    return int(np.float32(bits & -bits).view(np.int32) >> 23) - 127


@inline
def _sharing(starts: Index, edges: Index, edge: int) -> tuple[int, int]:
    """The stretch of edges that lead to each entity which has an edge like this one."""
    return edges_of(starts, edges, edge & LOW, edge >> 32 ^ 1)


@kernel
def anchor_constants(
    starts: Index,
    edges: Index,
    anchor: int,
    relation: int,
    shortlist: Index,
    marks: Out[IndexMatrix],
    items: Out[IndexMatrix],
    weights: Out[DenseMatrix],
    out: Out[Matrix],
) -> None:
    """Rules "X has an edge like one of the anchor's, so X has this answer", counted on the spot.

    The anchor's rarest edges take a bit each in the marks of those that share them. `items` is
    (64, 3): the stretch of those, and a count. `weights` is (64, 2), for how rare each is.
    """
    count, first, stop = 0, starts[anchor], starts[anchor + 1]
    for e in range(first, stop, _stride(stop - first, _MOST_EDGES)):
        low, high = _sharing(starts, edges, edges[e])
        if 1 < high - low <= _MOST_MEMBERS:
            at = count
            while at and items[at - 1, 1] - items[at - 1, 0] > high - low:
                items[at, 0], items[at, 1], at = items[at - 1, 0], items[at - 1, 1], at - 1
            items[at, 0], items[at, 1], count = low, high, min(count + 1, _MOST_ITEMS)
    total = 0.0
    for bit in range(count):
        for edge in edges[items[bit, 0] : items[bit, 1]]:
            marks[edge & LOW, 0] |= 1 << bit
        size = items[bit, 1] - items[bit, 0]
        weights[bit, 0], weights[bit, 1] = math.log(len(starts) / size), 1 / size
        total += weights[bit, 0]
    marks[anchor, 0] = 0
    for k in range(len(shortlist)):
        if shortlist[k] < 0:
            continue
        first, stop = edges_of(starts, edges, shortlist[k], relation ^ 1)
        stride, own = _stride(stop - first, _MOST_MEMBERS), out[k]
        items[:count, 2] = 0
        for e in range(first, stop, stride):
            other = edges[e] & LOW
            bits, shared, rare = marks[other, 0], 0.0, 0.0
            if bits == 0:
                continue
            while bits:
                bit, bits = _trailing_zeros(bits), bits & (bits - 1)
                items[bit, 2] += stride
                shared, rare = shared + weights[bit, 0], rare + weights[bit, 1]
            # Those that have the answer vote, by how much they are like the anchor.
            alike = (
                shared / total * math.sqrt(count / max(starts[other + 1] - starts[other], count))
            )
            own[5], own[7] = max(own[5], shared / total), max(own[7], alike)
            own[8] += alike**2 * stride
            own[9] += alike**4 * stride * 10
            own[10] += rare**2 * stride
        for bit in range(count):
            both, size = items[bit, 2], items[bit, 1] - items[bit, 0]
            # More, or fewer, than chance would give.
            lift = math.log((both + 1) / ((size - 1) * (stop - first) / len(starts) + 1))
            own[11 + (lift < 0)] += abs(lift) / count
            if both:
                confidence = min(both, size) / (size + PRIOR)
                _keep(own[:3], confidence)
                own[3] += confidence
                own[4] += both / math.sqrt(size * (stop - first + 1))
                own[6] += 1 / count
    for bit in range(count):
        for edge in edges[items[bit, 0] : items[bit, 1]]:
            marks[edge & LOW, 0] = 0


@kernel
def candidate_constants(
    starts: Index,
    edges: Index,
    anchor: int,
    relation: int,
    shortlist: Index,
    shares: Vector,
    typical: Vector,
    marks: Out[IndexMatrix],
    items: Out[IndexMatrix],
    used: Out[Index],
    out: Out[Matrix],
) -> None:
    """Rules "Y has an edge like one of the candidate's, so Y answers the anchor", and degrees.

    `shares` are the candidates' probabilities so far. `typical` has for each relation the share of
    the entities with it that answer the query's relation. `items` is a hash table of the known
    answers' edges, each with their count and that of all entities, and is empty in between.
    """
    first, stop = edges_of(starts, edges, anchor, relation)
    known, stride, count = stop - first, _stride(stop - first, _MOST_ANSWERS), 0
    for e in range(first, stop, stride):
        low, high = starts[edges[e] & LOW], starts[(edges[e] & LOW) + 1]
        for own in range(low, high, _stride(high - low, _MOST_EDGES)):
            slot = slot_of(items, edges[own])
            if items[slot, 0] == EMPTY and count < len(used):
                items[slot, 0], items[slot, 1], items[slot, 2] = edges[own], 0, 0
                used[count], count = slot, count + 1
            items[slot, 1] += stride
        marks[edges[e] & LOW, 0] = _KNOWN
    for k in range(len(shortlist)):
        if shortlist[k] >= 0:
            marks[shortlist[k], 0] = k + 1
    back = edges_of(starts, edges, anchor, relation ^ 1)
    for k in range(len(shortlist)):
        candidate = shortlist[k]
        if candidate < 0:
            continue
        row, low, high, last, kinds = out[k], starts[candidate], starts[candidate + 1], -1, 0
        row[9] = 1
        for e in range(low, high, _stride(high - low, _MOST_EDGES)):
            mark = marks[edges[e] & LOW, 0]
            if mark == _KNOWN:
                row[5] += 1
            elif mark and mark != k + 1:
                row[6] += shares[mark - 1]
            if edges[e] >> 32 != last and edges[e] >> 32 != relation ^ 1:
                last = edges[e] >> 32
                row[7], row[9] = max(row[7], typical[last]), min(row[9], typical[last])
                row[8], kinds = row[8] + typical[last], kinds + 1
            item = items[slot_of(items, edges[e])]
            if item[0] != EMPTY:
                if item[2] == 0:
                    sharing = _sharing(starts, edges, edges[e])
                    item[2] = sharing[1] - sharing[0]
                confidence = min(item[1], item[2]) / (item[2] + PRIOR)
                _keep(row[:3], confidence)
                row[3] += confidence
                row[4] += item[1] / math.sqrt(item[2] * (known + 1))
                row[10] = max(row[10], item[1] / (known + 1))
        row[8] /= max(kinds, 1)
        asking = edges_of(starts, edges, candidate, relation ^ 1)
        asked = edges_of(starts, edges, candidate, relation)
        # An entity with no edge is there only because a held-out triple has it.
        row[11], row[12], row[13] = max(high - low, 1), asking[1] - asking[0], asked[1] - asked[0]
        row[14], row[15], row[16] = starts[anchor + 1] - starts[anchor], known, back[1] - back[0]
        row[17], row[18], row[19] = candidate == anchor, max(kinds, 1), row[12] > 0
    for slot in used[:count]:
        items[slot, 0] = EMPTY
    for e in range(first, stop, stride):
        marks[edges[e] & LOW, 0] = 0
    for entity in shortlist:
        if entity >= 0:
            marks[entity, 0] = 0


@inline
def _cosine(directions: Bytes, one: int, other: int) -> float:
    total = np.int32(0)
    for k in range(directions.shape[1]):
        total = np.int32(total + np.int32(directions[one, k]) * np.int32(directions[other, k]))
    return float(total) * (1 / 127**2)


@inline
def _likeness(directions: Bytes, entity: int, others: Index, out: Vector) -> None:
    stride = _stride(len(others), _MOST_ALIKE)
    for k in range(0, len(others), stride):
        cosine = max(_cosine(directions, entity, others[k] & LOW), 0)
        out[0] = max(out[0], cosine)
        out[1] += cosine * stride / len(others)
        out[2] += cosine**4 * stride


@kernel
def likeness(
    starts: Index,
    edges: Index,
    anchors: Index,
    relations: Index,
    shortlists: IndexMatrix,
    directions: Bytes,
    out: Out[Cube],
) -> None:
    """Cosines: of each candidate with the query's known answers, of the anchor with those that have
    the candidate as an answer, and of the two. `directions` are unit vectors times 127.
    """
    for row in range(len(anchors)):
        first, stop = edges_of(starts, edges, anchors[row], relations[row])
        for k in range(shortlists.shape[1]):
            candidate = shortlists[row, k]
            if candidate >= 0:
                low, high = edges_of(starts, edges, candidate, relations[row] ^ 1)
                _likeness(directions, candidate, edges[first:stop], out[row, k, 0:3])
                _likeness(directions, anchors[row], edges[low:high], out[row, k, 3:6])
                out[row, k, 6] = max(1 + _cosine(directions, anchors[row], candidate), 0)
