"""What can't be a graph is refused at the user's line, and is never silently wrong."""

import inspect
import itertools
import types

import numpy as np
import pytest

from autopar import Parameter, Tensor, context, grad, jit, nn, ops

total = 0


def appended(x):
    items = [x]
    if x > 0:  # here
        items.append(x)
    return sum(items)


def appended_by_a_callee(x):
    items = []

    def note(value):
        items.append(value)

    while x < 3:  # here
        note(x)
        x = x + 1
    return len(items)


def added_to_a_set(x):
    seen = set()
    if x > 0:  # here
        seen.add(1)
    return len(seen)


def attribute_set(x):
    box = types.SimpleNamespace(scale=1)
    if x > 0:  # here
        box.scale = 2
    return x * box.scale


large = np.zeros(1 << 18)


def large_array_changed(x):
    if x > 0:  # here
        large[0] = 1
    return x * large[0]


def global_set(x):
    global total
    if x > 0:  # here
        total += 1
    return x * total


def array_changed(x):
    counts = np.zeros(2)
    if x > 0:  # here
        counts[0] += 1
    return x * counts[0]


def iterator_advanced(x):
    numbers = iter([1, 2])
    if x > 0:
        x = x + next(numbers)  # here
    return x + next(numbers)


def shapes_differ(x):
    y = ops.ones((2,))
    if x > 0:
        y = ops.ones((3,))
    return y  # here


def shape_grows(x):
    y = ops.ones((2,))
    while x < 3:
        y = ops.cat([y, y])  # here
        x = x + 1
    return y


def assigned_on_one_path(x):
    if x > 0:
        y = x
    return y + 1  # here


def returns_on_one_path(x):
    if x > 0:
        return x  # here


def function_changes(x):
    function = ops.sin
    while x < 3:
        x, function = x + function(x), ops.exp  # here
    return x


def recursive(x):
    if x > 0:  # here
        return x + recursive(x - 1)
    return x


def many_elements(x):
    if ops.ones((2,)) * x > 0:  # here
        return x
    return -x


def endless(x):
    for _ in itertools.count():  # here
        if x > 3:
            break
        x = x + 1
    return x


def comprehension_over_tensor_range(x):
    return sum([x for _ in range(x)])  # here


def value_read(x):
    return x.asnumpy()  # here


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (appended, "'items' is a list of 2 on one path and a list of 1"),
        (appended_by_a_callee, "'items' is a list of 0 on one path and a list of 1"),
        (added_to_a_set, "'seen' is changed"),
        (attribute_set, "'box' is changed"),
        (global_set, "'total' is changed"),
        (array_changed, "'counts' is changed"),
        (large_array_changed, "'large' is changed"),
        (iterator_advanced, "iterator"),
        (
            shapes_differ,
            r"Join Failed: 'y' is a tensor of shape \(3,\) on one path and a tensor of shape \(2,\)",
        ),
        (shape_grows, r"'y' is a tensor of shape \(2,\) on one path and a tensor of shape \(4,\)"),
        (assigned_on_one_path, "'y' is a tensor .* and no value"),
        (returns_on_one_path, "the function's result is a tensor .* and None"),
        (function_changes, "'function' is a function that differs between iterations"),
        (many_elements, "ambiguous"),
        (endless, "without end"),
        (comprehension_over_tensor_range, "directly in a `for`"),
        (value_read, "no value yet"),
    ],
)
def test_refused(function, reason):
    lines, first = inspect.getsourcelines(function)
    line = first + next(number for number, text in enumerate(lines) if "# here" in text)
    with pytest.raises(RuntimeError, match=f"test_refusals.py:{line}: .*{reason}"):
        jit(function)(Tensor(1.0))


def test_recursion_on_a_tensor_runs_op_by_op_with_a_warning_and_cannot_be_sharded():
    reason = f"test_refusals.py:{recursive.__code__.co_firstlineno + 1}: recursion .* while loop"
    with pytest.warns(UserWarning, match=f"{reason}.*op by op"):
        assert (float(jit(recursive)(Tensor(30.0))), float(grad(recursive)(Tensor(3.0)))) == (465, 4)
    context.set_auto_parallel_context(parallel_mode="auto_parallel")
    with pytest.raises(RuntimeError, match=reason):
        jit(recursive)(Tensor(3.0))


def test_a_write_in_the_gradient_of_a_branch_is_refused():
    seen = Parameter(Tensor(0.0))
    noted = ops.InsertGradientOf(lambda dx: ops.assign(seen, dx))
    assert float(grad(lambda x: noted(x) * 3)(Tensor(1.0))) == float(seen) == 3
    with pytest.raises(RuntimeError, match=r"test_refusals.py:\d+: .*gradient of a branch or loop"):
        grad(lambda x: noted(x) if x > 0 else x)(Tensor(1.0))


def test_a_power_of_ints_that_would_be_a_float_is_refused_when_it_happens():
    power = jit(lambda n: 2 ** int(n))
    assert int(power(Tensor(3))) == 8
    with pytest.raises(RuntimeError, match=r"test_refusals.py:\d+: .*Make its base a float"):
        power(Tensor(-3))


@pytest.mark.parametrize("function", [appended, attribute_set, iterator_advanced, shapes_differ, value_read])
def test_what_a_graph_refuses_runs_op_by_op_unless_one_was_asked_for(function, default_mode):
    net = nn.Cell()
    net.construct = function
    with pytest.warns(UserWarning, match=r"test_refusals.py:\d+: .*op by op") as warned:
        for x in (1.0, -1.0):
            np.testing.assert_array_equal(net(Tensor(x)), function(Tensor(x)))
    assert len(warned) == 1


def writes_to_the_chosen_one(x):
    a, b = ops.zeros(2), ops.ones(2)
    chosen = a if x > 0 else b
    chosen[0] = 5
    return a + b


def writes_to_a_candidate(x):
    a = ops.zeros(2)
    chosen = a if x > 0 else a + 1
    a[0] = 5
    return chosen


def writes_in_the_first_trip(x):
    first = row = ops.zeros(2)
    total = ops.zeros(2)
    while x < 3:
        total = total + first
        row[0] = 5
        row, x = row + 1, x + 1
    return total


def writes_with_no_other_name(x):
    row = ops.zeros(2)
    while x < 3:
        row[0] = 5
        row, x = row + 1, x + 1
    if x > 0:
        row = row * 2
    row[1] = 7
    return row


@pytest.mark.parametrize(
    "function", [writes_to_the_chosen_one, writes_to_a_candidate, writes_in_the_first_trip]
)
def test_a_write_through_an_alias_that_a_tensor_chose_runs_op_by_op(function):
    with pytest.warns(UserWarning, match=r"test_refusals.py:\d+: .*other names.*op by op"):
        assert jit(function)(Tensor(1.0)).tolist() == function(Tensor(1.0)).tolist()


@pytest.mark.filterwarnings("error")
def test_a_write_to_a_result_of_control_flow_compiles_if_no_other_name_sees_it():
    assert jit(writes_with_no_other_name)(Tensor(1.0)).tolist() == [12, 7]
