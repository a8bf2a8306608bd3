"""One update for several steps' gradients."""

from collections.abc import Sequence

from .. import ops
from ..common.dtype import int32
from ..common.parameter import Parameter
from ..common.tensor import Tensor
from ..engine.capture.operators import branch_on
from ..nn.cell import Cell
from ..nn.optim import Optimizer
from ..ops._settings import at_least

__all__ = ["GradientAccumulation", "gradient_accumulation_op", "gradient_clear_op"]


def gradient_accumulation_op(steps: int, total: Parameter, gradient: Tensor) -> Tensor:
    """Add a step's share of the mean gradient to `total`."""
    return total.set_data(total + gradient / steps)


def gradient_clear_op(total: Parameter) -> Tensor:
    return total.set_data(0)


class GradientAccumulation(Cell):
    """Takes a step's loss and gradients. At every `max_accumulation_step`th call the optimizer gets their mean."""

    def __init__(self, max_accumulation_step: int, optimizer: Optimizer) -> None:
        super().__init__()
        self._max_accumulation_step = at_least("max_accumulation_step", max_accumulation_step)
        self.optimizer, self.weights, self.hyper_map = optimizer, optimizer.parameters, ops.HyperMap()
        self._grad_accumulation = self.weights.clone("grad_accumulation", "zeros")
        self._accumulation_step = Parameter(Tensor(0, int32), "accumulation_step", requires_grad=False)

    def _update(self) -> None:
        self.optimizer(tuple(total.value() for total in self._grad_accumulation))
        for total in (*self._grad_accumulation, self._accumulation_step):
            gradient_clear_op(total)

    def construct(self, loss: Tensor, grads: Sequence[Tensor]) -> Tensor:
        for total, gradient in zip(self._grad_accumulation, grads, strict=True):
            gradient_accumulation_op(self._max_accumulation_step, total, gradient)
        ops.assign_add(self._accumulation_step, 1)
        branch_on(self._accumulation_step >= self._max_accumulation_step, self._update, lambda: None)
        return loss
