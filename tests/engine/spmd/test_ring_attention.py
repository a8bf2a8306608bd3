"""Ring attention computes what one rank does, with the work and the messages that the planner expects."""

import itertools
import random

import numpy as np
import pytest

from autopar.engine.ir import random as counter_based
from autopar.engine.ir.builder import bind, evaluate, trace
from autopar.engine.ir.graph import constant
from autopar.engine.ir.primitives.attention import Attention, AttentionGrad
from autopar.engine.ir.primitives.attention_body import CAUSAL, Band
from autopar.engine.ir.primitives.collective import CollectivePermute, Start, Wait
from autopar.engine.ir.types import BFLOAT16, FLOAT32, TensorType
from autopar.engine.sharding.cluster import Cluster
from autopar.engine.sharding.pairs import exchange_of, paired_axes
from autopar.engine.sharding.plan import ShardingPlan
from autopar.engine.sharding.sharding import Mesh, Sharding
from autopar.engine.sharding.strategies import StrategySpaces, replicated_strategy
from autopar.engine.spmd.partition import partition
from tests.backends import EXHAUSTIVE
from tests.engine.lockstep import assert_computes

BATCH, HEADS, GROUP, LENGTH = range(4)
SHAPES = [(2,), (3,), (4,), (5,), (2, 2), (3, 2), (2, 3)]
BANDS = [CAUSAL, Band(), Band(-2, 0), Band(-7, 0), Band(-3, 3), Band(0, None), Band(None, -2), Band(2, 5)]


def with_gradient(attention, types, wanted=(0, 1, 2)):
    """The graph of q, k, v, the terms but dropout's, and the cotangents of the result and maybe the log-sum-exp."""

    def function(*inputs):
        count = 3 + len(attention.roles) - bool(attention.dropout)
        operands = list(inputs[:count])
        if attention.dropout:
            scores = (*inputs[0].shape[:-1], inputs[1].shape[-2])
            first = (*map(range, scores[:-1]), range(1))
            operands.append(counter_based.counters(constant(np.uint64(7)), scores, first))
        results = bind(attention, operands)
        return [*results, *bind(AttentionGrad(attention, wanted), [*operands, *results, *inputs[count:]])]

    return trace(function, types)


def plan_of(graph, shape, dimensions, is_ring=True, cluster=None):
    """The plan in which each mesh axis shards one of the queries' `dimensions`, from the inputs to the outputs."""
    mesh = Mesh(shape)
    spaces = StrategySpaces(graph, mesh.size, {})
    reads, makes, strategies = {}, {}, []
    for node in graph.nodes:
        strategy = replicated_strategy(node, mesh)
        if isinstance(node.primitive, Attention | AttentionGrad):
            space = spaces.of_node(node)
            factors = {factor.dimensions[0]: factor for factor in space.factors}
            options = space.strategies(tuple(map(factors.get, dimensions)), mesh)
            (strategy,) = (each for each in options if bool(paired_axes(node, each)) == is_ring)
            reads.update(zip(node.inputs, strategy.inputs, strict=True))
            makes.update(zip(node.outputs, strategy.outputs, strict=True))
        strategies.append(strategy)
    inputs = tuple(reads[value] for value in graph.inputs)
    outputs = tuple(Sharding(mesh, makes[value].dims) for value in graph.outputs)
    return ShardingPlan(graph, mesh, cluster or Cluster(), inputs, (), outputs, tuple(strategies), {})


def long_attention(band, length, dtype=FLOAT32, width=16):
    q, k = (TensorType((1, 2, group, length, width), dtype) for group in (2, 1))
    return with_gradient(Attention(0.25, band), [q, k, k, q])


