"""The memory that a plan needs on its fullest device, predicted without lowering it.

Lowering fuses, so most values never reach memory. This follows its main rules: a rearrangement is a view,
a kernel takes in what walks the same elements, and an update runs as soon as its gradient is there.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..ir.graph import Value
from ..ir.origin import Origin
from ..ir.primitives.composite import AlongAxes, Composite
from ..ir.primitives.contraction import Contract
from ..ir.primitives.creation import Constant, Iota
from ..ir.primitives.elementwise import Cast, Elementwise
from ..ir.primitives.indexing import Gather
from ..ir.primitives.markers import Marker
from ..ir.primitives.reduction import Reduce
from ..ir.primitives.shape import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from ..ir.types import TensorType
from .itinerary import Compute, Copy, Itinerary, Move
from .layout import Layout
from .plan import Plan
from .resharding import Kind
from .uses import Pass, passes

VIEWS = (Broadcast, Marker, Reshape, Slice, Transpose)
_IN_STEP = (Cast, Composite, Elementwise, Iota, Reduce)
_ASSEMBLING = (Concat, Pad)
_FROM_AFAR = (Contract, Gather)
"""These read their operands from memory, but can hand their results on in registers."""

_NEAR = 32
"""Events that are further apart than this don't share a kernel."""

Role = Literal["state", "input", "output", "activation", "gradient", "temporary"]


class Moment(NamedTuple):
    """What is held while one node or collective runs."""

    nbytes: int
    during: Pass
    origin: Origin


class Held(NamedTuple):
    """A tensor in memory. Its `type` is that of the device's block of it."""

    name: str
    role: Role
    type: TensorType


@dataclass(eq=False, slots=True)
class _Kernel:
    time: int
    size: int = 0
    """The elements that it walks, or 0 if nothing can join it."""
    has_product: bool = False


@dataclass(eq=False, slots=True)
class _Block:
    """A buffer that a value would need, unless all its readers take it from registers."""

    value: Value
    type: TensorType
    role: Role
    origin: Origin
    maker: _Kernel
    readers: set[_Kernel] = field(default_factory=set)
    is_stored: bool = True

    @property
    def life(self) -> tuple[int, int]:
        times = [reader.time for reader in self.readers] or [self.maker.time]
        return self.maker.time or min(times), max(times)


class Footprint:
    """`peak_bytes` counts state, inputs and outputs, which are always held, and all else while it is needed."""

    def __init__(self, plan: Plan, itinerary: Itinerary | None = None) -> None:
        self._graph = graph = plan.graph
        itinerary = itinerary or Itinerary(plan)
        self._events = itinerary.events
        ends: list[tuple[Role, tuple[Value, ...], tuple[Layout, ...]]] = [
            ("input", graph.inputs, plan.input_layouts),
            ("output", graph.outputs, plan.output_layouts),
            ("state", graph.state, plan.state_layouts),
        ]
        self._lasting = [
            Held(value.name or f"{role} {place}", role, _local(value.type, layout))
            for role, values, layouts in ends
            for place, (value, layout) in enumerate(zip(values, layouts, strict=True))
        ]
        self._blocks = [block for block in _Lowering(itinerary).blocks if block.is_stored]
        changes = [0] * (len(self._events) + 2)
        changes[0] = sum(held.type.nbytes for held in self._lasting)
        for block in self._blocks:
            first, last = block.life
            changes[first] += block.type.nbytes
            changes[last + 1] -= block.type.nbytes
        self._totals = list(itertools.accumulate(changes))[:-1]
        self.peak_bytes = max(self._totals)

    @functools.cached_property
    def series(self) -> list[Moment]:
        """Memory over the step: a moment for each node and each resharding, in order."""
        during, found, latest = passes(self._graph), [], Pass.FORWARD
        for event, nbytes in zip(self._events, self._totals[1:], strict=True):
            if isinstance(event, Move):
                found.append(Moment(nbytes, Pass.BACKWARD if event.origin.backward else latest, event.origin))
            else:
                latest = latest if isinstance(event.node.primitive, Constant) else during[event.node]
                found.append(Moment(nbytes, latest, event.node.origin))
        return found

    def largest(self, count: int | None = 10) -> list[Held]:
        """The largest tensors at the peak, largest first. With None, all of them."""
        time = self._totals.index(self.peak_bytes)
        passing = [
            Held(block.value.name or str(block.origin), block.role, block.type)
            for block in self._blocks
            if block.life[0] <= time <= block.life[1]
        ]
        return sorted(self._lasting + passing, key=lambda held: -held.type.nbytes)[:count]

    def saved(self) -> dict[Value, int]:
        """The bytes that a forward pass keeps of each value for a backward pass."""
        is_backward = [False, *(_origin(event).backward for event in self._events)]
        found: dict[Value, int] = {}
        for block in self._blocks:
            if not block.origin.backward and is_backward[block.life[1]]:
                found[block.value] = found.get(block.value, 0) + block.type.nbytes
        return found


