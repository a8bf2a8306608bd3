"""Reductions, scans and sorting. Every position is an int64."""

from typing import Any

import numpy as np

from .. import ops
from ..common.dtype import Type, int64
from ..common.tensor import Tensor
from ..ops._base import Axes, axis_of, known
from ..ops.function.statistics import Pair, at_rank, bin_sums

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "argsort", "bincount", "cdist", "count_nonzero", "cummax",
    "cummin", "cumprod", "cumsum", "diff", "kthvalue", "logsumexp", "max", "mean", "median", "min", "nansum",
    "norm", "prod", "searchsorted", "sort", "std", "std_mean", "sum", "topk", "trace", "unique", "var",
    "var_mean",
]  # fmt: skip


def _long(pair: Pair) -> Pair:
    return pair[0], pair[1].long()


def _summed_type(x: Tensor, dtype: Type | None) -> Type:
    return dtype or (x.dtype if x.is_floating_point() else int64)


def sum(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Type | None = None) -> Tensor:
    return ops.sum(input, dim, keepdim, dtype=dtype)


def nansum(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Type | None = None) -> Tensor:
    return ops.nansum(input, dim, keepdim, dtype=_summed_type(input, dtype))


def mean(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Type | None = None) -> Tensor:
    return ops.mean(input, dim, keepdim, dtype=dtype)


def prod(input: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: Type | None = None) -> Tensor:
    return ops.prod(input, dim, keepdim, dtype)


def all(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return ops.all(input, dim, keepdim)


def any(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return ops.any(input, dim, keepdim)


def count_nonzero(input: Tensor, dim: Axes = None) -> Tensor:
    return ops.count_nonzero(input, dim, dtype=int64)


def logsumexp(input: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    return ops.logsumexp(input, dim, keepdim)


def trace(input: Tensor) -> Tensor:
    return input.trace()


def amax(input: Tensor, dim: Axes = (), keepdim: bool = False) -> Tensor:
    return ops.amax(input, dim, keepdim)


def amin(input: Tensor, dim: Axes = (), keepdim: bool = False) -> Tensor:
    return ops.amin(input, dim, keepdim)


def max(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """The greatest element; with `dim`, values and positions; with a second tensor, `maximum`."""
    if isinstance(dim, Tensor):
        return ops.maximum(input, dim)
    return ops.amax(input, None, keepdim) if dim is None else ops.max(input, dim, keepdim)


def min(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return ops.minimum(input, dim)
    return ops.amin(input, None, keepdim) if dim is None else ops.min(input, dim, keepdim)


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return ops.argmax(input, dim, keepdim)


def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return ops.argmin(input, dim, keepdim).long()


def var(input: Tensor, dim: Axes = None, *, correction: int = 1, keepdim: bool = False) -> Tensor:
    return ops.var(input, dim, correction, keepdim)


def std(input: Tensor, dim: Axes = None, *, correction: int = 1, keepdim: bool = False) -> Tensor:
    return ops.std(input, dim, correction, keepdim)


def var_mean(input: Tensor, dim: Axes = None, *, correction: int = 1, keepdim: bool = False) -> Pair:
    return ops.var_mean(input, dim, correction, keepdim)


def std_mean(input: Tensor, dim: Axes = None, *, correction: int = 1, keepdim: bool = False) -> Pair:
    return ops.std_mean(input, dim, correction, keepdim)


def norm(
    input: Tensor, p: Any = "fro", dim: Axes = None, keepdim: bool = False, *, dtype: Type | None = None
) -> Tensor:
    if isinstance(p, str) and p != "fro":
        raise ValueError(f"For 'norm', 'p' should be a number or 'fro', but got {p!r}")
    return ops.vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


def cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary"
) -> Tensor:
    return ops.cdist(x1, x2, p)


def cumsum(input: Tensor, dim: int, dtype: Type | None = None) -> Tensor:
    return ops.cumsum(input, dim, _summed_type(input, dtype))


def cumprod(input: Tensor, dim: int, dtype: Type | None = None) -> Tensor:
    return ops.cumprod(input, dim, dtype)


def cummax(input: Tensor, dim: int) -> Pair:
    return ops.cummax(input, dim)


def cummin(input: Tensor, dim: int) -> Pair:
    return _long(ops.cummin(input, dim))


def diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    return ops.diff(input, n, dim, prepend, append)


def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Pair:
    return _long(ops.sort(input, dim, descending))


def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    return ops.argsort(input, dim, descending).long()


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Pair:
    return _long(ops.topk(input, k, dim, largest, sorted))


def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    if not 0 < k <= input.shape[dim]:
        raise ValueError(f"For 'kthvalue', 'k' should be from 1 to {input.shape[dim]}, but got {k}")
    return at_rank(input, k - 1, axis_of(dim, input.ndim), keepdim)


def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return input.median() if dim is None else ops.median(input, dim, keepdim)


def searchsorted(
    sorted_sequence: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    sequence = sorted_sequence if sorter is None else ops.gather_elements(sorted_sequence, -1, sorter)
    return ops.searchsorted(sequence, values, out_int32=out_int32, right=right, side=side)


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    return bin_sums(input, ops.ones_like(input, int64) if weights is None else weights, minlength)


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """They are always sorted. How many there are depends on the data, so a function that uses it runs op by op."""
    _, first, inverse, counts = np.unique(known(input), True, True, True, dim)
    values = ops.take(input, Tensor(first), dim)
    extras = [Tensor(inverse.reshape(input.shape if dim is None else -1))] * return_inverse
    extras += [Tensor(counts)] * return_counts
    return (values, *extras) if extras else values
