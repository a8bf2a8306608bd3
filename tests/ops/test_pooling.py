import numpy as np
import pytest

import autopar
from autopar import Tensor, ops


@pytest.mark.parametrize("seed", range(12))
def test_the_gradient_of_max_pooling_goes_to_the_first_greatest_of_each_window(seed):
    rng = np.random.default_rng(seed)
    size, stride, dilation = (int(rng.integers(1, most)) for most in (5, 4, 3))
    padding, span = int(rng.integers(size // 2 + 1)), (size - 1) * dilation + 1
    x = rng.integers(3, size=(2, 3, *rng.integers(span, span + 8, 2))).astype(np.float32)

    def pooled(x):
        return ops.max_pool2d(x, size, stride, padding, dilation)

    weights = rng.integers(1, 9, pooled(Tensor(x)).shape).astype(np.float32)
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2, constant_values=-np.inf)
    expected = np.zeros_like(padded)
    for n, c, *corner in np.ndindex(weights.shape):
        window = (n, c, *(slice(start * stride, start * stride + span, dilation) for start in corner))
        expected[window][divmod(padded[window].argmax(), size)] += weights[(n, c, *corner)]
    expected = expected[..., padding : padding + x.shape[2], padding : padding + x.shape[3]]

    gradient = autopar.grad(lambda x: (pooled(x) * Tensor(weights)).sum())
    for function in (gradient, autopar.jit(gradient)):
        np.testing.assert_array_equal(function(Tensor(x)).asnumpy(), expected)
