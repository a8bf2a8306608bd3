"""Compiled control flow against the same function run by Python, for values and gradients."""

import functools
import itertools
import logging
import math

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, context, jit, nn, ops

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def if_else(x, n):
    if x > 1:
        y = x * x
    elif n > 2:
        y = -x
    else:
        y = ops.sin(x)
    return y * x


@program
def early_returns(x, n):
    if x > 1:
        if n > 2:
            return x * 2
        x = x * x
    y = x + 1
    if n == 0:
        return y * y
    return y * x


@program
def counted_while(x, n):
    i, total = 0, 0
    while i < n:
        total = total + ops.sin(x * (i + 1))
        i += 1
    return total * x


@program
def while_with_jumps(x, n):
    while n < 6:
        n = n + 1
        if n == 2:
            continue
        if x > 3:
            break
        x = x * 1.3
    else:
        x = x * x
    return x


@program
def return_from_nested_loops(x, n):
    for i in range(n):
        j = 0
        while j < i:
            x = x * 1.1 + 0.1
            if x > 2.5:
                return x * x
            j += 1
    return x * 3


@program
def endless_while(x, n):
    while True:
        x = x * x * 0.1 + x + 0.5
        if x > n:
            return x


@program
def unrolled_for_with_jumps(x, n):
    for scale in (1.5, 0.5, 2.0, 3.0):
        if x * scale > n:
            break
        if x < 0.6:
            continue
        x = x * scale + ops.sin(x)
    return x


@program
def long_for_with_break(x, n):
    for _ in range(1_000_000):
        if x > n:
            break
        x = x * 1.5 + 1
    return x


@program
def counter_divided(x, n):
    for i in range(n):
        x = x * (i / 2 + 1)
    return x * x


@program
def backwards_range(x, n):
    for i in range(n, 0, -2):
        x = ops.sin(x) * i
    return x


@program
def boolean_operators(x, n):
    if (x > 1 and not n == 3) or 0 < n <= 1 or n in (4, 7):  # noqa: SIM201
        x = x * x
    return x * 2 if n != 5 and x < 2 else x * x


@program
def closure_writes_outer_variable(x, n):
    total = x

    def add(amount):
        nonlocal total
        if amount > 1:
            total = total * amount

    if n > 1:
        add(x)
        add(x + 1)
    return total


@program
def function_chosen_by_branch(x, n):
    if n > 2:
        function = ops.sin
    else:

        def function(value):
            return value * x if value > 1 else -value

    return function(x)


@program
def list_indexed_by_tensor(x, n):
    functions = [ops.sin, lambda value: value * value, ops.exp]
    return functions[n % 3](x) * [x, 2.0, x * x][-1 - n % 3]


@program
def list_and_dict_items(x, n):
    items, table = [x, x], {"a": x}
    while n > 0:
        items[0], table["a"] = items[0] * table["a"], items[1] + 0.1
        n = n - 2
    if x > 1:
        items.append(x * 2)
    else:
        items.append(x * x)
    return sum(items) + table["a"]


@program
def tuples_and_annotations(x, n):
    pair = (x, 1.0)
    if n > 2:
        scale: float = 3.0
        pair = (pair[1] * x * scale, x)
    return pair[0] * pair[1]


@program
def builtins_on_tensors(x, n):
    if any([x > 2, n > 4]) and all([x > 0, n > 0]):
        x = x * float(n)
    return max(x, 1.0, x * x) + min([x, 1.0])


@program
def dead_variable_changes_shape(x, n):
    scratch = ops.ones((3,))
    while n > 0:
        scratch = ops.ones((5,)) * x
        x, n = scratch.mean() * x * 0.5, n - 2
    return x


@program
def try_and_match(x, n):
    match "twice":
        case "twice" as word:
            if n > len(word) - 3:
                x = x * x
    try:
        if x > 2:
            return x
    except KeyError:
        return None
    else:
        x = x * 2
    return x * x


def power(x, times):
    if times == 0:
        return 1.0
    return x * power(x, times - 1) if x > 1 else x


@program
def recursion_that_python_ends(x, n):
    return functools.partial(power, x)(3)


