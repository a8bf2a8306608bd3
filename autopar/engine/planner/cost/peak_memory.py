"""The memory that a plan needs on its fullest device, predicted without lowering it.

A value takes memory if it is forecast to pass between two kernels, or if the plan sends it. An update runs as
soon as its gradient is there.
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
from ...ir.types import BOOL, TensorType
from ...ir.uses import Pass, passes
from ...sharding.plan import ShardingPlan
from ...sharding.reshard import ReshardKind, ReshardStep
from ...sharding.sharding import Sharding
from ...sharding.spmd_graph import Compute, Reshard, ShardedValue, SpmdGraph
from ...sharding.strategies import Strategy
from .fusion_model import MATMULS
from .kernel_model import kernel_model
from .micro_batches import messages, through_the_loop

Event = Compute | Reshard
TensorRole = Literal["state", "input", "output", "activation", "gradient", "temporary", "message"]


class Moment(NamedTuple):
    """What is held while one node or collective runs."""

    nbytes: int
    in_pass: Pass
    attribution: Attribution


class LiveTensor(NamedTuple):
    """A tensor in memory. Its `type` is that of the device's block of it."""

    name: str
    role: TensorRole
    type: TensorType


@dataclass(eq=False, slots=True)
class _LiveRange:
    """The buffer that a value needs from its `first` time to its `last`, if it is stored."""

    value: Value
    sharding: Sharding
    attribution: Attribution
    first: int
    last: int
    ready: int
    """When a reader could have it."""
    is_stored: bool = True
    is_tile: bool = False
    """Whether it is in the registers of a kernel that won't wait for its readers, as a product's tile is."""
    sources: Sequence[_LiveRange] = ()
    """What it is computed from, if it isn't stored."""
    is_scratch: bool = False
    is_saved: bool = False
    """Whether a backward pass reads it, and didn't make it."""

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
    """`peak_bytes` counts state, inputs and outputs, which are always held, and all else while it is needed."""

    def __init__(self, plan: ShardingPlan) -> None:
        graph = plan.graph
        self.spmd_graph = SpmdGraph(plan)
        self._ends: list[tuple[TensorRole, tuple[Value, ...], tuple[Sharding, ...]]] = [
            ("input", graph.inputs, plan.input_shardings),
            ("output", graph.outputs, plan.output_shardings),
            ("state", graph.state, plan.state_shardings),
            ("message", *messages(plan)),
        ]
        walk = _Liveness(plan, self.spmd_graph)
        self._blocks, self._times = through_the_loop(graph, walk.stored(), walk.clock + 1), walk.times
        changes = [0] * (walk.clock + 3)
        for _, values, shardings in self._ends:
            changes[0] += sum(map(Sharding.most_bytes, shardings, [value.type for value in values]))
        for block in self._blocks:
            nbytes = block.sharding.most_bytes(block.value.type)
            changes[block.first] += nbytes
            changes[block.last + 1] -= nbytes
        self._totals = list(itertools.accumulate(changes))[:-1]
        self.peak_bytes = max(self._totals)

    @functools.cached_property
    def events(self) -> list[Event]:
        """In the order in which they run, without the constants."""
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
        backward = [place for place, attribution in enumerate(attributions) if attribution.tags.backward] or [
            len(attributions)
        ]
        return [
            Moment(nbytes, Pass((place >= backward[0]) + (place > backward[-1])), attribution)
            for place, (nbytes, attribution) in enumerate(zip(totals, attributions, strict=True))
        ]

    def largest(self, count: int | None = 10) -> list[LiveTensor]:
        """The largest tensors at the peak, largest first. With None, all of them."""
        time = self._totals.index(self.peak_bytes)
        held = [
            LiveTensor(value.name or f"{role} {place}", role, sharding.local_type(value.type, 0))
            for role, values, shardings in self._ends
            for place, (value, sharding) in enumerate(zip(values, shardings, strict=True))
        ]
        held += [
            LiveTensor(block.value.name or str(block.attribution), block.role, block.type)
            for block in self._blocks
            if block.first <= time <= block.last
        ]
        return sorted(held, key=lambda each: -each.type.nbytes)[:count]

    def saved(self) -> dict[Value, int]:
        """The bytes that a forward pass keeps of each value for a backward pass."""
        found: dict[Value, int] = {}
        for block in self._blocks:
            if block.is_saved:
                found[block.value] = found.get(block.value, 0) + block.sharding.most_bytes(block.value.type)
        return found


