"""The elimination order, which decides how large the tables get: the best of greedy min-size and min-fill rules."""

import heapq
import math
from collections.abc import Callable, Mapping

Adjacency = dict[int, set[int]]
Score = Callable[[int, int, set[int], Adjacency], tuple[float, ...]]
"""A greedy rule, of `(size of the new table, own options, neighbours, adjacency)`. The lowest goes next."""

_WIDEST = 24
"""The most variables of a table that is ever built whole."""

_CHEAP = 5000
"""The table entries per variable below which trying another order takes longer than it can save."""


def _fill(around: set[int], neighbours: Adjacency) -> int:
    """Twice the number of edges that eliminating a variable adds."""
    return sum(len(around - neighbours[other]) - 1 for other in around)


# No one greedy rule wins on all graphs. The first is the quickest to work out.
_SCORES: tuple[Score, ...] = (
    lambda table, options, around, neighbours: (table / options,),
    lambda table, options, around, neighbours: (table * (1 + _fill(around, neighbours)),),
    lambda table, options, around, neighbours: (_fill(around, neighbours), table),
)


def elimination_order(neighbours: Adjacency, sizes: Mapping[int, int]) -> list[int]:
    """The variables in the order to eliminate them. `sizes` gives each one's number of options."""
    found = []
    for score in _SCORES:
        found.append(
            _greedy({variable: set(around) for variable, around in neighbours.items()}, sizes, score)
        )
        if found[-1][0] <= _CHEAP * len(sizes):
            break
    return min(found)[1]


def _greedy(neighbours: Adjacency, sizes: Mapping[int, int], score: Score) -> tuple[float, list[int]]:
    """The entries of all the tables, and the order."""

    def table(around: set[int]) -> float:
        return math.inf if len(around) > _WIDEST else math.prod(map(sizes.__getitem__, around))

    def rated(variable: int) -> tuple[tuple[float, ...], int]:
        around = neighbours[variable]
        if len(around) > _WIDEST:
            return (math.inf, len(around)), variable
        return score(int(table(around)), sizes[variable], around, neighbours), variable

    ratings = {variable: rated(variable) for variable in neighbours}
    queue, order, entries = sorted(ratings.values()), [], 0.0
    while queue:
        _, variable = rating = heapq.heappop(queue)
        if ratings.get(variable) != rating:
            continue
        del ratings[variable]
        order.append(variable)
        around = neighbours.pop(variable)
        entries += sizes[variable] * table(around)
        for other in around:
            if len(around) <= _WIDEST:
                neighbours[other] |= around
            neighbours[other] -= {other, variable}
        for other in around:
            ratings[other] = rated(other)
            heapq.heappush(queue, ratings[other])
    return entries, order
