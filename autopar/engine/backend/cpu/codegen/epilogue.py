"""The fused epilogue of every GEMM generator: a kernel's other steps, run on each finished output tile."""

import functools
from collections.abc import Container, Iterator

from ....ir.types import FLOAT32
from ..lowering.kernel import Access, Instruction
from ..lowering.views import merge_axes
from .body import KernelFrame, Point
from .emitter import Index
from .pointers import Pointer
from .prefetch import PrefetchList, Rectangle
from .tiling import MatmulSide, Tiles
from .vectors import Vector, VectorVariable


class Epilogue:
    def __init__(self, frame: KernelFrame, tiling: Tiles) -> None:
        self.frame, self.function, self.kernel, self.tiling = frame, frame.function, frame.kernel, tiling
        self.steps = frame.kernel.steps
        self.left, self.right = tiling.left.side, tiling.right.side
        self.rows, self.width = tiling.left.tile, tiling.right.tile

    def run_epilogue(self, tile: Pointer, batch: list[Index], row: Index, column: Index) -> None:
        """Run the epilogue on a tile, in vectors that lie along its rows or down its columns."""
        function, tiling = self.function, self.tiling
        rows = (self.left.size - row).at_most(self.rows)

        def point_at(i: Index, j: Index, side: MatmulSide, lanes: int, mask: Vector | None) -> Point:
            offset = functools.partial(self.offset_of, batch, row + i, column + j)
            # A side without loops is a single lane, which no loop has to tell from the next.
            return Point(self.frame, offset, *((side.loops[-1], lanes, mask) if side.loops else (0, 1)))

        if tiling.epilogue_by_columns:
            lanes = 1 << (self.rows - 1).bit_length()
            inside = Vector.first_lanes(function, rows, lanes)
            with function.loop((self.right.size - column).at_most(self.width)) as j:
                point = point_at(function.index(0), j, self.left, lanes, inside)
                self.run_steps(point, (tile + j).load(lanes, self.width, inside))
            return

        def run(i: Index, j: Index, mask: Vector | None) -> Point:
            point = point_at(i, j, self.right, tiling.lanes, mask)
            self.run_steps(point, (tile + i * self.width + j).load(point.lanes), deferred=sums)
            return point

        sums = self._column_sums()
        if not sums:
            with function.loop(rows) as i:
                for j, mask in self._each_vector(column):
                    run(i, j, mask)
            return
        for j, mask in self._each_vector(column):
            top = point_at(function.index(0), j, self.right, tiling.lanes, mask)
            totals = {
                step: VectorVariable(Vector.filled(function, 0, self.steps[terms].dtype, top.lanes))
                for step, terms in sums.items()
            }
            with function.loop(rows) as i:
                point = run(i, j, mask)
                for step, total in totals.items():
                    total.set(total.get() + point.wide(sums[step]))
            for step, total in totals.items():
                top.values[step.operands[0]] = total.get().to(step.dtype)
                top.write(step)

    def _each_vector(self, column: Index) -> Iterator[tuple[Index, Vector | None]]:
        """Emit a vector loop across the tile. Yields each vector's start and tail mask."""
        function, lanes = self.function, self.tiling.lanes
        spare = self.right.size % lanes
        whole = (self.right.size - spare) - column
        with function.loop(whole.at_most(self.width), lanes) as j:
            yield j, None
        if spare:
            with function.when(whole < self.width):
                yield whole, Vector.first_lanes(function, spare, lanes)

    def run_steps(self, point: Point, matmul: Vector, deferred: Container[Instruction] = ()) -> None:
        point.values[next(number for number, step in enumerate(self.steps) if step.depth)] = matmul
        point.compute(number for number, step in enumerate(self.steps) if not step.writes)
        for step in self.steps:
            if step.writes and step not in deferred:
                point.write(step)

    def _column_sums(self) -> dict[Instruction, int]:
        """The accumulations that sum a whole column into one element, each with the step that computes its terms.

        A tile's few rows are added in registers first, and before any upcast that only the sum needs.
        """
        found = {}
        for step in self.steps:
            is_sum = step.writes and step.combine == "sum" and step.dtype.kind == "f" and not step.table
            if is_sum and not any(step.accesses[0].strides[loop] for loop in self.left.loops):
                source = self.steps[terms := step.operands[0]]
                widens = source.operation == "convert" and self.steps[source.operands[0]].dtype == FLOAT32
                is_shared = sum(terms in other.operands for other in self.steps) > 1
                found[step] = source.operands[0] if widens and not is_shared else terms
        return found

    def streams(self) -> list[tuple[Access, Pointer]]:
        """The distinct loads and stores of the epilogue."""
        steps = [step for step in self.steps if step.operation in ("load", "store") and not step.table]
        distinct = dict.fromkeys((step.accesses[0], step.dtype) for step in steps)
        return [(access, self.frame.pointer(access, dtype)) for access, dtype in distinct]

    def each_height(self, row: Index) -> Iterator[int]:
        """Emit a branch for each height that the tile in this row may have, and yield the height inside it."""
        spare = self.left.size % self.rows
        whole = self.left.size - spare
        for rows, condition in ((self.rows, row < whole), (spare, row >= whole)):
            if rows:
                with self.function.when(condition):
                    yield rows

    def prefetch_tile(self, prefetches: PrefetchList, batch: list[Index], row: Index, column: Index) -> None:
        """Add the lines that the epilogue will touch for a tile to the prefetch list."""
        if not (self.left.loops and self.right.loops):
            return
        for access, data in self.streams():
            strides = access.strides[self.left.loops[-1]], access.strides[self.right.loops[-1]]
            if all(strides):
                start = data + self.offset_of(batch, row, column, access)
                prefetches.share(Rectangle.of(start, (self.rows, self.width), strides))

    def offset_of(self, batch: list[Index], row: Index, column: Index, access: Access) -> Index:
        offset = self.function.dot(batch, [access.strides[loop] for loop in self.tiling.batch])
        for position, side in ((row, self.left), (column, self.right)):
            sizes = [self.kernel.loops[loop] for loop in side.loops]
            merged, strides = merge_axes(sizes, [access.strides[loop] for loop in side.loops])
            offset += self.function.dot(position.digits(merged), strides)
        return offset
