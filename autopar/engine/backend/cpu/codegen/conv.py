"""The generator of convolutions, and of their gradients by the image."""

import math
import operator

import numpy as np

from ....ir.types import INT64
from ..lowering.arena import CACHE_LINE
from ..lowering.statements import KLoop
from .body import KernelFrame
from .emitter import Index
from .nested_tiles import multiply_gathered, terms_a_turn
from .nesting import Nesting
from .panels import PanelGenerator
from .pointers import Pointer
from .prefetch import PrefetchList, numbers
from .target import Target
from .tiling import even_part
from .vectors import Vector


class ConvGenerator(PanelGenerator):
    """The sum is a few runs of terms, one for each tap. The loops are:

    for each block of panels:                   it stays in the second-level cache
        for each tile's worth of rows:          any pixels, across the ends of rows and images
            list where each row finds each run: out of bounds, that is in a run of zeros
            for each panel: multiply, and run the other steps on the tile
    """

    def __init__(self, frame: KernelFrame, target: Target, nesting: Nesting) -> None:
        super().__init__(frame, nesting)
        *outer, inner = self.summed
        self.length, self.stride = inner.size, inner.strides[0]
        # A run takes in the loops around it for as long as one stride walks them, and none has bounds.
        while outer and len(outer) - 1 not in nesting.bounds:
            if self.length == 1:
                self.stride = outer[-1].strides[0]
            elif outer[-1].size > 1 and outer[-1].strides[0] != self.length * self.stride:
                break
            self.length *= outer.pop().size
        self.outer: list[KLoop] = outer
        self.runs = list(np.ndindex(*(loop.size for loop in outer)))
        self.offsets = [sum(map(operator.mul, run, (loop.strides[0] for loop in outer))) for run in self.runs]
        self.panel_size = len(self.runs) * self.length * self.width
        self.block = even_part(self.panels, target.block_bytes // self.dtype.itemsize // self.panel_size, 1)
        shifts = sum((count - 1) * stride for count, stride in zip(self.panel_counts, self.in_a, strict=True))
        self.span = shifts + (self.length - 1) * self.stride + (self.width if nesting.is_depthwise else 1)
        """Of what one row reads in one run, with all panels."""
        self.addresses = target.vector_bytes // INT64.itemsize
        self.table = frame.scratch(self.rows * len(self.runs) + self.addresses, INT64)

    def generate(self) -> None:
        function, frame = self.function, self.frame
        zeros = self.zeros(self.span if self.tiling.bounds else 0)
        packed = frame.scratch(self.block * self.panel_size, self.dtype)
        tile = frame.scratch(self.rows * self.width, self.dtype)
        turns = len(self.runs) * self.length // terms_a_turn(self.length, self.tiling.abreast)
        with function.loop(self.panels, self.block) as first_panel:
            count = (
                self.block if self.panels == self.block else (self.panels - first_panel).at_most(self.block)
            )
            with function.loop(count) as number:
                place = (first_panel + number).digits(self.panel_counts)
                source, sizes = self.b + function.dot(place, self.in_b), [loop.size for loop in self.summed]
                self.pack(source, packed + number * self.panel_size, place[-1] * self.width, sizes)

            with function.loop(self.left.size, self.rows) as row:
                wishes = PrefetchList(frame)
                self._list_runs(row, zeros, wishes)
                first, stop = self._runs_in_bounds(row)
                with function.loop(count) as number:
                    *group, across = place = (first_panel + number).digits(self.panel_counts)
                    column, shift = across * self.width, function.dot(place, self.in_a)
                    wishes.only_if(number < 1)
                    self.wish_for_tile(wishes, group, row + self.rows, column)
                    shape = self.shape(self.rows, wishes, turns)
                    routine = multiply_gathered(shape, self.length, self.stride, len(self.runs))
                    pointers = self.table, packed + number * self.panel_size, tile, tile
                    self.multiply(routine, pointers, wishes, column, first, stop, shift)
                    self.finish(tile, group, row, column)

    def _list_runs(self, row: Index, zeros: Pointer, wishes: PrefetchList) -> None:
        function, lanes, loops = self.function, self.addresses, self.left.loops
        with function.loop(self.rows) as i:
            indices = self._indices(row + i)
            start = self.a + function.dot(indices, [self.left.access.strides[loop] for loop in loops])
            wishes.around(start, self._lines_ahead(), i, self.rows)
            bounds = {
                loop: [Vector.of_index(bound, lanes) for bound in self.bounds(loop, loops, indices)]
                for loop in self.tiling.bounds
            }
            for done in range(0, len(self.runs), lanes):
                distances = [offset * self.dtype.itemsize for offset in self.offsets[done:]]
                addresses = Vector.of_index(start.address, lanes) + numbers(function, distances, lanes)
                for loop, (least, beyond) in bounds.items():
                    index = numbers(function, [run[loop] for run in self.runs[done:]], lanes)
                    outside = (index < least) | (index >= beyond)
                    addresses = addresses.replaced(outside, Vector.of_index(zeros.address, lanes))
                (self.table + i * len(self.runs) + done).store(addresses)

    def _runs_in_bounds(self, row: Index) -> tuple[Index, Index]:
        """A tile within one row of pixels can skip the rows of taps that fall above or below the image."""
        function, loops = self.function, self.left.loops
        first, stop = function.index(0), function.index(len(self.runs))
        access = self.tiling.bounds.get(0)
        moving = [place for place, loop in enumerate(loops) if access and access.strides[loop]]
        if moving and (alike := math.prod(self.sizes(loops[moving[-1] + 1 :]))) >= self.rows:
            shared = row % alike < alike - self.rows + 1
            low, high = (
                x * (len(self.runs) // self.outer[0].size) for x in self.bounds(0, loops, self._indices(row))
            )
            first, stop = first.replaced(shared, low), stop.replaced(shared, high)
        return first, stop

    def _indices(self, row: Index) -> list[Index]:
        """Rows past the last repeat it; their sums are never used."""
        return row.at_most(self.left.size - 1).digits(self.sizes(self.left.loops))

    def _lines_ahead(self) -> list[int]:
        """In bytes from a row's start: what a row further down the image will be the first to read."""
        sizes, strides = self.sizes(self.left.loops), [self.left.access.strides[x] for x in self.left.loops]
        if not sizes:
            return []
        ahead = strides[-2] * math.ceil(self.rows / sizes[-1]) if sizes[1:] else strides[-1] * self.rows
        offsets = set(self.offsets)
        steps = [stride * times for stride in strides for times in range(1, 9)]
        fresh = [offset for offset in self.offsets if offsets.isdisjoint(offset + step for step in steps)]
        lines = range(0, self.span * self.dtype.itemsize, CACHE_LINE)
        return [(ahead + offset) * self.dtype.itemsize + line for offset in fresh for line in lines]
