import numpy as np
from scipy import special

import autopar
from autopar import ops

from . import Case, integers, normal

X, MATRIX, TIED = normal(6, 4, 5), normal(6, 5), integers(0, 4, 6, 7)
REDUCTIONS = {"Sum": np.sum, "Mean": np.mean, "Prod": np.prod, "Max": np.max, "Min": np.min}
NORMS = [(None, None), (None, 1), (1, 0), (3, -1), (0, 1), (np.inf, 2), (-np.inf, 2), ("fro", (1, 2))]
NORMS += [(order, (2, 0)) for order in (1, -1, np.inf, -np.inf)]


def reductions(name, oracle, x, label=""):
    kind = getattr(ops, f"Reduce{name}")
    dtype = np.float32 if name + label == "Mean int" else x.dtype
    return Case(
        f"Reduce{name}{label}",
        lambda x: (kind()(x), kind()(x, -1), kind(True)(x, (0, 1))),
        [x],
        lambda x: [y.astype(dtype) for y in (oracle(x), oracle(x, -1), oracle(x, (0, 1), keepdims=True))],
    )


def methods(x):
    """Those that a NumPy array has too."""
    return (
        *(
            x.sum(1, None),
            x.sum(axis=(0, 2), keepdims=True, initial=3),
            x.mean(0),
            x.max(axis=1),
            x.min(axis=0),
        ),
        *(x.max(1, initial=0, where=x < 1), x.var(), x.std(1, ddof=1, keepdims=True), x.trace(1), x.cumsum()),
        *(x.cumprod(0), (x > 0).sum(0), (x > 2).any(), (x > -1).all(1)),
    )


def cumulative(x):
    onwards = x[:, ::-1].cumsum(1)[:, ::-1]
    return x.cumsum(1), onwards, x.cumsum(1) - x, onwards - x


def ordered(x, axis, descending):
    order = np.argsort(-x if descending else x, axis, kind="stable").astype(np.int32)
    return np.take_along_axis(x, order, axis), order


def in_place(x):
    order = np.sort(ordered(x, 1, True)[1][:, :3])
    return np.take_along_axis(x, order, 1), order


def searched(side):
    return lambda rows, values: np.stack(
        [np.searchsorted(*pair, side) for pair in zip(rows, values, strict=True)]
    )


CASES = [
    *(reductions(name, oracle, X) for name, oracle in REDUCTIONS.items()),
    *(reductions(name, oracle, integers(-2, 4, 3, 4), " int") for name, oracle in REDUCTIONS.items()),
    reductions("All", np.all, MATRIX > -1),
    reductions("Any", np.any, MATRIX > 1),
    Case("prod with zeros", lambda x: x.prod(1), [MATRIX * (MATRIX > -0.7)], lambda x: x.prod(1)),
    Case("mean half", ops.mean, [np.full((300, 300), 2, np.float16)], lambda x: np.float16(2)),
    Case("methods", methods, [X], methods),
    Case("ptp", lambda x: x.ptp(1), [X], lambda x: np.ptp(x, 1)),
    Case(
        "sum of 2.x",
        lambda x: (x.sum(1, True), x.sum(dim=1, keepdim=True)),
        [X],
        lambda x: [x.sum(1)[:, None]] * 2,
    ),
    Case("logsumexp", lambda x: ops.logsumexp(x + 500, 1) - 500, [X], lambda x: special.logsumexp(x, 1)),
    Case(
        "norm",
        lambda x: [ops.norm(x, *given) for given in NORMS],
        [X],
        lambda x: [np.linalg.norm(x, *given) for given in NORMS],
    ),
    Case("EqualCount", ops.EqualCount(), [TIED[0], TIED[1]], lambda x, y: np.int32([(x == y).sum()])),
    Case("Argmax", ops.Argmax(), [TIED], lambda x: x.argmax(-1).astype(np.int32)),
    Case("Argmin", ops.Argmin(0, autopar.int64), [TIED], lambda x: x.argmin(0)),
    Case("argmax of all", ops.argmax, [np.float32([[1, 9, 2], [3, np.nan, np.nan]])], lambda x: np.int64(4)),
    Case("ArgMaxWithValue", ops.ArgMaxWithValue(), [X], lambda x: (x.argmax(0), x.max(0))),
    Case(
        "ArgMinWithValue",
        ops.ArgMinWithValue(1, True),
        [X],
        lambda x: (x.argmin(1, keepdims=True), x.min(1, keepdims=True)),
    ),
    Case(
        "CumSum",
        lambda x: [ops.CumSum(a, b)(x, 1) for a in (False, True) for b in (False, True)],
        [X],
        cumulative,
    ),
    Case("Sort", ops.Sort(1), [X], lambda x: ordered(x, 1, False)),
    Case("Sort ties", ops.Sort(descending=True), [TIED], lambda x: ordered(x, 1, True)),
    Case("TopK", lambda x: ops.TopK()(x, 2), [X], lambda x: [y[..., :2] for y in ordered(x, 2, True)]),
    Case(
        "top_k",
        lambda x: ops.top_k(x, 3),
        [MATRIX],
        lambda x: (-np.sort(-x)[:, :3], np.int32(np.argsort(-x)[:, :3])),
    ),
    Case("topk unsorted", lambda x: ops.topk(x, 3, sorted=False), [MATRIX], in_place),
    Case(
        "topk smallest",
        lambda x: x.topk(2, 0, False),
        [TIED],
        lambda x: [y[:2] for y in ordered(x, 0, False)],
    ),
    Case("SearchSorted", ops.SearchSorted(), [np.sort(TIED), integers(-1, 6, 6, 3)], searched("left")),
    Case("SearchSorted right", ops.SearchSorted(right=True), [np.sort(TIED), TIED], searched("right")),
    Case(
        "searchsorted in one",
        lambda line, values: line.searchsorted(values),
        [np.float32([-1, 0, 1, np.nan]), np.float32([[0, np.nan, 5], [-3, 1, 0.5]])],
        lambda line, values: line.searchsorted(values).astype(np.int32),
    ),
    Case(
        "clip_by_value",
        lambda *xs: ops.clip_by_value(xs, -1, 0.5),
        [X, MATRIX],
        lambda *xs: [x.clip(-1, 0.5) for x in xs],
    ),
    Case(
        "clip_by_global_norm",
        lambda *xs: (ops.clip_by_global_norm(xs, 2.0), ops.clip_by_global_norm(xs, 99.0)),
        [X, MATRIX],
        lambda x, y: ([2 * z / np.linalg.norm(np.append(x, y)) for z in (x, y)], x, y),
    ),
]
