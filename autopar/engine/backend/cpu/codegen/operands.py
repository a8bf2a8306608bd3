"""How a matmul's operands reach the micro-kernel: block by block, packed into panels or read in place."""

from typing import NamedTuple

from .body import KernelFrame
from .emitter import Index
from .pointers import Pointer
from .prefetch import Rectangle
from .tiles import pack_by_copying, pack_by_transposing
from .tiling import Blocking, Tiling


class Panel(NamedTuple):
    """What one tile reads of an operand."""

    start: Pointer
    stride: int
    depth_stride: int


class Operand:
    def __init__(self, frame: KernelFrame, tiling: Tiling, blocking: Blocking) -> None:
        self._function, self._tiling, self._blocking, self._side = (
            frame.function,
            tiling,
            blocking,
            blocking.side,
        )
        self._data = frame.pointer(blocking.side.access, tiling.dtype)
        # Padded, or all panels would start in the same cache set.
        self._panel_depth = tiling.block_depth + tiling.lanes
        self._panels = frame.scratch(self._panel_depth * blocking.part * blocking.is_packed, tiling.dtype)

    def at(self, batch: list[Index], position: Index, k: Index) -> Pointer:
        side = self._side
        strides = [side.access.strides[loop] for loop in self._tiling.batch]
        return self._data + self._function.dot(
            [*batch, position, k], [*strides, side.stride, side.depth_stride]
        )

    def count(self, position: Index) -> Index:
        """How many rows or columns the part that starts there has."""
        return (self._side.size - position).at_most(self._blocking.part)

    def lines(self, start: Pointer) -> Rectangle:
        """The memory of the part that starts there."""
        side, tiling = self._side, self._tiling
        sizes = min(self._blocking.part, side.size), min(tiling.block_depth, tiling.depth)
        return Rectangle.of(start, sizes, (side.stride, side.depth_stride))

    def prepare(self, start: Pointer, count: Index, depth: Index) -> None:
        side, width, lanes = self._side, self._blocking.tile, self._tiling.lanes
        if not self._blocking.is_packed:
            return
        if side.depth_stride == 1 and side.stride != 1:
            routine = pack_by_transposing(start.dtype, width, lanes)
        else:
            routine = pack_by_copying(start.dtype, width, lanes, side.stride == 1)
        numbers = depth, count, side.depth_stride, side.stride, width * self._panel_depth
        self._function.call(
            routine, "void", ("ptr", start), ("ptr", self._panels), *(("i64", x) for x in numbers)
        )

    def panel(self, start: Pointer, position: Index) -> Panel:
        """The panel at `position` of the block last prepared, which begins at `start`."""
        if self._blocking.is_packed:
            return Panel(self._panels + position * self._panel_depth, 1, self._blocking.tile)
        return Panel(start + position * self._side.stride, self._side.stride, self._side.depth_stride)
