"""The flash attention generator, whose scores exist only one block of queries at a time.

As in FlashAttention (Dao et al., 2022) the score matrix is never stored, and the backward pass recomputes it. A
block holds whole rows of scores, so it needs no online softmax.

for each head:
    copy its keys and values to scratch memory
    for each block of queries:
        find the keys that the mask leaves visible
        "matmul" steps: Q·Kᵀ, into a block of scores each
        the other steps: row by row, as in any softmax, leaving the probabilities P where the scores were
        "pv_matmul" steps: P·V, or in the backward pass the same with keys or queries for V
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
from .masked_blocks import SAFE_MAGNITUDE, MaskedBlocks
from .matrices import Matrix, Multiplier, Tile
from .packing import Packing, pack_by_transposing
from .prefetch import PrefetchList, Rectangle
from .target import Target
from .vectors import IndexVariable, Vector, VectorVariable

_FEW_KEYS = 256


class Rows(NamedTuple):
    """A tensor with a row for each query, or for each key."""

    access: Access
    stride: int
    """The stride along a row."""
    width: int
    dtype: np.dtype
    of_keys: bool


def _rows_of(step: Instruction) -> list[Rows]:
    """A step's two tensors: the queries' and the keys' of a matmul, or the result and the operand of a P·V."""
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
    """The register tile and the query block size. Small ones follow a mask closely; large ones reread keys less."""
    lanes, has_32_registers = target.vector_bytes // dtype.itemsize, target.registers >= 32
    if keys <= _FEW_KEYS:
        return (Tile(8, 2, lanes), 32) if has_32_registers else (Tile(6, 2, lanes), 24)
    return Tile(6, 4 if has_32_registers and _round_up(width, 2 * lanes) % (4 * lanes) == 0 else 2, lanes), 48


