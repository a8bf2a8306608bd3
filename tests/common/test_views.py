"""Writes through subscripts, views and `asnumpy`, against NumPy's."""

import copy

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, nn, ops


def random_view(random, shape):
    """A function that makes a view of a Tensor or an array of that shape."""
    axis, other = (int(random.integers(len(shape))) for _ in range(2))
    start, step = int(random.integers(shape[axis])), int(random.choice([1, 1, 2, -1]))
    before = (slice(None),) * axis
    choices = [
        lambda x: x[(*before, slice(start, None, step))],
        lambda x: x[(*before, start, None)],
        lambda x: x[(*before, Tensor(start) if isinstance(x, Tensor) else start, None)],
        lambda x: x.swapaxes(axis, other),
        lambda x: x.T,
        lambda x: x.reshape(-1),
        lambda x: x.reshape(shape[::-1]),
        lambda x: x.reshape(*shape[:axis], -1),
        lambda x: x + 0 if isinstance(x, Tensor) else x.copy(),
    ]
    return choices[random.integers(len(choices))]


def random_program(seed):
    """Takes views of views, writes to some, and returns all of them."""
    random, arrays, steps = np.random.default_rng(seed), [np.zeros((2, 3, 4))], []
    for _ in range(10):
        which = int(random.integers(len(arrays)))
        if random.random() < 0.6:
            view = random_view(random, arrays[which].shape)
            arrays.append(view(arrays[which]))
            steps.append((which, view, None))
        else:
            steps.append((which, None, int(random.integers(len(arrays[which])))))

    def program(x):
        made = [x]
        for turn, (which, view, row) in enumerate(steps):
            if view is None:
                made[which][row] += 100 * (turn + 1)
            else:
                made.append(view(made[which]))
        return made

    return program


@pytest.mark.parametrize("seed", range(40))
def test_generated_programs(seed):
    program, start = random_program(seed), np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    expected = [array.tolist() for array in program(start.copy())]
    weight = Parameter(start)
    runs = [lambda: program(Tensor(start)), lambda: program(Parameter(start))]
    if seed < 8:
        runs += [
            lambda: autopar.jit(lambda x: program(x * 1))(Tensor(start)),
            autopar.jit(lambda: program(weight)),
        ]
    for run in runs:
        assert [tensor.tolist() for tensor in run()] == expected
    assert seed >= 8 or weight.tolist() == expected[0]


def test_views_under_control_flow():
    def fill(x, trips):
        x = x * 1
        column = x[:, 1]
        for row in range(trips):
            x[row][1] += 10
            if column.sum() > 25:
                column[0] = -1
        return x, column * 1

    expected = [array.tolist() for array in fill(np.ones((4, 2), np.float32), 3)]
    assert [x.tolist() for x in autopar.jit(fill)(ops.ones((4, 2)), Tensor(3))] == expected


def test_a_branch_may_give_a_view():
    def choose(x):
        return (x * 2)[0] if x.sum() > 0 else x[1]

    assert [autopar.jit(choose)(Tensor([[sign], [3 * sign]])).item() for sign in (1, -1)] == [2, -3]


def test_the_gradient_through_a_write_to_a_view(mode):
    def loss(x):
        y = x * 1
        y.T[0][1] = 3 * x[0, 1]
        return y.sum()

    assert autopar.grad(loss)(ops.ones((2, 2))).tolist() == [[1, 4], [0, 1]]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.split(1, 1)[1],
        lambda x: x.diagonal(1),
        lambda x: x.T.view(4)[2:],
        lambda x: x.unbind(1)[1],
    ],
)
def test_other_views(view):
    x = ops.zeros((2, 2))
    view(x)[0] = 5
    assert x.tolist() == [[0, 5], [0, 0]]


@pytest.mark.parametrize(
    "other", [Tensor.copy, copy.deepcopy, lambda x: x.tile(1, 1), lambda x: x.flip(0), lambda x: x[[0, 1]]]
)
def test_a_copy_is_no_view(other):
    x = Tensor(np.zeros((2, 2)))
    other(x)[0] = 5
    assert not x.any()


def test_a_write_to_a_broadcast_is_refused():
    with pytest.raises(ValueError, match=r"test_views.py:\d+: .* broadcast"):
        ops.zeros(2).broadcast_to((3, 2))[0] = 1


def test_the_copy_of_a_parameter_has_a_gradient(mode):
    weight = Parameter(ops.ones(3))

    def loss(x):
        changed = weight.copy()
        changed[0] = 0
        return (changed * x).sum()

    assert autopar.grad(loss, None, weight)(Tensor([1.0, 2, 3])).tolist() == [0, 2, 3]


def test_a_write_through_asnumpy_lands_or_is_refused():
    x = ops.zeros((2, 2))
    x[1].asnumpy()[0] = 1
    before = x.copy()
    x.asnumpy()[0] = 2
    assert (x.tolist(), before.tolist()) == ([[2, 2], [1, 0]], [[0, 0], [1, 0]])
    net = nn.Dense(2, 1, has_bias=False)
    early = net.weight.asnumpy()
    early[:] = 5
    assert autopar.jit(net)(x).tolist() == [[20], [5]]
    for array in (early, net.weight.asnumpy(), net.weight[0].asnumpy()):
        with pytest.raises(ValueError, match="read-only"):
            array[:] = 0


def test_a_conversion_to_its_own_dtype_is_the_tensor_itself():
    x = Tensor([1.0, 2.0])
    x.float()[0] = 7
    x.to(x.dtype, copy=True)[1] = 7
    assert x.tolist() == [7, 2]
