"""Masked-block skipping: the keys that a block of queries may skip without changing any result.

A mask is whatever the steps before the softmax do, so they are tried on the largest and the smallest score
that the operands allow. A key is masked if both come out far below zero for every query of the block. Its
weights are then exactly 0, and so is all that it adds to any result, provided that

- each row has some score far above that, which a fully masked row has not;
- whatever multiplies a weight is finite, since 0 * inf is NaN.

Where either fails, the block is computed with all its keys.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from ..lowering.kernel import Instruction
from .body import LoopSpan, Point
from .emitter import Index
from .loops import LoopGenerator
from .vectors import IndexVariable, Vector

_MASKED, _SEEN = -2000.0, -1000.0
"""The `exp` of their difference is 0 in every dtype."""

SAFE_MAGNITUDE = 1e9
"""Sums of products of a few numbers below this bound don't overflow."""

_MONOTONIC = ("add", "subtract", "multiply", "divide", "negative", "tanh", "convert", "select")


class MaskedBlocks:
    """The mask analysis of one attention kernel. `rows` generates its steps, with loads and stores for matmuls."""

    def __init__(self, steps: Sequence[Instruction], rows: LoopGenerator) -> None:
        self.steps, self.rows = steps, rows
        self.score, self.largest = self._softmax()
        self.before = sorted(self._ancestors(self.score))
        """The steps that make the softmax's operand."""
        self.factors: set[int] = set()
        """The steps that are uniform along a row, and must stay below SAFE_MAGNITUDE."""
        self._is_zero, self._is_finite = functools.cache(self._zero), functools.cache(self._finite)
        self.may_exist = (
            any(steps[number].operation in ("add", "subtract", "select") for number in self.before)
            and self._is_monotonic()
            # A skipped key would leave a store undone, and a block that is run again would accumulate twice.
            and not any(
                step.operation == "accumulate" or (step.operation == "store" and rows.varies[number])
                for number, step in enumerate(steps)
            )
            and all(
                self._is_zero(step.operands[0])
                for step in steps
                if step.operation == "pv_matmul" or step.combine == "sum"
            )
        )

    def _softmax(self) -> tuple[int, int]:
        """The softmax's operand, and what is subtracted from it: each row's maximum, or else its log-sum-exp."""
        for number, step in enumerate(self.steps):
            if step.combine == "max":
                return step.operands[0], number
        power = next(step for step in self.steps if step.operation == "exp")
        score, lse = self.steps[power.operands[0]].operands
        return score, lse

    def _ancestors(self, number: int) -> set[int]:
        found = {number}
        for earlier in range(number, -1, -1):
            if earlier in found:
                found.update(self.steps[earlier].operands)
        return found

    def _is_monotonic(self) -> bool:
        """Whether each element of the softmax's operand is monotonic in its Q·Kᵀ score."""
        moving: set[int] = set()
        for number in self.before:
            step = self.steps[number]
            positions = [position for position, operand in enumerate(step.operands) if operand in moving]
            allowed = {"select": ([1], [2], [1, 2]), "divide": ([0],)}.get(step.operation, ([0], [1]))
            if positions and (
                step.operation not in _MONOTONIC or positions not in allowed or step.dtype.kind in "biu"
            ):
                return False
            if positions or step.operation == "matmul":
                moving.add(number)
        return True

    def _literal(self, number: int) -> float | None:
        step = self.steps[number]
        return float(np.frombuffer(step.literal, step.dtype)[0]) if step.operation == "literal" else None

    def _is_at_least_largest(self, number: int) -> bool:
        step = self.steps[number]
        return number == self.largest or (step.operation == "maximum" and self.largest in step.operands)

    def _zero(self, number: int) -> bool:
        """Whether the step gives 0 at a masked key."""
        step = self.steps[number]
        match step.operation, step.operands:
            case "exp", [shifted]:
                difference = self.steps[shifted]
                return (
                    difference.operation == "subtract"
                    and difference.operands[0] == self.score
                    and self._is_at_least_largest(difference.operands[1])
                )
            case "multiply", [a, b]:
                return (self._is_zero(a) and self._is_finite(b)) or (self._is_zero(b) and self._is_finite(a))
            case "divide", [a, b]:
                return self._is_zero(a) and abs(self._literal(b) or 0) > 0
            case (("add" | "subtract" | "negative" | "convert" | "select"), operands):
                return all(map(self._is_zero, operands[step.operation == "select" :]))
        return self._literal(number) == 0

    def _finite(self, number: int) -> bool:
        step = self.steps[number]
        if step.dtype.kind in "biu" or step.operation == "matmul" or self._is_zero(number):
            return True
        if not self.rows.varies[number]:
            self.factors.add(number)
            return True
        if step.operation == "divide":
            return (
                self._is_finite(step.operands[0])
                and abs(self._literal(step.operands[1]) or 0) > 1 / SAFE_MAGNITUDE
            )
        # In float16 even a product of such bounded numbers may overflow.
        return (
            step.operation in _MONOTONIC
            and step.dtype != np.float16
            and all(map(self._is_finite, step.operands))
        )

    def seen(self, block: list[Index], count: Index, bounds: Mapping[int, Vector]) -> LoopSpan:
        """The span of keys, in whole vectors, that some query of the block may see.

        `bounds` has the largest magnitude that each matmul may reach.
        """
        frame, lanes, keys = self.rows.frame, self.rows.lanes, self.rows.row[0]
        function = frame.function
        start, stop = (IndexVariable(function.index(first)) for first in (keys, 0))
        # From the last query back, since under a causal mask it sees the most, and leaves the least to try.
        with function.loop(count) as iteration, function.loop(2) as side:
            is_late, row = side >= 1, count - 1 - iteration
            rest = LoopSpan(
                function.index(0).replaced(is_late, stop.get()), start.get().replaced(is_late, keys)
            )
            with function.when(rest.start < rest.stop):
                for key, mask in frame.vectors(keys, lanes, rest):
                    is_seen = self._may_be_seen([*block, row, key], mask, bounds)
                    end = (key + lanes).at_most(keys)
                    with function.when(is_seen):
                        start.set(start.get().at_most(key))
                        stop.set(end.replaced(end < stop.get(), stop.get()))
        return LoopSpan(start.get(), stop.get())

    def _may_be_seen(self, indices: list[Index], mask: Vector | None, bounds: Mapping[int, Vector]) -> str:
        frame, lanes = self.rows.frame, self.rows.lanes
        hidden = []
        for extremes in (dict(bounds), {number: -bound for number, bound in bounds.items()}):
            point = Point(
                frame, lambda access: frame.function.dot(indices, access.strides), -1, lanes, mask, extremes
            )
            point.compute(self.before)
            hidden.append(point.wide(self.score) < _MASKED)
        seen = (hidden[0] & hidden[1]) ^ 1
        return (seen & mask if mask else seen).any()

    def is_in_doubt(self, per_row: Mapping[int, Vector]) -> str:
        """Whether the skipped keys might have changed a row's result, given its steps' results without them."""
        is_safe = per_row[self.largest] > _SEEN
        for number in sorted(self.factors):
            is_safe &= abs(per_row[number].to(per_row[self.largest].dtype)) < SAFE_MAGNITUDE
        return (is_safe ^ 1).any()
