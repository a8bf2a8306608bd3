"""Adding up the gradients of ranks that each train on their own batch."""

from collections.abc import Iterable, Sequence
from typing import Any

from ... import context, ops
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...engine.capture.state import depend_on
from ...engine.ir.primitives.collective import AllReduce
from ...ops._base import call_as, lift
from ..cell import Cell

__all__ = ["DistributedGradReducer"]

_SMALL_BYTES = 64 << 10
"""Gradients up to this size travel together: copying them takes less time than a message each."""


class DistributedGradReducer(Cell):
    """Sums each gradient over the ranks; with `mean`, divides the sum by `degree`.

    `mean` defaults to the context's `gradients_mean`, and `degree` to the number of ranks. In the automatic
    modes gradients are those of the whole batch already, and it gives them back as they are.
    """

    def __init__(
        self, parameters: Iterable[Parameter], mean: bool | None = None, degree: int | None = None
    ) -> None:
        super().__init__(auto_prefix=False)
        if degree is not None and (not isinstance(degree, int) or degree < 1):
            raise ValueError(
                f"For 'DistributedGradReducer', 'degree' should be a positive int, but got {degree!r}"
            )
        self.mean, self.degree = mean, degree
        self._are_shared = [not parameter.layerwise_parallel for parameter in parameters]

    def __call__(self, grads: Sequence[Tensor]) -> Any:
        return tuple(grads) if context._tensors_are_global() else super().__call__(grads)

    def _always_compiles(self) -> bool:
        return True  # only a program can communicate

    def construct(self, grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if len(grads) != len(self._are_shared):
            raise ValueError(
                f"the reducer has {len(self._are_shared)} Parameters, but got {len(grads)} gradients"
            )
        return call_as("AllReduce", self._reduce, list(grads))

    def _reduce(self, gradients: list[Tensor]) -> tuple[Tensor, ...]:
        depend_on(DistributedGradReducer, _context_mean)
        options = context._options()
        mean = _context_mean() if self.mean is None else self.mean
        degree = (self.degree or options.ranks) if mean else 1
        buckets: dict[Any, list[int]] = {}
        for index, gradient in enumerate(gradients):
            if self._are_shared[index]:
                buckets.setdefault(gradient.dtype if gradient.nbytes <= _SMALL_BYTES else index, []).append(
                    index
                )
        for indices in buckets.values():
            total = ops.cat([gradients[index].reshape(gradients[index].size) for index in indices])
            if options.ranks > 1:
                total = lift(AllReduce(tuple(range(options.ranks)), options.rank), total)
            start = 0
            for index in indices:
                own = gradients[index]
                part = total[start : start + own.size].reshape(own.shape)
                gradients[index] = part if degree == 1 else (part / degree).astype(own.dtype)
                start += own.size
        return tuple(gradients)


def _context_mean() -> bool:
    return context.get_auto_parallel_context("gradients_mean")
