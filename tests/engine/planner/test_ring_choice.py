"""The search chooses between a ring, gathered keys and an all-to-all of heads by their cost."""

import json

import pytest

import autopar
from autopar import Tensor, nn, ops
from autopar.common.api import compile_only
from autopar.engine.backend.cpu.lowering.lower import lower
from autopar.engine.ir.primitives.attention import Attention
from autopar.engine.ir.primitives.attention_body import CAUSAL, Band
from autopar.engine.ir.types import BFLOAT16, TensorType
from autopar.engine.planner.cost.cost_model import CostModel
from autopar.engine.planner.cost.peak_memory import PeakMemory
from autopar.engine.planner.search.search import Search
from autopar.engine.sharding.cluster import Cluster, Link, load_cluster
from autopar.engine.sharding.pairs import paired_axes
from autopar.engine.sharding.sharding import Mesh, Sharding
from autopar.engine.spmd.partition import partition
from tests.engine.spmd.test_ring_attention import LENGTH, long_attention, plan_of, with_gradient


def kind_of(plan):
    ((node, strategy),) = (
        pair
        for pair in zip(plan.graph.nodes, plan.strategies, strict=True)
        if isinstance(pair[0].primitive, Attention)
    )
    if paired_axes(node, strategy):
        return "ring"
    return "all-gather" if strategy.inputs[0].slices[-2] > 1 else "all-to-all"


@pytest.mark.parametrize(
    ("band", "heads", "length", "cluster", "kind"),
    [
        (CAUSAL, 1, 1 << 17, "h100-80gb", "ring"),
        (CAUSAL, 8, 1 << 17, "h100-80gb", "all-to-all"),
        (CAUSAL, 1, 1 << 14, "h100-80gb", "all-gather"),
        (Band(), 1, 1 << 13, None, "all-gather"),
        (Band(-255, 0), 1, 1 << 16, None, "ring"),
    ],
)
def test_the_cheapest_way_to_attend_to_a_sharded_sequence(band, heads, length, cluster, kind):
    x, mesh = TensorType((1, heads, length, 128), BFLOAT16), Mesh((8,))
    graph = with_gradient(Attention(0.1, band), [x] * 4)
    given = [Sharding.replicated(mesh, 4).split(x.shape, 2)] * 4
    search = Search(graph, 8, cluster and load_cluster(cluster), given)
    assert kind_of(search.solve(mesh=mesh)) == kind


def test_an_unbalanced_causal_split_costs_its_last_ranks_work():
    """That rank sees 15/16 of its scores, and each in a ring half."""
    graph, model = (graph := long_attention(CAUSAL, 1 << 17)), CostModel(graph, Cluster(link=Link(0, 1e6)))
    ring, gathered = (
        model.seconds(graph.nodes[0], plan_of(graph, (8,), [LENGTH], is_ring).strategies[0])
        for is_ring in (True, False)
    )
    assert gathered / ring == pytest.approx(15 / 8, rel=0.01)


def test_memory_shrinks_with_the_ring_and_is_predicted():
    plans = [plan_of(long_attention(CAUSAL, 1 << 13), (ranks,), [LENGTH]) for ranks in (4, 16)]
    short, long = (lower(partition(plan, 1)).memory_bytes for plan in plans)
    assert long == pytest.approx(short / 4, rel=0.05)
    assert long <= PeakMemory(plans[1]).peak_bytes < 1.25 * long


class Attend(nn.Cell):
    def construct(self, q, k, v):
        return ops.scaled_dot_product_attention(q, k, v, is_causal=True)


def planned(length, heads=1, **settings):
    autopar.reset_auto_parallel_context()
    autopar.set_auto_parallel_context(
        parallel_mode="auto_parallel", device_num=4, full_batch=True, **settings
    )
    inputs = [Tensor(shape=(1, heads, length, 64), dtype=autopar.float32) for _ in "qkv"]
    return compile_only(net := Attend(), inputs)[0].stage_plan, autopar.parallel.plan(net, *inputs)


def test_a_plan_file_keeps_the_way_and_the_report_counts_the_messages(tmp_path):
    file, slow = tmp_path / "plan.json", tmp_path / "slow.toml"
    slow.write_text("version = 2\n[link]\nlatency_microseconds = 1e6\n")
    plan, shown = planned(1 << 13, strategy_ckpt_save_file=str(file))
    assert kind_of(plan) == "ring"
    (permutes,) = shown.to_dict(baselines=False)["collectives"]
    # Keys and values make three hops, and half of q, k, v and the results is traded.
    rows = 1 << 11
    assert (permutes["calls"], permutes["bytes_sent"]) == (5, (3 * 2 + 4 / 2) * rows * 64 * 4 + rows / 2 * 4)
    assert "5 collective-permute" in shown.summary()

    assert kind_of(planned(1 << 13, cluster=str(slow))[0]) == "all-gather"
    assert kind_of(planned(1 << 13, cluster=str(slow), strategy_ckpt_load_file=str(file))[0]) == "ring"
    contents = json.loads(file.read_text())
    (op,) = contents["ops"].values()
    op["slices"][1:] = [[1] * 4] * 2
    file.write_text(json.dumps(contents))
    assert kind_of(planned(1 << 13, strategy_ckpt_load_file=str(file))[0]) == "all-gather"


def test_the_queries_slices_may_be_edited_alone(tmp_path):
    file = tmp_path / "plan.json"
    assert kind_of(planned(256, 4, strategy_ckpt_save_file=str(file))[0]) == "all-to-all"
    contents = json.loads(file.read_text())
    (op,) = contents["ops"].values()
    op["slices"][0] = [1, 1, 4, 1]
    file.write_text(json.dumps(contents))
    assert kind_of(planned(256, 4, strategy_ckpt_load_file=str(file))[0]) != "all-to-all"