@program
def gradient_inside_loop(x, n):
    while n > 2:
        x, n = autopar.grad(lambda y: ops.sin(y) * y)(x), n - 1
    return x * x


@program
def counters_compute_as_python_numbers(x, n):
    i = 0
    while i < n:
        i += 1
        x = x + 1 / 2**i + i / 2 + (2**i) ** -1 + ((i > 1) + (i > 2)) - (not x)
    return x * x if isinstance(i, int) else x


def scaling(factor):
    return lambda y: y * factor


@program
def chosen_closures_keep_what_their_path_computed(x, n):
    if x > 1:
        function = functools.partial(ops.mul, ops.sin(x)) if n > 2 else scaling(x * x)
    else:
        x = x * 3
        function = scaling(x + 1)
    return function(x) + function(x * x)


@program
def loop_known_not_to_start(x, n):
    while Tensor(0) > 1:
        x = ops.stack([x, x])
    return x * x


POINTS = list(itertools.product([0.4, 1.3, 2.2], [0, 1, 3, 5]))


def inputs(x, n):
    return Tensor(np.float64(x)), Tensor(np.int32(n))


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
@pytest.mark.parametrize("order", [0, 1, 2])
def test_compiled_equals_python(function, order, backend):
    for _ in range(order):
        function = autopar.grad(function)
    compiled = jit(function)
    context.set_context(mode=context.PYNATIVE_MODE)
    for point in POINTS:
        assert float(compiled(*inputs(*point))) == pytest.approx(
            float(function(*inputs(*point))), rel=1e-6
        ), point


def to_the_power(x, n):
    result = ops.ones_like(x)
    while n > 0:
        result, n = result * x, n - 1
    return result


@pytest.mark.parametrize("order", [1, 2, 3])
def test_loop_derivatives_have_their_closed_form(order):
    derivative = to_the_power
    for _ in range(order):
        derivative = autopar.grad(derivative)
    for n in range(5):
        assert float(derivative(*inputs(1.5, n))) == pytest.approx(math.perm(n, order) * 1.5 ** (n - order))


def test_a_loops_gradient_runs_its_body_a_fixed_number_of_times_a_trip():
    runs = []

    class Counted(ops.PrimitiveWithInfer):
        infer_shape = infer_dtype = staticmethod(lambda x: x)

        def kernel(self, x):
            runs.append(1)
            return x

        def get_bprop(self):
            return lambda x, out, dout: (dout,)

    def function(x, n):
        for _ in range(n):
            x = ops.sin(Counted()(x))
        return x

    autopar.grad(function)(*inputs(1.0, 200))
    assert 200 <= len(runs) <= 3 * 200


def test_the_graph_is_built_once_for_all_paths(graphs):
    function = jit(lambda x, n: while_with_jumps(x, n))
    assert len({float(function(*inputs(*point))) for point in POINTS}) > 3
    assert len(graphs) == 1


class Counter(nn.Cell):
    def __init__(self):
        super().__init__()
        self.count = Parameter(Tensor(0))
        self.weight = Parameter(Tensor(2.0))

    def construct(self, x, n):
        before = x * self.weight
        while self.count < n:
            self.count += 1
            if self.count % 2 == 0:
                self.weight = self.weight + 1
                ops.Print()("even", self.count)
        return before + x * self.weight


def test_effects_in_loops_happen_once_and_in_order_under_a_gradient(mode, backend, capsys):
    net = Counter()
    by_x, by_weight = autopar.grad(net, 0, net.weight)(Tensor(3.0), Tensor(4))
    assert (int(net.count), float(net.weight), float(by_x)) == (4, 4.0, 6.0)
    assert float(by_weight) == 3.0  # a write stops the gradient
    expected = [
        "even",
        "Tensor(shape=[], dtype=Int64, value=2)",
        "even",
        "Tensor(shape=[], dtype=Int64, value=4)",
    ]
    assert capsys.readouterr().out.splitlines() == expected


