"""The arithmetic of `Attention` and `AttentionGrad`: one FusedScores each, and some work on rows around it."""

import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from .. import random
from ..builder import bind
from ..graph import Value
from ..types import INT32, accumulator, overlap, with_headroom
from .composite import MaskedSoftmax
from .contraction import Contract
from .creation import iota
from .elementwise import bitwise_and, cast, equal, exp, log, maximum, select, splitmix64, tanh
from .fused_scores import WIDTH, Axes, FusedScores, broadcast_axes, traced_lines
from .reduction import reduce
from .shape import reshape

Role = Literal["mask", "bias", "query_segments", "key_segments", "counters"]
"""A term of attention. A mask is True where a query may look, a bias is added to the scores, and a query sees only
the keys of its own segment. Dropout has a counter for each query: that of its first score (`random.counters`)."""


class Band(NamedTuple):
    """The diagonals of the scores that are visible: query i sees key j if `low <= j - i <= high`. None is no limit."""

    low: int | None = None
    high: int | None = None

    def shifted(self, first_query: int) -> "Band":
        """The band of the queries from `first_query` on, numbered from 0."""
        return Band(*(None if limit is None else limit + first_query for limit in self))

    def within(self, queries: int, keys: int) -> "Band":
        """The band without the limits that hide nothing."""
        low, high = self
        return Band(
            None if low is None or low <= 1 - queries else low,
            None if high is None or high >= keys - 1 else high,
        )

    @property
    def is_one_sided(self) -> bool:
        """Whether it has one limit only, as a causal mask has, so that some queries see far more than others."""
        return (self.low is None) != (self.high is None)

    def bounds(self, queries: range, keys: range) -> tuple[range, range]:
        """Those of the queries that see one of the keys, and those of the keys that one of the queries sees."""
        low = keys.start - queries.stop if self.low is None else self.low
        high = keys.stop - queries.start if self.high is None else self.high
        return (
            overlap(queries, range(keys.start - high, keys.stop - low)),
            overlap(keys, range(queries.start + low, queries.stop + high)),
        )

    @functools.lru_cache(maxsize=1024)  # noqa: B019 (a Band is two numbers)
    def busiest_share(self, queries: int, keys: int, slices: int, in_ring: bool = False) -> float:
        """The visible share of the scores of whichever of `slices` equal runs of queries sees the most.

        In a ring, a one-sided band's queries are in zigzag order.
        """
        if self == Band() or not queries * keys:
            return 1.0
        low, high = band = self.within(queries, keys)
        positions, slices = np.arange(queries), min(slices, queries)
        first = 0 if low is None else np.clip(positions + low, 0, keys)
        stop = np.clip(positions + (keys if high is None else high + 1), 0, keys)
        seen = np.concatenate([[0], np.cumsum(np.maximum(stop - first, 0))])
        each, extra = divmod(queries, slices)
        edges = np.arange(slices + 1) * each + np.minimum(np.arange(slices + 1), extra)
        middles = edges[:-1] + np.diff(edges) // 2
        early, late = seen[middles] - seen[edges[:-1]], seen[edges[1:]] - seen[middles]
        totals = early + (late[::-1] if in_ring and band.is_one_sided else late)
        return float(totals.max()) / (int(edges[1]) * keys)


CAUSAL = Band(high=0)

Terms = Sequence[tuple[str, Value]]


def is_visible(terms: Terms) -> Value | None:
    """Whether each query may look at each key. None if all may."""
    named, found = dict(terms), [term for role, term in terms if role == "mask"]
    if "query_segments" in named:
        found.append(equal(named["query_segments"], named["key_segments"]))
    if "first_key" in named:
        found.append(named["first_key"] <= named["keys"])
    if "last_key" in named:
        found.append(named["keys"] <= named["last_key"])
    return functools.reduce(bitwise_and, found) if found else None


def band_terms(band: Band, queries: int, keys: int) -> Terms:
    """The band as the positions that `is_visible` compares."""
    limits = zip(("first_key", "last_key"), band.within(queries, keys), strict=True)
    terms = [(role, reshape(iota(queries, INT32), (queries, 1)) + x) for role, x in limits if x is not None]
    return [*terms, ("keys", iota(keys, INT32))] if terms else []


