"""Every form of gradient, against closed forms."""

import math

import numpy as np
import pytest

import autopar
from autopar import Parameter, ParameterTuple, Tensor, nn, ops

pytestmark = pytest.mark.usefixtures("mode")


def plain(tree):
    return tuple(map(plain, tree)) if isinstance(tree, tuple | list) else tree.tolist()


class Product(nn.Cell):
    """x² y w, with a weight that it doesn't use."""

    def __init__(self):
        super().__init__()
        self.w = Parameter(Tensor([5.0]))
        self.unused = Parameter(Tensor([1.0, 1.0]))

    def construct(self, x, y):
        return x * x * y * self.w


def xy():
    return Tensor([2.0]), Tensor([3.0])


@pytest.mark.parametrize("get_all", [False, True])
@pytest.mark.parametrize("get_by_list", [False, True])
@pytest.mark.parametrize("sens", [None, 2])
def test_grad_operation(get_all, get_by_list, sens):
    net, scale = Product(), sens or 1
    function = ops.GradOperation(get_all, get_by_list, sens is not None)(
        net, ParameterTuple(net.trainable_params())
    )
    by_inputs, by_weights = ([60 * scale], [20 * scale]), ([12 * scale], [0, 0])
    expected = [[by_inputs[0], by_weights], [by_inputs, (by_inputs, by_weights)]][get_all][get_by_list]
    assert plain(function(*xy(), *[Tensor([2.0])] * bool(sens))) == expected


@pytest.mark.parametrize(
    ("position", "by_weight", "expected"),
    [
        (0, False, [60]),
        (1, False, [20]),
        ((1, 0), False, ([20], [60])),
        (None, True, ([12],)),
        (1, True, ([20], ([12],))),
    ],
)
def test_grad_and_value_and_grad(position, by_weight, expected):
    net = Product()
    weights = [net.w] if by_weight else None
    assert plain(autopar.grad(net, position, weights)(*xy())) == expected
    assert plain(autopar.value_and_grad(net, position, weights)(*xy())) == ([60], expected)


def test_auxiliary_results_are_not_differentiated():
    def function(x):
        return x * x, x * 10

    assert plain(autopar.grad(function)(Tensor(3.0))) == 16
    assert plain(autopar.grad(function, has_aux=True)(Tensor(3.0))) == (6, (30,))
    assert plain(autopar.value_and_grad(function, has_aux=True)(Tensor(3.0))) == ((9, 30), 6)
    result, pullback, aux = autopar.vjp(function, Tensor(3.0), has_aux=True)
    assert plain((result, pullback(Tensor(2.0)), aux)) == (9, (12,), 30)
    assert plain(autopar.jvp(function, Tensor(3.0), Tensor(2.0), has_aux=True)) == (9, 12, 30)


def test_vjp_and_jvp_in_both_spellings():
    def function(x, y):
        return x * y, x - y

    v = (Tensor([1.0]), Tensor([10.0]))
    result = ([6], [-1])
    assert plain(autopar.vjp(function, *xy())[1](v)) == ([13], [-8])
    assert ops.functional.vjp is autopar.vjp
    assert plain(nn.Vjp(function)(*xy(), v)) == (result, ([13], [-8]))
    assert (
        plain(autopar.jvp(function, xy(), v)) == plain(nn.Jvp(function)(*xy(), v)) == (result, ([23], [-9]))
    )


def test_the_old_forms_give_one_input_a_lone_gradient(mode):
    x, v = Tensor([2.0]), Tensor([10.0])
    assert plain(nn.Vjp(ops.square)(x, v)) == ([4], [40])
    assert plain(ops.functional.grad(ops.square, 0, True)(x, v)) == [40]
    assert plain(ops.composite.grad_all(ops.square)(x)) == ([4],)


@pytest.mark.parametrize("form", [lambda fn, *args: nn.Vjp(fn)(*args), ops.functional.jvp])
def test_a_point_and_a_direction_are_tensors(form):
    for inputs, v in [(1, Tensor(1.0)), (Tensor(1.0), 1), (Tensor(1.0), None)]:
        with pytest.raises(TypeError, match="should be a Tensor or a tuple"):
            form(ops.square, inputs, v)


def test_tuple_inputs_and_outputs():
    def function(pair, scale, z):
        return (pair[0] * pair[1], (z * scale, 7)), pair[0]

    sens = ((Tensor([1.0]), (Tensor([2.0]), 0)), Tensor([10.0]))
    gradients = ops.GradOperation(get_all=True, sens_param=True)(function)(xy(), 4, Tensor([1.0]), sens)
    assert plain(gradients) == (([13], [2]), [8])


