"""Any legal plan computes what the whole graph does."""

import itertools
import json
import random
from dataclasses import replace

import numpy as np
import pytest

from autopar.engine.ir.builder import bind, evaluate, trace
from autopar.engine.ir.graph import constant
from autopar.engine.ir.primitives import composite, windows
from autopar.engine.ir.primitives import elementwise as ew
from autopar.engine.ir.primitives.collective import Collective
from autopar.engine.ir.primitives.contraction import contract
from autopar.engine.ir.primitives.creation import iota
from autopar.engine.ir.primitives.host import Callback
from autopar.engine.ir.primitives.indexing import CheckIndices, Gather, Scatter
from autopar.engine.ir.primitives.markers import ShardingConstraint
from autopar.engine.ir.primitives.reduction import Argsort, CumulativeSum, reduce
from autopar.engine.ir.primitives.shape import broadcast, concat, pad, reshape, slice_axis, transpose
from autopar.engine.ir.random import bits, uniform
from autopar.engine.ir.types import BFLOAT16, FLOAT16, FLOAT64, INT64, TensorType
from autopar.engine.ir.uses import Pass
from autopar.engine.planner.search.search import search
from autopar.engine.sharding.cluster import Cluster
from autopar.engine.sharding.plan import ShardingPlan
from autopar.engine.sharding.sharding import Mesh, Sharding, batch_sharding
from autopar.engine.sharding.spmd_graph import SpmdGraph
from autopar.engine.spmd.partition import partition
from tests.engine.backend.test_random_graphs import GRAPHS, RandomGraph
from tests.engine.lockstep import assert_computes, run_together
from tests.engine.random_plans import random_plan


def graph_of(function, *arrays):
    return trace(function, [TensorType(array.shape, array.dtype) for array in arrays])


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_random_plans_of_random_graphs(seed):
    case = RandomGraph(seed)
    operands = [*case.inputs, *case.state]
    expected = evaluate(case.graph, operands)
    plans = [random_plan(case.graph, case.random)]
    for plan in [*plans, search(case.graph, case.random.choice([3, 4]))]:
        sent = json.loads(json.dumps(plan.to_choices()))
        received = ShardingPlan.from_choices(case.graph, sent)
        assert vars(received) == vars(plan)
        assert_computes(received, operands, expected)


@pytest.mark.parametrize("seed", range(12))
def test_partial_sums_of_float16_do_not_overflow(seed):
    x = np.float16([[6e4, 6e4, 1, -6e4, -6e4, 0]] * 2)

    def sums(x, ones):
        return [reduce("sum", x, [1]), -reshape(contract("ik,k->i", x, ones), (2, 1))]

    operands = [x, np.ones(6, np.float16)]
    plan = random_plan(graph_of(sums, *operands), random.Random(seed))
    assert_computes(plan, operands, [np.float16([[1], [1]]), np.float16([[-1], [-1]])])


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_a_partial_sum_is_priced_in_the_dtype_in_which_it_travels(dtype):
    graph = graph_of(lambda x: [-contract("ik,jk->ij", x, x)], np.ones((12, 12), dtype))
    reduced = set()
    for seed in range(30):
        plan = random_plan(graph, random.Random(seed))
        steps = [each for each in SpmdGraph(plan).reshards if each.step.is_collective]
        nodes = [node for node in partition(plan, 0).nodes if isinstance(node.primitive, Collective)]
        for (step, source, *_), node in zip(steps, nodes, strict=True):
            assert step.shard_bytes(source.value.type) == (
                node.inputs[0].type.nbytes,
                node.outputs[0].type.nbytes,
            )
            reduced |= {node.inputs[0].dtype.name} if node.primitive.attributes.get("combine") else set()
    assert reduced == {"float32" if dtype == FLOAT16 else "bfloat16"}


@pytest.mark.parametrize("seed", range(12))
def test_partial_sums_of_float16_gradients_do_not_overflow(seed):
    operands = [np.float16([6e4, 6e4, 1, -6e4, -6e4, 0]), np.ones(6, np.float16)]
    graph = graph_of(lambda x, d_out: [contract("k,k->", x, d_out)], *operands)
    nodes = tuple(replace(node, tags=replace(node.tags, backward=True)) for node in graph.nodes)
    assert_computes(random_plan(replace(graph, nodes=nodes), random.Random(seed)), operands, [np.float16(1)])


def convolutions(x):
    slides = (windows.Window(5, 3, stride=2),)
    image, kernel = (
        broadcast(reshape(x, (3, 2, 2, 5)), (3, 2, 2, 5)),
        constant(np.arange(36.0).reshape(2, 3, 2, 3)),
    )
    features = windows.Convolution(slides)(image, kernel)
    return [
        features,
        windows.Convolution(slides, "image")(kernel, features),
        windows.Convolution(slides, "kernel")(image, features),
    ]


def partial_sums(x):
    """Each linear primitive follows a sum, whose result it may take as it is."""
    after = [
        lambda y: y + constant(np.arange(5.0)),
        lambda y: 10 - y,
        lambda y: -(y * reduce("max", x, [1])) / 3,
        lambda y: ew.select(reduce("min", x, [1]) < -1, y, 7),
        lambda y: transpose(reshape(broadcast(y, (3, 2, 5)), (6, 5)), (1, 0)),
        lambda y: concat([pad(slice_axis(y, 2, range(1, 3)), 2, range(2), 5), x], 1),
        lambda y: CumulativeSum(0)(reduce("sum", y, [2])),
        lambda y: contract("ijk,ilk->jl", y, x),
        lambda y: Scatter(2)(Gather()(y, iota(2)), constant([1, 1])),
        lambda y: windows.Fold(2, windows.Window(5, 2))(windows.Unfold(2, windows.Window(5, 2))(y)),
    ]
    return [function(reduce("sum", x, [1])) for function in after]


