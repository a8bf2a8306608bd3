"""The cost graph: a plan's decision variables, as a networkx graph. `cost_tables` gives its costs on each mesh.

A variable is a node's strategy, or the sharding of an input, a state, an output or a reshard point. An edge stands
for the reshard between the shardings that its two ends choose. Equal variables share one DecisionVariable, and equal
edges one ReshardEdge, so that repeated layers are costed once.
"""

import functools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx

from ...ir.graph import Graph, Node, Value
from ...ir.primitives.creation import Constant
from ...ir.primitives.shape import Broadcast
from ...ir.types import TensorType
from ...ir.uses import Pass, Use, passes, uses
from ...passes.loop_phases import reshard_trip_count
from ...sharding.constraints import Constraints
from ...sharding.plan import ReshardPoint, ShardingPlan
from ...sharding.sharding import Mesh, Sharding
from ...sharding.strategies import PassPartial, Strategy, StrategySpace, StrategySpaces, replicated_strategy
from ..cost.cost_model import CostModel
from ..cost.micro_batches import SOURCES, held_copies
from ..cost.overlap import Window
from ..solver.series_parallel import SeriesParallelReduction
from .factor_roles import FactorRoles, GraphRoles

TIE_SHARE = 1e-8
"""The largest share of a plan's time that the tie-break penalty adds. Every value pays it for its bytes."""


@dataclass(frozen=True, eq=False)
class DecisionVariable:
    """A kind of variable. Each of its options is a Strategy."""

    space: StrategySpace
    role: FactorRoles
    types: tuple[TensorType, ...]
    node: Node | None = None
    """One of the nodes whose strategy it chooses. If None, it chooses the sharding of a value."""
    given: Sharding | None = None
    held: int = 0
    """How many copies of the value are live at the step's peak."""

    @functools.cached_property
    def is_fixed(self) -> bool:
        return self.given is not None or (len(self.space.axis_uses) == 1 and not self.space.constrained)


class ReshardEdge(NamedTuple):
    """A kind of edge: a value goes from one slot to another. A slot is an index among operands and then results."""

    source: DecisionVariable
    source_slot: int
    target: DecisionVariable
    target_slot: int
    is_second_copy: bool
    """Whether the target is held beside the source, which takes memory if their shardings differ."""
    staging: tuple[float, float]
    """The cost of staging copies, from `KernelModel.reshard_overhead`."""
    trip_count: int
    window: Window


class _Port(NamedTuple):
    variable: int
    slot: int = 0


