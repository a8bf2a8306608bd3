"""How to cut a product into blocks that fit the cache and tiles that fit the registers."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ..lowering.kernel import Access, Kernel
from ..lowering.views import Strides
from .target import Target

_PACKED_DEPTHS = (256, 512, 1024)
"""The choices for a block, unless the right operand is so narrow that more of it fits the cache."""

_UNPACKED_DEPTH = 32
"""Rows that lie a large power of two apart share a few sets of the cache, which hold little more."""

_WAY_BYTES = 64 << 10
"""Addresses so far apart share a set of the second-level cache."""

_STREAMING = 0.1
"""The cycles that are lost to each element that is fetched from beyond the second-level cache."""

_WAITING = 0.7
"""The same, if it isn't fetched ahead."""

_BAND_TILES = 16
"""A transposed left operand is taken so many tiles at a time, to use whole cache lines of it."""

_LONG_STRIDE = 128
"""Along the depth, a longer one crowds a tile's rows into a few sets of the cache."""

_FEW_ROWS = 256
"""With so few, reading a block takes a good part of the time that it is in use. With fewer, so would packing."""


@dataclass(frozen=True)
class MatmulSide:
    """An operand as a matrix: the kernel's loops along which only it varies, by the summed loop."""

    access: Access
    loops: tuple[int, ...]
    size: int
    stride: int
    depth_stride: int


@dataclass(frozen=True)
class Blocking:
    """An operand is taken `part` rows or columns at a time, and each tile uses `tile` of those."""

    side: MatmulSide
    tile: int
    part: int
    is_packed: bool


@dataclass(frozen=True)
class Tiles:
    """Elements of `left` are broadcast against vectors of `right`."""

    dtype: np.dtype
    lanes: int
    batch: tuple[int, ...]
    left: Blocking
    right: Blocking
    finishes_by_columns: bool
    """Whether the result lies transposed in memory, so that the other steps had better go down a tile."""


@dataclass(frozen=True)
class Tiling(Tiles):
    """Of a product with one summed loop. Either operand may play either part."""

    depth: int
    block_depth: int
    fetches_blocks: bool
    keeps_left: bool
    """Whether all of it is packed once, and serves every block."""

    @property
    def last_vectors(self) -> int:
        """Of the last tile across. A narrower one takes a routine more, which has to be worth its compiling."""
        size, width = self.right.side.size, self.right.tile
        idle = -size % width // self.lanes
        return width // self.lanes - (idle if 32 * idle * self.lanes > size else 0)


def choose_tiling(kernel: Kernel, target: Target) -> Tiling:
    assert kernel.product and kernel.product.depth
    depths = [_PACKED_DEPTHS[0], *(x for x in _PACKED_DEPTHS[1:] if x < 2 * kernel.product.depth.size)]
    choices = itertools.product((0, 1), (4, 3, 2, 1), depths)
    return min(
        (_tiling(kernel, target, *choice) for choice in choices), key=lambda tiling: _cycles(kernel, tiling)
    )


