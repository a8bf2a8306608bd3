"""The generator of a convolution's weight gradient, as an implicit GEMM."""

import math
import operator
from collections.abc import Sequence

from ....ir.types import INT32
from ..lowering.arena import CACHE_LINE
from ..lowering.kernel import Access
from ..lowering.views import contiguous_strides, merge_axes
from .body import KernelFrame, Point
from .emitter import Index
from .nested_tiles import multiply_nested
from .nesting import Nesting
from .panels import PanelGenerator
from .pointers import Pointer
from .prefetch import PrefetchList, Rectangle
from .target import Target
from .tiling import even_part
from .vectors import Vector

_CHUNK_BYTES = 24 << 10
"""The L1 budget for a panel, and for the two or so lines of the image that go with each of its terms."""

_STRIP = 128
"""The rows of accumulators that stay in L1 while their columns are read."""


class ConvWeightGradGenerator(PanelGenerator):
    """Generates a GEMM whose K loop covers a batch, in chunks of a few images or a few rows of one. The loops are:

    for each block of panels:                   the sums of its tiles stay in the cache
        for each chunk, and each panel:
            pack it
            for each tile: add the terms that are in bounds, and prefetch a share of the next chunk
                after the last chunk, run the epilogue on the tile
    """

    def __init__(self, frame: KernelFrame, target: Target, nesting: Nesting) -> None:
        super().__init__(frame, nesting)
        sizes = [loop.size for loop in self.summed]
        self.inside = contiguous_strides(tuple(sizes))
        self.term_size = self.width * self.repeats
        most = _CHUNK_BYTES // (self.term_size * self.dtype.itemsize + 2 * CACHE_LINE)
        self.level = next(loop for loop, terms in enumerate(self.inside) if terms <= most)
        """The K loop that is split into chunks. A chunk has one iteration of the loops around it."""
        self.part = even_part(sizes[self.level], most // self.inside[self.level], 1)
        self.terms = self.part * self.inside[self.level]
        self.chunk_counts = [*sizes[: self.level], math.ceil(sizes[self.level] / self.part)]
        self.bands = nesting.batch[nesting.groups :]
        self.tile_counts = [math.ceil(self.left.size / self.rows), *self.sizes(self.bands)]
        self.tiles = math.prod(self.tile_counts)
        capacity = target.block_bytes // self.dtype.itemsize
        self.block = even_part(self.panels, capacity // (self.tiles * self.rows * self.width), 1)
        self.own = sorted([*self.bands, *self.left.loops])
        walks = [
            merge_axes(self.sizes(self.own), [access.strides[loop] for loop in self.own])[1]
            for step in self.kernel.steps
            if not step.depth
            for access in step.accesses
        ]
        self.is_transposed = (1,) in walks and all(len(walk) == 1 for walk in walks)
        """Whether all the rows of a column lie together in memory, as a kernel's channels and taps do."""

    def generate(self) -> None:
        function, frame, cells = self.function, self.frame, self.rows * self.width
        zeros, chunks = self.zeros(cells), math.prod(self.chunk_counts)
        panel = frame.scratch(self.terms * self.term_size, self.dtype)
        sums = frame.scratch(self.block * self.tiles * cells, self.dtype)
        with (
            function.loop(self.panels, self.block) as first_panel,
            function.loop(chunks) as chunk,
            function.loop((self.panels - first_panel).at_most(self.block)) as number,
        ):
            *group, across = coordinates = (first_panel + number).digits(self.panel_counts)
            column, corner, following = across * self.width, self._corner(chunk), self._corner(chunk + 1)
            a, b = (
                self.a + function.dot(coordinates, self.in_a),
                self.b + function.dot(coordinates, self.in_b),
            )
            in_a, in_b = ([loop.strides[side] for loop in self.summed] for side in (0, 1))
            part = (self.summed[self.level].size - corner[self.level]).at_most(self.part)
            sizes = [part, *(function.index(loop.size) for loop in self.summed[self.level + 1 :])]
            self.pack(b + function.dot(corner, in_b), panel, column, sizes)
            ahead = self._lines(self.a + function.dot(following, in_a), b + function.dot(following, in_b))

            with function.loop(self.tiles) as iteration:
                down, *band = iteration.digits(self.tile_counts)
                row, in_block = down * self.rows, number * self.tiles + iteration
                prefetches, tile = PrefetchList(frame), sums + in_block * cells
                prefetches.share(ahead[0], in_block, self.block * self.tiles)
                prefetches.share(ahead[1], iteration, self.tiles)
                firsts, counts = self._in_bounds(band, corner, [function.index(1)] * self.level + sizes)
                start = a + function.dot(band, [self.left.access.strides[loop] for loop in self.bands])
                skipped = function.dot(list(map(operator.sub, firsts, corner)), self.inside)
                pointers = (
                    start + function.dot([row, *firsts], [self.left.stride, *in_a]),
                    panel + skipped * self.term_size,
                    tile.replaced(chunk < 1, zeros),
                    tile,
                )
                strides = tuple(
                    (stride, terms * self.term_size) for stride, terms in zip(in_a, self.inside, strict=True)
                )
                for rows in self.each_height(row):
                    routine = multiply_nested(
                        self.shape(rows, prefetches, self.terms), self.left.stride, strides
                    )
                    self.multiply(routine, pointers, prefetches, column, *counts)
                if not self.is_transposed:
                    with function.when(chunk >= chunks - 1):
                        self.run_epilogue(tile, [*group, *band], row, column)
            if self.is_transposed:
                with function.when(chunk >= chunks - 1):
                    self._panel_epilogue(sums + number * (self.tiles * cells), group, column)

    def _panel_epilogue(self, sums: Pointer, group: list[Index], column: Index) -> None:
        """Run the epilogue down each column, through all the tiles, in the order of the kernel's loops."""
        function, lanes, sizes = self.function, self.tiling.register_lanes, self.sizes(self.own)
        size, zero = math.prod(sizes), function.index(0)
        strides = dict(zip(self.own, contiguous_strides(tuple(sizes)), strict=True))
        in_order = Access(-1, tuple(strides.get(loop, 0) for loop in range(len(self.kernel.loops))))
        offsets = self.frame.scratch(size + lanes, INT32)
        with function.loop(self.tiles) as iteration:
            down, *band = iteration.digits(self.tile_counts)
            with function.loop((self.left.size - down * self.rows).at_most(self.rows)) as i:
                position = self.offset_of([*group, *band], down * self.rows + i, zero, in_order)
                (offsets + position).store(
                    Vector.of_index((iteration * self.rows + i) * self.width, 1).to(INT32)
                )

        with (
            function.loop(size, _STRIP) as strip,
            function.loop((self.right.size - column).at_most(self.width)) as j,
            function.loop((strip + _STRIP).at_most(size), lanes, start=strip) as position,
        ):

            def offset(access: Access) -> Index:
                top = self.offset_of([*group, *[zero] * len(self.bands)], zero, column + j, access)
                return top + position * access.strides[self.own[-1]]

            for access, data in self.streams():
                if access.strides[self.own[-1]]:
                    (data + offset(access) + _STRIP).prefetch()
            mask = Vector.first_lanes(function, size - position, lanes) if size % lanes else None
            point = Point(self.frame, offset, self.own[-1], lanes, mask)
            self.run_steps(point, (sums + j).load(lanes, (offsets + position).load(lanes), mask))

    def _corner(self, chunk: Index) -> list[Index]:
        """The chunk's first index in each K loop."""
        *outer, part = chunk.digits(self.chunk_counts)
        return [*outer, part * self.part, *[self.function.index(0)] * (len(self.summed) - self.level - 1)]

    def _in_bounds(
        self, band: Sequence[Index], corner: Sequence[Index], sizes: Sequence[Index | int]
    ) -> tuple[list[Index], list[Index]]:
        """The start and the trip count of each K loop, for this band within the chunk."""
        firsts, counts = [], []
        for loop, (start, size) in enumerate(zip(corner, sizes, strict=True)):
            first, stop = self.bounds(loop, self.bands, band)
            firsts.append(first.replaced(first < start, start))
            counts.append(stop.at_most(start + size) - firsts[-1])
        return firsts, counts

    def _lines(self, a: Pointer, b: Pointer) -> tuple[Rectangle, Rectangle]:
        """The lines to prefetch for the chunk that starts there: all that the middle tap reads, and one panel."""
        strides = self.left.access.strides
        middle = sum(self.kernel.loops[loop] // 2 * strides[loop] for loop in self.bands)
        dense = Rectangle.of(a + middle, (1, self.part * self.summed[self.level].strides[0]), (0, 1))
        in_b = self.summed[-1].strides[1], self.right.stride
        return dense, Rectangle.of(b, (self.terms, min(self.width, self.right.size)), in_b)
