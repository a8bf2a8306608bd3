import numpy as np
import pytest
from scipy import stats

import autopar
from autopar import Tensor, nn, ops

COUNT = 20_000
WEIGHTS = np.float32([[1, 0, 3, 4], [0, 2, 2, 0]])


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda: ops.rand(COUNT), stats.uniform()),
        (lambda: ops.uniform((COUNT,), Tensor(-1.0), Tensor(3.0)), stats.uniform(-1, 4)),
        (lambda: ops.randn(100, 200, dtype=autopar.float64), stats.norm()),
        (lambda: ops.normal((COUNT,), 2.0, Tensor(3.0), seed=5), stats.norm(2, 3)),
        (lambda: ops.laplace((COUNT,), Tensor(1.0), Tensor(2.0)), stats.laplace(1, 2)),
    ],
)
def test_continuous_distributions(draw, distribution):
    assert stats.kstest(draw().asnumpy().ravel(), distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("draw", "weights"),
    [
        (lambda: ops.randint(-1, 3, (1, COUNT)) + 1, np.ones((1, 4))),
        (lambda: ops.bernoulli(ops.zeros((1, COUNT), autopar.int32), 0.25), np.array([[3, 1, 0, 0]])),
        (lambda: ops.multinomial(Tensor(WEIGHTS), COUNT), WEIGHTS),
        (lambda: ops.random_categorical(ops.log(Tensor(WEIGHTS)) + 200, COUNT), WEIGHTS),
        (lambda: ops.multinomial(Tensor(WEIGHTS[:1]).tile((COUNT, 1)), 2, False).T[:1], WEIGHTS[:1]),
    ],
)
def test_discrete_distributions(draw, weights):
    shares = np.stack([np.bincount(row, minlength=4) / COUNT for row in draw().asnumpy()])
    np.testing.assert_allclose(shares, weights / weights.sum(1, keepdims=True), rtol=0.06)


def test_draws_without_replacement_are_distinct():
    assert sorted(ops.multinomial(Tensor(WEIGHTS[0]), 3, replacement=False).tolist()) == [0, 2, 3]
    order = ops.randperm(50).tolist()
    assert order != sorted(order) == list(range(50))


@pytest.mark.parametrize("dtype", [autopar.float16, autopar.bfloat16])
def test_a_narrow_float_stays_below_one(dtype):
    assert ops.rand(COUNT, dtype=dtype).max() < 1


class Noise(nn.Cell):
    def __init__(self):
        super().__init__()
        self.own = ops.StandardNormal(seed=3)

    def construct(self):
        return ops.stack([self.own((4,)), self.own((4,)), ops.rand(4, seed=11), ops.rand(4, seed=11)])


def test_a_seed_gives_one_sequence_that_goes_on_from_call_to_call(mode, backend):
    def two_calls(global_seed):
        autopar.set_seed(global_seed)
        net = Noise()
        return np.stack([net().asnumpy(), net().asnumpy()])

    first = two_calls(1)
    assert np.unique(first).size == first.size
    np.testing.assert_array_equal(two_calls(2), first)