PICKS = np.array([[1, 1, 2], [0, 2, 2], [2, 0, 1]])
FUNCTIONS = {
    "composites": lambda x: [
        composite.Softmax((2,))(x),
        composite.LogSoftmax((0, 1))(x),
        *bind(composite.LayerNorm((1,), 1e-5), [x]),
        composite.Gelu(True)(x),
        composite.GeluGrad(False)(x),
    ],
    "reductions": lambda x: [reduce(combine, x, [0, 2]) for combine in ("sum", "max", "min", "prod")],
    "booleans": lambda x: [reduce("max", x < -1, [0]), Gather()(x < 0, constant(PICKS))],
    "sorting": lambda x: [Argsort(1)(x), CumulativeSum(2)(x)],
    "indexing": lambda x: [
        Gather(1)(x, CheckIndices(range(4), "here")(constant(PICKS))),
        *(Scatter(3, 0, combine)(x, constant([2, 0, 2])) for combine in ("sum", "max", "min", "prod")),
    ],
    "reshapes": lambda x: [
        ew.exp(reshape(x, shape)) for shape in [(60,), (12, 5), (3, 20), (6, 10), (3, 2, 2, 5)]
    ],
    "random numbers": lambda x: [x * uniform(bits(constant(np.uint64(7)), x.shape), FLOAT64)],
    "windows": lambda x: [
        windows.Fold(2, windows.Window(5, 2, 2))(windows.Unfold(2, windows.Window(5, 2, 2))(x))
    ],
    "convolutions": convolutions,
    "partial sums": partial_sums,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_strategy_of_each_primitive(name):
    x, chance = np.random.default_rng(0).normal(size=(3, 4, 5)), random.Random(0)
    graph = graph_of(FUNCTIONS[name], x)
    for option in [*range(6), -1, -2, None, None]:
        assert_computes(random_plan(graph, chance, option), [x], evaluate(graph, [x]))


def every_layout(shape, mesh, block_sizes):
    """Each axis copies, is partial, or cuts a dimension in runs of one of its `block_sizes`."""
    found = {}
    for runs in itertools.product(*block_sizes):
        for tasks in itertools.product([None, "partial", *range(len(shape))], repeat=len(mesh.shape)):
            sharding = Sharding.replicated(mesh, len(shape))
            for axis, task in enumerate(tasks):
                if task == "partial":
                    sharding = sharding.with_partial(axis=axis)
                elif task is not None:
                    sharding = sharding.split(shape, task, axis, runs[task])
            found[sharding] = None
    return list(found)


@pytest.mark.parametrize("shape", [(2,), (7,), (2, 3), (3, 2), (2, 2, 2)])
def test_every_resharding(shape):
    """Of a value that waits in one layout and is then read in another, so that partial ones are reached too."""
    x, mesh = np.arange(12 * 5).reshape(12, 5), Mesh(shape)
    graph, whole = graph_of(lambda x: [x], x), Sharding.replicated(mesh, 2)
    pairs = list(itertools.product(every_layout(x.shape, mesh, [(1, 2, 3), (1,)]), repeat=2))
    (value,) = graph.inputs
    for source, target in pairs if mesh.size != 8 else random.Random(0).sample(pairs, 100):
        reshard_points = {(value, None): source, (value, Pass.UPDATE): target}
        assert_computes(
            ShardingPlan(graph, mesh, Cluster(), (whole,), (), (whole,), (), reshard_points), [x], [x]
        )


def test_readers_share_a_resharding():
    x = np.ones((4, 6))
    graph = graph_of(lambda x: [CumulativeSum(0)(x), Argsort(0)(x), slice_axis(x, 0, range(2))], x)
    local = partition(search(graph, 2, input_shardings=[batch_sharding(x.shape, 2)]), 1)
    assert sum(isinstance(node.primitive, Collective) for node in local.nodes) == 1


def test_every_rank_shows_a_callback_the_whole_value():
    x, seen = np.arange(3), []
    graph = graph_of(lambda x: bind(Callback(seen.append), [x + 1]), x)
    plan = search(graph, 2, input_shardings=[batch_sharding(x.shape, 2)])
    run_together([partition(plan, rank) for rank in range(2)], [[x[:2]], [x[2:]]])
    assert [array.tolist() for array in seen] == [[1, 2, 3]] * 2


def test_one_device_changes_nothing_but_drops_pins():
    plain, pinned = (
        trace(function, [TensorType((4,), INT64)])
        for function in (lambda x: [-x], lambda x: [-ShardingConstraint((2,), 0)(x)])
    )
    assert partition(search(plain, 1), 0) is plain
    assert str(partition(search(pinned, 1), 0)) == str(plain)


def test_a_plan_fits_only_its_own_graph():
    one, other = (trace(lambda x: [-x], [TensorType(shape, INT64)]) for shape in [(4,), (4, 4)])
    with pytest.raises(ValueError, match="another graph"):
        ShardingPlan.from_choices(other, search(one, 2).to_choices())
