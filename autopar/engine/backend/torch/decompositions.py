"""Decompositions: the nodes that PyTorch has no op for, written in simpler primitives."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from ...ir.builder import trace
from ...ir.graph import Graph, Node, Value
from ...ir.primitives.collective import AllGather, AllReduce, AllToAll, Collective, ReduceScatter
from ...ir.primitives.composite import Composite, body_graph
from ...ir.primitives.contraction import Contract
from ...ir.primitives.creation import iota
from ...ir.primitives.elementwise import cast, equal, select
from ...ir.primitives.fused_scores import FusedAttention
from ...ir.primitives.indexing import Scatter
from ...ir.primitives.reduction import neutral, reduce
from ...ir.primitives.shape import concat, pad, reshape, slice_axis, transpose
from ...ir.primitives.windows import Convolution, Fold, Unfold
from ...ir.types import BOOL, INT32, INT64, accumulator
from .attention import attention_body
from .dtypes import is_integral


def decomposition(node: Node, device: torch.device) -> Graph | None:
    """A graph that computes the node, or None if it has a rule of its own."""
    if isinstance(node.primitive, FusedAttention):
        return attention_body(node, device)
    if isinstance(node.primitive, Composite):
        return body_graph(node.primitive, node.input_types)
    body = _body(node)
    return trace(lambda *operands: [body(node.primitive, *operands)], node.input_types) if body else None


def _body(node: Node) -> Callable[..., Value] | None:
    match node.primitive, node.inputs:
        case Contract(left, _, result), (a, _) if is_integral(a.dtype) or set(left) <= set(result):
            return _multiply_and_sum
        case Convolution(), (a, _) if is_integral(a.dtype):
            return _by_contraction
        case Fold(), _:
            return _sum_of_pads
        case Scatter(_, batch), (_, indices) if set(indices.shape[batch:]) <= {1}:
            return _one_hot
        case Collective(group), _ if len(group) == 1:
            return lambda _, x: x
        case Collective(), (x,):
            return _collective_body(node.primitive, x.dtype)
    return None


def _multiply_and_sum(contract: Contract, a: Value, b: Value) -> Value:
    """A contraction without a matmul, which GPUs have for floats only, and which nothing fuses with."""
    letters = contract.result + "".join(letter for letter in contract.left if letter not in contract.result)

    def aligned(x: Value, own: str) -> Value:
        ordered = transpose(x, [own.index(letter) for letter in letters if letter in own])
        return reshape(ordered, [x.shape[own.index(letter)] if letter in own else 1 for letter in letters])

    terms = aligned(a, contract.left) * aligned(b, contract.right)
    return reduce("sum", terms, range(len(contract.result), len(letters)), keep_dims=False)


def _by_contraction(convolution: Convolution, a: Value, b: Value) -> Value:
    axes = list(zip(itertools.count(3), convolution.windows, convolution.inside))
    if convolution.result == "image":
        image = convolution.as_contraction()(a, b)
        for axis, window, inside in reversed(axes):
            image = slice_axis(Fold(axis, window)(image), axis, inside)
        return image
    for axis, window, inside in axes:
        a = Unfold(axis, window)(pad(a, axis, inside, window.length))
    return convolution.as_contraction()(a, b)


def _sum_of_pads(fold: Fold, x: Value) -> Value:
    """One term for each place in a window, or for each window if there are fewer of those."""
    window, axis, last = fold.window, fold.axis, x.ndim - 1
    wide, places = cast(x, accumulator(x.dtype)), window.taps
    if window.count < window.size:
        wide = transpose(wide, [*range(axis), last, *range(axis + 1, last), axis])
        places = [range(start, start + window.span, window.dilation) for start in places[0]]
    terms = (
        pad(reshape(slice_axis(wide, last, range(at, at + 1)), wide.shape[:-1]), axis, where, window.length)
        for at, where in enumerate(places)
    )
    return cast(functools.reduce(Value.__add__, terms), x.dtype)


def _one_hot(scatter: Scatter, updates: Value, indices: Value) -> Value:
    """A scatter of one update a table, as in the gradient of cross-entropy, is a comparison, which fuses."""
    batch, features = indices.shape[: scatter.batch], updates.shape[indices.ndim :]
    ones = (1,) * len(features)
    rows = reshape(iota(scatter.rows), (scatter.rows, *ones))
    is_named = equal(reshape(cast(indices, INT64), (*batch, 1, *ones)), rows)
    return select(is_named, reshape(updates, (*batch, 1, *features)), neutral(scatter.combine, updates.dtype))


def _collective_body(collective: Collective, dtype: np.dtype) -> Callable[..., Value] | None:
    """Every rank of the group must choose alike, so this looks at nothing that differs between them."""
    if isinstance(collective, AllReduce | ReduceScatter) and (
        collective.combine != "sum" or dtype.itemsize < 4
    ):
        # NCCL and Gloo would round a 16-bit sum at every hop, and drop NaN from a maximum.
        return _scatter_and_gather if isinstance(collective, AllReduce) else _exchange_and_reduce
    if isinstance(collective, AllGather | ReduceScatter) and len(set(collective.sizes)) > 1:
        return _padded_gather if isinstance(collective, AllGather) else _padded_scatter
    if dtype == BOOL or (
        is_integral(dtype) and dtype.itemsize == 2
    ):  # which one transport or the other lacks
        return lambda _, x: cast(collective(cast(x, np.dtype(np.uint8) if dtype == BOOL else INT32)), dtype)
    return None


def _scatter_and_gather(all_reduce: AllReduce, x: Value) -> Value:
    group, rank, count = all_reduce.group, all_reduce.rank, x.type.size
    sizes = (-(-count // len(group)),) * len(group)
    flat = pad(reshape(x, [count]), 0, range(count), sum(sizes))
    whole = AllGather(group, rank, sizes)(ReduceScatter(group, rank, sizes, all_reduce.combine)(flat))
    return reshape(slice_axis(whole, 0, range(count)), x.shape)


def _exchange_and_reduce(scatter: ReduceScatter, x: Value) -> Value:
    """As many bytes as a ring sends, with each element reduced on one rank."""
    own, ranks = scatter.sizes[scatter.position], len(scatter.group)
    terms = AllToAll(scatter.group, scatter.rank, scatter.sizes, (own,) * ranks)(x)
    return reduce(scatter.combine, reshape(terms, (ranks, own, *x.shape[1:])), [0], keep_dims=False)


def _padded_gather(gather: AllGather, x: Value) -> Value:
    most = max(gather.sizes)
    whole = replace(gather, sizes=(most,) * len(gather.group))(pad(x, 0, range(x.shape[0]), most))
    return concat(_blocks(whole, range(0, whole.shape[0], most), gather.sizes), 0)


def _padded_scatter(scatter: ReduceScatter, x: Value) -> Value:
    most, starts = max(scatter.sizes), list(itertools.accumulate(scatter.sizes[:-1], initial=0))
    blocks = [pad(block, 0, range(block.shape[0]), most) for block in _blocks(x, starts, scatter.sizes)]
    own = replace(scatter, sizes=(most,) * len(blocks))(concat(blocks, 0))
    return slice_axis(own, 0, range(scatter.sizes[scatter.position]))


def _blocks(x: Value, starts: Sequence[int], sizes: Sequence[int]) -> list[Value]:
    return [slice_axis(x, 0, range(start, start + size)) for start, size in zip(starts, sizes, strict=True)]
