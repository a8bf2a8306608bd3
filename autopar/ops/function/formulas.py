"""Elementwise functions that are formulas in the basic ones."""

import math

from ...common.tensor import Tensor
from .._base import Operand, op, promote
from . import elementwise
from .activation import log1p_exp
from .elementwise import cast, clamp, floor_div, holds_floats, log, maximum, minimum, sqrt, where
from .logic import isinf, isnan

__all__ = [
    "addcdiv", "addcmul", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "bitwise_left_shift", "bitwise_right_shift", "copysign", "deg2rad", "exp2", "fmax", "fmin", "frac",
    "heaviside", "hypot", "invert", "isneginf", "isposinf", "logaddexp", "logaddexp2", "logit", "rad2deg",
    "signbit", "sinc", "true_divide", "xlogy",
]  # fmt: skip

arccos, arcsin, arctan, arctan2 = elementwise.acos, elementwise.asin, elementwise.atan, elementwise.atan2
arccosh, arcsinh, arctanh = elementwise.acosh, elementwise.asinh, elementwise.atanh
true_divide, invert = elementwise.div, elementwise.bitwise_not


@op
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Operand = 1) -> Tensor:
    return input + value * tensor1 * tensor2


@op
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Operand = 1) -> Tensor:
    return input + value * tensor1 / tensor2


@op
def deg2rad(x: Operand) -> Tensor:
    return elementwise.mul(x, math.pi / 180)


@op
def rad2deg(x: Operand) -> Tensor:
    return elementwise.mul(x, 180 / math.pi)


@op
def exp2(x: Operand) -> Tensor:
    return elementwise.pow(2.0, x)


@op
def frac(x: Tensor) -> Tensor:
    return x - elementwise.trunc(x)


@op
def sinc(x: Tensor) -> Tensor:
    angle = where(x == 0, 1, x) * math.pi
    return where(x == 0, 1, elementwise.sin(angle) / angle)


@op
def logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = x if eps is None else clamp(x, eps, 1 - eps)
    return log(x / (1 - x))


@op
def xlogy(x: Operand, y: Operand) -> Tensor:
    """`x * log(y)`, and 0 where `x` is 0."""
    x, y = promote(x, y, floating=True)
    return x * log(where((x == 0) & ((y <= 0) | isinf(y)), 1, y))


@op
def logaddexp(x: Operand, y: Operand) -> Tensor:
    x, y = promote(x, y, floating=True)
    ends = isinf(x) | isinf(y)
    first, second = where(ends, 0, x), where(ends, 0, y)
    high, low = where(first < second, second, first), where(first < second, first, second)
    return where(ends, maximum(x, y), high + log1p_exp(low - high))


@op
def logaddexp2(x: Operand, y: Operand) -> Tensor:
    return logaddexp(x * math.log(2), y * math.log(2)) / math.log(2)


@op
def hypot(x: Operand, y: Operand) -> Tensor:
    """`sqrt(x**2 + y**2)`, without overflow of the squares."""
    x, y = map(abs, promote(x, y, floating=True))
    high, low = where(x < y, y, x), where(x < y, x, y)
    return high * sqrt(1 + elementwise.square(low / where((high == 0) | isinf(low), 1, high)))


@op
def fmax(x: Operand, y: Operand) -> Tensor:
    """`maximum`, which ignores NaN."""
    x, y = promote(x, y)
    return maximum(where(isnan(x), y, x), where(isnan(y), x, y))


@op
def fmin(x: Operand, y: Operand) -> Tensor:
    """`minimum`, which ignores NaN."""
    x, y = promote(x, y)
    return minimum(where(isnan(x), y, x), where(isnan(y), x, y))


@op
def signbit(x: Operand) -> Tensor:
    (x,) = promote(x)
    return (x < 0) | (1 / x < 0) if holds_floats(x) else x < 0


@op
def copysign(x: Operand, y: Operand) -> Tensor:
    x, y = promote(x, y, floating=True)
    return where(signbit(y), -abs(x), abs(x))


@op
def heaviside(x: Tensor, values: Operand) -> Tensor:
    return where(x == 0, values, cast(x > 0, x.dtype))


@op
def isposinf(x: Tensor) -> Tensor:
    return x == math.inf


@op
def isneginf(x: Tensor) -> Tensor:
    return x == -math.inf


def _shift_factor(x: Operand, y: Operand) -> tuple[Tensor, Tensor, Tensor]:
    """`x`, and `2 ** y` as two factors, since the power may not fit the dtype."""
    x, y = promote(x, y)
    if holds_floats(x):
        raise TypeError(f"it takes integers, but got {x.dtype}")
    return x, 2 ** (y // 2), 2 ** (y - y // 2)


@op
def bitwise_left_shift(x: Operand, y: Operand) -> Tensor:
    x, first, second = _shift_factor(x, y)
    return x * first * second


@op
def bitwise_right_shift(x: Operand, y: Operand) -> Tensor:
    x, first, second = _shift_factor(x, y)
    return floor_div(floor_div(x, first), second)
