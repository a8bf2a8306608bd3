"""Functions of one element of each operand."""

from typing import Any

from ...common.dtype import as_numpy, bool_
from ...common.tensor import Tensor
from ...engine.ir.primitives import elementwise as primitives
from .._base import Operand, as_tensor, lift, op, promote

__all__ = [
    "abs",
    "add",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "cast",
    "cos",
    "div",
    "equal",
    "exp",
    "floor_div",
    "floor_mod",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "log",
    "maximum",
    "minimum",
    "mul",
    "neg",
    "not_equal",
    "pow",
    "select",
    "sin",
    "sqrt",
    "square",
    "sub",
    "where",
]


@op
def cast(x: Any, dtype: Any) -> Tensor:
    return lift(primitives.cast, x, as_numpy(dtype)) if isinstance(x, Tensor) else Tensor(x, dtype)


@op
def add(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.add, *promote(x, y))


@op
def sub(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.subtract, *promote(x, y))


@op
def mul(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.multiply, *promote(x, y))


@op
def div(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.divide, *promote(x, y, floating=True))


@op
def floor_div(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.floor_divide, *promote(x, y))


@op
def floor_mod(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.remainder, *promote(x, y))


@op
def pow(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.power, *promote(x, y))


@op
def maximum(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.maximum, *promote(x, y))


@op
def minimum(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.minimum, *promote(x, y))


@op
def equal(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.equal, *promote(x, y))


@op
def not_equal(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.not_equal, *promote(x, y))


@op
def less(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.less, *promote(x, y))


@op
def less_equal(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.less_equal, *promote(x, y))


@op
def bitwise_and(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.bitwise_and, *promote(x, y))


@op
def bitwise_or(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.bitwise_or, *promote(x, y))


@op
def bitwise_xor(x: Operand, y: Operand) -> Tensor:
    return lift(primitives.bitwise_xor, *promote(x, y))


@op
def neg(x: Operand) -> Tensor:
    return lift(primitives.negative, *promote(x))


@op
def abs(x: Operand) -> Tensor:
    return lift(primitives.absolute, *promote(x))


@op
def bitwise_not(x: Operand) -> Tensor:
    return lift(primitives.invert, *promote(x))


@op
def exp(x: Operand) -> Tensor:
    return lift(primitives.exp, *promote(x, floating=True))


@op
def log(x: Operand) -> Tensor:
    return lift(primitives.log, *promote(x, floating=True))


@op
def sqrt(x: Operand) -> Tensor:
    return lift(primitives.sqrt, *promote(x, floating=True))


@op
def sin(x: Operand) -> Tensor:
    return lift(primitives.sin, *promote(x, floating=True))


@op
def cos(x: Operand) -> Tensor:
    return lift(primitives.cos, *promote(x, floating=True))


@op
def greater(x: Operand, y: Operand) -> Tensor:
    return less(y, x)


@op
def greater_equal(x: Operand, y: Operand) -> Tensor:
    return less_equal(y, x)


@op
def square(x: Operand) -> Tensor:
    return mul(x, x)


@op
def where(condition: Any, x: Operand, y: Operand) -> Tensor:
    return lift(primitives.select, cast(as_tensor(condition), bool_), *promote(x, y))


select = where