def random_case(seed, shapes=SHAPES, lengths=(2, 3, 8, 13, 16, 23)):
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    length = chance.choice(lengths)
    ids = np.sort(numbers.integers(3, size=(2, 1, 1, length)))
    terms = chance.choice(
        [
            [],
            [("query_segments", ids[..., None]), ("key_segments", ids[..., None, :])],
            [("mask", numbers.random((length, length)) < 0.4)],
            [
                ("mask", numbers.random((2, 1, 1, 1, length)) < 0.6),
                ("mask", numbers.random((length, 1)) < 0.8),
            ],
        ]
    )
    dropout = chance.choice([0.0, 0.3])
    roles = (*(role for role, _ in terms), *["counters"] * bool(dropout))
    wide = chance.choice([4, 5])
    q, k, v, d_out, d_lse = (
        numbers.normal(size=(2, 2, group, length, width))
        for group, width in [(3, 4), (1, 4), (1, wide), (3, wide), (3, 1)]
    )
    arrays = [q, k, v, *(term for _, term in terms), d_out, *[d_lse] * chance.randrange(2)]
    attention = Attention(0.5, BANDS[seed % len(BANDS)], roles, dropout)
    wanted = chance.choice([(0, 1, 2), (0, 1, 2), (0,), (2,), (0, 1)])
    graph = with_gradient(attention, [TensorType(x.shape, x.dtype) for x in arrays], wanted)
    shape = chance.choice(shapes)
    dimensions = [LENGTH, *(chance.randrange(4) for _ in shape[1:])]
    chance.shuffle(dimensions)
    return plan_of(graph, shape, dimensions), arrays


@pytest.mark.parametrize("seed", range(600 if EXHAUSTIVE else 24))
def test_a_ring_computes_what_one_rank_does(seed):
    plan, arrays = random_case(seed)
    assert_computes(plan, arrays, evaluate(plan.graph, arrays))


def test_no_ring_is_offered_with_a_bias_or_other_lengths():
    q, k, bias = (TensorType(shape, FLOAT32) for shape in [(8, 4), (6, 4), (8, 8)])
    assert Attention(1.0).factors(q, q, q).pairs
    assert not Attention(1.0).factors(q, k, k).pairs
    assert not Attention(1.0, roles=("bias",)).factors(q, q, q, bias).pairs


def scores_by_step(graph):
    """The scores inside the band of each forward block, and all its scores, between one wait and the next."""
    steps = [[0, 0]]
    for node in graph.nodes:
        if isinstance(node.primitive, AttentionGrad):
            break
        if isinstance(node.primitive, Wait):
            steps.append([0, 0])
        elif isinstance(node.primitive, Attention):
            (low, high), (q, k, _) = node.primitive.band, node.inputs
            distance = np.arange(k.shape[-2]) - np.arange(q.shape[-2])[:, None]
            visible = (distance >= (-999 if low is None else low)) & (
                distance <= (999 if high is None else high)
            )
            steps[-1][0] += visible.sum()
            steps[-1][1] += visible.size
    return steps


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_all_ranks_do_equal_work_at_every_step_of_a_causal_ring(ranks):
    plan, chunk = plan_of(long_attention(CAUSAL, 48), (ranks,), [LENGTH]), 24 // ranks
    own = [2 * chunk**2 + chunk, 3 * chunk**2]
    for rank in range(ranks):
        assert scores_by_step(partition(plan, rank)) == [own, *[[2 * chunk**2] * 2] * (ranks - 1)]


def test_a_window_takes_only_the_nearest_keys():
    plan = plan_of(long_attention(Band(-3, 0), 80), (8,), [LENGTH])
    assert scores_by_step(partition(plan, 5)) == [[34, 100], [6, 9]]


@pytest.mark.parametrize(("band", "is_ring"), list(itertools.product(BANDS[:6], [True, False])))
def test_the_busiest_rank_has_the_predicted_work(band, is_ring):
    plan = plan_of(long_attention(band, 40), (4,), [LENGTH], is_ring)
    node, strategy = plan.graph.nodes[0], plan.strategies[0]
    share = node.primitive.visible_share(node.input_types, [each.slices for each in strategy.inputs])
    work = [sum(visible for visible, _ in scores_by_step(partition(plan, rank))) for rank in range(4)]
    assert max(work) == pytest.approx(share * 10 * 40)


@pytest.mark.parametrize("band", [*BANDS[:5], Band(-11, 0), Band(0, 0)], ids=str)
def test_a_ring_sends_the_predicted_bytes(band):
    plan = plan_of(long_attention(band, 40, BFLOAT16), (4,), [LENGTH])
    transfers = [
        each
        for node, strategy in zip(plan.graph.nodes, plan.strategies, strict=True)
        for each in exchange_of(node, strategy).transfers
    ]
    sent = [x for x in partition(plan, 0).nodes if isinstance(x.primitive, Start | CollectivePermute)]
    assert sum(x.inputs[0].type.nbytes for x in sent) == sum(x.calls * x.nbytes for x in transfers)
