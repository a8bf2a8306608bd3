"""A linear layer, a batch normalization and an activation in one Cell."""

from typing import Any

from ...common.tensor import Tensor
from ...ops._settings import typed
from ..cell import Cell
from .activation import LeakyReLU, get_activation
from .basic import Dense
from .conv import Conv2d
from .normalization import BatchNorm1d, BatchNorm2d

__all__ = ["Conv2dBnAct", "DenseBnAct"]


class _BnAct(Cell):
    """`activation` is a name, a Cell or an op, and `alpha` the slope of "leakyrelu". Nothing reads `after_fake`."""

    def _end_with(self, batchnorm: Cell | None, activation: Any, alpha: float, after_fake: bool) -> None:
        self.has_bn, self.has_act = batchnorm is not None, activation is not None
        self.batchnorm, self.after_fake = batchnorm, typed("after_fake", after_fake, bool)
        if isinstance(activation, str):
            activation = LeakyReLU(alpha) if activation == "leakyrelu" else get_activation(activation)
        self.activation = activation

    def _finish(self, x: Tensor) -> Tensor:
        x = x if self.batchnorm is None else self.batchnorm(x)
        return x if self.activation is None else self.activation(x)


class Conv2dBnAct(_BnAct):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        pad_mode: str = "same",
        padding: Any = 0,
        dilation: Any = 1,
        group: int = 1,
        has_bias: bool = False,
        weight_init: Any = "normal",
        bias_init: Any = "zeros",
        has_bn: bool = False,
        momentum: float = 0.997,
        eps: float = 1e-5,
        activation: Any = None,
        alpha: float = 0.2,
        after_fake: bool = True,
    ) -> None:
        super().__init__()
        window = kernel_size, stride, pad_mode, padding, dilation
        self.conv = Conv2d(in_channels, out_channels, *window, group, has_bias, weight_init, bias_init)
        self._end_with(
            BatchNorm2d(out_channels, eps, momentum) if has_bn else None, activation, alpha, after_fake
        )

    def construct(self, x: Tensor) -> Tensor:
        return self._finish(self.conv(x))


class DenseBnAct(_BnAct):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        weight_init: Any = "normal",
        bias_init: Any = "zeros",
        has_bias: bool = True,
        has_bn: bool = False,
        momentum: float = 0.9,
        eps: float = 1e-5,
        activation: Any = None,
        alpha: float = 0.2,
        after_fake: bool = True,
    ) -> None:
        super().__init__()
        self.dense = Dense(in_channels, out_channels, weight_init, bias_init, has_bias)
        self._end_with(
            BatchNorm1d(out_channels, eps, momentum) if has_bn else None, activation, alpha, after_fake
        )

    def construct(self, x: Tensor) -> Tensor:
        return self._finish(self.dense(x))
