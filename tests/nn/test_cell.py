"""Cells: their Parameters, and when their graphs are built."""

import copy
import functools

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, nn, ops
from autopar.common.api import compile_only


class Scaled(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = Parameter(Tensor(2.0))
        self.offset = Tensor([1.0])
        self.factor = 1

    def construct(self, x, power=1):
        return x**power * self.weight * self.factor + (self.offset if self.training else 0)


def test_one_graph_for_each_signature(graphs):
    net = Scaled()
    for _ in range(2):
        assert net(Tensor([3.0])).tolist() == [6]
        assert net(Tensor([3.0, 4.0])).tolist() == [6, 8]
        assert net(Tensor([3.0]), power=2).tolist() == [18]
        assert net.set_train()(Tensor([3.0])).tolist() == [7]
        assert ops.GradOperation()(net.set_train(False))(Tensor([3.0])).tolist() == [2]
    assert len(graphs) == 5


def test_a_graph_never_outlives_what_it_was_built_from(graphs):
    net, x = Scaled().set_train(), Tensor([3.0])
    assert net(x).tolist() == [7]
    net.weight.set_data(3.0)
    assert (net(x).tolist(), len(graphs)) == ([10], 1)
    net.factor = 2
    assert net(x).tolist() == [19]
    net.offset.assign_value(Tensor([2.0]))
    assert net(x).tolist() == [20]
    gradient = autopar.grad(lambda x: x * scale)
    for scale in (2.0, 3.0, Tensor(4.0), Tensor(5.0)):
        assert gradient(x).tolist() == [float(scale)]


def test_results_and_copies_do_not_follow_a_parameter(mode):
    class Counter(nn.Cell):
        def __init__(self):
            super().__init__()
            self.count = Parameter(Tensor([0.0]))

        def construct(self):
            self.count += 1
            return self.count.value()

    net = Counter()
    first, array, twin = net(), net.count.asnumpy(), copy.deepcopy(net)
    assert [net().tolist(), net().tolist(), twin().tolist()] == [[2], [3], [2]]
    assert first.tolist() == array.tolist() == [1]


def test_parameters_are_named_by_their_paths_and_listed_once():
    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.blocks = nn.CellList()
            self.blocks.append(nn.SequentialCell(nn.ReLU(), nn.Dense(2, 2)))
            self.frozen = Parameter(Tensor(1.0), requires_grad=False)
            self.tied = self.blocks[0][1].weight

    net = Net()
    assert list(net.parameters_dict()) == ["frozen", "0.1.weight", "0.1.bias"]
    assert len(net.trainable_params()) == 2


def test_members_of_a_tuple_are_listed_though_they_share_a_name():
    net = nn.Cell()
    net.weights = autopar.ParameterTuple(Parameter(Tensor(value), "w") for value in (1.0, 2.0))
    assert list(map(float, net.get_parameters())) == [1, 2]


def test_a_shape_error_has_the_users_line_and_both_shapes(mode):
    class Net(nn.Cell):
        def construct(self, x):
            return ops.MatMul()(x, x)

    line = Net.construct.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=rf"test_cell.py:{line}: For 'MatMul', shapes \(2, 3\) and \(2, 3\)"):
        Net()(Tensor(np.ones((2, 3))))


def test_a_computed_tensor_can_be_kept_in_an_attribute():
    class Net(nn.Cell):
        def construct(self, x):
            self.saved = x * 2
            return x

    net = Net()
    for x in (1.0, 2.0):
        net(Tensor(x))
        assert float(net.saved) == 2 * x


def test_a_shallow_copy_has_its_own_graphs():
    net, x = Scaled(), Tensor([3.0])
    assert net(x).tolist() == [6]
    twin = copy.copy(net)
    twin.factor = 2
    assert (twin(x).tolist(), net(x).tolist()) == ([12], [6])


def test_cells_nested_too_deeply_are_refused(mode):
    net = nn.ReLU()
    for _ in range(2000):
        outer = nn.SequentialCell()
        outer._auto_prefix = False  # naming the Parameters at each level would take seconds
        net = outer.append(net)
    with pytest.raises(RuntimeError, match=r"test_cell.py:\d+: .*nested deeper.*SequentialCell"):
        net(Tensor(1.0))


def test_an_argument_that_contains_itself_is_refused(mode):
    items = [Tensor(1.0)]
    items.append(items)
    with pytest.raises(RuntimeError, match=r"test_cell.py:\d+: an argument contains itself"):
        nn.Identity()(items)


def test_to_float(mode):
    net = nn.Dense(2, 1, weight_init="ones", bias_init="zeros").to_float(autopar.float16)
    result, (gradient, _) = autopar.value_and_grad(net, None, net.trainable_params())(Tensor([[1.0, 2.0]]))
    assert (result.dtype, result.tolist()) == (autopar.float16, [[3]])
    assert (gradient.dtype, gradient.tolist()) == (autopar.float32, [[1, 2]])


def test_a_thousand_layers_need_no_recursion():
    net = nn.SequentialCell([nn.Dense(1, 1, weight_init="ones", bias_init="ones") for _ in range(1000)])
    assert autopar.value_and_grad(net)(Tensor([[0.0]]))[0].tolist() == [[1000]]


def test_a_numpy_input_is_a_tensor_in_both_modes(mode):
    assert nn.Conv2d(1, 1, 1, weight_init="ones")(np.ones((1, 1, 1, 2), np.float32)).tolist() == [[[[1, 1]]]]


def test_recompute_of_one_call_repeats_its_ops_and_keeps_the_gradient():
    def block(x, scale):
        return ops.sin(ops.exp(x) * scale)

    x, counts = Tensor(np.linspace(0, 1, 2048, dtype=np.float32)), []
    for call in (block, functools.partial(autopar.recompute, block)):
        gradient = autopar.value_and_grad(lambda x, call=call: call(x, scale=2).square().sum())
        inner = 2 * np.exp(x.asnumpy())
        np.testing.assert_allclose(gradient(x)[1].asnumpy(), np.sin(2 * inner) * inner, atol=1e-4)
        counts.append(str(compile_only(gradient, [x])[0].stage_plan.graph).count("exp("))
    assert counts == [1, 2]
