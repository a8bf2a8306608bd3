"""A script means on a mesh of two axes what it means on one rank."""

from tests.mpi import run_ranks

SCRIPT = """
import numpy as np
import autopar
from autopar import Tensor, nn
from autopar.communication import get_rank, init

init()
numbers = np.random.default_rng(0)
x, y, first, second = (
    numbers.standard_normal(shape).astype(np.float32) for shape in [(6, 5), (6, 3), (7, 5), (3, 7)]
)

def train(rows):
    net = nn.SequentialCell(nn.Dense(5, 7, Tensor(first), "zeros"), nn.Tanh(), nn.Dense(7, 3, Tensor(second), "zeros"))
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.Adam(net.trainable_params(), 0.01))
    seen = []
    for _ in range(2):  # The second graph has to take the weights as the first laid them out.
        seen += [step(Tensor(x[rows]), Tensor(y[rows])).asnumpy(), net(Tensor(x[rows])).asnumpy()]
    return [*seen, *(weight.asnumpy() for weight in net.trainable_params())], step

expected, _ = train(slice(None))
autopar.set_auto_parallel_context(parallel_mode="auto_parallel", strategy="megatron_zero3")
found, step = train(np.array_split(np.arange(6), 4)[get_rank()])
for own, right in zip(found, expected, strict=True):
    np.testing.assert_allclose(own, right, atol=1e-5)
plan = autopar.parallel.plan(step, Tensor(x), Tensor(y)).to_dict()
assert plan["mesh"] == [2, 2] and np.prod(plan["parameters"]["0.weight"]) == 4
"""


def test_a_hybrid_trains_and_evaluates_on_unequal_rows():
    run_ranks(4, SCRIPT)
