"""Activation functions as layers."""

from ... import ops
from ...common.tensor import Tensor
from ..cell import Cell

__all__ = ["GELU", "ReLU", "Softmax"]


class ReLU(Cell):
    def construct(self, x: Tensor) -> Tensor:
        return ops.relu(x)


class GELU(Cell):
    def __init__(self, approximate: bool = True) -> None:
        super().__init__()
        self.approximate = approximate

    def construct(self, x: Tensor) -> Tensor:
        return ops.gelu(x, "tanh" if self.approximate else "none")


class Softmax(Cell):
    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.axis = axis

    def construct(self, x: Tensor) -> Tensor:
        return ops.softmax(x, self.axis)
