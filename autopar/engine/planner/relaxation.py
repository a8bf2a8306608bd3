"""A lower bound on the core's cost, raised by passing messages (Kolmogorov's TRW-S).

Each end of an edge has a message: a cost for each option, which is moved from the edge to the variable. That
changes no plan's cost. So whatever the messages are, the least entries of all variables and edges add up to a lower
bound. Tied variables share their messages, which makes a sweep as quick for many layers as for a few. It
restricts only the messages: the bound holds for plans that treat every layer differently too.
"""

from typing import NamedTuple

import numpy as np

from .core import Core, Term, Values
from .tying import Tying


class _Visit(NamedTuple):
    """What a sweep does at one tie."""

    own: np.ndarray
    messages: np.ndarray
    """A row for each of its ends."""
    each: np.ndarray
    pulls: list[tuple[np.ndarray, list[tuple[float, np.ndarray, np.ndarray]]]]
    """The messages to renew, each from its edges: their share, their matrix and the message at their other end."""
    handed_on: np.ndarray
    """The share of the variable's cost that each end gives to its edge, for the ties yet to be visited."""


class Relaxation:
    """Options are numbered among those of finite cost, which `allowed` lists by the variable's own term."""

    def __init__(self, core: Core, tying: Tying, values: Values) -> None:
        self._core, self._tying = core, tying
        self._constant = core.constant(values)
        self.allowed = {tie.own: np.flatnonzero(values[tie.own] < np.inf) for tie in tying.ties}
        self._own = [values[tie.own][self.allowed[tie.own]] for tie in tying.ties]
        self._blocks = [
            np.zeros((len(tie.ends), len(own))) for tie, own in zip(tying.ties, self._own, strict=True)
        ]
        self._messages = {
            end: row
            for tie, block in zip(tying.ties, self._blocks, strict=True)
            for end, row in zip(tie.ends, block, strict=True)
        }
        self._each = [np.array([tying.ends[end].each for end in tie.ends], float) for tie in tying.ties]
        self._matrices: dict[tuple[int, int], np.ndarray] = {}
        """By the end of its columns and that of its rows."""
        known: dict[tuple[Term, ...], np.ndarray] = {}
        for number, end in enumerate(tying.ends):
            for matrix, other in end.edges:
                key = _, rows, columns = (
                    matrix,
                    tying.ties[tying.ends[other].tie].own,
                    tying.ties[end.tie].own,
                )
                if key not in known:
                    known[key] = np.ascontiguousarray(
                        values[~matrix][self.allowed[rows]][:, self.allowed[columns]]
                    )
                self._matrices[number, other] = known[key]
        ties = range(len(tying.ties))
        self._visits = [
            *(self._visit(tie, -1) for tie in reversed(ties)),
            *(self._visit(tie, 1) for tie in ties),
        ]

    def sweep(self) -> None:
        """There and back."""
        least = np.minimum.reduce
        for own, messages, each, pulls, handed_on in self._visits:
            for message, edges in pulls:
                if len(edges) == 1:
                    least(edges[0][1] - edges[0][2], out=message)
                else:
                    message[:] = sum(share * least(matrix - far) for share, matrix, far in edges)
            total = own + each @ messages
            messages -= handed_on * (total - least(total))

    def bound(self) -> float:
        total = self._constant
        for tie, own, each, block in zip(self._tying.ties, self._own, self._each, self._blocks, strict=True):
            total += tie.members * (own + each @ block).min()
        for number, end in enumerate(self._tying.ends):
            for (_, other), count in end.edges.items():
                if number <= other:
                    total += (
                        count
                        / (1 + (number == other))
                        * (self._pull(number, other) - self._messages[number]).min()
                    )
        return float(total)

    def regrets(self) -> dict[int, np.ndarray]:
        """For each option of each variable, by at least how much a plan that takes it exceeds the bound."""
        pulled = {ends: self._pull(*ends) for ends in self._matrices}
        end_of, known = self._tying.end_of, {}
        found = {}
        for variable, tie in self._tying.tie_of.items():
            key = tuple((end, end_of[other][variable]) for other, end in end_of[variable].items())
            if key not in known:
                total = sum((pulled[ends] for ends in key), self._own[tie])
                known[key] = total - total.min()
            found[variable] = known[key]
        return found

    def rounded(self) -> dict[int, int]:
        """An option for each variable, each to suit those chosen before it and the messages of the others."""
        pulled = {ends: self._pull(*ends) for ends in self._matrices}
        end_of, chosen = self._tying.end_of, dict[int, int]()
        known: dict[tuple[tuple[int, int, int | None], ...], int] = {}
        for variable, tie in reversed(self._tying.tie_of.items()):
            key = tuple(
                (end, end_of[other][variable], chosen.get(other)) for other, end in end_of[variable].items()
            )
            if key not in known:
                terms = (
                    pulled[end, far] if option is None else self._matrices[end, far][option]
                    for end, far, option in key
                )
                known[key] = int(sum(terms, self._own[tie]).argmin())
            chosen[variable] = known[key]
        return chosen

    def own(self, variable: int) -> np.ndarray:
        return self._own[self._tying.tie_of[variable]]

    def between(self, a: int, b: int) -> np.ndarray:
        return self._matrices[self._tying.end_of[b][a], self._tying.end_of[a][b]]

    def cost(self, chosen: dict[int, int]) -> float:
        total = self._constant
        for a, around in self._core.between.items():
            total += self.own(a).item(chosen[a])
            total += sum(self.between(a, b).item(chosen[a], chosen[b]) for b in around if a < b)
        return total

    def _pull(self, end: int, other: int) -> np.ndarray:
        return np.minimum.reduce(self._matrices[end, other] - self._messages[other][:, None])

    def _visit(self, tie: int, direction: int) -> _Visit:
        ends, pulls, is_ahead, behind = self._tying.ends, [], [], 0
        for number in self._tying.ties[tie].ends:
            _, each, edges = ends[number]
            places = [direction * (ends[other].tie - tie) for _, other in edges]
            is_ahead.append(max(places) >= 0)
            if min(places) <= 0:
                behind += each
                sources = [
                    (count / edges.total(), self._matrices[number, other], self._messages[other][:, None])
                    for (_, other), count in edges.items()
                ]
                pulls.append((self._messages[number], sources))
        ahead = np.array(is_ahead, float)
        handed_on = ahead[:, None] / max(behind, ahead @ self._each[tie])
        return _Visit(self._own[tie], self._blocks[tie], self._each[tie], pulls, handed_on)