class AttentionBody:
    def __init__(
        self,
        q: Value,
        k: Value,
        v: Value,
        terms: Terms,
        scale: float,
        band: Band,
        dropout: float,
        softcap: float,
    ) -> None:
        self.operands, self.scale, self.dropout = (q, k, v, *(term for _, term in terms)), scale, dropout
        self.softcap = softcap
        self.shape = shape = (*q.shape[:-1], k.shape[-2])
        self.queries, self.keys = q.ndim - 2, q.ndim - 1
        self.dtype, self.sums = with_headroom(q.dtype), accumulator(q.dtype)
        self.terms = [*terms, *band_terms(band, *shape[-2:])]
        if "counters" in dict(terms):
            self.terms.append(("key_counters", random.offsets(shape[-1])))

        def of_keys(x: Value) -> Axes:
            return (*(axis for axis in range(self.queries) if x.shape[axis] == shape[axis]), self.keys, WIDTH)

        self.of_scores: Axes = tuple(range(q.ndim))
        self.of_queries: Axes = (*range(self.keys), WIDTH)
        self.per_query: Axes = (*range(self.keys), None)
        self.axes = [
            self.of_queries,
            of_keys(k),
            of_keys(v),
            *(broadcast_axes(x.shape, shape) for _, x in self.terms),
        ]
        """The axes of q, k and v, without those that they are broadcast along, and then of the terms."""

    def forward(self) -> Sequence[Value]:
        def body(q: Value, k: Value, v: Value, terms: Terms) -> Sequence[Value]:
            scores = self._scores(self._products(q, k), terms)
            largest = maximum(reduce("max", scores, [self.keys]), float(np.finfo(self.sums).min))
            powers = exp(scores - largest)
            total = reduce("sum", powers, [self.keys])
            # Unless the query sees no key, the total includes exp(0).
            weights = self._dropped(powers * (1 / maximum(total, 1)), terms)
            return [self._mixed(weights, v, self.axes[2], self.of_queries), largest, total]

        out, largest, total = self._fused(body, [], [self.of_queries, self.per_query, self.per_query])
        # Outside the kernel, the logarithm takes a vector of queries at a time.
        return [cast(out, self.operands[0].dtype), largest + log(total)]

    def backward(
        self, wanted: Sequence[int], out: Value, lse: Value, d_out: Value, d_lse: Value | None = None
    ) -> Sequence[Value]:
        def body(
            q: Value, k: Value, v: Value, terms: Terms, lse: Value, delta: Value, d_out: Value
        ) -> list[Value]:
            products = self._products(q, k)
            scores = self._scores(products, terms)
            # A bias such as -1e9 on a whole row would leave no digits of the log-sum-exp for the total.
            weights = MaskedSoftmax((self.keys,))(scores) if "bias" in dict(terms) else exp(scores - lse)
            d_weights = _matmul(self.of_queries, self.axes[2], self.of_scores).unrounded(d_out, v)
            d_scores = weights * (self._dropped(d_weights, terms) - delta)
            slope: Value | float = self.scale
            if self.softcap:
                slope = self.scale - products * products * (self.scale / self.softcap**2)
            d_products = cast(d_scores * slope, self.dtype)

            def cotangent(index: int) -> Value:
                axes = self.axes[index]
                if index > 2:
                    return reduce("sum", d_scores, set(range(len(self.shape))).difference(axes))
                if index == 2:
                    return self._mixed(self._dropped(weights, terms), d_out, self.of_queries, axes)
                return self._mixed(d_products, (k, q)[index], self.axes[1 - index], axes)

            return list(map(cotangent, wanted))

        # The softmax's gradient needs the weighted mean of each row of d_weights, which is this.
        delta = reduce("sum", cast(d_out, self.sums) * cast(out, self.sums), [self.keys])
        extra = [
            (select(equal(lse, -math.inf), 0, lse), self.per_query),
            (delta if d_lse is None else delta - d_lse, self.per_query),
            (cast(d_out, self.dtype), self.of_queries),
        ]
        padded = [axes if WIDTH in axes else (None,) * (out.ndim - len(axes)) + axes for axes in self.axes]
        results = self._fused(body, extra, [padded[index] for index in wanted])
        likes = (self.operands[index] for index in wanted)
        return [reshape(cast(result, x.dtype), x.shape) for result, x in zip(results, likes, strict=True)]

    def _fused(
        self,
        body: Callable[..., Sequence[Value]],
        extra: Sequence[tuple[Value, Axes]],
        results: Sequence[Axes],
    ) -> Sequence[Value]:
        """Bind `body(q, k, v, terms, *extra)` as one FusedScores."""
        rows = [
            reshape(
                cast(x, self.dtype),
                [x.shape[-1] if axis == WIDTH else self.shape[axis or 0] for axis in axes],
            )
            for x, axes in zip(self.operands[:3], self.axes, strict=False)
        ]
        operands = [*rows, *(term for _, term in self.terms), *(value for value, _ in extra)]

        def flat(q: Value, k: Value, v: Value, *others: Value) -> Sequence[Value]:
            terms = [(role, term) for (role, _), term in zip(self.terms, others, strict=False)]
            return body(q, k, v, terms, *others[len(terms) :])

        lines = traced_lines(flat, [x.type for x in operands])
        axes = (*self.axes, *(axes for _, axes in extra))
        return bind(FusedScores(*lines, axes, tuple(results), self.queries, self.keys), operands)

    def _products(self, q: Value, k: Value) -> Value:
        products = _matmul(self.of_queries, self.axes[1], self.of_scores).unrounded(q, k)
        if self.softcap:
            return tanh(products * (self.scale / self.softcap)) * self.softcap
        return products * self.scale

    def _scores(self, scores: Value, terms: Terms) -> Value:
        for role, term in terms:
            if role == "bias":
                scores = scores + cast(term, self.sums)
        visible = is_visible(terms)
        return scores if visible is None else select(visible, scores, -math.inf)

    def _dropped(self, x: Value, terms: Terms) -> Value:
        if "counters" not in (named := dict(terms)):
            return x
        is_kept = random.uniform(splitmix64(named["counters"] + named["key_counters"])) >= self.dropout
        return select(is_kept, x * (1 / (1 - self.dropout) if self.dropout < 1 else 0.0), 0)

    def _mixed(self, weights: Value, rows: Value, axes: Axes, result: Axes) -> Value:
        return _matmul(self.of_scores, axes, result)(cast(weights, self.dtype), rows)


def _matmul(*tensors: Axes) -> Contract:
    left, right, result = ("".join(string.ascii_letters[axis or 0] for axis in axes) for axes in tensors)
    return Contract(left, right, result)
