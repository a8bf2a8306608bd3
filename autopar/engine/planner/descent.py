"""The search on a mesh of three or more axes, whose options are too many to list: one axis at a time, exactly."""

import itertools
import math

import networkx as nx

from .cost_graph import Choice
from .elimination import minimize, total_cost
from .strategies import Deal, Strategy, Task, pinned_deals
from .tables import Objective, Options

_MOST_ROUNDS = 3
_PINNED_DEALS = 6
"""Of the ways to give a pinned op its axes, so many are tried."""
_TABLE_LIMIT = 1 << 16


class Descent:
    """It has the methods of `Relaxed`, but its bound stays what it was given."""

    def __init__(self, objective: Objective, bound: float) -> None:
        self.objective, self.bound = objective, bound
        self._costs, self._mesh = objective.tables.costs, objective.tables.mesh

    def advance(self) -> bool:
        return False

    def finish(self) -> tuple[float, list[Strategy]]:
        cost, chosen, deals = math.inf, list[Strategy](), self._spread_pins()
        axes, unchanged = len(self._mesh.shape), 0
        for axis in list(range(axes)) * _MOST_ROUNDS:
            options = [
                self._near(choice, deal, axis)
                for choice, deal in zip(self._costs.choices, deals, strict=True)
            ]
            network = priced_network(self.objective, options)
            found, _ = minimize(network, _TABLE_LIMIT)
            unchanged += 1
            if (new := total_cost(network, found)) < cost:
                cost, unchanged = new, 1
                deals = [each.deals[found[variable]] for variable, each in enumerate(options)]
                chosen = [each.strategies[found[variable]] for variable, each in enumerate(options)]
            if unchanged == axes:
                break
        return cost, chosen

    def _near(self, choice: Choice, deal: Deal, axis: int) -> Options:
        """The deal, those that differ from it on one axis, and the pin's others."""
        menu = choice.menu
        deals = [deal, *itertools.islice(pinned_deals(menu.pinned, self._mesh.shape), _PINNED_DEALS)]
        if deal[axis] not in menu.pinned:
            deals += [(*deal[:axis], task, *deal[axis + 1 :]) for task in menu.tasks]
        if rule := self.objective.rule:
            deals.append(rule.nearest(menu, choice.role, deal))
        return self.objective.tables.options(choice, tuple(dict.fromkeys(deals)))

    def _spread_pins(self) -> list[Deal]:
        """A first deal for each variable: its pin's, or else one that cuts a value just as a neighbour does."""
        choices, network, tables = self._costs.choices, self._costs.network, self.objective.tables
        deals = [next(pinned_deals(choice.menu.pinned, self._mesh.shape)) for choice in choices]
        pending = [variable for variable, choice in enumerate(choices) if choice.menu.pinned or choice.given]
        reached = set(pending)
        for variable in pending:
            inputs, outputs = tables.options(choices[variable], (deals[variable],)).strategies[0]
            edges = [
                (other, way.leaves, way.enters) for _, other, way in network.out_edges(variable, "passage")
            ]
            edges += [
                (other, way.enters, way.leaves) for other, _, way in network.in_edges(variable, "passage")
            ]
            for other, here, there in edges:
                if other not in reached:
                    menu, layout = choices[other].menu, (inputs + outputs)[here]
                    along: dict[int | None, Task] = {
                        loop.dimensions[there]: loop for loop in menu.loops if loop in menu.tasks
                    }
                    along[None] = None
                    deals[other] = tuple(
                        along.get(layout.dimension(axis)) for axis in range(len(deals[other]))
                    )
                    if any(deals[other]):
                        reached.add(other)
                        pending.append(other)
        return deals


def priced_network(objective: Objective, options: list[Options]) -> nx.Graph:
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
