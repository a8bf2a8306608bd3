"""Functions of one element of each operand."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ...common.dtype import as_numpy, bool_, float64
from ...common.tensor import Tensor
from ...engine.ir.primitives import elementwise as primitives
from ...engine.ir.types import ShapeError, is_float
from .._base import Operand, as_tensor, lift, one_of, op, op_named, promote
from .._promotion import combine
from ._operands import widened

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "addn", "asin", "asinh", "atan", "atan2", "atanh",
    "bessel_i0e", "bessel_i1e", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "cast", "ceil",
    "clamp", "clip", "cos", "cosh", "div", "div_no_nan", "divide", "eq", "equal", "erf", "erfc", "exp",
    "expm1", "floor", "floor_div", "floor_divide", "floor_mod", "fmod", "ge", "greater", "greater_equal",
    "gt", "inv", "le", "lerp", "less", "less_equal", "log", "log1p", "log2", "log10", "lt", "maximum",
    "minimum", "mod", "mul", "multiply", "ne", "neg", "negative", "not_equal", "pow", "real_div",
    "reciprocal", "remainder", "rint", "round", "rsqrt", "select", "sign", "sin", "sinh", "sqrt", "square",
    "squared_difference", "sub", "subtract", "tan", "trunc", "where",
]  # fmt: skip


def _unary(name: str, primitive: primitives.Elementwise, floating: bool = True) -> Callable[[Any], Tensor]:
    def function(x: Operand) -> Tensor:
        return lift(primitive, *promote(x, floating=floating))

    return op_named(name, function)


def _binary(name: str, primitive: primitives.Elementwise, **promotion: bool) -> Callable[[Any, Any], Tensor]:
    def function(x: Operand, y: Operand) -> Tensor:
        return combine(primitive, x, y, **promotion)

    return op_named(name, function)


mul = multiply = _binary("mul", primitives.multiply, scalars_are_weak=True)
real_div = _binary("real_div", primitives.divide)
"""Of integers it gives integers, rounded towards zero."""
floor_div = floor_divide = _binary("floor_div", primitives.floor_divide)
floor_mod = remainder = _binary("floor_mod", primitives.remainder)
pow = _binary("pow", primitives.power)
maximum = _binary("maximum", primitives.sharing_ties(primitives.maximum))
minimum = _binary("minimum", primitives.sharing_ties(primitives.minimum))
first_maximum = _binary("maximum", primitives.maximum)
"""`maximum`, whose first operand takes all the gradient of a tie; likewise `first_minimum`."""
first_minimum = _binary("minimum", primitives.minimum)
atan2 = _binary("atan2", primitives.atan2, floating=True)
equal = eq = _binary("equal", primitives.equal)
not_equal = ne = _binary("not_equal", primitives.not_equal)
less = lt = _binary("less", primitives.less)
less_equal = le = _binary("less_equal", primitives.less_equal)

abs = absolute = _unary("abs", primitives.absolute, floating=False)
sqrt = _unary("sqrt", primitives.sqrt)
exp = _unary("exp", primitives.exp)
expm1 = _unary("expm1", primitives.expm1)
log = _unary("log", primitives.log)
log1p = _unary("log1p", primitives.log1p)
log2 = _unary("log2", primitives.log2)
log10 = _unary("log10", primitives.log10)
erf = _unary("erf", primitives.erf)
erfc = _unary("erfc", primitives.erfc)
sin = _unary("sin", primitives.sin)
cos = _unary("cos", primitives.cos)
tan = _unary("tan", primitives.tan)
asin = _unary("asin", primitives.asin)
acos = _unary("acos", primitives.acos)
sinh = _unary("sinh", primitives.sinh)
cosh = _unary("cosh", primitives.cosh)
asinh = _unary("asinh", primitives.asinh)
acosh = _unary("acosh", primitives.acosh)
atanh = _unary("atanh", primitives.atanh)
bessel_i0e = _unary("bessel_i0e", primitives.bessel_i0e)
bessel_i1e = _unary("bessel_i1e", primitives.bessel_i1e)


def holds_floats(x: Tensor) -> bool:
    return is_float(as_numpy(x.dtype))


def _number(x: Operand) -> Tensor:
    (x,) = promote(x)
    if x.dtype is bool_:
        raise TypeError("it takes numbers, but got only booleans: cast them, or use the logical ops")
    return x


def _bits(*operands: Operand) -> list[Tensor]:
    promoted = promote(*operands)
    if holds_floats(promoted[0]):
        raise TypeError(f"it takes integers or booleans, but got {promoted[0].dtype}")
    return promoted


@op
def cast(x: Any, dtype: Any) -> Tensor:
    return lift(primitives.cast, x, as_numpy(dtype)) if isinstance(x, Tensor) else Tensor(x, dtype)


@op
def where(condition: Any, x: Operand, y: Operand) -> Tensor:
    return lift(primitives.select, cast(as_tensor(condition), bool_), *promote(x, y))


@op
def add(x: Operand, y: Operand, *, alpha: float = 1) -> Tensor:
    """`x + alpha * y`."""
    return combine(primitives.add, x, y if alpha == 1 else y * alpha)


@op
def sub(x: Operand, y: Operand, *, alpha: float = 1) -> Tensor:
    """`x - alpha * y`."""
    if isinstance(y, bool) or getattr(y, "dtype", None) is bool_:
        _number(x)
    return combine(primitives.subtract, x, y if alpha == 1 else y * alpha)


@op
def neg(x: Operand) -> Tensor:
    return lift(primitives.negative, _number(x))


@op
def sign(x: Operand) -> Tensor:
    return lift(primitives.sign, _number(x))


@op
def div(x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """True division, unless the quotient is to be rounded down ("floor") or towards zero ("trunc")."""
    one_of(rounding_mode, "rounding_mode", None, "floor", "trunc")
    if rounding_mode is None:
        return combine(primitives.divide, x, y, floating=True, scalars_are_weak=True)
    return floor_div(x, y) if rounding_mode == "floor" else trunc(real_div(x, y))


@op
def div_no_nan(x: Operand, y: Operand) -> Tensor:
    """Zero where `y` is."""
    x, y = promote(x, y)
    return where(y == 0, 0, real_div(x, where(y == 0, 1, y)))


@op
def fmod(x: Operand, y: Operand) -> Tensor:
    """The remainder that has the sign of `x`."""
    x, y = (x, y) if isinstance(y, int | float) else promote(x, y)
    flips = less(x, 0) != less(y, 0)
    return where(flips, floor_mod(x, -y), floor_mod(x, y))


@op
def addn(x: Sequence[Tensor]) -> Tensor:
    if not isinstance(x, tuple | list):
        raise TypeError(f"it takes a tuple or list of tensors, but got {type(x).__name__}")
    if len({as_tensor(term).shape for term in x}) != 1:
        raise ShapeError(f"it takes tensors of one shape, but got {[as_tensor(term).shape for term in x]}")
    terms = promote(*x)
    return cast(functools.reduce(add, map(widened, terms)), terms[0].dtype)


@op
def greater(x: Operand, y: Operand) -> Tensor:
    return less(y, x)


@op
def greater_equal(x: Operand, y: Operand) -> Tensor:
    return less_equal(y, x)


@op
def bitwise_and(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.bitwise_and, *_bits(x, y))


@op
def bitwise_or(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.bitwise_or, *_bits(x, y))


@op
def bitwise_xor(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.bitwise_xor, *_bits(x, y))


@op
def bitwise_not(x: Operand) -> Tensor:
    return lift(primitives.invert, *_bits(x))


@op
def square(x: Operand) -> Tensor:
    return mul(x, x)


@op
def squared_difference(x: Operand, y: Operand) -> Tensor:
    return square(sub(x, y))


@op
def reciprocal(x: Operand) -> Tensor:
    return div(1, x)


@op
def inv(x: Operand) -> Tensor:
    """The reciprocal in the dtype of `x`."""
    return real_div(1, x)


@op
def rsqrt(x: Operand) -> Tensor:
    return reciprocal(sqrt(x))


@op
def atan(x: Operand) -> Tensor:
    return atan2(x, 1)


@op
def floor(x: Operand) -> Tensor:
    (x,) = promote(x)
    return lift(primitives.floor, x) if holds_floats(x) else x


@op
def ceil(x: Operand) -> Tensor:
    return neg(floor(neg(x)))


@op
def trunc(x: Operand) -> Tensor:
    return where(less(x, 0), ceil(x), floor(x))


@op
def round(x: Operand, *, decimals: int = 0) -> Tensor:
    """To the nearest; a half goes to the even neighbour."""
    (x,) = promote(x)
    if decimals > 0 and holds_floats(x):
        return cast(round(widened(x) * 10.0**decimals) / 10.0**decimals, x.dtype)
    if decimals < 0:
        return cast(round(cast(x, float64) / 10**-decimals) * 10**-decimals, x.dtype)
    return lift(primitives.rint, x) if holds_floats(x) else x


@op
def clamp(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if min is None and max is None:
        raise ValueError("give a lower bound, an upper bound or both")
    raised = as_tensor(x) if min is None else first_maximum(x, min)
    return raised if max is None else first_minimum(raised, max)


@op
def lerp(x: Tensor, end: Tensor, weight: Operand) -> Tensor:
    x, end = promote(x, end, floating=True)
    return cast(widened(x) + weight * (widened(end) - widened(x)), x.dtype)


select, subtract, negative, divide, rint, clip = where, sub, neg, div, round, clamp
gt, ge, mod = greater, greater_equal, fmod
