import json

import numpy as np
import pytest

from tests.backends import SLOW_BACKENDS
from tests.mpi import run_ranks

JOB = """
import json, sys
import numpy as np
import autopar
from autopar import Tensor, communication, context, nn, ops
from autopar.common.api import compile_only
from autopar.models import GPT

communication.init()
ids = Tensor(np.random.default_rng(0).integers(0, 50, (7, 32), np.int32))


def train(limit):
    context.set_auto_parallel_context(parallel_mode="auto_parallel", full_batch=True, memory_limit=limit)
    autopar.set_seed(0)
    model = GPT(vocabulary=50, context=32, layers=2, width=48, heads=3, dropout=0.1)
    loss = nn.WithLossCell(model, lambda logits, y: ops.cross_entropy(logits.reshape(-1, 50), y.reshape(-1)))
    net = nn.TrainOneStepCell(loss, nn.Adam(model.trainable_params())).set_train()
    losses = [float(net(ids, ids)) for _ in range(3)]
    step, _ = compile_only(net, [ids, ids])
    assert step.program.memory_bytes <= step.stage_plan.peak_bytes <= step.stage_plan.memory_limit
    return {"losses": losses, "peak": step.stage_plan.peak_bytes, "recomputed": len(step.stage_plan.recomputed)}


runs = [train(None)]
runs.append(train(runs[0]["peak"] * 4 // 5))
try:
    train("1 KiB")
except RuntimeError as error:
    runs.append(train(int(str(error).split("memory_limit=")[1].split()[0])))
if communication.get_rank() == 0:
    print(json.dumps(runs))
"""


@pytest.mark.parametrize("backend", SLOW_BACKENDS, indirect=True)
def test_the_losses_under_a_tight_limit_are_those_without(backend):
    free, tight, least = json.loads(run_ranks(2, JOB).stdout)
    assert least["peak"] < tight["peak"] <= free["peak"] * 4 // 5
    assert free["recomputed"] == 0 < least["recomputed"]
    for run in (tight, least):
        np.testing.assert_allclose(run["losses"], free["losses"], rtol=1e-5)
