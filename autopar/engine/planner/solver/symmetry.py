"""Symmetry classes of the core's variables, by colour refinement (Weisfeiler and Leman, 1968).

The variables of a class have equal costs and look-alike neighbourhoods: the same position in repeated layers.
"""

import itertools
from typing import NamedTuple

import numpy as np

from .series_parallel import SeriesParallelReduction, Term

_LEAST_RADIUS = 5
_FEW = 800
"""The number of classes up to which refinement goes on beyond `_LEAST_RADIUS` rounds."""


class SymmetryClass(NamedTuple):
    own: Term
    members: int


class EdgeEnd(NamedTuple):
    """Where edges of one kind meet the variables of a class."""

    class_id: int
    matrix: Term
    each: int
    """How many such edges each variable has."""


class Side(NamedTuple):
    """The edges between two EdgeEnds, as seen from the first."""

    end: int
    far: int
    edges: int


class SymmetryClasses:
    """The classes of variables and of edges, numbered in the order of the graph."""

    def __init__(self, core: SeriesParallelReduction) -> None:
        self.variables = list(core.own)
        """The core's variables. Here each goes by its index in this list."""
        indices = {variable: index for index, variable in enumerate(self.variables)}
        halves = [
            (index, indices[other], matrix)
            for variable, index in indices.items()
            for other, matrix in core.between[variable].items()
        ]
        self.near, self.far, matrices = np.array(halves, np.int64).reshape(-1, 3).T
        """The variables of each edge, which is listed from both of them."""
        own = np.array(list(core.own.values()), np.int64)
        colours = _numbered(own)
        for radius in range(1, len(own) + 2):
            kinds = _numbered(matrices, colours[self.far])
            self.class_of = _numbered(colours, _multisets(self.near, kinds, len(own)))
            count = self.class_of.max(initial=0)
            if count == colours.max(initial=0) or (radius >= _LEAST_RADIUS and count > _FEW):
                break
            colours = self.class_of

        ends = _numbered(self.class_of[self.near], kinds)
        # Listed by the far variable, the halves are in the order of their opposites listed by the near one.
        far_ends = np.empty_like(ends)
        far_ends[np.lexsort((self.far, self.near))] = ends[np.lexsort((self.near, self.far))]
        self.side_of = _numbered(ends, far_ends)
        self.classes = [SymmetryClass(*row) for row in _tally(self.class_of, own)]
        self.ends = [
            EdgeEnd(class_id, matrix, count // self.classes[class_id].members)
            for class_id, matrix, count in _tally(ends, self.class_of[self.near], matrices)
        ]
        self.sides = [Side(*row) for row in _tally(self.side_of, ends, far_ends)]


def _numbered(first: np.ndarray, second: np.ndarray | int = 0) -> np.ndarray:
    """A number for each pair, equal for equal pairs, in order of first appearance. `second` is never negative."""
    keys = first * (np.max(second, initial=0) + 1) + second
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[numbers]


def _multisets(owners: np.ndarray, items: np.ndarray, count: int) -> np.ndarray:
    """A number for each owner, equal for owners that have the same items."""
    ordered = items[np.lexsort((items, owners))].tobytes()
    stops = (np.cumsum(np.bincount(owners, minlength=count)) * items.itemsize).tolist()
    known: dict[bytes, int] = {}
    spans = itertools.pairwise([0, *stops])
    return np.array([known.setdefault(ordered[start:stop], len(known)) for start, stop in spans], np.int64)


def _tally(numbers: np.ndarray, *columns: np.ndarray) -> list[list[int]]:
    """For each number, the columns' entries where it first appears, and how often it does."""
    _, firsts, counts = np.unique(numbers, return_index=True, return_counts=True)
    return np.column_stack([*(column[firsts] for column in columns), counts]).tolist()
