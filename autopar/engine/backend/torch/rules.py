"""Lowering rules: primitives in ATen ops. `collectives.py` and `decompositions.py` have the others."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.fx import Proxy

from ...ir.factors import Combine
from ...ir.graph import Value
from ...ir.primitive import Primitive
from ...ir.primitives.contraction import Contract
from ...ir.primitives.creation import Constant, Iota
from ...ir.primitives.elementwise import Cast, Elementwise
from ...ir.primitives.indexing import CheckIndices, Gather, Scatter
from ...ir.primitives.markers import Marker
from ...ir.primitives.reduction import Argsort, CumulativeSum, Reduce, neutral
from ...ir.primitives.shape import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from ...ir.primitives.windows import Convolution, Unfold
from ...ir.types import INT64, TensorType
from . import layouts
from .dtypes import aten, cast, is_integral, sort_key, wide_dtype
from .elementwise import elementwise
from .products import contraction, convolution, with_bias

_LEAST_EMBEDDING_WIDTH = 32


@torch.library.custom_op("autopar::sum_rows", mutates_args=())
def _sum_rows(updates: torch.Tensor, indices: torch.Tensor, rows: int) -> torch.Tensor:
    """An embedding's gradient by ATen's own kernel, which is deterministic and splits up a row that is often named.

    Inductor would replace that with `index_put`, which adds a row's updates one by one. The index `rows` is dropped.
    """
    return aten.embedding_dense_backward(updates, indices, rows + 1, rows, False)


_sum_rows.register_fake(lambda updates, indices, rows: updates.new_empty(rows + 1, updates.shape[1]))


class Emitter(Protocol):
    """What rules need of the FX graph that they add to, besides their operands."""

    device: torch.device

    def full(self, type: TensorType, number: Any) -> Proxy: ...

    def arange(self, size: int) -> Proxy: ...

    def constant(self, constant: Constant) -> Proxy: ...

    def check(self, check: CheckIndices, indices: Proxy) -> None: ...


class Context(NamedTuple):
    emit: Emitter
    operands: Sequence[TensorType]
    result: TensorType


@functools.singledispatch
def rule(primitive: Primitive, context: Context, *operands: Proxy) -> Any:
    """The node's result. It isn't empty, unless the node has effects, but its operands may be."""
    raise NotImplementedError(f"the PyTorch back end has no rule for '{primitive.name}'")


@rule.register
def _(primitive: Elementwise, context: Context, *operands: Proxy) -> Proxy:
    if primitive.function == "add" and (biased := with_bias(operands, context.operands)) is not None:
        return biased
    return elementwise(primitive, operands, context.operands[-1].dtype)


@rule.register
def _(primitive: Cast, context: Context, x: Proxy) -> Proxy:
    return cast(x, context.operands[0].dtype, primitive.dtype)


@rule.register
def _(primitive: Marker, context: Context, *operands: Proxy) -> tuple[Proxy, ...]:
    return primitive.passed(operands)


@rule.register
def _(primitive: Constant, context: Context) -> Proxy:
    value: Value = primitive.value
    is_number = value.type.size == 1 and isinstance(value.data, np.ndarray)
    # Products with a large integer, as in a hash, may wrap. C++ miscompiles a signed overflow that it can foresee.
    if is_number and not (is_integral(value.dtype) and abs(value.read().item()) >= 2**15):
        return context.emit.full(value.type, value.data)
    return context.emit.constant(primitive)


@rule.register
def _(primitive: Iota, context: Context) -> Proxy:
    return cast(context.emit.arange(primitive.size), INT64, primitive.dtype)


@rule.register
def _(primitive: Broadcast, context: Context, x: Proxy) -> Proxy:
    return aten.expand(x, primitive.shape)


@rule.register
def _(primitive: Reshape, context: Context, x: Proxy) -> Proxy:
    return aten.reshape(x, primitive.shape)


@rule.register
def _(primitive: Transpose, context: Context, x: Proxy) -> Proxy:
    return aten.permute(x, primitive.order)


@rule.register
def _(primitive: Slice, context: Context, x: Proxy) -> Proxy:
    rising = _rising(primitive.indices)
    part = aten.slice(x, primitive.axis, rising[0], rising[-1] + 1, rising.step)
    return part if rising == primitive.indices else aten.flip(part, [primitive.axis])


@rule.register
def _(primitive: Pad, context: Context, x: Proxy) -> Proxy:
    if not primitive.indices:
        return context.emit.full(context.result, 0)
    axis, rising = primitive.axis, _rising(primitive.indices)
    x = x if rising == primitive.indices else aten.flip(x, [axis])
    arguments = x, axis, primitive.size, rising[0], rising[-1] + 1, rising.step
    return x.tracer.create_proxy("call_function", layouts.pad, arguments, {})


def _rising(indices: range) -> range:
    return range(min(indices[0], indices[-1]), max(indices[0], indices[-1]) + 1, abs(indices.step))


@rule.register
def _(primitive: Concat, context: Context, *parts: Proxy) -> Proxy:
    filled = [part for part, type in zip(parts, context.operands, strict=True) if type.size]
    return parts[0].tracer.create_proxy("call_function", layouts.concat, (filled, primitive.axis), {})


@rule.register
def _(primitive: Unfold, context: Context, x: Proxy) -> Proxy:
    window = primitive.window
    return aten.slice(
        aten.unfold(x, primitive.axis, window.span, window.stride), -1, 0, None, window.dilation
    )


@rule.register
def _(primitive: Reduce, context: Context, x: Proxy) -> Proxy:
    (type,), axes = context.operands, primitive.axes
    if not type.size:
        return context.emit.full(context.result, neutral(primitive.combine, type.dtype))

    def reduced(x: Proxy) -> Proxy:
        if primitive.combine == "prod":  # which takes one axis at a time
            return functools.reduce(lambda partial, axis: aten.prod(partial, axis, True), axes, x)
        return {"sum": aten.sum, "max": aten.amax, "min": aten.amin}[primitive.combine](x, axes, True)

    return _combined(reduced, primitive.combine, x, type.dtype) if axes else x


def _combined(function: Callable[[Proxy], Proxy], combine: Combine, x: Proxy, dtype: np.dtype) -> Proxy:
    """A function that combines many elements of `x`, applied in the wide dtype."""
    wide = wide_dtype(dtype)
    ordered = (lambda x: sort_key(x, wide)) if combine in ("max", "min") else lambda x: x
    return cast(ordered(function(ordered(cast(x, dtype, wide)))), wide, dtype)


@rule.register
def _(primitive: CumulativeSum, context: Context, x: Proxy) -> Proxy:
    return _combined(lambda x: aten.cumsum(x, primitive.axis), "sum", x, context.result.dtype)


@rule.register
def _(primitive: Argsort, context: Context, x: Proxy) -> Proxy:
    dtype = context.operands[0].dtype
    keys = sort_key(cast(x, dtype, wide_dtype(dtype)), wide_dtype(dtype))
    order = aten.sort(keys, stable=True, dim=primitive.axis, descending=primitive.descending)[1]
    return order if primitive.count is None else aten.slice(order, primitive.axis, 0, primitive.count)


@rule.register
def _(primitive: Contract, context: Context, a: Proxy, b: Proxy) -> Proxy:
    if not all(type.size for type in context.operands):
        return context.emit.full(context.result, 0)
    return contraction(primitive, (*context.operands, context.result), context.emit.device, a, b)


@rule.register
def _(primitive: Convolution, context: Context, a: Proxy, b: Proxy) -> Proxy:
    if not all(type.size for type in context.operands):
        return context.emit.full(context.result, 0)
    return convolution(primitive, (*context.operands, context.result), context.emit.device, a, b)


def _rows(context: Context, indices: Proxy, rows: int) -> tuple[Proxy, Proxy]:
    """The indices as int64, and which of them are outside the table. On CUDA, one of those would be fatal."""
    wide = cast(indices, context.operands[1].dtype, INT64)
    return wide, aten.logical_or(wide < 0, wide >= rows)


def _batch_indices(context: Context, batch: int) -> list[Proxy]:
    """For each batch axis, its own index, to broadcast against the indices."""
    shape = context.operands[1].shape
    return [
        aten.reshape(context.emit.arange(shape[axis]), [-1, *[1] * (len(shape) - 1 - axis)])
        for axis in range(batch)
    ]


@rule.register
def _(primitive: Gather, context: Context, table: Proxy, indices: Proxy) -> Proxy:
    table_type, indices_type = context.operands
    if not (rows := table_type.shape[primitive.batch]):
        return context.emit.full(context.result, 0)
    indices, is_outside = _rows(context, indices, rows)
    picked = aten.index(table, [*_batch_indices(context, primitive.batch), aten.clamp(indices, 0, rows - 1)])
    ones = [1] * (context.result.ndim - indices_type.ndim)
    zero = context.emit.full(context.result.with_shape(()), 0)
    return aten.where(aten.reshape(is_outside, [*indices_type.shape, *ones]), zero, picked)


@rule.register
def _(primitive: Scatter, context: Context, updates: Proxy, indices: Proxy) -> Proxy:
    """On one flat table, with a last row that takes the updates from outside."""
    combine, result, picks = primitive.combine, context.result, context.operands[1]
    if not picks.size:
        return context.emit.full(result, neutral(combine, result.dtype))
    tables = math.prod(result.shape[: primitive.batch])
    rows, width = tables * primitive.rows, math.prod(result.shape[primitive.batch + 1 :])
    indices, is_outside = (aten.reshape(x, [tables, -1]) for x in _rows(context, indices, primitive.rows))
    firsts = aten.reshape(context.emit.arange(tables) * primitive.rows, [tables, 1])
    flat = aten.reshape(aten.masked_fill(indices + firsts, is_outside, rows), [-1])
    wide = wide_dtype(result.dtype)
    table = context.emit.full(TensorType((rows + 1, width), wide), neutral(combine, result.dtype))

    def scattered(updates: Proxy) -> Proxy:
        updates = aten.reshape(updates, [picks.size, width])
        if combine == "sum" and width >= _LEAST_EMBEDDING_WIDTH and not is_integral(wide):
            return torch.ops.autopar.sum_rows(updates, flat, rows)
        if combine == "sum":
            return aten.index_put(table, [flat], updates, True)
        each = aten.expand(aten.reshape(flat, [-1, 1]), [picks.size, width])
        if combine == "prod":
            return aten.scatter_reduce(table, 0, each, updates, "prod")
        return aten.scatter_reduce(sort_key(table, wide), 0, each, updates, f"a{combine}")

    return aten.reshape(
        aten.slice(_combined(scattered, combine, updates, result.dtype), 0, 0, rows), result.shape
    )


@rule.register
def _(primitive: CheckIndices, context: Context, indices: Proxy) -> Proxy:
    context.emit.check(primitive, cast(indices, context.result.dtype, INT64))
    return indices
