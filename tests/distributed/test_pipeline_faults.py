"""A stage that fails ends the job, although the others are in the middle of their schedules."""

import pytest

from tests.mpi import run_ranks

JOB = """
import numpy as np
from autopar import context, nn
from autopar.communication import get_rank

context.set_auto_parallel_context(parallel_mode="auto_parallel", full_batch=True, pipeline_stages=2)
net = nn.SequentialCell(nn.Embedding(5, 4), nn.Dense(4, 4), nn.Dense(4, 4))
loss = nn.PipelineCell(nn.WithLossCell(net, nn.MSELoss()), 4)
step = nn.TrainOneStepCell(loss, nn.SGD(net.trainable_params()))
ids, y = np.zeros(8, np.int32), np.ones((8, 4), np.float32)
step(ids, y)
{fault}
step(ids, y)
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("ids[5] = 7", "index 7 is out of range"),
        ("if get_rank(): step(ids, y)", "rank 0 finished"),
        ("if get_rank(): net[1].weight.asnumpy()", "rank 1 began to read '1.weight'"),
    ],
)
def test_the_job_ends_and_says_why(fault, message, backend):
    result = run_ranks(2, JOB.format(fault=fault), check=False, timeout=60)
    assert result.returncode != 0 and message in result.stderr, result.stderr
