"""The phases of a step with micro-batches: which nodes run before the loop, in it, and after it."""

import functools
from collections import defaultdict
from dataclasses import replace

from ..ir.attribution import Attribution, attributed_to
from ..ir.builder import Builder, bind
from ..ir.graph import Graph, Node, Value, constant
from ..ir.masters import rounds_to_half
from ..ir.primitives.creation import Constant, Iota
from ..ir.primitives.elementwise import Cast, Elementwise
from ..ir.primitives.indexing import Gather
from ..ir.primitives.markers import ShardingConstraint
from ..ir.primitives.pipeline import COMBINING, Accumulate, CannotLoop, Carried, Carry, MicroBatchIndex
from ..ir.primitives.shape import Broadcast, Reshape, Slice, Transpose, full
from ..ir.tags import Phase
from ..ir.types import INT64
from ..ir.uses import cached_per_graph

LIGHT = (Broadcast, Cast, Constant, Elementwise, Iota, ShardingConstraint, Reshape, Slice, Transpose)
"""Views and fusible primitives, which are cheaper to recompute than to keep or send."""


@cached_per_graph
def loop_of(graph: Graph) -> MicroBatchIndex | None:
    return next((node.primitive for node in graph.nodes if type(node.primitive) is MicroBatchIndex), None)


def phased(graph: Graph) -> Graph:
    """The graph sorted by phase, with each node's phase and trip count in its tags. Raises CannotLoop."""
    heads = [node for node in graph.nodes if isinstance(node.primitive, MicroBatchIndex)]
    if not heads:
        return graph
    if len(heads) > 1:
        raise CannotLoop("the graph runs micro-batches more than once")
    phases = _by_dependence(graph)
    _add_the_independent(graph, heads[0], phases)
    count = heads[0].primitive.attributes["count"]
    trains = any(node.tags.backward and phase is Phase.LOOP for node, phase in phases.items())
    retagged = functools.cache(replace)  # An op's nodes have equal tags.

    def stamped(node: Node) -> Node:
        phase = phases[node]
        trip_count = count if phase is Phase.LOOP or isinstance(node.primitive, Accumulate) else 1
        # The search tells the passes apart by their order, so only the loop may have a backward pass.
        backward = node.tags.backward and (phase is Phase.LOOP or not trains)
        tags = retagged(node.tags, phase=phase, trip_count=trip_count, backward=backward)
        return Node(node.primitive, node.inputs, node.outputs, node.origin, tags)

    return replace(graph, nodes=tuple(map(stamped, sorted(graph.nodes, key=phases.__getitem__))))


def without_epilogue(graph: Graph) -> Graph:
    """The graph up to the end of its loop, for analyses that have no use for the updates, which are most nodes."""
    nodes = (node for node in graph.nodes if node.tags.phase is not Phase.AFTER or node.tags.trip_count > 1)
    return Graph(graph.inputs, tuple(nodes), (), graph.state, graph.state) if loop_of(graph) else graph


def _by_dependence(graph: Graph) -> dict[Node, Phase]:
    """The phases of the nodes that depend on the loop."""
    phases: dict[Node, Phase] = {}
    known_in: dict[Value, Phase] = {}
    for node in graph.nodes:
        read = {known_in[value] for value in node.inputs if value in known_in}
        ends_loop = isinstance(node.primitive, Carried | Accumulate)
        if ends_loop or isinstance(node.primitive, Carry | MicroBatchIndex):
            read.add(Phase.LOOP)
        if len(read) > 1:
            raise CannotLoop(f"each micro-batch needs the sum over all of them, for {node.attribution}")
        for phase in read:
            phases[node] = Phase.AFTER if isinstance(node.primitive, Accumulate) else phase
            known_in.update(dict.fromkeys(node.outputs, Phase.AFTER if ends_loop else phase))
    if any(known_in.get(value) is Phase.LOOP for value in (*graph.outputs, *graph.updates)):
        raise CannotLoop("a tensor of one micro-batch is used outside it")
    return phases


