import math

import numpy as np
import pytest
from scipy import stats

import autopar
from autopar.common import initializer as init
from autopar.engine.capture.state import peek

SHAPE = (300, 200)


@pytest.mark.parametrize(
    ("initializer", "distribution"),
    [
        ("normal", stats.norm(0, 0.01)),
        (init.Normal(2, 1), stats.norm(1, 2)),
        (init.Uniform(3), stats.uniform(-3, 6)),
        (init.TruncatedNormal(0.02), stats.norm(0, 0.02)),
        (init.TruncatedNormal(2, 1), stats.truncnorm(-1.5, 0.5, 1, 2)),
        (init.TruncatedNormal(0.1, 0, 5, 6), stats.truncnorm(50, 60, 0, 0.1)),
        ("xavier_uniform", stats.uniform(-math.sqrt(6 / 500), 2 * math.sqrt(6 / 500))),
        (init.XavierNormal(2), stats.norm(0, 2 * math.sqrt(2 / 500))),
        ("HeUniform", stats.uniform(-math.sqrt(6 / 200), 2 * math.sqrt(6 / 200))),
        (init.HeNormal(mode="fan_out", nonlinearity="relu"), stats.norm(0, math.sqrt(2 / 300))),
    ],
)
def test_distribution(initializer, distribution):
    values = init.initializer(initializer, SHAPE).asnumpy()
    assert stats.kstest(values.ravel(), distribution.cdf).pvalue > 0.001
    assert abs(np.corrcoef(values[:-1].ravel(), values[1:].ravel())[0, 1]) < 0.02


def test_a_block_is_drawn_alone_and_equals_that_of_the_whole():
    tensor = init.initializer("normal", SHAPE)
    block = peek(tensor).data.read((range(7, 290), range(1, 133)))
    np.testing.assert_array_equal(block, tensor.asnumpy()[7:290, 1:133])
    huge = init.initializer("normal", (10**6, 10**6))
    assert peek(huge).data.read((range(999_998, 10**6), range(3))).shape == (2, 3)


def test_values_depend_on_the_seed_and_the_order_of_making_not_of_reading():
    def make(seed):
        autopar.set_seed(seed)
        return [init.initializer("uniform", 4) for _ in range(2)]

    (a, b), (c, d), (e, _) = make(1), make(1), make(2)
    assert (d.tolist(), c.tolist()) == (b.tolist(), a.tolist())
    assert b.tolist() != a.tolist() != e.tolist()


def test_a_subclass_of_a_built_in_initializer_can_change_its_values():
    class Doubled(init.One):
        def _initialize(self, array):
            super()._initialize(array)
            array *= 2

    assert init.initializer(Doubled(), 2).tolist() == [2, 2]


def test_constants_and_a_users_own():
    class Counting(init.Initializer):
        def _initialize(self, array):
            array.flat = range(array.size)

    assert init.initializer(Counting(), (2, 2)).tolist() == [[0, 1], [2, 3]]
    assert init.initializer(3, [2], autopar.int32).tolist() == [3, 3]
    assert init.initializer("ones", ()).tolist() == 1
    with pytest.raises(ValueError, match="no initializer 'gauss'"):
        init.initializer("gauss", 2)
