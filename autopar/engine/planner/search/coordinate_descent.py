"""The search on a mesh of three or more axes, whose options are too many to list: one axis at a time, exactly."""

import itertools
import math

import networkx as nx

from ...sharding.strategies import AxisAssignment, AxisUse, Strategy, pinned_assignments
from ..solver.elimination import minimize, total_cost
from .cost_graph import DecisionVariable
from .cost_tables import Domain, Objective

_MOST_ROUNDS = 3
_PINNED_DEALS = 6
"""Of the ways to give a pinned op its axes, so many are tried."""
_TABLE_LIMIT = 1 << 16


class CoordinateDescent:
    """It has the methods of `Relaxed`, but its bound stays what it was given."""

    def __init__(self, objective: Objective, bound: float) -> None:
        self.objective, self.bound = objective, bound
        self._costs, self._mesh = objective.tables.costs, objective.tables.mesh

    def advance(self) -> bool:
        return False

    def finish(self) -> tuple[float, list[Strategy]]:
        cost, chosen, assignments = math.inf, list[Strategy](), self._spread_pins()
        axes, unchanged = len(self._mesh.shape), 0
        for axis in list(range(axes)) * _MOST_ROUNDS:
            options = [
                self._near(choice, assignment, axis)
                for choice, assignment in zip(self._costs.choices, assignments, strict=True)
            ]
            network = priced_network(self.objective, options)
            found, _ = minimize(network, _TABLE_LIMIT)
            unchanged += 1
            if (new := total_cost(network, found)) < cost:
                cost, unchanged = new, 1
                assignments = [each.assignments[found[variable]] for variable, each in enumerate(options)]
                chosen = [each.strategies[found[variable]] for variable, each in enumerate(options)]
            if unchanged == axes:
                break
        return cost, chosen

    def _near(self, choice: DecisionVariable, assignment: AxisAssignment, axis: int) -> Domain:
        """The deal, those that differ from it on one axis, and the pin's others."""
        space = choice.space
        assignments = [
            assignment,
            *itertools.islice(pinned_assignments(space.pinned, self._mesh.shape), _PINNED_DEALS),
        ]
        if assignment[axis] not in space.pinned:
            assignments += [(*assignment[:axis], task, *assignment[axis + 1 :]) for task in space.tasks]
        if rule := self.objective.rule:
            assignments.append(rule.nearest(space, choice.role, assignment))
        return self.objective.tables.options(choice, tuple(dict.fromkeys(assignments)))

    def _spread_pins(self) -> list[AxisAssignment]:
        """A first deal for each variable: its pin's, or else one that cuts a value just as a neighbour does."""
        choices, network, tables = self._costs.choices, self._costs.network, self.objective.tables
        assignments = [next(pinned_assignments(choice.space.pinned, self._mesh.shape)) for choice in choices]
        pending = [variable for variable, choice in enumerate(choices) if choice.space.pinned or choice.given]
        reached = set(pending)
        for variable in pending:
            inputs, outputs = tables.options(choices[variable], (assignments[variable],)).strategies[0]
            edges = [
                (other, way.leaves, way.enters) for _, other, way in network.out_edges(variable, "passage")
            ]
            edges += [
                (other, way.enters, way.leaves) for other, _, way in network.in_edges(variable, "passage")
            ]
            for other, here, there in edges:
                if other not in reached:
                    space, sharding = choices[other].space, (inputs + outputs)[here]
                    along: dict[int | None, AxisUse] = {
                        loop.dimensions[there]: loop for loop in space.loops if loop in space.tasks
                    }
                    along[None] = None
                    assignments[other] = tuple(
                        along.get(sharding.dimension(axis)) for axis in range(len(assignments[other]))
                    )
                    if any(assignments[other]):
                        reached.add(other)
                        pending.append(other)
        return assignments


def priced_network(objective: Objective, options: list[Domain]) -> nx.Graph:
    """The cost graph as `minimize` takes it, with these options for each variable."""
    costs, network = objective.tables.costs, nx.Graph()
    for variable, choice in enumerate(costs.choices):
        network.add_node(variable, cost=objective.own(choice, options[variable]))
    for source, target, passage in costs.network.edges(data="passage"):
        cost = objective.between(passage, options[source], options[target])
        cost = cost.T if source > target else cost
        if earlier := network.get_edge_data(source, target):
            cost = cost + earlier["cost"]
        network.add_edge(source, target, cost=cost)
    return network
