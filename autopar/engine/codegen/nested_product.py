"""The generator of products that sum over a nest of loops, as a convolution does over taps and channels.

Windows overlap, so packing them would copy each element many times. Both operands are read where they lie,
the right one in vectors. Its loops are:

    for each turn of the outermost summed loop, if the operands are large beside the result:
        for each tile:
            multiply over the other summed loops, and add that to the tile
            in the last turn, run the other steps on it
"""

import math

from ..lowering.statements import Depth
from .body import Frame
from .emitter import Index
from .finishing import TileFinisher
from .target import Target
from .tiling import in_place_tiling
from .vectors import Pointer, Variable, Vector


class NestedProductGenerator(TileFinisher):
    def __init__(self, frame: Frame, target: Target) -> None:
        super().__init__(frame, in_place_tiling(frame.kernel, target))
        product = frame.kernel.product
        assert product and product.depth
        self.summed = product.depth.loops
        self.batch = [self.kernel.loops[loop] for loop in self.tiling.batch]
        terms = product.depth.terms
        overflows_cache = terms * (self.rows + self.width) * product.dtype.itemsize > target.block_bytes
        takes_turns = overflows_cache and terms > math.prod(self.batch) * self.left.size
        self.turns = self.summed.pop(0) if takes_turns else Depth(1, (0, 0))
        self.down, self.across = (
            math.ceil(self.left.size / self.rows),
            math.ceil(self.right.size / self.width),
        )
        self.keeps_tiles = self.turns.size > 1
        tiles = self.across * math.prod(self.batch) * self.down if self.keeps_tiles else 1
        self.sums = frame.scratch(tiles * self.rows * self.width, product.dtype)

    def generate(self) -> None:
        function, counts = self.function, [self.across, *self.batch, self.down]
        with function.loop(self.turns.size) as turn, function.loop(math.prod(counts)) as number:
            across, *batch, down = number.digits(counts)
            row, column = down * self.rows, across * self.width
            a, b = (
                self.frame.pointer(side.access, self.tiling.dtype)
                + function.dot(batch, [side.access.strides[loop] for loop in self.tiling.batch])
                + (position * side.stride + turn * stride)
                for side, position, stride in zip(
                    (self.left, self.right), (row, column), self.turns.strides, strict=True
                )
            )
            tile = self.sums + number * (self.rows * self.width * self.keeps_tiles)
            sums = self._multiply(a, b, row, column)
            for cell, total in enumerate(sums):
                place = tile + cell * self.tiling.lanes
                if self.keeps_tiles:
                    with function.when(turn >= 1):
                        total.set(total.get() + place.load(self.tiling.lanes))
                place.store(total.get())
            with function.when(turn >= self.turns.size - 1):
                self.finish(tile, batch, row, column)

    def _multiply(self, a: Pointer, b: Pointer, row: Index, column: Index) -> list[Variable]:
        function, lanes, left, right = self.function, self.tiling.lanes, self.left, self.right
        starts = range(0, self.width, lanes)
        sums = [Variable(Vector.filled(function, 0, a.dtype, lanes)) for _ in range(self.rows * len(starts))]
        # Rows past the last repeat it, and columns past the last are masked; their sums are never used.
        steps = [function.index(i) for i in range(self.rows)]
        if left.size % self.rows:
            steps = [step.at_most(left.size - 1 - row) for step in steps]
        a_rows = [a + step * left.stride for step in steps]
        is_ragged = right.size % self.width > 0
        masks = [
            Vector.first_lanes(function, right.size - start - column, lanes) if is_ragged else None
            for start in starts
        ]
        with function.loops([loop.size for loop in self.summed]) as indices:
            in_a, in_b = (
                function.dot(indices, [loop.strides[side] for loop in self.summed]) for side in (0, 1)
            )
            vectors = [
                (b + in_b + start * right.stride).load(lanes, right.stride or 1, mask)
                for start, mask in zip(starts, masks, strict=True)
            ]
            for i, a_row in enumerate(a_rows):
                factor = (a_row + in_a).load(1).spread(lanes)
                for total, vector in zip(sums[i * len(starts) :], vectors, strict=False):
                    total.set(factor.times_plus(vector, total.get()))
        return sums
