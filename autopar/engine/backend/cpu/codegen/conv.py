"""The generator of convolutions and their input gradients, as an indirect GEMM.

See Dukhan, "The Indirect Convolution Algorithm", 2019: a table of addresses takes the place of im2col.
"""

import math
import operator

import numpy as np

from ....ir.types import INT64
from ..lowering.arena import CACHE_LINE
from ..lowering.statements import KLoop
from .body import KernelFrame
from .emitter import Index
from .nested_tiles import k_unroll, multiply_gathered
from .nesting import Nesting
from .panels import PanelGenerator
from .pointers import Pointer
from .prefetch import PrefetchList, numbers
from .target import Target
from .tiling import even_part
from .vectors import Vector


class ConvGenerator(PanelGenerator):
    """Generates a GEMM whose K loop is a few runs of terms, one for each tap. The loops are:

    for each block of panels:                   it stays in the L2 cache
        for each tile's worth of rows:          any pixels, across the ends of rows and images
            list where each row finds each run: out of bounds, that is in a run of zeros
            for each panel: run the micro-kernel, and then the epilogue
    """

    def __init__(self, frame: KernelFrame, target: Target, nesting: Nesting) -> None:
        super().__init__(frame, nesting)
        *outer, inner = self.summed
        self.length, self.stride = inner.size, inner.strides[0]
        # A run absorbs the loops around it as long as one stride walks them and none has bounds.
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
        """The extent of what one row reads in one run, over all panels."""
        self.addresses = target.vector_bytes // INT64.itemsize
        self.table = frame.scratch(self.rows * len(self.runs) + self.addresses, INT64)

    def generate(self) -> None:
        function, frame = self.function, self.frame
        zeros = self.zeros(self.span if self.tiling.bounds else 0)
        packed = frame.scratch(self.block * self.panel_size, self.dtype)
        tile = frame.scratch(self.rows * self.width, self.dtype)
        iterations = len(self.runs) * self.length // k_unroll(self.length, self.tiling.interleave)
        with function.loop(self.panels, self.block) as first_panel:
            count = (
                self.block if self.panels == self.block else (self.panels - first_panel).at_most(self.block)
            )
            with function.loop(count) as number:
                coordinates = (first_panel + number).digits(self.panel_counts)
                source, sizes = (
                    self.b + function.dot(coordinates, self.in_b),
                    [loop.size for loop in self.summed],
                )
                self.pack(source, packed + number * self.panel_size, coordinates[-1] * self.width, sizes)

            with function.loop(self.left.size, self.rows) as row:
                prefetches = PrefetchList(frame)
                self._list_runs(row, zeros, prefetches)
                first, stop = self._runs_in_bounds(row)
                with function.loop(count) as number:
                    *group, across = coordinates = (first_panel + number).digits(self.panel_counts)
                    column, shift = across * self.width, function.dot(coordinates, self.in_a)
                    prefetches.only_if(number < 1)
                    self.prefetch_tile(prefetches, group, row + self.rows, column)
                    shape = self.shape(self.rows, prefetches, iterations)
                    routine = multiply_gathered(shape, self.length, self.stride, len(self.runs))
                    pointers = self.table, packed + number * self.panel_size, tile, tile
                    self.multiply(routine, pointers, prefetches, column, first, stop, shift)
                    self.run_epilogue(tile, group, row, column)

    def _list_runs(self, row: Index, zeros: Pointer, prefetches: PrefetchList) -> None:
        function, lanes, loops = self.function, self.addresses, self.left.loops
        with function.loop(self.rows) as i:
            indices = self._indices(row + i)
            start = self.a + function.dot(indices, [self.left.access.strides[loop] for loop in loops])
            prefetches.around(start, self._lines_ahead(), i, self.rows)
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
        """The range of runs to sum. A tile within one row of pixels skips the taps above or below the image."""
        function, loops = self.function, self.left.loops
        first, stop = function.index(0), function.index(len(self.runs))
        access = self.tiling.bounds.get(0)
        moving = [coordinates for coordinates, loop in enumerate(loops) if access and access.strides[loop]]
        if moving and (alike := math.prod(self.sizes(loops[moving[-1] + 1 :]))) >= self.rows:
            shared = row % alike < alike - self.rows + 1
            low, high = (
                x * (len(self.runs) // self.outer[0].size) for x in self.bounds(0, loops, self._indices(row))
            )
            first, stop = first.replaced(shared, low), stop.replaced(shared, high)
        return first, stop

    def _indices(self, row: Index) -> list[Index]:
        """A row's loop indices. Rows past the last repeat it, and their sums are never used."""
        return row.at_most(self.left.size - 1).digits(self.sizes(self.left.loops))

    def _lines_ahead(self) -> list[int]:
        """The byte offsets, from a row's start, of the lines that a row further down the image reads first."""
        sizes, strides = self.sizes(self.left.loops), [self.left.access.strides[x] for x in self.left.loops]
        if not sizes:
            return []
        ahead = strides[-2] * math.ceil(self.rows / sizes[-1]) if sizes[1:] else strides[-1] * self.rows
        offsets = set(self.offsets)
        steps = [stride * times for stride in strides for times in range(1, 9)]
        fresh = [offset for offset in self.offsets if offsets.isdisjoint(offset + step for step in steps)]
        lines = range(0, self.span * self.dtype.itemsize, CACHE_LINE)
        return [(ahead + offset) * self.dtype.itemsize + line for offset in fresh for line in lines]
