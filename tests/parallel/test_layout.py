"""A Layout is kept exactly. The blocks in the fixture were recorded from MindSpore 2.10, for a shape of (24, 48)."""

import json
from pathlib import Path

import numpy as np
import pytest

import autopar
from autopar import Layout, Parameter, Tensor, context, nn, ops, parallel
from autopar.common.api import compile_only
from autopar.engine.ir.primitives.contraction import Contract
from autopar.engine.ir.primitives.markers import ShardingConstraint
from autopar.parallel import AutoParallel
from tests.engine.lockstep import assert_computes

FIXTURES = Path(__file__).with_name("fixtures")
RECORDED = json.loads((FIXTURES / "layouts.json").read_text())
CUBE = Layout((2, 2, 2), ("dp", "sp", "mp"))
X, W = (np.random.default_rng(0).standard_normal(shape) for shape in [(8, 24), (24, 48)])


def tuples(item):
    return tuple(map(tuples, item)) if isinstance(item, list) else item


def mesh_of(case):
    return Layout(tuples(case["mesh"]), tuples(case["names"]), case["rank_list"])


def blocks(sharding, shape=W.shape):
    regions = (sharding.region(shape, rank) for rank in range(sharding.mesh.size))
    return [[edge for span in region for edge in (span.start, span.stop)] for region in regions]


def planned(net, *inputs, devices=8, **settings):
    context.set_auto_parallel_context(
        parallel_mode="semi_auto_parallel", device_num=devices, full_batch=True, **settings
    )
    return compile_only(net, inputs)[0].stage_plan


def constrained(plan):
    return [
        strategy.outputs[0]
        for node, strategy in zip(plan.graph.nodes, plan.strategies, strict=True)
        if isinstance(node.primitive, ShardingConstraint)
    ]


class Descent(nn.Cell):
    def __init__(self, strategy=None):
        super().__init__()
        self.matmul, self.w = ops.MatMul().shard(strategy), Parameter(Tensor(W, autopar.float64))

    def construct(self, x):
        loss, gradient = autopar.value_and_grad(
            lambda: ops.square(self.matmul(x, self.w)).sum(), None, self.w
        )()
        self.w -= gradient
        return loss


def descent_of(case):
    layout, (rows, columns) = mesh_of(case), tuples(case["dimensions"])
    return Descent((layout("None", rows), layout(rows, columns)))


def assert_descends(plan):
    assert_computes(plan, [X, W], [np.square(X @ W).sum(), W - 2 * X.T @ X @ W])


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: str(case["dimensions"]))
def test_each_rank_keeps_and_multiplies_the_block_that_it_would_in_mindspore(case):
    assert mesh_of(case)(*tuples(case["dimensions"])).to_dict()["tensor_map"] == tuples(case["tensor_map"])
    plan = planned(descent_of(case), Tensor(X, autopar.float64), devices=len(case["blocks"]))
    forward = next(
        way
        for node, way in zip(plan.graph.nodes, plan.strategies, strict=True)
        if isinstance(node.primitive, Contract)
    )
    assert blocks(plan.state_shardings[0]) == blocks(forward.inputs[1]) == case["blocks"]
    assert_descends(plan)


def test_the_ops_between_two_constraints_can_take_their_order_of_axes():
    rows = CUBE(("mp", "dp"), "sp")

    def function(x):
        return ops.reshard(ops.tanh(ops.reshard(x, rows)) * 2, rows)

    plan = planned(function, Tensor(W))
    assert all(
        blocks(way.outputs[0]) == RECORDED[3]["blocks"] for way in plan.strategies if way.outputs[0].dims
    )


def test_layouts_of_different_meshes_and_slice_counts_share_a_graph():
    wide, relu = Layout((2, 4), ("a", "b")), ops.ReLU().shard(((4, 2),))

    def function(x):
        return ops.reshard(relu(ops.reshard(x, CUBE(("mp", "dp"), "sp"))), wide("b", "a"))

    plan = planned(function, Tensor(W, autopar.float64))
    first, second, third = constrained(plan)
    assert (blocks(first), second.slices, blocks(third)) == (
        RECORDED[3]["blocks"],
        (4, 2),
        RECORDED[6]["blocks"],
    )
    assert_computes(plan, [W], [np.maximum(W, 0)])


def test_an_interleaved_axis_has_no_devices():
    layout = Layout((2, 2, 2, 3), ("dp", "sp", "mp", "interleaved_parallel"))(
        ("dp", "interleaved_parallel"), "mp"
    )
    assert layout.to_dict()["interleaved_parallel"]
    assert blocks(*constrained(planned(lambda x: ops.reshard(x, layout), Tensor(W)))) == RECORDED[0]["blocks"]


