"""What a loop over micro-batches, and being a stage of a pipeline, change in a graph's costs.

A node's origin says how often it runs. What the loop reads from outside is resharded once, into the sharding in
which it is held, and what it adds up is combined between the ranks once, afterwards.
"""

from collections.abc import Iterator
from typing import Any

from ...ir.graph import Graph, Node, Value
from ...ir.primitives.indexing import Gather
from ...ir.primitives.pipeline import Accumulate, Carried, Carry, MicroBatchIndex, Receive, Send
from ...ir.tags import Phase
from ...ir.uses import Pass
from ...passes.loop_phases import loop_of
from ...sharding.cluster import Cluster
from ...sharding.plan import ShardingPlan
from ...sharding.sharding import Sharding
from ...sharding.strategies import Strategy

SOURCES = (Carry, MicroBatchIndex, Receive)
"""Like inputs, their results differ from one run to the next."""

TRAFFIC = (Carried, Carry, MicroBatchIndex, Receive, Send, Accumulate)
"""Those that `traffic_seconds` prices."""


def traffic_seconds(node: Node, strategy: Strategy, cluster: Cluster) -> float:
    """For one run. Each reads a block from memory, or waits for one to arrive."""
    (value, *_), (sharding, *_) = node.outputs or node.inputs, strategy.outputs or strategy.inputs
    nbytes = sharding.most_bytes(value.type)
    if isinstance(node.primitive, Receive):
        link = (node.primitive.crosses_hosts and cluster.network) or cluster.link
        return 1e-6 * link.latency_microseconds + 1e-9 * nbytes / link.gb_per_second
    return 1e-9 * nbytes / cluster.device.memory_gb_per_second


def held_copies(graph: Graph, value: Value, last_read: Pass | None) -> int:
    """How many of a value that waits are in memory at once."""
    loop, producer = loop_of(graph), graph.producers.get(value)
    is_saved = producer and producer.tags.phase is Phase.LOOP and last_read is Pass.BACKWARD
    return loop.in_flight if loop and is_saved else 1


def messages(plan: ShardingPlan) -> tuple[tuple[Value, ...], tuple[Sharding, ...]]:
    """The copies that messages between stages leave from and arrive in, and their shardings."""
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


def through_the_loop(graph: Graph, blocks: list[Any], end: int) -> list[Any]:
    """A footprint's blocks, for one micro-batch, as they are while the loop is in full swing.

    What comes from before it lasts throughout, and so do its totals, and the saved values of all micro-batches in
    flight. What follows it has the room of the activations.
    """
    if not (loop := loop_of(graph)):
        return blocks
    found, totals = [], {node.outputs[0] for node in graph.nodes if isinstance(node.primitive, Accumulate)}
    for block in blocks:
        phase, copies = block.attribution.tags.phase, 1
        if phase is Phase.AFTER and (block.value not in totals or block.is_scratch):
            continue
        totals.discard(block.value)
        if phase is Phase.LOOP and block.is_saved:
            copies = loop.in_flight
        if copies > 1 or not (phase is Phase.LOOP or block.is_scratch):
            block.first, block.last = 0, end
        found += [block] * copies
    return found
