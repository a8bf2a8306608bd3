import warnings

import pytest

import autopar
from autopar import Parameter, Tensor, context, nn, ops


class Distinct(nn.Cell):
    def __init__(self):
        super().__init__()
        self.calls = Parameter(Tensor(0))

    def construct(self, x):
        ops.assign_add(self.calls, 1)
        values, places = ops.Unique()(x)
        return values[values > 1] * 2, places


def test_such_a_cell_runs_op_by_op_and_says_so_once():
    net = Distinct()
    with pytest.warns(UserWarning, match=r"shapes.py:\d+: For 'Unique'.*op by op"):
        values, places = net(Tensor([5.0, 1, 5, 2]))
    assert (values.tolist(), places.tolist(), places.dtype) == ([10, 4], [0, 1, 0, 2], autopar.int32)
    with warnings.catch_warnings(action="error"):
        assert net(Tensor([3.0, 3, 3, 3]))[0].tolist() == [6]
    assert net.calls.item() == 2


@pytest.mark.filterwarnings("ignore:.*op by op")
def test_gradients(mode):
    def loss(x, mask, end):
        return (ops.masked_select(x, mask) ** 2).sum() + x[:end].sum()

    found = autopar.grad(loss)(
        Tensor([1.0, 2, 3]), Tensor([[True, False, True], [False, False, True]]), Tensor(2)
    )
    assert found.tolist() == [3, 1, 12]


def test_it_is_refused_where_the_graph_has_to_be_sharded():
    context.set_context(precompile_only=True)
    context.set_auto_parallel_context(parallel_mode="auto_parallel", device_num=2)
    with pytest.raises(RuntimeError, match=r"shapes.py:\d+: For '\w+', the result's shape depends"):
        autopar.jit(lambda x: ops.masked_select(x, x > 1))(Tensor([1.0, 2]))


def test_unique_is_refused_in_a_graph_of_the_automatic_modes():
    context.set_auto_parallel_context(parallel_mode="auto_parallel")
    assert autopar.parallel.plan(lambda x: ops.unique(x), Tensor([5, 5, 7]))
    with pytest.raises(RuntimeError, match="the result's shape depends"):
        autopar.jit(lambda x: ops.unique(x))(Tensor([5, 5, 7]))
