"""Thousands of 16-bit floats add up as they do in float64, forwards and backwards."""

import numpy as np
import pytest

import autopar
from autopar import Tensor, nn, ops

N = 4096
RANDOM = np.random.default_rng(0)
IDS = Tensor(np.zeros(N, np.int32))


def near_one(*shape):
    return RANDOM.uniform(0.5, 1.5, shape)


def large(*shape):
    """Their squares overflow in float16."""
    return 300 * RANDOM.standard_normal(shape)


CASES = {
    "sum": (lambda x: x.sum(0), near_one(N, 2)),
    "mean": (lambda x: x.mean(0), 100 * near_one(N, 2)),
    "prod": (lambda x: ops.prod(x, 0), 1 + (near_one(N) - 1) / 20),
    "std": (lambda x: ops.std(x, 0), large(N, 2)),
    "norm": (ops.norm, large(N)),
    "cumsum": (lambda x: ops.cumsum(x, 0), near_one(N)),
    "addn": (lambda *terms: ops.addn(terms), np.full(2, 2048.0), *near_one(40, 2) / 2),
    "logsumexp": (lambda x: 1024 * ops.logsumexp(x, 0), np.zeros(70_000)),
    "broadcast": (ops.add, near_one(N, 2), near_one(2)),
    "matmul": (ops.matmul, near_one(2, N), near_one(N, 2)),
    "gather": (lambda table: table[IDS], near_one(3, 2)),
    "segment_sum": (lambda x: ops.unsorted_segment_sum(x, IDS, 2), near_one(N, 2)),
    "conv2d": (ops.conv2d, near_one(1, 1, 64, 64), near_one(1, 1, 31, 31)),
    "avg_pool2d": (lambda x: ops.avg_pool2d(x, 32, 1), 50 * near_one(1, 1, 64, 64)),
    "log_softmax": (ops.log_softmax, near_one(2, N)),
    "cross_entropy": (lambda x: ops.cross_entropy(x, IDS), near_one(N, 2)),
    "layer_norm": (lambda x, *affine: ops.layer_norm(x, (8,), *affine), large(N, 8), *near_one(2, 8)),
    "l1_loss": (lambda a, b: nn.L1Loss()(a, b), large(N), near_one(N)),
    "mse_loss": (lambda a, b: nn.MSELoss()(a, b) + ops.mse_loss(a, b), large(N) / 2, near_one(N)),
    "rmse_loss": (lambda a, b: nn.RMSELoss()(a, b), large(N), near_one(N)),
    "huber_loss": (lambda a, b: nn.HuberLoss(delta=500.0)(a, b), large(N), near_one(N)),
    "kl_div": (lambda a, b: ops.kl_div(a, b, "batchmean"), -100 * near_one(N, 2), near_one(N, 2)),
    "Norm": (lambda x: nn.Norm()(x), large(N)),
}


@pytest.mark.parametrize(("dtype", "unit"), [(autopar.float16, 2**-10), (autopar.bfloat16, 2**-7)])
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_right_to_the_last_few_places(name, dtype, unit):
    function, *arrays = CASES[name]

    def with_gradients(*inputs):
        result, pull_back = autopar.vjp(function, *inputs)
        weights = Tensor(np.random.default_rng(1).uniform(0.5, 1.5, result.shape), dtype)
        return result, *pull_back(weights.astype(result.dtype))

    autopar.set_context(mode=autopar.PYNATIVE_MODE)
    inputs = [Tensor(array, dtype) for array in arrays]
    exact = with_gradients(*(each.astype(autopar.float64) for each in inputs))
    for run in (with_gradients, autopar.jit(with_gradients)):
        for got, expected in zip(run(*inputs), map(np.asarray, exact), strict=True):
            assert got.dtype is dtype
            assert np.abs(got.asnumpy().astype(float) - expected).max() < 8 * unit * np.abs(expected).max()
