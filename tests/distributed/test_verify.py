import json

import numpy as np
import pytest

from tests.backends import BACKENDS, ENVIRONMENTS
from tests.mpi import run_ranks

SCRIPT = """
import json, sys
import numpy as np
import autopar
from autopar import communication, context, nn, ops, parallel
from autopar.engine.ir.builder import bind
from autopar.engine.ir.primitives.contraction import Contract
from autopar.models import GPT

communication.init()
rank = communication.get_rank()
context.set_auto_parallel_context(parallel_mode="auto_parallel", full_batch=True, strategy="data_parallel")
data = np.random.default_rng(0)
found = {}

# The keys' bias has a gradient of rounding alone, of which Adam makes a whole step.
net = GPT(vocabulary=19, context=8, width=12, heads=3, layers=1, dropout=0.1)
loss = nn.WithLossCell(net, lambda logits, y: ops.cross_entropy(logits.reshape(-1, 19), y.reshape(-1)))
step = nn.TrainOneStepCell(loss, nn.Adam(net.trainable_params(), 0.01)).set_train()
x, y = data.integers(19, size=(2, 7, 8))
before = [p.asnumpy() for p in step.get_parameters()]
checked = parallel.verify(step, x, y)
found["right"] = [bool(checked), str(checked), checked.differences["result 0"]]
found["unchanged"] = all(np.array_equal(p.asnumpy(), old) for p, old in zip(step.get_parameters(), before))
found["losses"] = [float(step(x, y)) for _ in range(2)]

context.set_auto_parallel_context(strategy="auto", pipeline_stages=3, grad_accumulation_step=2)
net = nn.SequentialCell([nn.Dense(6, 6, activation="tanh") for _ in range(3)])
step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.Adam(net.trainable_params()))
batch = data.random((2, 8, 6), np.float32)
found["staged"] = [bool(parallel.verify(step, *batch)), len(parallel.plan(step, *batch).to_dict(False)["stages"])]
context.set_auto_parallel_context(strategy="data_parallel", pipeline_stages=1, grad_accumulation_step=1)


def training(dtype=autopar.float32):
    net = nn.SequentialCell(nn.Dense(6, 9, activation="tanh"), nn.Dense(9, 5)).to_float(dtype)
    optimizer = nn.Momentum(net.trainable_params(), 0.1, 0.9)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.CrossEntropyLoss()), optimizer)
    return step, data.random((12, 6), np.float32), data.integers(5, size=12)


found["alarms"] = [
    str(checked)
    for case in [
        training(autopar.bfloat16),
        training(autopar.float16),
        (lambda x: ops.exp(x) - 1 - x, data.random((12, 6), np.float32) / 1000),
        (lambda x: x.sum(0), np.full((200_000, 3), 0.1, np.float32)),
        (lambda x: x.sum(0), np.array([[1e4], [0.1], [0.1], [-1e4], [0.1], [0.1]], np.float32)),
    ]
    if not (checked := parallel.verify(*case))
]


class Faulty(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Dense(6, 9), nn.Dense(9, 5)

    def construct(self, x):
        x = ops.tanh(self.first(x))
        return self.second(x).sum()  # the line


def slightly_wrong(self, piece, a, b):
    (product,) = bind(self, (a, b))
    return [product * (error if rank == 1 and 5 in b.shape else 1.0)]


Contract.partition_rule, error = slightly_wrong, 1.001
checked = parallel.verify(Faulty(), data.random((7, 6), np.float32))
found["wrong"] = [bool(checked), checked.first_op, checked.tensor]
error = 2.0
found["wrong in 16 bits"] = bool(parallel.verify(*training(autopar.bfloat16)))
open(f"{sys.argv[1]}/{rank}.json", "w").write(json.dumps(found))
"""


@pytest.fixture(scope="module", params=BACKENDS)
def found(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    (script := folder / "script.py").write_text(SCRIPT)
    run_ranks(3, script, folder, env=ENVIRONMENTS[request.param])
    first, *others = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(3))
    assert others == [first, first]
    return first


def test_a_right_plan_agrees_and_nothing_changes(found):
    agrees, sentence, loss_difference = found["right"]
    assert agrees and "agree to rounding" in sentence and loss_difference < 1e-6
    assert found["unchanged"]
    assert found["losses"][0] == pytest.approx(np.log(19), 0.1) and found["losses"][1] < found["losses"][0]


def test_16_bit_floats_long_sums_and_cancellation_raise_no_alarm(found):
    assert found["alarms"] == []


def test_a_fault_shows_through_16_bit_rounding(found):
    assert found["wrong in 16 bits"] is False


def test_a_pipeline_agrees(found):
    assert found["staged"] == [True, 3]


def test_a_fault_of_one_part_in_a_thousand_on_one_rank_is_traced_to_its_line(found):
    agrees, first_op, tensor = found["wrong"]
    line = next(number for number, text in enumerate(SCRIPT.split("\n"), 1) if "# the line" in text)
    assert not agrees and tensor == "result 0"
    assert "second-Dense" in first_op and f"script.py:{line})" in first_op
