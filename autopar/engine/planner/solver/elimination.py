"""Min-sum variable elimination, exact while its tables stay small, and by mini-buckets beyond that.

See Dechter, "Bucket Elimination", 1999, and Dechter and Rish, "Mini-Buckets", 2003.

A node of the graph is a numbered variable, with a `cost` for each of its options. An edge has a `cost` matrix, whose
rows are the options of its lower-numbered end.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import networkx as nx
import numpy as np

from .elimination_order import elimination_order

TABLE_LIMIT = 1 << 23
"""The most entries in one table: 64 MiB."""


class Solution(NamedTuple):
    choices: dict[int, int]
    is_exact: bool


class _Potential(NamedTuple):
    variables: tuple[int, ...]
    """The variable of each axis, in rising order."""
    costs: np.ndarray


def minimize(graph: nx.Graph, limit: int = TABLE_LIMIT) -> Solution:
    """The cheapest option of every variable; of equals, the first.

    Where a table would exceed `limit`, its terms are minimized in mini-buckets, as if each had its own copy of the
    variable. The variables treated so are then fixed, and the others chosen again to suit them.
    """
    fixed = {variable: 0 for variable, cost in graph.nodes(data="cost") if len(cost) == 1}
    choices, copied = _Elimination(graph, fixed, limit).solve()
    if not copied:
        return Solution(choices, is_exact=True)
    again, _ = _Elimination(
        graph, fixed | {variable: choices[variable] for variable in copied}, limit
    ).solve()
    return Solution(min(again, choices, key=lambda found: total_cost(graph, found)), is_exact=False)


def total_cost(graph: nx.Graph, choices: Mapping[int, int]) -> float:
    own = sum(cost[choices[variable]] for variable, cost in graph.nodes(data="cost"))
    return float(
        own + sum(cost[choices[min(a, b)], choices[max(a, b)]] for a, b, cost in graph.edges(data="cost"))
    )


class _Elimination:
    def __init__(self, graph: nx.Graph, fixed: Mapping[int, int], limit: int) -> None:
        self.fixed, self.limit = fixed, limit
        self.sizes = {
            variable: len(cost) for variable, cost in graph.nodes(data="cost") if variable not in fixed
        }
        self.tables: dict[int, dict[tuple[int, ...], _Potential]] = {variable: {} for variable in self.sizes}
        """For each variable that is left, the tables that have it, by their variables."""
        terms = [_Potential((variable,), cost) for variable, cost in graph.nodes(data="cost")]
        terms += [_Potential((min(a, b), max(a, b)), cost) for a, b, cost in graph.edges(data="cost")]
        for term in terms:
            self.add(_given(term, fixed))

    def solve(self) -> tuple[dict[int, int], list[int]]:
        """The choices, and the variables whose tables were too large."""
        eliminated, copied = [], []
        neighbours = {variable: set().union(*tables) - {variable} for variable, tables in self.tables.items()}
        for variable in elimination_order(neighbours, self.sizes):
            terms = self.remove(variable)
            groups = self.mini_buckets(terms)
            for group in groups:
                self.add(self.without(variable, group))
            eliminated.append((variable, terms))
            copied += [variable] * (len(groups) > 1)
        choices = dict(self.fixed)
        for variable, terms in reversed(eliminated):
            choices[variable] = int(np.argmin(sum(_given(term, choices).costs for term in terms)))
        return choices, copied

    def add(self, table: _Potential) -> None:
        if table.variables and (same := self.tables[table.variables[0]].get(table.variables)):
            table = _Potential(table.variables, table.costs + same.costs)
        for variable in table.variables:
            self.tables[variable][table.variables] = table

    def remove(self, variable: int) -> list[_Potential]:
        """Remove the variable, and return its bucket of tables, smallest first."""
        terms = self.tables.pop(variable)
        for variables in terms:
            for other in variables:
                if other != variable:
                    del self.tables[other][variables]
        return sorted(terms.values(), key=lambda term: term.costs.size)

    def mini_buckets(self, terms: list[_Potential]) -> list[list[_Potential]]:
        """The mini-buckets, by first fit, each with a sum within the limit."""
        groups: list[tuple[set[int], list[_Potential]]] = []
        for term in reversed(terms):
            for variables, members in groups:
                if math.prod(self.sizes[other] for other in variables.union(term.variables)) <= self.limit:
                    variables.update(term.variables)
                    members.insert(0, term)
                    break
            else:
                groups.append((set(term.variables), [term]))
        return [members for _, members in groups]

    def without(self, variable: int, terms: list[_Potential]) -> _Potential:
        """The least sum of `terms` over the variable's options, for each choice of the others."""
        others = sorted({other for term in terms for other in term.variables} - {variable})
        total: np.ndarray | float = 0.0
        for variables, costs in terms:
            # With the variable first, the minimum is taken over long contiguous runs.
            axis = variables.index(variable)
            moved = costs.transpose(axis, *range(axis), *range(axis + 1, len(variables)))
            shape = [self.sizes[other] if other in variables else 1 for other in others]
            total = np.add(total, moved.reshape(-1, *shape), order="C")
        least = np.minimum.reduce(total)
        # Only differences matter, and small numbers keep the digits that break ties.
        return _Potential(tuple(others), least - least.min())


def _given(table: _Potential, choices: Mapping[int, int]) -> _Potential:
    """The table of the variables that have not been chosen yet."""
    left = tuple(variable for variable in table.variables if variable not in choices)
    if len(left) == len(table.variables):
        return table
    return _Potential(
        left, table.costs[tuple(choices.get(variable, slice(None)) for variable in table.variables)]
    )
