import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, nn

X = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)


def random_index(random):
    def bound():
        return random.choice([None, *range(-6, 7)])

    kinds = [
        lambda: int(random.integers(-2, 2)),
        lambda: slice(bound(), bound(), random.choice([None, 2, -1, -3])),
        lambda: slice(None),
        lambda: random.choice([None, ..., True, False]),
        lambda: random.integers(-2, 2, random.choice([1, 3])).tolist(),
        lambda: random.integers(-2, 3, [(), (3,), (2, 1)][random.integers(3)]),
        lambda: random.random([(2,), (3,), (4,), (2, 3), (3, 4)][random.integers(5)]) < 0.5,
    ]
    return tuple(random.choice(kinds)() for _ in range(random.integers(5)))


def test_random_subscripts_read_and_write_as_in_numpy():
    random, valid = np.random.default_rng(0), 0
    for _ in range(1500):
        index = random_index(random)
        mine = tuple(Tensor(item) if isinstance(item, np.ndarray) else item for item in index)
        x, expected = Tensor(X), X.copy()
        try:
            part = X[index]
        except IndexError:
            with pytest.raises(IndexError):
                x[mine]
            continue
        if part.size == 0 and any(np.max(item) > 1 for item in index if isinstance(item, np.ndarray)):
            continue  # NumPy doesn't check indices that pick nothing
        valid += 1
        np.testing.assert_array_equal(x[mine].asnumpy(), part, str(index), strict=True)
        value = -random.random(part.shape[random.integers(part.ndim + 1) :])
        if value.shape != X.shape:
            x[mine], expected[index] = Tensor(value), value
            np.testing.assert_array_equal(x.asnumpy(), expected, str(index), strict=True)
    assert valid > 700


def test_a_mask_takes_a_value_of_the_whole_shape():
    x = Tensor([1, 2, 3])
    x[x > 1] = Tensor([7, 8, 9])
    assert x.tolist() == [1, 8, 9]


def test_augmented_assignment_gives_a_new_tensor():
    x = y = Tensor([1, 2])
    y += 1
    y[1] *= 5
    assert (x.tolist(), y.tolist()) == ([1, 2], [2, 15])


def test_assignment_in_a_loop_on_tensors(mode):
    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.seen = Parameter(Tensor(np.zeros(3, np.float32)))

        def construct(self, x, row, end):
            while row < end:
                x[row, 0:2] = x[row].max()
                self.seen[row] += 1
                row += 1
            return x

    net, x = Net(), np.float32([[1, 2, 3], [6, 5, 4], [7, 9, 8]])
    assert net(Tensor(x), Tensor(1), Tensor(3)).tolist() == [[1, 2, 3], [6, 6, 4], [9, 9, 8]]
    assert net.seen.tolist() == [0, 1, 1]
    assert autopar.grad(net)(Tensor(x), Tensor(0), Tensor(2)).tolist() == [[0, 0, 3], [2, 0, 1], [1, 1, 1]]


def test_slice_bounds_may_be_known_tensors():
    start = Tensor(1)
    assert autopar.jit(lambda x: x[start : start + 2])(Tensor([5, 6, 7, 8])).tolist() == [6, 7]


def test_an_index_out_of_range_names_the_line(mode, backend):
    with pytest.raises(IndexError, match=r"test_subscript.py:\d+.*index 3 is out of range"):
        autopar.jit(lambda x, i: x[i])(Tensor([1, 2, 3]), Tensor([0, 3])).asnumpy()
