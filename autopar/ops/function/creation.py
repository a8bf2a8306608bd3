"""Tensors made from numbers."""

import math
from collections.abc import Sequence

from ...common.dtype import Type, as_numpy, float32, int64
from ...common.tensor import Tensor
from ...engine.ir.primitives import creation, shape
from .._base import Operand, lift, op
from .elementwise import cast

__all__ = ["arange", "full", "ones", "ones_like", "zeros", "zeros_like"]


@op
def full(size: int | Sequence[int], fill_value: Operand, dtype: Type | None = None) -> Tensor:
    return lift(shape.broadcast, Tensor(fill_value, dtype), (size,) if isinstance(size, int) else size)


@op
def zeros(size: int | Sequence[int], dtype: Type | None = None) -> Tensor:
    return full(size, 0, dtype or float32)


@op
def ones(size: int | Sequence[int], dtype: Type | None = None) -> Tensor:
    return full(size, 1, dtype or float32)


@op
def zeros_like(x: Tensor, dtype: Type | None = None) -> Tensor:
    return zeros(x.shape, dtype or x.dtype)


@op
def ones_like(x: Tensor, dtype: Type | None = None) -> Tensor:
    return ones(x.shape, dtype or x.dtype)


@op
def arange(start: float = 0, end: float | None = None, step: float = 1, dtype: Type | None = None) -> Tensor:
    start, end = (0, start) if end is None else (start, end)
    natural = int64 if all(isinstance(number, int) for number in (start, end, step)) else float32
    count = max(0, math.ceil((end - start) / step))
    return cast(lift(creation.iota, count, as_numpy(natural)) * step + start, dtype or natural)
