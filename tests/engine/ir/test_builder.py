import numpy as np
import pytest

from autopar.engine.ir.graph import Value
from autopar.engine.ir.primitives.contraction import contract
from autopar.engine.ir.types import FLOAT64, TensorType


def ones(*shape, is_global=False):
    return Value(TensorType(shape, FLOAT64), np.ones(shape), is_global=is_global)


@pytest.mark.parametrize(
    ("compute", "is_global"),
    [
        (lambda: ones(8, 4, is_global=True) * 2, True),
        (lambda: ones(8, 4, is_global=True) + ones(4), True),
        (lambda: ones(2, 4) + ones(4, is_global=True), False),
        (lambda: ones(2, 4) * ones(is_global=True), False),
        (lambda: contract("ij,jk->ik", ones(8, 4, is_global=True), ones(4, 3)), True),
        (lambda: contract("ij,jk->ik", ones(2, 4), ones(4, 3, is_global=True)), False),
    ],
)
def test_a_result_is_global_if_its_rows_are(compute, is_global):
    assert compute().is_global == is_global