class AttentionGenerator:
    def __init__(self, frame: KernelFrame, target: Target) -> None:
        self.frame, self.function, self.steps = frame, frame.function, frame.kernel.steps
        *self.batch, self.queries, self.keys = frame.kernel.loops
        self.matmuls, self.pv_matmuls = (
            {number: _rows_of(step) for number, step in enumerate(self.steps) if step.operation == kind}
            for kind in ("matmul", "pv_matmul")
        )
        self.dtype = next(accumulator(step.dtype) for step in self.steps if step.depth)
        width = min(step.depth.size for step in self.steps if step.depth)
        self.tile, self.block = _tile_and_block(target, self.dtype, self.keys, width)

        self.multiply = Multiplier(frame, self.tile)

        operands = [rows for pair in self.matmuls.values() for rows in pair]
        operands += [operand for _, operand in self.pv_matmuls.values()]
        self.copies = {rows: self._scratch_for(rows) for rows in dict.fromkeys(operands)}
        self.sums = {number: self._scratch_for(result) for number, (result, _) in self.pv_matmuls.items()}
        self.panels = {number: self._panels_for(of_keys) for number, (_, of_keys) in self.matmuls.items()}
        self.scores = self._blocks_of_scores()
        loops = (*self.batch, math.ceil(self.queries / self.block), self.block, self.keys)
        frame.kernel = Kernel(loops, 1, tuple(self._on_rows(*each) for each in enumerate(self.steps)))
        self.rows = LoopGenerator(frame, target)
        self.masked = MaskedBlocks(self.steps, self.rows)

    def _matrix(self, rows: int, pitch: int) -> Matrix:
        return Matrix(self.frame.scratch(rows * pitch, self.dtype), pitch)

    def _scratch_for(self, rows: Rows) -> Matrix:
        return self._matrix(self.keys if rows.of_keys else self.block, _round_up(rows.width, self.tile.width))

    def _panels_for(self, keys: Rows) -> Matrix:
        """Scratch for the keys' transpose, packed into panels of a tile's width."""
        depth = _round_up(keys.width, self.tile.lanes)
        return Matrix(
            self._matrix(_round_up(self.keys, self.tile.width), depth).start, self.tile.width, depth
        )

    def _blocks_of_scores(self) -> dict[int, Matrix]:
        """The score block of each matmul and P·V. A row is stored only after it is loaded, so they can share."""
        # Padded by a cache line, or the rows of a block would conflict in a few cache sets.
        pitch = _round_up(self.keys, self.tile.width) + CACHE_LINE // self.dtype.itemsize
        weights = list(dict.fromkeys(self.steps[number].operands for number in self.pv_matmuls))
        blocks = [self._matrix(self.block, pitch) for _ in range(max(len(self.matmuls), len(weights)))]
        stored = {number: blocks[weights.index(self.steps[number].operands)] for number in self.pv_matmuls}
        return dict(zip(self.matmuls, blocks, strict=False)) | stored

    def _on_rows(self, number: int, step: Instruction) -> Instruction:
        """The step, rewritten for a loop nest that has the block before the query."""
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

        with function.loop(math.prod(self.batch)) as iteration:
            head = iteration.digits(self.batch)
            self._prefetch_head((iteration + 1).digits(self.batch))
            sizes = {rows: self._copy(rows, head, keys) for rows in self.copies if rows.of_keys}
            for number, (_, of_keys) in self.matmuls.items():
                self._transpose(of_keys, self.panels[number])
            for number in self._results(of_keys=True):
                self._clear(self.sums[number], self.keys)

            with function.loop(math.ceil(self.queries / self.block)) as block:
                first = block * self.block
                count = (self.queries - first).at_most(self.block)
                sizes |= {
                    rows: self._copy(rows, [*head, first], count) for rows in self.copies if not rows.of_keys
                }
                self._multiply_pv(count, self._make_weights([*head, block], count, sizes))
                for number in self._results(of_keys=False):
                    self._write(number, [*head, first], count)

            for number in self._results(of_keys=True):
                self._write(number, head, keys)

    def _clear(self, matrix: Matrix, rows: int) -> None:
        with self.function.loop(rows * matrix.row_stride, self.tile.lanes) as cell:
            (matrix.start + cell).store(Vector.filled(self.function, 0, self.dtype, self.tile.lanes))

    def _prefetch_head(self, head: list[Index]) -> None:
        """Prefetch a head's rows if it is short, and so has too little arithmetic to hide their latency."""
        prefetches = PrefetchList(self.frame)
        for rows in (*self.copies, *(result for result, _ in self.pv_matmuls.values())):
            if self.keys <= _FEW_KEYS:
                tensor, count = self._in_memory(rows, head), self.keys if rows.of_keys else self.queries
                prefetches.share(Rectangle.of(tensor.start, (count, rows.width), tensor[1:]))
        self.multiply.prefetch(*prefetches.finish())

    def _in_memory(self, rows: Rows, indices: list[Index]) -> Matrix:
        strides = rows.access.strides
        start = self.frame.pointer(rows.access, rows.dtype) + self.function.dot(indices, strides)
        return Matrix(start, strides[-1 if rows.of_keys else -2], rows.stride)

    def _results(self, of_keys: bool) -> list[int]:
        return [number for number, (result, _) in self.pv_matmuls.items() if result.of_keys == of_keys]

    def _walk(
        self, rows: Rows, indices: list[Index], count: Index, copy: Matrix
    ) -> Iterator[tuple[Matrix, Matrix, Vector | None]]:
        """Emit loops over `count` rows. Yields each vector's position in the tensor and in its copy, and its mask."""
        function, lanes, tensor = self.function, self.tile.lanes, self._in_memory(rows, indices)
        with function.loop(count) as row:
            for column, mask in self.frame.vectors(rows.width, lanes):
                yield tensor.at(row, column), copy.at(row, column), mask

    def _copy(self, rows: Rows, indices: list[Index], count: Index) -> Vector:
        """Copy rows to scratch memory. Returns their largest magnitude, or NaN."""
        bits = np.dtype(f"int{8 * self.dtype.itemsize}")
        largest = VectorVariable(Vector.filled(self.function, 0, bits, self.tile.lanes))
        for source, copy, mask in self._walk(rows, indices, count, self.copies[rows]):
            vector = source.start.load(self.tile.lanes, rows.stride, mask).to(self.dtype)
            copy.start.store(vector)
            largest.set(largest.get().intrinsic("smax", abs(vector).changed("bitcast", bits)))
        return across_lanes("max", largest.get()).changed("bitcast", self.dtype)

    def _write(self, number: int, indices: list[Index], count: Index) -> None:
        """Store a result's rows. Heads that share their keys (grouped-query attention) add to one gradient."""
        result = self.pv_matmuls[number][0]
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
        routine = pack_by_transposing(Packing(self.dtype, self.dtype), width, lanes)
        self.function.call(routine, "void", *pointers, *(("i64", x) for x in numbers))

    def _make_weights(self, block: list[Index], count: Index, sizes: dict[Rows, Vector]) -> LoopSpan | None:
        """Compute a block's softmax weights. Returns the span of keys that they cover, or None for all."""
        function, width = self.function, self.tile.width
        if not self.masked.may_exist:
            self._multiply_qk(count, None)
            with function.loop(count) as row:
                self.rows.one_row([*block, row])
            return None
        # Twice the bound of exact arithmetic leaves room for rounding.
        bounds = {n: sizes[a] * sizes[b] * (2 * a.width) for n, (a, b) in self.matmuls.items()}
        seen = self.masked.seen(block, count, bounds)
        is_bounded = functools.reduce(operator.and_, (size < SAFE_MAGNITUDE for size in sizes.values()))
        start, stop = IndexVariable(function.index(0)), IndexVariable(function.index(self.keys))
        with function.when(is_bounded.any()), function.when(seen.start < seen.stop):
            start.set(seen.start - seen.start % width)
            stop.set(((seen.stop + (width - 1)) // width * width).at_most(self.keys))
        is_due = IndexVariable(function.index(1))
        with function.loop(2), function.when(is_due.get() >= 1):
            span = LoopSpan(start.get(), stop.get())
            is_due.set(0)
            self._multiply_qk(count, span)
            with function.loop(count) as row:
                is_in_doubt = self.masked.is_in_doubt(self.rows.one_row([*block, row], span))
                with function.when(is_in_doubt), function.when(span.stop - span.start < self.keys):
                    for variable, value in ((is_due, 1), (start, 0), (stop, self.keys)):
                        variable.set(value)
        return LoopSpan(start.get(), stop.get())

    def _extent(self, span: LoopSpan | None) -> tuple[Index | int, Index | int]:
        return (span.start, span.stop - span.start) if span else (0, self.keys)

    def _multiply_qk(self, count: Index, span: LoopSpan | None) -> None:
        first, keys = self._extent(span)
        for number, (queries, _) in self.matmuls.items():
            scores, panels = self.scores[number].at(0, first), self.panels[number].at(0, first)
            self.multiply(scores, self.copies[queries], panels, (count, keys, queries.width))

    def _multiply_pv(self, count: Index, span: LoopSpan | None) -> None:
        first, keys = self._extent(span)
        for number, (result, operand) in self.pv_matmuls.items():
            sums, weights, values = self.sums[number], self.scores[number].at(0, first), self.copies[operand]
            if result.of_keys:
                self.multiply(sums.at(first), weights.transposed, values, (keys, result.width, count), True)
            else:
                self.multiply(sums, weights, values.at(first), (count, result.width, keys))
