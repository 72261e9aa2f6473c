"""The shared-neighbour vote, a baseline that is not trained."""

from kgtrain.kernels.jit import Index, OutIndex, OutMatrix, OutVector, kernel

_HUB = 1000  # edges. A neighbour with more says next to nothing, and takes long to go through.


@kernel
def vote(
    anchors: Index,
    starts: Index,
    neighbours: Index,
    firsts: Index,
    voters: Index,
    choices: Index,
    likeness: OutVector,
    touched: OutIndex,
    votes: OutMatrix,
) -> None:
    """Add to each anchor's row of `votes`. `likeness` is zero before and after.

    A relation's facts are pairs of `voters`, which are sorted, and the columns of their `choices`.
    An entity's begin at its place in `firsts`, which is -1 if it has none.
    """
    for row in range(len(anchors)):
        anchor, count = anchors[row], 0
        for between in neighbours[starts[anchor] : starts[anchor + 1]]:
            degree = starts[between + 1] - starts[between]
            if degree > _HUB:
                continue
            for voter in neighbours[starts[between] : starts[between + 1]]:
                if firsts[voter] >= 0 and voter != anchor:
                    if likeness[voter] == 0:
                        touched[count] = voter
                        count += 1
                    likeness[voter] += 1 / degree
        for voter in touched[:count]:
            place = firsts[voter]
            while place < len(voters) and voters[place] == voter:
                votes[row, choices[place]] += likeness[voter]
                place += 1
            likeness[voter] = 0
