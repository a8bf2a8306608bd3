"""What the search chooses, with the closed forms of what those plans send."""

import math
from pathlib import Path

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, context, nn, ops, parallel
from autopar.common.api import _executor, compile_only
from autopar.common.initializer import initializer
from autopar.engine.ir.builder import evaluate
from autopar.engine.planner.search.search import search
from autopar.engine.report.text import Report
from autopar.engine.sharding.sharding import Mesh, Sharding, batch_sharding
from autopar.engine.sharding.spmd_graph import Reshard, SpmdGraph
from autopar.models.gpt import GPT
from tests.engine.lockstep import assert_computes

CLUSTER = str(Path(__file__).parents[2] / "configs/clusters/cpu-host.toml")


def on(devices, full_batch=True):
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel",
        device_num=devices,
        global_rank=0,
        full_batch=full_batch,
        cluster=CLUSTER,
    )


def empty(*shape, dtype=autopar.float32):
    return Tensor(shape=shape, dtype=dtype)


def all_reduced(size, devices):
    return 2 * (devices - 1) * size // devices


class ReshapeMatMul(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = Parameter(initializer("ones", (25088, 256)), name="weight")

    def construct(self, x):
        product = ops.MatMul()(ops.Reshape()(x, (256, 25088)), self.weight)
        return (product * product).sum()


def gradients():
    net = ReshapeMatMul()
    return ops.GradOperation(get_all=True, get_by_list=True)(net, autopar.ParameterTuple([net.weight]))


def test_reshape_matmul_splits_the_contraction():
    on(8)
    net, x = gradients(), empty(256, 512, 7, 7)
    _executor.compile(net, x)
    found, chosen = parallel.plan(net, x).to_dict(), compile_only(net, [x])[0].stage_plan
    assert (found["mesh"], found["parameters"]) == ([8], {"weight": [8, 1]})
    assert found["comm_bytes"] == all_reduced(256 * 256 * 4, 8) == 458_752
    shardings = (*chosen.input_shardings, *chosen.output_shardings)
    assert [sharding.slices for sharding in shardings] == [(1, 8, 1, 1), (1, 8, 1, 1), (8, 1)]


def test_reshape_matmul_of_a_split_batch_adds_an_all_to_all():
    on(8, full_batch=False)
    found = parallel.plan(gradients(), empty(256, 512, 7, 7)).to_dict()
    assert found["parameters"] == {"weight": [8, 1]}
    assert found["comm_bytes"] == 458_752 + 256 * 25088 * 4 // 8 * 7 // 8


def test_an_uneven_cut_survives_a_reshape():
    on(3)
    net = ReshapeMatMul()
    graph = compile_only(nn.TrainOneStepCell(net, nn.SGD([net.weight])), [empty(256, 512, 7, 7)])[0].graph
    by_channel = Sharding.replicated(Mesh((3,)), 4).split((256, 512, 7, 7), 1)
    chosen = search(graph, 3, input_shardings=[by_channel])
    assert [len(chosen.state_shardings[0].region((25088, 256), rank)[0]) for rank in range(3)] == [
        8379,
        8379,
        8330,
    ]
    assert "all-to-all" not in str(chosen)


def mlp_step(*widths):
    net = nn.SequentialCell(
        nn.Dense(*widths[:2], has_bias=False), nn.ReLU(), nn.Dense(*widths[1:], has_bias=False)
    )
    return nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.Adam(net.trainable_params()))


@pytest.mark.parametrize("devices", [2, 4, 8])
def test_a_wide_mlp_with_a_small_batch_shards_its_weights(devices):
    on(devices)
    found = parallel.plan(mlp_step(1024, 8192, 1024), empty(8, 1024), empty(8, 1024)).to_dict()
    for group, prefix in [("parameters", ""), *(("optimizer_state", f"moment{k}.") for k in (1, 2))]:
        assert [found[group][f"{prefix}{layer}.weight"] for layer in (0, 2)] == [
            [devices, 1],
            [1, devices],
        ]
    assert found["comm_bytes"] == all_reduced(8 * 1024 * 4, devices)


@pytest.mark.parametrize("devices", [2, 4, 8])
def test_a_small_mlp_with_a_large_batch_splits_the_batch(devices):
    on(devices)
    step, batch = mlp_step(16, 32, 16), [empty(8192, 16)] * 2
    found = parallel.plan(step, *batch).to_dict()
    assert [sharding.slices for sharding in compile_only(step, batch)[0].stage_plan.input_shardings] == [
        (devices, 1)
    ] * 2
    assert found["parameters"]["0.weight"] == found["parameters"]["2.weight"] == [1, 1]
    assert found["comm_bytes"] == all_reduced(2 * 16 * 32 * 4, devices) + all_reduced(4, devices)


