"""The generator of a convolution's gradient by its kernel."""

import math
import operator
from collections.abc import Sequence

from ..lowering.views import contiguous_strides
from .body import Frame
from .emitter import Index
from .nested_tiles import multiply_nested
from .nesting import Nesting
from .panels import PanelGenerator
from .prefetch import Rectangle, Wishes
from .target import Target
from .tiling import even_part
from .vectors import Pointer

_CHUNK = 256
"""So many terms of a long sum are added at a time: enough to make loading and storing the tile cheap."""


class LongSums(PanelGenerator):
    """The sum goes through a batch of images, in chunks of a few images or a few rows of one. The loops are:

    for each block of panels:                   the sums of its tiles stay in the cache
        for each chunk, and each panel:
            pack it
            for each tile: add the terms that are in bounds, and fetch a share of the next chunk
                after the last chunk, run the other steps on the tile
    """

    def __init__(self, frame: Frame, target: Target, nesting: Nesting) -> None:
        super().__init__(frame, nesting)
        sizes = [loop.size for loop in self.summed]
        self.inside = contiguous_strides(tuple(sizes))
        self.level = next(loop for loop, terms in enumerate(self.inside) if terms <= _CHUNK)
        """The loop that is cut. A chunk has one turn of those around it."""
        self.part = even_part(sizes[self.level], _CHUNK // self.inside[self.level], 1)
        self.terms = self.part * self.inside[self.level]
        self.chunk_counts = [*sizes[: self.level], math.ceil(sizes[self.level] / self.part)]
        self.bands = nesting.batch[nesting.groups :]
        self.tile_counts = [*self.sizes(self.bands), math.ceil(self.left.size / self.rows)]
        self.tiles = math.prod(self.tile_counts)
        room = target.block_bytes // self.dtype.itemsize
        self.block = even_part(self.panels, room // (self.tiles * self.rows * self.width), 1)

    def generate(self) -> None:
        function, frame, cells = self.function, self.frame, self.rows * self.width
        zeros, chunks = self.zeros(cells), math.prod(self.chunk_counts)
        panel = frame.scratch(self.terms * self.width, self.dtype)
        sums = frame.scratch(self.block * self.tiles * cells, self.dtype)
        with (
            function.loop(self.panels, self.block) as first_panel,
            function.loop(chunks) as chunk,
            function.loop((self.panels - first_panel).at_most(self.block)) as number,
        ):
            *group, across = place = (first_panel + number).digits(self.panel_counts)
            column, corner, following = across * self.width, self._corner(chunk), self._corner(chunk + 1)
            a, b = self.a + function.dot(place, self.in_a), self.b + function.dot(place, self.in_b)
            in_a, in_b = ([loop.strides[side] for loop in self.summed] for side in (0, 1))
            part = (self.summed[self.level].size - corner[self.level]).at_most(self.part)
            sizes = [part, *(function.index(loop.size) for loop in self.summed[self.level + 1 :])]
            self.pack(b + function.dot(corner, in_b), panel, column, sizes)
            ahead = self._lines(self.a + function.dot(following, in_a), b + function.dot(following, in_b))

            with function.loop(self.tiles) as turn:
                *band, down = turn.digits(self.tile_counts)
                row, in_block = down * self.rows, number * self.tiles + turn
                wishes, tile = Wishes(frame), sums + in_block * cells
                wishes.share(ahead[0], in_block, self.block * self.tiles)
                wishes.share(ahead[1], turn, self.tiles)
                firsts, counts = self._in_bounds(band, corner, [function.index(1)] * self.level + sizes)
                start = a + function.dot(band, [self.left.access.strides[loop] for loop in self.bands])
                skipped = function.dot(list(map(operator.sub, firsts, corner)), self.inside)
                pointers = (
                    start + function.dot([row, *firsts], [self.left.stride, *in_a]),
                    panel + skipped * self.width,
                    tile.replaced(chunk < 1, zeros),
                    tile,
                )
                strides = tuple(
                    (stride, terms * self.width) for stride, terms in zip(in_a, self.inside, strict=True)
                )
                for rows in self.each_height(row):
                    routine = multiply_nested(self.shape(rows, wishes, self.terms), self.left.stride, strides)
                    self.multiply(routine, pointers, wishes, column, *counts)
                with function.when(chunk >= chunks - 1):
                    self.finish(tile, [*group, *band], row, column)

    def _corner(self, chunk: Index) -> list[Index]:
        """Its first index in each summed loop."""
        *outer, cut = chunk.digits(self.chunk_counts)
        return [*outer, cut * self.part, *[self.function.index(0)] * (len(self.summed) - self.level - 1)]

    def _in_bounds(
        self, band: Sequence[Index], corner: Sequence[Index], sizes: Sequence[Index | int]
    ) -> tuple[list[Index], list[Index]]:
        """Where each summed loop starts for this band within the chunk, and how many turns it makes."""
        firsts, counts = [], []
        for loop, (start, size) in enumerate(zip(corner, sizes, strict=True)):
            first, stop = self.bounds(loop, self.bands, band)
            firsts.append(first.replaced(first < start, start))
            counts.append(stop.at_most(start + size) - firsts[-1])
        return firsts, counts

    def _lines(self, a: Pointer, b: Pointer) -> tuple[Rectangle, Rectangle]:
        """Of the chunk that starts there: all that the middle tap reads, and one panel."""
        strides = self.left.access.strides
        middle = sum(self.kernel.loops[loop] // 2 * strides[loop] for loop in self.bands)
        dense = Rectangle.of(a + middle, (1, self.part * self.summed[self.level].strides[0]), (0, 1))
        in_b = self.summed[-1].strides[1], self.right.stride
        return dense, Rectangle.of(b, (self.terms, min(self.width, self.right.size)), in_b)
