"""The choices that make a plan, as a networkx graph. It is the same for every mesh, and `tables` prices it.

Its nodes are variables: a node's strategy, the layout of an input, a state or an output, how a value is held
and how a pass reads it. An edge stands for the resharding between the layouts that its two ends choose.
Variables that look alike have one Choice, and edges one Passage, so that repeated layers are priced once.
"""

import functools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx

from ..ir.graph import Graph, Node, Value
from ..ir.primitives.creation import Constant
from ..ir.primitives.shape import Broadcast
from ..ir.types import TensorType
from .costs import CostModel
from .hand_made import Role, Roles
from .layout import Layout, Mesh
from .pins import Pins
from .plan import Plan, Stop
from .repetition import SOURCES, held_copies, resharding_runs
from .strategies import Linear, Menu, Menus, Strategy, unsplit
from .uses import Pass, Use, passes, uses
from .work import tasks_of

TIE_SHARE = 1e-8
"""Every value pays a rent for its bytes, to settle ties. All of it is less than this share of any plan's time."""


@dataclass(frozen=True, eq=False)
class Choice:
    """A kind of variable. Each of its options is a Strategy."""

    menu: Menu
    role: Role
    types: tuple[TensorType, ...]
    node: Node | None = None
    """One of those whose strategy it is. If None, it chooses the layout of a value."""
    given: Layout | None = None
    held: int = 0
    """How many of the value take memory at the step's peak."""

    @functools.cached_property
    def is_fixed(self) -> bool:
        return self.given is not None or (len(self.menu.tasks) == 1 and not self.menu.pinned)


class Passage(NamedTuple):
    """A kind of edge: a value goes from a place among one Choice's layouts to a place among another's."""

    source: Choice
    leaves: int
    target: Choice
    enters: int
    is_second_copy: bool
    """Whether the target is held beside the source, which takes memory if their layouts differ."""
    detour: tuple[float, float]
    """As `CostModel.detour` gives it."""
    runs: int


class _Port(NamedTuple):
    variable: int
    place: int = 0