class _Liveness:
    """Goes through the step, and gives each node and move a time, and each result a block."""

    def __init__(self, plan: ShardingPlan, spmd_graph: SpmdGraph) -> None:
        self.clock = 0
        self.times: dict[Node | ShardedValue, int] = {}
        """A move goes by its target."""
        self._spmd_graph, self._model = spmd_graph, kernel_model(plan.graph, plan.cluster.device)
        self._blocks: list[_LiveRange] = []
        self._homes: dict[Value | ShardedValue, _LiveRange | None] = {}
        """Where each value and each moved copy lies. State, inputs, constants and their views lie in no block."""
        self._reordered: dict[Value, _LiveRange] = {}
        self._turn = 0
        """When the backward pass begins. No update is earlier."""
        before, after = spmd_graph.before, spmd_graph.after
        for (node, in_pass), strategy in zip(passes(plan.graph).items(), plan.strategies, strict=True):
            for move in before.get(node, ()):
                self._move(move, in_pass)
            if not isinstance(node.primitive, Constant):
                self._compute(node, strategy, in_pass)
            for move in after.get(node, ()):
                self._move(move, in_pass)
        for move in before.get(None, ()):
            self._move(move, Pass.UPDATE)

    def stored(self) -> list[_LiveRange]:
        """What stays in registers is computed when it is read, so its sources last until then."""
        for block in reversed(self._blocks):
            for source in () if block.is_stored else block.sources:
                if source.last < block.last:
                    source.last = block.last
        return [block for block in self._blocks if block.is_stored]

    def _compute(self, node: Node, strategy: Strategy, in_pass: Pass) -> None:
        homes, fusion, attribution = self._homes, self._model.fusion, node.attribution
        operands: Sequence[Value | ShardedValue] = node.inputs
        if rerouted := self._spmd_graph.rerouted.get(node):
            operands = [rerouted.get(place, value) for place, value in enumerate(node.inputs)]
        sources = list(filter(None, map(homes.get, operands)))
        time, ready = self._tick(sources, in_pass, node.primitive.has_effects)
        self.times[node] = time
        if node not in fusion.kernels:
            homes[node.outputs[0]] = homes.get(operands[0])
            return
        self._read(sources, time, attribution)
        for index in self._model.reordered_operands(node, strategy):
            if not homes.get(operands[index]):
                self._add_reordered(node.inputs[index], strategy.inputs[index], attribution, time)
        for value, sharding in zip(node.outputs, strategy.outputs, strict=True):
            block = homes[value] = _LiveRange(value, sharding, attribution, time, time, time | 1)
            self._blocks.append(block)
            if value not in fusion.stored:
                block.is_stored, block.sources = False, sources
                block.is_tile = time < self.clock or isinstance(node.primitive, MATMULS)
                block.ready = time if block.is_tile else ready
        if nbytes := self._model.scratch_bytes(node, strategy):
            scratch = Value(TensorType((nbytes,), BOOL))
            self._add_scratch(scratch, Sharding.replicated(strategy.inputs[0].mesh, 1), attribution, time)

    def _add_reordered(self, value: Value, sharding: Sharding, attribution: Attribution, time: int) -> None:
        """Keep the one reordered copy of an input or a state alive until `time`."""
        if value not in self._reordered:
            self._reordered[value] = _LiveRange(value, sharding, attribution, time, time, time)
            self._blocks.append(self._reordered[value])
        self._reordered[value].last = max(time, self._reordered[value].last)

    def _move(self, move: Reshard, in_pass: Pass) -> None:
        step, (value, _, _), target, attribution = move
        is_first = move.source.in_pass is None and step.source == self._spmd_graph.made[value]
        source = self._homes.get(value if is_first else move.source)
        sources = [source] if source else []
        time, _ = self._tick(sources, in_pass, step.is_collective)
        self.times[target] = time
        if step.kind is ReshardKind.SLICE:
            self._homes[target] = source
            return
        self._read(sources, time, attribution)
        if source:
            source.is_stored, source.is_tile = True, False
        elif step.is_collective and self._model.is_sent_from_copy(value):
            self._add_scratch(value, step.source, attribution, time)
        block = self._homes[target] = _LiveRange(value, step.target, attribution, time, time, time | 1)
        self._blocks.append(block)
        if packed := _packed(step, value.type):
            self._add_scratch(value, packed, attribution, time)

    def _tick(self, sources: list[_LiveRange], in_pass: Pass, keeps_its_place: bool) -> tuple[int, int]:
        """When it runs, and when it could. An update, and what joins the kernel of a product, doesn't wait.

        The clock is even, which leaves a time for those after each of the others.
        """
        self.clock += 2
        is_early, ready = in_pass is Pass.UPDATE, self._turn
        if in_pass is Pass.FORWARD:
            self._turn, ready = self.clock + 1, 0
        for source in sources:
            is_early = is_early or source.is_tile
            if source.ready > ready:
                ready = source.ready
        return ready if is_early and not keeps_its_place else self.clock, ready

    def _read(self, sources: list[_LiveRange], time: int, consumer: Attribution) -> None:
        for source in sources:
            if source.last < time:
                source.last = time
            if consumer.tags.backward and not source.attribution.tags.backward:
                source.is_saved = True

    def _add_scratch(self, value: Value, sharding: Sharding, attribution: Attribution, time: int) -> None:
        self._blocks.append(_LiveRange(value, sharding, attribution, time, time, time, is_scratch=True))


@functools.lru_cache(maxsize=4096)
def _packed(step: ReshardStep, whole: TensorType) -> Sharding | None:
    """Blocks that don't lie along the leading axis are copied, before they are sent or once they arrive."""
    before, after = step.source.local_type(whole, 0), step.target.local_type(whole, 0)
    for axis, (had, has) in enumerate(zip(before.shape, after.shape, strict=True)):
        if had != has and math.prod(after.shape[:axis]) > 1 and step.is_collective:
            return step.source if before.size >= after.size else step.target
    return None


def _key(event: Event) -> Node | ShardedValue:
    return event.target if isinstance(event, Reshard) else event.node