def test_data_parallel_moves_each_weight_and_the_search_does_better():
    graph = compile_only(mlp_step(1024, 8192, 1024), [empty(8, 1024), empty(8, 1024)])[0].graph
    by_hand, searched = (Report(search(graph, 4, strategy=name)) for name in ("data_parallel", "auto"))
    assert all(sharding.is_replicated for sharding in by_hand.plan.state_shardings)
    assert by_hand.plan.input_shardings == (batch_sharding((8, 1024), 4),) * 2
    assert by_hand.comm_bytes == all_reduced(2 * 1024 * 8192 * 4, 4) + all_reduced(4, 4)
    assert searched.step_seconds < by_hand.step_seconds / 3


def test_given_layouts_are_kept():
    graph = compile_only(mlp_step(6, 10, 4), [empty(5, 6), empty(5, 4)])[0].graph
    inputs, state = (
        [batch_sharding(value.shape, 3) for value in group] for group in (graph.inputs, graph.state)
    )
    chosen = search(graph, 3, None, inputs, state)
    assert (list(chosen.input_shardings), list(chosen.state_shardings)) == (inputs, state)


def test_any_size_plans_without_data():
    on(1024)
    found = parallel.plan(mlp_step(1 << 17, 1 << 20, 1 << 17), empty(8, 1 << 17), empty(8, 1 << 17)).to_dict()
    assert math.prod(found["parameters"]["0.weight"]) == 1024


def test_the_table_speaks_of_parameters_ops_and_lines():
    on(8)
    plan = parallel.plan(gradients(), empty(256, 512, 7, 7))
    lines = [" ".join(line.split()) for line in str(plan).splitlines()]
    assert str(plan).startswith(plan.summary())
    assert "a device sends 448.0 KiB" in plan.summary()
    assert "weight float32[25088,256] dim 0 / 8 3.1 MiB" in lines
    line = ReshapeMatMul.construct.__code__.co_firstlineno + 2
    (gather,) = [line for line in lines if line.startswith("all-gather")]
    assert gather.startswith("all-gather 8 float32[256,256] 1 224.0 KiB")
    assert gather.endswith(f"gradient of ReshapeMatMul/mul (test_planning.py:{line})")


class Pinned(nn.Cell):
    def __init__(self, op, *weights):
        super().__init__()
        self.op = op
        self.weights = autopar.ParameterTuple(Parameter(Tensor(array), name="weight") for array in weights)

    def construct(self, x):
        return self.op(x, *self.weights)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    ("devices", "strategy"),
    [
        *((3, pin) for pin in [((3, 1), (1, 1)), ((1, 3), (3, 1)), ((1, 1), (1, 3)), ((1, 1), (1, 1))]),
        *((8, pin) for pin in [((2, 4), (4, 1)), ((2, 2), (2, 2)), ((1, 2), (2, 1))]),
        (6, ((3, 1), (1, 2))),
    ],
)
def test_a_constraint_is_honoured(devices, strategy, rows):
    on(devices)
    x, weight = (np.random.default_rng(0).normal(size=shape) for shape in [(rows, 4), (4, 7)])
    chosen = compile_only(Pinned(ops.MatMul().shard(strategy), weight), [Tensor(x)])[0].stage_plan
    pairs = zip(chosen.graph.nodes, chosen.strategies, strict=True)
    ((read, _),) = [used for node, used in pairs if node.primitive.name == "contract"]
    assert tuple(sharding.slices for sharding in read) == strategy
    assert_computes(chosen, [x, weight], [x @ weight, weight])


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (((8, 1), (1, 1)), r"shape \(8, 8\) into \(8, 1\): .* 8 parts, which is more than the 4 devices"),
        (((3, 1), (1, 1)), r"shape \(8, 8\) into \(3, 1\): .* 3 parts, which doesn't divide the 4 devices"),
        (((4, 1), (1, 4)), r"into \(4, 1\) and shape \(8, 8\) into \(1, 4\): .* 16 parts"),
        (((1, 4), (2, 1)), r"into \(1, 4\) and shape \(8, 8\) into \(2, 1\): .* sharded alike"),
    ],
)
def test_an_impossible_constraint_is_refused(strategy, message):
    on(4)
    with pytest.raises(RuntimeError, match=rf"test_planning.py:\d+: For 'MatMul', can't shard .*{message}"):
        parallel.plan(Pinned(ops.MatMul().shard(strategy), np.ones((8, 8), np.float32)), empty(8, 8))


