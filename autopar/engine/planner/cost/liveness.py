"""Liveness analysis of a plan's SPMD graph: when each node runs, and how long each buffer is needed.

A value takes memory if the fusion model stores it between two kernels, or if a collective sends it. An update runs
as soon as its gradient is ready.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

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
from ...sharding.spmd_graph import Reshard, ShardedValue, SpmdGraph
from ...sharding.strategies import Strategy
from .fusion_model import MATMULS
from .kernel_model import kernel_model

TensorRole = Literal["state", "input", "output", "activation", "gradient", "temporary", "message"]


@dataclass(eq=False, slots=True)
class LiveRange:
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
    sources: Sequence[LiveRange] = ()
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


class Liveness:
    """The liveness analysis: gives each node and reshard a time, and each result a live range."""

    def __init__(self, plan: ShardingPlan, spmd_graph: SpmdGraph) -> None:
        self.clock = 0
        self.times: dict[Node | ShardedValue, int] = {}
        """The time of each node, and of each reshard by its target."""
        self._spmd_graph, self._model = spmd_graph, kernel_model(plan.graph, plan.cluster.device)
        self._buffers: list[LiveRange] = []
        self._buffer_of: dict[Value | ShardedValue, LiveRange | None] = {}
        """The buffer of each value and resharded copy. State, inputs, constants and their views have none."""
        self._reordered: dict[Value, LiveRange] = {}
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

    def stored(self) -> list[LiveRange]:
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
            buffer = buffer_of[value] = LiveRange(value, sharding, attribution, time, time, time | 1)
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
            self._reordered[value] = LiveRange(value, sharding, attribution, time, time, time)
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
        buffer = self._buffer_of[target] = LiveRange(value, step.target, attribution, time, time, time | 1)
        self._buffers.append(buffer)
        if packed := _packed(step, value.type):
            self._add_scratch(value, packed, attribution, time)

    def _tick(self, sources: list[LiveRange], in_pass: Pass, keeps_its_order: bool) -> tuple[int, int]:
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

    def _read(self, sources: list[LiveRange], time: int, consumer: Attribution) -> None:
        for source in sources:
            if source.last < time:
                source.last = time
            if consumer.tags.phase is Phase.LOOP:
                source.last_part = consumer.tags.part
            if consumer.tags.backward and not source.attribution.tags.backward:
                source.is_saved = True

    def _add_scratch(self, value: Value, sharding: Sharding, attribution: Attribution, time: int) -> None:
        self._buffers.append(LiveRange(value, sharding, attribution, time, time, time, is_scratch=True))


@functools.lru_cache(maxsize=4096)
def _packed(step: ReshardStep, whole: TensorType) -> Sharding | None:
    """The sharding of the buffer that packs or unpacks shards that aren't contiguous, if the step needs one."""
    before, after = step.source.local_type(whole, 0), step.target.local_type(whole, 0)
    for axis, (had, has) in enumerate(zip(before.shape, after.shape, strict=True)):
        if had != has and math.prod(after.shape[:axis]) > 1 and step.is_collective:
            return step.source if before.size >= after.size else step.target
    return None
