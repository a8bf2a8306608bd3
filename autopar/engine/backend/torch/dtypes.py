"""How the IR's dtypes are stored in PyTorch, and casts between them.

PyTorch has next to no arithmetic on uint16, uint32 and uint64, so those are stored as the signed type of the same
width. Sums, products and bitwise functions give the same bits either way.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Proxy

from ...ir.types import BFLOAT16, BOOL, INT64, UINT64, accumulator, is_float

aten: Any = torch.ops.aten

SIGN_BIT = -(2**63)


def is_stored_signed(dtype: np.dtype) -> bool:
    return dtype.kind == "u" and dtype.itemsize > 1


def is_integral(dtype: np.dtype) -> bool:
    return dtype.kind in "biu"


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    """The dtype that stores `dtype`."""
    return getattr(torch, dtype.name.removeprefix("u") if is_stored_signed(dtype) else dtype.name)


def stored_number(number: Any, dtype: np.dtype) -> Any:
    """The Python number that a tensor holds for `number` of `dtype`."""
    array = np.asarray(number).astype(dtype)
    return (array.view(f"i{dtype.itemsize}") if is_stored_signed(dtype) else array).item()


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A CPU tensor with the array's values, in its memory if that is contiguous."""
    # NumPy ignores the stride of an axis of size 1, and PyTorch refuses a negative one.
    if not (array.flags.c_contiguous and array.flags.aligned) or min(array.strides, default=0) < 0:
        array = np.array(array, order="C")
    if array.dtype == BFLOAT16 or is_stored_signed(array.dtype):
        bits = array.view(f"i{array.itemsize}")
        return from_numpy(bits).view(torch_dtype(array.dtype))
    if array.flags.writeable:
        return torch.from_numpy(array)
    # No program writes to its inputs or its constants, so read-only memory is safe.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array)


def to_numpy(tensor: torch.Tensor, dtype: np.dtype) -> np.ndarray:
    """An array in a CPU tensor's memory."""
    return (tensor.view(torch.int16) if dtype == BFLOAT16 else tensor).numpy().view(dtype)


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which sums and rules of several steps are computed, so that they round or wrap just once."""
    if is_integral(dtype):
        return UINT64 if dtype.kind == "u" else INT64
    return accumulator(dtype)


def cast(x: Proxy, source: np.dtype, target: np.dtype) -> Proxy:
    if source == target:
        return x
    if source == UINT64 and is_float(target):
        # The lost bit stays as a sticky one, so that the half rounds as the whole would.
        halved = _convert(aten.bitwise_or(logical_shift(x, 1), aten.bitwise_and(x, 1)), accumulator(target))
        return _convert(aten.where(x < 0, halved * 2, _convert(x, accumulator(target))), target)
    if is_stored_signed(source) and source != UINT64:
        x = aten.bitwise_and(_convert(x, INT64), np.iinfo(source).max)
    elif is_float(source) and is_integral(target) and target != BOOL:
        # Through int64, so that a number that fits only the unsigned type, or doesn't fit, wraps on any device.
        x = _convert(x, accumulator(source))
        x = _convert(aten.where(x >= 2.0**63, x - 2.0**64, x) if target == UINT64 else x, INT64)
    return _convert(x, target)


def matmul(
    op: Any, operands: Sequence[Proxy], source: np.dtype, target: np.dtype, device: torch.device | None = None
) -> Proxy:
    """`aten.mm` or `aten.bmm` with a result of `target`. Only CUDA's can be wider than their operands."""
    if source != target and device is not None and device.type == "cuda":
        return op.dtype(*operands, torch_dtype(target))
    return op(*(cast(x, source, target) for x in operands))


def logical_shift(x: Proxy, count: int) -> Proxy:
    """A right shift of 64 bits that brings in zeros."""
    return aten.bitwise_and(aten.bitwise_right_shift(x, count), 2 ** (64 - count) - 1)


def sort_key(x: Proxy, dtype: np.dtype) -> Proxy:
    """Numbers of a wide dtype that PyTorch compares as `x` should be compared. It is its own inverse."""
    return aten.bitwise_xor(x, SIGN_BIT) if dtype == UINT64 else x


def _convert(x: Proxy, target: np.dtype) -> Proxy:
    return aten._to_copy(x, dtype=torch_dtype(target))
