"""From one graph to a graph for each stage, with Send and Receive between them."""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...ir.attribution import Attribution
from ...ir.graph import Graph, Node, Value
from ...ir.occupancy import Occupancy
from ...ir.primitives.pipeline import Accumulate, Carried, Carry, MicroBatchIndex, Receive, Send
from ...ir.tags import FORWARD, Part, PartKind, Phase
from ...passes.loop_phases import loop_of
from ...passes.remat import rematerialize_marked
from ...spmd.schedule import ONE_F_ONE_B, Schedule, Table
from .parts import send_buffers, weight_gradients
from .stage_assignment import StageAssignment, StageError, is_everywhere


class Stage(NamedTuple):
    graph: Graph
    inputs: tuple[int, ...]
    """The indices of its inputs among those of the whole graph. So too for the next two."""
    state: tuple[int, ...]
    outputs: tuple[int, ...]

    @staticmethod
    def whole(graph: Graph) -> "Stage":
        return Stage(graph, *(tuple(range(len(end))) for end in (graph.inputs, graph.state, graph.outputs)))

    @property
    def shape(self) -> Hashable:
        """A key that is equal for stages that can share a plan, as those of repeated layers do."""
        graph = self.graph
        numbers = dict(zip((*graph.inputs, *graph.state, *graph.producers), itertools.count()))
        nodes = [
            (
                node.primitive,
                node.tags.phase,
                node.tags.part,
                node.tags.backward,
                *map(numbers.get, node.inputs),
            )
            for node in graph.nodes
        ]
        ends = graph.inputs, graph.state, graph.outputs, graph.updates
        return *nodes, *(tuple((numbers[value], value.type) for value in end) for end in ends)

    def covering(self, equals: Sequence["Stage"]) -> "Stage":
        """The stage with as much in flight as any of those of its shape, so that its plan fits them all."""

        def fullest(node: Node, others: Sequence[Graph], position: int) -> Node:
            if isinstance(node.primitive, MicroBatchIndex):
                occupancy = Occupancy.covering([loop.occupancy for loop in map(loop_of, others) if loop])
                return replace(node, primitive=replace(node.primitive, occupancy=occupancy))
            if isinstance(node.primitive, Send):
                sends = (graph.nodes[position].primitive for graph in others)
                copies = max(each.copies for each in sends if isinstance(each, Send))
                return replace(node, primitive=replace(node.primitive, copies=copies))
            return node

        graphs = [stage.graph for stage in equals]
        nodes = tuple(fullest(node, graphs, position) for position, node in enumerate(self.graph.nodes))
        return self._replace(graph=replace(self.graph, nodes=nodes))


class Channel(NamedTuple):
    value: Value
    sender: int
    receiver: int


@dataclass(frozen=True, eq=False)
class Split:
    """A graph split into pipeline stages. A stage's graph has all its chunks, which the nodes' tags tell apart."""

    graph: Graph
    stages: Sequence[Stage]
    channels: Sequence[Channel] = ()
    schedule: Schedule = ONE_F_ONE_B
    in_flight: Sequence[int] = (1,)
    """The most micro-batches whose activations each stage holds."""

    @functools.cached_property
    def actions(self) -> Table:
        return self.schedule.table(len(self.stages), loop.count if (loop := loop_of(self.graph)) else 1)

    def sharing(self, representatives: Sequence[int]) -> "Split":
        """The split in which each stage that represents others covers them."""
        stages = list(self.stages)
        for first in set(representatives):
            equals = [stage for stage, each in zip(stages, representatives, strict=True) if each == first]
            stages[first] = stages[first].covering(equals) if len(equals) > 1 else stages[first]
        return replace(self, stages=stages)


class _Place(NamedTuple):
    """Where a node runs in its stage."""

    part: Part
    time: float


