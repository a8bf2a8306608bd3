"""The peak memory of a plan on its fullest device, predicted by liveness analysis without lowering it.

A value takes memory if the fusion model stores it between two kernels, or if a collective sends it. An update runs
as soon as its gradient is ready.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...ir.attribution import Attribution
from ...ir.graph import Node, Value
from ...ir.primitives.creation import Constant
from ...ir.tags import Part, Phase
from ...ir.types import BOOL, TensorType
from ...ir.uses import Pass, passes
from ...sharding.pairs import exchange_of
from ...sharding.plan import ShardingPlan
from ...sharding.reshard import ReshardKind, ReshardStep
from ...sharding.sharding import Sharding
from ...sharding.spmd_graph import Compute, Reshard, ShardedValue, SpmdGraph
from ...sharding.strategies import Strategy
from .fusion_model import MATMULS
from .kernel_model import kernel_model
from .micro_batches import in_steady_state, messages
from .weights import gradients, weights

SpmdEvent = Compute | Reshard
TensorRole = Literal["state", "input", "output", "activation", "gradient", "temporary", "message"]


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


@dataclass(eq=False, slots=True)
class _LiveRange:
    """The buffer that a value needs from its `first` time to its `last`, if it is stored."""

    value: Value
    sharding: Sharding
    attribution: Attribution
    first: int
    last: int
    ready: int
    """The earliest time at which a consumer could run."""
    is_stored: bool = True
    is_tile: bool = False
    """Whether it is a tile in registers, as a matmul's result is, so that its consumers run as an epilogue."""
    sources: Sequence[_LiveRange] = ()
    """The operands from which it is computed, if it isn't stored."""
    is_scratch: bool = False
    is_saved: bool = False
    """Whether it is an activation saved for the backward pass."""
    last_part: Part | None = None
    """The part of its last consumer in the micro-batch loop."""

    @property
    def type(self) -> TensorType:
        return self.sharding.local_type(self.value.type, 0)

    @property
    def role(self) -> TensorRole:
        if self.is_scratch or self.value.name:
            return "temporary"
        return (
            "gradient"
            if self.attribution.tags.backward and not self.attribution.tags.is_remat
            else "activation"
        )


class PeakMemory:
    """A plan's memory over the step. State, inputs and outputs are always live, and all else while it is needed."""

    def __init__(self, plan: ShardingPlan) -> None:
        self._graph = graph = plan.graph
        self._overhead = plan.cluster.device.activation_overhead
        self.spmd_graph = SpmdGraph(plan)
        self._ends: list[tuple[TensorRole, tuple[Value, ...], tuple[Sharding, ...]]] = [
            ("input", graph.inputs, plan.input_shardings),
            ("output", graph.outputs, plan.output_shardings),
            ("state", graph.state, plan.state_shardings),
            ("message", *messages(plan)),
        ]
        walk = _Liveness(plan, self.spmd_graph)
        self._buffers, self._times = in_steady_state(graph, walk.stored(), walk.clock + 1), walk.times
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

    def _bytes(self, buffer: _LiveRange) -> int:
        nbytes = buffer.sharding.most_bytes(buffer.value.type)
        if self._overhead and not any(buffer.value in each for each in self._kinds):
            return round(nbytes * (1 + self._overhead))
        return nbytes

    @functools.cached_property
    def _kinds(self) -> tuple[set[Value], ...]:
        """The weights, the gradients and the optimizer's values. Of these, a value is in the first that has it."""
        graph = self._graph
        updating = (node for node, in_pass in passes(graph).items() if in_pass is Pass.UPDATE)
        return weights(graph), gradients(graph), {*graph.state}.union(*(node.outputs for node in updating))