@pytest.mark.parametrize("shard", [parallel.shard, nn.Cell.shard])
def test_a_call_constrains_its_inputs_outputs_and_parameters(shard):
    dense = nn.Dense(48, 24, has_bias=False)
    sharded = shard(dense, (CUBE("dp", "mp"),), ((1, 8),), {"self.weight": CUBE(("mp", "dp"), "sp")})
    plan = planned(sharded, Tensor(W, autopar.float32))
    _, given, result = constrained(plan)
    assert (blocks(plan.state_shardings[0]), blocks(given)) == (RECORDED[3]["blocks"], RECORDED[0]["blocks"])
    assert result.slices == (1, 8)


def test_a_write_to_a_constrained_argument_reaches_the_caller():
    def clear(x):
        x[0] = 0

    def function(x):
        y = x + 1
        parallel.shard(clear, ((1, 1),))(y)
        return y

    np.testing.assert_array_equal(AutoParallel(function)(ops.ones((2, 1))), [[0], [2]])


def test_attention_stays_fused_on_the_axes_of_a_layout():
    heads = Layout((2, 2), ("dp", "mp"))("mp", "dp", "None", "None")
    scores = ops.BatchMatMul(transpose_b=True).shard((heads, heads))
    q = Tensor(shape=(2, 2, 256, 16), dtype=autopar.float32)
    plan = planned(lambda q, k, v: ops.matmul(ops.softmax(scores(q, k)), v), q, q, q, devices=4)
    assert "attention" in plan.graph.nodes[-1].primitive.name
    assert [block[:4:2] for block in blocks(plan.strategies[-1].inputs[0], q.shape)] == [
        [0, 0],
        [1, 0],
        [0, 1],
        [1, 1],
    ]


def test_a_stages_layout_rules_out_the_baselines_with_other_stages():
    context.set_auto_parallel_context(device_num=4)
    net, x = nn.SequentialCell(nn.Dense(8, 8), nn.Dense(8, 8)), Tensor(shape=(4, 8), dtype=autopar.float32)
    net[0].matmul.shard((Layout((2,), ("dp",))("dp", "None"),))
    loss = nn.Pipeline(nn.WithLossCell(net, nn.MSELoss()), 2)
    step = AutoParallel(nn.TrainOneStepCell(loss, nn.SGD(net.trainable_params())))
    step.pipeline(2)
    table = parallel.plan(step, x, x).comparison()
    assert "_p2_" in table and "_p1_" not in table


def test_a_plan_file_keeps_the_order_of_ranks(tmp_path):
    case, x = RECORDED[5], Tensor(X, autopar.float64)
    planned(descent_of(case), x, strategy_ckpt_save_file=tmp_path / "plan.json")
    for path in (tmp_path / "plan.json", FIXTURES / "plan-v3.json"):
        plan = planned(Descent(), x, strategy_ckpt_save_file="", strategy_ckpt_load_file=path)
        assert blocks(plan.state_shardings[0]) == case["blocks"]
    assert_descends(plan)


@pytest.mark.parametrize(
    ("strategy", "reason"),
    [
        ((CUBE("dp", "None"), CUBE("None", "dp")), "one mesh axis can't shard two"),
        (
            (CUBE("None", "dp"), CUBE("mp", "None")),
            r"\(None, dp\) of the mesh \(dp=2, sp=2, mp=2\).*sharded alike",
        ),
        ((Layout((4,), ("a",))("a", "None"),), "has 4 devices, but a stage has 8"),
        ((CUBE("dp"),), "doesn't fit shapes"),
        ((CUBE("dp", "None"), mesh_of(RECORDED[5])("None", "mp")), "the same rank_list"),
    ],
)
def test_layouts_that_cannot_be_kept_are_refused_at_the_ops_line(strategy, reason):
    with pytest.raises(RuntimeError, match=rf"test_layout.py:\d+: For 'MatMul'.*{reason}"):
        planned(Descent(strategy), Tensor(X, autopar.float64))


@pytest.mark.parametrize(
    ("make", "error", "reason"),
    [
        (lambda: Layout([2], ("a",)), TypeError, "tuple of int"),
        (lambda: Layout((2, 0), ("a", "b")), ValueError, "positive size"),
        (lambda: Layout((2, 2), ("a", "a")), ValueError, "should differ"),
        (lambda: Layout((2, 2), ("interleaved_parallel", "a")), ValueError, "only the last"),
        (lambda: Layout((2,), ("a",), [1, 2]), ValueError, "such as 0 to 1"),
        (lambda: CUBE("dp", ("mp", "dp")), ValueError, "may come once"),
        (lambda: CUBE("tp"), ValueError, "some of the axes"),
        (lambda: ops.ReLU().shard((CUBE,)), ValueError, "only a mesh"),
        (lambda: ops.reshard(Tensor(W), (2, 4)), TypeError, "a Tensor and a Layout"),
        (lambda: parallel.shard(nn.Dense(2, 2), (), None, {"w": (1, 2)}), ValueError, "none of .*'weight'"),
    ],
)
def test_a_wrong_layout_is_refused(make, error, reason):
    with pytest.raises(error, match=reason):
        make()
