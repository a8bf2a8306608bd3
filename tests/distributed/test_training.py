"""Model and loss scaling mean on several ranks what they mean on one."""

import pytest

from tests.mpi import run_ranks

MODEL = """
import numpy as np
import autopar
from autopar import nn
from autopar.communication import get_group_size, get_rank, init
from autopar.dataset import NumpySlicesDataset

init()
autopar.set_auto_parallel_context(parallel_mode="auto_parallel")
rank, ranks = get_rank(), get_group_size()
x = np.random.default_rng(0).standard_normal((13, 3)).astype(np.float32)
y = x @ np.array([[1], [-2], [3]], np.float32)
net = nn.Dense(3, 1, "zeros", has_bias=False)
model = autopar.Model(net, nn.MSELoss(), nn.SGD(net.trainable_params(), 0.1), {"mse"})
w = np.zeros((3, 1))

def check(*batches):
    for rows in batches:
        w[...] -= 0.2 * x[rows].T @ (x[rows] @ w - y[rows]) / len(x[rows])
    np.testing.assert_allclose(net.weight.asnumpy().T, w, atol=1e-5)

# The last batch has one row, so all ranks but one have none.
data = NumpySlicesDataset((x, y), shuffle=False, num_shards=ranks, shard_id=rank).batch(6 // ranks)
model.train(2, data)
check(*[slice(0, 6), slice(6, 12), slice(12, 13)] * 2)
np.testing.assert_allclose(model.eval(data)["mse"], np.mean((x @ w - y) ** 2), rtol=1e-4)

# Each rank has another number of rows.
mine = slice(rank * (rank + 1) // 2, (rank + 1) * (rank + 2) // 2)
model.train(1, [(x[mine], y[mine])])
check(slice(0, ranks * (ranks + 1) // 2))

class StopOnTheLastRank(autopar.Callback):
    def step_end(self, run_context):
        if rank == ranks - 1:
            run_context.request_stop()

model.train(3, data, StopOnTheLastRank())
check(slice(0, 6))

autopar.set_auto_parallel_context(full_batch=True)
model.train(1, NumpySlicesDataset((x, y), shuffle=False).batch(12))
check(slice(0, 12), slice(12, 13))

# A replica can't take a batch of no rows, so the last row is dropped.
autopar.set_auto_parallel_context(parallel_mode="data_parallel", full_batch=False, gradients_mean=True)
net, w = nn.Dense(3, 1, "zeros", has_bias=False), np.zeros((3, 1))
data = NumpySlicesDataset((x, y), shuffle=False, num_shards=ranks, shard_id=rank).batch(6 // ranks, True)
autopar.Model(net, nn.MSELoss(), nn.SGD(net.trainable_params(), 0.1)).train(1, data)
check(slice(0, 6), slice(6, 12))
print("ok")
"""

SHARDED = """
import numpy as np
import autopar
from autopar import Parameter, Tensor, nn, ops
from autopar.communication import get_rank, init

init()
autopar.set_auto_parallel_context(parallel_mode="semi_auto_parallel")

class Weighted(nn.Cell):
    def __init__(self):
        super().__init__()
        self.w, self.mul = Parameter(ops.ones(4)), ops.Mul().shard(((2,), (2,)))

    def construct(self, x):
        return self.mul(self.w, x).sum()

# LARS steps by |w| / |g| times the gradient: here 2 / 5 times [0, 3, 0, 4].
net = Weighted()
lars = nn.LARS(nn.SGD(net.trainable_params(), 1.0), epsilon=0.0, coefficient=1.0)
nn.TrainOneStepCell(net, lars)(Tensor([0.0, 3.0 + get_rank()]))
np.testing.assert_allclose(net.w.asnumpy(), [1, -0.2, 1, -0.6], rtol=1e-5)
print("ok")
"""


@pytest.mark.parametrize("ranks", [2, 3])
def test_unequal_shards_give_the_one_rank_result(ranks):
    assert run_ranks(ranks, MODEL).stdout.count("ok") == ranks


def test_a_layerwise_optimizer_takes_norms_of_whole_tensors():
    assert run_ranks(2, SHARDED).stdout.count("ok") == 2
