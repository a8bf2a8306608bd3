"""What a process knows of its job, and when MPI is loaded."""

import importlib.metadata
import os

import pytest

from autopar import context
from autopar.cli.errors import CommandError
from autopar.cli.launch.launcher import Ranks, command_for
from autopar.communication import get_rank, init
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
    assert lines == [f"{rank} 2 (8, 4) {{{threads}}}" for rank in range(2)]


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}, {"PMI_PORT": "node1:1", "PMI_ID": "1"}],
)
def test_processes_that_cannot_find_each_other_do_not_start(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for start in (init, get_rank, lambda: context.set_auto_parallel_context(parallel_mode="data_parallel")):
        with pytest.raises(RuntimeError, match=r"test_start.py:\d+: .*--mpi=pmi2"):
            start()
    with pytest.raises(CommandError, match="--mpi=pmi2"):
        command_for(1, [])


def test_too_little_shared_memory_is_named():
    script = """
    import shutil
    usage = shutil.disk_usage("/dev/shm")._replace(free=7 << 20)
    shutil.disk_usage = lambda folder: usage
    from autopar.communication import init
    init()
    """
    if not any(importlib.metadata.distributions(name="mpich")):
        pytest.skip("only MPICH needs it")
    result = run_ranks(2, script, check=False)
    assert (result.returncode, result.stderr.count("--shm-size")) == (1, 1)


def test_an_mpi_that_cannot_watch_for_hangs_is_refused():
    script = """
    import mpi4py
    mpi4py.rc.thread_level = "funneled"
    from mpi4py import MPI
    from autopar.communication import init
    init()
    """
    result = run_ranks(2, script, check=False)
    assert (result.returncode, result.stderr.count("AUTOPAR_TIMEOUT=inf")) == (1, 1)


def test_a_step_that_exceeds_the_ulimit_is_refused():
    script = """
import resource
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30), resource.RLIM_INFINITY))
nn.Dense(4, 1 << 27)(x)
"""
    assert "DoesNotFit" in run_ranks(None, MODEL + script, check=False).stderr


def test_a_slurm_task_for_a_host_is_not_held_to_one_ranks_cores(monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_CPUS_PER_TASK"):
        monkeypatch.setenv(name, "4")
    with Ranks(["sh", "-c", 'exit "${SLURM_CPUS_PER_TASK:-0}"']) as job:
        assert job.wait() == 0
