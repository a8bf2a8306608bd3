"""Type promotion: the dtype of a result, and the dtype in which it is computed."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ..common.tensor import Tensor, wrap
from ..engine.capture.state import is_number, number_dtype, read
from ..engine.ir.graph import Value, constant
from ..engine.ir.primitives.elementwise import Elementwise, cast
from ..engine.ir.types import BOOL, FLOAT32, FLOAT64, INT64, UINT64, accumulator, is_float

Item = Value | float


def promote(*operands: Any, floating: bool = False) -> list[Tensor]:
    """The operands in one dtype, a float one if `floating`.

    Floats win over integers whatever their widths, and a Python number takes the tensors' dtype if that is
    of its own kind or a wider one.
    """
    items = _items(operands)
    dtype = _result_dtype(items, list(map(is_number, operands)), floating)
    return [wrap(_converted(item, dtype)) for item in items]


def combine(
    primitive: Elementwise, *operands: Any, floating: bool = False, scalars_are_weak: bool = False
) -> Tensor:
    """An elementwise primitive applied to promoted operands.

    If the result's dtype can't hold an operand, as float16 can't hold 65536, a wider dtype computes, and only
    the result is narrowed. With `scalars_are_weak`, a tensor without dimensions promotes like a Python number.
    """
    items, weak = _items(operands), list(map(is_number, operands))
    if scalars_are_weak and any(isinstance(item, Value) and item.ndim for item in items):
        weak = [not isinstance(item, Value) or not item.ndim for item in items]
    dtype, compares = _result_dtype(items, weak, floating), primitive.result is not None
    working = dtype if all(_holds(dtype, item, compares) for item in items) else _wider(dtype)
    result = primitive(*(_converted(item, working) for item in items))
    return wrap(result if compares else cast(result, dtype))


def _items(operands: Sequence[Any]) -> list[Item]:
    if any(x is None for x in operands):
        raise TypeError("an operand should be a tensor or a number, but got None")
    return [
        x if isinstance(x, bool | int | float) else read(x if isinstance(x, Tensor) else Tensor(x))
        for x in operands
    ]


def _kind(dtype: np.dtype) -> int:
    return 0 if dtype == BOOL else 3 if dtype.kind == "c" else 2 if is_float(dtype) else 1


def _result_dtype(items: Sequence[Item], weak: Sequence[bool], floating: bool) -> np.dtype:
    dtypes = [item.dtype if isinstance(item, Value) else number_dtype(item) for item in items]
    kind = max(2 * floating, *map(_kind, dtypes))
    found = [(dtype, is_weak) for dtype, is_weak in zip(dtypes, weak, strict=True) if _kind(dtype) == kind]
    widest = {dtype for dtype, is_weak in found if not is_weak} or {dtype for dtype, _ in found} or {FLOAT32}
    # NumPy has no common type for float16 and bfloat16.
    return widest.pop() if len(widest) == 1 else np.result_type(*map(accumulator, widest))


@functools.cache
def _integers(dtype: np.dtype) -> range:
    return range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)


def _holds(dtype: np.dtype, item: Item, compares: bool) -> bool:
    """Whether the dtype is wide enough to compute with the operand."""
    if dtype.kind in "iu":
        if isinstance(item, Value):
            return dtype.itemsize == 8 or np.can_cast(item.dtype, dtype)
        return int(item) in _integers(dtype)
    if accumulator(dtype) == dtype:
        return True
    if isinstance(item, Value):
        return item.dtype == dtype or item.dtype.itemsize == 1
    if not item or not math.isfinite(item):
        return True
    if compares and isinstance(item, float):  # `x == 0.1` means the 0.1 that `x` can hold
        limits = ml_dtypes.finfo(dtype)
        return float(limits.smallest_subnormal) <= abs(item) <= float(limits.max)
    return float(constant(float(item), dtype).read()) == item


def _wider(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if is_float(dtype) else FLOAT64 if dtype in (INT64, UINT64) else INT64


def _converted(item: Item, dtype: np.dtype) -> Value:
    if isinstance(item, Value):
        return cast(item, dtype)
    if dtype.kind in "iu" and int(item) not in _integers(dtype):
        raise ValueError(f"{dtype.name} can't hold {item}: cast the tensor to a wider dtype")
    return constant(item, dtype)
