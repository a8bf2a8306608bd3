"""The costs of a micro-batch loop, and of the sends and receives of a pipeline stage.

A node's tags give its trip count. A loop-invariant value is resharded once, into the sharding in which it is held.
An accumulator stays partial, and is reduced across ranks once, after the loop.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ...ir.graph import Graph, Node, Value
from ...ir.primitives.indexing import Gather
from ...ir.primitives.pipeline import Accumulate, Carried, Carry, MicroBatchIndex, Receive, Send
from ...ir.tags import Part, Phase
from ...ir.uses import Pass
from ...passes.loop_phases import loop_of
from ...sharding.cluster import Cluster
from ...sharding.plan import ShardingPlan
from ...sharding.sharding import Sharding
from ...sharding.strategies import Strategy

SOURCES = (Carry, MicroBatchIndex, Receive)
"""The primitives whose results, like inputs, differ from one micro-batch to the next."""

TRAFFIC = (Carried, Carry, MicroBatchIndex, Receive, Send, Accumulate)
"""The primitives that `traffic_seconds` costs."""


def traffic_seconds(node: Node, strategy: Strategy, cluster: Cluster) -> float:
    """The time of one run of a node that only reads a shard from memory, or waits for one to arrive."""
    (value, *_), (sharding, *_) = node.outputs or node.inputs, strategy.outputs or strategy.inputs
    nbytes = sharding.most_bytes(value.type)
    if isinstance(node.primitive, Receive):
        link = (node.primitive.crosses_hosts and cluster.network) or cluster.link
        return 1e-6 * link.latency_microseconds + 1e-9 * nbytes / link.gb_per_second
    return 1e-9 * nbytes / cluster.device.memory_gb_per_second


def held_copies(graph: Graph, value: Value, last_read: Pass | None) -> int:
    """How many copies of a saved value are live at once: one for each micro-batch in flight."""
    loop, producer = loop_of(graph), graph.producers.get(value)
    is_saved = producer and producer.tags.phase is Phase.LOOP and last_read is Pass.BACKWARD
    return loop.in_flight if loop and is_saved else 1


def messages(plan: ShardingPlan) -> tuple[tuple[Value, ...], tuple[Sharding, ...]]:
    """The send and receive buffers of a stage, and their shardings."""
    values, shardings = list[Value](), list[Sharding]()
    for node, strategy in zip(plan.graph.nodes, plan.strategies, strict=True):
        if isinstance(node.primitive, Receive | Send):
            copies = node.primitive.copies if isinstance(node.primitive, Send) else 1
            values += (node.inputs or node.outputs) * copies
            shardings += (strategy.inputs or strategy.outputs) * copies
    return tuple(values), tuple(shardings)


def batch_dimensions(graph: Graph) -> Iterator[tuple[Value, int]]:
    """Where the batch enters the graph: the first dimension of the inputs, or else of their micro-batches."""
    index, batches = None, list(graph.inputs)
    for node in graph.nodes:
        if isinstance(node.primitive, Receive):
            yield from ((node.outputs[0], axis) for axis in node.primitive.batch)
        elif isinstance(node.primitive, MicroBatchIndex):
            (index,), batches = node.outputs, []
        elif isinstance(node.primitive, Gather) and node.inputs[1] is index:
            batches += node.outputs
    yield from ((value, 0) for value in batches if value.ndim and value.shape[0] > 1)


def in_steady_state(graph: Graph, buffers: list[Any], end: int) -> list[Any]:
    """The live ranges of one micro-batch's buffers, extended to the fullest moment of the loop.

    Loop-invariant values and accumulators are live throughout, and so is what a part saves for a later one, once
    for each micro-batch between the two. What follows the loop reuses the activations' memory.
    """
    if not (loop := loop_of(graph)):
        return buffers
    saved_bytes = Counter[tuple[Part, Part]]()
    for buffer in buffers:
        if span := _span(buffer):
            saved_bytes[span] += buffer.sharding.most_bytes(buffer.value.type)
    copies = loop.occupancy.at_fullest(saved_bytes)
    found, totals = [], {node.outputs[0] for node in graph.nodes if isinstance(node.primitive, Accumulate)}
    for buffer in buffers:
        phase, span = buffer.attribution.tags.phase, _span(buffer)
        if phase is Phase.AFTER and (buffer.value not in totals or buffer.is_scratch):
            continue
        totals.discard(buffer.value)
        if span or not (phase is Phase.LOOP or buffer.is_scratch):
            buffer.first, buffer.last = 0, end
        found += [buffer] * (copies[span] if span else 1)
    return found


def _span(buffer: Any) -> tuple[Part, Part] | None:
    """The part that makes a buffer in the loop and the last that reads it, if those differ."""
    tags = buffer.attribution.tags
    is_saved = tags.phase is Phase.LOOP and buffer.last_part not in (None, tags.part)
    return (tags.part, buffer.last_part) if is_saved else None
