"""Functions of truth values, and tests of numbers."""

import math

import ml_dtypes

from ...common.dtype import as_numpy, bool_
from ...common.tensor import Tensor
from .._base import Operand, op, promote
from .elementwise import cast, holds_floats, sub, where

__all__ = [
    "approximate_equal", "isclose", "isfinite", "isinf", "isnan", "logical_and", "logical_not", "logical_or",
    "logical_xor", "masked_fill", "nan_to_num",
]  # fmt: skip


@op
def logical_and(x: Operand, y: Operand) -> Tensor:
    return cast(x, bool_) & cast(y, bool_)


@op
def logical_or(x: Operand, y: Operand) -> Tensor:
    return cast(x, bool_) | cast(y, bool_)


@op
def logical_xor(x: Operand, y: Operand) -> Tensor:
    return cast(x, bool_) ^ cast(y, bool_)


@op
def logical_not(x: Operand) -> Tensor:
    return ~cast(x, bool_)


@op
def isnan(x: Tensor) -> Tensor:
    return x != x


@op
def isinf(x: Tensor) -> Tensor:
    return abs(x) == math.inf


@op
def isfinite(x: Tensor) -> Tensor:
    return abs(x) < math.inf


@op
def approximate_equal(x: Operand, y: Operand, tolerance: float = 1e-5) -> Tensor:
    return abs(sub(*promote(x, y, floating=True))) < tolerance


@op
def isclose(
    x: Operand, y: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    x, y = promote(x, y, floating=True)
    close = (x == y) | (isfinite(y) & (abs(x - y) <= atol + rtol * abs(y)))
    return close | (isnan(x) & isnan(y)) if equal_nan else close


def largest_float(x: Tensor) -> float:
    return float(ml_dtypes.finfo(as_numpy(x.dtype)).max)


@op
def nan_to_num(
    x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """By default NaN becomes zero, and an infinity the nearest finite number."""
    if not holds_floats(x):
        return Tensor(x)
    high = largest_float(x) if posinf is None else posinf
    low = -largest_float(x) if neginf is None else neginf
    return where(isnan(x), nan or 0, where(x == math.inf, high, where(x == -math.inf, low, x)))


@op
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    if mask.dtype is not bool_:
        raise TypeError(f"'mask' should hold booleans, but holds {mask.dtype}")
    return where(mask, cast(value, x.dtype), x)
