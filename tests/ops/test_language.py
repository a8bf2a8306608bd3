"""Side effects, and functions of functions."""

import pytest

from autopar import Parameter, Tensor, jit, nn, ops

pytestmark = pytest.mark.usefixtures("mode")


def test_reads_and_writes_keep_program_order(capsys):
    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.a, self.b = Parameter(Tensor(1)), Parameter(Tensor(10))

        def construct(self, x):
            reference, before = self.a, ops.Identity()(self.a)
            ops.Assign()(self.a, self.b + x)
            self.b = before
            ops.Print()("swapped", (self.a, 2))
            ops.AssignAdd()(self.a, 1)
            self.b -= 5
            return reference + 0, before, self.b

    net = Net()
    assert [int(value) for value in net(Tensor(100))] == [111, 1, -4]
    assert [int(value) for value in net(Tensor(100))] == [97, 111, 106]
    assert capsys.readouterr().out.startswith("swapped\n(Tensor(shape=[], dtype=Int64, value=110), 2)\n")


def test_hyper_map_dispatches_by_type_through_nested_tuples():
    scale = ops.MultitypeFuncGraph("scale")

    @scale.register("Number", "Tensor")
    def _(factor, x):
        return x * factor if x > 0 else x

    @scale.register("Number", "Number")
    def _(factor, x):
        return x + factor

    first, (second, third) = jit(lambda items: ops.HyperMap()(ops.partial(scale, 3), items))(
        (Tensor(2.0), (Tensor(-2.0), 4))
    )
    assert (float(first), float(second), third) == (6, -2, 7)
    assert ops.Map(len)(((1, 2), (3,))) == (2, 1)
    with pytest.raises(ValueError, match="no definition for"):
        scale("a", 1)
    with pytest.raises(ValueError, match="differ in length"):
        ops.HyperMap(ops.add)((1, 2), (1,))


def test_switch_and_switch_layer():
    function = jit(lambda x, i: ops.switch_layer(i, (ops.neg, ops.square))(ops.switch(x > 0, x, x * 2)))
    assert [float(function(Tensor(x), Tensor(i))) for x, i in [(3.0, 0), (-3.0, 1)]] == [-3, 36]