class CostGraph:
    """The variables and edges of one graph: `network` has a ReshardEdge on each edge, and `decisions` their kinds.

    A Constant, and an input that every rank has, have no variable: they cost nothing in any sharding.
    """

    def __init__(self, graph: Graph, devices: int, model: CostModel, given: Mapping[Value, Sharding]) -> None:
        self.graph, self.devices, self.model = graph, devices, model
        self.network = nx.MultiDiGraph()
        self.decisions: list[DecisionVariable] = []
        self._known: dict[Hashable, DecisionVariable] = {}
        self._uses, in_pass = uses(graph), passes(graph)
        self._constraints = Constraints(graph, devices)
        self.ranks = self._constraints.ranks
        self._spaces = StrategySpaces(
            graph, devices, given, self._constraints.block_sizes(), self._constraints.axis_orders
        )
        self._roles = GraphRoles(graph, self._spaces, in_pass)
        self.extents = self._roles.extents
        self._varying = {*graph.inputs, *graph.state}
        self._partial: set[Value] = set()
        """The values that may be produced as partial sums."""
        self._sources: dict[Value, _Port] = {}
        self._strategies: dict[Node, int] = {}
        self._second_copies: list[tuple[int, int]] = []
        self._reshard_points: dict[ReshardPoint, int] = {}

        for value in (*(value for value in graph.inputs if value in given), *graph.state):
            space = self._spaces.of_value(value)
            if value not in given:
                space = self._constraints.applied_to_state(value, space)
            is_state = value not in graph.inputs
            role = self._roles.of_state(value, space) if is_state else FactorRoles()
            self._sources[value] = self._add_sharding(value, space, role, given.get(value), held=is_state)
        for node in graph.nodes:
            if not isinstance(node.primitive, Constant):
                self._add_node(node)
        self._ends = [self._add_reshard_point(value, None) for value in graph.outputs]
        self._ends += [self._sources[value] for value in graph.state]
        for value, source in self._sources.items():
            if consumers := self._uses[value]:
                producer = graph.producers.get(value)
                self._connect(
                    value, source, consumers, in_pass[producer] if producer else consumers[0].in_pass
                )
        counts = Counter(self.decisions)
        self.kinds = list(counts)
        self.state = Counter(self.decisions[self._sources[value].variable] for value in graph.state)
        self.unsplit_seconds = sum(
            count * self.model.seconds(decision.node, replicated_strategy(decision.node, Mesh((1,))))
            for decision, count in counts.items()
            if decision.node
        )
        """The time of the whole graph on one device."""
        self.max_tie_break = TIE_SHARE * max(self.unsplit_seconds / devices, 1e-9)
        all_bytes = sum(
            count * whole.nbytes for decision, count in counts.items() for whole in decision.types
        )
        self.tie_break = self.max_tie_break / (1 + all_bytes)
        """The tie-break penalty, in seconds per byte."""

    def plan(self, mesh: Mesh, chosen: Sequence[Strategy]) -> ShardingPlan:
        """The plan with these strategies. Any option for each variable computes the right values."""
        graph = self.graph
        strategies = tuple(
            chosen[self._strategies[node]] if node in self._strategies else replicated_strategy(node, mesh)
            for node in graph.nodes
        )
        ends = tuple(chosen[port.variable].inputs[0] for port in self._ends)

        def arrival(value: Value) -> Sharding:
            """An input's sharding. For a free one, a sharding from which its consumers need no communication."""
            if value in self._sources:
                return chosen[self._sources[value].variable].inputs[0]
            ports = map(self._consumer, self._uses[value])
            wanted = {chosen[variable].inputs[index] for variable, index in ports}
            if len(wanted) == 1 and not (sharding := wanted.pop()).partial:
                return sharding
            return Sharding.replicated(mesh, value.ndim)

        inputs, count = tuple(map(arrival, graph.inputs)), len(graph.outputs)
        reshard_points = {
            point: chosen[variable].inputs[0] for point, variable in self._reshard_points.items()
        }
        return ShardingPlan(
            graph, mesh, self.model.cluster, inputs, ends[count:], ends[:count], strategies, reshard_points
        )

    def reduction(self) -> SeriesParallelReduction:
        fixed = (variable for variable, decision in enumerate(self.decisions) if decision.is_fixed)
        return SeriesParallelReduction(self.decisions, self.network.edges(data="edge"), fixed)

    def held_bytes(self, chosen: Sequence[Strategy]) -> int:
        held = {variable: decision.held for variable, decision in enumerate(self.decisions) if decision.held}
        held |= {target: 1 for source, target in self._second_copies if chosen[source] != chosen[target]}
        return sum(
            count * chosen[variable].inputs[0].most_bytes(self.decisions[variable].types[0])
            for variable, count in held.items()
        )

    def _add(self, decision: DecisionVariable, detail: Hashable = None) -> int:
        key = decision.space, decision.role, decision.types, decision.given, decision.held, detail
        self.decisions.append(self._known.setdefault(key, decision))
        self.network.add_node(variable := len(self.decisions) - 1)
        return variable

    def _add_sharding(
        self,
        value: Value,
        space: StrategySpace,
        role: FactorRoles,
        given: Sharding | None = None,
        held: int = 0,
    ) -> _Port:
        return _Port(self._add(DecisionVariable(space, role, (value.type,), None, given, held)))

    def _add_node(self, node: Node) -> None:
        is_varying = isinstance(node.primitive, SOURCES) or not self._varying.isdisjoint(node.inputs)
        if is_varying:
            self._varying.update(node.outputs)
        space = self._spaces.of_node(node)
        if space.linear:
            # A partial value with several consumers is reduced first, once.
            may = [value in self._partial and len(self._uses[value]) == 1 for value in node.inputs]
            linear = tuple(
                axis_use for axis_use in space.linear if any(may[index] for index in axis_use.indices)
            )
            space = space._replace(linear=linear)
        space = self._constraints.applied(node, space)
        types = tuple(value.type for value in node.inputs + node.outputs)
        variable = self._strategies[node] = self._add(
            DecisionVariable(space, self._roles.of_node(node, space, not is_varying), types, node),
            (self.model.kernels.cost_key(node), node.tags.trip_count),
        )
        for index, value in enumerate(node.outputs, len(node.inputs)):
            self._sources[value] = _Port(variable, index)
            if space.combine == "sum" and (
                space.linear or any(factor.dimensions[index] is None for factor in space.factors)
            ):
                self._partial.add(value)

    def _connect(self, value: Value, source: _Port, consumers: list[Use], produced_in: Pass) -> None:
        """Join a value's producer to its consumers through reshard points, so that a shared reshard is paid once."""
        last_read = max(use.in_pass for use in consumers)
        producer = self.graph.producers.get(value)
        waits = last_read > produced_in and value.type.size > 1
        if waits or len(consumers) > 1:
            is_held = waits and not (producer and isinstance(producer.primitive, Broadcast))
            may_be_partial = value in self._partial and (
                len(consumers) == 1 or (waits and produced_in is Pass.BACKWARD)
            )
            held = held_copies(self.graph, value, last_read) if is_held and producer else 0
            point = self._add_reshard_point(value, last_read if waits else None, held, may_be_partial)
            self._reshard_points[value, None] = point.variable
            self._join(value, source, point, None, is_second_copy=is_held and not producer)
            source = point
        for in_pass in Pass:
            together, port = [use for use in consumers if use.in_pass is in_pass], source
            if len(together) > 1 and (waits or len(together) < len(consumers)):
                port = self._add_reshard_point(value, None)
                self._reshard_points[value, in_pass] = port.variable
                self._join(value, source, port, together[0])
            for use in together:
                self._join(value, port, self._consumer(use), use)

    def _add_reshard_point(
        self, value: Value, last_read: Pass | None, held: int = 0, may_be_partial: bool = False
    ) -> _Port:
        space = self._spaces.of_value(value)
        if (
            value not in self._varying
        ):  # A constant such as a causal mask stays replicated, or it would couple all layers.
            space = space._replace(factors=())
        elif may_be_partial:
            space = space._replace(linear=(PassPartial((0,)),))
        return self._add_sharding(
            value, space, self._roles.of_reshard_point(value, space, last_read), held=held
        )

    def _consumer(self, use: Use) -> _Port:
        return self._ends[use.place] if use.node is None else _Port(self._strategies[use.node], use.place)

    def _join(
        self, value: Value, source: _Port, target: _Port, use: Use | None, is_second_copy: bool = False
    ) -> None:
        """Add an edge towards a `use`. None stands for the reshard point where the value is held."""
        ends = self.decisions[source.variable], source.slot, self.decisions[target.variable], target.slot
        staging, trip_count = (
            self.model.kernels.reshard_overhead(value),
            reshard_trip_count(self.graph, value, use.node if use else None),
        )
        window = self.model.window(value, use.in_pass if use else None, trip_count)
        edge = ReshardEdge(*ends, is_second_copy, staging, trip_count, window)
        self.network.add_edge(source.variable, target.variable, edge=edge)
        if is_second_copy:
            self._second_copies.append((source.variable, target.variable))
