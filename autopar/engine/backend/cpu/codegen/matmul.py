"""The GEMM generator: kernels with a matmul, whose other steps run as an epilogue on each finished tile.

It blocks and packs after Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication", 2008:

    for each block of the right operand:        it stays in the L2 cache, mostly as packed panels
        for each band of rows of the left:      read in place, or packed if it is transposed
            for each tile:
                run the micro-kernel, which also prefetches a share of the next band and the next block
                after the last block of the K loop, run the epilogue on the tile
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .body import KernelFrame
from .emitter import Index
from .epilogue import Epilogue
from .operands import Operand, Panel
from .pointers import Pointer
from .prefetch import PrefetchList, Rectangle
from .target import Target
from .tiles import K_UNROLL, PanelStrides, multiply_tile
from .tiling import Tiling, choose_tiling
from .vectors import Vector

_NEGLIGIBLE = 100
"""Padding may waste one row in this many."""

_TILES_AHEAD = 2
"""How early a tile's share of the epilogue's tensors is prefetched. A short K loop doesn't cover memory's latency."""


class CacheBlock(NamedTuple):
    """Where a block of the right operand starts, and its extent along K."""

    batch: list[Index]
    column: Index
    k: Index
    depth: Index


class MatmulGenerator(Epilogue):
    tiling: Tiling

    def __init__(self, frame: KernelFrame, target: Target) -> None:
        tiling = choose_tiling(frame.kernel, target)
        super().__init__(frame, tiling)
        self.block_counts = [
            *(self.kernel.loops[loop] for loop in tiling.batch),
            math.ceil(self.right.size / tiling.right.part),
            math.ceil(tiling.depth / tiling.block_depth),
        ]
        self.tiles_across = tiling.right.part // self.width
        self.band_tiles = tiling.left.part // self.rows * self.tiles_across
        self.block_tiles = math.ceil(self.left.size / self.rows) * self.tiles_across
        self.is_deep = tiling.depth > tiling.block_depth
        self.fills_last_tile = -self.left.size % self.rows * _NEGLIGIBLE < self.left.size
        """Whether the last rows get a whole tile, which saves compiling a micro-kernel for a shorter one."""
        self.zeros = frame.scratch(self.rows * self.width, tiling.dtype)
        self.sums = frame.scratch(
            self.rows * self.width * (self.block_tiles if self.is_deep else 1), tiling.dtype
        )

    def generate(self) -> None:
        function, tiling = self.function, self.tiling
        a, b = Operand(self.frame, tiling, tiling.left), Operand(self.frame, tiling, tiling.right)
        with function.loop(self.rows * self.width, tiling.lanes) as cell:
            (self.zeros + cell).store(Vector.filled(function, 0, tiling.dtype, tiling.lanes))

        with function.loop(math.prod(self.block_counts)) as number:
            block, following = self._block(number), self._block(number + 1)
            is_last = block.k + block.depth >= tiling.depth
            this_block, next_block = (b.at(x.batch, x.column, x.k) for x in (block, following))
            columns, in_word = b.count(block.column), tiling.packing.terms
            terms = (tiling.terms - block.k * in_word).at_most(block.depth * in_word)
            across = (columns + (self.width - 1)) // self.width
            b.prepare(this_block, columns, terms)

            with function.loop(self.left.size, tiling.left.part) as band:
                this_band, rows = a.at(block.batch, band, block.k), a.count(band)
                next_band = a.at(block.batch, band + rows, block.k).replaced(
                    band + rows >= self.left.size, a.at(following.batch, function.index(0), following.k)
                )
                with function.when(block.column < (1 if tiling.keeps_left else self.right.size)):
                    a.prepare(this_band, rows, terms)

                with function.loop(rows, self.rows) as i, function.loop(columns, self.width) as j:
                    row, column = band + i, block.column + j
                    in_band, in_block = (
                        x // self.rows * self.tiles_across + j // self.width for x in (i, row)
                    )
                    tile = self.sums + in_block * (self.rows * self.width * self.is_deep)
                    prefetches = PrefetchList(self.frame)
                    later = j // self.width + _TILES_AHEAD
                    down, along = later // across * self.rows, later % across * self.width
                    self.prefetch_tile(prefetches, block.batch, row + down, block.column + along)
                    prefetches.only_if(is_last)
                    if self.is_deep:  # The sums of a whole block of columns seldom stay in the cache.
                        prefetches.share(Rectangle.of(tile, (1, self.rows * self.width), (0, 1)))
                    if not tiling.keeps_left or tiling.batch:
                        prefetches.share(a.lines(next_band), in_band, self.band_tiles)
                    if tiling.fetches_blocks:
                        prefetches.share(b.lines(next_block), in_block, self.block_tiles)
                    # A packed panel is padded. Unpacked rows end with the operand, so the tile moves up.
                    moves = self.fills_last_tile and not tiling.left.is_packed
                    up = row - row.at_most(self.left.size - self.rows) if moves else function.index(0)
                    self._multiply(
                        block,
                        row,
                        column,
                        a.panel(this_band, i - up),
                        b.panel(this_block, j),
                        tile,
                        prefetches,
                    )
                    with function.when(is_last):
                        self.run_epilogue(tile + up * self.width, block.batch, row, column)

    def _block(self, number: Index) -> CacheBlock:
        *batch, column, down = number.digits(self.block_counts)
        k = down * self.tiling.block_depth
        depth = (self.tiling.depth - k).at_most(self.tiling.block_depth)
        return CacheBlock(batch, column * self.tiling.right.part, k, depth)

    def _multiply(
        self,
        block: CacheBlock,
        row: Index,
        column: Index,
        a: Panel,
        b: Panel,
        tile: Pointer,
        prefetches: PrefetchList,
    ) -> None:
        function, tiling = self.function, self.tiling
        first_prefetch, prefetch_count = prefetches.finish()
        pointers = a.start, b.start, tile.replaced(block.k < 1, self.zeros), tile, first_prefetch
        strides = a.stride, a.depth_stride, b.depth_stride
        # Only short strides are specialized, since few of those occur and each needs its own micro-kernel.
        known = PanelStrides(*(stride if abs(stride) <= self.width else None for stride in strides))
        fetches = prefetches.per_iteration(tiling.block_depth // K_UNROLL)
        for rows in [self.rows] if self.fills_last_tile else self.each_height(row):
            for vectors in self._each_width(column):
                routine = multiply_tile(
                    tiling.packing, rows, vectors, tiling.lanes, self.width, known, fetches
                )
                numbers = block.depth, prefetch_count, *strides
                function.call(
                    routine, "void", *(("ptr", x) for x in pointers), *(("i64", x) for x in numbers)
                )

    def _each_width(self, column: Index) -> Iterator[int]:
        """Emit a branch for each width that the tile in this column may have, and yield it in vectors."""
        vectors, last = self.width // self.tiling.lanes, self.tiling.last_vectors
        if last == vectors:
            yield vectors
            return
        whole = self.right.size - self.right.size % self.width
        for count, condition in ((vectors, column < whole), (last, column >= whole)):
            with self.function.when(condition):
                yield count
