"""Random plans of random graphs give on real ranks, in compiled code, what the reference kernels give on one."""

from tests.mpi import run_ranks

SCRIPT = """
import random
import numpy as np
from autopar.communication import get_rank, init
from autopar.engine.ir.builder import evaluate
from autopar.engine.lowering import lower
from autopar.engine.lowering.partition import partition
from autopar.engine.planner.itinerary import Itinerary, Move
from autopar.engine.planner.resharding import Kind
from autopar.engine.runtime.collectives import bind_collective
from autopar.engine.runtime.executable import Executable
from tests.engine.lockstep import blocks
from tests.engine.lowering.test_partition import FUNCTIONS, graph_of
from tests.engine.random_plans import random_plan
from tests.engine.runtime.test_random_graphs import RandomGraph

init()
rank, chance, kinds = get_rank(), random.Random(0), set()
x = np.random.default_rng(0).normal(size=(3, 4, 5))
cases = [(graph_of(function, x), [x], []) for function in FUNCTIONS.values()]
cases += [(case.graph, case.inputs, case.state) for case in map(RandomGraph, range(6))]
for graph, inputs, state in cases:
    plan = random_plan(graph, chance, shapes=[(2, 2), (2, 2), (4,)])
    kinds |= {event.step.kind for event in Itinerary(plan).events if isinstance(event, Move)}
    own_state = [np.array(block, order="C") for block in blocks(state, plan.state_layouts, rank)]
    executable = Executable(lower(partition(graph, plan, rank)), bind_collective)
    outputs = executable.run(blocks(inputs, plan.input_layouts, rank), own_state)
    expected = blocks(evaluate(graph, [*inputs, *state]), plan.output_layouts + plan.state_layouts, rank)
    for found, wanted in zip([*outputs, *own_state], expected, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-9, 1e-9, err_msg=str(graph), strict=True)
assert kinds == set(Kind)
"""


def test_random_plans_on_four_ranks():
    run_ranks(4, SCRIPT)
