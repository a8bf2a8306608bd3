"""The plainest layers."""

from typing import Any

from ... import ops
from ...common.initializer import initializer
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ..cell import Cell

__all__ = ["Dense", "Dropout", "Flatten"]


class Dense(Cell):
    """`x @ weight.T + bias`, on the last axis."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        weight_init: Any = "normal",
        bias_init: Any = "zeros",
        has_bias: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.has_bias = in_channels, out_channels, has_bias
        self.weight = Parameter(initializer(weight_init, (out_channels, in_channels)))
        self.bias = Parameter(initializer(bias_init, (out_channels,))) if has_bias else None
        self.matmul = ops.BatchMatMul(transpose_b=True)

    def construct(self, x: Tensor) -> Tensor:
        y = self.matmul(x, self.weight.astype(x.dtype))
        return y if self.bias is None else y + self.bias.astype(x.dtype)


class Dropout(Cell):
    """`Dropout(0.8)` keeps 80% of the elements in training, and `Dropout(p=0.8)` drops 80%."""

    def __init__(self, keep_prob: float = 0.5, p: float | None = None) -> None:
        super().__init__()
        self.p = 1 - keep_prob if p is None else p

    def construct(self, x: Tensor) -> Tensor:
        return ops.dropout(x, self.p, self.training)


class Flatten(Cell):
    def construct(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1)
