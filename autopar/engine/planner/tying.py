"""Variables of the core that look alike, and so do their surroundings: the same place in repeated layers."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from .core import Core, Term

_LEAST_RADIUS = 5
_FEW = 300
"""Ties are told apart by ever wider surroundings, for as long as there are no more than this many."""


class End(NamedTuple):
    """Where edges of one kind meet the variables of a tie."""

    tie: int
    each: int
    """How many of them each variable has."""
    edges: Counter[tuple[Term, int]]
    """How many there are in all, by their matrix and their other End."""


class Tie(NamedTuple):
    own: Term
    members: int
    ends: list[int]


class Tying:
    """Ties come of colour refinement, and are numbered in the order of the graph."""

    def __init__(self, core: Core) -> None:
        between = core.between
        colours = dict(core.own)
        for radius in range(1, len(colours) + 2):
            known: dict[Hashable, int] = {}
            self.tie_of = {
                variable: known.setdefault(
                    (
                        colour,
                        *sorted((matrix, colours[other]) for other, matrix in between[variable].items()),
                    ),
                    len(known),
                )
                for variable, colour in colours.items()
            }
            if len(known) == len(set(colours.values())) or (radius >= _LEAST_RADIUS and len(known) > _FEW):
                break
            colours = self.tie_of

        numbers: dict[tuple[int, Term, int], int] = {}
        self.end_of = {
            variable: {
                other: numbers.setdefault((self.tie_of[variable], matrix, colours[other]), len(numbers))
                for other, matrix in around.items()
            }
            for variable, around in between.items()
        }
        """At each variable, the End of its edge to each neighbour."""
        counts = Counter(self.tie_of.values())
        own = {tie: core.own[variable] for variable, tie in self.tie_of.items()}
        self.ties = [Tie(own[tie], count, []) for tie, count in counts.items()]
        edges: list[Counter[tuple[Term, int]]] = [Counter() for _ in numbers]
        for variable, around in between.items():
            for other, matrix in around.items():
                edges[self.end_of[variable][other]][matrix, self.end_of[other][variable]] += 1
        self.ends = []
        for (tie, _, _), number in numbers.items():
            self.ties[tie].ends.append(number)
            self.ends.append(End(tie, edges[number].total() // counts[tie], edges[number]))
