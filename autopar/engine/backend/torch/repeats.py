"""Tandem repeats: the stretches of a sequence that are one period over and over."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_CANDIDATES = 8
"""How many periods are tried for each length of substring."""


class Repeat(NamedTuple):
    """The last period may be incomplete."""

    start: int
    stop: int
    period: int

    def within(self, start: int, stop: int) -> "Repeat":
        return Repeat(max(self.start, start), min(self.stop, stop), self.period)


def repeats(tokens: np.ndarray) -> Iterator[Repeat]:
    """The maximal stretches of two periods or more, for the commonest periods. They may overlap."""
    for period in sorted(_periods(tokens)):
        matches = np.concatenate([[False], tokens[period:] == tokens[:-period], [False]])
        starts, stops = np.flatnonzero(np.diff(matches)).reshape(-1, 2).T
        is_long = stops - starts >= period
        for start, stop in zip(starts[is_long].tolist(), stops[is_long].tolist(), strict=True):
            yield Repeat(start, stop + period, period)


def _periods(tokens: np.ndarray) -> set[int]:
    """The commonest distances between equal substrings of 1, 2, 4, ... tokens, which prefix doubling numbers."""
    found: set[int] = set()
    numbers, length = np.unique(tokens, return_inverse=True)[1], 1
    while len(numbers) > 1:
        order = np.argsort(numbers, kind="stable")
        distances, counts = np.unique(np.diff(order)[np.diff(numbers[order]) == 0], return_counts=True)
        found.update(distances[np.argsort(-counts, kind="stable")[:_CANDIDATES]].tolist())
        pairs = numbers[:-length] * len(tokens) + numbers[length:]
        numbers, length = np.unique(pairs, return_inverse=True)[1], 2 * length
    return found
