"""Tile selection for a GEMM: cache blocks and register tiles, chosen by a small analytical cost model."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ....ir.types import BFLOAT16
from ..lowering.kernel import Access, Kernel
from ..lowering.views import Strides
from .packing import Packing
from .target import Target

_PACKED_DEPTHS = (256, 512, 1024)
"""The choices for a block's K extent, unless the right operand is so narrow that more of it fits the cache."""

_UNPACKED_DEPTH = 32
"""Rows that lie a large power of two apart share a few sets of the cache, which hold little more."""

_WAY_BYTES = 64 << 10
"""Addresses this far apart share a set of the L2 cache."""

_STREAMING = 0.1
"""The cycles lost to each element that is prefetched from beyond the L2 cache."""

_WAITING = 0.7
"""The cycles lost to each such element that isn't prefetched."""

_BAND_TILES = 16
"""How many tiles of a transposed left operand are taken at a time, to use whole cache lines of it."""

_LONG_STRIDE = 128
"""A longer stride along K makes a tile's rows conflict in a few cache sets."""

_FEW_ROWS = 256
"""With this few rows, reading a block takes much of the time that it is in use. With fewer, so would packing."""


@dataclass(frozen=True)
class MatmulSide:
    """An operand as a matrix: the kernel's loops along which only it varies, by the K loop."""

    access: Access
    loops: tuple[int, ...]
    size: int
    stride: int
    depth_stride: int


@dataclass(frozen=True)
class Blocking:
    """An operand's blocking: `part` rows or columns in a cache block, and `tile` in a register tile."""

    side: MatmulSide
    tile: int
    part: int
    is_packed: bool


@dataclass(frozen=True)
class Tiles:
    """What all tilings have in common. Elements of `left` are broadcast against vectors of `right`."""

    dtype: np.dtype
    lanes: int
    batch: tuple[int, ...]
    left: Blocking
    right: Blocking
    epilogue_by_columns: bool
    """Whether the result is transposed in memory, so that the epilogue should go down a tile's columns."""


@dataclass(frozen=True)
class Tiling(Tiles):
    """The tiling of a matmul with a single K loop. Either operand may be the left one."""

    packing: Packing
    terms: int
    depth: int
    """The length of the K loop in words, as is `block_depth`."""
    block_depth: int
    fetches_blocks: bool
    keeps_left: bool
    """Whether the whole left operand is packed once, and serves every block."""

    @property
    def last_vectors(self) -> int:
        """The vectors of the last tile across. A narrower one needs another micro-kernel, which must be worth it."""
        size, width = self.right.side.size, self.right.tile
        idle = -size % width // self.lanes
        return width // self.lanes - (idle if 32 * idle * self.lanes > size else 0)


def choose_tiling(kernel: Kernel, target: Target) -> Tiling:
    assert kernel.matmul and kernel.matmul.depth
    depths = [_PACKED_DEPTHS[0], *(x for x in _PACKED_DEPTHS[1:] if x < 2 * kernel.matmul.depth.size)]
    choices = itertools.product((0, 1), (4, 3, 2, 1), depths)
    return min(
        (_tiling(kernel, target, *choice) for choice in choices), key=lambda tiling: _cycles(kernel, tiling)
    )


