"""What the two generators of nested products share."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np

from ..ir.types import INT64
from ..lowering.views import contiguous_strides
from .body import Frame
from .emitter import Index, Source
from .finishing import TileFinisher
from .nested_tiles import TileShape
from .nesting import Nesting
from .prefetch import Wishes
from .vectors import Pointer, Vector

_INT32 = np.dtype(np.int32)

_MOST_FETCHES = 4


class PanelGenerator(TileFinisher):
    """Panels are numbered through the groups, and across the columns of each."""

    tiling: Nesting

    def __init__(self, frame: Frame, nesting: Nesting) -> None:
        super().__init__(frame, nesting)
        self.dtype, self.summed = nesting.dtype, nesting.summed
        self.a, self.b = (frame.pointer(side.access, self.dtype) for side in (self.left, self.right))
        self.groups = nesting.batch[: nesting.groups]
        self.panel_counts = [*self.sizes(self.groups), math.ceil(self.right.size / self.width)]
        self.panels = math.prod(self.panel_counts)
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
        """Of a summed loop, at those indices of the kernel's loops."""
        function, access = self.function, self.tiling.bounds.get(summed)
        if not access:
            return function.index(0), function.index(self.summed[summed].size)
        pair = self.frame.pointer(access, _INT32) + function.dot(indices, [access.strides[x] for x in loops])
        first, stop = (Index(function, (pair + half).load(1).to(INT64).lane(0)) for half in (0, 1))
        return first, stop

    def pack(self, source: Pointer, panel: Pointer, column: Index, sizes: Sequence[Index | int]) -> None:
        """`sizes` are those of the innermost summed loops. The source is walked in the order of its memory."""
        function, lanes, stride = self.function, self.tiling.lanes, self.right.stride or 1
        loops = self.summed[len(self.summed) - len(sizes) :]
        vectors = self.width // lanes
        in_source = [*(loop.strides[1] for loop in loops), lanes * stride]
        in_panel = contiguous_strides((*(loop.size for loop in loops), self.width))[:-1]
        with contextlib.ExitStack() as nest:
            indices = {
                loop: nest.enter_context(function.loop([*sizes, vectors][loop]))
                for loop in sorted(range(len(in_source)), key=lambda loop: -abs(in_source[loop]))
            }
            place = [indices[loop] for loop in range(len(in_source))]
            left = self.right.size - column - place[-1] * lanes
            mask = Vector.first_lanes(function, left, lanes) if self.right.size % self.width else None
            vector = (source + function.dot(place, in_source)).load(lanes, stride, mask)
            (panel + function.dot(place, [*in_panel, lanes])).store(vector)

    def shape(self, rows: int, wishes: Wishes, turns: int) -> TileShape:
        lanes, is_depthwise = self.tiling.lanes, self.tiling.is_depthwise
        is_ragged = is_depthwise and self.right.size % self.width > 0
        fetches = min(math.ceil(wishes.most / turns), _MOST_FETCHES)
        return TileShape(self.dtype, rows, self.width // lanes, lanes, is_depthwise, is_ragged, fetches)

    def multiply(
        self, routine: Source, pointers: Sequence[Pointer], wishes: Wishes, column: Index, *others: Index
    ) -> None:
        listed, count = wishes.finish()
        indices = count, self.right.size - column, *others
        self.function.call(
            routine, "void", *(("ptr", x) for x in (*pointers, listed)), *(("i64", x) for x in indices)
        )
