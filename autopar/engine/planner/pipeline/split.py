"""From one graph to a graph for each stage, with Send and Receive between them."""

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...ir.attribution import Attribution
from ...ir.graph import Graph, Node, Value
from ...ir.primitives.pipeline import Carried, Carry, MicroBatchIndex, Receive, Send
from ...ir.tags import Phase
from ...passes.loop_phases import loop_of
from ...passes.remat import rematerialize_marked
from ...spmd.schedule import Schedule, in_flight, one_forward_one_backward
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
            (node.primitive, node.tags.phase, node.tags.backward, *map(numbers.get, node.inputs))
            for node in graph.nodes
        ]
        ends = graph.inputs, graph.state, graph.outputs, graph.updates
        return *nodes, *(tuple((numbers[value], value.type) for value in end) for end in ends)


class Channel(NamedTuple):
    value: Value
    sender: int
    receiver: int


@dataclass(frozen=True, eq=False)
class Split:
    """A graph split into pipeline stages."""

    graph: Graph
    stages: Sequence[Stage]
    channels: Sequence[Channel] = ()
    awaiting: Collection[int] = ()
    """The stages that receive gradients from a later one."""
    warmup_depth: int = 1

    def in_flight_counts(self, warmup_depth: int | None = None) -> list[int]:
        """How many micro-batches each stage has in flight, or would have with another warm-up depth."""
        return _in_flight_counts(
            self.graph, len(self.stages), self.awaiting, warmup_depth or self.warmup_depth
        )

    def schedule(self, warmup_depth: int | None = None) -> Schedule:
        count = loop.count if (loop := loop_of(self.graph)) else 1
        return tuple(one_forward_one_backward(count, each) for each in self.in_flight_counts(warmup_depth))


def _in_flight_counts(graph: Graph, stages: int, awaiting: Collection[int], warmup_depth: int) -> list[int]:
    loop = loop_of(graph)
    return [
        in_flight(loop.count, stages - 1 - stage, warmup_depth) if loop and stage in awaiting else 1
        for stage in range(stages)
    ]


