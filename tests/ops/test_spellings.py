"""Spellings whose meaning changed between MindSpore's releases, with 2.10's answers."""

import pytest

import autopar
from autopar import Tensor, float16, float32, int32, int64, ops, uint8

M, PAIR = Tensor([[1.0, 5, 2], [4, 3, 9]]), Tensor([200, 100], uint8)
HALF, COLUMNS = Tensor([2], float16), Tensor([[0], [2]])

ANSWERS = [
    (lambda: PAIR / 400, float32, [0.5, 0.25]),
    (lambda: ops.Div()(Tensor([7]), Tensor([2])), float32, [3.5]),
    (lambda: ops.RealDiv()(Tensor([7]), Tensor([2])), int64, [3]),
    (lambda: M.transpose(0, 1), float32, [[1, 4], [5, 3], [2, 9]]),
    (lambda: M[None].transpose(-2, -1)[0, 0], float32, [1, 4]),
    (lambda: M.transpose((0, 1))[0], float32, [1, 5, 2]),
    (lambda: M.max(-1)[0], float32, [5, 9]),
    (lambda: M.min(dim=1, keepdim=True)[1], int64, [[0], [1]]),
    (lambda: M.max(axis=1), float32, [5, 9]),
    (lambda: M.max(1, keepdims=True), float32, [[5], [9]]),
    (lambda: M.max(axis=1, return_indices=True)[1], int64, [1, 2]),
    (lambda: ops.max(M, 1, initial=2, where=M < 4)[0], float32, [2, 3]),
    (lambda: M.argmax(1), int64, [1, 2]),
    (lambda: M.argmin(1), int32, [0, 1]),
    (lambda: PAIR.repeat(2), uint8, [200, 100, 200, 100]),
    (lambda: M[:, :2].var(dim=1), float32, [8, 0.5]),
    (lambda: M[:, :2].var(1), float32, [4, 0.25]),
    (lambda: M.gather(1, COLUMNS), float32, [[1], [9]]),
    (lambda: M.gather(COLUMNS[1], 1), float32, [[2], [9]]),
    (lambda: M.scatter_add(1, COLUMNS, M[:, :1]), float32, [[2, 5, 2], [4, 3, 13]]),
    (lambda: M.squeeze(1)[0], float32, [1, 5, 2]),
    (lambda: M[0].sub(1, alpha=2), float32, [-1, 3, 0]),
    (lambda: M[0].take(Tensor([-1, 9])), float32, [2, 2]),
    (lambda: HALF * Tensor(2.0), float16, [4]),
    (lambda: HALF / Tensor(2.0), float16, [1]),
    (lambda: HALF + Tensor(2.0), float32, [4]),
    (lambda: PAIR.sum(), int64, 300),
    (lambda: PAIR.prod(), int64, 20000),
    (lambda: PAIR.cumsum(0), int32, [200, 300]),
    (lambda: ops.ReduceSum()(PAIR.int()), int32, 300),
    (lambda: ops.reduce_sum(PAIR.int()), int32, 300),
    (lambda: ops.trace(M.int()), int32, 4),
    (lambda: M.int().trace(), int64, 4),
    (lambda: ops.SearchSorted(int32)(M[0, ::2], Tensor([1.5])), int32, [1]),
    (lambda: autopar.grad(ops.hardswish)(Tensor([-3.0, 3])), float32, [-0.5, 1.5]),
    (lambda: autopar.grad(ops.hardtanh)(Tensor([-1.0, 1])), float32, [0.5, 0.5]),
    (lambda: autopar.grad(ops.leaky_relu)(Tensor([0.0]), 0.5), float32, [0.75]),
]


def test_answers(mode):
    def answers():
        return [compute() for compute, _, _ in ANSWERS]

    found = autopar.jit(answers)() if mode == "graph" else answers()
    assert [(x.dtype, x.tolist()) for x in found] == [answer[1:] for answer in ANSWERS]


def test_a_repeat_that_names_too_few_axes_is_refused():
    with pytest.raises(ValueError, match="a count for each axis"):
        M.repeat(2)
