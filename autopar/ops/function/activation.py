"""Activation functions."""

from ...common.dtype import Type
from ...common.tensor import Tensor
from ...engine.ir.primitives import composite, elementwise
from ...engine.ir.types import ShapeError
from .._base import Axes, Operand, axes_of, axis_of, lift, op, promote
from .._settings import choice
from ._operands import like, per_channel
from .elementwise import abs, clamp, exp, first_maximum, first_minimum, maximum, minimum, where
from .slicing import part

__all__ = [
    "celu",
    "elu",
    "fast_gelu",
    "gelu",
    "glu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "log_softmax",
    "logsigmoid",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "tanh",
    "tanhshrink",
    "threshold",
]


def _floats(x: Operand) -> Tensor:
    return promote(x, floating=True)[0]


@op
def relu(x: Tensor) -> Tensor:
    return first_maximum(0, x)


@op
def relu6(x: Tensor) -> Tensor:
    return first_minimum(relu(x), 6)


@op
def leaky_relu(input: Tensor, alpha: float = 0.2) -> Tensor:
    """At 0 its slope is the mean of the two."""
    return where(input > 0, input, where(input < 0, input * alpha, input * ((1 + alpha) / 2)))


@op
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with one slope, or one for each channel, which is axis 1."""
    if weight.ndim > 1 or (weight.size != 1 and input.ndim < 2):
        raise ShapeError(f"a weight of shape {weight.shape} doesn't fit an input of shape {input.shape}")
    slope = weight.reshape(()) if weight.size == 1 else per_channel("weight", weight, input)
    return where(input > 0, input, input * like(slope, input))


@op
def elu(input_x: Tensor, alpha: float = 1.0) -> Tensor:
    x = _floats(input_x)
    return where(x > 0, x, alpha * lift(elementwise.expm1, first_minimum(x, 0)))


@op
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    if alpha == 0:
        raise ValueError("'alpha' should not be 0")
    return where(x > 0, x, alpha * lift(elementwise.expm1, first_minimum(x, 0) / alpha))


@op
def selu(input_x: Tensor) -> Tensor:
    return 1.0507009873554805 * elu(input_x, 1.6732632423543772)


@op
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """By the error function, or with `approximate="tanh"` by tanh."""
    return lift(composite.Gelu(choice("approximate", approximate, ("none", "tanh")) == "tanh"), _floats(x))


@op
def fast_gelu(x: Tensor) -> Tensor:
    return x * sigmoid(1.702 * x)


@op
def sigmoid(x: Tensor) -> Tensor:
    return lift(elementwise.sigmoid, _floats(x))


@op
def tanh(x: Tensor) -> Tensor:
    return lift(elementwise.tanh, _floats(x))


@op
def silu(x: Tensor) -> Tensor:
    return lift(composite.Silu(), _floats(x))


@op
def glu(x: Tensor, axis: int = -1) -> Tensor:
    """The first half of an axis, times the sigmoid of the second."""
    axis = axis_of(axis, x.ndim)
    half, odd = divmod(x.shape[axis], 2)
    if odd:
        raise ShapeError(f"axis {axis} of shape {x.shape} can't be halved")
    return part(x, axis, 0, half) * sigmoid(part(x, axis, half))


@op
def softplus(input: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, which never overflows; just `x` where `beta * x` is over `threshold`."""
    x = _floats(input) * beta
    return where(x > threshold, input, log1p_exp(x) / beta)


def log1p_exp(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, to full precision."""
    # Not by abs and maximum, whose slopes at 0 don't add up to a half.
    return where(x > 0, x, 0) + lift(elementwise.log1p, exp(where(x > 0, -x, x)))


@op
def logsigmoid(x: Tensor) -> Tensor:
    return -log1p_exp(-_floats(x))


@op
def mish(x: Tensor) -> Tensor:
    return x * tanh(log1p_exp(_floats(x)))


@op
def softsign(x: Tensor) -> Tensor:
    x = _floats(x)
    return x / (1 + abs(x))


@op
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    return minimum(max_val, maximum(min_val, input))


@op
def hardsigmoid(input: Tensor) -> Tensor:
    return first_minimum(6, relu(_floats(input) + 3)) / 6


@op
def hardswish(input: Tensor) -> Tensor:
    return input * (clamp(_floats(input) + 3, 0, 6) / 6)


@op
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return where(abs(_floats(input)) <= lambd, 0, input)


@op
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    if lambd < 0:
        raise ValueError(f"'lambd' should not be negative, but got {lambd}")
    x = _floats(input)
    return relu(x - lambd) - relu(-x - lambd)


@op
def softmax(x: Tensor, axis: Axes = -1, dtype: Type | None = None) -> Tensor:
    return lift(composite.Softmax(axes_of(axis, x.ndim)), _floats(x.astype(dtype or x.dtype)))


@op
def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    return lift(composite.LogSoftmax(axes_of(axis, x.ndim)), _floats(x))


@op
def softmin(x: Tensor, axis: int = -1, *, dtype: Type | None = None) -> Tensor:
    return softmax(-x, axis, dtype)


@op
def tanhshrink(x: Tensor) -> Tensor:
    return x - tanh(x)


@op
def threshold(x: Tensor, thr: float, value: float) -> Tensor:
    """`value` where `x` is at most `thr`."""
    return where(x <= thr, value, x)
