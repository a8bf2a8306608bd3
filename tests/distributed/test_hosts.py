"""Jobs on two hosts, made of namespaces, whose link is slow."""

import contextlib
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from autopar import context, nn, parallel
from autopar.engine.sharding.cluster import load_cluster
from tests.hosts import NoHosts, two_hosts
from tests.mpi import ROOT

MEGABITS = 400

JOB = """
import os, random
import numpy as np
import autopar
from autopar import context, nn
from autopar.engine.ir.builder import evaluate
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.backend.cpu.backend import MPI
from autopar.engine.spmd.buckets import partition_in_buckets
from autopar.engine.backend.cpu.collectives.progress_thread import progress_thread
from autopar.engine.backend.cpu.collectives.mpi import bind_collective
from autopar.engine.backend.cpu.executable import CpuExecutable
from tests.engine.lockstep import blocks
from tests.engine.random_plans import random_plan

autopar.communication.init()
rank, chance, started = autopar.communication.get_rank(), random.Random(0), set()
x = np.random.default_rng(0).standard_normal((14, 9), np.float32)

def training(**settings):
    context.set_auto_parallel_context(full_batch=True, **settings)
    autopar.set_seed(0)
    net = nn.SequentialCell([nn.Dense(9, 9, activation="tanh") for _ in range(3)])
    return nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.Momentum(net.trainable_params(), 0.5, 0.9))

def losses(**settings):
    step = training(**settings)
    return [float(step(x, x)) for _ in range(3)]

sharded = losses(parallel_mode="auto_parallel", strategy="zero2")
np.testing.assert_allclose(sharded, alone := losses(parallel_mode="stand_alone"), 1e-5)
progress_thread().overlaps = True
in_loop = losses(parallel_mode="auto_parallel", strategy="zero3", grad_accumulation_step=2)
np.testing.assert_allclose(in_loop, alone, 1e-5)
context.reset_auto_parallel_context()

# Random plans, with room for a few small buckets at a time, or for all.
graph = autopar.parallel.plan(training(), x, x)._chosen.graph
operands = [x, x, *(np.random.default_rng(0).random(value.shape).astype(value.dtype) for value in graph.state)]
plans = [random_plan(graph, chance, shapes=[(2, 2)]) for _ in range(2)]
for plan, spare, scatters in [(plans[0], 8192, True), (plans[0], 8192, False), (plans[1], 1 << 20, True)]:
    local, _ = partition_in_buckets(plan, rank, 0, spare, MPI._replace(has_reduce_scatter=scatters))
    started |= {node.primitive.collective.name for node in local.nodes if node.primitive.name.startswith("start")}
    own = [np.array(block, order="C") for block in blocks(operands, plan.input_shardings + plan.state_shardings, rank)]
    outputs = CpuExecutable(lower(local), bind_collective).run(own[:2], own[2:])
    expected = blocks(evaluate(graph, operands), plan.output_shardings + plan.state_shardings, rank)
    for found, wanted in zip(outputs + own[2:], expected, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-4, 1e-5, strict=True)
assert started == {"all_gather", "all_reduce", "reduce_scatter", "all_to_all"}, started

print("host", os.uname().nodename, flush=True)
autopar.ops.all_reduce(autopar.ops.ones(1))
if rank == 2:
    os.kill(os.getpid(), 9)
"""


@pytest.fixture(scope="module")
def hosts():
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(two_hosts(MEGABITS))
        except NoHosts as error:
            pytest.skip(f"can't make two hosts out of namespaces: {error}")
        yield made


def autopar(hosts, *args, check=True):
    command = [*hosts.enter(0), sys.executable, "-m", "autopar", *map(str, args)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, input="", capture_output=True, text=True, timeout=300)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def test_buckets_give_the_results_of_one_rank_and_a_killed_rank_is_named(hosts, tmp_path):
    (script := tmp_path / "job.py").write_text(JOB)
    (hostfile := tmp_path / "hosts").write_text("{} slots=2\n{}:2\n".format(*hosts.names))
    done = autopar(hosts, "run", "--hostfile", hostfile, script, check=False)
    assert sorted(re.findall(r"host ([\d.]+)", done.stdout)) == sorted(hosts.names * 2), done.stderr
    assert done.returncode != 0
    assert re.search(rf"rank 2 \(process \d+ on {hosts.names[1]}\) was killed by SIGKILL", done.stderr)


def test_a_host_that_lacks_a_package_ends_the_job(hosts, tmp_path):
    (script := tmp_path / "job.py").write_text(
        f"import os\nif os.uname().nodename == {hosts.names[1]!r}: import absent\nfrom mpi4py import MPI"
    )
    done = autopar(hosts, "run", "--hosts", ",".join(hosts.names), script, check=False)
    assert done.returncode == 1 and "No module named 'absent'" in done.stderr


def test_calibrate_sees_the_slow_link_and_the_plan_sends_less(hosts, tmp_path):
    slow, before = tmp_path / "slow.toml", hosts.bytes_sent()
    autopar(hosts, "calibrate", "--hosts", ",".join(hosts.names), "--out", slow, "--seconds", 0)
    assert hosts.bytes_sent() - before > 32 << 20
    cluster = load_cluster(slow)
    # A crowded machine can only make it slower.
    assert cluster.devices_per_host == 1 and cluster.network.gb_per_second < 1.2 * MEGABITS / 8e3

    def sent(**settings):
        context.set_auto_parallel_context(
            parallel_mode="auto_parallel", device_num=2, full_batch=True, **settings
        )
        net = nn.SequentialCell([nn.Dense(1024, 1024, activation="relu") for _ in range(3)])
        step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.SGD(net.trainable_params()))
        x = np.ones((256, 1024), np.float32)
        return parallel.plan(step, x, x).to_dict(baselines=False)["comm_bytes"]

    # The devices keep their usual rates, so that only the link differs.
    slow.write_text(re.sub(r"(?ms)^\[device\b.*?(?=^\[network)", "", slow.read_text()))
    assert sent(cluster=None) > 2 * sent(cluster=slow)
