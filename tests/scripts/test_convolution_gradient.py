"""A script that takes a strided convolution's gradient, with four mistakes; and the script repaired."""

import numpy as np
import pytest

from autopar import Parameter, Tensor, ms_function, nn
from autopar.common.initializer import initializer
from autopar.ops import operations as P
from autopar.ops.composite import GradOperation

INPUT, OUTPUT = (32, 2048, 7, 7), (32, 512, 4, 4)


class Projection(nn.Cell):
    def __init__(self, kernel_size=1, pad=0, init="normal"):
        super().__init__()
        self.conv = P.Conv2D(512, (kernel_size,) * 2, mode=1, pad_mode="same", pad=pad, stride=2, group=1)
        self.w = Parameter(initializer(init, [512, 2048, 1, 1]), name="w")

    @ms_function
    def construct(self, x):
        return self.conv(x, self.w)


class InputGradients(nn.Cell):
    def __init__(self, network):
        super().__init__()
        self.network = network
        self.grad = GradOperation(get_all=True, sens_param=True)

    @ms_function
    def construct(self, x, sens):
        return self.grad(self.network)(x, sens)


def gradients(network, sens_shape=OUTPUT):
    return InputGradients(network)(*(Tensor(np.ones(shape, np.float32)) for shape in (INPUT, sens_shape)))


def test_padding_needs_its_mode(mode):
    with pytest.raises(ValueError, match="For 'Conv2D', the 'pad' must be zero when 'pad_mode' is not 'pad'"):
        Projection(kernel_size=2048, pad=3)


def test_kernel_size_must_be_the_weights(mode):
    with pytest.raises(ValueError, match=r"For 'Conv2D'.*\(2048, 2048\).*\(1, 1\)") as caught:
        gradients(Projection(kernel_size=2048))
    assert __file__ in str(caught.value)


def test_sens_must_be_shaped_like_the_output(mode):
    with pytest.raises(ValueError, match=r"\(32, 512, 7, 7\).*\(32, 512, 4, 4\)"):
        gradients(Projection(), (32, 512, 7, 7))


def test_all_gradients_come_as_a_tuple(mode):
    found = gradients(Projection(init="ones"))
    with pytest.raises(AttributeError, match=r"'tuple'.*asnumpy"):
        found.asnumpy()
    (by_input,) = found
    assert by_input.asnumpy().sum(dtype=np.float64) == 536_870_912
    assert (by_input.asnumpy()[:, :, ::2, ::2] == 512).all()


def test_repaired(mode):
    network = Projection()
    expected = np.zeros(INPUT, np.float32)
    expected[:, :, ::2, ::2] = network.w.asnumpy().sum(0)
    np.testing.assert_allclose(gradients(network)[0].asnumpy(), expected, atol=1e-5)
