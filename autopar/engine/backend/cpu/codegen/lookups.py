"""Gathers of single elements that lie close together, by permutes. The gather instruction is many times slower."""

import numpy as np

from .emitter import Index
from .functions import across_lanes
from .pointers import Pointer
from .vectors import Vector, VectorVariable, element_type

_UINT32 = np.dtype(np.uint32)

_WINDOW = 32
"""How many neighbouring elements are loaded, to be permuted in registers."""


def can_look_up(dtype: np.dtype, size: int, lanes: int) -> bool:
    return dtype.itemsize == _UINT32.itemsize and 8 <= lanes <= _WINDOW and size < 1 << 31


def look_up(table: Pointer, size: int, indices: Vector, inside: Vector) -> Vector:
    """`table[indices]`, or 0 in the lanes that aren't `inside`. Indices that lie close, as in resizing, are fast."""
    function, narrow = table.function, indices.to(_UINT32)
    if size <= _WINDOW:
        found = _permuted(table, size, narrow)
        return found.replaced(inside ^ 1, 0)
    result = VectorVariable(Vector.filled(function, 0, table.dtype, indices.lanes))
    with function.when(inside.any()):
        first = across_lanes("min", narrow.replaced(inside ^ 1, size)).intrinsic("umin", size - _WINDOW)
        within = narrow - first.splat(narrow.lanes)
        window = table + Index(function, first.to(indices.dtype).lane(0))
        result.set(_permuted(window, _WINDOW, within).replaced(inside ^ 1, 0))
        with function.when((inside & (within >= _WINDOW)).any()):
            result.set(table.load(indices.lanes, indices, inside))
    return result.get()


def _permuted(window: Pointer, size: int, indices: Vector) -> Vector:
    function, lanes = window.function, indices.lanes
    picks = list(map((indices & lanes - 1).lane, range(lanes)))
    found = Vector.filled(function, 0, window.dtype, lanes)
    for start in range(0, size, lanes):
        mask = Vector.first_lanes(function, size - start, lanes) if size - start < lanes else None
        part = permuted = (window + start).load(lanes, mask=mask)
        for lane, pick in enumerate(picks):  # LLVM makes one instruction of these.
            element = function.let(f"extractelement {part}, i32 {pick}")
            permuted = part.let(f"insertelement {permuted}, {element_type(part.dtype)} {element}, i32 {lane}")
        found = found.replaced(indices >= start, permuted)
    return found
