"""The plainest layers."""

import math
from collections.abc import Sequence
from typing import Any

from ... import ops
from ...common.dtype import Type, float32
from ...common.initializer import Uniform
from ...common.tensor import Tensor
from ...ops._base import axis_of, call_as
from ...ops._settings import at_least, choice, fraction, typed
from ...ops.function._operands import like
from ...ops.function.padding import check_pairs
from ..cell import Cell
from ._weights import weight_and_bias
from .activation import get_activation
from .legacy import ClipByNorm, MatMul, Norm, Range

__all__ = [
    "BiDense",
    "ClipByNorm",
    "Dense",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "Flatten",
    "Identity",
    "L1Regularizer",
    "Linear",
    "MatMul",
    "Norm",
    "OneHot",
    "Pad",
    "Range",
    "Unflatten",
]


class _RowsTimesWeight(ops.Primitive):
    """MatMul by a transposed weight, of an input with any leading axes. They stay apart, to be split apart."""

    def compute(self, x: Tensor, weight: Tensor) -> Tensor:
        return ops.dense(x, weight)


class Dense(Cell):
    """`activation(x @ weight.T + bias)`, on the last axis. `activation` is a name, a Cell or an op.

    By default the weight and the bias start uniform within `in_channels ** -0.5`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        weight_init: Any = None,
        bias_init: Any = None,
        has_bias: bool = True,
        activation: Any = None,
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        self.in_channels = at_least("in_channels", in_channels)
        self.out_channels = at_least("out_channels", out_channels)
        self.has_bias = has_bias
        self.weight, self.bias = weight_and_bias(
            (out_channels, in_channels), out_channels, weight_init, bias_init, has_bias, dtype
        )
        self.matmul, self.bias_add = _RowsTimesWeight("MatMul"), ops.BiasAdd("NHWC")
        if not isinstance(activation, str | Cell | ops.Primitive | None):
            raise TypeError(
                f"For 'Dense', 'activation' should be a name, a Cell or an op, but got {activation!r}"
            )
        self.activation = get_activation(activation) if isinstance(activation, str) else activation
        self.activation_flag = self.activation is not None

    def construct(self, x: Tensor) -> Tensor:
        # Scripts pin these ops as MindSpore applies them, to a matrix.
        as_matrix = any(op.in_strategy and len(op.in_strategy[0]) == 2 for op in (self.matmul, self.bias_add))
        y = self.matmul(x.reshape(-1, x.shape[-1]) if as_matrix else x, like(self.weight, x))
        y = y if self.bias is None else self.bias_add(y, like(self.bias, y))
        y = y if self.activation is None else self.activation(y)
        return y.reshape(*x.shape[:-1], y.shape[-1]) if as_matrix else y

    def extend_repr(self) -> str:
        return f"input_channels={self.in_channels}, output_channels={self.out_channels}, has_bias={self.has_bias}"


class Linear(Dense):
    """Dense, with PyTorch's names for its settings."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        weight_init: Any = None,
        bias_init: Any = None,
        dtype: Type | None = None,
    ) -> None:
        super().__init__(in_features, out_features, weight_init, bias_init, bias, dtype=dtype or float32)
        self.in_features, self.out_features = in_features, out_features


