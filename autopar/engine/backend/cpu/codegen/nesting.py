"""Tile selection for a matmul whose K is a loop nest, as in a convolution and its gradients.

Windows overlap, so packing them (im2col) would copy each element many times: the left operand is read in place.
"""

import itertools
import math
from dataclasses import dataclass

from ..lowering.kernel import Access, Kernel
from ..lowering.statements import KLoop
from .target import Target
from .tiling import Blocking, MatmulSide, Tiles, even_part, most_rows, side_along, tile_cycles

_MOST_RUNS = 384
"""The limit for an indirection table, which has the start of each run."""


@dataclass(frozen=True)
class Nesting(Tiles):
    """The tiling of a nested matmul. The first operand is the left one, read in place. The second is packed."""

    groups: int
    """How many leading batch loops have panels of their own. The others share them."""
    summed: tuple[KLoop, ...]
    bounds: dict[int, Access]
    """The bounds of those K loops that have any."""
    gathers_rows: bool
    """Whether each row of a tile has its own address and bounds. Otherwise they lie a stride apart."""
    is_depthwise: bool
    """Whether the left operand too is read in vectors, since each column has its own."""
    interleave: int
    """How many adjacent elements of the left operand one load broadcasts, with a lane for each in every column.

    That lets few columns still fill a tile. They are terms if the rows are gathered, and otherwise rows.
    """
    register_lanes: int


def choose_nesting(kernel: Kernel, target: Target) -> Nesting:
    matmul = kernel.matmul
    assert matmul and matmul.depth
    (a, b, *bounds), depth, everywhere = matmul.accesses, matmul.depth, range(len(kernel.loops))
    lanes = target.vector_bytes // matmul.dtype.itemsize
    right = side_along(
        kernel, 1, [loop for loop in everywhere if b.strides[loop] and not a.strides[loop]], lanes
    )
    shared = side_along(
        kernel, 1, [loop for loop in everywhere if b.strides[loop] and a.strides[loop] == 1], 1
    )
    is_depthwise = right.size < min(shared.size, lanes)
    right = shared if is_depthwise else right

    own = [loop for loop in everywhere if not b.strides[loop]]
    is_dense = len(depth.outer) not in depth.bounded and (depth.size == 1 or depth.strides[0] == 1)
    gathers_rows = is_dense and depth.terms // depth.size <= _MOST_RUNS
    if gathers_rows:
        size = math.prod(kernel.loops[loop] for loop in own)
        left = MatmulSide(a, tuple(own), size, a.strides[own[-1]] if own else 0, depth.strides[0])
    else:
        left = side_along(kernel, 0, [loop for loop in own if not any(x.strides[loop] for x in bounds)], 1)

    def shape(vectors: int, interleave: int) -> tuple[int, int]:
        in_a_column = 1 if gathers_rows else interleave
        rows = even_part(left.size, most_rows(target, vectors) * in_a_column, in_a_column)
        return rows, vectors * lanes // interleave

    def cycles(vectors: int, interleave: int) -> float:
        rows, width = shape(vectors, interleave)
        overflows = gathers_rows and depth.terms * width * matmul.dtype.itemsize > target.block_bytes
        each = tile_cycles(rows if gathers_rows else rows // interleave, vectors) + overflows / rows
        deinterleaving = 2 * (interleave - 1) / min(depth.terms, 256)
        return math.ceil(right.size / width) * width * (each + deinterleaving)

    neighbours = depth.size if gathers_rows else left.size * (left.stride == 1) or 1
    choices = [(vectors, 1) for vectors in (4, 3, 2, 1)] + [
        (vectors, interleave)
        for interleave, vectors in itertools.product((2, 4), (4, 2, 1))
        if neighbours % interleave == 0 and interleave < lanes and not is_depthwise
    ]
    vectors, interleave = min(choices, key=lambda choice: cycles(*choice))
    rows, width = shape(vectors, interleave)
    groups = [loop for loop in everywhere if loop not in own and loop not in right.loops]
    return Nesting(
        matmul.dtype,
        min(lanes, width),
        batch=(*groups, *(loop for loop in own if loop not in left.loops)),
        left=Blocking(left, rows, rows, is_packed=False),
        right=Blocking(right, width, width, is_packed=True),
        epilogue_by_columns=False,
        groups=len(groups),
        summed=tuple(depth.loops),
        bounds=dict(zip(depth.bounded, bounds, strict=True)),
        gathers_rows=gathers_rows,
        is_depthwise=is_depthwise,
        interleave=interleave,
        register_lanes=lanes,
    )
