"""The choices that make a plan, as a networkx graph. It is the same for every mesh, and `tables` prices it.

Its nodes are variables: a node's strategy, the sharding of an input, a state or an output, how a value is held
and how a pass reads it. An edge stands for the resharding between the shardings that its two ends choose.
Variables that look alike have one DecisionVariable, and edges one ReshardEdge, so that repeated layers are priced once.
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
from ..solver.series_parallel import SeriesParallelReduction
from .presets import AxisRole, AxisRoles

TIE_SHARE = 1e-8
"""Every value pays a rent for its bytes, to settle ties. All of it is less than this share of any plan's time."""


@dataclass(frozen=True, eq=False)
class DecisionVariable:
    """A kind of variable. Each of its options is a Strategy."""

    space: StrategySpace
    role: AxisRole
    types: tuple[TensorType, ...]
    node: Node | None = None
    """One of those whose strategy it is. If None, it chooses the sharding of a value."""
    given: Sharding | None = None
    held: int = 0
    """How many of the value take memory at the step's peak."""

    @functools.cached_property
    def is_fixed(self) -> bool:
        return self.given is not None or (len(self.space.tasks) == 1 and not self.space.pinned)


class ReshardEdge(NamedTuple):
    """A kind of edge: a value goes from a place among one DecisionVariable's shardings to a place among another's."""

    source: DecisionVariable
    leaves: int
    target: DecisionVariable
    enters: int
    is_second_copy: bool
    """Whether the target is held beside the source, which takes memory if their shardings differ."""
    detour: tuple[float, float]
    """As `CostModel.detour` gives it."""
    runs: int


class _Port(NamedTuple):
    variable: int
    place: int = 0


