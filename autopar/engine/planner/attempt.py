"""The search on one mesh of one or two axes: raise the bound, round it to a plan, and polish that."""

import functools
import math

import networkx as nx
import numpy as np

from .core import Core
from .elimination import minimize
from .relaxation import Relaxation
from .strategies import Strategy
from .tables import Objective
from .tying import Tying

TOLERANCE = 1e-7
"""Costs that differ by less than this share count as equal."""

_SWEEPS = 3
"""Between two looks at the bound."""
_MOST_LOOKS = 12
_STALLED = 3e-4
"""A bound that rises by less than this share between two looks has settled."""
_SMALL_CORE = 1500
_NEAR = 0.005
"""A larger core, which is slow to polish, is left as it is once within this share of its bound."""
_CANDIDATES = 3
_TABLE_LIMIT = 1 << 16


class Relaxed:
    """`bound` rises with each call of `advance`, until that returns False. Then `finish` gives the plan."""

    def __init__(self, objective: Objective, core: Core, tying: Tying, bound: float) -> None:
        self.objective, self._core, self._tying = objective, core, tying
        self.bound = bound
        self._bounds: list[float] = []
        self._cost, self._chosen = math.inf, dict[int, int]()

    @functools.cached_property
    def _relaxation(self) -> Relaxation:
        objective, options = self.objective, self.objective.tables.options
        self._values = self._core.evaluate(
            lambda choice: objective.own(choice, options(choice)),
            lambda passage: objective.between(passage, options(passage.source), options(passage.target)),
        )
        return Relaxation(self._core, self._tying, self._values)

    def advance(self) -> bool:
        bounds = self._bounds
        if len(bounds) > 1 and (bounds[-1] <= bounds[-2] * (1 + _STALLED) or len(bounds) == _MOST_LOOKS):
            return False
        self._sweep()
        return True

    def finish(self) -> tuple[float, list[Strategy]]:
        """The cost, and each variable's option."""
        relaxation, tables = self._relaxation, self.objective.tables
        self._consider(relaxation.rounded())
        for _ in range(_MOST_LOOKS // 2):
            if self._is_within(_NEAR):
                break
            self._sweep()
            self._consider(relaxation.rounded())
        self._polish()
        core = {
            variable: int(relaxation.allowed[self._core.own[variable]][option])
            for variable, option in self._chosen.items()
        }
        listed = {choice: tables.options(choice).strategies for choice in set(tables.costs.choices)}
        options = zip(tables.costs.choices, self._core.unfold(self._values, core), strict=True)
        return self._cost, [listed[choice][option] for choice, option in options]

    def _sweep(self) -> None:
        for _ in range(_SWEEPS):
            self._relaxation.sweep()
        self._bounds.append(self._relaxation.bound())
        self.bound = max(self.bound, self._bounds[-1])

    def _is_within(self, share: float) -> bool:
        return self._cost <= self.bound * (1 + share)

    def _consider(self, chosen: dict[int, int]) -> None:
        if (cost := self._relaxation.cost(chosen)) < self._cost:
            self._cost, self._chosen = cost, chosen

    def _polish(self) -> None:
        """Solve exactly among the options that the bound doesn't rule out: all on one axis, the likeliest on two."""
        enough = TOLERANCE if len(self._chosen) <= _SMALL_CORE else _NEAR
        if self._is_within(enough):
            return
        is_line = len(self.objective.tables.mesh.shape) == 1
        gap = self._cost * (1 + TOLERANCE) - self._bounds[-1]
        candidates, is_complete = {}, True
        for variable, regrets in self._relaxation.regrets().items():
            possible = np.argsort(regrets, kind="stable")[: np.count_nonzero(regrets <= gap)].tolist()
            likely = possible if is_line else possible[:_CANDIDATES]
            candidates[variable] = np.array(sorted({self._chosen[variable], *likely}))
            is_complete &= len(likely) == len(possible)
        network = nx.Graph()
        for a, rows in candidates.items():
            network.add_node(a, cost=self._relaxation.own(a)[rows])
            for b in self._core.between[a]:
                if a < b:
                    network.add_edge(a, b, cost=self._relaxation.between(a, b)[rows[:, None], candidates[b]])
        found, is_exact = minimize(network) if is_line else minimize(network, _TABLE_LIMIT)
        self._consider({variable: int(options[found[variable]]) for variable, options in candidates.items()})
        if is_exact and is_complete:
            self.bound = self._cost
