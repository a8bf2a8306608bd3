"""The peak memory of a plan on its fullest device, predicted by liveness analysis without lowering it."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from ...ir.attribution import Attribution
from ...ir.graph import Node, Value
from ...ir.types import FLOAT32, TensorType
from ...ir.uses import Pass, passes
from ...passes.loop_phases import loop_of
from ...sharding.plan import ShardingPlan
from ...sharding.sharding import Sharding
from ...sharding.spmd_graph import Compute, Reshard, ShardedValue, SpmdGraph
from .liveness import Liveness, LiveRange, TensorRole
from .micro_batches import in_steady_state, messages
from .weights import gradients, weights

SpmdEvent = Compute | Reshard


class Moment(NamedTuple):
    """The memory in use while one node or collective runs."""

    nbytes: int
    in_pass: Pass
    attribution: Attribution


class LiveTensor(NamedTuple):
    """A tensor in memory. Its `type` is that of the local shard."""

    name: str
    role: TensorRole
    type: TensorType


class MemorySplit(NamedTuple):
    """The bytes at the peak, by what they hold. They add up to it."""

    weights: int
    """As the passes read them, with their gathered copies."""
    gradients: int
    optimizer: int
    """Its state, with the master weights, and its temporaries."""
    activations: int
    """All else: also their gradients, the inputs, the outputs and a pipeline's messages."""


class PeakMemory:
    """A plan's memory over the step. State, inputs and outputs are always live, and all else while it is needed."""

    def __init__(self, plan: ShardingPlan, has_gradient_buffer: bool = False) -> None:
        """With `has_gradient_buffer`, each weight has a float32 gradient throughout, sharded as it is."""
        self._graph = graph = plan.graph
        self._overhead = plan.cluster.device.activation_overhead
        self.spmd_graph = SpmdGraph(plan)
        self._ends: list[tuple[TensorRole, tuple[Value, ...], tuple[Sharding, ...]]] = [
            ("input", graph.inputs, plan.input_shardings),
            ("output", graph.outputs, plan.output_shardings),
            ("state", graph.state, plan.state_shardings),
            ("message", *messages(plan)),
        ]
        walk = Liveness(plan, self.spmd_graph)
        self._buffers, self._times = in_steady_state(graph, walk.stored(), walk.clock + 1), walk.times
        self._gradient_buffer: tuple[Value, ...] = ()
        if has_gradient_buffer and not loop_of(graph):  # A loop's accumulators are that buffer.
            self._gradient_buffer, shardings = _gradient_buffer(plan)
            self._ends.append(("gradient", self._gradient_buffer, shardings))
            self._buffers = [each for each in self._buffers if each.value not in gradients(graph)]
        changes = [0] * (walk.clock + 3)
        for _, values, shardings in self._ends:
            changes[0] += sum(map(Sharding.most_bytes, shardings, [value.type for value in values]))
        for buffer in self._buffers:
            nbytes = self._bytes(buffer)
            changes[buffer.first] += nbytes
            changes[buffer.last + 1] -= nbytes
        self._totals = list(itertools.accumulate(changes))[:-1]
        self.peak_bytes = max(self._totals)

    @functools.cached_property
    def events(self) -> list[SpmdEvent]:
        """The nodes and reshards in execution order, without the constants."""
        events = [event for event in self.spmd_graph.events if _key(event) in self._times]
        return sorted(events, key=lambda event: self._times[_key(event)])

    @functools.cached_property
    def series(self) -> list[Moment]:
        """Memory over the step: a moment for each of the `events`.

        The updates that run in the midst of the backward pass count as part of it.
        """
        attributions = [
            each.attribution if isinstance(each, Reshard) else each.node.attribution for each in self.events
        ]
        totals = [self._totals[self._times[_key(event)]] for event in self.events]
        backward = [index for index, attribution in enumerate(attributions) if attribution.tags.backward] or [
            len(attributions)
        ]
        return [
            Moment(nbytes, Pass((index >= backward[0]) + (index > backward[-1])), attribution)
            for index, (nbytes, attribution) in enumerate(zip(totals, attributions, strict=True))
        ]

    def largest(self, count: int | None = 10) -> list[LiveTensor]:
        """The largest tensors at the peak, largest first. With None, all of them."""
        time = self._totals.index(self.peak_bytes)
        held = [
            LiveTensor(value.name or f"{role} {index}", role, sharding.local_type(value.type, 0))
            for role, values, shardings in self._ends
            for index, (value, sharding) in enumerate(zip(values, shardings, strict=True))
        ]
        held += [
            LiveTensor(buffer.value.name or str(buffer.attribution), buffer.role, buffer.type)
            for buffer in self._buffers
            if buffer.first <= time <= buffer.last
        ]
        return sorted(held, key=lambda each: -each.type.nbytes)[:count]

    def split(self, total: int | None = None) -> MemorySplit:
        """The peak by kind. With a `total`, such as a lowered program's, the activations take the difference."""
        time = self._totals.index(self.peak_bytes)
        held = [pair for _, *ends in self._ends for pair in zip(*ends, strict=True)]
        held += [(each.value, each.sharding) for each in self._buffers if each.first <= time <= each.last]
        kinds, sizes = self._kinds, [0, 0, 0]
        for value, sharding in held:
            if (kind := next((index for index, each in enumerate(kinds) if value in each), None)) is not None:
                sizes[kind] += sharding.most_bytes(value.type)
        total = self.peak_bytes if total is None else total
        # A program may need less than was predicted, as when it never stores a gradient.
        ends = [0, *(min(end, total) for end in itertools.accumulate((sizes[0], sizes[2], sizes[1]))), total]
        of_weights, optimizer, of_gradients, activations = (b - a for a, b in itertools.pairwise(ends))
        return MemorySplit(of_weights, of_gradients, optimizer, activations)

    def saved(self) -> dict[Value, int]:
        """The bytes of each activation that is saved for the backward pass."""
        found: dict[Value, int] = {}
        for buffer in self._buffers:
            if buffer.is_saved:
                found[buffer.value] = found.get(buffer.value, 0) + self._bytes(buffer)
        return found

    def _bytes(self, buffer: LiveRange) -> int:
        nbytes = buffer.sharding.most_bytes(buffer.value.type)
        if self._overhead and not any(buffer.value in each for each in self._kinds):
            return round(nbytes * (1 + self._overhead))
        return nbytes

    @functools.cached_property
    def _kinds(self) -> tuple[set[Value], ...]:
        """The weights, the gradients and the optimizer's values. Of these, a value is in the first that has it."""
        graph = self._graph
        updating = (node for node, in_pass in passes(graph).items() if in_pass is Pass.UPDATE)
        of_optimizer = {*graph.state}.union(*(node.outputs for node in updating))
        return weights(graph), gradients(graph).union(self._gradient_buffer), of_optimizer


def _gradient_buffer(plan: ShardingPlan) -> tuple[tuple[Value, ...], tuple[Sharding, ...]]:
    """A float32 tensor for each weight that the step updates, and their shardings."""
    graph = plan.graph
    trained = {
        Value(TensorType(value.shape, FLOAT32), name=value.name): sharding
        for value, update, sharding in zip(graph.state, graph.updates, plan.state_shardings, strict=True)
        if value in weights(graph) and update is not value
    }
    return tuple(trained), tuple(trained.values())


def _key(event: SpmdEvent) -> Node | ShardedValue:
    return event.target if isinstance(event, Reshard) else event.node
