"""The choices that make a plan, as a networkx graph with their costs.

Its nodes are variables: a node's strategy, the layout of an input, a state or an output, how a value is held
and how a pass reads it. An edge costs the resharding between the layouts that its two ends choose.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from ..ir.graph import Graph, Node, Value
from ..ir.primitives.creation import Constant
from ..ir.types import TensorType
from .cluster import Cluster
from .communication import step_seconds
from .costs import CostModel, share
from .layout import Layout
from .pins import Allowed
from .resharding import route
from .uses import Pass, Use, passes, uses

MEMORY_PRICE = 1e-15
"""Seconds a byte: enough only to choose between plans that are equally fast."""

Stop = tuple[Value, Pass | None]
"""Where a value that is read more than once is resharded for several readers: those of a pass, or all."""


class _Port(NamedTuple):
    """A value as a variable sees it: its layout under each of the variable's options."""

    variable: int
    layouts: tuple[Layout, ...]


class CostGraph:
    """`network` is the graph; the other attributes say which of its variables stands for what.

    A Constant, and an input that every rank has, have none: they cost nothing in any layout.
    """

    def __init__(
        self, graph: Graph, allowed: Allowed, cluster: Cluster, given: Mapping[Value, Layout]
    ) -> None:
        self.network = nx.Graph()
        self.strategies: dict[Node, int] = {}
        self.stops: dict[Stop, int] = {}
        self._allowed, self._cluster, self._model = allowed, cluster, CostModel(graph, cluster)
        self.held: dict[int, np.ndarray] = {}
        self._uses = uses(graph)
        self._varying = {*graph.inputs, *graph.state}
        self._sources: dict[Value, _Port] = {}
        self._readers: dict[Node | None, list[_Port]] = {}
        self._seconds = functools.cache(self._resharding_seconds)
        self._matrix = functools.cache(self._resharding_matrix)

        for value in graph.inputs:
            if value in given:
                self._sources[value] = self._layout_variable(value, [given[value]])
        for value in graph.state:
            layouts = [given[value]] if value in given else allowed.state_layouts(value)
            self._sources[value] = self._layout_variable(value, layouts)
        for node in graph.nodes:
            if not isinstance(node.primitive, Constant):
                self._add_node(node)
        state = [self._sources[value] for value in graph.state]
        outputs = [self._layout_variable(value, allowed.layouts(value)) for value in graph.outputs]
        self._readers[None] = outputs + state
        self.state, self.outputs = ([port.variable for port in ports] for ports in (state, outputs))
        for value, port in zip(graph.state, state, strict=True):
            self._hold(value, port)
        self._made_in = {value: during for node, during in passes(graph).items() for value in node.outputs}
        for value, source in self._sources.items():
            self._connect(value, source, self._uses[value])

    def option(self, variable: int, choices: Mapping[int, int]) -> Any:
        return self.network.nodes[variable]["options"][choices[variable]]

    def _variable(self, options: Sequence[Any], costs: Sequence[float]) -> int:
        variable = len(self.network)
        self.network.add_node(variable, options=options, cost=np.array(costs))
        return variable

    def _layout_variable(self, value: Value, layouts: Sequence[Layout]) -> _Port:
        return _Port(self._variable(layouts, [_rent(value, layout) for layout in layouts]), tuple(layouts))

    def _add_node(self, node: Node) -> None:
        if not self._varying.isdisjoint(node.inputs):
            self._varying.update(node.outputs)
        strategies = self._allowed.strategies(node, list(map(self._may_be_partial, node.inputs)))
        costs = [
            seconds + sum(map(_rent, node.outputs, strategy.outputs))
            for strategy, seconds in zip(strategies, self._model.node_seconds(node, strategies), strict=True)
        ]
        variable = self.strategies[node] = self._variable(strategies, costs)
        reads, leaves = (zip(*side, strict=True) for side in zip(*strategies, strict=True))
        self._readers[node] = [_Port(variable, layouts) for layouts in reads]
        for value, layouts in zip(node.outputs, leaves, strict=True):
            self._sources[value] = _Port(variable, layouts)

    def _may_be_partial(self, value: Value) -> bool:
        """A value with several readers is combined first, once."""
        return (
            value in self._sources
            and len(self._uses[value]) == 1
            and any(layout.partial and layout.combine == "sum" for layout in self._sources[value].layouts)
        )

    def _connect(self, value: Value, source: _Port, readers: list[Use]) -> None:
        """Join the value's source to its readers, through stops, so that a shared resharding is paid once."""
        is_held = any(use.during > self._made_in.get(value, Pass.UPDATE) for use in readers)
        if len(readers) > 1:
            source = self._add_stop((value, None), source)
        if is_held:
            self._hold(value, source)
        for during in Pass:
            together = [use for use in readers if use.during is during]
            is_shared = 1 < len(together) < len(readers)
            port = self._add_stop((value, during), source) if is_shared else source
            for use in together:
                self._add_edge(value, port, self._readers[use.node][use.place])

    def _hold(self, value: Value, port: _Port) -> None:
        self.held[port.variable] = np.array([layout.most_bytes(value.type) for layout in port.layouts])

    def _add_stop(self, stop: Stop, source: _Port) -> _Port:
        value, _ = stop
        layouts = self._allowed.layouts(value)
        # What is made of constants alone, such as a causal mask, is held whole: it would tie every layer together.
        port = self._layout_variable(value, layouts if value in self._varying else layouts[:1])
        self.stops[stop] = port.variable
        self._add_edge(value, source, port)
        return port

    def _add_edge(self, value: Value, source: _Port, target: _Port) -> None:
        cost = self._matrix(value.type, source.layouts, target.layouts)
        if source.variable > target.variable:
            cost = cost.T
        if earlier := self.network.get_edge_data(source.variable, target.variable):
            cost = cost + earlier["cost"]
        self.network.add_edge(source.variable, target.variable, cost=cost)

    def _resharding_matrix(
        self, whole: TensorType, sources: Sequence[Layout], targets: Sequence[Layout]
    ) -> np.ndarray:
        return np.array([[self._seconds(whole, source, target) for target in targets] for source in sources])

    def _resharding_seconds(self, whole: TensorType, source: Layout, target: Layout) -> float:
        return sum((step_seconds(step, whole, self._cluster) for step in route(source, target)), 0.0)


def _rent(value: Value, layout: Layout) -> float:
    return MEMORY_PRICE * value.type.nbytes * share(value, layout)
