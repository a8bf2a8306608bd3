"""From a graph to the cheapest plan."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..ir.graph import Graph, Value
from .cluster import Cluster
from .cost_graph import CostGraph
from .costs import CostModel
from .elimination import minimize
from .layout import Layout, Mesh
from .pins import STRATEGIES, Allowed
from .plan import Plan
from .strategies import Options, unsplit


def search(
    graph: Graph,
    devices: int,
    cluster: Cluster | None = None,
    input_layouts: Sequence[Layout | None] | None = None,
    state_layouts: Sequence[Layout | None] | None = None,
    strategy: str = "auto",
) -> Plan:
    """A layout that is None is the search's to choose. For an input it means that every rank has all of it."""
    if strategy not in STRATEGIES:
        raise ValueError(f"the strategy should be one of {', '.join(STRATEGIES)}, but is {strategy!r}")
    mesh, cluster, start = Mesh((devices,)), cluster or Cluster(), time.perf_counter()
    if devices == 1:
        return _replicated(graph, mesh, cluster)
    given = {
        value: layout
        for values, layouts in ((graph.inputs, input_layouts), (graph.state, state_layouts))
        if layouts is not None
        for value, layout in zip(values, layouts, strict=True)
        if layout is not None
    }
    costs = build_cost_graph(graph, mesh, cluster, given, strategy)
    choices, is_exact = minimize(costs.network)
    plan = plan_of(graph, mesh, cluster, given, costs, choices)
    return replace(plan, is_exact=is_exact, search_seconds=time.perf_counter() - start)


def build_cost_graph(
    graph: Graph, mesh: Mesh, cluster: Cluster, given: Mapping[Value, Layout], strategy: str = "auto"
) -> CostGraph:
    allowed = Allowed(graph, Options(graph, mesh, given), strategy)
    return CostGraph(graph, allowed, CostModel(graph, cluster), given)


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