class Splitter:
    """Builds a Split. All stages keep one node order: activations only go forward, and then gradients only back.

    Sends don't block, so no two stages can deadlock.
    """

    def __init__(
        self,
        assignment: StageAssignment,
        hosts: Sequence[range],
        batch: Mapping[Value, tuple[int, ...]],
        schedule: Schedule,
    ) -> None:
        """`hosts` has the hosts of each stage, and `batch` the batch dimensions of each value."""
        self._assignment, self._hosts, self._batch, self._schedule = assignment, hosts, batch, schedule
        flow, everywhere = assignment.flow, range(len(hosts))
        graph = self.graph = flow.graph
        loop = loop_of(graph)
        self._count = loop.count if loop else 1
        self._table = schedule.table(len(hosts), self._count)
        self._last_forward = Part(PartKind.FORWARD, schedule.chunks - 1)
        self._deferred = weight_gradients(assignment) if loop and schedule.splits_backward else set()

        def is_in_backward_pass(node: Node) -> bool:
            return node.tags.phase is Phase.LOOP and node in flow.backward_nodes

        in_order = sorted(graph.nodes, key=lambda node: (node.tags.phase, is_in_backward_pass(node)))
        self._times = {node: float(time) for time, node in enumerate(in_order)}
        self._carried = {node.inputs[0]: node for node in graph.nodes if isinstance(node.primitive, Carried)}
        self._nodes: list[dict[Node, _Place]] = [{} for _ in hosts]
        """Each stage's nodes. A Send comes just after its producer, and a Receive just before its first consumer.
        Transfers of Parameters come first.
        """
        self._has: list[set[Value]] = [set() for _ in hosts]
        self.channels: list[Channel] = []

        # What has no stage of its own runs in the first part that needs it.
        self._parts = {node: self._part(node) for node in in_order if node in assignment.stages}
        for node in (node for node in graph.nodes if isinstance(node.primitive, MicroBatchIndex)):
            for stage in everywhere:
                self._add(node, stage, FORWARD)
        for node in sorted(self._parts, key=lambda node: _order(node, self._parts[node])):
            self._add(node, assignment.stages[node] % len(hosts), self._parts[node])
        state = [
            everywhere if is_everywhere(value) else [assignment.owner_stages[value] % len(hosts)]
            for value in graph.state
        ]
        outputs = [
            everywhere if is_everywhere(value) else [assignment.stage_of(value) % len(hosts)]
            for value in graph.outputs
        ]
        for value, stages in zip((*graph.updates, *graph.outputs), (*state, *outputs), strict=True):
            for stage in stages:
                self._fetch([value], stage, _Place(self._last_forward, len(in_order)))
        graphs = [self._stage(stage, state, outputs) for stage in everywhere]
        in_flight = [own.in_flight if (own := loop_of(stage.graph)) else 1 for stage in graphs]
        self.split = Split(graph, graphs, self.channels, schedule, in_flight)

    def _part(self, node: Node) -> Part:
        """The part of a node that has a stage. An Accumulate runs in the loop, once its term is known."""
        flow, chunk = self._assignment.flow, self._assignment.stages[node] // len(self._hosts)
        if node in self._deferred:
            return Part(PartKind.WEIGHT_GRADIENT, chunk)
        if isinstance(node.primitive, Accumulate):
            is_gradient = self.graph.producers[node.inputs[0]] in flow.backward_nodes
            return Part(PartKind.BACKWARD, chunk) if is_gradient else self._last_forward
        return Part(PartKind.BACKWARD if node in flow.backward_nodes else PartKind.FORWARD, chunk)

    def _add(self, node: Node, stage: int, part: Part) -> None:
        place = self._nodes[stage][node] = _Place(part, self._times[node])
        self._fetch(node.inputs, stage, place)
        self._has[stage].update(node.outputs)

    def _fetch(self, values: Sequence[Value], stage: int, place: _Place) -> None:
        """Make the values available at a place of the stage: receive them, or compute them there."""
        assignment, has = self._assignment, self._has[stage]
        pending = [(value, place.part) for value in values if value not in has]
        for value, part in pending:
            if value in has:
                continue
            producer = self.graph.producers.get(value)
            has.update(producer.outputs if producer and producer not in assignment.stages else [value])
            if producer is None or producer in assignment.stages:
                sender = (
                    assignment.stages[producer] if producer else assignment.owner_stages.get(value, stage)
                )
                if sender % len(self._hosts) != stage:
                    self._send(value, producer, sender % len(self._hosts), stage, place._replace(part=part))
                continue
            part = self._part_without_stage(producer, part)
            self._nodes[stage][producer] = _Place(part, self._times[producer])
            needed = producer.inputs
            if isinstance(producer.primitive, Carry):
                virtual = part.chunk * len(self._hosts) + stage
                needed = self._next_value(self._carried[value], producer.primitive.variable, virtual)
            pending += ((each, part) for each in needed)

    def _part_without_stage(self, node: Node, wanted_in: Part) -> Part:
        backward_nodes = self._assignment.flow.backward_nodes
        if node.tags.phase is Phase.AFTER:
            return Part(PartKind.BACKWARD) if backward_nodes else self._last_forward
        if node in backward_nodes or wanted_in.kind is PartKind.FORWARD:
            return wanted_in
        return self._last_forward

    def _next_value(self, carried: Node, name: str, virtual_stage: int) -> tuple[Value, ...]:
        """The values that a stage must compute too, if it reads loop-carried state."""
        if (
            self._assignment.stages.get(carried, virtual_stage) != virtual_stage
            or carried in self._assignment.flow.backward_nodes
        ):
            raise StageError(
                f"'{name}' is written by each micro-batch, so only one stage's forward pass may use it. "
                "Give each stage a Parameter of its own, or keep its uses in one stage."
            )
        return () if carried in self._assignment.stages else carried.outputs

    def _send(self, value: Value, producer: Node | None, sender: int, receiver: int, place: _Place) -> None:
        origin, tags = producer.attribution if producer else Attribution()
        if producer and (tags.phase is Phase.AFTER or isinstance(producer.primitive, Carried)):
            tags = replace(tags, phase=Phase.AFTER, trip_count=1)
        tags, channel = replace(tags, recompute=0), len(self.channels)
        self.channels.append(Channel(value, sender, receiver))
        leaves = (
            _Place(self._parts[producer], self._times[producer] + 0.25) if producer else _Place(FORWARD, -1)
        )
        part = place.part._replace(kind=min(place.part.kind, PartKind.BACKWARD))
        copies = 1
        if tags.phase is Phase.LOOP:
            ends = (sender, leaves.part), (receiver, part)
            copies = send_buffers(self._schedule, len(self._hosts), self._count, *ends)
        self._nodes[sender][Node(Send(channel, copies), (value,), (), origin, tags)] = leaves
        crosses_hosts = self._hosts[sender] != self._hosts[receiver] or len(self._hosts[sender]) > 1
        receive = Receive(channel, value.type, self._batch.get(value, ()), crosses_hosts)
        arrives = _Place(part, place.time - 0.25 if producer else -0.5)
        self._nodes[receiver][Node(receive, (), (value,), origin, tags)] = arrives

    def _stage(self, stage: int, state: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]]) -> Stage:
        graph, nodes = self.graph, self._tagged(stage)
        inputs = tuple(index for index, value in enumerate(graph.inputs) if value in self._has[stage])
        held, given = (
            tuple(index for index, stages in enumerate(ends) if stage in stages) for ends in (state, outputs)
        )
        ends = (graph.inputs, inputs), (graph.outputs, given), (graph.state, held), (graph.updates, held)
        first, *others = (tuple(values[index] for index in indices) for values, indices in ends)
        return Stage(rematerialize_marked(Graph(first, nodes, *others)), inputs, held, given)

    def _tagged(self, stage: int) -> tuple[Node, ...]:
        """A stage's nodes in order, with their parts in their tags."""
        places, has_loop = self._nodes[stage], loop_of(self.graph) is not None
        sequence, backward = [part for part, _ in self._table[stage]], Part(PartKind.BACKWARD)
        is_merged = (
            self._schedule.chunks == 1 and Occupancy.of(sequence).between(FORWARD, backward).max() == 1
        )
        nodes = []
        for node in sorted(places, key=lambda node: (*_order(node, places[node].part), places[node].time)):
            part, repeats = (
                places[node].part,
                node.tags.phase is Phase.LOOP or isinstance(node.primitive, Accumulate),
            )
            if part != FORWARD and not (is_merged and part == backward) and (repeats or not has_loop):
                node = Node(
                    node.primitive, node.inputs, node.outputs, node.origin, replace(node.tags, part=part)
                )
            nodes.append(node)
        present = {node.tags.part for node in nodes}
        for position, node in enumerate(nodes):
            if isinstance(node.primitive, MicroBatchIndex):
                occupancy = Occupancy.of([part for part in sequence if part in present])
                nodes[position] = replace(node, primitive=replace(node.primitive, occupancy=occupancy))
        return tuple(nodes)


def _order(node: Node, part: Part) -> tuple[int, ...]:
    return (Phase.LOOP, *part.position()) if node.tags.phase is Phase.LOOP else (node.tags.phase,)
