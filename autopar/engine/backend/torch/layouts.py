"""Concatenation and padding that keep their operand's order in memory, where ATen's give contiguous results.

Otherwise rotary positions would leave a transposing copy after attention, and pooling one between convolutions.
Inductor traces these functions, so what they ask of strides is decided at compile time.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .dtypes import aten


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    order, inverse = _memory_order(max(parts, key=Tensor.numel))
    return torch.cat([part.permute(order) for part in parts], inverse[axis]).permute(inverse)


def pad(x: Tensor, axis: int, size: int, start: int, stop: int, step: int) -> Tensor:
    """Zeros, `size` long along the axis, with `x` at that slice."""
    order, inverse = _memory_order(x)
    x, axis = x.permute(order), inverse[axis]
    if step > 1:
        zeros = x.new_zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]))
        return aten.slice_scatter(zeros, x, axis, start, stop, step).permute(inverse)
    return aten.constant_pad_nd(x, [0, 0] * (x.ndim - 1 - axis) + [start, size - stop]).permute(inverse)


def _memory_order(x: Tensor) -> tuple[list[int], list[int]]:
    """The axes from the outermost to the innermost, and the inverse permutation. A broadcast axis keeps its place."""
    laid_out = [axis for axis in range(x.ndim) if x.shape[axis] > 1 and x.stride(axis)]
    by_stride = iter(sorted(laid_out, key=lambda axis: -x.stride(axis)))
    order = [next(by_stride) if axis in laid_out else axis for axis in range(x.ndim)]
    return order, [order.index(axis) for axis in range(x.ndim)]
