"""Adding up the gradients of ranks that each train on their own batch."""

from collections.abc import Iterable, Sequence

from ... import context
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ..cell import Cell

__all__ = ["DistributedGradReducer"]


class DistributedGradReducer(Cell):
    def __init__(self, parameters: Iterable[Parameter]) -> None:
        super().__init__(auto_prefix=False)

    def construct(self, grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if context._options().ranks > context._options().devices:
            raise NotImplementedError("there is no all-reduce yet")
        return tuple(grads)
