"""The generator of elementwise kernels whose tensors disagree on which loop is contiguous, as in a transpose.

Gathering a vector would touch a cache line for each lane. So the two loops are walked in square tiles, and the tensors
that lie across the vectors pass through a transposed copy of their tile.
"""

import functools
from collections import Counter

import numpy as np

from ....ir.types import BOOL
from ..lowering.kernel import Access, Instruction, Kernel
from .body import KernelFrame, Point
from .emitter import Index, LLVMFunction, LLVMSource
from .pointers import BYTE, Pointer
from .target import Target
from .vectors import Vector

_SMALLEST_TILE = 8
_TILES_AHEAD = 4


def _lies_across(step: Instruction, loop: int) -> bool:
    if step.operation not in ("load", "store"):
        return False
    strides = step.accesses[0].strides
    return strides[loop] == 1 and abs(strides[-1]) >= _SMALLEST_TILE


def crossing_loop(kernel: Kernel) -> int | None:
    """The outer loop along which most of the strided tensors are contiguous, if tiles would help."""
    if kernel.loops[-1] < _SMALLEST_TILE or any(step.combine or step.table for step in kernel.steps):
        return None
    long = [loop for loop, size in enumerate(kernel.loops[:-1]) if size >= _SMALLEST_TILE]
    votes = Counter(loop for step in kernel.steps for loop in long if _lies_across(step, loop))
    return max(votes, key=votes.__getitem__, default=None)


def generate_in_tiles(frame: KernelFrame, target: Target, crossing: int) -> None:
    function, steps = frame.function, frame.kernel.steps
    outer, (rows, columns) = (
        list(frame.kernel.loops[:-1]),
        (frame.kernel.loops[each] for each in (crossing, -1)),
    )
    outer[crossing] = 1
    side = min(target.vector_bytes // 4, 1 << min(rows, columns).bit_length() - 1)
    tiles = {
        number: frame.scratch(side * side, step.dtype)
        for number, step in enumerate(steps)
        if _lies_across(step, crossing)
    }
    with function.loops(outer) as indices, function.loop(rows, side) as top:
        height = (rows - top).at_most(side)

        def offset(row: Index, column: Index, access: Access) -> Index:
            return function.dot([*indices[:crossing], row, *indices[crossing + 1 :], column], access.strides)

        def transpose(number: int, left: Index, width: int) -> None:
            step = steps[number]
            (access,) = step.accesses
            tensor = (
                ("ptr", frame.pointer(access, step.dtype) + offset(top, left, access)),
                ("i64", access.strides[-1]),
            )
            tile, sizes = (("ptr", tiles[number]), ("i64", side)), (("i64", height), ("i64", width))
            arguments = (*tile, *tensor, *sizes) if step.writes else (*tensor, *tile, *sizes[::-1])
            function.call(_transpose(step.dtype, side), "void", *arguments)

        for left, mask in frame.vectors(columns, side):
            width = columns % side if mask else side
            loaded = [number for number in tiles if not steps[number].writes]
            for number in loaded:
                transpose(number, left, width)
            with function.loop(height) as row:
                point = Point(frame, functools.partial(offset, top + row, left), -1, side, mask)
                point.values.update({number: (tiles[number] + row * side).load(side) for number in loaded})
                point.compute(number for number, step in enumerate(steps) if not step.writes)
                for number, step in enumerate(steps):
                    if step.writes and number in tiles:
                        (tiles[number] + row * side).store(point.wide(step.operands[0]))
                    elif step.writes:
                        point.write(step)
            for number in sorted(tiles.keys() - loaded):
                transpose(number, left, width)


@functools.cache
def _transpose(dtype: np.dtype, side: int) -> LLVMSource:
    """The routine `target[j, i] = source[i, j]`, for at most `side` rows and columns."""
    function = LLVMFunction(
        source="ptr", source_stride="i64", target="ptr", target_stride="i64", rows="i64", columns="i64"
    )
    source, target = (
        Pointer(function, name, BYTE if dtype == BOOL else dtype) for name in ("%source", "%target")
    )
    reading, writing, rows, columns = (
        Index(function, f"%{name}") for name in ("source_stride", "target_stride", "rows", "columns")
    )
    with function.when(rows.at_most(columns) >= side):
        for j, vector in enumerate(transposed([(source + reading * i).load(side) for i in range(side)])):
            (target + writing * j).store(vector)
            # The hardware follows too few streams to fetch the next tiles of either side.
            for row in (source + reading * j, target + writing * j):
                (row + _TILES_AHEAD * side).prefetch()
    with function.when(rows.at_most(columns) < side), function.loop(rows) as y, function.loop(columns) as x:
        (target + x * writing + y).store((source + y * reading + x).load(1))
    return function.finish()


def transposed(rows: list[Vector]) -> list[Vector]:
    """In-register transpose: interleaves the upper rows with the lower, once for each bit of a row's number."""
    size, half = len(rows), len(rows) // 2
    halves = [
        [lane + side for lane in range(start, start + half) for side in (0, size)] for start in (0, half)
    ]
    for _ in range(size.bit_length() - 1):
        rows = [rows[row].shuffled(lanes, rows[row + half]) for row in range(half) for lanes in halves]
    return rows
