"""How to cut a product that sums over a nest of loops, as a convolution and its gradients do.

Windows overlap, so packing them would copy each element many times: the left operand is read where it lies.
"""

import itertools
import math
from dataclasses import dataclass

from ..lowering.kernel import Access, Kernel
from ..lowering.statements import KLoop
from .target import Target
from .tiling import Blocking, MatmulSide, Tiles, even_part, most_rows, side_along, tile_cycles

_MOST_RUNS = 384
"""For a table with the start of each."""


@dataclass(frozen=True)
class Nesting(Tiles):
    """The first operand is the left one, and is read where it lies. The second is packed into panels."""

    groups: int
    """The first so many loops of the batch have panels of their own. The others share them."""
    summed: tuple[KLoop, ...]
    bounds: dict[int, Access]
    """For some of the summed loops."""
    gathers_rows: bool
    """Whether each row of a tile has its own address and bounds. Otherwise they lie a stride apart."""
    is_depthwise: bool
    """Whether the left operand too is read in vectors, since each column has its own."""
    abreast: int
    """How many neighbouring elements of the left operand one load broadcasts, each column having a lane for
    each. So few columns still fill a tile. They are terms if the rows are gathered, and otherwise rows."""
    register_lanes: int


def choose_nesting(kernel: Kernel, target: Target) -> Nesting:
    product = kernel.product
    assert product and product.depth
    (a, b, *bounds), depth, everywhere = product.accesses, product.depth, range(len(kernel.loops))
    lanes = target.vector_bytes // product.dtype.itemsize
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

    def shape(vectors: int, abreast: int) -> tuple[int, int]:
        in_a_column = 1 if gathers_rows else abreast
        rows = even_part(left.size, most_rows(target, vectors) * in_a_column, in_a_column)
        return rows, vectors * lanes // abreast

    def cycles(vectors: int, abreast: int) -> float:
        rows, width = shape(vectors, abreast)
        overflows = gathers_rows and depth.terms * width * product.dtype.itemsize > target.block_bytes
        each = tile_cycles(rows if gathers_rows else rows // abreast, vectors) + overflows / rows
        untangling = 2 * (abreast - 1) / min(depth.terms, 256)
        return math.ceil(right.size / width) * width * (each + untangling)

    neighbours = depth.size if gathers_rows else left.size * (left.stride == 1) or 1
    choices = [(vectors, 1) for vectors in (4, 3, 2, 1)] + [
        (vectors, abreast)
        for abreast, vectors in itertools.product((2, 4), (4, 2, 1))
        if neighbours % abreast == 0 and abreast < lanes and not is_depthwise
    ]
    vectors, abreast = min(choices, key=lambda choice: cycles(*choice))
    rows, width = shape(vectors, abreast)
    groups = [loop for loop in everywhere if loop not in own and loop not in right.loops]
    return Nesting(
        product.dtype,
        min(lanes, width),
        batch=(*groups, *(loop for loop in own if loop not in left.loops)),
        left=Blocking(left, rows, rows, is_packed=False),
        right=Blocking(right, width, width, is_packed=True),
        finishes_by_columns=False,
        groups=len(groups),
        summed=tuple(depth.loops),
        bounds=dict(zip(depth.bounded, bounds, strict=True)),
        gathers_rows=gathers_rows,
        is_depthwise=is_depthwise,
        abreast=abreast,
        register_lanes=lanes,
    )