class _Lowering:
    """Gives each event a kernel and each result a block. Times count events, from 1."""

    def __init__(self, itinerary: Itinerary) -> None:
        self.blocks: list[_Block] = []
        self._homes: dict[Copy, _Block] = {}
        """Where each copy lies. State, inputs, constants and their views have no entry."""
        events = itinerary.events
        self._updates_start = max(
            (time for time, event in enumerate(events, 1) if _origin(event).backward), default=len(events)
        )
        for time, event in enumerate(events, 1):
            if isinstance(event, Move):
                self._move(time, event)
            else:
                self._compute(time, event)
        for block in self.blocks:
            block.is_stored = block.is_stored or self._crosses_kernels(block)

    def _compute(self, time: int, event: Compute) -> None:
        primitive, origin = event.node.primitive, event.node.origin
        if isinstance(primitive, Constant):
            return
        if isinstance(primitive, VIEWS):
            self._share(event.operands[-1], event.results[0])
            return
        read = [self._homes[copy] for copy in event.operands if copy in self._homes]
        sizes = [_local(copy.value.type, copy.layout).size for copy in (*event.results, *event.operands)]
        if isinstance(primitive, _IN_STEP):
            kernel = self._joined(time, max(sizes), read, isinstance(primitive, AlongAxes | Reduce), origin)
        elif isinstance(primitive, _FROM_AFAR):
            kernel = _Kernel(time, sizes[0], isinstance(primitive, Contract))
        else:
            kernel = _Kernel(time)
        for block in read:
            block.readers.add(kernel)
            if block.type.size != kernel.size or not isinstance(primitive, _IN_STEP):
                block.is_stored |= not isinstance(primitive, _ASSEMBLING)
        for copy in event.results:
            self._add(copy, origin, kernel).is_stored = not (kernel.size or isinstance(primitive, Pad))

    def _joined(self, time: int, size: int, read: list[_Block], needs_rows: bool, origin: Origin) -> _Kernel:
        """The kernel of the operand that is made last, if it can take the node in, or else a new one."""
        is_update = time > self._updates_start
        latest = max(read, key=lambda block: block.maker.time, default=None)
        if latest is None or not latest.maker.time:
            return _Kernel(0 if is_update else time, size)
        kernel = latest.maker
        is_near = time - kernel.time <= _NEAR and (latest.origin.backward or not origin.backward)
        is_in_step = latest.type.size == kernel.size == size and not (needs_rows and kernel.has_product)
        if is_in_step and (is_near or is_update):
            return kernel
        return _Kernel(kernel.time + 1 if is_update else time, size)

    def _move(self, time: int, event: Move) -> None:
        if event.step.kind is Kind.SLICE:
            self._share(event.source, event.target)
            return
        kernel, source = _Kernel(time), self._homes.get(event.source)
        before, after = (_local(copy.value.type, copy.layout) for copy in (event.source, event.target))
        if source:
            source.readers.add(kernel)
            source.is_stored = True
        elif event.step.is_collective:  # it sends from the arena
            self.blocks.append(_Block(event.source.value, before, "temporary", event.origin, kernel))
        self._add(event.target, event.origin, kernel)
        # Blocks that don't lie along the leading axis are copied, before they are sent or once they arrive.
        for axis, (had, has) in enumerate(zip(before.shape, after.shape, strict=True)):
            if had != has and math.prod(after.shape[:axis]) > 1 and event.step.is_collective:
                packed = min(before, after, key=lambda type: -type.size)
                self.blocks.append(_Block(event.source.value, packed, "temporary", event.origin, kernel))
                break

    def _share(self, source: Copy, view: Copy) -> None:
        if source in self._homes:
            self._homes[view] = self._homes[source]

    def _add(self, copy: Copy, origin: Origin, maker: _Kernel) -> _Block:
        role: Role = "gradient" if origin.backward else "activation"
        if copy.value.name or maker.time > self._updates_start:
            role = "temporary"
        block = self._homes[copy] = _Block(
            copy.value, _local(copy.value.type, copy.layout), role, origin, maker
        )
        self.blocks.append(block)
        return block

    @staticmethod
    def _crosses_kernels(block: _Block) -> bool:
        """Whether its maker can't be fused with all its readers."""
        maker, others = block.maker, block.readers - {block.maker}
        if len(others) != 1:
            return bool(others)
        (reader,) = others
        is_far = maker.time and reader.time - maker.time > _NEAR
        return bool(is_far) or maker.has_product or maker in block.readers


@functools.lru_cache(maxsize=4096)
def _local(whole: TensorType, layout: Layout) -> TensorType:
    return layout.local_type(whole, 0)


def _origin(event: Compute | Move) -> Origin:
    return event.origin if isinstance(event, Move) else event.node.origin