def _add_the_independent(graph: Graph, head: Node, phases: dict[Node, Phase]) -> None:
    """Put each loop-invariant node in the first phase that needs it; in the loop, only if light or a gradient.

    A weight's 16-bit cast stays ahead of the loop, so that it is made and gathered once a step.
    """
    needed: dict[Value, set[Phase]] = defaultdict(set)
    state = set(graph.state)
    for value in (*graph.outputs, *graph.updates):
        needed[value].add(Phase.AFTER)
    is_ahead = False
    for node in reversed(graph.nodes):
        is_ahead |= node is head
        if node not in phases:
            wanted = set().union(*(needed[value] for value in node.outputs))
            is_light = isinstance(node.primitive, LIGHT) and not (
                rounds_to_half(node) and node.inputs[0] in state
            )
            if wanted == {Phase.LOOP} and (is_light or node.tags.backward):
                phases[node] = Phase.LOOP
            elif wanted <= {Phase.AFTER} and not (is_ahead and node.primitive.has_effects):
                phases[node] = Phase.AFTER
            else:
                phases[node] = Phase.BEFORE
        reads = [Phase.LOOP if isinstance(node.primitive, Accumulate) else phases[node]] * len(node.inputs)
        if isinstance(node.primitive, Gather) and node.inputs[1] in head.outputs:
            reads[0] = Phase.BEFORE
        for value, phase in zip(node.inputs, reads, strict=True):
            needed[value].add(phase)


def reshard_attribution(graph: Graph, value: Value, cause: Attribution, is_for_consumer: bool) -> Attribution:
    """`cause`, with the phase and trip count of a reshard of `value`: for one consumer, or into its held sharding."""
    if not (loop := loop_of(graph)):
        return cause
    phase = _phase(graph, value, cause.tags.phase if is_for_consumer else Phase.BEFORE)
    if not is_for_consumer and cause.tags.phase is Phase.AFTER and phase is Phase.BEFORE:
        phase = Phase.AFTER
    return cause.with_tags(phase=phase, trip_count=loop.count if phase is Phase.LOOP else 1)


def reshard_trip_count(graph: Graph, value: Value, consumer: Node | None) -> int:
    """The trip count of `reshard_attribution`. A `consumer` of None stands for the held sharding, or the step's end."""
    loop = loop_of(graph)
    is_in_loop = (
        loop and _phase(graph, value, consumer.tags.phase if consumer else Phase.BEFORE) is Phase.LOOP
    )
    return loop.count if loop and is_in_loop else 1


def _phase(graph: Graph, value: Value, wanted_in: Phase) -> Phase:
    producer = graph.producers.get(value)
    if producer and isinstance(producer.primitive, Carried):
        return Phase.AFTER
    return (producer and producer.tags.phase) or wanted_in


def unrolled(graph: Graph) -> Graph:
    """A phased graph with its loop unrolled, which the reference kernels can run."""
    count = max((node.tags.trip_count for node in graph.nodes), default=1)
    if count == 1:
        return graph
    once = [node for node in graph.nodes if node.tags.trip_count == 1]
    with Builder() as builder:
        values = {value: builder.input(value.type, value.name) for value in (*graph.inputs, *graph.state)}
        following: dict[Value, Value] = {}

        def apply(node: Node, index: int = 0) -> None:
            operands = [values[value] for value in node.inputs]
            match node.primitive:
                case MicroBatchIndex():
                    results = [constant(index, INT64)]
                case Carry():
                    results = [following[node.outputs[0]] if index else full(node.outputs[0].type, 0)]
                case Carried():
                    following[node.inputs[0]], results = operands[1], operands[1:]
                case Accumulate(combine):
                    results = [Cast(node.outputs[0].dtype)(*operands)]
                    results = [COMBINING[combine](values[node.outputs[0]], *results)] if index else results
                case primitive:
                    with attributed_to(node.attribution.with_tags(phase=Phase.BEFORE, trip_count=1)):
                        results = list(bind(primitive, operands))
            values.update(zip(node.outputs, results, strict=True))

        for node in (node for node in once if node.tags.phase is Phase.BEFORE):
            apply(node)
        for index in range(count):
            for node in (node for node in graph.nodes if node.tags.trip_count > 1):
                apply(node, index)
        for node in (node for node in once if node.tags.phase is Phase.AFTER):
            apply(node)
        ends = graph.inputs, graph.outputs, graph.state, graph.updates
        return builder.finish(*([values[value] for value in end] for end in ends))
