"""Gradients through FlowNet2's two special layers."""

import numpy as np
from numpy.testing import assert_array_equal

from autopar import Tensor, nn
from autopar.ops.composite import GradOperation


class Gradient(nn.Cell):
    def __init__(self, net, get_all=False):
        super().__init__()
        self.net = net
        self.grad_op = GradOperation(get_all=get_all)

    def construct(self, x, y):
        return self.grad_op(self.net)(x, y)


def image(*planes):
    return Tensor(np.array([planes], np.float32))


def test_a_flow_of_three_channels_that_points_far_outside(mode):
    ramp = np.arange(2 * 3 * 48 * 64, dtype=np.float32).reshape(2, 3, 48, 64)
    expected = np.zeros_like(ramp)
    expected[0, :, 47, 0:63:2] = 1
    expected[:, :, 47, 63] = [[3040], [3072]]
    found = Gradient(nn.Resample2D())(Tensor(ramp), Tensor(ramp)).asnumpy()
    assert_array_equal(found, expected, strict=True)
    assert found.sum() == 18432


def test_warp(mode):
    warp, inputs = nn.Resample2D(), (image([[1, 2], [3, 4]]), image([[0.5] * 2] * 2, [[0.25] * 2] * 2))
    assert_array_equal(warp(*inputs).asnumpy(), [[[[2, 2.5], [3.5, 4]]]])
    by_image, by_flow = Gradient(warp, get_all=True)(*inputs)
    assert_array_equal(by_image.asnumpy(), [[[[0.375, 1.125], [0.625, 1.875]]]])
    assert_array_equal(by_flow.asnumpy(), [[[[1, 0], [1, 0]], [[2, 2], [0, 0]]]])


def test_correlation(mode):
    layer, inputs = nn.Correlation(1, 1, 1, 1, 1), (image([[1, 2], [3, 4]]), image([[5, 6], [7, 8]]))
    volume = layer(*inputs).asnumpy()
    assert volume.shape == (1, 9, 2, 2)
    assert_array_equal(volume[0, 4:6], [[[5, 12], [21, 32]], [[6, 0], [24, 0]]])
    by_a, by_b = Gradient(layer, get_all=True)(*inputs)
    assert_array_equal(by_a.asnumpy(), np.full((1, 1, 2, 2), 26))
    assert_array_equal(by_b.asnumpy(), np.full((1, 1, 2, 2), 10))


def test_flownets_cost_volume_keeps_the_size(mode):
    ones = Tensor(np.ones((1, 4, 6, 8), np.float32))
    volume = nn.Correlation(20, 1, 20, 1, 2)(ones, ones).asnumpy()
    assert volume.shape == (1, 441, 6, 8)
    assert (volume[0, 220] == 1).all()
