"""Variables of the core that look alike, and so do their surroundings: the same place in repeated layers."""

import itertools
from typing import NamedTuple

import numpy as np

from .series_parallel import SeriesParallelReduction, Term

_LEAST_RADIUS = 5
_FEW = 800
"""Ties are told apart by ever wider surroundings, for as long as there are no more than this many."""


class Tie(NamedTuple):
    own: Term
    members: int


class End(NamedTuple):
    """Where edges of one kind meet the variables of a tie."""

    tie: int
    matrix: Term
    each: int
    """How many of them each variable has."""


class Side(NamedTuple):
    """Edges between two Ends, as seen from the first."""

    end: int
    far: int
    edges: int


class SymmetryClasses:
    """Ties come of colour refinement, and are numbered in the order of the graph."""

    def __init__(self, core: SeriesParallelReduction) -> None:
        self.variables = list(core.own)
        """Here a variable goes by its place in this list."""
        places = {variable: place for place, variable in enumerate(self.variables)}
        halves = [
            (place, places[other], matrix)
            for variable, place in places.items()
            for other, matrix in core.between[variable].items()
        ]
        self.near, self.far, matrices = np.array(halves, np.int64).reshape(-1, 3).T
        """The variables of each edge, which is listed from both of them."""
        own = np.array(list(core.own.values()), np.int64)
        colours = _numbered(own)
        for radius in range(1, len(own) + 2):
            kinds = _numbered(matrices, colours[self.far])
            self.tie_of = _numbered(colours, _multisets(self.near, kinds, len(own)))
            count = self.tie_of.max(initial=0)
            if count == colours.max(initial=0) or (radius >= _LEAST_RADIUS and count > _FEW):
                break
            colours = self.tie_of

        ends = _numbered(self.tie_of[self.near], kinds)
        # Listed by the far variable, the halves are in the order of their opposites listed by the near one.
        far_ends = np.empty_like(ends)
        far_ends[np.lexsort((self.far, self.near))] = ends[np.lexsort((self.near, self.far))]
        self.side_of = _numbered(ends, far_ends)
        self.ties = [Tie(*row) for row in _tally(self.tie_of, own)]
        self.ends = [
            End(tie, matrix, count // self.ties[tie].members)
            for tie, matrix, count in _tally(ends, self.tie_of[self.near], matrices)
        ]
        self.sides = [Side(*row) for row in _tally(self.side_of, ends, far_ends)]


def _numbered(first: np.ndarray, second: np.ndarray | int = 0) -> np.ndarray:
    """Equal pairs get one number, in the order of their first appearance. `second` is never negative."""
    keys = first * (np.max(second, initial=0) + 1) + second
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[numbers]


def _multisets(owners: np.ndarray, items: np.ndarray, count: int) -> np.ndarray:
    """One number for owners that have the same items."""
    ordered = items[np.lexsort((items, owners))].tobytes()
    reshard_points = (np.cumsum(np.bincount(owners, minlength=count)) * items.itemsize).tolist()
    known: dict[bytes, int] = {}
    spans = itertools.pairwise([0, *reshard_points])
    return np.array([known.setdefault(ordered[start:stop], len(known)) for start, stop in spans], np.int64)


def _tally(numbers: np.ndarray, *columns: np.ndarray) -> list[list[int]]:
    """For each number, the columns' entries where it first appears, and how often it does."""
    _, firsts, counts = np.unique(numbers, return_index=True, return_counts=True)
    return np.column_stack([*(column[firsts] for column in columns), counts]).tolist()
