"""Packing a matmul's operand into panels, which also converts a 16-bit one.

A panel is `depth` short rows of `width` words, one after another. A word is as wide as the sums. It holds one term of
the K loop, or a pair of bfloat16 terms if the CPU multiplies those.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....ir.types import INT32
from .emitter import Index, LLVMFunction, LLVMSource
from .pointers import Pointer
from .transposes import transposed
from .vectors import Vector

_COPIED_TOGETHER = 16
"""How many rows of one panel are written before the next panel's, to fill whole cache lines."""


class Packing(NamedTuple):
    """How the operands' elements become words."""

    stored: np.dtype
    dtype: np.dtype
    """The dtype of the sums, and the one in which words are moved."""
    terms: int = 1
    """The terms in a word."""

    def multiply_add(self, a: Vector, b: Vector, total: Vector) -> Vector:
        if self.terms == 1:
            return a.fma(b, total)
        function, pairs = total.function, f"<{2 * total.lanes} x bfloat>"
        factors = [(pairs, function.let(f"bitcast {x} to {pairs}")) for x in (a, b)]
        name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.lanes}"
        result = function.call(name, total.type, (total.type, total.name), *factors)
        return Vector(function, result, total.dtype, total.lanes)

    def along(self, source: Pointer, lanes: int, count: Index | None = None) -> Vector:
        """The words of adjacent terms. If `count` terms are left, the rest are 0."""
        mask = None if count is None else Vector.first_lanes(source.function, count, lanes * self.terms)
        terms = source.load(lanes * self.terms, mask=mask)
        if self.terms == 1:
            return terms.to(self.dtype)
        return Vector(
            source.function, terms.let(f"bitcast {terms} to <{lanes} x float>").name, self.dtype, lanes
        )

    def joined(self, terms: list[Vector]) -> Vector:
        """The words of `self.terms` vectors, one of each term."""
        if self.terms == 1:
            return terms[0].to(self.dtype)
        low, high = (term.changed("zext", INT32) for term in terms)
        return (low | (high << 16)).changed("bitcast", self.dtype)


class _Packer:
    """A routine that packs `source[k * depth_stride + j * stride]`, for `j < count` and the terms `k < depth`."""

    def __init__(self, packing: Packing) -> None:
        sizes = ("depth", "count", "depth_stride", "stride", "panel_size")
        self.function = function = LLVMFunction(source="ptr", panels="ptr", **dict.fromkeys(sizes, "i64"))
        self.source = Pointer(function, "%source", packing.stored)
        self.panels = Pointer(function, "%panels", packing.dtype)
        self.depth, self.count, self.depth_stride, self.stride, self.panel_size = (
            Index(function, f"%{name}") for name in sizes
        )
        self._terms = packing.terms

    def each_vector(self, lanes: int) -> Iterator[tuple[Index, Index | None]]:
        """Emit a vector loop along K. Yields each vector's first word and, for a partial one, the terms left."""
        whole = self.depth // (lanes * self._terms) * lanes
        with self.function.loop(whole, lanes) as word:
            yield word, None
        with self.function.when(whole * self._terms < self.depth):
            yield whole, self.depth - whole * self._terms


@functools.cache
def pack_by_copying(packing: Packing, width: int, lanes: int, is_dense: bool) -> LLVMSource:
    """The packing routine for a source whose `stride` is 1 if it `is_dense`, and anything otherwise."""
    packer = _Packer(packing)
    function, terms = packer.function, packing.terms
    lanes = min(lanes, 1 << (width - 1).bit_length())
    stride = 1 if is_dense else Vector.counting(function, lanes) * Vector.of_index(packer.stride, lanes)

    def copy(word: Index, panel: Index, left: Index | None, count: int = terms) -> None:
        for first in range(0, width, lanes):
            within = Vector.first_lanes(function, width - first, lanes) if width - first < lanes else None
            mask = within if left is None else Vector.first_lanes(function, left - first, lanes)
            column = panel * width + first
            source = packer.source + (column if is_dense else column * packer.stride)
            rows = [
                (source + (word * terms + term) * packer.depth_stride).load(lanes, stride, mask)
                for term in range(count)
            ]
            zeros = [rows[0].like(0)] * (terms - count)
            # What spills over the width is overwritten by the next row, or lies in the panel's margin.
            target = packer.panels + panel * packer.panel_size + word * width + first
            target.store(packing.joined(rows + zeros))

    whole, left, words = packer.count // width, packer.count % width, packer.depth // terms
    with function.loop(words, _COPIED_TOGETHER) as first_word:
        last_word = (first_word + _COPIED_TOGETHER).at_most(words)
        with function.loop(whole) as panel, function.loop(last_word, start=first_word) as word:
            copy(word, panel, None)
        with function.when(left >= 1), function.loop(last_word, start=first_word) as word:
            copy(word, whole, left)
    if terms > 1:
        with function.when(packer.depth % terms >= 1), function.loop(packer.count, width) as column:
            copy(words, column // width, (packer.count - column).at_most(width), count=1)
    return function.finish()


@functools.cache
def pack_by_transposing(packing: Packing, width: int, lanes: int) -> LLVMSource:
    """The packing routine for a source whose `depth_stride` is 1. Panels must be padded to whole squares."""
    packer = _Packer(packing)
    with packer.function.loop((packer.count + (width - 1)) // width * width, lanes) as first:
        # Columns past the last repeat it; their products are never used.
        columns = [
            packer.source + (first + j).at_most(packer.count - 1) * packer.stride for j in range(lanes)
        ]
        target = packer.panels + first // width * packer.panel_size + first % width
        for word, left in packer.each_vector(lanes):
            square = [packing.along(column + word * packing.terms, lanes, left) for column in columns]
            for j, row in enumerate(transposed(square)):
                (target + (word + j) * width).store(row)
    return packer.function.finish()


@functools.cache
def pack_rows(packing: Packing, lanes: int) -> LLVMSource:
    """The routine that only converts a source whose `depth_stride` is 1: into rows that lie `panel_size` apart."""
    packer = _Packer(packing)
    with packer.function.loop(packer.count) as row:
        source, target = packer.source + row * packer.stride, packer.panels + row * packer.panel_size
        for word, left in packer.each_vector(lanes):
            (target + word).store(packing.along(source + word * packing.terms, lanes, left))
    return packer.function.finish()
