"""The generator of kernels without a matmul: plain loops, the innermost vectorized.

A row is walked once for each round of reductions, and once more to store. For a softmax:

    for each row:
        largest = max(x)                            pass 0
        total = sum(kept = exp(x - largest))        pass 1
        scale = 1 / total                           once a row
        store(kept * scale)                         pass 2
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ....ir.types import FLOAT32, FLOAT64
from ..constants import CACHED_ELEMENTS, SHORT_SUM
from ..lowering.kernel import Access, Instruction
from ..lowering.views import contiguous_strides
from .body import KernelFrame, LoopSpan, Point
from .emitter import Index
from .functions import COMBINE, across_lanes
from .target import Target
from .vectors import Vector, VectorVariable

_COSTS = {"load": 2} | dict.fromkeys(["position", "add", "subtract", "multiply", "equal", "convert"], 1)
_WORTH_KEEPING = 4
"""A step that costs no more than this is recomputed in later passes, which leaves more cache to a long row."""


class LoopGenerator:
    def __init__(self, frame: KernelFrame, target: Target) -> None:
        self.frame, self.function = frame, frame.function
        kernel = frame.kernel
        self.steps = kernel.steps
        self.outer, self.row = kernel.loops[: -kernel.row_loops], kernel.loops[-kernel.row_loops :]

        self.varies: list[bool] = []
        """For each step, whether it differs along a row."""
        self.ready: list[int] = []
        """For each step, how many passes must have ended before it can run."""
        for step in self.steps:
            reduces = step.operation == "reduce"
            self.varies.append(not reduces and self._varies(step))
            self.ready.append(max((self.ready[number] for number in step.operands), default=0) + reduces)

        widest = min(target.vector_bytes // FLOAT32.itemsize, 1 << (self.row[-1] - 1).bit_length())
        self.lanes = 1 if any(map(self._may_collide, self.steps)) else widest
        self.prefetching: int | None = None
        self._plan_passes()

    def _varies(self, step: Instruction) -> bool:
        moves = any(any(access.strides[len(self.outer) :]) for access in step.accesses)
        scatters = step.writes and step.table is not None
        return moves or scatters or any(self.varies[number] for number in step.operands)

    def _may_collide(self, step: Instruction) -> bool:
        """Whether two lanes of a scatter may name one element."""
        if not (step.writes and step.table):
            return False
        return step.accesses[0].strides[-1] == 0 or self.varies[step.operands[-1]]

    def _plan_passes(self) -> None:
        steps = list(enumerate(self.steps))
        # All writes wait for the last pass, so that a kernel may overwrite what it loads.
        self.passes = passes = [
            [
                number
                for number, step in steps
                if step.operation == "reduce" and self.ready[number] == done + 1
            ]
            for done in range(max(self.ready))
        ]
        writes = [number for number, step in steps if step.writes and self.varies[number]]
        if passes and all(self.ready[number] < len(passes) for number in writes):
            passes[-1] += (
                writes  # None needs the last reductions, as a loss's gradient doesn't need the loss.
            )
            writes = []
        passes.append(writes)
        self.computed, self.recalled = self._assign_to_passes(passes)
        # Padded to whole vectors, so that they need no masks.
        self.padded_row = (*self.row[:-1], self.row[-1] + -self.row[-1] % self.lanes)
        self.kept = {
            number: self.frame.scratch(math.prod(self.padded_row), self.steps[number].dtype)
            for number in sorted(set().union(*self.recalled))
        }

    def generate(self) -> None:
        self.prefetching = self._pass_that_prefetches()
        with self.function.loops(self.outer) as indices:
            self.one_row(indices)

    def one_row(self, indices: list[Index], span: LoopSpan | None = None) -> dict[int, Vector]:
        """Emit one row. Returns the results of the steps that are uniform along it."""
        steps = list(enumerate(self.steps))
        per_row = Point(self.frame, functools.partial(self._offset, indices), loop=-1, lanes=1)
        uniform = [number for number, step in steps if not self.varies[number] and not step.writes]
        for done, goals in enumerate(self.passes):
            per_row.compute(number for number in uniform if self.ready[number] == done)
            if goals:
                self._walk_row(indices, per_row.values, done, span)
        for number, step in steps:
            if step.writes and not self.varies[number]:
                per_row.write(step)
        return per_row.values

    def _assign_to_passes(self, passes: Sequence[Sequence[int]]) -> tuple[list[list[int]], list[list[int]]]:
        """For each pass, the steps that it computes, and those whose results an earlier pass keeps for it."""
        computed, recalled = [], []
        earlier: set[int] = set()
        for goals in passes:
            needed = {operand for goal in goals for operand in self.steps[goal].operands}
            for number in reversed(range(len(self.steps))):
                if number in needed and number not in earlier and self.varies[number]:
                    needed.update(self.steps[number].operands)
            varying = sorted(number for number in needed if self.varies[number])
            computed.append([number for number in varying if number not in earlier])
            recalled.append([number for number in varying if number in earlier])
            earlier.update(number for number in varying if self._recompute_cost(number) > _WORTH_KEEPING)
        return computed, recalled

    def _recompute_cost(self, number: int) -> int:
        """The rough cost of recomputing a step in a later pass."""
        cost, pending = 0, [number]
        while pending and cost <= _WORTH_KEEPING:
            if self.varies[number := pending.pop()]:
                cost += _COSTS.get(self.steps[number].operation, _WORTH_KEEPING + 1)
                pending += self.steps[number].operands
        return cost

    def _walk_row(
        self, outer: list[Index], uniform: dict[int, Vector], done: int, span: LoopSpan | None
    ) -> None:
        recalled, computed, goals = self.recalled[done], self.computed[done], self.passes[done]
        totals = {
            goal: VectorVariable(self.frame.neutral(step, self._accumulator(step), self.lanes))
            for goal in goals
            if not (step := self.steps[goal]).writes
        }
        with self.function.loops(self.row[:-1]) as middle:
            for start, mask in self.frame.vectors(self.row[-1], self.lanes, span):
                offset = functools.partial(self._offset, [*outer, *middle, start])
                point = Point(self.frame, offset, -1, self.lanes, mask, dict(uniform))
                in_row = self.function.dot([*middle, start], contiguous_strides(self.padded_row))
                point.values.update(
                    {number: (self.kept[number] + in_row).load(self.lanes) for number in recalled}
                )
                point.compute(computed)
                if done == self.prefetching and not mask:
                    self._prefetch_next_row(point)
                for number in computed:
                    if number in self.kept:
                        (self.kept[number] + in_row).store(point.wide(number))
                for goal in goals:
                    step = self.steps[goal]
                    if step.writes:
                        point.write(step)
                    elif step.combine:
                        total = totals[goal].get()
                        totals[goal].set(COMBINE[step.combine](point.masked(step).to(total.dtype), total))
        for goal, variable in totals.items():
            step = self.steps[goal]
            assert step.combine
            uniform[goal] = across_lanes(step.combine, variable.get()).to(step.dtype)

    def _pass_that_prefetches(self) -> int | None:
        """The pass that prefetches the next row: the busiest. The hardware doesn't while a row is being reread."""

        def effort(done: int) -> int:
            return sum(20 if self.steps[number].operation == "exp" else 1 for number in self.computed[done])

        is_large = bool(self.outer) and math.prod(self.frame.kernel.loops) >= CACHED_ELEMENTS
        return max(range(len(self.passes)), key=effort) if is_large and len(self.passes) > 1 else None

    def _prefetch_next_row(self, point: Point) -> None:
        steps = [step for step in self.steps if step.operation in ("load", "store") and not step.table]
        for access, dtype in dict.fromkeys((step.accesses[0], step.dtype) for step in steps):
            if access.strides[-1] == 1 and (ahead := access.strides[len(self.outer) - 1]):
                (self.frame.pointer(access, dtype) + (point.offset(access) + ahead)).prefetch()

    def _accumulator(self, step: Instruction) -> np.dtype:
        is_long = math.prod(self.row) > SHORT_SUM * self.lanes
        return FLOAT64 if is_long and step.combine == "sum" and step.dtype == FLOAT32 else step.dtype

    def _offset(self, indices: Sequence[Index], access: Access) -> Index:
        return self.function.dot(indices, access.strides)
