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
from ..ir.order import hastened
from ..ir.origin import Origin
from ..ir.primitives.composite import AlongAxes, Composite
from ..ir.primitives.contraction import Contract
from ..ir.primitives.creation import Constant, Iota
from ..ir.primitives.elementwise import Cast, Elementwise
from ..ir.primitives.indexing import Gather
from ..ir.primitives.markers import Marker
from ..ir.primitives.reduction import Reduce
from ..ir.primitives.shape import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from ..ir.primitives.windows import Convolution, Unfold
from ..ir.types import TensorType
from .itinerary import Compute, Copy, Itinerary, Move
from .layout import Layout
from .plan import Plan
from .resharding import Kind
from .uses import Pass

VIEWS = (Broadcast, Marker, Reshape, Slice, Transpose, Unfold)
_IN_STEP = (Cast, Composite, Elementwise, Iota, Reduce)
_ASSEMBLING = (Concat, Pad)
_FROM_AFAR = (Contract, Convolution, Gather)
"""These read their operands from memory, but can hand their results on in registers."""

_NEAR = 32
"""Events that are further apart than this don't share a kernel."""

Event = Compute | Move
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
    follows: bool = True
    """Whether it awaits more than elementwise functions of the state."""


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
    is_saved: bool = False
    """Whether a backward pass reads it, and didn't make it."""

    def read_by(self, kernel: _Kernel, origin: Origin) -> None:
        self.readers.add(kernel)
        self.is_saved |= origin.backward and not self.origin.backward

    @property
    def life(self) -> tuple[int, int]:
        return self.maker.time, max((reader.time for reader in self.readers), default=self.maker.time)


class Footprint:
    """`peak_bytes` counts state, inputs and outputs, which are always held, and all else while it is needed."""

    def __init__(self, plan: Plan) -> None:
        graph = plan.graph
        self.events = _in_running_order(Itinerary(plan).events)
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
        self._blocks = [block for block in _Lowering(self.events).blocks if block.is_stored]
        changes = [0] * (len(self.events) + 2)
        changes[0] = sum(held.type.nbytes for held in self._lasting)
        for block in self._blocks:
            first, last = block.life
            changes[first] += block.type.nbytes
            changes[last + 1] -= block.type.nbytes
        self._totals = list(itertools.accumulate(changes))[:-1]
        self.peak_bytes = max(self._totals)

    @functools.cached_property
    def series(self) -> list[Moment]:
        """Memory over the step: a moment for each node and each resharding, in order.

        The updates that run in the midst of the backward pass count as part of it.
        """
        origins = list(map(_origin, self.events))
        backward = [time for time, origin in enumerate(origins) if origin.backward] or [len(origins)]
        return [
            Moment(nbytes, Pass((time >= backward[0]) + (time > backward[-1])), origin)
            for time, (nbytes, origin) in enumerate(zip(self._totals[1:], origins, strict=True))
        ]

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
        found: dict[Value, int] = {}
        for block in self._blocks:
            if block.is_saved:
                found[block.value] = found.get(block.value, 0) + block.type.nbytes
        return found


