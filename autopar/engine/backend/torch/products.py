"""Contractions and convolutions, in the forms and layouts for which the vendors' libraries are fastest."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Proxy

from ...ir.primitives.contraction import Contract
from ...ir.primitives.windows import Convolution
from ...ir.types import TensorType
from .dtypes import aten, cast, matmul

_CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}
"""By the number of spatial axes."""


def contraction(
    primitive: Contract, types: Sequence[TensorType], device: torch.device, a: Proxy, b: Proxy
) -> Proxy:
    """One matmul, or a batch of them. `types` are those of the operands and the result.

    Letters keep their operand's order, so that reshapes stay views.
    """
    sizes, result = primitive.sizes(types[0].shape, types[1].shape), primitive.result
    left, right = primitive.left, primitive.right
    batch = [letter for letter in result if letter in left and letter in right]
    if next((letter in right for letter in result if letter not in batch), False):
        a, b, left, right = b, a, right, left  # so that the result lies in memory in its own order
    rows = [letter for letter in left if letter not in right]
    columns = [letter for letter in right if letter not in left]
    summed = [letter for letter in left if letter not in result]

    def matrices(x: Proxy, letters: str, *groups: list[str]) -> Proxy:
        groups = (batch, *groups) if batch else groups
        ordered = _permuted(x, [letters.index(letter) for group in groups for letter in group])
        return aten.reshape(ordered, [math.prod(sizes[letter] for letter in group) for group in groups])

    pair = matrices(a, left, rows, summed), matrices(b, right, summed, columns)
    product = matmul(aten.bmm if batch else aten.mm, pair, types[0].dtype, types[2].dtype, device)
    product.node.meta["columns"] = math.prod(sizes[letter] for letter in columns)
    order = batch + rows + columns
    unfolded = aten.reshape(product, [sizes[letter] for letter in order])
    return _permuted(unfolded, [order.index(letter) for letter in result])


def _permuted(x: Proxy, order: list[int]) -> Proxy:
    return x if order == sorted(order) else aten.permute(x, order)


def with_bias(terms: Sequence[Proxy], types: Sequence[TensorType]) -> Proxy | None:
    """The sum of a matmul's result and a bias, spelled so that Inductor can make it an `addmm`. None of other terms."""
    (x, bias), (type, bias_type) = terms, types
    source: Any = x.node.args[0] if x.node.target is aten.reshape else None
    if source is None or source.target is not aten.mm or not 0 < bias_type.ndim <= type.ndim:
        return None
    if not bias_type.size == bias_type.shape[-1] == type.shape[-1] == source.meta["columns"]:
        return None
    return aten.reshape(aten.add(Proxy(source, x.tracer), aten.reshape(bias, [-1])), type.shape)


def convolution(
    primitive: Convolution, types: Sequence[TensorType], device: torch.device, a: Proxy, b: Proxy
) -> Proxy:
    """`types` are those of the operands and the result."""
    windows, roles, dtype = primitive.windows, (*primitive.operands, primitive.result), types[0].dtype
    groups, outs, *kernel_rest = types[roles.index("kernel")].shape
    # oneDNN and the tensor cores want the channels last. cuDNN's plain float32 kernels want them first.
    uses_tensor_cores = dtype.itemsize == 2 or (dtype.itemsize == 4 and torch.backends.cudnn.allow_tf32)
    layouts = _CHANNELS_LAST if device.type == "cpu" or uses_tensor_cores else {}
    layout = layouts.get(len(windows), torch.contiguous_format)

    def merged(x: Proxy, role: str) -> Proxy:
        """ATen's tensors have the groups and the channels on one axis. The gradients share any copy."""
        axis = 0 if role == "kernel" else 1
        if (key := f"merged at {axis}") not in x.node.meta:
            x.node.meta[key] = aten.contiguous(aten.flatten(x, axis, axis + 1), memory_format=layout).node
        return Proxy(x.node.meta[key], x.tracer)

    a, b = map(merged, (a, b), roles)
    # ATen pads both sides alike, so any more on one side is an op of its own.
    sides = [
        (span.start, window.length - span.stop)
        for window, span in zip(windows, primitive.inside, strict=True)
    ]
    both = list(map(min, sides))
    extra = [side - min(pair) for pair in reversed(sides) for side in pair]
    geometry = [window.stride for window in windows], both, [window.dilation for window in windows]
    if primitive.result == "image":  # In cuDNN, a transposed convolution is the backward one.
        unread = [(window.length - window.span) % window.stride for window in windows]
        result = aten.convolution(b, a, None, *geometry, True, unread, groups)
        result = aten.constant_pad_nd(result, [-side for side in extra]) if any(extra) else result
    else:
        image = aten.constant_pad_nd(a, extra) if any(extra) else a
        settings = (*geometry, False, [0] * len(windows), groups)
        if primitive.result == "features":
            result = aten.convolution(image, b, None, *settings)
        else:
            shape = groups * outs, *kernel_rest
            strides = torch.empty(shape, device="meta", memory_format=layout).stride()
            kernel = aten.new_empty_strided(b, shape, strides)  # whose elements aren't read
            result = aten.convolution_backward(b, image, kernel, None, *settings, [False, True, False])[1]
    # cuDNN has no result wider than its operands, so such a one is rounded once.
    return cast(aten.reshape(result, types[2].shape), dtype, types[2].dtype)
