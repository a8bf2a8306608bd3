"""Ops in the form of NumPy's universal functions: they take anything like an array, and a dtype for the result."""

from collections.abc import Callable
from typing import Any

from ..common.tensor import Tensor
from .array_creations import asarray


def cast_to(x: Tensor, dtype: Any) -> Tensor:
    return x if dtype is None else x.astype(dtype)


def unary(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(x: Any, dtype: Any = None) -> Tensor:
        return cast_to(op(asarray(x)), dtype)

    return function


def binary(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(x1: Any, x2: Any, dtype: Any = None) -> Tensor:
        # A Python number takes the other operand's dtype.
        return cast_to(op(*(x if isinstance(x, int | float) else asarray(x) for x in (x1, x2))), dtype)

    return function