class _Lowering:
    """Gives each event a kernel and each result a block. Times count events, from 1."""

    def __init__(self, events: list[Event]) -> None:
        self.blocks: list[_Block] = []
        self._homes: dict[Copy, _Block] = {}
        """Where each copy lies. State, inputs, constants and their views have no entry."""
        for time, event in enumerate(events, 1):
            if isinstance(event, Move):
                self._move(time, event)
            else:
                self._compute(time, event)
        for block in self.blocks:
            block.is_stored = block.is_stored or self._crosses_kernels(block)

    def _compute(self, time: int, event: Compute) -> None:
        primitive, origin = event.node.primitive, event.node.origin
        if isinstance(primitive, VIEWS):
            self._share(event.operands[-1], event.results[0])
            return
        read = [self._homes[copy] for copy in event.operands if copy in self._homes]
        sizes = [_local(copy.value.type, copy.layout).size for copy in (*event.results, *event.operands)]
        if isinstance(primitive, _IN_STEP):
            kernel = self._joined(time, max(sizes), read, isinstance(primitive, AlongAxes | Reduce), origin)
        elif isinstance(primitive, _FROM_AFAR):
            kernel = _Kernel(time, sizes[0], not isinstance(primitive, Gather))
        else:
            kernel = _Kernel(time)
        for block in read:
            block.read_by(kernel, origin)
            is_in_step = isinstance(primitive, _IN_STEP) and block.type.size == kernel.size
            if not (is_in_step or isinstance(primitive, _ASSEMBLING)) or not _is_near(block, time, origin):
                block.is_stored = True
        for copy in event.results:
            self._add(copy, origin, kernel).is_stored = not (kernel.size or isinstance(primitive, Pad))

    def _joined(self, time: int, size: int, read: list[_Block], needs_rows: bool, origin: Origin) -> _Kernel:
        """The kernel of the operand that is made last, if it can take the node in, or else a new one."""
        # What is made of the state alone, such as a decayed moment or a step size, is never waited for.
        awaited = [block for block in read if block.maker.follows] or read
        latest = max(awaited, key=lambda block: block.maker.time, default=None)
        if latest is None or not latest.maker.follows:
            return _Kernel(time, size, follows=False)
        kernel = latest.maker
        is_in_step = latest.type.size == kernel.size == size and not (needs_rows and kernel.has_product)
        return kernel if is_in_step and _is_near(latest, time, origin) else _Kernel(time, size)

    def _move(self, time: int, event: Move) -> None:
        if event.step.kind is Kind.SLICE:
            self._share(event.source, event.target)
            return
        kernel, source = _Kernel(time), self._homes.get(event.source)
        before, after = (_local(copy.value.type, copy.layout) for copy in (event.source, event.target))
        if source:
            source.read_by(kernel, event.origin)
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
        role: Role = "gradient" if origin.backward and not origin.is_repeat else "activation"
        role = "temporary" if copy.value.name else role
        block = self._homes[copy] = _Block(
            copy.value, _local(copy.value.type, copy.layout), role, origin, maker
        )
        self.blocks.append(block)
        return block

    @staticmethod
    def _crosses_kernels(block: _Block) -> bool:
        """Whether its maker can't be fused with all its readers."""
        maker, others = block.maker, block.readers - {block.maker}
        return len(others) > 1 or (bool(others) and (maker.has_product or maker in block.readers))


def _is_near(block: _Block, time: int, reader: Origin) -> bool:
    return time - block.maker.time <= _NEAR and (block.origin.backward or not reader.is_repeat)


def _in_running_order(events: list[Event]) -> list[Event]:
    """Without the constants, and with each update next to its gradient."""
    events = [
        each for each in events if isinstance(each, Move) or not isinstance(each.node.primitive, Constant)
    ]
    makers: dict[Copy, int] = {}
    before = []
    for place, event in enumerate(events):
        reads, writes = ([event.source], [event.target]) if isinstance(event, Move) else event[1:]
        before.append([makers[copy] for copy in reads if copy in makers])
        makers.update(dict.fromkeys(writes, place))
    end = max((place for place, event in enumerate(events) if _origin(event).backward), default=len(events))

    def may_move(place: int) -> bool:
        event = events[place]
        return place > end and not (
            event.step.is_collective if isinstance(event, Move) else event.node.primitive.has_effects
        )

    return [events[place] for place in hastened(range(len(events)), before.__getitem__, may_move)]


@functools.lru_cache(maxsize=4096)
def _local(whole: TensorType, layout: Layout) -> TensorType:
    return layout.local_type(whole, 0)


def _origin(event: Event) -> Origin:
    return event.origin if isinstance(event, Move) else event.node.origin
