"""The search on a mesh of three or more axes without roles, whose strategies are too many to list: coordinate descent.

Each step minimizes over what one mesh axis does at every node, with the other axes fixed.
"""

import itertools
import math

import networkx as nx

from ...sharding.strategies import AxisAssignment, AxisUse, Strategy, constrained_assignments
from ..solver.elimination import minimize, total_cost
from .cost_graph import DecisionVariable
from .cost_tables import Domain, Objective

_MOST_ROUNDS = 3
_CONSTRAINED_ASSIGNMENTS = 6
"""The most axis assignments tried for an op with a sharding constraint."""
_TABLE_LIMIT = 1 << 16


class CoordinateDescent:
    """A solver with the methods of RelaxationSolver, whose bound stays what it was given."""

    def __init__(self, objective: Objective, bound: float) -> None:
        self.objective, self.bound = objective, bound
        self._costs, self._mesh = objective.tables.costs, objective.tables.mesh

    def advance(self) -> bool:
        return False

    def finish(self) -> tuple[float, list[Strategy]]:
        cost, chosen, assignments = math.inf, list[Strategy](), self._propagate_constraints()
        axes, unchanged = len(self._mesh.shape), 0
        for axis in list(range(axes)) * _MOST_ROUNDS:
            options = [
                self._near(decision, assignment, axis)
                for decision, assignment in zip(self._costs.decisions, assignments, strict=True)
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

    def _near(self, decision: DecisionVariable, assignment: AxisAssignment, axis: int) -> Domain:
        """The domain of one step: the assignment, those that differ on `axis`, and the constraint's others."""
        space = decision.space
        assignments = [
            assignment,
            *itertools.islice(
                constrained_assignments(space.constrained, self._mesh.shape), _CONSTRAINED_ASSIGNMENTS
            ),
        ]
        if assignment[axis] not in space.constrained:
            assignments += [
                (*assignment[:axis], axis_use, *assignment[axis + 1 :]) for axis_use in space.axis_uses
            ]
        return self.objective.tables.options(decision, tuple(dict.fromkeys(assignments)))

    def _propagate_constraints(self) -> list[AxisAssignment]:
        """A first assignment for each variable, by sharding propagation from the constrained ones."""
        decisions, network, tables = self._costs.decisions, self._costs.network, self.objective.tables
        assignments = [
            next(constrained_assignments(decision.space.constrained, self._mesh.shape))
            for decision in decisions
        ]
        pending = [
            variable
            for variable, decision in enumerate(decisions)
            if decision.space.constrained or decision.given
        ]
        reached = set(pending)
        for variable in pending:
            inputs, outputs = tables.options(decisions[variable], (assignments[variable],)).strategies[0]
            edges = [
                (other, edge.source_slot, edge.target_slot)
                for _, other, edge in network.out_edges(variable, "edge")
            ]
            edges += [
                (other, edge.target_slot, edge.source_slot)
                for other, _, edge in network.in_edges(variable, "edge")
            ]
            for other, here, there in edges:
                if other not in reached:
                    space, sharding = decisions[other].space, (inputs + outputs)[here]
                    along: dict[int | None, AxisUse] = {
                        factor.dimensions[there]: factor
                        for factor in space.factors
                        if factor in space.axis_uses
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
    for variable, decision in enumerate(costs.decisions):
        network.add_node(variable, cost=objective.own(decision, options[variable]))
    for source, target, edge in costs.network.edges(data="edge"):
        cost = objective.between(edge, options[source], options[target])
        cost = cost.T if source > target else cost
        if earlier := network.get_edge_data(source, target):
            cost = cost + earlier["cost"]
        network.add_edge(source, target, cost=cost)
    return network
