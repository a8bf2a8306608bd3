"""Gradients that are written by hand, against the Jacobian that the forward pass alone gives."""

import numpy as np
import pytest

import autopar
from autopar import Tensor, ops

LINEAR = {
    "nearest, in one pass": lambda x: ops.interpolate(x, (13, 37)),
    "nearest, many readers": lambda x: ops.interpolate(x, (70, 3)),
    "bilinear": lambda x: ops.interpolate(x, (3, 90), mode="bilinear"),
    "bicubic": lambda x: ops.interpolate(x, (9, 11), mode="bicubic", align_corners=True),
    "reflection": lambda x: ops.pad(x, (2, 1, 3, 0), "reflect"),
    "an edge that most elements read": lambda x: ops.pad(x, (90, 0), "replicate"),
    "wide bins": lambda x: ops.adaptive_avg_pool2d(x, (4, 2)),
    "overlapping windows": lambda x: ops.avg_pool2d(x, 3, 2, 1),
}


@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_map_has_its_transpose_as_gradient(name):
    function, size = LINEAR[name], 7 * 19
    jacobian = function(Tensor(np.eye(size).reshape(1, size, 7, 19))).asnumpy()[0]
    cotangent = np.random.default_rng(0).standard_normal((1, 2, *jacobian.shape[1:]), np.float32)
    cotangent[0, 1, 1, 1] = np.inf  # which must reach only the elements that it came from
    with np.errstate(invalid="ignore"):
        expected = np.where(jacobian[:, None] == 0, 0, jacobian[:, None] * cotangent).sum((2, 3)).T
    pull_back = autopar.jit(lambda x, d_out: autopar.vjp(function, x)[1](d_out)[0])
    found = pull_back(ops.zeros((1, 2, 7, 19)), Tensor(cotangent)).asnumpy()
    np.testing.assert_allclose(found.reshape(2, size), expected, atol=1e-5)


@pytest.mark.parametrize("bins", [(3, 4), (1, 19), (10, 25)])
def test_the_gradient_of_adaptive_max_pooling_goes_to_the_first_greatest_of_each_bin(bins):
    random = np.random.default_rng(0)
    x, weights = (random.integers(3, size=(1, 2, *plane)).astype(np.float32) for plane in ((7, 19), bins))
    expected = np.zeros_like(x)
    for n, c, *place in np.ndindex(weights.shape):
        spans = zip(place, x.shape[2:], bins, strict=True)
        box = (n, c, *(slice(i * size // count, -(-(i + 1) * size // count)) for i, size, count in spans))
        expected[box][np.unravel_index(x[box].argmax(), x[box].shape)] += weights[(n, c, *place)]
    gradient = autopar.grad(lambda x: (ops.adaptive_max_pool2d(x, bins) * Tensor(weights)).sum())
    np.testing.assert_array_equal(autopar.jit(gradient)(Tensor(x)).asnumpy(), expected)


def test_pad_takes_a_pair_for_each_axis():
    x, pairs = np.arange(6.0).reshape(2, 3), ((1, 0), (2, 3))
    np.testing.assert_array_equal(ops.pad(Tensor(x), paddings=pairs), np.pad(x, pairs))
