import numpy as np

from autopar import Tensor, ops

from . import Case, booleans, integers, normal, uniform

X, TABLE, ROWS = normal(6, 4, 5), normal(6, 4), np.array([[1, 5, 1], [0, 1, 3]], np.int32)
PAIRS = np.array([[0, 1], [5, 3], [0, 1], [2, 0], [4, 2], [5, 0]], np.int64)
MASK = booleans(6, 4)
SEGMENTS = np.array([2, 0, -1, 2, 0, 4], np.int32)
RULES = {
    "Update": lambda old, new: new,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": lambda old, new: old / new if old.dtype.kind == "f" else np.trunc(old / new),
    "Min": np.minimum,
    "Max": np.maximum,
}


def in_turn(rule, by_rows=False):
    def oracle(x, indices, updates):
        indices = indices[..., None] if by_rows else indices
        for place in np.ndindex(indices.shape[:-1]):
            x[tuple(indices[place])] = rule(x[tuple(indices[place])], updates[place])
        return x

    return oracle


def scatters(name, rule):
    by_rows, by_coordinates = getattr(ops, f"Scatter{name}")(), getattr(ops, f"ScatterNd{name}")()
    whole = [integers(-900, 900, 6, 4), ROWS, integers(1, 5, 2, 3, 4)]
    yield Case(by_rows.name, by_rows, [TABLE, ROWS, uniform(0.5, 2, 2, 3, 4)], in_turn(rule, True), state=1)
    yield Case(f"{by_rows.name} int", by_rows, whole, in_turn(rule, True), state=1)
    yield Case(
        by_coordinates.name, by_coordinates, [TABLE, PAIRS, uniform(0.5, 2, 6)], in_turn(rule), state=1
    )
    pure = getattr(ops, f"TensorScatter{name}")()
    yield Case(pure.name, pure, [X, PAIRS, uniform(0.5, 2, 6, 5)], in_turn(rule))


def by_segment(combine, empty):
    return lambda x, ids: np.stack([combine.reduce(x[ids == row], initial=empty) for row in range(5)])


def elements_in_turn(rule):
    def oracle(x, index, updates):
        for a, b, c in np.ndindex(index.shape):
            x[a, index[a, b, c], c] = rule(x[a, index[a, b, c], c], updates[a, b, c])
        return x

    return oracle


def reading(name, read, *indices):
    return Case(f"x[{name}]", read, [X, *indices], read)


def writing(name, index, shape, *indices):
    def assigned(x, value, *indices):
        x = x.copy()
        x[index(*indices)] = value
        return x

    return Case(f"x[{name}] = v", assigned, [X, normal(*shape), *indices], assigned)


def write_to_parameter(x, i):
    x[i, 1:] = 7
    x[0] += x[i]
    return x


