"""A Cell's forward hooks, buffers and state dict."""

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, boost, nn
from autopar.nn.optim.optimizer import opt_init_args_register


class Counter(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = Parameter(Tensor([2.0]))
        self.register_buffer("calls", Tensor([0.0]))
        self.register_buffer("offset", Tensor([1.0]), persistent=False)

    def construct(self, x, scale=1.0):
        self.calls += 1
        return x * self.weight * scale + self.offset


def test_hooks_come_and_go_after_compiling(mode):
    inner, x = Counter(), Tensor([3.0])
    net = nn.SequentialCell(inner)
    assert net(x) == 7
    before = inner.register_forward_pre_hook(lambda cell, args: args[0] + 1)
    assert net(x) == 9
    inner.register_forward_hook(lambda cell, args, y: y * args[0])
    with inner.register_forward_hook(lambda cell, args, y: y + 1, prepend=True):
        assert net(x) == 40
    before.remove()
    assert (net(x), autopar.grad(net)(x)) == (21, 13)
    inner.register_forward_pre_hook(lambda cell, args, kwargs: (args, {"scale": 0.0}), with_kwargs=True)
    assert net(x) == 3


def test_a_hook_collects_each_call_s_result(default_mode):
    net, seen = nn.SequentialCell(Counter(), nn.ReLU()), []
    net[0].register_forward_hook(lambda cell, args, y: seen.append(y))
    for x in (-1.0, -2.0, -3.0):
        net(Tensor([x]))
    assert [float(y) for y in seen] == [-1, -3, -5]


def test_a_state_dict_carries_parameters_and_buffers(mode, tmp_path):
    source, target = (nn.SequentialCell(Counter()) for _ in range(2))
    source[0].weight.set_data(5)
    for net in (source, source, target):
        net(Tensor([1.0]))
    assert {key: float(value) for key, value in source.state_dict().items()} == {"0.weight": 5, "0.calls": 2}
    assert [name for name, _ in source.named_buffers()] == ["0.calls", "0.offset"]
    autopar.save_checkpoint(source.state_dict(), path := str(tmp_path / "state.ckpt"))
    assert target.load_state_dict(autopar.load_checkpoint(path)) == ([], [])
    assert (target(Tensor([1.0])), target.get_buffer("0.calls"), source.get_sub_cell("0").calls) == (6, 3, 2)


def test_a_state_that_does_not_fit_changes_nothing():
    net, state = Counter(), {"weight": Tensor([4.0]), "other": Tensor(1.0)}
    with pytest.raises(RuntimeError, match=r"missing_keys: \['calls'\]; unexpected_keys: \['other'\]"):
        net.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"'calls' should have shape \(1,\)"):
        net.load_state_dict(state | {"calls": Tensor(1.0)}, strict=False)
    assert net.weight == 2
    assert net.load_state_dict(state, strict=False) == (["calls"], ["other"])
    assert net.weight == 4


def test_a_cell_dict_names_what_it_gets_later():
    net, visited = nn.Cell(), []
    net.heads = nn.CellDict({"a": Counter()})
    net.heads["b"] = Counter()
    assert list(net.parameters_dict()) == ["heads.a.weight", "heads.b.weight"]
    net.heads.pop("a")
    net.apply(visited.append)
    assert visited == [*net.heads.values(), net.heads, net]


def test_gradient_accumulation_updates_with_the_mean(mode):
    weight = Parameter(Tensor([0.0]))
    accumulate, values = boost.GradientAccumulation(2, nn.SGD([weight], 1.0)), []
    for gradient in (1.0, 3.0, 5.0, 9.0):
        accumulate(Tensor(0.0), (Tensor([gradient]),))
        values.append(float(weight))
    assert values == [0, -2, -2, -9]


def test_an_optimizer_in_the_style_of_mindspores_own():
    class Descent(nn.Optimizer):
        @opt_init_args_register
        def __init__(self, params):
            super().__init__([1.0, 10.0], params)

        def construct(self, gradients):
            rate = self.get_lr()
            if self._is_dynamic_lr_or_weight_decay():
                self.assignadd(self.global_step, self.global_step_increase_tensor)
            for each in zip(
                self._parameters, self.flatten_gradients(gradients), self.optim_filter, strict=True
            ):
                each[0].set_data(each[0] - rate * each[1] * each[2])

    optimizer = Descent([weight := Parameter(Tensor([0.0]))])
    for _ in range(2):
        optimizer((Tensor(np.float32([1])),))
    assert weight == -11
    assert isinstance(optimizer.weight_decay, Tensor)  # a MultitypeFuncGraph chooses by that


def test_declared_inputs_leave_each_shape_its_own_graph():
    net, declared = nn.ReLU(), Tensor(shape=[None], dtype=autopar.float32)
    net.set_inputs(declared)
    assert net.get_inputs()[0] is declared
    assert [net(Tensor([1.0] * length)).shape for length in (1, 2)] == [(1,), (2,)]


def test_a_cell_s_property_has_its_setter_called():
    optimizer = nn.SGD([Parameter(Tensor([0.0]))])
    with pytest.warns(UserWarning, match="target"):
        optimizer.target = "Ascend"
    assert optimizer.target == "Ascend"