class BiDense(Cell):
    """For each output channel, `input1 @ weight[channel] @ input2 + bias[channel]`."""

    def __init__(
        self,
        in1_channels: int,
        in2_channels: int,
        out_channels: int,
        weight_init: Any = None,
        bias_init: Any = None,
        has_bias: bool = True,
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        self.in1_channels = at_least("in1_channels", in1_channels)
        self.in2_channels = at_least("in2_channels", in2_channels)
        self.out_channels, self.has_bias = at_least("out_channels", out_channels), has_bias
        inits = (Uniform(in1_channels**-0.5) if init is None else init for init in (weight_init, bias_init))
        shape = (out_channels, in1_channels, in2_channels)
        self.weight, self.bias = weight_and_bias(
            shape, out_channels, next(inits), next(inits), has_bias, dtype
        )

    def construct(self, input1: Tensor, input2: Tensor) -> Tensor:
        y = ops.einsum("...i,oij,...j->...o", input1, like(self.weight, input1), input2)
        return y if self.bias is None else y + like(self.bias, y)


class Dropout(Cell):
    """`Dropout(0.8)` keeps 80% of the elements in training, and `Dropout(p=0.8)` drops 80%."""

    def __init__(self, keep_prob: float = 0.5, p: float | None = None, dtype: Type = float32) -> None:
        super().__init__()
        self.keep_prob = keep_prob if p is None else 1 - fraction("p", p)
        self.dropout = ops.Dropout(self.keep_prob)
        self.p = 1 - keep_prob if p is None else p

    def construct(self, x: Tensor) -> Tensor:
        return self.dropout(x)[0] if self.training and self.p and self.keep_prob != 1 else x

    def extend_repr(self) -> str:
        return f"keep_prob={self.keep_prob}"


class Dropout1d(Cell):
    """In training, drops each whole channel with probability `p`."""

    _drop = staticmethod(ops.dropout1d)

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = fraction("p", p)
        self.keep_prob = 1 - self.p

    def construct(self, x: Tensor) -> Tensor:
        return self._drop(x, self.p, self.training)


class Dropout2d(Dropout1d):
    _drop = staticmethod(ops.dropout2d)


class Dropout3d(Dropout1d):
    _drop = staticmethod(ops.dropout3d)


class Flatten(Cell):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = typed("start_dim", start_dim, int), typed("end_dim", end_dim, int)

    def construct(self, x: Tensor) -> Tensor:
        if x.ndim == self.start_dim == 1:  # a vector is a batch of numbers
            return ops.expand_dims(x, 1)
        return ops.flatten(x, start_dim=self.start_dim, end_dim=self.end_dim)


class Unflatten(Cell):
    def __init__(self, axis: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.axis, self.unflattened_size = typed("axis", axis, int), tuple(unflattened_size)

    def construct(self, input_x: Tensor) -> Tensor:
        axis = call_as("Unflatten", axis_of, self.axis, input_x.ndim)
        return input_x.reshape(*input_x.shape[:axis], *self.unflattened_size, *input_x.shape[axis + 1 :])


class Identity(Cell):
    """Gives its input. It takes and ignores any settings, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def construct(self, x: Any) -> Any:
        return x


class Pad(Cell):
    """`paddings` has `(before, after)` for each axis. `mode` is "CONSTANT", "REFLECT" or "SYMMETRIC"."""

    def __init__(self, paddings: Any, mode: str = "CONSTANT") -> None:
        super().__init__()
        self.paddings, self.mode = paddings, choice("mode", mode, ("CONSTANT", "REFLECT", "SYMMETRIC"))
        check_pairs(paddings)
        self.pad = ops.Pad(paddings) if self.mode == "CONSTANT" else ops.MirrorPad(self.mode)

    def construct(self, x: Tensor) -> Tensor:
        return self.pad(x) if self.mode == "CONSTANT" else self.pad(x, self.paddings)


class OneHot(Cell):
    def __init__(
        self,
        axis: int = -1,
        depth: int = 1,
        on_value: float = 1.0,
        off_value: float = 0.0,
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        self.onehot, self.depth, self.dtype = ops.OneHot(axis), depth, dtype
        self.on_value, self.off_value = Tensor(on_value, dtype), Tensor(off_value, dtype)

    def construct(self, indices: Tensor) -> Tensor:
        return self.onehot(indices, self.depth, self.on_value, self.off_value)


class L1Regularizer(Cell):
    """`scale` times the sum of absolute values, in float32."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        if not 0 < typed("scale", scale, float) < math.inf:
            raise ValueError(
                f"For 'L1Regularizer', 'scale' should be greater than 0 and finite, but got {scale}"
            )
        self.scale = scale

    def construct(self, weights: Tensor) -> Tensor:
        if not isinstance(weights, Tensor):
            raise TypeError(
                f"For 'L1Regularizer', 'weights' should be a Tensor, but got {type(weights).__name__}"
            )
        return self.scale * ops.sum(ops.abs(weights.astype(float32)))
