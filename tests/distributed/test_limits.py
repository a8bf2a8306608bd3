"""Large tensors and graphs, long jobs, and little shared memory."""

import subprocess
from unittest import mock

import numpy as np
import pytest

import autopar
from autopar import context, nn
from autopar.engine.distributed.resources import memory_for, own_memory
from autopar.engine.ir import builder
from tests.mpi import run_ranks

OVER_2_GIB = """
import numpy as np
from autopar.communication import get_rank, init
from autopar.engine.ir.primitives.collective import AllReduce
from autopar.engine.backend.cpu.collectives.mpi import bind_collective
init()
x = np.ones(2**29 + 1, np.float32)
bind_collective(AllReduce((0, 1), get_rank()), [x], [x])()  # in place, to halve the test's memory
assert x.min() == x.max() == 2
"""

# The chunks are made small, so that small tensors take the ways of those over 2 GiB.
IN_PIECES = """
import numpy as np
from autopar.engine.ir.primitives.collective import *
from autopar.engine.backend.cpu.collectives import mpi
from autopar.engine.backend.cpu.collectives.shared_memory import shared_memory_of
from autopar.engine.distributed import transfers, world
mpi.MAX_MESSAGE_BYTES = transfers.MAX_MESSAGE_BYTES = 24
ranks, rank = (0, 1), world.join().rank
assert shared_memory_of(ranks) is None
both = np.arange(40.0).reshape(2, 20)
for primitive, sent, expected in [
    (AllReduce(ranks, rank), both[rank], both.sum(0)),
    (ReduceScatter(ranks, rank, (13, 7)), both[rank], np.split(both.sum(0), [13])[rank]),
    (AllGather(ranks, rank, (20, 1)), both[rank, : 1 if rank else 20], both.ravel()[:21]),
    (AllToAll(ranks, rank, (10, 10), (10, 10)), both[rank], np.hsplit(both, 2)[rank].ravel()),
    (BroadcastFrom(ranks, rank, 1), both[rank], both[1]),
]:
    received = np.zeros_like(expected)
    mpi.bind_collective(primitive, [sent], [received])()
    np.testing.assert_array_equal(received, expected)
"""

LONG_JOB = """
import gc, resource, sys
import numpy as np
import autopar
from autopar import context, nn
context.set_auto_parallel_context(parallel_mode="auto_parallel", strategy="zero3", full_batch=True)
net = nn.Dense(8, 8)
step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.Adam(net.trainable_params()))
x = np.ones((4, 8), np.float32)
def kilobytes_after(steps):
    for _ in range(steps):
        loss = step(x, x)
    assert float(loss) < 1e-3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
def live_objects():
    gc.collect()  # also empties Python's free lists, whose 2,400 blocks would count or not by chance
    return sys.getallocatedblocks()
early = kilobytes_after(1000)
objects = live_objects()
assert kilobytes_after(10_000) - early < 512
assert live_objects() - objects < 1000
"""


@pytest.mark.skipif(own_memory() < 8 << 30, reason="it takes 4 GiB of memory")
def test_an_all_reduce_of_just_over_2_gib():
    run_ranks(2, OVER_2_GIB)


def test_each_rank_has_a_ulimit_of_its_own(monkeypatch):
    host = memory_for(1)
    monkeypatch.setattr("autopar.engine.distributed.resources._left_by_ulimit", lambda: [1000])
    assert memory_for(3) == 3000 and host <= memory_for(1 << 40) < 1000 << 40


def test_memory_is_flat_over_10_000_steps():
    run_ranks(2, LONG_JOB)


def test_collectives_go_through_mpi_in_chunks_where_shared_memory_is_short():
    mount = "mount -t tmpfs -o size=10m tmpfs /dev/shm"
    if subprocess.run(f"unshare --mount {mount}", shell=True, capture_output=True).returncode:
        pytest.skip("can't make a mount namespace")
    run_ranks(2, IN_PIECES, prefix=["unshare", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh"])


def test_a_thousand_layers_are_planned_and_lowered():
    context.set_auto_parallel_context(parallel_mode="auto_parallel", device_num=2, full_batch=True)
    net = nn.SequentialCell([nn.Dense(4, 4, has_bias=False) for _ in range(1000)])
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.SGD(net.trainable_params()))
    x = np.ones((4, 4), np.float32)
    assert "999.weight" in str(autopar.parallel.plan(step, x, x).to_dict(baselines=False))


def test_a_long_loop_is_refused_from_its_first_trips_unless_it_may_break(monkeypatch):
    monkeypatch.setattr("autopar.engine.capture.control._EXTRAPOLATION_NODES", 10)
    monkeypatch.setattr(builder, "check_node_limit", nodes := mock.Mock(wraps=builder.check_node_limit))

    @autopar.jit
    def counted(x):
        for _ in range(10**6):
            x = x + 1
        return x

    @autopar.jit
    def broken_off(x):
        for index in range(10**6):
            x = x + 1
            if index == 199:
                break
        return x

    with pytest.raises(RuntimeError, match=r"test_limits.py:\d+: a graph may have at most 500,000"):
        counted(np.ones(2))
    assert 0 < nodes.call_count < 400
    assert float(broken_off(np.zeros(()))) == 200


def test_a_loop_that_unrolls_past_the_limit_is_refused_at_its_line(monkeypatch):
    monkeypatch.setattr("autopar.engine.ir.builder.MAX_NODES", 100)

    @autopar.jit
    def doubled(x):
        for _ in range(10**12):
            x = x + x
        return x

    with pytest.raises(RuntimeError, match=r"test_limits.py:\d+: a graph may have at most 100 operations"):
        doubled(np.ones(2))