class Chooser(nn.Cell):
    def __init__(self):
        super().__init__()
        self.a, self.b = Parameter(Tensor(1.0)), Parameter(Tensor(2.0))

    def construct(self, x, n):
        chosen = self.a if x > 0 else self.b
        ops.assign_add(chosen, 10)
        for _ in range(n):
            chosen = self.b if chosen > 11.5 else chosen * 2
        self.b += 100
        return chosen * x


@pytest.mark.parametrize(
    ("x", "n", "expected"),
    [(1, 0, (11, 11, 102)), (-1, 0, (-112, 1, 112)), (1, 1, (22, 11, 102)), (1, 2, (102, 11, 102))],
)
def test_a_parameter_that_a_branch_chose_is_still_a_reference(mode, x, n, expected):
    net = Chooser()
    result, slope = autopar.value_and_grad(net)(Tensor(float(x)), Tensor(n))
    assert (float(result), float(net.a), float(net.b)) == expected
    assert float(slope) == expected[0] / x


def test_integers_have_gradients_through_loops(mode):
    gradient = ops.GradOperation()(to_the_power)(Tensor(3, autopar.int32), Tensor(4, autopar.int32))
    assert (int(gradient), gradient.dtype) == (108, autopar.int32)


@pytest.mark.parametrize("dtype", [autopar.int32, autopar.float16])
def test_a_number_that_a_tensor_decides_still_takes_its_operands_dtype(mode, dtype):
    class Net(nn.Cell):
        def construct(self, x):
            i = 0
            while x < 10:
                x, i = x + -(1 - i * 2), i + 1
            return x * int(x)

    result, gradient = autopar.value_and_grad(Net())(Tensor(0, dtype))
    assert (result.dtype, int(result), int(gradient)) == (dtype, 225, 15)


def test_a_library_that_changes_its_own_state_in_a_branch_is_no_error():
    @jit
    def function(x):
        if x > 0:
            logging.getLogger("branch").isEnabledFor(7)
            x = ops.operations.Neg()(x)
        return x

    assert float(function(Tensor(1.0))) == -1


def test_super_and_private_names_work_in_a_branch(mode):
    class Base(nn.Cell):
        def construct(self, x):
            return x * 2

    class Derived(Base):
        __scale = 5

        def construct(self, x):
            if x > 0:
                return super().construct(x) * self.__scale
            return super(Derived, self).construct(x)  # noqa: UP008

    assert [float(Derived()(Tensor(x))) for x in (1.0, -1.0)] == [10, -2]


def test_cells_chosen_by_an_index_get_their_own_gradients(mode):
    layers = nn.CellList([nn.Dense(2, 1, weight_init=scale, has_bias=False) for scale in (1, 2, 3)])
    function = autopar.value_and_grad(lambda x, i: layers[i](x).sum(), None, layers.trainable_params())
    value, gradients = function(Tensor([[1.0, 2.0]]), Tensor(1))
    assert float(value) == 6
    assert [gradient.tolist() for gradient in gradients] == [[[0, 0]], [[1, 2]], [[0, 0]]]
    with pytest.raises(IndexError):
        function(Tensor([[1.0, 2.0]]), Tensor(3))


def test_raise_and_assert_wait_for_their_path(mode, backend):
    class Root(nn.Cell):
        def construct(self, x):
            assert x != 7, "not seven"
            if x < 0:
                raise ValueError("negative")
            return ops.sqrt(x)

    net = Root()
    assert float(net(Tensor(4.0))) == 2
    with pytest.raises(ValueError, match="negative"):
        net(Tensor(-1.0))
    with pytest.raises(AssertionError, match="not seven"):
        net(Tensor(7.0))


def test_lambdas_on_one_line_are_told_apart():
    functions = [
        lambda x: x if x > 0 else -x,
        lambda x: (lambda y: y * 2 if y > 0 else y * 3)(x),
        lambda x: 1,
    ]
    assert [float(jit(function)(Tensor(-2.0))) for function in functions] == [2, -6, 1]


def test_a_function_without_source_is_traced_as_it_is():
    assert float(jit(eval("lambda x: x * 2"))(Tensor(2.0))) == 4
    with pytest.raises(RuntimeError, match="still being built"):
        jit(eval("lambda x: x if x > 0 else -x"))(Tensor(2.0))
