"""Adding up the gradients of ranks that each train on their own batch."""

from collections.abc import Iterable, Sequence
from typing import Any

from ... import context, ops
from ...common.dtype import float16, float32
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...engine.capture.state import depend_on, read
from ...engine.ir.builder import is_tracing
from ...engine.ir.primitives.collective import AllReduce
from ...engine.ir.primitives.elementwise import CastSummands
from ...engine.ir.types import BFLOAT16
from ...engine.runtime import replicas
from ...ops._base import call_as, lift
from ..cell import Cell

__all__ = ["DistributedGradReducer"]

_SMALL_BYTES = 64 << 10
"""Gradients up to this size travel together: copying them takes less time than a message each."""


class DistributedGradReducer(Cell):
    """Sums each gradient over the ranks; with `mean`, divides the sum by `degree`.

    In that mean, a rank's part of a sharded dataset's uneven last batch counts by its rows.

    `mean` defaults to the context's `gradients_mean`, and `degree` to the number of ranks. In the automatic
    modes gradients are those of the whole batch already, and it gives them back as they are, but for the
    rounding that the context's `gradient_compression` asks for.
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
        self._weights = list(parameters)

    def __call__(self, grads: Sequence[Tensor]) -> Any:
        if not context._tensors_are_global():
            return super().__call__(grads)
        # Between these two casts the planner finds the cheapest place to add up the ranks' parts.
        return tuple(_compressed(each).astype(each.dtype) for each in grads) if is_tracing() else tuple(grads)

    def _for_update(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """What a step hands its optimizer, in any mode. A frozen Parameter's is zero, so a graph never computes it."""
        depend_on((self, "frozen"), lambda: [weight.requires_grad for weight in self._weights])
        depend_on(context, context._ranks_are_replicas)
        if len(gradients) != len(self._weights):
            return self(gradients) if context._ranks_are_replicas() else gradients
        places = tuple(place for place, weight in enumerate(self._weights) if weight.requires_grad)
        needed = [gradients[place] for place in places]
        if context._ranks_are_replicas():
            needed = super().__call__(needed, places)
        elif context._tensors_are_global():
            needed = self(needed)
        found = dict(zip(places, needed, strict=True))
        return tuple(
            found[place] if place in found else ops.zeros_like(each) for place, each in enumerate(gradients)
        )

    def _always_compiles(self) -> bool:
        return True  # only a program can communicate

    def construct(self, grads: Sequence[Tensor], places: Sequence[int] | None = None) -> tuple[Tensor, ...]:
        weights = self._weights if places is None else [self._weights[place] for place in places]
        if len(grads) != len(weights):
            raise ValueError(f"the reducer has {len(weights)} Parameters, but got {len(grads)} gradients")
        for weight in self._weights if context._options().is_replica else ():
            if not weight.layerwise_parallel:
                replicas.mark(weight)
                read(weight)  # As the graph's state, it is compared between the ranks after every write.
        return call_as(
            "AllReduce", self._reduce, list(grads), [not weight.layerwise_parallel for weight in weights]
        )

    def _reduce(self, gradients: list[Tensor], are_shared: list[bool]) -> tuple[Tensor, ...]:
        depend_on(DistributedGradReducer, _context_mean)
        options = context._options()
        mean = _context_mean() if self.mean is None else self.mean
        degree = (self.degree or options.ranks) if mean else 1
        depend_on(replicas.batch_weight, replicas.batch_weight)
        weight = replicas.batch_weight() if mean else 1
        buckets: dict[Any, list[int]] = {}
        for index, gradient in enumerate(gradients):
            if are_shared[index]:
                buckets.setdefault(gradient.dtype if gradient.nbytes <= _SMALL_BYTES else index, []).append(
                    index
                )
        for indices in buckets.values():
            total = ops.cat([gradients[index].reshape(gradients[index].size) for index in indices])
            if total.dtype is float16:  # The sum may overflow where the mean doesn't.
                total = total.astype(float32)
            if options.ranks > 1:
                everyone = AllReduce(tuple(range(options.ranks)), options.rank)
                total = lift(everyone, _compressed(total if weight == 1 else total * weight)).astype(
                    total.dtype
                )
            start = 0
            for index in indices:
                own = gradients[index]
                part = total[start : start + own.size].reshape(own.shape)
                gradients[index] = (part if degree == 1 else part / degree).astype(own.dtype)
                start += own.size
        return tuple(gradients)


def _compressed(gradient: Tensor) -> Tensor:
    """In the type in which it travels between ranks."""
    depend_on(_compresses, _compresses)
    return lift(CastSummands(BFLOAT16), gradient) if _compresses() and gradient.dtype is float32 else gradient


def _compresses() -> bool:
    return (
        context._options().ranks > 1
        and context.get_auto_parallel_context("gradient_compression") == "bfloat16"
    )


def _context_mean() -> bool:
    return context.get_auto_parallel_context("gradients_mean")
