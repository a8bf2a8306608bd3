"""The generator of attention, whose scores exist only a block of queries at a time.

for each head:
    copy its keys and values to scratch memory
    for each block of queries:
        find the keys that the mask lets them see
        "product" steps: multiply, into a block of scores each
        the other steps: row by row, as in any softmax, leaving weights where the scores were
        "weigh" steps: multiply the weights by values, or in a gradient by keys or queries
"""

import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....ir.types import accumulator
from ..lowering.arena import CACHE_LINE
from ..lowering.kernel import Access, Instruction, Kernel
from .body import KernelFrame, LoopSpan
from .emitter import Index
from .functions import across_lanes
from .loops import LoopGenerator
from .masked_blocks import TAME, MaskedBlocks
from .matrices import Matrix, Multiplier, Tile
from .prefetch import PrefetchList, Rectangle
from .target import Target
from .tiles import pack_by_transposing
from .vectors import IndexVariable, Vector, VectorVariable

_FEW_KEYS = 256


class Rows(NamedTuple):
    """A tensor with a row for each query, or for each key."""

    access: Access
    stride: int
    """Along a row."""
    width: int
    dtype: np.dtype
    of_keys: bool


def _rows_of(step: Instruction) -> list[Rows]:
    """Of a product: the queries' operand and the keys'. Of a weighing: its result and its operand."""
    assert step.depth
    (first, second), (first_stride, second_stride) = step.accesses, step.depth.strides
    starts_with_keys = step.writes and first.strides[-1] != 0
    first_dtype = accumulator(step.dtype) if step.writes else step.dtype
    return [
        Rows(first, first_stride, step.depth.size, first_dtype, starts_with_keys),
        Rows(second, second_stride, step.depth.size, step.dtype, not starts_with_keys),
    ]


