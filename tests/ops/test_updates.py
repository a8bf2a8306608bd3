import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, nn, ops


def ones(*shape, dtype=np.float32):
    return Tensor(np.ones(shape, dtype))


def test_writes_happen_in_program_order(mode):
    class Twice(nn.Cell):
        def __init__(self):
            super().__init__()
            self.w, self.a = Parameter(ones(2)), Parameter(ones(2))

        def construct(self, gradient):
            first = ops.ApplyMomentum()(self.w, self.a, Tensor([0.5]), gradient, Tensor([1.0]))
            ops.ApplyMomentum()(self.w, self.a, 0.5, gradient, 1.0)
            return first, self.w, self.a

    assert [x.tolist() for x in Twice()(ones(2))] == [[0, 0], [-1.5, -1.5], [3, 3]]


def test_plain_tensors_stay_and_the_new_values_are_returned():
    var, accum = ones(2), ones(2) * 3
    assert [x.tolist() for x in ops.ApplyAdagrad()(var, accum, 1.0, ones(2))] == [[0.5, 0.5], [4, 4]]
    assert (var.tolist(), accum.tolist()) == ([1, 1], [3, 3])


def test_half_precision_is_computed_in_float32():
    var, m, v = Parameter(ones(2, dtype=np.float16)), Parameter(ops.zeros(2)), Parameter(ops.zeros(2))
    ops.Adam()(var, m, v, 0.9, 0.999, 0.25, 0.9, 0.999, 1e-12, Tensor([1e-4, 1e-4], autopar.float16))
    assert (var.dtype, var.tolist()) == (autopar.float16, [0.75, 0.75])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.Adam(use_nesterov=1), TypeError, "'use_nesterov' should be bool"),
        (lambda: ops.SGD(0.5, nesterov=True), ValueError, "'dampening' should be 0"),
        (lambda: ops.SparseApplyFtrl(0.1, 0.0, 0.0, 0.5), ValueError, "lr_power <= 0"),
        (lambda: ops.ApplyGradientDescent()(1.0, 0.1, ones(2)), TypeError, "'var' should be a Parameter"),
        (
            lambda: ops.ApplyGradientDescent()(ones(3, 2), 0.1, ones(2)),
            ValueError,
            "'delta' should have shape",
        ),
        (lambda: ops.SparseApplyAdagrad(0.1)(ones(2), ones(2), ones(1), Tensor([2])), IndexError, "index 2"),
        (lambda: ops.SparseApplyAdagrad(0.1)(ones(2), ones(2), ones(2), Tensor([0])), ValueError, "a row of"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
