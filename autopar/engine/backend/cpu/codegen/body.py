"""The body of a kernel: its steps at one point of the loop nest, shared by all the generators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ....ir.primitives.reduction import neutral
from ....ir.types import FLOAT32, INT64
from ..lowering.arena import CACHE_LINE
from ..lowering.kernel import Access, Instruction, Kernel
from .emitter import Index, LLVMFunction
from .functions import COMBINE, across_lanes, apply
from .lookups import can_look_up, look_up
from .pointers import BYTE, Pointer
from .vectors import Vector


class LoopSpan(NamedTuple):
    """A run-time range of a row. It starts at a vector boundary, and stops at one or at the row's end."""

    start: Index
    stop: Index


class KernelFrame:
    """A kernel's LLVM function, `(arguments, bases)`, with its pointers and scratch memory.

    Each argument is a pair of integers: the index of its buffer's base address in `bases`, and a byte offset. So when
    an input or a parameter moves, only one address changes. Base 0 is scratch memory.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.function = function = LLVMFunction(arguments="ptr", bases="ptr")
        pairs, bases = Pointer(function, "%arguments", INT64), Pointer(function, "%bases", INT64)
        self.scratch_bytes = 0
        self._scratch = bases.read_pointer(BYTE)
        self._arguments = []
        for number in range(kernel.argument_count):
            base, offset = ((pairs + 2 * number + half).read_index() for half in (0, 1))
            self._arguments.append((bases + base).read_pointer(BYTE) + offset)
        self.nowhere = {step.writes: self._zeros() for step in kernel.steps if step.table}
        """The vector that a gather reads for an index out of range, and under True the one that a scatter writes."""
        for step in kernel.steps:
            if step.operation == "accumulate":
                self._start_accumulation(step)

    def pointer(self, access: Access, dtype: np.dtype) -> Pointer:
        return self._arguments[access.argument].to(dtype)

    def add_argument(self, pointer: Pointer) -> int:
        self._arguments.append(pointer)
        return len(self._arguments) - 1

    def scratch(self, count: int, dtype: np.dtype) -> Pointer:
        start = self.scratch_bytes
        self.scratch_bytes += -(-count * dtype.itemsize // CACHE_LINE) * CACHE_LINE
        return (self._scratch + start).to(dtype)

    def neutral(self, step: Instruction, dtype: np.dtype, lanes: int) -> Vector:
        assert step.combine
        return Vector.filled(self.function, neutral(step.combine, dtype), dtype, lanes)

    def vectors(
        self, count: int, lanes: int, span: LoopSpan | None = None
    ) -> Iterator[tuple[Index, Vector | None]]:
        """Emit a vector loop over `count` elements, or `span` of them. Yields each vector's start and tail mask."""
        function, whole = self.function, count - count % lanes
        if whole:
            first, stop = (span.start, span.stop.at_most(whole)) if span else (0, whole)
            with function.loop(stop, lanes, first) as start:
                yield start, None
        if whole < count:
            with function.when(span.stop >= count) if span else nullcontext():
                yield function.index(whole), Vector.first_lanes(function, count - whole, lanes)

    def _zeros(self) -> Pointer:
        count = CACHE_LINE // FLOAT32.itemsize
        (zeros := self.scratch(count, INT64)).store(Vector.filled(self.function, 0, INT64, count))
        return zeros

    def _start_accumulation(self, step: Instruction) -> None:
        lanes = CACHE_LINE // step.dtype.itemsize
        for start, mask in self.vectors(step.extent, lanes):
            target = self.pointer(step.accesses[0], step.dtype) + start
            target.store(self.neutral(step, step.dtype, lanes), mask=mask)


@dataclass
class Point:
    """`lanes` successive points along one loop. A value that is uniform across them has a single lane."""

    frame: KernelFrame
    offset: Callable[[Access], Index]
    """The offset of the first point's element."""
    loop: int
    lanes: int
    mask: Vector | None = None
    values: dict[int, Vector] = field(default_factory=dict)
    """The results of steps, by number."""

    def compute(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if number not in self.values:
                self.values[number] = self._compute(self.frame.kernel.steps[number])

    def wide(self, number: int) -> Vector:
        return self.values[number].splat(self.lanes)

    def masked(self, step: Instruction) -> Vector:
        """The operand of a reduction, with the identity element in the lanes that lie outside the loop."""
        terms = self.wide(step.operands[0])
        return (
            self.frame.neutral(step, terms.dtype, self.lanes).replaced(self.mask, terms)
            if self.mask
            else terms
        )

    def write(self, step: Instruction) -> None:
        pointer, stride, mask = self._address(step)
        value = self.wide(step.operands[0])
        if step.combine:
            if stride == 0 and not step.table:
                value, stride, mask = across_lanes(step.combine, self.masked(step)), 1, None
            value = COMBINE[step.combine](pointer.load(value.lanes, stride, mask), value)
        pointer.store(value, stride, mask)

    def _compute(self, step: Instruction) -> Vector:
        operands = [self.values[number] for number in step.operands]
        match step.operation:
            case "literal":
                return Vector.filled(self.frame.function, step.literal, step.dtype, 1)
            case "position":
                (access,) = step.accesses
                steps = Vector.counting(self.frame.function, self.lanes, access.strides[self.loop])
                return Vector.of_index(self.offset(access), self.lanes) + steps
            case "load":
                pointer, stride, mask = self._address(step)
                if stride == 0 and not step.table:
                    return pointer.load(1)
                if isinstance(stride, Vector) and self._picks_neighbours(step):
                    assert step.table and mask
                    return look_up(pointer, step.table.rows, self.values[step.operands[-1]], mask)
                return pointer.load(self.lanes, stride, mask)
            case "convert":
                return operands[0].to(step.dtype)
        lanes = max(operand.lanes for operand in operands)
        return apply(step.operation, *(operand.splat(lanes) for operand in operands))

    def _picks_neighbours(self, step: Instruction) -> bool:
        """Whether all lanes gather from one dense table."""
        assert step.table
        is_dense = step.table.stride == 1 and step.accesses[0].strides[self.loop] == 0
        return is_dense and can_look_up(step.dtype, step.table.rows, self.lanes)

    def _address(self, step: Instruction) -> tuple[Pointer, Vector | int, Vector | None]:
        """The first lane's address, the stride or offsets of the others, and the mask."""
        (access,) = step.accesses
        function = self.frame.function
        pointer = self.frame.pointer(access, step.dtype) + self.offset(access)
        stride = access.strides[self.loop] if self.lanes > 1 else 1
        if not step.table:
            return pointer, stride, self.mask
        row = self.values[step.operands[-1]]
        inside = (row >= 0) & (row < step.table.rows)
        if row.lanes == 1:
            pointer += Index(function, (row * step.table.stride).lane(0))
            if stride == 1:  # Cheaper than a mask, under which some CPUs don't prefetch either.
                nowhere = self.frame.nowhere[step.writes].to(step.dtype)
                return nowhere.replaced(inside.lane(0), pointer), stride, self.mask
        mask = inside.splat(self.lanes) & self.mask if self.mask else inside.splat(self.lanes)
        if row.lanes == 1:
            return pointer, stride, mask
        return pointer, row * step.table.stride + Vector.counting(function, self.lanes, stride), mask
