"""How to cut a product into blocks that fit the cache and tiles that fit the registers."""

import itertools
import math
from dataclasses import dataclass

from ..lowering.kernel import Access, Kernel
from ..lowering.views import Strides
from .target import Target

_DEEPEST_BLOCK = 512
"""Unless the right operand is so narrow that more of it fits."""


@dataclass(frozen=True)
class Side:
    """An operand as a matrix: the kernel's loops along which only it varies, by the summed loop."""

    access: Access
    loops: tuple[int, ...]
    size: int
    stride: int
    depth_stride: int


@dataclass(frozen=True)
class Tiling:
    """Elements of `left` are broadcast against vectors of `right`. Either operand may play either part."""

    left: Side
    right: Side
    depth: int
    lanes: int
    rows: int
    vectors: int
    """A tile is `rows` by `vectors`."""
    block_depth: int
    block_width: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def packs_left(self) -> bool:
        """Read in place, a transposed operand would use a few bytes of each cache line."""
        return abs(self.left.depth_stride) > 1


def choose_tiling(kernel: Kernel, target: Target) -> Tiling:
    choices = [
        _tiling(kernel, target, left, vectors) for left, vectors in itertools.product((0, 1), (4, 3, 2, 1))
    ]
    return min(choices, key=lambda tiling: _cycles(kernel, tiling))


def _tiling(kernel: Kernel, target: Target, left_operand: int, vectors: int) -> Tiling:
    product = kernel.product
    assert product and product.depth
    lanes, depth = target.vector_bytes // product.dtype.itemsize, product.depth.size
    left, right = _side(kernel, left_operand, 1), _side(kernel, 1 - left_operand, lanes)
    # Besides the sums, registers hold a row of the right operand and an element of the left.
    rows = min((target.registers - vectors - 2) // vectors, 12, left.size)
    width, room = vectors * lanes, target.block_bytes // product.dtype.itemsize
    block_depth = _even_part(depth, max(_DEEPEST_BLOCK, room // max(right.size, width)), lanes)
    block_width = _even_part(right.size, max(width, room // block_depth), width)
    return Tiling(left, right, depth, lanes, rows, vectors, block_depth, block_width)


def _even_part(size: int, most: int, unit: int) -> int:
    """A multiple of `unit` that cuts `size` into the fewest parts of up to `most`, as equal as can be."""
    units = -(-size // unit)
    return -(-units // -(-units // max(1, most // unit))) * unit


def _side(kernel: Kernel, operand: int, lanes: int) -> Side:
    """The longest run of the operand's own loops that one stride walks. The others count as a batch."""
    product = kernel.product
    assert product and product.depth
    access, other = product.accesses[operand], product.accesses[1 - operand]
    own = [loop for loop, stride in enumerate(other.strides) if stride == 0]
    runs = [_run(kernel, access.strides, own, innermost, lanes) for innermost in reversed(own)]
    loops = max(runs, key=lambda run: math.prod(kernel.loops[loop] for loop in run), default=())
    size = math.prod(kernel.loops[loop] for loop in loops)
    return Side(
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
    left, right, rows, vectors = tiling.left, tiling.right, tiling.rows, tiling.vectors
    padding = math.ceil(right.size / tiling.width) * tiling.width / right.size
    # Two multiply-adds a cycle, each 4 cycles long; and the loads are not quite free.
    turn = max(rows * vectors / 2, 4) + (rows + 2 * vectors) / 8
    cycles = padding * turn / (rows * tiling.width)
    cycles += _packing_cycles(right, tiling.width) / left.size
    if tiling.packs_left:
        cycles += _packing_cycles(left, rows) / min(right.size, tiling.block_width)
    if right.loops:
        accesses = [access for step in kernel.steps if not step.depth for access in step.accesses]
        scattered = sum(access.strides[right.loops[-1]] not in (0, 1) for access in accesses)
        cycles += 3 * scattered / tiling.depth
    return cycles


def _packing_cycles(side: Side, width: int) -> float:
    """For each element."""
    return 0.3 + 1 / width if side.stride == 1 else 0.6 if side.depth_stride == 1 else 2
