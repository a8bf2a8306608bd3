"""From a graph to the cheapest plan."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..ir.graph import Graph, Value
from .cluster import Cluster
from .cost_graph import CostGraph
from .elimination import minimize, total_cost
from .hand_made import ALIASES, STRATEGY_NAMES, StrategyError
from .layout import Layout, Mesh
from .pins import Allowed
from .plan import Plan
from .strategies import Options, unsplit


def search(
    graph: Graph,
    devices: int,
    cluster: Cluster | None = None,
    input_layouts: Sequence[Layout | None] | None = None,
    state_layouts: Sequence[Layout | None] | None = None,
    strategy: str = "auto",
    memory_price: float = 0.0,
) -> Plan:
    return Search(graph, devices, cluster, input_layouts, state_layouts).solve(memory_price, strategy)


class Search:
    """The plans of one graph for one cluster. Each solve reuses what the earlier ones built."""

    def __init__(
        self,
        graph: Graph,
        devices: int,
        cluster: Cluster | None = None,
        input_layouts: Sequence[Layout | None] | None = None,
        state_layouts: Sequence[Layout | None] | None = None,
    ) -> None:
        """A layout that is None is the search's to choose. For an input it means that every rank has it all."""
        self.graph, self.devices, self.cluster = graph, devices, cluster or Cluster()
        self._given = {
            value: layout
            for values, layouts in ((graph.inputs, input_layouts), (graph.state, state_layouts))
            if layouts is not None
            for value, layout in zip(values, layouts, strict=True)
            if layout is not None
        }

    def solve(self, memory_price: float = 0.0, strategy: str = "auto") -> Plan:
        """The plan of the least `seconds + memory_price * held_bytes`."""
        if strategy not in STRATEGY_NAMES:
            raise ValueError(
                f"the strategy should be one of {', '.join(STRATEGY_NAMES)}, but is {strategy!r}"
            )
        strategy = ALIASES.get(strategy, strategy)
        graph, mesh, start = self.graph, Mesh((self.devices,)), time.perf_counter()
        if self.devices == 1:
            return _replicated(graph, mesh, self.cluster)
        if strategy not in ("auto", "data_parallel"):
            raise StrategyError(f"the strategy {strategy!r} isn't available yet")
        costs = build_cost_graph(graph, mesh, self.cluster, self._given, strategy)
        for variable, held in costs.held.items():
            costs.network.nodes[variable]["cost"] += memory_price * held
        choices, is_exact = minimize(costs.network)
        priced = total_cost(costs.network, choices)
        held_bytes = sum(int(held[choices[variable]]) for variable, held in costs.held.items())
        return replace(
            plan_of(graph, mesh, self.cluster, self._given, costs, choices),
            is_exact=is_exact,
            search_seconds=time.perf_counter() - start,
            memory_price=memory_price,
            seconds=priced - memory_price * held_bytes,
            held_bytes=held_bytes,
            lower_bound=priced if is_exact else 0.0,
        )


def build_cost_graph(
    graph: Graph, mesh: Mesh, cluster: Cluster, given: Mapping[Value, Layout], strategy: str = "auto"
) -> CostGraph:
    allowed = Allowed(graph, Options(graph, mesh, given), strategy)
    return CostGraph(graph, allowed, cluster, given)


def plan_of(
    graph: Graph,
    mesh: Mesh,
    cluster: Cluster,
    given: Mapping[Value, Layout],
    costs: CostGraph,
    choices: Mapping[int, int],
) -> Plan:
    """Any choices make a plan that computes the right values."""
    strategies = tuple(
        costs.option(costs.strategies[node], choices) if node in costs.strategies else unsplit(node, mesh)
        for node in graph.nodes
    )
    state, outputs = (
        tuple(costs.option(variable, choices) for variable in group) for group in (costs.state, costs.outputs)
    )
    reads = [(graph.outputs, outputs), (graph.updates, state)]
    reads += [(node.inputs, strategy.inputs) for node, strategy in zip(graph.nodes, strategies, strict=True)]
    wanted: dict[Value, set[Layout]] = {value: set() for value in graph.inputs}
    for values, layouts in reads:
        for value, layout in zip(values, layouts, strict=True):
            if value in wanted:
                wanted[value].add(layout)
    inputs = tuple(given.get(value) or _least_serving(value, wanted[value], mesh) for value in graph.inputs)
    stops = {stop: costs.option(variable, choices) for stop, variable in costs.stops.items()}
    return Plan(graph, mesh, cluster, inputs, state, outputs, strategies, stops)


def _least_serving(value: Value, wanted: set[Layout], mesh: Mesh) -> Layout:
    """The layout of a free input: one from which its readers get theirs without communicating."""
    if len(wanted) == 1 and not (layout := next(iter(wanted))).partial:
        return layout
    return Layout.replicated(mesh, value.ndim)


def _replicated(graph: Graph, mesh: Mesh, cluster: Cluster) -> Plan:
    inputs, state, outputs = (
        tuple(Layout.replicated(mesh, value.ndim) for value in group)
        for group in (graph.inputs, graph.state, graph.outputs)
    )
    return Plan(
        graph, mesh, cluster, inputs, state, outputs, tuple(unsplit(node, mesh) for node in graph.nodes), {}
    )
