"""The GEMM micro-kernel. Sizes and strides are its arguments, so a few of them serve matmuls of all shapes."""

import functools
from typing import NamedTuple

from .emitter import Index, LLVMFunction, LLVMSource
from .packing import Packing
from .pointers import Pointer
from .prefetch import Prefetcher
from .vectors import Vector, VectorVariable

K_UNROLL = 4


class PanelStrides(NamedTuple):
    """The strides that a micro-kernel is specialized on. Those that are None are left to its arguments."""

    row: int | None
    depth: int | None
    panel: int | None


@functools.cache
def multiply_tile(
    packing: Packing, rows: int, vectors: int, lanes: int, width: int, known: PanelStrides, fetches: int
) -> LLVMSource:
    """The micro-kernel `tile = start + a @ panel`, with `rows` by `vectors` accumulators in registers.

    Meanwhile it prefetches the `count` addresses listed at `prefetches`, `fetches` in each iteration of its loop.
    """
    dtype = packing.dtype
    pointers = ("a", "panel", "start", "tile", "prefetches")
    numbers = ("depth", "count", "row_stride", "depth_stride", "panel_stride")
    function = LLVMFunction(**dict.fromkeys(pointers, "ptr"), **dict.fromkeys(numbers, "i64"))
    a, panel, start, tile, prefetches = (Pointer(function, f"%{name}", dtype) for name in pointers)
    depth, count, *given = (Index(function, f"%{name}") for name in numbers)
    row_stride, depth_stride, panel_stride = (
        argument if stride is None else function.index(stride)
        for stride, argument in zip(known, given, strict=True)
    )
    cells = [row * width + vector * lanes for row in range(rows) for vector in range(vectors)]
    sums = [VectorVariable(Vector.filled(function, 0, dtype, lanes)) for _ in cells]
    a_rows = [a + row_stride * row for row in range(rows)]

    def add_term(k: Index) -> None:
        b = [(panel + k * panel_stride + vector * lanes).load(lanes) for vector in range(vectors)]
        along = k * depth_stride
        for row, a_row in enumerate(a_rows):
            factor = (a_row + along).load(1).splat(lanes)
            for total, other in zip(sums[row * vectors :], b, strict=False):
                total.set(packing.multiply_add(factor, other, total.get()))

    prefetcher, whole = Prefetcher(prefetches, count, depth // K_UNROLL, fetches), depth - depth % K_UNROLL
    with function.loop(whole, K_UNROLL) as k:
        prefetcher.advance()
        for term in range(K_UNROLL):
            add_term(k + term)
    with function.loop(depth, start=whole) as k:
        add_term(k)
    # The earlier blocks' sums come last, or a large one would swallow small terms one by one.
    for cell, total in zip(cells, sums, strict=True):
        (tile + cell).store(total.get() + (start + cell).load(lanes))
    return function.finish()
