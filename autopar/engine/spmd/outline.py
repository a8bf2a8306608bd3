"""Outlining: a rank's graph, which may loop over micro-batches, as plain graphs that a schedule runs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..ir.graph import Graph, Node, Value, constant
from ..ir.occupancy import ONE_AT_A_TIME, Occupancy
from ..ir.primitive import Primitive
from ..ir.primitives.creation import Constant
from ..ir.primitives.elementwise import Cast, add
from ..ir.primitives.pipeline import COMBINING, Accumulate, Carried, Carry, MicroBatchIndex, Receive, Send
from ..ir.primitives.reduction import neutral
from ..ir.tags import EPILOGUE, FORWARD, PROLOGUE, NodeTags, Part, Phase
from ..passes.loop_phases import loop_of
from .subgraphs import subgraphs


@dataclass(frozen=True, eq=False)
class Outline:
    """The parts of one rank's step.

    A part's inputs are the step's inputs, state and accumulators, or outputs of earlier parts. The outputs of a part
    of the loop are what one micro-batch saves for its later parts, and its state is accumulators. The last part
    gives the step's outputs and updates its state.
    """

    inputs: tuple[Value, ...]
    state: tuple[Value, ...]
    parts: Mapping[Part, Graph]
    """In the order in which one micro-batch goes through them."""
    accumulators: Mapping[Value, Any]
    """The loop-carried values, each with the number that fills it before the first micro-batch."""
    occupancy: Occupancy = ONE_AT_A_TIME

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.parts[max(self.parts)].outputs

    @property
    def message_bytes(self) -> int:
        """The memory of the send and receive buffers between stages."""
        nodes = [node for part in self.parts.values() for node in part.nodes]
        sent = sum(
            x.primitive.copies * x.inputs[0].type.nbytes for x in nodes if isinstance(x.primitive, Send)
        )
        return sent + sum(x.outputs[0].type.nbytes for x in nodes if isinstance(x.primitive, Receive))


def part_of(primitive: Primitive | None, tags: NodeTags) -> Part:
    """The part of a node, or with None of a reshard, in a step that has a loop."""
    phase = Phase.LOOP if isinstance(primitive, Accumulate) else tags.phase
    return (PROLOGUE, tags.part, EPILOGUE)[phase]


def parts_of(graph: Graph) -> dict[Part, list[Node]]:
    """The nodes of each part, in the order in which they run."""
    if not loop_of(graph):
        return {FORWARD: list(graph.nodes)}
    parts: dict[Part, list[Node]] = {PROLOGUE: [], EPILOGUE: []}
    for node in graph.nodes:
        parts.setdefault(part_of(node.primitive, node.tags), []).append(node)
    return {part: parts[part] for part in sorted(parts, key=Part.position)}


def outline(graph: Graph) -> Outline:
    if not (loop := loop_of(graph)):
        return Outline(graph.inputs, graph.state, {FORWARD: graph}, {})
    parts = parts_of(graph)
    rewrite = _LoopRewrite(graph, parts)
    results = (*graph.outputs, *graph.updates)
    needed = [results if part == EPILOGUE else list(rewrite.updates[part].values()) for part in parts]
    graphs = dict(zip(parts, subgraphs([rewrite.nodes[part] for part in parts], needed), strict=True))
    for part, updates in rewrite.updates.items():
        graphs[part] = _updating(graphs[part], tuple(updates), tuple(updates.values()))
    last = _updating(graphs[EPILOGUE], graph.state, graph.updates)
    graphs[EPILOGUE] = replace(last, outputs=graph.outputs)
    return Outline(graph.inputs, graph.state, graphs, rewrite.accumulators, loop.occupancy)


def _updating(graph: Graph, state: tuple[Value, ...], updates: tuple[Value, ...]) -> Graph:
    updated = set(state)
    inputs = tuple(value for value in graph.inputs if value not in updated)
    return replace(graph, inputs=inputs, state=state, updates=updates)


class _LoopRewrite:
    """Replaces the loop's primitives by plain ones that read and update accumulators.

    The result of an Accumulate or a Carried, which is read only after the loop, stands for its accumulator.
    """

    def __init__(self, graph: Graph, parts: Mapping[Part, Sequence[Node]]) -> None:
        self.accumulators: dict[Value, Any] = {}
        self.nodes: dict[Part, list[Node]] = {part: [] for part in parts}
        self.updates: dict[Part, dict[Value, Value]] = {part: {} for part in parts}
        self._carried = {
            x.primitive.slot: x.outputs[0] for x in graph.nodes if isinstance(x.primitive, Carried)
        }
        # A gradient is accumulated right after its producer, so that the two can fuse and it is freed early.
        following: dict[Node, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            producer = graph.producers.get(node.inputs[0]) if isinstance(node.primitive, Accumulate) else None
            is_early = producer and producer.tags.phase is Phase.LOOP
            following[producer if producer and is_early else node].append(node)
        for self._part, nodes in parts.items():
            for node in nodes:
                for each in following[node]:
                    self._rewrite(each)

    def _rewrite(self, node: Node) -> None:
        def emit(primitive: Primitive, *operands: Value, result: Value | None = None) -> Value:
            result = result or Value(primitive.infer(*(value.type for value in operands)))
            tags = replace(node.tags, phase=Phase.LOOP)
            self.nodes[self._part].append(Node(primitive, operands, (result,), node.origin, tags))
            return result

        def snapshot(accumulator: Value) -> Value:
            """A copy, since a later part may read it after later micro-batches have updated the original."""
            return emit(Cast(accumulator.dtype), accumulator, result=node.outputs[0])

        def update(accumulator: Value, first: Any, new: Value) -> None:
            self.accumulators[accumulator], self.updates[self._part][accumulator] = first, new

        match node.primitive:
            case MicroBatchIndex():
                counter = Value(node.outputs[0].type)
                update(
                    counter, 0, emit(add, snapshot(counter), emit(Constant.of(constant(1, counter.dtype))))
                )
            case Carry(slot):
                snapshot(self._carried[slot])
            case Carried():
                update(node.outputs[0], 0, node.inputs[1])
            case Accumulate(combine):
                (term,), (total,) = node.inputs, node.outputs
                term = term if term.dtype == total.dtype else emit(Cast(total.dtype), term)
                update(total, neutral(combine, total.dtype), emit(COMBINING[combine], total, term))
            case _:
                self.nodes[self._part].append(node)
