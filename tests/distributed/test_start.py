"""What a process knows of its job, and when MPI is loaded."""

import os

from tests.mpi import run_ranks

MODEL = """
import sys
import numpy as np
from autopar import context, nn
from autopar.common.api import _executor
from autopar.communication import get_group_size, get_rank, init
net = nn.Dense(4, 4)
step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.SGD(net.trainable_params()))
x = np.ones((8, 4), np.float32)
"""


def test_one_rank_and_compiling_need_no_mpi():
    script = """
init()
assert (get_rank(), get_group_size()) == (0, 1)
for mode in context.ParallelMode.MODE_LIST:
    context.set_auto_parallel_context(parallel_mode=mode, parameter_broadcast=True)
    assert step(x, x) > 0
for mode in ("auto_parallel", "data_parallel"):
    context.set_auto_parallel_context(parallel_mode=mode, device_num=8, global_rank=5)
    _executor.compile(step, x, x)
    try:
        step(x, x)
    except RuntimeError as error:
        print(error)
context.set_context(precompile_only=True)
init()
assert step(x, x) is None and (get_rank(), get_group_size()) == (5, 8)
assert "mpi4py" not in sys.modules
"""
    assert run_ranks(None, MODEL + script).stdout.count("device_num is 8, but this job has 1 rank.") == 2


def test_launcher_gives_the_defaults_and_shares_the_cores(monkeypatch):
    for library in ("OMP", "OPENBLAS", "MKL"):
        monkeypatch.delenv(f"{library}_NUM_THREADS", raising=False)
    script = """
import threadpoolctl
context.reset_auto_parallel_context()
context.set_auto_parallel_context(parallel_mode="auto_parallel")
_executor.compile(step, x, x)
assert "mpi4py" not in sys.modules
place = [context.get_auto_parallel_context(key) for key in ("global_rank", "device_num")]
print(*place, net(x).shape, {pool["num_threads"] for pool in threadpoolctl.threadpool_info()})
"""
    threads = max(1, len(os.sched_getaffinity(0)) // 2)
    lines = sorted(run_ranks(2, MODEL + script).stdout.splitlines())
    assert lines == [f"{rank} 2 (16, 4) {{{threads}}}" for rank in range(2)]
