"""Sums of elements at known places along one axis: a product with a sparse matrix.

Its gradient is the product with the transposed matrix, so it too gathers, which fuses and needs no scatter.
"""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...common.tensor import Tensor, wrap
from ...engine.capture.state import read
from ...engine.ir.graph import Value
from ...engine.ir.primitive import Cotangents
from ...engine.ir.primitives.markers import OwnGradient
from .._base import lift
from ._operands import widened
from ._spatial import along
from .elementwise import holds_floats
from .indexing import pick
from .reduction import sum

NOWHERE = -1
"""The place of a tap that finds 0."""

_UNROLLED = 8
"""The most taps that are an op each."""

_LARGEST_PLANE = 1 << 16
"""Bounds the tables that list every element of several axes."""

_MOST_PADDING = 4
"""How many times its entries the transposed table may hold. Beyond that a scatter does less work."""


class Taps(NamedTuple):
    """New element `i` is the sum over `tap` of `weights[tap, i] * x[places[tap, i]]`."""

    places: np.ndarray
    weights: np.ndarray | float = 1.0

    def transposed(self, length: int) -> "Taps | None":
        """The taps of the gradient by an axis of that length, unless a few elements have most of them."""
        count = self.places.shape[1]
        weights = np.broadcast_to(self.weights, self.places.shape)
        used = (self.places != NOWHERE) & (weights != 0)
        pairs, pair_of = np.unique((self.places * count + np.arange(count))[used], return_inverse=True)
        sources, readers = np.divmod(pairs, count)
        taps = np.arange(len(pairs)) - np.searchsorted(sources, sources)
        shape = (taps.max(initial=0) + 1, length)
        if shape[0] * length > _MOST_PADDING * max(len(pairs), length):
            return None
        places, shares = np.full(shape, NOWHERE), np.ones(shape)
        places[taps, sources], shares[taps, sources] = readers, np.bincount(pair_of, weights[used])
        return Taps(places, shares)


def at_places(x: Tensor, axis: int, places: np.ndarray) -> Tensor:
    return pick(x, Tensor(places.astype(np.int32)), axis)


def resampled(x: Tensor, axis: int, taps: Taps) -> Tensor:
    def weighted(terms: Tensor, weights: np.ndarray) -> Tensor:
        if (weights == 1).all():
            return terms
        return terms * along(weights, axis, x).reshape(weights.shape + (1,) * (x.ndim - axis - 1))

    weights = np.broadcast_to(taps.weights, taps.places.shape)
    if len(weights) > _UNROLLED:
        y = sum(weighted(at_places(x, axis, taps.places.T), weights.T), axis + 1)
    else:
        terms = (at_places(x, axis, places) for places in taps.places)
        y = functools.reduce(operator.add, map(weighted, terms, weights))
    return with_gradient_of(taps, x, axis, y)


def picked(x: Tensor, places: Mapping[int, np.ndarray]) -> Tensor:
    """The elements at those places along some axes. A plane of moderate size takes one pass, and not two."""
    axes, counts = sorted(places), [len(places[axis]) for axis in sorted(places)]
    if len(axes) > 1 and axes[-1] - axes[0] == len(axes) - 1 and x.size:
        before, lengths, after = x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1], x.shape[axes[-1] + 1 :]
        readers = math.prod(np.bincount(each).max(initial=0) for each in places.values())
        if readers <= _UNROLLED and max(math.prod(counts), math.prod(lengths)) <= _LARGEST_PLANE:
            flat = np.ravel_multi_index(np.ix_(*(places[axis] for axis in axes)), lengths)
            y = picked(x.reshape(*before, math.prod(lengths), *after), {axes[0]: flat.ravel()})
            return y.reshape(*before, *counts, *after)
    for axis in reversed(axes):
        x = resampled(x, axis, Taps(places[axis][None]))
    return x


def with_gradient_of(taps: Taps, x: Tensor, axis: int, y: Tensor) -> Tensor:
    """`y`, which is `x` resampled by `taps`, however it was computed."""
    if not holds_floats(x) or not y.size or not (transposed := taps.transposed(x.shape[axis])):
        return y

    def gradient(_: Sequence[Value], __: Sequence[Value], cotangents: Sequence[Value]) -> Cotangents:
        d_out = wrap(cotangents[0])
        return [read(resampled(widened(d_out), axis, transposed).astype(d_out.dtype))]

    return lift(OwnGradient(1, gradient), x, y)