class CostGraph:
    """`network` is the graph, with a `passage` on each edge; `choices` has each variable's kind.

    A Constant, and an input that every rank has, have no variable: they cost nothing in any layout.
    """

    def __init__(self, graph: Graph, devices: int, model: CostModel, given: Mapping[Value, Layout]) -> None:
        self.graph, self.devices, self.model = graph, devices, model
        self.network = nx.MultiDiGraph()
        self.choices: list[Choice] = []
        self._tasks = tasks_of(graph)
        self._known: dict[Hashable, Choice] = {}
        self._uses, during = uses(graph), passes(graph)
        self._pins = Pins(graph, devices)
        self._menus = Menus(graph, devices, given, self._pins.granules())
        self._roles = Roles(graph, self._menus, during)
        self._varying = {*graph.inputs, *graph.state}
        self._partial: set[Value] = set()
        """The values that may be made as partial sums."""
        self._sources: dict[Value, _Port] = {}
        self._strategies: dict[Node, int] = {}
        self._second_copies: list[tuple[int, int]] = []
        self._stops: dict[Stop, int] = {}

        for value in (*(value for value in graph.inputs if value in given), *graph.state):
            menu = self._menus.of_value(value)
            is_state = value not in graph.inputs
            role = self._roles.of_state(value) if is_state else Role()
            self._sources[value] = self._add_layout(value, menu, role, given.get(value), held=is_state)
        for node in graph.nodes:
            if not isinstance(node.primitive, Constant):
                self._add_node(node)
        self._ends = [self._add_stop_for(value, None) for value in graph.outputs]
        self._ends += [self._sources[value] for value in graph.state]
        for value, source in self._sources.items():
            if readers := self._uses[value]:
                producer = graph.producers.get(value)
                self._connect(value, source, readers, during[producer] if producer else readers[0].during)
        counts = Counter(self.choices)
        self.kinds = list(counts)
        self.state = Counter(self.choices[self._sources[value].variable] for value in graph.state)
        self.unsplit_seconds = sum(
            count * self.model.seconds(choice.node, unsplit(choice.node, Mesh((1,))))
            for choice, count in counts.items()
            if choice.node
        )
        """Of the whole graph on one device."""
        self.most_rent = TIE_SHARE * max(self.unsplit_seconds / devices, 1e-9)
        all_bytes = sum(count * whole.nbytes for choice, count in counts.items() for whole in choice.types)
        self.rent = self.most_rent / (1 + all_bytes)
        """Seconds a byte."""

    def plan(self, mesh: Mesh, chosen: Sequence[Strategy]) -> Plan:
        """Any option for each variable makes a plan that computes the right values."""
        graph = self.graph
        strategies = tuple(
            chosen[self._strategies[node]] if node in self._strategies else unsplit(node, mesh)
            for node in graph.nodes
        )
        ends = tuple(chosen[port.variable].inputs[0] for port in self._ends)

        def arrival(value: Value) -> Layout:
            """For a free input, a layout from which its readers get theirs without communicating."""
            if value in self._sources:
                return chosen[self._sources[value].variable].inputs[0]
            ports = map(self._reader, self._uses[value])
            wanted = {chosen[variable].inputs[place] for variable, place in ports}
            if len(wanted) == 1 and not (layout := wanted.pop()).partial:
                return layout
            return Layout.replicated(mesh, value.ndim)

        inputs, count = tuple(map(arrival, graph.inputs)), len(graph.outputs)
        stops = {stop: chosen[variable].inputs[0] for stop, variable in self._stops.items()}
        return Plan(graph, mesh, self.model.cluster, inputs, ends[count:], ends[:count], strategies, stops)

    def held_bytes(self, chosen: Sequence[Strategy]) -> int:
        held = {variable: choice.held for variable, choice in enumerate(self.choices) if choice.held}
        held |= {target: 1 for source, target in self._second_copies if chosen[source] != chosen[target]}
        return sum(
            count * chosen[variable].inputs[0].most_bytes(self.choices[variable].types[0])
            for variable, count in held.items()
        )

    def _add(self, choice: Choice, detail: Hashable = None) -> int:
        key = choice.menu, choice.role, choice.types, choice.given, choice.held, detail
        self.choices.append(self._known.setdefault(key, choice))
        self.network.add_node(variable := len(self.choices) - 1)
        return variable

    def _add_layout(
        self, value: Value, menu: Menu, role: Role, given: Layout | None = None, held: int = 0
    ) -> _Port:
        return _Port(self._add(Choice(menu, role, (value.type,), None, given, held)))

    def _add_node(self, node: Node) -> None:
        if isinstance(node.primitive, SOURCES) or not self._varying.isdisjoint(node.inputs):
            self._varying.update(node.outputs)
        menu = self._menus.of_node(node)
        if menu.linear:
            # A value with several readers is combined first, once.
            may = [value in self._partial and len(self._uses[value]) == 1 for value in node.inputs]
            linear = tuple(task for task in menu.linear if any(may[place] for place in task.places))
            menu = menu._replace(linear=linear)
        menu = self._pins.applied(node, menu)
        types = tuple(value.type for value in node.inputs + node.outputs)
        variable = self._strategies[node] = self._add(
            Choice(menu, self._roles.of_node(node, menu), types, node),
            (self._tasks.get(node), node.origin.runs),
        )
        for place, value in enumerate(node.outputs, len(node.inputs)):
            self._sources[value] = _Port(variable, place)
            if menu.combine == "sum" and (
                menu.linear or any(loop.dimensions[place] is None for loop in menu.loops)
            ):
                self._partial.add(value)

    def _connect(self, value: Value, source: _Port, readers: list[Use], made_in: Pass) -> None:
        """Join the value's source to its readers, through stops, so that a shared resharding is paid once."""
        last_read = max(use.during for use in readers)
        producer = self.graph.producers.get(value)
        waits = last_read > made_in and value.type.size > 1
        if waits or len(readers) > 1:
            is_held = waits and not (producer and isinstance(producer.primitive, Broadcast))
            may_be_partial = value in self._partial and (
                len(readers) == 1 or (waits and made_in is Pass.BACKWARD)
            )
            held = held_copies(self.graph, value, last_read) if is_held and producer else 0
            stop = self._add_stop_for(value, last_read if waits else None, held, may_be_partial)
            self._stops[value, None] = stop.variable
            self._join(value, source, stop, None, is_second_copy=is_held and not producer)
            source = stop
        for during in Pass:
            together, port = [use for use in readers if use.during is during], source
            if len(together) > 1 and (waits or len(together) < len(readers)):
                port = self._add_stop_for(value, None)
                self._stops[value, during] = port.variable
                self._join(value, source, port, together[0].node)
            for use in together:
                self._join(value, port, self._reader(use), use.node)

    def _add_stop_for(
        self, value: Value, last_read: Pass | None, held: int = 0, may_be_partial: bool = False
    ) -> _Port:
        menu = self._menus.of_value(value)
        if (
            value not in self._varying
        ):  # Such as a causal mask. It is held whole, or it would tie every layer together.
            menu = menu._replace(loops=())
        elif may_be_partial:
            menu = menu._replace(linear=(Linear((0,)),))
        return self._add_layout(value, menu, self._roles.of_stop(value, menu, last_read), held=held)

    def _reader(self, use: Use) -> _Port:
        return self._ends[use.place] if use.node is None else _Port(self._strategies[use.node], use.place)

    def _join(
        self, value: Value, source: _Port, target: _Port, reader: Node | None, is_second_copy: bool = False
    ) -> None:
        """The target is that `reader`, or a stop on the way to it. None stands for the stop where the value is held."""
        ends = self.choices[source.variable], source.place, self.choices[target.variable], target.place
        detour, runs = self.model.detour(value), resharding_runs(self.graph, value, reader)
        passage = Passage(*ends, is_second_copy, detour, runs)
        self.network.add_edge(source.variable, target.variable, passage=passage)
        if is_second_copy:
            self._second_copies.append((source.variable, target.variable))
