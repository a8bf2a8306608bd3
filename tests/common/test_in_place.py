"""In-place methods as writes. `tests/mint/test_functions.py` has their values."""

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, context, ops


@pytest.mark.parametrize("mode", [context.GRAPH_MODE, context.PYNATIVE_MODE])
def test_writes_reach_parameters_views_and_arguments(mode):
    class Net(autopar.nn.Cell):
        def __init__(self):
            super().__init__()
            self.table = Parameter(ops.ones((2, 2)))

        def construct(self, x):
            row = self.table[0]
            if x.sum() > 3:
                self.table.T[1].add_(x)
            x.mul_(2)
            return row * 1

    context.set_context(mode=mode)
    net, x = Net(), Tensor([1.0, 2.0])
    assert [net(x).tolist(), net(x).tolist()] == [[1, 1], [1, 3]]
    assert (net.table.tolist(), x.tolist()) == ([[1, 3], [1, 5]], [4, 8])


def test_a_copy_shares_no_memory():
    source, target = Tensor([1.0, 2.0]), ops.zeros(2)
    target.copy_(source)
    source.asnumpy()[0] = 9
    assert target.tolist() == [1, 2]


def test_a_result_that_does_not_fit_is_refused():
    with pytest.raises(TypeError, match=r"test_in_place.py:\d+: For 'div_', a tensor of Int64 can't hold"):
        Tensor([1, 2]).div_(2)
    with pytest.raises(ValueError, match=r"For 'add_', a result of shape \(1, 2\) doesn't fit \(2,\)"):
        ops.ones(2).add_(ops.ones((1, 2)))


@pytest.mark.parametrize("make", [Tensor, Parameter])
@pytest.mark.parametrize(
    ("name", "args", "moments"),
    [
        ("normal_", (1, 0.5), (1, 0.5)),
        ("uniform_", (1, 3), (2, 3**-0.5)),
        ("exponential_", (2,), (0.5, 0.5)),
        ("bernoulli_", (0.1,), (0.1, 0.3)),
    ],
)
def test_random_fills(make, name, args, moments):
    x = make(np.zeros((2, 4000), np.float32))
    first, second = (getattr(row, name)(*args).asnumpy() for row in x)
    assert (first != second).any()
    assert (x.asnumpy().mean(), x.asnumpy().std()) == pytest.approx(moments, abs=0.03)
