"""Arithmetic, products and reductions."""

from typing import Any

from .. import ops
from ..common.dtype import float32, int32
from ..common.tensor import Tensor
from ..ops.function.statistics import bin_sums
from ._ufuncs import binary, cast_to, unary
from .array_creations import asarray

__all__ = [
    "abs", "absolute", "add", "amax", "amin", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2",
    "arctanh", "argmax", "argmin", "around", "average", "bincount", "bitwise_and", "bitwise_not", "bitwise_or",
    "bitwise_xor", "cbrt", "ceil", "clip", "copysign", "cos", "cosh", "count_nonzero", "cumprod", "cumsum",
    "deg2rad", "diff", "divide", "divmod", "dot", "exp", "exp2", "expm1", "fabs", "fix", "float_power", "floor",
    "floor_divide", "fmod", "heaviside", "hypot", "inner", "invert", "kron", "log", "log1p", "log2", "log10",
    "logaddexp", "logaddexp2", "matmul", "max", "maximum", "mean", "min", "minimum", "mod", "multiply",
    "nanmean", "nansum", "negative", "norm", "outer", "positive", "power", "ptp", "rad2deg", "radians",
    "reciprocal", "remainder", "rint", "searchsorted", "sign", "sin", "sinh", "sqrt", "square", "std",
    "subtract", "sum", "tan", "tanh", "tensordot", "true_divide", "trunc", "var",
]  # fmt: skip

absolute, sign, square, sqrt, reciprocal = map(
    unary, (ops.abs, ops.sign, ops.square, ops.sqrt, ops.reciprocal)
)
floor, ceil, trunc, rint, invert = map(unary, (ops.floor, ops.ceil, ops.trunc, ops.round, ops.invert))
exp, exp2, expm1, deg2rad, rad2deg = map(unary, (ops.exp, ops.exp2, ops.expm1, ops.deg2rad, ops.rad2deg))
log, log2, log10, log1p = map(unary, (ops.log, ops.log2, ops.log10, ops.log1p))
sin, cos, tan, sinh, cosh, tanh = map(unary, (ops.sin, ops.cos, ops.tan, ops.sinh, ops.cosh, ops.tanh))
arcsin, arccos, arctan = map(unary, (ops.asin, ops.acos, ops.atan))
arcsinh, arccosh, arctanh = map(unary, (ops.asinh, ops.acosh, ops.atanh))
cbrt = unary(lambda x: ops.copysign(ops.abs(x) ** (1 / 3), x))
add, subtract, multiply, divide, power = map(binary, (ops.add, ops.sub, ops.mul, ops.div, ops.pow))
floor_divide, remainder, fmod, matmul = map(binary, (ops.floor_div, ops.floor_mod, ops.fmod, ops.matmul))
maximum, minimum, arctan2, hypot = map(binary, (ops.maximum, ops.minimum, ops.atan2, ops.hypot))
logaddexp, logaddexp2 = map(binary, (ops.logaddexp, ops.logaddexp2))
copysign, heaviside = map(binary, (ops.copysign, ops.heaviside))
bitwise_and, bitwise_or, bitwise_xor = map(binary, (ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor))
float_power = binary(lambda x, y: ops.pow(ops.cast(x, float32), y))
abs = fabs = absolute
fix, radians, bitwise_not, true_divide, mod = trunc, deg2rad, invert, divide, remainder


def negative(a: Any, dtype: Any = None) -> Tensor:
    return cast_to(-asarray(a), dtype)


def positive(a: Any, dtype: Any = None) -> Tensor:
    return cast_to(+asarray(a), dtype)


def divmod(x1: Any, x2: Any, dtype: Any = None) -> tuple[Tensor, Tensor]:
    return floor_divide(x1, x2, dtype), remainder(x1, x2, dtype)


def around(a: Any, decimals: int = 0) -> Tensor:
    return ops.round(asarray(a), decimals=decimals)


def clip(x: Any, xmin: Any, xmax: Any, dtype: Any = None) -> Tensor:
    return asarray(x).clip(xmin, xmax, dtype)


def dot(a: Any, b: Any) -> Tensor:
    x, y = asarray(a), asarray(b)
    return ops.dot(x, y) if x.ndim and y.ndim else x * y


def inner(a: Any, b: Any) -> Tensor:
    return ops.inner(asarray(a), asarray(b))


def outer(a: Any, b: Any) -> Tensor:
    return ops.outer(asarray(a).ravel(), asarray(b).ravel())


def kron(a: Any, b: Any) -> Tensor:
    return ops.kron(asarray(a), asarray(b))


def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    return ops.tensor_dot(asarray(a), asarray(b), axes)


def sum(a: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False, initial: Any = None) -> Tensor:
    return asarray(a).sum(axis, dtype, keepdims, initial=initial)


def mean(a: Any, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> Tensor:
    return ops.mean(asarray(a), axis, keepdims, dtype=dtype)


def nansum(a: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return ops.nansum(asarray(a), axis, keepdims, dtype=dtype)


def nanmean(a: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return ops.nanmean(asarray(a), axis, keepdims, dtype=dtype)


def average(x: Any, axis: Any = None, weights: Any = None, returned: bool = False) -> Any:
    x = asarray(x)
    shares = ops.ones_like(x) if weights is None else asarray(weights)
    if shares.shape != x.shape:
        shares = shares.reshape((-1,) + (1,) * (x.ndim - range(x.ndim)[axis] - 1)).broadcast_to(x.shape)
    result = (x * shares).sum(axis) / (total := shares.sum(axis))
    return (result, total) if returned else result


def var(x: Any, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
    return ops.var(asarray(x), axis, ddof, keepdims)


def std(x: Any, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
    return ops.std(asarray(x), axis, ddof, keepdims)


def amax(a: Any, axis: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True) -> Tensor:
    return ops.amax(asarray(a), axis, keepdims, initial, where)


def amin(a: Any, axis: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True) -> Tensor:
    return ops.amin(asarray(a), axis, keepdims, initial, where)


max, min = amax, amin


def ptp(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return asarray(x).ptp(axis, keepdims)


def argmax(a: Any, axis: int | None = None) -> Tensor:
    return ops.max(asarray(a), axis)[1]


def argmin(a: Any, axis: int | None = None) -> Tensor:
    return ops.min(asarray(a), axis)[1]


def count_nonzero(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return ops.count_nonzero(asarray(x), axis, keepdims)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    return ops.norm(asarray(x), ord, axis, keepdims)


def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    return ops.cumsum(asarray(a), axis, dtype)


def cumprod(a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    return ops.cumprod(asarray(a).ravel() if axis is None else asarray(a), axis or 0, dtype)


def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    return ops.diff(asarray(a), n, axis, prepend, append)


def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
    return asarray(a).searchsorted(asarray(v), side, sorter)


def bincount(x: Any, weights: Any = None, minlength: int = 0, length: int | None = None) -> Tensor:
    """With `length` it can be compiled, and larger numbers aren't counted."""
    x = asarray(x)
    terms = ops.ones_like(x, int32) if weights is None else asarray(weights)
    return bin_sums(x, terms, minlength) if length is None else ops.unsorted_segment_sum(terms, x, length)
