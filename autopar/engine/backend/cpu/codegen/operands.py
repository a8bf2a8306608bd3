"""How a matmul's operands reach the micro-kernel: block by block, packed into panels or read in place."""

from typing import NamedTuple

from .body import KernelFrame
from .emitter import Index
from .packing import pack_by_copying, pack_by_transposing, pack_rows
from .pointers import Pointer
from .prefetch import Rectangle
from .tiling import Blocking, Tiling


class Panel(NamedTuple):
    """What one tile reads of an operand."""

    start: Pointer
    stride: int
    depth_stride: int


class Operand:
    """One operand of a matmul. Its methods take positions and extents along K in words."""

    def __init__(self, frame: KernelFrame, tiling: Tiling, blocking: Blocking) -> None:
        self._function, self._tiling, self._blocking, self._side = (
            frame.function,
            tiling,
            blocking,
            blocking.side,
        )
        self._data = frame.pointer(blocking.side.access, tiling.packing.stored)
        self._terms = tiling.packing.terms
        self._keeps_rows = blocking is tiling.left and blocking.side.depth_stride == 1
        # Padded, or all panels would start in the same cache set.
        self._panel_depth = tiling.block_depth + tiling.lanes
        self._panels = frame.scratch(self._panel_depth * blocking.part * blocking.is_packed, tiling.dtype)

    def at(self, batch: list[Index], position: Index, k: Index) -> Pointer:
        side = self._side
        strides = [side.access.strides[loop] for loop in self._tiling.batch]
        return self._data + self._function.dot(
            [*batch, position, k], [*strides, side.stride, side.depth_stride * self._terms]
        )

    def count(self, position: Index) -> Index:
        """How many rows or columns the part that starts there has."""
        return (self._side.size - position).at_most(self._blocking.part)

    def lines(self, start: Pointer) -> Rectangle:
        """The memory of the part that starts there."""
        side, tiling = self._side, self._tiling
        sizes = min(self._blocking.part, side.size), min(tiling.block_depth, tiling.depth) * self._terms
        return Rectangle.of(start, sizes, (side.stride, side.depth_stride))

    def prepare(self, start: Pointer, count: Index, terms: Index) -> None:
        side, width, lanes, packing = (
            self._side,
            self._blocking.tile,
            self._tiling.lanes,
            self._tiling.packing,
        )
        if not self._blocking.is_packed:
            return
        if self._keeps_rows:
            routine, width = pack_rows(packing, lanes), 1
        elif side.depth_stride == 1 and side.stride != 1:
            routine = pack_by_transposing(packing, width, lanes)
        else:
            routine = pack_by_copying(packing, width, lanes, side.stride == 1)
        numbers = terms, count, side.depth_stride, side.stride, width * self._panel_depth
        self._function.call(
            routine, "void", ("ptr", start), ("ptr", self._panels), *(("i64", x) for x in numbers)
        )

    def panel(self, start: Pointer, position: Index) -> Panel:
        """The panel at `position` of the block last prepared, which begins at `start`."""
        side = self._side
        if not self._blocking.is_packed:
            return Panel(start + position * side.stride, side.stride // self._terms, side.depth_stride)
        strides = (self._panel_depth, 1) if self._keeps_rows else (1, self._blocking.tile)
        return Panel(self._panels + position * self._panel_depth, *strides)
