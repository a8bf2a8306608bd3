"""Gradients as MindSpore 1.x scripts ask for them, with the values and messages that they expect."""

import math

import numpy as np
import pytest

from autopar import Tensor, nn, ops
from autopar.common.parameter import Parameter, ParameterTuple
from autopar.ops import composite as C
from autopar.ops import operations as P

pytestmark = pytest.mark.usefixtures("mode")

by_inputs = C.GradOperation(get_all=True)
by_weights = C.GradOperation(get_by_list=True)


def vector(*values):
    return Tensor(np.array(values, np.float32))


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def cell(construct, bprop=None, **attributes):
    """A Cell with the given methods and attributes."""
    net = type("Net", (nn.Cell,), {"construct": construct, **({"bprop": bprop} if bprop else {})})()
    for name, value in attributes.items():
        setattr(net, name, value)
    return net


def test_derivative_by_the_input_of_a_gradient_by_the_weight():
    net = cell(lambda self, x: P.Mul()(x, x) * self.w * self.w, w=Parameter(vector(2, 2)))
    first = cell(lambda self, x: by_weights(net, ParameterTuple(net.trainable_params()))(x))
    second = cell(lambda self, x: by_inputs(first)(x))
    assert lists(second(vector(1, 1))) == [[8, 8]]


def test_bprop_of_a_crop_passes_the_convolutions_output_back():
    crop = cell(
        lambda self, x, boxes, owners: P.CropAndResize()(x, boxes, owners, (10, 10)),
        lambda self, x, boxes, owners, out, dout: (x, boxes, owners),
    )
    boxes, owners = Tensor(np.ones((128, 4), np.float32)), Tensor(np.ones(128, np.int32))
    net = cell(
        lambda self, x: crop(self.conv(nn.ReLU()(x)), boxes, owners),
        conv=nn.Conv2d(3, 10, 2, weight_init="ones", pad_mode="same"),
    )
    (gradient,) = by_inputs(net)(Tensor(np.ones((128, 3, 12, 12), np.float32)))
    corners = gradient.asnumpy()[:, :, [0, 1, 11]][..., [0, 1, 11]]
    assert gradient.shape == (128, 3, 12, 12)
    assert (corners == [[120, 240, 180], [240, 480, 360], [180, 360, 270]]).all()


def test_bprop_runs_though_a_step_function_sends_back_zeros():
    product = cell(lambda self, x, y: x * y, lambda self, x, y, out, dout: (P.Add()(5, x), P.Add()(y, 9)))
    tenths = np.full((128, 96), 0.1, np.float32)
    net = cell(
        lambda self, x: self.norm(P.FloorDiv()(product(x, self.a), self.b)),
        a=Parameter(tenths),
        b=Parameter(tenths),
        norm=nn.BatchNorm1d(num_features=96),
    )
    x = np.random.randn(128, 96).astype(np.float32)
    (gradient,) = by_inputs(net)(Tensor(x))
    np.testing.assert_array_equal(gradient.asnumpy(), x + 5)


def test_second_derivative_of_the_sine():
    first = cell(lambda self, x: ops.GradOperation()(cell(lambda self, x: ops.Sin()(x)))(x))
    assert ops.GradOperation()(first)(vector(1)).tolist() == pytest.approx([-math.sin(1)])


def test_a_value_used_from_two_closures():
    def construct(self, x, y):
        def outer():
            total = x + y
            return (lambda: total)() + total

        return outer()

    net = cell(construct).add_flags_recursive(defer_inline=True)
    assert lists(by_inputs(net)(vector(1), vector(2))) == [[2], [2]]


@pytest.mark.parametrize(("index", "expected"), [(0, [[2], [1]]), (3, [[1], [0]])])
def test_branches_that_use_different_weights(index, expected):
    def construct(self, index, end, x):
        if index < end:
            return x + self.a * self.b
        return x + self.a

    net = cell(construct, a=Parameter(vector(1)), b=Parameter(vector(2)))
    assert lists(by_weights(net, net.trainable_params())(Tensor(index), Tensor(3), vector(2))) == expected


