"""Random plans of random graphs give on real ranks, in compiled code, what the reference kernels give on one."""

from tests.mpi import run_ranks

SCRIPT = """
import random
import numpy as np
from autopar.communication import get_rank, init
from autopar.engine.ir.builder import evaluate
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.spmd.partition import partition
from autopar.engine.sharding.spmd_graph import Reshard, SpmdGraph
from autopar.engine.sharding.reshard import ReshardKind
from autopar.engine.backend.cpu.collectives.mpi import bind_collective
from autopar.engine.backend.cpu.executable import CpuExecutable
from tests.engine.lockstep import blocks
from tests.engine.spmd.test_partition import FUNCTIONS, graph_of
from tests.engine.random_plans import random_plan
from tests.engine.backend.test_random_graphs import RandomGraph

init()
rank, chance, kinds = get_rank(), random.Random(0), set()
x = np.random.default_rng(0).normal(size=(3, 4, 5))
cases = [(graph_of(function, x), [x], []) for function in FUNCTIONS.values()]
cases += [(case.graph, case.inputs, case.state) for case in map(RandomGraph, range(6))]
for graph, inputs, state in cases:
    plan = random_plan(graph, chance, shapes=[(2, 2), (2, 2), (4,)])
    kinds |= {event.step.kind for event in SpmdGraph(plan).events if isinstance(event, Reshard)}
    own_state = [np.array(block, order="C") for block in blocks(state, plan.state_shardings, rank)]
    executable = CpuExecutable(lower(partition(plan, rank)), bind_collective)
    outputs = executable.run(blocks(inputs, plan.input_shardings, rank), own_state)
    expected = blocks(evaluate(graph, [*inputs, *state]), plan.output_shardings + plan.state_shardings, rank)
    for found, wanted in zip([*outputs, *own_state], expected, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-9, 1e-9, err_msg=str(graph), strict=True)
assert kinds == set(ReshardKind)
"""


def test_random_plans_on_four_ranks():
    run_ranks(4, SCRIPT)