@pytest.mark.parametrize(
    ("devices", "strategy"),
    [
        (3, ((2, 1), (1, 1))),
        (3, ((1, 2), (2, 1))),
        (6, ((1, 1), (1, 4))),
        (6, ((2, 2), (2, 1))),
        (6, ((1, 2), (2, 2))),
        (7, ((1, 4), (4, 1))),
        (9, ((2, 1), (1, 2))),
    ],
)
def test_a_constraint_that_doesnt_divide_the_devices_leaves_some_empty(devices, strategy):
    on(devices)
    x, weight = (np.random.default_rng(0).normal(size=shape) for shape in [(8, 4), (4, 12)])
    chosen = compile_only(Pinned(ops.MatMul().shard(strategy), weight), [Tensor(x)])[0].stage_plan
    pairs = zip(chosen.graph.nodes, chosen.strategies, strict=True)
    ((read, _),) = [used for node, used in pairs if node.primitive.name == "contract"]
    for sharding, shape, slices in zip(read, (x.shape, weight.shape), strategy, strict=True):
        blocks = {tuple(map(len, sharding.region(shape, rank))) for rank in range(devices)}
        assert {block for block in blocks if all(block)} == {tuple(np.floor_divide(shape, slices))}
    assert_computes(chosen, [x, weight], [x @ weight, weight])


def test_a_constraint_on_a_dimension_that_the_op_needs_whole_is_the_operands_layout():
    on(4)
    x = np.random.default_rng(0).normal(size=(6, 7))
    chosen = compile_only(Pinned(ops.Softmax().shard(((2, 2),))), [Tensor(x)])[0].stage_plan
    assert [inputs[0].slices for inputs, _ in chosen.strategies] == [(2, 2), (2, 1)]
    assert_computes(chosen, [x], [np.exp(x) / np.exp(x).sum(1, keepdims=True)])


class PinnedLayers(nn.Cell):
    def __init__(self, pins, weight):
        super().__init__()
        self.layers = nn.CellList([Pinned(ops.MatMul().shard(pin), weight) for pin in pins])

    def construct(self, x):
        for layer in self.layers:
            x = ops.tanh(layer(x))
        return x.sum()


@pytest.mark.parametrize(
    ("devices", "pins"),
    [
        (8, [((2, 4), (4, 1)), ((4, 1), (1, 2)), ((8, 1), (1, 1)), ((2, 2), (2, 2)), ((1, 1), (1, 2))]),
        (12, [((3, 4), (4, 1)), ((2, 1), (1, 6)), ((1, 2), (2, 1))]),
        (64, [((2, 32), (32, 1)), ((4, 4), (4, 4)), ((8, 1), (1, 8)), ((1, 2), (2, 1))]),
    ],
)
def test_ops_that_want_different_factors_share_a_finer_mesh(devices, pins):
    on(devices)
    x, weight = (np.random.default_rng(0).normal(size=shape) for shape in [(9, 10), (10, 10)])
    net = PinnedLayers(pins, weight)
    chosen = compile_only(autopar.grad(net, 0, net.trainable_params()), [Tensor(x)])[0].stage_plan
    read = [
        tuple(sharding.slices for sharding in inputs)
        for node, (inputs, _) in zip(chosen.graph.nodes, chosen.strategies, strict=True)
        if node.primitive.name == "contract" and not node.tags.backward
    ]
    assert read == pins and len(chosen.mesh.shape) > 2
    operands = [x, *[weight] * len(pins)]
    assert_computes(chosen, operands, evaluate(chosen.graph, operands))


def test_layers_that_are_pinned_alike_need_no_resharding_on_a_fine_mesh():
    on(8)
    net = PinnedLayers([((8, 1), (1, 1))] * 3 + [((2, 2), (2, 2))], np.ones((64, 64), np.float32))
    events = SpmdGraph(compile_only(net, [empty(4096, 64)])[0].stage_plan).events
    moved = {
        event.source.value for event in events if isinstance(event, Reshard) and event.step.is_collective
    }
    assert sum(value.shape == (4096, 64) for value in moved) == 2  # into the last layer, and its partial sums


def test_a_constraint_in_a_branch_warns():
    on(2)
    relu = ops.ReLU().shard(((2, 1),))

    def net(x):
        if x.sum() > 0:
            x = relu(x)
        return x

    with pytest.warns(UserWarning, match=r"shard\(\) on 'ReLU' has no effect"):
        parallel.plan(net, empty(4, 4))


@pytest.mark.parametrize("devices", [2, 3])
def test_a_transformer_with_clipping_is_searched_exactly(devices):
    on(devices)
    net = GPT(vocabulary=256, context=128, layers=2, width=128, heads=4, dropout=0.1)
    optimizer = nn.AdamW(net.trainable_params())
    gradient = autopar.grad(lambda ids: (net(ids) ** 2).mean(), None, optimizer.parameters)

    def step(ids):
        return optimizer(ops.clip_by_global_norm(gradient(ids), 1.0))

    assert compile_only(step, [empty(16, 128, dtype=autopar.int32)])[0].stage_plan.is_exact
