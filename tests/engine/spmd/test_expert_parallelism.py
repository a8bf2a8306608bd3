"""The experts' strategies: their messages and memory, and that the search finds them. `jobs/experts.py` runs them."""

import itertools
import math
import random
import tracemalloc

import numpy as np
import pytest

from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.ir.builder import bind, trace
from autopar.engine.ir.primitives import expert_kernels
from autopar.engine.ir.primitives.experts import IMBALANCE, Experts, ExpertsBase, ExpertsGrad
from autopar.engine.ir.primitives.token_exchange import TokenExchange
from autopar.engine.ir.types import BFLOAT16, FLOAT32, FLOAT64, TensorType, accumulator
from autopar.engine.planner.cost.experts import expert_work
from autopar.engine.sharding.cluster import Cluster
from autopar.engine.sharding.pairs import exchange_of
from autopar.engine.sharding.plan import ShardingPlan
from autopar.engine.sharding.sharding import Mesh, Sharding
from autopar.engine.sharding.strategies import StrategySpaces
from autopar.engine.spmd.partition import partition

USES = {
    "batch": (0, None),
    "length": (1, None),
    "experts": (None, 0),
    "hidden": (None, 1),
    "batch and experts": (0, 0),
    "length and experts": (1, 0),
    "nothing": (None, None),
}
"""What a mesh axis may do: the dimension that it shards of the input, and that of the first weight."""


def operands_of(tokens, width, hidden, experts, top_k, is_skewed=False, dtype=FLOAT64, seed=0):
    """Those of the gradient. If the routing is skewed, all tokens make the same choices."""
    numbers = np.random.default_rng(seed)
    choices = np.argsort(numbers.random((experts,) if is_skewed else (*tokens, experts)))[..., :top_k]
    choices = np.broadcast_to(choices, (*tokens, top_k)).astype(np.int32)
    shapes = (*tokens, width), (experts, hidden, width), (experts, hidden, width), (experts, width, hidden)
    x, *weights, d_y = (numbers.normal(size=shape).astype(dtype) for shape in (*shapes, shapes[0]))
    return [x, choices, numbers.random(choices.shape).astype(accumulator(dtype)), *weights, d_y]


def plan_of(operands, shape, uses):
    """The plan of the experts and their gradient in which each mesh axis has one of the USES."""
    gradient = ExpertsGrad("silu", accumulator(operands[0].dtype))
    types = [TensorType(x.shape, x.dtype) for x in operands]
    graph = trace(lambda *inputs: [Experts("silu")(*inputs[:-1]), *bind(gradient, inputs)], types)
    mesh = Mesh(shape)
    spaces = map(StrategySpaces(graph, mesh.size, {}).of_node, graph.nodes)
    wanted = [USES[use] for use in uses]
    strategies = tuple(
        next(
            strategy
            for assignment in space.assignments(mesh)
            for strategy in space.strategies(assignment, mesh)
            if wanted
            == [tuple(strategy.inputs[at].dimension(axis) for at in (0, 3)) for axis in range(len(shape))]
        )
        for space in spaces
    )
    outputs = tuple(Sharding(mesh, each.dims) for strategy in strategies for each in strategy.outputs)
    return ShardingPlan(graph, mesh, Cluster(), strategies[1].inputs, (), outputs, strategies, {})


def cases():
    """Every strategy on four ranks, with shards that are uneven or empty, and routing that is even or not."""
    chance = random.Random(0)
    for uses in [*itertools.product(USES, repeat=1), *itertools.product(USES, repeat=2)]:
        tokens, experts = (chance.choice([2, 5]), chance.choice([3, 4])), chance.choice([3, 4, 6])
        operands = operands_of(tokens, 3, 5, experts, chance.randint(1, 3), chance.random() < 0.3)
        yield uses, plan_of(operands, (4,) if len(uses) == 1 else (2, 2), uses), operands


@pytest.mark.parametrize(("ranks", "experts", "top_k"), [(8, 8, 2), (4, 16, 4), (16, 64, 1), (2, 4, 3)])
def test_predicted_messages_are_those_of_random_routing_and_a_margin(ranks, experts, top_k):
    operands = operands_of((ranks, 4000), 2, 2, experts, top_k)
    plan = plan_of(operands, (ranks,), ["batch and experts"])
    exchanges = [
        node.primitive for node in partition(plan, 0).nodes if isinstance(node.primitive, TokenExchange)
    ]
    own, _ = exchanges[0].routes(operands[1].reshape(-1, top_k))
    sent, row_bytes = sum(map(len, own[1:])), 2 * 8
    assert sent < top_k * 4000  # and not the all-gather's (ranks - 1) * 4000
    tokens = [exchange_of(*each).transfers[0] for each in zip(plan.graph.nodes, plan.strategies, strict=True)]
    assert sum(each.calls for each in tokens) == len(exchanges) == 5
    assert tokens[0].nbytes == pytest.approx(min(IMBALANCE * sent, (ranks - 1) * 4000) * row_bytes, rel=0.02)


@pytest.mark.parametrize("use", USES)
def test_predicted_arithmetic_is_that_of_the_chosen_experts(use):
    plan = plan_of(operands_of((4, 8), 6, 12, 8, 2), (4,), [use])
    node = plan.graph.nodes[0]
    share = 1 if use == "nothing" else (IMBALANCE if "experts" in use else 1) / 4
    work = expert_work(node.primitive, node.input_types, plan.strategies[0])
    assert work.matmul_flops == pytest.approx(share * 4 * 8 * 2 * 3 * 2 * 6 * 12)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
def test_predicted_memory_holds_when_all_tokens_choose_one_rank(dtype):
    ranks, length = 4, 1024
    operands = operands_of((ranks, length), 64, 256, 8, 2, dtype=dtype)
    operands[1][...] = (0, 1)
    plan = plan_of(operands, (ranks,), ["batch and experts"])
    local = [x[:2] if at in range(3, 6) else x.reshape(ranks * length, -1) for at, x in enumerate(operands)]
    for node, strategy in zip(plan.graph.nodes, plan.strategies, strict=True):
        assert isinstance(node.primitive, ExpertsBase)
        own = local[: len(node.inputs)]
        results = node.primitive.evaluate(*own)
        tracemalloc.start()
        node.primitive.fill(expert_kernels.NumpyLibrary(), own, results)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (
            peak
            <= expert_work(node.primitive, node.input_types, strategy, widens=True).scratch_bytes
            < 2 * peak
        )
        buffers = [*own[:3], *own[6:], *results[: node.primitive.token_results]]
        messages = (ranks + 1) * length * math.prod(own[0].shape[1:]) * dtype.itemsize
        assert sum(x.nbytes for x in buffers) + messages <= exchange_of(node, strategy).scratch_bytes
    program = lower(partition(plan, 0))
    ends = sum(buffer.type.nbytes for buffer in (*program.inputs, *program.outputs))
    assert program.memory_bytes >= ends + program.arena_bytes + peak
