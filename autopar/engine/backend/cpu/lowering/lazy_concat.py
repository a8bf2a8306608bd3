"""Lazy concat and pad: tensors that are kept in parts for as long as possible."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ....ir.types import TensorType
from .views import View

_LONGEST_STEP = 8


@dataclass(frozen=True, eq=False)
class LazyConcat:
    """Zeros, with views laid on them along one axis.

    The gradient of a split is a sum of pads. In this form it needs no addition, and each part is written straight to
    its slice by the kernel that computes it.
    """

    type: TensorType
    axis: int
    patches: tuple[tuple[range, View | LazyConcat], ...]

    @classmethod
    def end_to_end(cls, parts: Sequence[View], axis: int) -> LazyConcat:
        edges = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
        spans = itertools.starmap(range, itertools.pairwise(edges))
        return cls(parts[0].type.resized(axis, edges[-1]), axis, tuple(zip(spans, parts, strict=True)))

    def transposed(self, order: Sequence[int]) -> LazyConcat:
        type = self.type.with_shape([self.type.shape[axis] for axis in order])
        patches = tuple((indices, patch.transposed(order)) for indices, patch in self.patches)
        return LazyConcat(type, order.index(self.axis), patches)

    def joined(self, other: LazyConcat) -> LazyConcat | None:
        """The sum of the two, if their patches are disjoint."""
        if (self.type, self.axis) != (other.type, other.axis):
            return None
        both = LazyConcat(self.type, self.axis, self.patches + other.patches)
        return both if both._consecutive() or both._interleaved() else None

    def gaps(self, whole: View) -> Iterator[View]:
        """The parts of `whole` that no patch covers."""
        if not self._consecutive():
            yield from self._interleaved_gaps(whole)
            return
        end = 0
        for span in self._spans():
            yield whole.sliced(self.axis, range(end, span[0]))
            end = span[-1] + 1
            if len(span) > 1:
                after = whole.sliced(self.axis, range(span[0] + 1, end - 1, span.step))
                shape, strides = (*after.shape, span.step - 1), (*after.strides, whole.strides[self.axis])
                yield View(after.buffer, after.offset, shape, strides)
        yield whole.sliced(self.axis, range(end, whole.shape[self.axis]))

    def _consecutive(self) -> bool:
        return all(before[-1] < after[0] for before, after in itertools.pairwise(self._spans()))

    def _interleaved(self) -> bool:
        """Whether each patch has its own phase of one short step."""
        spans = self._spans()
        step = spans[0].step
        phases = {span.start % step for span in spans if span.step == step}
        return step <= _LONGEST_STEP and len(phases) == len(spans)

    def _interleaved_gaps(self, whole: View) -> Iterator[View]:
        spans, size = self._spans(), whole.shape[self.axis]
        step = spans[0].step
        for phase in range(step):
            span = next((span for span in spans if span.start % step == phase), None)
            yield whole.sliced(self.axis, range(phase, span[0] if span else size, step))
            if span:
                yield whole.sliced(self.axis, range(span[-1] + step, size, step))

    def _spans(self) -> list[range]:
        rising = [indices if indices.step > 0 else indices[::-1] for indices, _ in self.patches if indices]
        return sorted(rising, key=lambda span: span[0])
