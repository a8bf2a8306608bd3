"""Users' own ops."""

import numpy as np
import pytest

import autopar
from autopar import Tensor, context, ops, parallel


class RowNorm(ops.PrimitiveWithInfer):
    factor_rule = "i_->i"

    @ops.prim_attr_register
    def __init__(self, scale=1.0):
        pass

    def infer_shape(self, x):
        return x[:1]

    def infer_dtype(self, x):
        return x

    def kernel(self, x):
        return self.scale * np.linalg.norm(x, axis=1)

    def get_bprop(self):
        return lambda x, out, dout: (x * (self.scale**2 * dout / out)[:, None],)


class Halves(ops.PrimitiveWithInfer):
    def infer_shape(self, x, cut):
        return [cut], [x[0] - cut]

    def infer_dtype(self, x, cut):
        return x, x

    def kernel(self, x, cut):
        return x[:cut], x[cut:]


def test_value_and_two_derivatives(mode, backend):
    x = Tensor([[3.0, 4.0]])
    value, gradient = autopar.value_and_grad(RowNorm(2.0))(x)
    second = autopar.grad(lambda x: autopar.grad(RowNorm(2.0))(x)[0, 0])(x)
    assert value.tolist() == [10]
    np.testing.assert_allclose(gradient.asnumpy(), [[1.2, 1.6]], rtol=1e-6)
    np.testing.assert_allclose(second.asnumpy(), [[2 * 16 / 125, -2 * 12 / 125]], rtol=1e-5)


def test_several_results_and_an_argument_that_is_no_tensor(mode, backend):
    halves = Halves()
    parts = autopar.jit(lambda x: (*halves(x, 1), *halves(x, 2)))(Tensor([1, 2, 3]))
    assert [part.tolist() for part in parts] == [[1], [2, 3], [1, 2], [3]]
    with pytest.raises(NotImplementedError, match="'Halves' has no gradient"):
        autopar.grad(lambda x: halves(x, 1))(Tensor([1.0, 2.0]))


@pytest.mark.parametrize(("rule", "communicates"), [("i_->i", False), (None, True)])
def test_a_factor_rule_lets_a_split_batch_stay_split(rule, communicates):
    context.set_auto_parallel_context(parallel_mode="auto_parallel", device_num=4)
    norm = RowNorm()
    norm.factor_rule = rule
    plan = parallel.plan(norm, Tensor(shape=(64, 8), dtype=autopar.float32))
    assert (plan.to_dict()["comm_bytes"] > 0) == communicates


def test_mistakes_are_named():
    norm = RowNorm()
    norm.infer_shape = lambda x: x
    with pytest.raises(ValueError, match=r"gave shapes \[\(1,\)\], but infer_shape says \[\(1, 2\)\]"):
        norm(Tensor([[3.0, 4.0]]))
    context.set_auto_parallel_context(parallel_mode="auto_parallel", device_num=4)
    with pytest.raises(ValueError, match="factor_rule 'i_->i' of 'RowNorm'"):
        parallel.plan(norm, Tensor(shape=(64, 8), dtype=autopar.float32))