LARGEST = np.finfo(np.float32).max
CASES = [
    Case("Gather", lambda x, i: ops.Gather()(x, i, 0), [TABLE, ROWS], lambda x, i: x[i]),
    Case("GatherV2", lambda x, i: ops.GatherV2()(x, i, -2), [X, ROWS % 4], lambda x, i: x[:, i]),
    Case(
        "SparseGatherV2", lambda x, i: ops.SparseGatherV2()(x, i, 1), [X, np.uint8(2)], lambda x, i: x[:, i]
    ),
    Case(
        "gather batch",
        lambda x, i: ops.gather(x, i, 2, 1),
        [X, integers(0, 5, 6, 3)],
        lambda x, i: np.stack([table[:, own] for table, own in zip(x, i, strict=True)]),
    ),
    Case("GatherNd", ops.GatherNd(), [X, PAIRS.reshape(3, 2, 2)], lambda x, i: x[i[..., 0], i[..., 1]]),
    Case(
        "GatherD",
        lambda x, i: ops.GatherD()(x, 1, i),
        [X, integers(-4, 4, 6, 7, 3)],
        lambda x, i: np.take_along_axis(x[..., :3], i, 1),
    ),
    Case(
        "take",
        lambda x, i: (x.take(i), x.take(i, 1, "wrap")),
        [X, integers(-9, 200, 6)],
        lambda x, i: (x.take(i.clip(-x.size, x.size - 1)), x.take(i, 1, mode="wrap")),
    ),
    Case("choose", lambda x, i: i.choose(x, "wrap"), [TABLE, ROWS[0, :, None]], lambda x, i: i.choose(x)),
    Case(
        "EmbeddingLookup",
        lambda x, i: ops.EmbeddingLookup()(x, i, 2),
        [TABLE, ROWS * 2],
        lambda x, i: np.pad(x, ((2, 9), (0, 0)))[i],
    ),
    Case(
        "OneHot",
        lambda i, on, off: ops.OneHot(1)(i, 4, on, off),
        [ROWS - 1, normal(), normal()],
        lambda i, on, off: np.where(i[:, None] == np.arange(4)[:, None], on, off),
    ),
    Case("sequence_mask", lambda n: ops.sequence_mask(n, 4), [ROWS], lambda n: np.arange(4) < n[..., None]),
    Case(
        "MaskedSelect",
        lambda x: ops.MaskedSelect()(x, Tensor(MASK[0])),
        [TABLE],
        lambda x: x[:, MASK[0]].ravel(),
    ),
    *(case for name, rule in RULES.items() for case in scatters(name, rule)),
    Case(
        "ScatterNonAliasingAdd",
        ops.ScatterNonAliasingAdd(),
        [TABLE, PAIRS, normal(6)],
        in_turn(np.add),
        state=1,
    ),
    Case(
        "ScatterNd",
        lambda i, updates: ops.ScatterNd()(i, updates, (6, 4)),
        [PAIRS, normal(6)],
        lambda i, updates: in_turn(np.add)(np.zeros((6, 4)), i, updates),
    ),
    Case(
        "SparseToDense",
        lambda i, values: ops.SparseToDense()(i, values, (6, 4)),
        [PAIRS[2:], normal(4)],
        lambda i, values: in_turn(np.add)(np.zeros((6, 4)), i, values),
    ),
    Case(
        "scatter",
        lambda x, i, updates: x.scatter(1, i, updates),
        [X, integers(-4, 4, 5, 3, 2), normal(6, 3, 2)],
        elements_in_turn(RULES["Update"]),
    ),
    Case(
        "tensor_scatter_elements",
        lambda x, i, updates: ops.tensor_scatter_elements(x, i, updates, 1, "add"),
        [X, integers(0, 4, 6, 3, 5), normal(6, 3, 5)],
        elements_in_turn(np.add),
    ),
    Case(
        "UnsortedSegmentSum",
        lambda x, i: ops.UnsortedSegmentSum()(x, i, 5),
        [X, SEGMENTS],
        by_segment(np.add, 0),
    ),
    Case(
        "UnsortedSegmentMin",
        lambda x, i: ops.UnsortedSegmentMin()(x, i, 5),
        [X.astype(np.float32), SEGMENTS],
        by_segment(np.minimum, LARGEST),
    ),
    Case(
        "UnsortedSegmentMax",
        lambda x, i: ops.UnsortedSegmentMax()(x, i, 5)[::2],
        [X, SEGMENTS],
        lambda x, i: by_segment(np.maximum, -LARGEST)(x, i)[::2],
    ),
    reading(
        "basic", lambda x: (x[1], x[:, -1, None, ::-2], x[..., 1:9], x[None, ..., 0], x[2:2], x[1, 2, 3])
    ),
    reading("lists", lambda x: (x[[1, -1, 1]], x[:, [[0], [3]], [1, 2]], x[[0, 2], :, 1], x[True])),
    reading("i", lambda x, i: (x[i], x[..., i], x[i, :, i], x[1:, 2, i]), integers(-5, 5, 3, 2)),
    reading("scalar", lambda x, i: (x[i], x[:, i, 1:3], x[i][i]), np.int32(-2)),
    reading("mask", lambda x: (x[MASK], x[:, MASK[0], 1:])),
    writing("basic", lambda: np.s_[:, 1, ::-2], (3,)),
    writing("new axes", lambda: np.s_[None, 1:5, ..., None], (1, 1, 4, 1, 5, 1)),
    writing("scalar", lambda i: np.s_[i, :, 0:2], (), np.int32(-2)),
    writing("i", lambda i: np.s_[:, i], (6, 3, 5), np.array([3, -1, 0])),
    writing("i, :, j", lambda i, j: np.s_[i, 1:, j], (2, 3, 1), ROWS, integers(-5, 5, 3)),
    writing("mask", lambda mask: mask, (5,), MASK),
    writing("known mask", lambda: MASK, (MASK.sum(), 5)),
    Case("parameter[i] = v", write_to_parameter, [TABLE, np.int32(3)], write_to_parameter, state=1),
]
