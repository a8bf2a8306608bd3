import functools

import numpy as np

from autopar import ops

from . import Case, integers, normal


def einsum(equation, *shapes):
    oracle = functools.partial(np.einsum, equation)
    return Case(equation, lambda *xs: ops.Einsum(equation)(xs), [normal(*shape) for shape in shapes], oracle)


def as_einsum(name, function, equation, *shapes):
    return Case(name, function, [normal(*shape) for shape in shapes], functools.partial(np.einsum, equation))


CASES = [
    Case("MatMul", ops.MatMul(), [normal(6, 4), normal(4, 5)], np.matmul),
    Case("MatMul int", ops.MatMul(), [integers(-9, 9, 6, 4), integers(-9, 9, 4, 5)], np.matmul),
    as_einsum("MatMul transposed", ops.MatMul(True, True), "ki,jk->ij", (4, 6), (5, 4)),
    as_einsum(
        "BatchMatMul", ops.BatchMatMul(transpose_b=True), "abik,abjk->abij", (3, 2, 4, 5), (3, 2, 2, 5)
    ),
    Case("matmul broadcast", ops.matmul, [normal(3, 1, 2, 4), normal(2, 4, 5)], np.matmul),
    Case(
        "matmul vectors",
        lambda x, v: (x @ v, v @ x, v @ v),
        [normal(3, 4, 4), normal(4)],
        lambda x, v: (x @ v, v @ x, v @ v),
    ),
    Case("bmm", ops.bmm, [normal(3, 2, 4), normal(3, 4, 5)], np.matmul),
    Case("outer", ops.outer, [normal(6), normal(4)], np.outer),
    Case("dot", ops.dot, [normal(3, 2, 4), normal(2, 4, 5)], np.dot),
    as_einsum("tensor_dot", lambda x, y: ops.tensor_dot(x, y, 2), "abc,bcd->ad", (3, 2, 4), (2, 4, 5)),
    as_einsum(
        "tensor_dot axes",
        lambda x, y: ops.tensor_dot(x, y, ((0, 2), (2, 0))),
        "abc,cda->bd",
        (3, 2, 4),
        (4, 5, 3),
    ),
    as_einsum("batch_dot", ops.batch_dot, "nabk,nckd->nabcd", (3, 2, 2, 4), (3, 2, 4, 5)),
    as_einsum(
        "batch_dot axes", lambda x, y: ops.batch_dot(x, y, (1, -1)), "nka,nbk->nab", (3, 4, 2), (3, 5, 4)
    ),
    Case("batch_dot rows", ops.batch_dot, [normal(6, 4), normal(6, 4)], lambda x, y: (x * y).sum(1)[:, None]),
    einsum("bhqd,bhkd->bhqk", (3, 2, 4, 5), (3, 2, 3, 5)),
    einsum("ij,jk,kl", (6, 2), (2, 4), (4, 3)),
    einsum("...ij,...j->...i", (3, 1, 2, 4), (5, 4)),
    einsum("iji->j", (4, 6, 4)),
    einsum("ba", (6, 4)),
    einsum("ab,,cb->ca", (6, 1), (), (3, 4)),
]