class CostGraph:
    """`network` is the graph, with a `passage` on each edge; `choices` has each variable's kind.

    A Constant, and an input that every rank has, have no variable: they cost nothing in any sharding.
    """

    def __init__(self, graph: Graph, devices: int, model: CostModel, given: Mapping[Value, Sharding]) -> None:
        self.graph, self.devices, self.model = graph, devices, model
        self.network = nx.MultiDiGraph()
        self.choices: list[DecisionVariable] = []
        self._known: dict[Hashable, DecisionVariable] = {}
        self._uses, in_pass = uses(graph), passes(graph)
        self._pins = Constraints(graph, devices)
        self._spaces = StrategySpaces(graph, devices, given, self._pins.block_sizes())
        self._roles = AxisRoles(graph, self._spaces, in_pass)
        self._varying = {*graph.inputs, *graph.state}
        self._partial: set[Value] = set()
        """The values that may be made as partial sums."""
        self._sources: dict[Value, _Port] = {}
        self._strategies: dict[Node, int] = {}
        self._second_copies: list[tuple[int, int]] = []
        self._reshard_points: dict[ReshardPoint, int] = {}

        for value in (*(value for value in graph.inputs if value in given), *graph.state):
            space = self._spaces.of_value(value)
            is_state = value not in graph.inputs
            role = self._roles.of_state(value) if is_state else AxisRole()
            self._sources[value] = self._add_sharding(value, space, role, given.get(value), held=is_state)
        for node in graph.nodes:
            if not isinstance(node.primitive, Constant):
                self._add_node(node)
        self._ends = [self._add_stop_for(value, None) for value in graph.outputs]
        self._ends += [self._sources[value] for value in graph.state]
        for value, source in self._sources.items():
            if consumers := self._uses[value]:
                producer = graph.producers.get(value)
                self._connect(
                    value, source, consumers, in_pass[producer] if producer else consumers[0].in_pass
                )
        counts = Counter(self.choices)
        self.kinds = list(counts)
        self.state = Counter(self.choices[self._sources[value].variable] for value in graph.state)
        self.unsplit_seconds = sum(
            count * self.model.seconds(choice.node, replicated_strategy(choice.node, Mesh((1,))))
            for choice, count in counts.items()
            if choice.node
        )
        """Of the whole graph on one device."""
        self.most_rent = TIE_SHARE * max(self.unsplit_seconds / devices, 1e-9)
        all_bytes = sum(count * whole.nbytes for choice, count in counts.items() for whole in choice.types)
        self.rent = self.most_rent / (1 + all_bytes)
        """Seconds a byte."""

    def plan(self, mesh: Mesh, chosen: Sequence[Strategy]) -> ShardingPlan:
        """Any option for each variable makes a plan that computes the right values."""
        graph = self.graph
        strategies = tuple(
            chosen[self._strategies[node]] if node in self._strategies else replicated_strategy(node, mesh)
            for node in graph.nodes
        )
        ends = tuple(chosen[port.variable].inputs[0] for port in self._ends)

        def arrival(value: Value) -> Sharding:
            """For a free input, a sharding from which its readers get theirs without communicating."""
            if value in self._sources:
                return chosen[self._sources[value].variable].inputs[0]
            ports = map(self._consumer, self._uses[value])
            wanted = {chosen[variable].inputs[place] for variable, place in ports}
            if len(wanted) == 1 and not (sharding := wanted.pop()).partial:
                return sharding
            return Sharding.replicated(mesh, value.ndim)

        inputs, count = tuple(map(arrival, graph.inputs)), len(graph.outputs)
        reshard_points = {stop: chosen[variable].inputs[0] for stop, variable in self._reshard_points.items()}
        return ShardingPlan(
            graph, mesh, self.model.cluster, inputs, ends[count:], ends[:count], strategies, reshard_points
        )

    def reduction(self) -> SeriesParallelReduction:
        fixed = (variable for variable, choice in enumerate(self.choices) if choice.is_fixed)
        return SeriesParallelReduction(self.choices, self.network.edges(data="passage"), fixed)

    def held_bytes(self, chosen: Sequence[Strategy]) -> int:
        held = {variable: choice.held for variable, choice in enumerate(self.choices) if choice.held}
        held |= {target: 1 for source, target in self._second_copies if chosen[source] != chosen[target]}
        return sum(
            count * chosen[variable].inputs[0].most_bytes(self.choices[variable].types[0])
            for variable, count in held.items()
        )

    def _add(self, choice: DecisionVariable, detail: Hashable = None) -> int:
        key = choice.space, choice.role, choice.types, choice.given, choice.held, detail
        self.choices.append(self._known.setdefault(key, choice))
        self.network.add_node(variable := len(self.choices) - 1)
        return variable

    def _add_sharding(
        self, value: Value, space: StrategySpace, role: AxisRole, given: Sharding | None = None, held: int = 0
    ) -> _Port:
        return _Port(self._add(DecisionVariable(space, role, (value.type,), None, given, held)))

    def _add_node(self, node: Node) -> None:
        if isinstance(node.primitive, SOURCES) or not self._varying.isdisjoint(node.inputs):
            self._varying.update(node.outputs)
        space = self._spaces.of_node(node)
        if space.linear:
            # A value with several readers is combined first, once.
            may = [value in self._partial and len(self._uses[value]) == 1 for value in node.inputs]
            linear = tuple(task for task in space.linear if any(may[place] for place in task.places))
            space = space._replace(linear=linear)
        space = self._pins.applied(node, space)
        types = tuple(value.type for value in node.inputs + node.outputs)
        variable = self._strategies[node] = self._add(
            DecisionVariable(space, self._roles.of_node(node, space), types, node),
            (self.model.kernels.cost_key(node), node.tags.trip_count),
        )
        for place, value in enumerate(node.outputs, len(node.inputs)):
            self._sources[value] = _Port(variable, place)
            if space.combine == "sum" and (
                space.linear or any(loop.dimensions[place] is None for loop in space.loops)
            ):
                self._partial.add(value)

    def _connect(self, value: Value, source: _Port, consumers: list[Use], made_in: Pass) -> None:
        """Join the value's source to its readers, through stops, so that a shared resharding is paid once."""
        last_read = max(use.in_pass for use in consumers)
        producer = self.graph.producers.get(value)
        waits = last_read > made_in and value.type.size > 1
        if waits or len(consumers) > 1:
            is_held = waits and not (producer and isinstance(producer.primitive, Broadcast))
            may_be_partial = value in self._partial and (
                len(consumers) == 1 or (waits and made_in is Pass.BACKWARD)
            )
            held = held_copies(self.graph, value, last_read) if is_held and producer else 0
            stop = self._add_stop_for(value, last_read if waits else None, held, may_be_partial)
            self._reshard_points[value, None] = stop.variable
            self._join(value, source, stop, None, is_second_copy=is_held and not producer)
            source = stop
        for in_pass in Pass:
            together, port = [use for use in consumers if use.in_pass is in_pass], source
            if len(together) > 1 and (waits or len(together) < len(consumers)):
                port = self._add_stop_for(value, None)
                self._reshard_points[value, in_pass] = port.variable
                self._join(value, source, port, together[0].node)
            for use in together:
                self._join(value, port, self._consumer(use), use.node)

    def _add_stop_for(
        self, value: Value, last_read: Pass | None, held: int = 0, may_be_partial: bool = False
    ) -> _Port:
        space = self._spaces.of_value(value)
        if (
            value not in self._varying
        ):  # Such as a causal mask. It is held whole, or it would tie every layer together.
            space = space._replace(loops=())
        elif may_be_partial:
            space = space._replace(linear=(PassPartial((0,)),))
        return self._add_sharding(value, space, self._roles.of_stop(value, space, last_read), held=held)

    def _consumer(self, use: Use) -> _Port:
        return self._ends[use.place] if use.node is None else _Port(self._strategies[use.node], use.place)

    def _join(
        self, value: Value, source: _Port, target: _Port, consumer: Node | None, is_second_copy: bool = False
    ) -> None:
        """The target is that `consumer`, or a stop on the way to it. None stands for the stop where the value
        is held.
        """
        ends = self.choices[source.variable], source.place, self.choices[target.variable], target.place
        detour, runs = (
            self.model.kernels.reshard_overhead(value),
            reshard_trip_count(self.graph, value, consumer),
        )
        passage = ReshardEdge(*ends, is_second_copy, detour, runs)
        self.network.add_edge(source.variable, target.variable, passage=passage)
        if is_second_copy:
            self._second_copies.append((source.variable, target.variable))