class Splitter:
    """Builds a Split. All stages keep one node order: activations only go forward, and then gradients only back.

    Sends don't block, so no two stages can deadlock.
    """

    def __init__(
        self,
        assignment: StageAssignment,
        hosts: Sequence[range],
        batch: Mapping[Value, tuple[int, ...]],
        warmup_depth: int = 1,
    ) -> None:
        """`hosts` has the hosts of each stage, and `batch` the batch dimensions of each value."""
        self._assignment, self._hosts, self._batch = assignment, hosts, batch
        self.warmup_depth = warmup_depth
        graph = self.graph = assignment.flow.graph

        def is_in_backward_pass(node: Node) -> bool:
            return node.tags.phase is Phase.LOOP and node in assignment.flow.backward_nodes

        in_order = sorted(graph.nodes, key=lambda node: (node.tags.phase, is_in_backward_pass(node)))
        self._times = {node: float(time) for time, node in enumerate(in_order)}
        self._backward_start = next(
            (time for node, time in self._times.items() if is_in_backward_pass(node)), 0.0
        )
        self._carried = {node.inputs[0]: node for node in graph.nodes if isinstance(node.primitive, Carried)}
        self._nodes: list[dict[Node, float]] = [{} for _ in hosts]
        """Each stage's nodes, with their times. A Send comes just after its producer, and a Receive just before its
        first consumer. Transfers of Parameters come first.
        """
        self._has: list[set[Value]] = [set() for _ in hosts]
        self._awaiting: set[int] = set()
        """The stages that receive gradients from a later one."""
        self.channels: list[Channel] = []

        everywhere = range(len(hosts))
        for node in in_order:
            for stage in everywhere if isinstance(node.primitive, MicroBatchIndex) else ():
                self._add(node, stage)
            if node in assignment.stages:
                self._add(node, assignment.stages[node])
        state = [
            everywhere if is_everywhere(value) else [assignment.owner_stages[value]] for value in graph.state
        ]
        outputs = [
            everywhere if is_everywhere(value) else [assignment.stage_of(value)] for value in graph.outputs
        ]
        for value, stages in zip((*graph.updates, *graph.outputs), (*state, *outputs), strict=True):
            for stage in stages:
                self._fetch([value], stage, len(in_order))
        self._in_flight = _in_flight_counts(graph, len(hosts), self._awaiting, warmup_depth)
        graphs = [self._stage(stage, state, outputs) for stage in everywhere]
        self.split = Split(graph, graphs, self.channels, self._awaiting, warmup_depth)

    def _add(self, node: Node, stage: int) -> None:
        self._fetch(node.inputs, stage, self._times[node])
        self._nodes[stage][node] = self._times[node]
        self._has[stage].update(node.outputs)

    def _fetch(self, values: Sequence[Value], stage: int, time: float) -> None:
        """Make the values available on the stage by `time`: receive them, or compute them there."""
        assignment, has, pending = self._assignment, self._has[stage], list(values)
        for value in pending:
            if value in has:
                continue
            has.add(value)
            producer = self.graph.producers.get(value)
            if producer is None or producer in assignment.stages:
                sender = (
                    assignment.owner_stages.get(value, stage)
                    if producer is None
                    else assignment.stages[producer]
                )
                if sender != stage:
                    self._send(value, producer, sender, stage, time)
                continue
            self._nodes[stage][producer] = self._times[producer]
            pending += producer.inputs
            if isinstance(producer.primitive, Carry):
                pending += self._next_value(self._carried[value], producer.primitive.variable, stage)

    def _next_value(self, carried: Node, name: str, stage: int) -> Sequence[Value]:
        """The values that a stage must compute too, if it reads loop-carried state."""
        if (
            self._assignment.stages.get(carried, stage) != stage
            or carried in self._assignment.flow.backward_nodes
        ):
            raise StageError(
                f"'{name}' is written by each micro-batch, so only one stage's forward pass may use it. "
                "Give each stage a Parameter of its own, or keep its uses in one stage."
            )
        return () if carried in self._assignment.stages else carried.outputs

    def _send(self, value: Value, producer: Node | None, sender: int, receiver: int, time: float) -> None:
        origin, tags = producer.attribution if producer else Attribution()
        if producer and (tags.phase is Phase.AFTER or isinstance(producer.primitive, Carried)):
            tags = replace(tags, phase=Phase.AFTER, trip_count=1)
        tags, channel = replace(tags, recompute=0), len(self.channels)
        self.channels.append(Channel(value, sender, receiver))
        # The earlier stage is never further ahead of the other than it has micro-batches in flight.
        copies = in_flight(tags.trip_count, len(self._hosts) - 1 - min(sender, receiver), self.warmup_depth)
        send = Node(Send(channel, copies), (value,), (), origin, tags)
        self._nodes[sender][send] = self._times[producer] + 0.25 if producer else -1
        crosses_hosts = self._hosts[sender] != self._hosts[receiver] or len(self._hosts[sender]) > 1
        returns = sender > receiver and tags.phase is Phase.LOOP
        if returns and receiver not in self._awaiting:
            # This Receive opens the backward pass. All before it is kept for each micro-batch in flight.
            self._awaiting.add(receiver)
            time = self._backward_start
        receive = Receive(channel, value.type, self._batch.get(value, ()), crosses_hosts, returns)
        self._nodes[receiver][Node(receive, (), (value,), origin, tags)] = time - 0.25 if producer else -0.5

    def _stage(self, stage: int, state: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]]) -> Stage:
        graph, times = self.graph, self._nodes[stage]

        def own(node: Node) -> Node:
            if not isinstance(head := node.primitive, MicroBatchIndex):
                return node
            return replace(node, primitive=replace(head, in_flight=self._in_flight[stage]))

        nodes = tuple(map(own, sorted(times, key=lambda node: (node.tags.phase, times[node]))))
        inputs = tuple(index for index, value in enumerate(graph.inputs) if value in self._has[stage])
        held, given = (
            tuple(index for index, stages in enumerate(ends) if stage in stages) for ends in (state, outputs)
        )
        ends = (graph.inputs, inputs), (graph.outputs, given), (graph.state, held), (graph.updates, held)
        first, *others = (tuple(values[index] for index in indices) for values, indices in ends)
        return Stage(rematerialize_marked(Graph(first, nodes, *others)), inputs, held, given)