def _tiling(kernel: Kernel, target: Target, left_operand: int, vectors: int, deepest: int) -> Tiling:
    product = kernel.product
    assert product and product.depth
    itemsize, depth = product.dtype.itemsize, product.depth.size
    lanes = target.vector_bytes // itemsize
    left, right = _side(kernel, left_operand, 1), _side(kernel, 1 - left_operand, lanes)
    rows, width = min(most_rows(target, vectors), left.size), vectors * lanes
    band = rows * (_BAND_TILES if abs(left.depth_stride) > 1 else 1)
    packs_left = abs(left.depth_stride) > _LONG_STRIDE
    reuses = _FEW_ROWS // (8 if abs(right.depth_stride) > _LONG_STRIDE else 2)
    packs_right = right.stride != 1 or right.size % width > 0 or left.size > reuses
    keeps_left = packs_left and depth <= deepest and left.size * depth * itemsize <= target.block_bytes

    def deepest_across(side: MatmulSide, least: int) -> int:
        """A block that is fetched across its depth needs long rows, which mustn't crowd each other out."""
        crowding = math.gcd(side.depth_stride * itemsize, _WAY_BYTES)
        return min(deepest, _PACKED_DEPTHS[0], max(least, target.block_bytes // crowding))

    if packs_left and not keeps_left:
        deepest = deepest_across(left, 128)
    if right.stride == 1 and left.size <= _FEW_ROWS and not keeps_left:
        deepest = deepest_across(right, 64 if left.size <= _FEW_ROWS // 2 else 256)
    # Fetching the next block halves their size, and a left operand is packed once for each.
    fetches_blocks = left.size <= _FEW_ROWS and not (packs_left and depth > deepest)
    room = target.block_bytes // itemsize // (2 if fetches_blocks else 1)
    if not packs_left:
        deepest = max(deepest if packs_right else _UNPACKED_DEPTH, room // max(right.size, width))
    block_depth = even_part(depth, deepest, lanes)
    if keeps_left:
        band = math.ceil(left.size / rows) * rows
    return Tiling(
        product.dtype,
        lanes,
        batch=tuple(loop for loop in range(len(kernel.loops)) if loop not in left.loops + right.loops),
        left=Blocking(left, rows, band, packs_left),
        right=Blocking(right, width, even_part(right.size, room // block_depth, width), packs_right),
        depth=depth,
        block_depth=block_depth,
        fetches_blocks=fetches_blocks,
        keeps_left=keeps_left,
        finishes_by_columns=len(left.loops) == 1 and _scattered(kernel, left) < _scattered(kernel, right),
    )


def most_rows(target: Target, vectors: int) -> int:
    """Of a tile. Besides its sums, registers hold a row of the right operand and an element of the left."""
    return min((target.registers - vectors - 2) // vectors, 12)


def tile_cycles(rows: int, vectors: int) -> float:
    """For each vector of sums and each term: two multiply-adds a cycle, each 4 cycles long, and the loads."""
    return (max(rows * vectors / 2, 4) + (rows + vectors) / 4) / (rows * vectors)


def even_part(size: int, most: int, unit: int) -> int:
    """A multiple of `unit` that cuts `size` into the fewest parts of up to `most`, as equal as can be."""
    units = -(-size // unit)
    return -(-units // -(-units // max(1, most // unit))) * unit


def _side(kernel: Kernel, operand: int, lanes: int) -> MatmulSide:
    """Along the loops in which only this operand varies. Those that it leaves out count as a batch."""
    product = kernel.product
    assert product and product.depth
    access, other = product.accesses[operand], product.accesses[1 - operand]
    # A loop along which both are broadcast counts as the first operand's.
    own = [
        loop
        for loop, stride in enumerate(other.strides)
        if not stride and (access.strides[loop] or not operand)
    ]
    return side_along(kernel, operand, own, lanes)


def side_along(kernel: Kernel, operand: int, own: list[int], lanes: int) -> MatmulSide:
    """The longest run of those loops that one stride walks in the operand."""
    product = kernel.product
    assert product and product.depth
    access = product.accesses[operand]
    runs = [_run(kernel, access.strides, own, innermost, lanes) for innermost in reversed(own)]
    loops = max(runs, key=lambda run: math.prod(kernel.loops[loop] for loop in run), default=())
    size = math.prod(kernel.loops[loop] for loop in loops)
    return MatmulSide(
        access, loops, size, access.strides[loops[-1]] if loops else 0, product.depth.strides[operand]
    )


def _run(kernel: Kernel, strides: Strides, own: list[int], innermost: int, lanes: int) -> tuple[int, ...]:
    run = [innermost]
    if kernel.loops[innermost] % lanes == 0:  # or else a vector would straddle two of them
        for loop in reversed(own):
            if loop not in run and strides[loop] == strides[run[0]] * kernel.loops[run[0]]:
                run.insert(0, loop)
    return tuple(run)


def _cycles(kernel: Kernel, tiling: Tiling) -> float:
    """A rough time for each multiply-add, which need only tell good choices from bad."""
    left, right, rows, width = tiling.left.side, tiling.right.side, tiling.left.tile, tiling.right.tile
    whole = math.ceil(right.size / width) - 1
    widths = [(whole, width // tiling.lanes), (1, tiling.last_vectors)]
    cycles = sum(count * vectors * tile_cycles(rows, vectors) for count, vectors in widths) / right.size
    cycles += (
        _packing_cycles(tiling.right) + (_STREAMING if tiling.fetches_blocks else _WAITING)
    ) / left.size
    cycles += (_packing_cycles(tiling.left) + _STREAMING) / (
        right.size if tiling.keeps_left else min(right.size, tiling.right.part)
    )
    cycles += 3 * _STREAMING * (math.ceil(tiling.depth / tiling.block_depth) - 1) / tiling.depth
    if tiling.finishes_by_columns:
        return cycles + (2 + 3 * _scattered(kernel, left) + len(kernel.steps) / rows) / tiling.depth
    return cycles + (3 * _scattered(kernel, right) + len(kernel.steps) / tiling.lanes) / tiling.depth


def _scattered(kernel: Kernel, side: MatmulSide) -> int:
    """How many accesses of the other steps would touch a cache line for each lane of a vector along `side`."""
    accesses = [access for step in kernel.steps if not step.depth for access in step.accesses]
    return sum(access.strides[loop] not in (0, 1) for access in accesses for loop in side.loops[-1:])


def _packing_cycles(cut: Blocking) -> float:
    """For each element."""
    if not cut.is_packed:
        return 0
    return (
        (0.4 if cut.tile >= 16 else 1) if cut.side.stride == 1 else 0.6 if cut.side.depth_stride == 1 else 2
    )