class _Liveness:
    """The liveness analysis: gives each node and reshard a time, and each result a live range."""

    def __init__(self, plan: ShardingPlan, spmd_graph: SpmdGraph) -> None:
        self.clock = 0
        self.times: dict[Node | ShardedValue, int] = {}
        """The time of each node, and of each reshard by its target."""
        self._spmd_graph, self._model = spmd_graph, kernel_model(plan.graph, plan.cluster.device)
        self._buffers: list[_LiveRange] = []
        self._buffer_of: dict[Value | ShardedValue, _LiveRange | None] = {}
        """The buffer of each value and resharded copy. State, inputs, constants and their views have none."""
        self._reordered: dict[Value, _LiveRange] = {}
        self._backward_start = 0
        """The time at which the backward pass begins. No update is earlier."""
        before, after = spmd_graph.before, spmd_graph.after
        for (node, in_pass), strategy in zip(passes(plan.graph).items(), plan.strategies, strict=True):
            for reshard in before.get(node, ()):
                self._reshard(reshard, in_pass)
            if not isinstance(node.primitive, Constant):
                self._compute(node, strategy, in_pass)
            for reshard in after.get(node, ()):
                self._reshard(reshard, in_pass)
        for reshard in before.get(None, ()):
            self._reshard(reshard, Pass.UPDATE)

    def stored(self) -> list[_LiveRange]:
        """The stored buffers. A fused value is computed when it is read, so its sources stay live until then."""
        for buffer in reversed(self._buffers):
            for source in () if buffer.is_stored else buffer.sources:
                if source.last < buffer.last:
                    source.last = buffer.last
        return [buffer for buffer in self._buffers if buffer.is_stored]

    def _compute(self, node: Node, strategy: Strategy, in_pass: Pass) -> None:
        buffer_of, fusion, attribution = self._buffer_of, self._model.fusion, node.attribution
        operands: Sequence[Value | ShardedValue] = node.inputs
        if rerouted := self._spmd_graph.rerouted.get(node):
            operands = [rerouted.get(position, value) for position, value in enumerate(node.inputs)]
        sources = list(filter(None, map(buffer_of.get, operands)))
        time, ready = self._tick(sources, in_pass, node.primitive.has_effects)
        self.times[node] = time
        if node not in fusion.kernels:
            buffer_of[node.outputs[0]] = buffer_of.get(operands[0])
            return
        self._read(sources, time, attribution)
        for index in self._model.reordered_operands(node, strategy):
            if not buffer_of.get(operands[index]):
                self._add_reordered(node.inputs[index], strategy.inputs[index], attribution, time)
        for value, sharding in zip(node.outputs, strategy.outputs, strict=True):
            buffer = buffer_of[value] = _LiveRange(value, sharding, attribution, time, time, time | 1)
            self._buffers.append(buffer)
            if value not in fusion.stored:
                buffer.is_stored, buffer.sources = False, sources
                buffer.is_tile = time < self.clock or isinstance(node.primitive, MATMULS)
                buffer.ready = time if buffer.is_tile else ready
        exchange = exchange_of(node, strategy)
        if nbytes := self._model.scratch_bytes(node, strategy) + (exchange.scratch_bytes if exchange else 0):
            scratch = Value(TensorType((nbytes,), BOOL))
            self._add_scratch(scratch, Sharding.replicated(strategy.inputs[0].mesh, 1), attribution, time)

    def _add_reordered(self, value: Value, sharding: Sharding, attribution: Attribution, time: int) -> None:
        """Keep the one reordered copy of an input or a state alive until `time`."""
        if value not in self._reordered:
            self._reordered[value] = _LiveRange(value, sharding, attribution, time, time, time)
            self._buffers.append(self._reordered[value])
        self._reordered[value].last = max(time, self._reordered[value].last)

    def _reshard(self, reshard: Reshard, in_pass: Pass) -> None:
        step, (value, _, _), target, attribution = reshard
        is_first = reshard.source.in_pass is None and step.source == self._spmd_graph.produced[value]
        source = self._buffer_of.get(value if is_first else reshard.source)
        sources = [source] if source else []
        time, _ = self._tick(sources, in_pass, step.is_collective)
        self.times[target] = time
        if step.kind is ReshardKind.SLICE:
            self._buffer_of[target] = source
            return
        self._read(sources, time, attribution)
        if source:
            source.is_stored, source.is_tile = True, False
        elif step.is_collective and self._model.is_sent_from_copy(value):
            self._add_scratch(value, step.source, attribution, time)
        buffer = self._buffer_of[target] = _LiveRange(value, step.target, attribution, time, time, time | 1)
        self._buffers.append(buffer)
        if packed := _packed(step, value.type):
            self._add_scratch(value, packed, attribution, time)

    def _tick(self, sources: list[_LiveRange], in_pass: Pass, keeps_its_order: bool) -> tuple[int, int]:
        """The time at which a node runs, and the earliest at which it could. Updates and epilogues don't wait.

        The clock is even, which leaves them an odd time after each of the other nodes.
        """
        self.clock += 2
        is_early, ready = in_pass is Pass.UPDATE, self._backward_start
        if in_pass is Pass.FORWARD:
            self._backward_start, ready = self.clock + 1, 0
        for source in sources:
            is_early = is_early or source.is_tile
            if source.ready > ready:
                ready = source.ready
        return ready if is_early and not keeps_its_order else self.clock, ready

    def _read(self, sources: list[_LiveRange], time: int, consumer: Attribution) -> None:
        for source in sources:
            if source.last < time:
                source.last = time
            if consumer.tags.phase is Phase.LOOP:
                source.last_part = consumer.tags.part
            if consumer.tags.backward and not source.attribution.tags.backward:
                source.is_saved = True

    def _add_scratch(self, value: Value, sharding: Sharding, attribution: Attribution, time: int) -> None:
        self._buffers.append(_LiveRange(value, sharding, attribution, time, time, time, is_scratch=True))


@functools.lru_cache(maxsize=4096)
def _packed(step: ReshardStep, whole: TensorType) -> Sharding | None:
    """The sharding of the buffer that packs or unpacks shards that aren't contiguous, if the step needs one."""
    before, after = step.source.local_type(whole, 0), step.target.local_type(whole, 0)
    for axis, (had, has) in enumerate(zip(before.shape, after.shape, strict=True)):
        if had != has and math.prod(after.shape[:axis]) > 1 and step.is_collective:
            return step.source if before.size >= after.size else step.target
    return None


def _key(event: SpmdEvent) -> Node | ShardedValue:
    return event.target if isinstance(event, Reshard) else event.node
