"""Comparisons and truth values."""

from typing import Any

from .. import ops
from ..common.tensor import Tensor
from ._ufuncs import binary, cast_to, unary
from .array_creations import asarray

__all__ = [
    "array_equal", "array_equiv", "equal", "greater", "greater_equal", "in1d", "isclose", "isfinite", "isin",
    "isinf", "isnan", "isneginf", "isposinf", "isscalar", "less", "less_equal", "logical_and", "logical_not",
    "logical_or", "logical_xor", "not_equal", "signbit", "sometrue",
]  # fmt: skip

equal, not_equal, less, less_equal = map(binary, (ops.eq, ops.ne, ops.lt, ops.le))
greater, greater_equal = map(binary, (ops.gt, ops.ge))
logical_and, logical_or, logical_xor = map(binary, (ops.logical_and, ops.logical_or, ops.logical_xor))
isnan, isinf, isfinite, signbit = map(unary, (ops.isnan, ops.isinf, ops.isfinite, ops.signbit))
isposinf, isneginf = map(unary, (ops.isposinf, ops.isneginf))


def logical_not(a: Any, dtype: Any = None) -> Tensor:
    return cast_to(ops.logical_not(a), dtype)


def isscalar(element: Any) -> bool:
    return isinstance(element, int | float | str)


def isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    return ops.isclose(a, b, rtol, atol, equal_nan)


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Tensor:
    x, y = asarray(a1), asarray(a2)
    if x.shape != y.shape:
        return Tensor(False)
    return ((x == y) | (x.isnan() & y.isnan() & equal_nan)).all()


def array_equiv(a1: Any, a2: Any) -> Tensor:
    x, y = asarray(a1), asarray(a2)
    fits = all(
        1 in sizes or sizes[0] == sizes[1] for sizes in zip(x.shape[::-1], y.shape[::-1], strict=False)
    )
    return (x == y).all() if fits else Tensor(False)


def isin(element: Any, test_elements: Any, invert: bool = False) -> Tensor:
    return (asarray(element)[..., None] == asarray(test_elements).ravel()).any(-1) ^ invert


def in1d(ar1: Any, ar2: Any, invert: bool = False) -> Tensor:
    return isin(ar1, ar2, invert).ravel()


def sometrue(a: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return asarray(a).any(axis, keepdims)
