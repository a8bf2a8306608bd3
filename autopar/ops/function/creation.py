"""Tensors made from numbers."""

import math
from collections.abc import Sequence

import numpy as np

from ...common.dtype import Type, as_numpy, float32, float64, int32, int64
from ...common.tensor import Tensor, wrap
from ...engine.capture.state import peek
from ...engine.ir.builder import current_builder
from ...engine.ir.graph import Value
from ...engine.ir.primitives import creation, shape
from ...engine.ir.provenance import rows_of
from .._base import Operand, as_tensor, int_of, ints_of, known, lift, op, promote
from .elementwise import cast, where

__all__ = [
    "arange", "eye", "fill", "full", "full_like", "linspace", "ones", "ones_like", "range", "zeros",
    "zeros_like",
]  # fmt: skip


def positions(size: int, trailing: int = 0, dtype: Type = int32) -> Tensor:
    """0, 1, 2 and so on, along an axis that `trailing` axes of size 1 follow."""
    return lift(shape.reshape, lift(creation.iota, size, as_numpy(dtype)), (size,) + (1,) * trailing)


@op
def full(size: int | Sequence[int], fill_value: Operand, dtype: Type | None = None) -> Tensor:
    filled = lift(shape.broadcast, Tensor(fill_value, dtype), ints_of(size, "shape", least=0))
    if current_builder() is None and (rows := rows_of(size)) and not (value := peek(filled)).rows:
        return wrap(Value(value.type, value.data, rows=rows))
    return filled


@op
def fill(type: Type, shape: Sequence[int], value: Operand) -> Tensor:
    return full(shape, value, type)


@op
def zeros(size: int | Sequence[int], dtype: Type | None = None) -> Tensor:
    return full(size, 0, dtype or float32)


@op
def ones(size: int | Sequence[int], dtype: Type | None = None) -> Tensor:
    return full(size, 1, dtype or float32)


@op
def full_like(x: Operand, fill_value: Operand, dtype: Type | None = None) -> Tensor:
    x = as_tensor(x)
    return new_full(x, x.shape, fill_value, dtype)


@op
def new_full(x: Tensor, size: int | Sequence[int], fill_value: Operand, dtype: Type | None = None) -> Tensor:
    """`full`, by default of x's dtype. If it has as many rows as x, it is a rank's rows, or global, as x is."""
    filled = full(size, fill_value, dtype or x.dtype)
    is_as_long = filled.shape == x.shape or (filled.shape[:1] == x.shape[:1] and len(x) not in x.shape[1:])
    if current_builder() is not None or not x.ndim or not is_as_long:
        return filled
    # Peeking at a view of a global tensor would gather that.
    is_global = peek(x if x._base is None else x._base).is_global
    value, rows = peek(filled), None if is_global else peek(x).rows
    if not (is_global or rows) or (rows and rows.axis and filled.shape != x.shape):
        return filled
    return wrap(Value(value.type, value.data, is_global=is_global, rows=rows))


@op
def zeros_like(x: Operand, dtype: Type | None = None) -> Tensor:
    return full_like(x, 0, dtype)


@op
def ones_like(x: Operand, dtype: Type | None = None) -> Tensor:
    return full_like(x, 1, dtype)


@op
def arange(
    start: Operand = 0, end: Operand | None = None, step: Operand = 1, dtype: Type | None = None
) -> Tensor:
    given = (0, start, step) if end is None else (start, end, step)
    first, limit, stride = (np.asarray(known(number)).item() for number in given)
    if stride == 0:
        raise ValueError("'step' should not be zero")
    is_whole = all(isinstance(number, int) for number in (first, limit, stride))
    count = max(0, -((first - limit) // stride) if is_whole else math.ceil((limit - first) / stride))
    exact = positions(count, dtype=int64 if is_whole else float64) * stride + first
    return cast(exact, dtype or (int64 if is_whole else promote(*given)[0].dtype))


@op
def range(start: Operand, end: Operand, step: Operand = 1, maxlen: int = 1_000_000) -> Tensor:
    numbers = arange(start, end, step)
    if numbers.size > maxlen:
        raise ValueError(f"the result has {numbers.size} elements, but 'maxlen' is {maxlen}")
    return numbers


@op
def linspace(start: Operand, end: Operand, steps: int) -> Tensor:
    start, end = promote(start, end, floating=True)
    steps = int_of(steps, "steps", least=0)
    fraction = positions(steps, dtype=float64) / max(steps - 1, 1)
    return cast(where(fraction == 1, end, start + fraction * (cast(end, float64) - start)), start.dtype)


@op
def eye(n: int, m: int | None = None, dtype: Type | None = None) -> Tensor:
    rows, columns = int_of(n, "n", least=0), int_of(n if m is None else m, "m", least=0)
    return cast(positions(rows, 1) == positions(columns), dtype or float32)
