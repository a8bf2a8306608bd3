"""The generator of kernels with a matrix product, whose other steps run on each tile as it is finished.

for each matrix of the batch:
    for each block of the right operand:        packed into panels, it stays in the second-level cache
        for each few rows of the left:          read in place, or packed if they are transposed
            for each panel:
                multiply one tile
                after the last block of the depth, run the other steps on it
"""

import functools
from collections.abc import Sequence

from ..lowering.kernel import Access
from ..lowering.views import merge_axes
from .body import Frame, Point
from .emitter import Index
from .target import Target
from .tiles import multiply_tile, pack_by_copying, pack_by_transposing
from .tiling import Side, choose_tiling
from .vectors import Pointer, Vector

_BAND_TILES = 16
"""The left operand is packed for so many tiles at a time."""


class ProductGenerator:
    def __init__(self, frame: Frame, target: Target) -> None:
        self.frame, self.function, self.kernel = frame, frame.function, frame.kernel
        assert self.kernel.product
        self.dtype = self.kernel.product.dtype
        self.tiling = tiling = choose_tiling(self.kernel, target)
        self.batch = [
            x for x in range(len(self.kernel.loops)) if x not in tiling.left.loops + tiling.right.loops
        ]
        self.band = tiling.rows * _BAND_TILES if tiling.packs_left else tiling.left.size

        self.tile_size = tiling.rows * tiling.width
        self.is_deep = tiling.depth > tiling.block_depth
        tiles = (
            -(-tiling.left.size // tiling.rows) * (tiling.block_width // tiling.width) if self.is_deep else 1
        )
        self.zeros = frame.scratch(self.tile_size, self.dtype)
        self.sums = frame.scratch(tiles * self.tile_size, self.dtype)
        self.right_panels = frame.scratch(tiling.block_depth * tiling.block_width, self.dtype)
        self.left_panels = frame.scratch(tiling.block_depth * self.band * tiling.packs_left, self.dtype)

    def generate(self) -> None:
        function, tiling = self.function, self.tiling
        left, right = tiling.left, tiling.right
        with function.loop(self.tile_size, tiling.lanes) as cell:
            (self.zeros + cell).store(Vector.filled(function, 0, self.dtype, tiling.lanes))
        with (
            function.loops([self.kernel.loops[loop] for loop in self.batch]) as batch,
            function.loop(right.size, tiling.block_width) as column,
            function.loop(tiling.depth, tiling.block_depth) as k,
        ):
            depth, columns = (
                (tiling.depth - k).at_most(tiling.block_depth),
                (right.size - column).at_most(tiling.block_width),
            )
            self._pack(
                right, self._at(right, batch, column, k), self.right_panels, depth, columns, tiling.width
            )
            with function.loop(left.size, self.band) as band:
                rows = (left.size - band).at_most(self.band)
                if tiling.packs_left:
                    self._pack(
                        left, self._at(left, batch, band, k), self.left_panels, depth, rows, tiling.rows
                    )
                with function.loop(rows, tiling.rows) as i, function.loop(columns, tiling.width) as j:
                    self._tile(batch, band, i, column, j, k, depth)

    def _tile(
        self, batch: list[Index], band: Index, i: Index, block: Index, j: Index, k: Index, depth: Index
    ) -> None:
        function, tiling = self.function, self.tiling
        left, row = tiling.left, band + i
        if tiling.packs_left:
            a, strides = self.left_panels + i * tiling.block_depth, (1, tiling.rows)
        else:
            a, strides = self._at(left, batch, row, k), (left.stride, left.depth_stride)
        panel = self.right_panels + j * tiling.block_depth
        tile, start = self.sums, self.zeros.name
        if self.is_deep:
            tile += row * tiling.block_width + j * tiling.rows
            start = function.let(f"select i1 {k < 1}, ptr {start}, ptr {tile}")

        def multiply(rows: int) -> None:
            routine = multiply_tile(self.dtype, rows, tiling.vectors, tiling.lanes)
            pointers = [("ptr", pointer) for pointer in (a, panel, start, tile)]
            function.call(routine, "void", *pointers, *(("i64", number) for number in (depth, *strides)))

        spare = left.size % tiling.rows
        with function.when(row < left.size - spare):
            multiply(tiling.rows)
        if spare:
            with function.when(row >= left.size - spare):
                multiply(spare)
        with function.when(k + depth >= tiling.depth):
            self._finish(tile, batch, row, block + j)

    def _finish(self, tile: Pointer, batch: list[Index], row: Index, column: Index) -> None:
        """Run the kernel's other steps on a tile."""
        function, tiling, steps = self.function, self.tiling, self.kernel.steps
        left, right, lanes = tiling.left, tiling.right, tiling.lanes
        product = steps.index(self.kernel.product)

        def run(i: Index, j: Index, mask: Vector | None) -> None:
            offset = functools.partial(self._offset, batch, row + i, column + j)
            # A single column is a single lane, which no loop has to tell from the next.
            point = Point(self.frame, offset, *((right.loops[-1], lanes, mask) if right.loops else (0, 1)))
            point.values[product] = (tile + i * tiling.width + j).load(point.lanes)
            point.compute(number for number, step in enumerate(steps) if not step.writes)
            for step in steps:
                if step.writes:
                    point.write(step)

        spare = right.size % lanes
        whole = (right.size - spare) - column
        with function.loop((left.size - row).at_most(tiling.rows)) as i:
            with function.loop(whole.at_most(tiling.width), lanes) as j:
                run(i, j, None)
            if spare:
                with function.when(whole < tiling.width):
                    run(i, whole, Vector.first_lanes(function, spare, lanes))

    def _pack(
        self, side: Side, source: Pointer, panels: Pointer, depth: Index, count: Index, width: int
    ) -> None:
        lanes = self.tiling.lanes
        if side.depth_stride == 1 and side.stride != 1:
            routine = pack_by_transposing(self.dtype, width, lanes)
        else:
            routine = pack_by_copying(self.dtype, width, lanes, side.stride == 1)
        numbers = (depth, count, side.depth_stride, side.stride, width * self.tiling.block_depth)
        self.function.call(routine, "void", ("ptr", source), ("ptr", panels), *(("i64", x) for x in numbers))

    def _at(self, side: Side, batch: list[Index], position: Index, k: Index) -> Pointer:
        offset = self._batch_offset(batch, side.access) + position * side.stride + k * side.depth_stride
        return self.frame.pointer(side.access, self.dtype) + offset

    def _batch_offset(self, batch: Sequence[Index], access: Access) -> Index:
        terms = (index * access.strides[loop] for index, loop in zip(batch, self.batch, strict=True))
        return sum(terms, self.function.index(0))

    def _offset(self, batch: list[Index], row: Index, column: Index, access: Access) -> Index:
        offset = self._batch_offset(batch, access)
        for position, side in ((row, self.tiling.left), (column, self.tiling.right)):
            sizes, strides = merge_axes(
                *([items[loop] for loop in side.loops] for items in (self.kernel.loops, access.strides))
            )
            for size, stride in zip(sizes[:0:-1], strides[:0:-1], strict=True):
                offset, position = offset + position % size * stride, position // size
            offset += position * (strides[0] if strides else 0)
        return offset
