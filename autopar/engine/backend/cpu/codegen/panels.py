"""The base of the two convolution generators: packing panels and calling micro-kernels."""

import contextlib
import math
from collections.abc import Sequence

from ....ir.types import INT32, INT64
from ..lowering.views import contiguous_strides
from .body import KernelFrame
from .emitter import Index, LLVMSource
from .epilogue import Epilogue
from .nested_tiles import TileShape
from .nesting import Nesting
from .pointers import Pointer
from .prefetch import PrefetchList, numbers
from .vectors import Vector


class PanelGenerator(Epilogue):
    """A generator of nested matmuls. Panels are numbered through the groups, and across the columns of each."""

    tiling: Nesting

    def __init__(self, frame: KernelFrame, nesting: Nesting) -> None:
        super().__init__(frame, nesting)
        self.dtype, self.summed = nesting.dtype, nesting.summed
        self.a, self.b = (frame.pointer(side.access, self.dtype) for side in (self.left, self.right))
        self.groups = nesting.batch[: nesting.groups]
        self.panel_counts = [*self.sizes(self.groups), math.ceil(self.right.size / self.width)]
        self.panels = math.prod(self.panel_counts)
        self.repeats = 1 if nesting.gathers_rows else nesting.interleave
        """How often a panel holds each element."""
        # From one panel to the next, in each operand.
        self.in_a, self.in_b = (
            [*(side.access.strides[loop] for loop in self.groups), self.width * step]
            for side, step in ((self.left, nesting.is_depthwise), (self.right, self.right.stride))
        )

    def sizes(self, loops: Sequence[int]) -> list[int]:
        return [self.kernel.loops[loop] for loop in loops]

    def zeros(self, count: int) -> Pointer:
        lanes = self.tiling.lanes
        zeros = self.frame.scratch(count + lanes, self.dtype)
        with self.function.loop(count, lanes) as cell:
            (zeros + cell).store(Vector.filled(self.function, 0, self.dtype, lanes))
        return zeros

    def bounds(self, summed: int, loops: Sequence[int], indices: Sequence[Index]) -> tuple[Index, Index]:
        """The start and stop of a K loop, at those indices of the kernel's loops."""
        function, access = self.function, self.tiling.bounds.get(summed)
        if not access:
            return function.index(0), function.index(self.summed[summed].size)
        pair = self.frame.pointer(access, INT32) + function.dot(indices, [access.strides[x] for x in loops])
        first, stop = (Index(function, (pair + half).load(1).to(INT64).lane(0)) for half in (0, 1))
        return first, stop

    def pack(self, source: Pointer, panel: Pointer, column: Index, sizes: Sequence[Index | int]) -> None:
        """Pack a panel, walking the source in memory order. `sizes` are those of the innermost K loops."""
        function, tiling, stride = self.function, self.tiling, self.right.stride or 1
        loops, lanes = self.summed[len(self.summed) - len(sizes) :], tiling.register_lanes
        columns, terms = lanes // tiling.interleave, tiling.interleave // self.repeats
        in_source = [*(loop.strides[1] for loop in loops), stride]
        in_panel = contiguous_strides((*(loop.size for loop in loops), self.width, self.repeats))[:-2]
        stops, steps = [*sizes, self.width], [*[1] * (len(loops) - 1), terms, columns]
        with contextlib.ExitStack() as nest:
            indices = {
                loop: nest.enter_context(function.loop(stops[loop], steps[loop]))
                for loop in sorted(range(len(stops)), key=lambda loop: -abs(in_source[loop] * steps[loop]))
            }
            coordinates = [indices[loop] for loop in range(len(stops))]
            count, left = columns * terms, (self.right.size - column - coordinates[-1]) * terms
            mask = Vector.first_lanes(function, left, count) if self.right.size % self.width else None
            offsets = [lane // terms * stride + lane % terms * in_source[-2] for lane in range(count)]
            spacing = numbers(function, offsets, count) if terms > 1 else stride
            vector = (source + function.dot(coordinates, in_source)).load(count, spacing, mask)
            vector = vector.shuffled(lane // self.repeats for lane in range(lanes))
            (panel + function.dot(coordinates, [*in_panel, tiling.interleave])).store(vector)

    def shape(self, rows: int, prefetches: PrefetchList, iterations: int) -> TileShape:
        tiling, lanes = self.tiling, self.tiling.register_lanes
        return TileShape(
            self.dtype,
            rows // self.repeats,
            self.width * tiling.interleave // lanes,
            lanes,
            tiling.interleave,
            tiling.is_depthwise,
            is_ragged=tiling.is_depthwise and self.right.size % self.width > 0,
            fetches=prefetches.per_iteration(iterations),
        )

    def multiply(
        self,
        routine: LLVMSource,
        pointers: Sequence[Pointer],
        prefetches: PrefetchList,
        column: Index,
        *others: Index,
    ) -> None:
        listed, count = prefetches.finish()
        indices = count, self.right.size - column, *others
        self.function.call(
            routine, "void", *(("ptr", x) for x in (*pointers, listed)), *(("i64", x) for x in indices)
        )
