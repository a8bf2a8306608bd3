"""Elementwise functions and products."""

from collections.abc import Callable
from typing import Any

from .. import ops
from ..common.dtype import float64
from ..common.tensor import Tensor
from ..ops import addbmm, addmm, addmv, einsum
from ..ops._base import Operand, call_as
from ..ops.function._operands import require_ndim

__all__ = [
    "abs", "acos", "acosh", "add", "addbmm", "addcdiv", "addcmul", "addmm", "addmv", "allclose", "arccos",
    "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "asin", "asinh", "atan", "atan2", "atanh",
    "baddbmm", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "bmm", "ceil", "clamp", "clip", "cos",
    "cosh", "cross", "div", "divide", "dot", "einsum", "eq", "equal", "erf", "erfc", "exp", "exp2", "expm1", "fix",
    "float_power", "floor", "floor_divide", "fmod", "frac", "ge", "greater", "greater_equal", "gt", "isclose",
    "isfinite", "isinf", "isnan", "isneginf", "le", "lerp", "less", "less_equal", "log", "log1p", "log2", "log10",
    "logaddexp", "logaddexp2", "logical_and", "logical_not", "logical_or", "logical_xor", "lt", "matmul",
    "maximum", "minimum", "mm", "mul", "mv", "nan_to_num", "ne", "neg", "negative", "not_equal", "outer", "pow",
    "reciprocal", "remainder", "round", "rsqrt", "sign", "sin", "sinc", "sinh", "sqrt", "square", "sub", "tan",
    "tanh", "trunc", "where", "xlogy",
]  # fmt: skip


def unary(op: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda input: op(input)


def _binary(op: Callable[..., Tensor]) -> Callable[[Operand, Operand], Tensor]:
    return lambda input, other: op(input, other)


abs, neg, sign, square, reciprocal = map(unary, (ops.abs, ops.neg, ops.sign, ops.square, ops.reciprocal))
floor, ceil, trunc, frac = map(unary, (ops.floor, ops.ceil, ops.trunc, ops.frac))
sqrt, rsqrt, exp, exp2, expm1 = map(unary, (ops.sqrt, ops.rsqrt, ops.exp, ops.exp2, ops.expm1))
log, log2, log10, log1p, erf, erfc = map(unary, (ops.log, ops.log2, ops.log10, ops.log1p, ops.erf, ops.erfc))
sin, cos, tan, sinc = map(unary, (ops.sin, ops.cos, ops.tan, ops.sinc))
sinh, cosh, tanh = map(unary, (ops.sinh, ops.cosh, ops.tanh))
arcsin, arccos, arctan = asin, acos, atan = tuple(map(unary, (ops.asin, ops.acos, ops.atan)))
arcsinh, arccosh, arctanh = asinh, acosh, atanh = tuple(map(unary, (ops.asinh, ops.acosh, ops.atanh)))
isinf, isfinite, isneginf = map(unary, (ops.isinf, ops.isfinite, ops.isneginf))
logical_not, bitwise_not = map(unary, (ops.logical_not, ops.bitwise_not))

mul, floor_divide, remainder, fmod = map(_binary, (ops.mul, ops.floor_div, ops.floor_mod, ops.fmod))
maximum, minimum, atan2, matmul = map(_binary, (ops.maximum, ops.minimum, ops.atan2, ops.matmul))
logaddexp, logaddexp2, xlogy = map(_binary, (ops.logaddexp, ops.logaddexp2, ops.xlogy))
eq, ne, lt, le, gt, ge = map(_binary, (ops.eq, ops.ne, ops.lt, ops.le, ops.gt, ops.ge))
logical_and, logical_or, logical_xor = map(_binary, (ops.logical_and, ops.logical_or, ops.logical_xor))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, (ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor))
not_equal, less, less_equal, greater, greater_equal = ne, lt, le, gt, ge
negative, fix, arctan2 = neg, trunc, atan2


def isnan(tensor: Tensor) -> Tensor:
    return ops.isnan(tensor)


def add(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    return ops.add(input, other, alpha=alpha)


def sub(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    return ops.sub(input, other, alpha=alpha)


def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    return ops.div(input, other, rounding_mode=rounding_mode)


def pow(input: Operand, exponent: Operand) -> Tensor:
    return ops.pow(input, exponent)


def float_power(input: Operand, exponent: Operand) -> Tensor:
    return ops.pow(ops.cast(input, float64), ops.cast(exponent, float64))


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    return ops.round(input, decimals=decimals)


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    return ops.clamp(input, min, max)


def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    return ops.lerp(input, end, weight)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return ops.addcmul(input, tensor1, tensor2, value)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return ops.addcdiv(input, tensor1, tensor2, value)


def nan_to_num(input: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    return ops.nan_to_num(input, nan, posinf, neginf)


def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    if input is None and other is None:
        return ops.nonzero(condition, as_tuple=True)
    return ops.where(condition, input, other)


def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    return ops.isclose(input, other, rtol, atol, equal_nan)


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    return input.allclose(other, rtol, atol, equal_nan)


def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    call_as("mm", require_ndim, "input", input, 2)
    return ops.matmul(input, mat2)


def mv(input: Tensor, vec: Tensor) -> Tensor:
    return ops.mv(input, vec)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    return ops.bmm(input, mat2)


def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return ops.baddbmm(input, batch1, batch2, beta, alpha)


def dot(input: Tensor, other: Tensor) -> Tensor:
    return ops.einsum("i,i", input, other)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    return ops.outer(input, vec2)


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    return ops.cross(input, other, dim)


divide, clip = div, clamp