def test_one_tensor_in_two_places_has_two_gradients():
    x = Tensor(3.0)
    assert plain(autopar.grad(lambda a, b: a * b * b, (0, 1))(x, x)) == (9, 18)


def test_a_parameter_as_input_and_as_weight():
    w = Parameter(Tensor(3.0))
    assert plain(autopar.grad(lambda x: x * w, 0, w)(w)) == (6, 6)


def test_stop_gradient():
    assert plain(autopar.grad(lambda x: x * ops.stop_gradient((x * x, 1))[0])(Tensor(3.0))) == 9


def test_any_order():
    function = ops.sin
    for order in range(1, 6):
        function = autopar.grad(function)
        assert float(function(Tensor(0.3))) == pytest.approx(math.sin(0.3 + order * math.pi / 2), rel=1e-5)


def test_an_inner_gradient_does_not_confuse_the_outer_variable():
    def function(x):
        return x * autopar.grad(lambda y: x * y)(x)

    assert plain(autopar.grad(function)(Tensor(3.0))) == 6


class Clipped(nn.Cell):
    def construct(self, x, limit):
        return x * x

    def bprop(self, x, limit, out, dout):
        slope = dout * out * x
        return (slope if slope < limit else ops.ones_like(x) * limit,)


def test_bprop_replaces_the_gradient_and_is_differentiated_in_turn():
    first = autopar.grad(lambda x: Clipped()(x, 10))
    assert [plain(first(Tensor(x))) for x in (2.0, 3.0)] == [8, 10]
    # The first gradient is out * x, and out's own gradient is again out * x.
    assert plain(autopar.grad(first)(Tensor(1.0))) == 2


def test_bprop_inside_a_loop():
    def function(x, n):
        for _ in range(n):
            x = Clipped()(x, 100)
        return x

    assert plain(autopar.grad(function)(Tensor(1.5), Tensor(2))) == pytest.approx(1.5**9)


@pytest.mark.parametrize(("gradient", "error"), [(2, TypeError), (Tensor(2.0), ValueError)])
def test_check_bprop_refuses_what_is_otherwise_fitted(gradient, error):
    class Net(nn.Cell):
        def construct(self, x):
            return x

        def bprop(self, x, out, dout):
            return (gradient,)

    assert plain(autopar.grad(Net())(Tensor([1.0, 1.0]))) == [2, 2]
    autopar.set_context(check_bprop=True)
    with pytest.raises(error, match="gradient 0 of 'bprop'"):
        autopar.grad(Net())(Tensor([1.0, 1.0]))


def test_insert_gradient_of():
    halve = ops.InsertGradientOf(lambda gradient: gradient / 2)
    assert plain(autopar.grad(lambda x: halve(x) * 6)(Tensor(1.0))) == 3


def test_hooks_see_and_replace_gradients_in_pynative_mode(mode):
    seen = []

    def note_and_double(gradients):
        seen.append(plain(gradients))
        return (gradients[0] * 2,)

    net, hook = Product(), ops.HookBackward(note_and_double)
    handle = net.register_backward_hook(
        lambda cell, by_inputs, by_outputs: seen.append((cell, *plain((by_inputs, by_outputs))))
    )
    function = autopar.grad(lambda x, y: hook(net(x, y)) * 3, (0, 1))
    if mode == "graph":
        with pytest.raises(RuntimeError, match="only supported in pynative mode"):
            function(*xy())
        return
    assert plain(function(*xy())) == ([360], [120])
    handle.remove()
    function(*xy())
    assert seen == [([3],), (net, ([360], [120]), ([6],)), ([3],)]


def test_a_wrong_sens_gives_both_shapes():
    with pytest.raises(ValueError, match=r"test_gradients.py:\d+: 'sens' has shape \(3,\), but .* \(2,\)"):
        ops.GradOperation(sens_param=True)(ops.sin)(Tensor(np.ones(2)), Tensor(np.ones(3)))


def test_a_frozen_weight_has_a_zero_gradient():
    a, b, x = Parameter(Tensor([2.0])), Parameter(Tensor([3.0])), Tensor([5.0])
    slopes = autopar.grad(lambda x: a * b * x, 0, [a, b])
    for trains, expected in [(True, [15]), (False, [0]), (True, [15])]:
        a.requires_grad = trains
        assert plain(slopes(x)) == ([6], (expected, [10]))


def test_no_grad_changes_nothing_outside_a_gradient_and_is_refused_inside(mode):
    def doubled(x):
        with autopar._no_grad():
            return x * 2

    with pytest.raises(NotImplementedError, match=r"_no_grad .* ops.stop_gradient"):
        autopar.grad(doubled)(Tensor(1.0))
    assert autopar.jit(doubled)(Tensor(1.0)) == autopar._no_grad()(doubled)(Tensor(1.0)) == 2
