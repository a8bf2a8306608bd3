"""What a node costs: seconds on the busiest rank."""

import functools
import math
import operator

from ...ir.graph import Graph, Node, Value
from ...ir.primitives.windows import Convolution
from ...ir.types import Shape
from ...sharding.cluster import Cluster
from ...sharding.sharding import Mesh, Sharding
from ...sharding.spmd_graph import Compute, Reshard
from ...sharding.strategies import Strategy, replicated_strategy
from .collectives import step_seconds
from .fusion_model import MATMULS, fusion_model
from .micro_batches import TRAFFIC, traffic_seconds
from .op_costs import OpCost, op_costs

_VECTOR_EFFICIENCY = 0.3
"""The share of a matrix product's rate that additions reach, where the cluster doesn't say."""

_TRANSPOSING = 3
"""A convolution reorders its weight, or that one's gradient, which takes so many times as long as reading it."""


class CostModel:
    """A kernel computes while it fetches, imperfectly: it takes the hypotenuse of the two times.

    So a product with few rows costs about as much as reading its weight, however the rows are split. A chain
    of elementwise nodes moves only its ends, and a view is free.
    """

    def __init__(self, graph: Graph, cluster: Cluster) -> None:
        self.cluster = cluster
        self._graph, self._state, self._updates = graph, set(graph.state), set(graph.updates)
        self._known: dict[tuple[OpCost, Strategy], float] = {}
        device = cluster.device
        self._flop = 1e-9 / device.gflops
        self._addition = 1e-9 / (device.vector_gflops or _VECTOR_EFFICIENCY * device.gflops)
        self._byte = 1e-9 / device.memory_gb_per_second

    @functools.cached_property
    def _tasks(self) -> dict[Node, OpCost]:
        return op_costs(self._graph)

    def seconds(self, node: Node, strategy: Strategy) -> float:
        """In all its runs."""
        if (task := self._tasks.get(node)) is None:
            return 0.0
        if isinstance(node.primitive, TRAFFIC):
            return node.tags.trip_count * traffic_seconds(node, strategy, self.cluster)
        if (found := self._known.get((task, strategy))) is None:
            found = self._known[task, strategy] = self._seconds(task, strategy)
        return node.tags.trip_count * found

    def event_seconds(self, event: Compute | Reshard) -> float:
        if isinstance(event, Reshard):
            return self.move_seconds(event)
        inputs, outputs = (tuple(each.sharding for each in side) for side in (event.operands, event.results))
        return self.seconds(event.node, Strategy(inputs, outputs))

    def move_seconds(self, move: Reshard) -> float:
        step, value = move.step, move.source.value
        if not (seconds := step_seconds(step, value.type, self.cluster)):
            return 0.0
        before, after = self.detour(value)
        seconds += before * step.source.most_bytes(value.type) + after * step.target.most_bytes(value.type)
        return move.tags.trip_count * seconds

    def detour(self, value: Value) -> tuple[float, float]:
        """The seconds that sending the value adds, for each byte of the block that leaves and of that which arrives.

        A collective reads the arena or the state, and writes to the arena. So inputs are copied there, new state
        is copied from there, and what would have stayed in a kernel's registers is stored and loaded.
        """
        fusion = fusion_model(self._graph)
        base = fusion.bases.get(value, value)
        if (producer := self._graph.producers.get(base)) is None:
            return 0.0 if base in self._state else 2 * self._byte, 0.0
        if base in self._updates:
            return 0.0, 2 * self._byte
        if producer not in fusion.kernels or base in fusion.stored:
            return 0.0, 0.0
        return self._byte * (not isinstance(producer.primitive, MATMULS)), self._byte

    def _body_seconds(self, body: Graph) -> float:
        """As if it ran once."""
        model, alone = CostModel(body, self.cluster), Mesh((1,))
        return sum(model.seconds(node, replicated_strategy(node, alone)) for node in body.nodes)

    def _seconds(self, task: OpCost, strategy: Strategy) -> float:
        if bodies := _bodies(task):
            return sum(map(self._body_seconds, bodies))
        shares, loops = [], {}
        for whole, sharding in zip(task.types, (*strategy.inputs, *strategy.outputs), strict=True):
            part, parts = _shares(whole.shape, sharding)
            shares.append(part)
            loops.update(parts)
        flops, additions, _ = task.work
        arithmetic = (flops * self._flop + additions * self._addition) * math.prod(loops.values())

        if not task.is_generated and (numpy := self.cluster.device.numpy):
            elements = sum(whole.size * part for whole, part in zip(task.types, shares, strict=True))
            return arithmetic + 1e-6 * numpy.call_microseconds + 1e-9 * numpy.element_nanoseconds * elements

        memory = self._byte * sum(map(operator.mul, task.moved, shares))
        fused_arithmetic, fused_memory = task.fused_additions * self._addition, task.fused_bytes * self._byte
        fused = math.hypot(fused_arithmetic, fused_memory)
        if not task.is_product:  # Weighted so, the times of a kernel's nodes add up to its hypotenuse.
            return (arithmetic * fused_arithmetic + memory * fused_memory) / fused if fused else 0.0
        result, part = task.types[-1], shares[-1]
        transposing = 0.0
        if isinstance(task.primitive, Convolution):
            place = (*task.primitive.operands, task.primitive.result).index("kernel")
            transposing = _TRANSPOSING * self._byte * task.types[place].nbytes * shares[place]
        if strategy.outputs[0].partial:  # It has to be stored and combined before anything uses it.
            memory += (result.nbytes - task.moved[-1]) * part * self._byte
            return transposing + math.hypot(arithmetic, memory)
        together = math.hypot(arithmetic + fused_arithmetic * part, memory + fused_memory * part)
        return transposing + together - fused * part


@functools.lru_cache(maxsize=1 << 12)
def _bodies(task: OpCost) -> list[Graph]:
    return list(task.primitive.bodies.values())


@functools.lru_cache(maxsize=1 << 16)
def _shares(shape: Shape, sharding: Sharding) -> tuple[float, dict[tuple[int, ...], float]]:
    """The largest part that one rank holds, and its factors: one for the mesh axes that cut each dimension."""
    parts = {
        cut.axes: len(cut.span(size, sharding.mesh, 0)) / size
        for cut, size in zip(sharding.dims, shape, strict=True)
        if cut.axes and size
    }
    return math.prod(parts.values()), parts
