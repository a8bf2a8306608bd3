"""What the generators of products share: running a kernel's other steps on a finished tile."""

import functools
from collections.abc import Iterator

from ..lowering.kernel import Access
from ..lowering.views import merge_axes
from .body import Frame, Point
from .emitter import Index
from .prefetch import Rectangle, Wishes
from .tiling import Side, Tiles
from .vectors import Pointer, Vector


class TileFinisher:
    def __init__(self, frame: Frame, tiling: Tiles) -> None:
        self.frame, self.function, self.kernel, self.tiling = frame, frame.function, frame.kernel, tiling
        self.left, self.right = tiling.left.side, tiling.right.side
        self.rows, self.width = tiling.left.tile, tiling.right.tile

    def finish(self, tile: Pointer, batch: list[Index], row: Index, column: Index) -> None:
        """Run the kernel's other steps on a tile, in vectors that lie along its rows or down its columns."""
        function, tiling = self.function, self.tiling

        def run(i: Index, j: Index, side: Side, lanes: int, mask: Vector | None) -> None:
            offset = functools.partial(self.offset_of, batch, row + i, column + j)
            # A side without loops is a single lane, which no loop has to tell from the next.
            point = Point(self.frame, offset, *((side.loops[-1], lanes, mask) if side.loops else (0, 1)))
            cell = tile + i * self.width + j
            self.run_steps(
                point, cell.load(point.lanes) if side is self.right else cell.load(lanes, self.width, mask)
            )

        rows = (self.left.size - row).at_most(self.rows)
        if tiling.finishes_by_columns:
            lanes = 1 << (self.rows - 1).bit_length()
            with function.loop((self.right.size - column).at_most(self.width)) as j:
                run(function.index(0), j, self.left, lanes, Vector.first_lanes(function, rows, lanes))
            return
        lanes, spare = tiling.lanes, self.right.size % tiling.lanes
        whole = (self.right.size - spare) - column
        with function.loop(rows) as i:
            with function.loop(whole.at_most(self.width), lanes) as j:
                run(i, j, self.right, lanes, None)
            if spare:
                with function.when(whole < self.width):
                    run(i, whole, self.right, lanes, Vector.first_lanes(function, spare, lanes))

    def run_steps(self, point: Point, product: Vector) -> None:
        steps = self.kernel.steps
        point.values[next(number for number, step in enumerate(steps) if step.depth)] = product
        point.compute(number for number, step in enumerate(steps) if not step.writes)
        for step in steps:
            if step.writes:
                point.write(step)

    def streams(self) -> list[tuple[Access, Pointer]]:
        """The memory that the other steps walk."""
        steps = [step for step in self.kernel.steps if step.operation in ("load", "store") and not step.table]
        distinct = dict.fromkeys((step.accesses[0], step.dtype) for step in steps)
        return [(access, self.frame.pointer(access, dtype)) for access, dtype in distinct]

    def each_height(self, row: Index) -> Iterator[int]:
        """Inside a branch for each: the heights that the tile in this row may have."""
        spare = self.left.size % self.rows
        whole = self.left.size - spare
        for rows, condition in ((self.rows, row < whole), (spare, row >= whole)):
            if rows:
                with self.function.when(condition):
                    yield rows

    def wish_for_tile(self, wishes: Wishes, batch: list[Index], row: Index, column: Index) -> None:
        """For what the other steps will touch of a tile."""
        if not (self.left.loops and self.right.loops):
            return
        for access, data in self.streams():
            strides = access.strides[self.left.loops[-1]], access.strides[self.right.loops[-1]]
            if all(strides):
                start = data + self.offset_of(batch, row, column, access)
                wishes.share(Rectangle.of(start, (self.rows, self.width), strides))

    def offset_of(self, batch: list[Index], row: Index, column: Index, access: Access) -> Index:
        offset = self.function.dot(batch, [access.strides[loop] for loop in self.tiling.batch])
        for position, side in ((row, self.left), (column, self.right)):
            sizes = [self.kernel.loops[loop] for loop in side.loops]
            merged, strides = merge_axes(sizes, [access.strides[loop] for loop in side.loops])
            offset += self.function.dot(position.digits(merged), strides)
        return offset
