"""The search on a mesh whose options can be listed: raise the bound by TRW-S, round it to a plan, and polish that."""

import functools
import math

import networkx as nx
import numpy as np

from ...sharding.strategies import Strategy
from ..solver.elimination import TABLE_LIMIT, minimize
from ..solver.series_parallel import Values
from ..solver.trws import TRWS, MessageSchedule
from .cost_tables import Objective

TOLERANCE = 1e-7
"""The relative difference below which costs count as equal."""

_SWEEPS = (2, 4, 8, 8, 16, 16, 32)
"""The sweeps between one evaluation of the bound and the next."""
_STALLED = 2e-4
"""The relative rise between two evaluations below which the bound has converged."""
_ROUNDINGS = 3
_NEAR = 0.005
"""The relative gap within which a plan is kept as it is, unless it is quick to solve exactly."""
_SMALL_CORE = 1500
_CANDIDATES = 3
_TABLE_LIMIT = 1 << 16


class RelaxationSolver:
    """The solver of one mesh. `advance` raises `bound` until it returns False; then `finish` gives the plan."""

    def __init__(self, objective: Objective, schedule: MessageSchedule, bound: float) -> None:
        self._objective, self._schedule = objective, schedule
        self.bound = bound
        self._bounds: list[float] = []
        self._cost, self._chosen = math.inf, list[int]()

    def advance(self) -> bool:
        bounds = self._bounds
        if len(bounds) > 2 and (bounds[-1] <= bounds[-2] * (1 + _STALLED) or len(bounds) == len(_SWEEPS)):
            return False
        self._sweep(_SWEEPS[len(bounds)])
        return True

    def finish(self) -> tuple[float, list[Strategy]]:
        """The cost, and each variable's option."""
        relaxation, tables = self._relaxation, self._objective.tables
        is_quick = len(self._schedule.around) <= _SMALL_CORE and len(tables.mesh.shape) == 1
        roundings = [self._consider(relaxation.rounded())]
        while len(roundings) < _ROUNDINGS and not self._is_within(_NEAR):
            self._sweep(_SWEEPS[-1])
            roundings.append(self._consider(relaxation.rounded()))
        if is_quick and not self._is_within(TOLERANCE):
            self._solve_exactly()
        elif not self._is_within(_NEAR):
            self._polish(roundings)
        listed = {decision: self._objective.options(decision).strategies for decision in tables.costs.kinds}
        options = self._schedule.core.back_substitute(self._values, relaxation.in_core(self._chosen))
        return self._cost, [
            listed[decision][option] for decision, option in zip(tables.costs.decisions, options, strict=True)
        ]

    @functools.cached_property
    def _values(self) -> Values:
        objective, options = self._objective, functools.cache(self._objective.options)
        return self._schedule.core.evaluate(
            lambda decision: objective.own(decision, options(decision)),
            lambda edge: objective.between(edge, options(edge.source), options(edge.target)),
        )

    @functools.cached_property
    def _relaxation(self) -> TRWS:
        return TRWS(self._schedule, self._values)

    def _sweep(self, count: int) -> None:
        for _ in range(count):
            self._relaxation.sweep()
        self._bounds.append(self._relaxation.bound())
        self.bound = max(self.bound, self._bounds[-1])

    def _is_within(self, share: float) -> bool:
        return self._cost <= self.bound * (1 + share)

    def _consider(self, chosen: list[int]) -> list[int]:
        if (cost := self._relaxation.cost(chosen)) < self._cost:
            self._cost, self._chosen = cost, chosen
        return chosen

    def _solve_exactly(self) -> None:
        """Eliminate exactly, after pruning: an option whose reduced cost exceeds the gap is in no better plan."""
        gap = self._cost * (1 + TOLERANCE) - self._bounds[-1]
        possible = [
            set(np.flatnonzero(reduced_costs <= gap).tolist())
            for reduced_costs in self._relaxation.reduced_costs()
        ]
        if self._choose_among(possible, TABLE_LIMIT):
            self.bound = self._cost

    def _polish(self, roundings: list[list[int]]) -> None:
        """Take the best mix of the roundings and of the options whose reduced cost is next to 0."""
        slight = (self._cost - self._bounds[-1]) / len(self._chosen)
        likely = [
            {
                *tried,
                *reduced_costs.argsort(kind="stable")[
                    : min(_CANDIDATES, np.count_nonzero(reduced_costs <= slight))
                ].tolist(),
            }
            for reduced_costs, *tried in zip(self._relaxation.reduced_costs(), *roundings, strict=True)
        ]
        self._choose_among(likely, _TABLE_LIMIT)

    def _choose_among(self, candidates: list[set[int]], limit: int) -> bool:
        """Improve the solution within the candidates. Returns whether the result is surely the best of them."""
        relaxation, chosen, network = self._relaxation, list(self._chosen), nx.Graph()
        free = {
            variable: sorted(options | {chosen[variable]})
            for variable, options in enumerate(candidates)
            if options - {chosen[variable]}
        }
        for variable, rows in free.items():
            cost = relaxation.own(variable)
            for other, side in self._schedule.around[variable]:
                if other not in free:
                    cost = cost + relaxation.between(side)[:, chosen[other]]
                elif variable < other:
                    network.add_edge(
                        variable, other, cost=relaxation.between(side).take(rows, 0).take(free[other], 1)
                    )
            network.add_node(variable, cost=cost[rows])
        found, is_exact = minimize(network, limit)
        for variable, rows in free.items():
            chosen[variable] = rows[found[variable]]
        self._consider(chosen)
        return is_exact