def _round_up(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit


def _tile_and_block(target: Target, dtype: np.dtype, keys: int, width: int) -> tuple[Tile, int]:
    """Small ones follow a mask closely, and large ones read the keys less often."""
    lanes, is_roomy = target.vector_bytes // dtype.itemsize, target.registers >= 32
    if keys <= _FEW_KEYS:
        return (Tile(8, 2, lanes), 32) if is_roomy else (Tile(6, 2, lanes), 24)
    return Tile(6, 4 if is_roomy and _round_up(width, 2 * lanes) % (4 * lanes) == 0 else 2, lanes), 48


class AttentionGenerator:
    def __init__(self, frame: KernelFrame, target: Target) -> None:
        self.frame, self.function, self.steps = frame, frame.function, frame.kernel.steps
        *self.batch, self.queries, self.keys = frame.kernel.loops
        self.products = {
            n: _rows_of(step) for n, step in enumerate(self.steps) if step.operation == "product"
        }
        self.weighings = {n: _rows_of(step) for n, step in enumerate(self.steps) if step.writes}
        self.dtype = next(accumulator(step.dtype) for step in self.steps if step.depth)
        width = min(step.depth.size for step in self.steps if step.depth)
        self.tile, self.block = _tile_and_block(target, self.dtype, self.keys, width)

        self.multiply = Multiplier(frame, self.tile)

        operands = [rows for pair in self.products.values() for rows in pair]
        operands += [operand for _, operand in self.weighings.values()]
        self.copies = {rows: self._room_for(rows) for rows in dict.fromkeys(operands)}
        self.sums = {number: self._room_for(result) for number, (result, _) in self.weighings.items()}
        self.panels = {number: self._panels_for(of_keys) for number, (_, of_keys) in self.products.items()}
        self.scores = self._blocks_of_scores()
        loops = (*self.batch, math.ceil(self.queries / self.block), self.block, self.keys)
        frame.kernel = Kernel(loops, 1, tuple(self._on_rows(*each) for each in enumerate(self.steps)))
        self.rows = LoopGenerator(frame, target)
        self.hidden = MaskedBlocks(self.steps, self.rows)

    def _matrix(self, rows: int, pitch: int) -> Matrix:
        return Matrix(self.frame.scratch(rows * pitch, self.dtype), pitch)

    def _room_for(self, rows: Rows) -> Matrix:
        return self._matrix(self.keys if rows.of_keys else self.block, _round_up(rows.width, self.tile.width))

    def _panels_for(self, keys: Rows) -> Matrix:
        """For their transpose, cut into tiles' widths."""
        depth = _round_up(keys.width, self.tile.lanes)
        return Matrix(
            self._matrix(_round_up(self.keys, self.tile.width), depth).start, self.tile.width, depth
        )

    def _blocks_of_scores(self) -> dict[int, Matrix]:
        """For each product and weighing. A row is stored only once it has been loaded, so they can share."""
        # A line longer than need be, or the rows of a block would crowd into a few sets of the cache.
        pitch = _round_up(self.keys, self.tile.width) + CACHE_LINE // self.dtype.itemsize
        weights = list(dict.fromkeys(self.steps[number].operands for number in self.weighings))
        blocks = [self._matrix(self.block, pitch) for _ in range(max(len(self.products), len(weights)))]
        stored = {number: blocks[weights.index(self.steps[number].operands)] for number in self.weighings}
        return dict(zip(self.products, blocks, strict=False)) | stored

    def _on_rows(self, number: int, step: Instruction) -> Instruction:
        """The step in loops that have the block before the query."""
        if step.depth:
            scores = self.scores[number]
            access = Access(self.frame.add_argument(scores.start), (0,) * (len(self.batch) + 1) + scores[1:])
            return Instruction("store" if step.writes else "load", self.dtype, step.operands, (access,))
        accesses = (
            Access(argument, (*strides[:-2], self.block * strides[-2], *strides[-2:]))
            for argument, strides in step.accesses
        )
        return step._replace(accesses=tuple(accesses))

    def generate(self) -> None:
        function, keys = self.function, self.function.index(self.keys)
        # Tiles reach past the edges, where a subnormal number that another kernel left would slow them down.
        for matrix in dict.fromkeys(self.scores.values()):
            self._clear(matrix, self.block)
        for rows, copy in self.copies.items():
            self._clear(copy, self.keys if rows.of_keys else self.block)

        with function.loop(math.prod(self.batch)) as turn:
            head = turn.digits(self.batch)
            self._wish_for((turn + 1).digits(self.batch))
            sizes = {rows: self._copy(rows, head, keys) for rows in self.copies if rows.of_keys}
            for number, (_, of_keys) in self.products.items():
                self._transpose(of_keys, self.panels[number])
            for number in self._results(of_keys=True):
                self._clear(self.sums[number], self.keys)

            with function.loop(math.ceil(self.queries / self.block)) as block:
                first = block * self.block
                count = (self.queries - first).at_most(self.block)
                sizes |= {
                    rows: self._copy(rows, [*head, first], count) for rows in self.copies if not rows.of_keys
                }
                self._weigh(count, self._make_weights([*head, block], count, sizes))
                for number in self._results(of_keys=False):
                    self._write(number, [*head, first], count)

            for number in self._results(of_keys=True):
                self._write(number, head, keys)

    def _clear(self, matrix: Matrix, rows: int) -> None:
        with self.function.loop(rows * matrix.row_stride, self.tile.lanes) as cell:
            (matrix.start + cell).store(Vector.filled(self.function, 0, self.dtype, self.tile.lanes))

    def _wish_for(self, head: list[Index]) -> None:
        """A short head has too little arithmetic to make up for waiting on its rows."""
        wishes = PrefetchList(self.frame)
        for rows in (*self.copies, *(result for result, _ in self.weighings.values())):
            if self.keys <= _FEW_KEYS:
                tensor, count = self._in_memory(rows, head), self.keys if rows.of_keys else self.queries
                wishes.share(Rectangle.of(tensor.start, (count, rows.width), tensor[1:]))
        self.multiply.prefetch(*wishes.finish())

    def _in_memory(self, rows: Rows, indices: list[Index]) -> Matrix:
        strides = rows.access.strides
        start = self.frame.pointer(rows.access, rows.dtype) + self.function.dot(indices, strides)
        return Matrix(start, strides[-1 if rows.of_keys else -2], rows.stride)

    def _results(self, of_keys: bool) -> list[int]:
        return [number for number, (result, _) in self.weighings.items() if result.of_keys == of_keys]

    def _walk(
        self, rows: Rows, indices: list[Index], count: Index, copy: Matrix
    ) -> Iterator[tuple[Matrix, Matrix, Vector | None]]:
        """Inside loops over `count` rows: each vector's place in the tensor and in its copy, and its mask."""
        function, lanes, tensor = self.function, self.tile.lanes, self._in_memory(rows, indices)
        with function.loop(count) as row:
            for column, mask in self.frame.vectors(rows.width, lanes):
                yield tensor.at(row, column), copy.at(row, column), mask

    def _copy(self, rows: Rows, indices: list[Index], count: Index) -> Vector:
        """Gives the largest magnitude among them, or NaN."""
        bits = np.dtype(f"int{8 * self.dtype.itemsize}")
        largest = VectorVariable(Vector.filled(self.function, 0, bits, self.tile.lanes))
        for source, copy, mask in self._walk(rows, indices, count, self.copies[rows]):
            vector = source.start.load(self.tile.lanes, rows.stride, mask).to(self.dtype)
            copy.start.store(vector)
            largest.set(largest.get().intrinsic("smax", abs(vector).changed("bitcast", bits)))
        return across_lanes("max", largest.get()).changed("bitcast", self.dtype)

    def _write(self, number: int, indices: list[Index], count: Index) -> None:
        """Heads that share their keys add to one gradient."""
        result = self.weighings[number][0]
        shared = [
            index for index, stride in zip(indices, result.access.strides[:-2], strict=False) if not stride
        ]
        is_later = sum(shared, self.function.index(0)) >= 1
        for target, sums, mask in self._walk(result, indices, count, self.sums[number]):
            total = VectorVariable(sums.start.load(self.tile.lanes))
            with self.function.when(is_later):
                total.set(total.get() + target.start.load(self.tile.lanes, result.stride, mask))
            target.start.store(total.get(), result.stride, mask)

    def _transpose(self, keys: Rows, panels: Matrix) -> None:
        copy, (_, _, lanes), width = self.copies[keys], self.tile, self.tile.width
        numbers = keys.width, self.keys, 1, copy.row_stride, width * panels.column_stride
        pointers = ("ptr", copy.start), ("ptr", panels.start)
        routine = pack_by_transposing(self.dtype, width, lanes)
        self.function.call(routine, "void", *pointers, *(("i64", x) for x in numbers))

    def _make_weights(self, block: list[Index], count: Index, sizes: dict[Rows, Vector]) -> LoopSpan | None:
        """Gives the keys that it has made them for, unless that is all of them."""
        function, width = self.function, self.tile.width
        if not self.hidden.may_exist:
            self._score(count, None)
            with function.loop(count) as row:
                self.rows.one_row([*block, row])
            return None
        # Twice the bound of exact arithmetic leaves room for rounding.
        bounds = {n: sizes[a] * sizes[b] * (2 * a.width) for n, (a, b) in self.products.items()}
        seen = self.hidden.seen(block, count, bounds)
        is_tame = functools.reduce(operator.and_, (size < TAME for size in sizes.values()))
        start, stop = IndexVariable(function.index(0)), IndexVariable(function.index(self.keys))
        with function.when(is_tame.any()), function.when(seen.start < seen.stop):
            start.set(seen.start - seen.start % width)
            stop.set(((seen.stop + (width - 1)) // width * width).at_most(self.keys))
        is_due = IndexVariable(function.index(1))
        with function.loop(2), function.when(is_due.get() >= 1):
            span = LoopSpan(start.get(), stop.get())
            is_due.set(0)
            self._score(count, span)
            with function.loop(count) as row:
                is_in_doubt = self.hidden.is_in_doubt(self.rows.one_row([*block, row], span))
                with function.when(is_in_doubt), function.when(span.stop - span.start < self.keys):
                    for variable, value in ((is_due, 1), (start, 0), (stop, self.keys)):
                        variable.set(value)
        return LoopSpan(start.get(), stop.get())

    def _extent(self, span: LoopSpan | None) -> tuple[Index | int, Index | int]:
        return (span.start, span.stop - span.start) if span else (0, self.keys)

    def _score(self, count: Index, span: LoopSpan | None) -> None:
        first, keys = self._extent(span)
        for number, (queries, _) in self.products.items():
            scores, panels = self.scores[number].at(0, first), self.panels[number].at(0, first)
            self.multiply(scores, self.copies[queries], panels, (count, keys, queries.width))

    def _weigh(self, count: Index, span: LoopSpan | None) -> None:
        first, keys = self._extent(span)
        for number, (result, operand) in self.weighings.items():
            sums, weights, values = self.sums[number], self.scores[number].at(0, first), self.copies[operand]
            if result.of_keys:
                self.multiply(sums.at(first), weights.transposed, values, (keys, result.width, count), True)
            else:
                self.multiply(sums, weights, values.at(first), (count, result.width, keys))
