"""Loss scaling for a step that is written as a function."""

from typing import Any

from ..common.dtype import float32
from ..common.parameter import Parameter
from ..common.tensor import Tensor
from ..engine.capture.trees import map_leaves
from ..nn import Cell, DynamicLossScaleUpdateCell
from ..nn._bounds import number
from ..ops.function._operands import like, widened


class StaticLossScaler(Cell):
    """`scale` the loss, and `unscale` its gradients. It is a Cell, so that a checkpoint can hold its state."""

    def __init__(self, scale_value: float) -> None:
        super().__init__(auto_prefix=False)
        start = Tensor(number("scale_value", scale_value, at_least=1), float32)
        self.scale_value = Parameter(start, "scale_value", requires_grad=False)

    def scale(self, inputs: Any) -> Any:
        """Each tensor keeps its dtype, except that a 0-d loss is at least float32, in which the product fits."""

        def scaled(tensor: Tensor) -> Tensor:
            product = widened(tensor) * self.scale_value
            return like(product, tensor) if tensor.ndim else product

        return map_leaves(scaled, inputs)

    def unscale(self, inputs: Any) -> Any:
        return map_leaves(lambda tensor: like(widened(tensor) / self.scale_value, tensor), inputs)

    def adjust(self, grads_finite: Tensor) -> Tensor:
        """Take note of a step."""
        return grads_finite


class DynamicLossScaler(StaticLossScaler):
    """`adjust` changes the scale as `nn.DynamicLossScaleUpdateCell` does."""

    def __init__(self, scale_value: float, scale_factor: float, scale_window: int) -> None:
        super().__init__(scale_value)
        self._update = DynamicLossScaleUpdateCell(scale_value, scale_factor, scale_window)

    def adjust(self, grads_finite: Tensor) -> Tensor:
        self._update._inline(self.scale_value, ~Tensor(grads_finite))
        return grads_finite
