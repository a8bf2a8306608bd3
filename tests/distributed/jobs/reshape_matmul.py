"""A flattened feature map times a large weight, on 8 ranks."""

import numpy as np
from harness import close, held, noise, run_checks

from autopar import Parameter, nn, ops
from autopar.common.initializer import initializer


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = Parameter(initializer("normal", (25088, 256)))

    def construct(self, x):
        return ops.MatMul()(ops.Reshape()(x, (256, 25088)), self.weight)


def check_gradients_are_the_one_rank_ones():
    network = Net()
    x, sens = noise(256, 512, 7, 7), noise(256, 256, seed=1)
    gradient = ops.GradOperation(get_all=True, get_by_list=True, sens_param=True)
    (by_x,), (by_weight,) = gradient(network, network.trainable_params())(x, sens)
    assert np.prod(held(network.weight)) == network.weight.size / 8
    close(by_x.asnumpy()[::5], (sens[::5] @ network.weight.asnumpy().T).reshape(-1, 512, 7, 7))
    close(by_weight.asnumpy()[::5], x.reshape(256, -1).T[::5] @ sens)


run_checks(globals())