def test_a_gradient_as_an_operand():
    net = cell(lambda self, x, y: x + y + self.w, w=Parameter(vector(1)))
    outer = cell(lambda self, x, y: by_weights(net, (net.w,))(x, y)[0] + y)
    assert outer(vector(2), vector(2)).tolist() == [3]


def test_a_cell_called_and_differentiated_twice():
    net, first = cell(lambda self, x: x), ops.GradOperation()
    assert lists(cell(lambda self, x: (net(x), first(net)(x), first(net)(x)))(vector(1))) == [[1], [1], [1]]


@pytest.mark.parametrize("reuse", [False, True])
def test_an_update_happens_once_a_call_under_gradients_too(reuse):
    ones = np.ones((3, 3, 3), np.float32)

    def update(self, *settings):
        P.Adam()(self.var, self.m, self.v, *settings)
        return self.var

    def construct(self, *settings):
        out, made = net(*settings), with_sens(net)
        return (
            out,
            made(*settings, Tensor(ones)),
            (made if reuse else with_sens(net))(*settings, Tensor(ones)),
        )

    net, with_sens = (
        cell(update, **{name: Parameter(ones) for name in ("var", "m", "v")}),
        C.GradOperation(sens_param=True),
    )
    out, *gradients = cell(construct)(*map(vector, [0.9, 0.999, 0.001, 0.9, 0.999, 1e-8]), Tensor(ones))
    assert lists(gradients) == [[0], [0]]
    np.testing.assert_allclose([out.asnumpy(), net.var.asnumpy()], 0.999051, atol=1e-6)


@pytest.mark.parametrize("flag", ["get_all", "get_by_list", "sens_param"])
def test_flags_must_be_booleans(flag):
    with pytest.raises(TypeError, match=f"For 'GradOperation', the '{flag}' should be bool, but got"):
        ops.GradOperation(**{flag: 2})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([None], "For 'GradOperation', the first argument must be a 'Function' or 'Cell', but got"),
        ([], "'GradOperation' requires a forward network or function as an input, while the input is empty."),
    ],
)
def test_there_must_be_a_network(arguments, message):
    with pytest.raises(TypeError, match=message):
        cell(lambda self, x: ops.GradOperation()(*arguments)(x))(vector(2))


@pytest.mark.parametrize(
    ("bprop", "message"),
    [
        (lambda self, out: (out, out), "requires at least 2 params 'out' and 'dout', but got only 1"),
        (lambda self, x, y, out: (out, out), "requires the forward inputs as well as the 'out' and 'dout'."),
    ],
)
def test_bprop_must_take_the_inputs_and_two_more(bprop, message):
    with pytest.raises(TypeError, match=message):
        by_inputs(cell(lambda self, x, y: x + y, bprop))(vector(2), vector(2))


def test_a_cell_with_bprop_has_no_parameters():
    net = cell(lambda self, y: self.x + y, lambda self, y, out, dout: (out,), x=Parameter(vector(2)))
    with pytest.raises(
        RuntimeError, match=r"'bprop' function in scope Net does not support Parameter data type\."
    ):
        by_inputs(net)(vector(2))


def test_a_hook_runs_only_in_pynative_mode(mode):
    def insist(gradients):
        assert gradients[0].asnumpy().shape == (32, 120), "the hook ran"

    net = cell(lambda self, x, y: P.HookBackward(insist)(x) + y)
    refusal = "The Primitive 'HookBackward' is not supported in graph mode, which is only supported in pynative mode."
    error, message = (RuntimeError, refusal) if mode == "graph" else (AssertionError, "the hook ran")
    with pytest.raises(error, match=message):
        ops.GradOperation()(net)(vector(2), vector(2))
