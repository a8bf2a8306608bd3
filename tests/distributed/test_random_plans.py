"""Random plans of random graphs give on real ranks, in compiled code, what the reference kernels give on one."""

import pytest

from tests.backends import EXHAUSTIVE
from tests.mpi import run_ranks

SCRIPT = """
import itertools
import random
import sys
import numpy as np
from autopar.communication import get_rank, init
from autopar.engine.ir.builder import evaluate
from autopar import context
from autopar.engine.backend.base import backend_for
from autopar.engine.sharding.spmd_graph import Reshard, SpmdGraph
from autopar.engine.sharding.reshard import ReshardKind
from tests.engine.lockstep import blocks
from tests.engine.spmd.test_expert_parallelism import cases as expert_cases
from tests.engine.spmd.test_partition import FUNCTIONS, graph_of
from tests.engine.spmd.test_ring_attention import random_case
from tests.engine.random_plans import random_plan
from tests.engine.backend.test_random_graphs import RandomGraph

init()
backend, count = backend_for(context._options().runs_on), int(sys.argv[1])
rank, chance, kinds = get_rank(), random.Random(0), set()
x = np.random.default_rng(0).normal(size=(3, 4, 5))
cases = [(graph_of(function, x), [x], []) for function in FUNCTIONS.values()]
cases += [(case.graph, case.inputs, case.state) for case in map(RandomGraph, range(abs(count)))]
if count < 0:  # each takes seconds to compile
    cases = chance.sample(cases, -count)
rings = [(*random_case(seed, [(4,)], [13]), []) for seed in (0, 2)]
experts = [(plan, operands, []) for uses, plan, operands in expert_cases() if uses == ("batch and experts",)]
plans = ((random_plan(graph, chance, shapes=[(2, 2), (2, 2), (4,)]), *operands) for graph, *operands in cases)
for plan, inputs, state in itertools.chain(plans, rings, experts):
    graph = plan.graph
    kinds |= {event.step.kind for event in SpmdGraph(plan).events if isinstance(event, Reshard)}
    own_state = [backend.from_host(np.array(x, order="C")) for x in blocks(state, plan.state_shardings, rank)]
    own_inputs = [backend.from_host(np.asarray(x)) for x in blocks(inputs, plan.input_shardings, rank)]
    spare_bytes = chance.choice([0, 1 << 12, 1 << 20])
    outputs = backend.load(backend.lower(plan, rank, 0, spare_bytes)).run(own_inputs, own_state)
    expected = blocks(evaluate(graph, [*inputs, *state]), plan.output_shardings + plan.state_shardings, rank)
    for found, wanted in zip([*outputs, *own_state], expected, strict=True):
        found = backend.to_host(found, wanted.dtype)
        np.testing.assert_allclose(found, wanted, 1e-9, 1e-9, err_msg=str(graph), strict=True)
assert count < 0 or kinds == set(ReshardKind)
"""


@pytest.mark.parametrize(
    ("backend", "count"),
    [("cpu", 6), ("torch", 6), *[("torch", 60), ("inductor", -3)] * EXHAUSTIVE],
    indirect=["backend"],
)
def test_random_plans_on_four_ranks(backend, count):
    run_ranks(4, SCRIPT, count, timeout=600)
