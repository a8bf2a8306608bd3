"""The GEMM micro-kernel, and the routines that pack an operand into panels for it.

Sizes and strides are their arguments, so a few of them, compiled once, serve matmuls of all shapes. A panel is `depth`
short rows of `width` elements, one after another.
"""

import functools
from typing import NamedTuple

import numpy as np

from .emitter import Index, LLVMFunction, LLVMSource
from .pointers import Pointer
from .prefetch import Prefetcher
from .vectors import Vector, VectorVariable

K_UNROLL = 4

_COPIED_TOGETHER = 16
"""How many rows of one panel are written before the next panel's, to fill whole cache lines."""


class PanelStrides(NamedTuple):
    """The strides that a micro-kernel is specialized on. Those that are None are left to its arguments."""

    row: int | None
    depth: int | None
    panel: int | None


@functools.cache
def multiply_tile(
    dtype: np.dtype, rows: int, vectors: int, lanes: int, width: int, known: PanelStrides, fetches: int
) -> LLVMSource:
    """The micro-kernel `tile = start + a @ panel`, with `rows` by `vectors` accumulators in registers.

    Meanwhile it prefetches the `count` addresses listed at `prefetches`, `fetches` in each iteration of its loop.
    """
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
                total.set(factor.fma(other, total.get()))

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


class _Packer:
    """`panels[j // width][k][j % width] = source[k * depth_stride + j * stride]` for `j < count`, else 0."""

    def __init__(self, dtype: np.dtype) -> None:
        sizes = ("depth", "count", "depth_stride", "stride", "panel_size")
        self.function = function = LLVMFunction(source="ptr", panels="ptr", **dict.fromkeys(sizes, "i64"))
        self.source, self.panels = Pointer(function, "%source", dtype), Pointer(function, "%panels", dtype)
        self.depth, self.count, self.depth_stride, self.stride, self.panel_size = (
            Index(function, f"%{name}") for name in sizes
        )


@functools.cache
def pack_by_copying(dtype: np.dtype, width: int, lanes: int, is_dense: bool) -> LLVMSource:
    """The packing routine for a source whose `stride` is 1 if it `is_dense`, and anything otherwise."""
    packer = _Packer(dtype)
    function = packer.function
    lanes = min(lanes, 1 << (width - 1).bit_length())
    stride = 1 if is_dense else Vector.counting(function, lanes) * Vector.of_index(packer.stride, lanes)

    def copy(k: Index, panel: Index, left: Index | None) -> None:
        for first in range(0, width, lanes):
            within = Vector.first_lanes(function, width - first, lanes) if width - first < lanes else None
            mask = within if left is None else Vector.first_lanes(function, left - first, lanes)
            column = panel * width + first
            source = (
                packer.source + k * packer.depth_stride + (column if is_dense else column * packer.stride)
            )
            target = packer.panels + panel * packer.panel_size + k * width + first
            # What spills over the width is overwritten by the next row, or lies in the panel's margin.
            target.store(source.load(lanes, stride, mask))

    whole, left = packer.count // width, packer.count % width
    with function.loop(packer.depth, _COPIED_TOGETHER) as first_k:
        last_k = (first_k + _COPIED_TOGETHER).at_most(packer.depth)
        with function.loop(whole) as panel, function.loop(last_k, start=first_k) as k:
            copy(k, panel, None)
        with function.when(left >= 1), function.loop(last_k, start=first_k) as k:
            copy(k, whole, left)
    return function.finish()


@functools.cache
def pack_by_transposing(dtype: np.dtype, width: int, lanes: int) -> LLVMSource:
    """The packing routine for a source whose `depth_stride` is 1. Panels must be padded to whole squares."""
    packer = _Packer(dtype)
    function = packer.function
    whole = packer.depth - packer.depth % lanes
    with function.loop((packer.count + (width - 1)) // width * width, lanes) as first:
        # Columns past the last repeat it; their products are never used.
        columns = [
            packer.source + (first + j).at_most(packer.count - 1) * packer.stride for j in range(lanes)
        ]
        target = packer.panels + first // width * packer.panel_size + first % width

        def square(k: Index, mask: Vector | None) -> None:
            for j, row in enumerate(_transposed([(column + k).load(lanes, mask=mask) for column in columns])):
                (target + (k + j) * width).store(row)

        with function.loop(whole, lanes) as k:
            square(k, None)
        with function.when(whole < packer.depth):
            square(whole, Vector.first_lanes(function, packer.depth - whole, lanes))
    return function.finish()


def _transposed(rows: list[Vector]) -> list[Vector]:
    """In-register transpose: interleaves the upper rows with the lower, once for each bit of a row's number."""
    size, half = len(rows), len(rows) // 2
    halves = [
        [lane + side for lane in range(start, start + half) for side in (0, size)] for start in (0, half)
    ]
    for _ in range(size.bit_length() - 1):
        rows = [rows[row].shuffled(lanes, rows[row + half]) for row in range(half) for lanes in halves]
    return rows
