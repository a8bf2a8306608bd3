"""Dtypes, the names of arguments, and what is refused."""

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, ops
from autopar.common import dtype

X, ROWS = Tensor(np.ones((2, 3), np.float32)), Tensor([0, 1])


@pytest.mark.parametrize("kind", [*dtype.int_type, *dtype.uint_type, *dtype.float_type], ids=str)
def test_every_dtype_is_kept(kind, mode):
    def compute(x, y, lib):
        z = x.copy()
        z[[1, 0], 1:] = y[:2]
        arithmetic = (x + y, x * y - 1, x // y, x % y, y**2, abs(x), lib.maximum(x, y), lib.fmod(x, y))
        rearranged = (z, x.T[::-1], lib.tile(x, (2, 1)), lib.tril(x), lib.where(x > y, x, y))
        return *arithmetic, *rearranged, x @ y, x.max(axis=1), lib.sign(x)

    x, y = np.array([[5, 1, 7], [4, 9, 2]]), np.array([2, 3, 1])
    found = autopar.jit(compute) if mode == "graph" else compute
    for mine, theirs in zip(found(Tensor(x, kind), Tensor(y, kind), ops), compute(x, y, np), strict=True):
        assert (mine.dtype, mine.astype(autopar.int64).tolist()) == (kind, theirs.tolist())


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (dtype.int64, dtype.float16, dtype.float16),
        (dtype.uint8, dtype.int8, dtype.int16),
        (dtype.bool_, dtype.int32, dtype.int32),
        (dtype.float16, dtype.bfloat16, dtype.float32),
        (dtype.int32, 1.5, dtype.float32),
        (dtype.float16, 1.5, dtype.float16),
        (dtype.int8, 2, dtype.int8),
    ],
)
def test_promotion(left, right, result):
    x, y = Tensor(1, left), Tensor(1, right) if isinstance(right, dtype.Type) else right
    assert (x * y).dtype is (y * x).dtype is result


def test_an_argument_has_all_its_names():
    for found in (
        ops.sum(input=X, dim=1, keepdim=True),
        ops.sum(x=X, axis=1, keep_dims=True),
        X.sum(axis=1, keepdims=True),
    ):
        assert found.tolist() == [[3], [3]]
    with pytest.raises(TypeError):
        ops.sum(X, axis=0, dim=1)


def test_a_tensor_equals_no_other_kind_of_thing():
    assert X not in (None, "x", autopar.float32)


def test_ties_of_a_maximum():
    x = Tensor([[1.0, 4, 4]])
    assert autopar.grad(lambda x: x.max(axis=1))(x).tolist() == [[0, 0.5, 0.5]]
    assert autopar.grad(lambda x: ops.ArgMaxWithValue(1)(x)[1])(x).tolist() == [[0, 1, 0]]


def test_the_gradient_of_a_norm_at_zero():
    assert autopar.grad(ops.norm)(ops.zeros(2)).tolist() == [0, 0]


REFUSED = {
    RuntimeError: [lambda: ops.NPUGetFloatStatus()(ops.NPUAllocFloatStatus()())],
    TypeError: [
        lambda: ops.Transpose()([1, 2], (0,)),
        lambda: ops.tile(None, (2,)),
        lambda: ops.ReduceSum(keep_dims=1),
        lambda: ops.Concat(axis=1.0),
        lambda: ops.sum(X, 1.0),
        lambda: ops.reshape(X, (2.0, 3)),
        lambda: ops.cat(X),
        lambda: ops.gather(X, X, 0),
        lambda: ops.masked_fill(X, X, 0),
        lambda: ops.add(X, None),
        lambda: (X > 0) - (X > 0),
        lambda: X & X,
    ],
    ValueError: [
        lambda: X + ROWS,
        lambda: X.sum(2),
        lambda: X.reshape(4, -1),
        lambda: X[None].permute(0, 1),
        lambda: X[:0].max(),
        lambda: ops.MatMul()(X, X),
        lambda: ops.AddN()((X, X[0])),
        lambda: ops.BroadcastTo((-1, 2, 3))(X),
        lambda: ops.Split(1, 2)(X),
        lambda: ops.Split(0, 0),
        lambda: ops.stack((X, X.T)),
        lambda: ops.Slice()(X, (0, 2), (1, 2)),
        lambda: ops.StridedSlice()(X, (0,), (1,), (0,)),
        lambda: ops.TopK()(X, 4),
        lambda: ops.ScatterAdd()(Parameter(X), ROWS, X.T),
        lambda: ops.batch_dot(X, X, 0),
        lambda: ops.einsum("ij,jk->ik", X, X),
        lambda: ops.norm(X, "nuc"),
        lambda: ops.SpaceToDepth(1),
        lambda: ops.UniformCandidateSampler(1, 2, False, 4, remove_accidental_hits=True),
        lambda: ops.randint(3, 3, (2,)),
        lambda: ops.zeros((-1, 2)),
    ],
    IndexError: [
        lambda: X[2],
        lambda: X[0, 0, 0],
        lambda: X[0.0],
        lambda: X[X],
        lambda: X[:, ROWS > 0],
        lambda: ops.gather(X, ROWS + 1, 0),
        lambda: ops.gather_nd(X, Tensor([[0, 3]])),
        lambda: ops.scatter_update(Parameter(X), ROWS + 1, X),
    ],
}


@pytest.mark.parametrize(("error", "call"), [(error, call) for error in REFUSED for call in REFUSED[error]])
def test_bad_arguments_are_refused_at_their_line(error, call):
    with pytest.raises(error, match=f"test_arguments.py:{call.__code__.co_firstlineno}: For '"):
        call()


def test_the_third_argument_of_top_k_is_sorted():
    assert [x.tolist() for x in ops.top_k(Tensor([1.0, 3.0, 2.0]), 2, True)] == [[3, 2], [1, 2]]