def _tiling(kernel: Kernel, target: Target, left_operand: int, vectors: int, deepest: int) -> Tiling:
    matmul = kernel.matmul
    assert matmul and matmul.depth
    stored = matmul.dtype if matmul.stored is None else matmul.stored
    packing = Packing(stored, matmul.dtype, 2 if stored == BFLOAT16 and target.multiplies_pairs else 1)
    itemsize, depth = matmul.dtype.itemsize, math.ceil(matmul.depth.size / packing.terms)
    lanes = target.vector_bytes // itemsize
    left, right = _side(kernel, left_operand, 1), _side(kernel, 1 - left_operand, lanes)
    rows, width = min(most_rows(target, vectors), left.size), vectors * lanes
    band = rows * (_BAND_TILES if abs(left.depth_stride) > 1 else 1)
    is_narrow = stored != matmul.dtype
    lies_in_pairs = (
        packing.terms == 2 and left.depth_stride == 1 and not (left.stride | matmul.depth.size) % 2
    )
    packs_left = abs(left.depth_stride) > (1 if is_narrow else _LONG_STRIDE)
    reuses = _FEW_ROWS // (8 if abs(right.depth_stride) > _LONG_STRIDE else 2)
    packs_right = right.stride != 1 or right.size % width > 0 or left.size > reuses or is_narrow
    keeps_left = packs_left and depth <= deepest and left.size * depth * itemsize <= target.block_bytes

    def deepest_across(side: MatmulSide, least: int) -> int:
        """The K extent of a block that is read across K. It needs long rows, which mustn't evict each other."""
        crowding = math.gcd(side.depth_stride * itemsize, _WAY_BYTES)
        return min(deepest, _PACKED_DEPTHS[0], max(least, target.block_bytes // crowding))

    if packs_left and not keeps_left:
        deepest = deepest_across(left, 128)
    if right.stride == 1 and left.size <= _FEW_ROWS and not keeps_left:
        deepest = deepest_across(right, 64 if left.size <= _FEW_ROWS // 2 else 256)
    # Fetching the next block halves their size, and a left operand is packed once for each.
    fetches_blocks = left.size <= _FEW_ROWS and not (packs_left and depth > deepest)
    capacity = target.block_bytes // itemsize // (2 if fetches_blocks else 1)
    if not packs_left:
        deepest = max(deepest if packs_right else _UNPACKED_DEPTH, capacity // max(right.size, width))
    block_depth = even_part(depth, deepest, lanes)
    if keeps_left:
        band = math.ceil(left.size / rows) * rows
    return Tiling(
        matmul.dtype,
        lanes,
        batch=tuple(loop for loop in range(len(kernel.loops)) if loop not in left.loops + right.loops),
        left=Blocking(left, rows, band, packs_left or (is_narrow and not lies_in_pairs)),
        right=Blocking(right, width, even_part(right.size, capacity // block_depth, width), packs_right),
        packing=packing,
        terms=matmul.depth.size,
        depth=depth,
        block_depth=block_depth,
        fetches_blocks=fetches_blocks,
        keeps_left=keeps_left,
        epilogue_by_columns=len(left.loops) == 1 and _scattered(kernel, left) < _scattered(kernel, right),
    )


def most_rows(target: Target, vectors: int) -> int:
    """The most rows of a tile. Besides accumulators, registers hold a row of the right operand and one broadcast."""
    return min((target.registers - vectors - 1) // vectors, 12)


def tile_cycles(rows: int, vectors: int) -> float:
    """The cycles per accumulator and term, at two FMAs a cycle with a latency of 4, plus the loads."""
    return (max(rows * vectors / 2, 4) + (rows + vectors) / 4) / (rows * vectors)


def even_part(size: int, most: int, unit: int) -> int:
    """A multiple of `unit` that splits `size` into the fewest parts of up to `most`, as equal as can be."""
    units = -(-size // unit)
    return -(-units // -(-units // max(1, most // unit))) * unit


def _side(kernel: Kernel, operand: int, lanes: int) -> MatmulSide:
    """The operand as a matrix, along the loops in which only it varies. Loops that it leaves out are batch loops."""
    matmul = kernel.matmul
    assert matmul and matmul.depth
    access, other = matmul.accesses[operand], matmul.accesses[1 - operand]
    # A loop along which both are broadcast counts as the first operand's.
    own = [
        loop
        for loop, stride in enumerate(other.strides)
        if not stride and (access.strides[loop] or not operand)
    ]
    return side_along(kernel, operand, own, lanes)


def side_along(kernel: Kernel, operand: int, own: list[int], lanes: int) -> MatmulSide:
    """The longest run of those loops that one stride walks in the operand."""
    matmul = kernel.matmul
    assert matmul and matmul.depth
    access = matmul.accesses[operand]
    runs = [_run(kernel, access.strides, own, innermost, lanes) for innermost in reversed(own)]
    loops = max(runs, key=lambda run: math.prod(kernel.loops[loop] for loop in run), default=())
    size = math.prod(kernel.loops[loop] for loop in loops)
    return MatmulSide(
        access, loops, size, access.strides[loops[-1]] if loops else 0, matmul.depth.strides[operand]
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
    if tiling.epilogue_by_columns:
        return cycles + (2 + 3 * _scattered(kernel, left) + len(kernel.steps) / rows) / tiling.depth
    return cycles + (3 * _scattered(kernel, right) + len(kernel.steps) / tiling.lanes) / tiling.depth


def _scattered(kernel: Kernel, side: MatmulSide) -> int:
    """How many accesses of the epilogue would touch a cache line for each lane of a vector along `side`."""
    accesses = [access for step in kernel.steps if not step.depth for access in step.accesses]
    return sum(access.strides[loop] not in (0, 1) for access in accesses for loop in side.loops[-1:])


def _packing_cycles(blocking: Blocking) -> float:
    """The cycles to pack one element."""
    if not blocking.is_packed:
        return 0
    if blocking.side.stride == 1:
        return 0.4 if blocking.tile >= 16 else 1
    return 0.6 if blocking.side.depth_stride == 1 else 2
