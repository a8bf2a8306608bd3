"""The model FLOPs and the split of memory of a Llama, against the usual formulas."""

import pytest

import autopar
from autopar import Tensor, context, nn, ops, parallel
from autopar.engine.planner.cost.model_flops import model_flops, peak_flops
from autopar.engine.sharding.cluster import Device, load_cluster
from autopar.models import Llama

LAYERS, WIDTH, MLP, TOKENS, LENGTH, BATCH, RANKS = 2, 256, 512, 1024, 512, 32, 4
IN_MATMULS = LAYERS * (4 * WIDTH**2 + 3 * WIDTH * MLP) + TOKENS * WIDTH
PARAMETERS = IN_MATMULS + TOKENS * WIDTH + (2 * LAYERS + 1) * WIDTH


class NextTokenLoss(nn.Cell):
    def construct(self, logits, labels):
        return ops.cross_entropy(logits.astype(autopar.float32).reshape(-1, TOKENS), labels.reshape(-1))


def report(strategy, micro_batches=1, recomputes=False, cluster="h100-80gb"):
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel",
        device_num=RANKS,
        full_batch=True,
        strategy=strategy,
        pipeline_stages=1,
        grad_accumulation_step=micro_batches,
        cluster=cluster,
    )
    sizes = {"vocabulary": TOKENS, "context": LENGTH, "layers": LAYERS, "width": WIDTH, "mlp_width": MLP}
    net = Llama(**sizes, heads=4, dtype=autopar.bfloat16)
    for block in net.blocks if recomputes else ():
        block.recompute()
    step = nn.TrainOneStepCell(nn.WithLossCell(net, NextTokenLoss()), nn.Adam(net.trainable_params()))
    ids = Tensor(shape=(BATCH, LENGTH), dtype=autopar.int32)
    return parallel.plan(step, ids, ids)._report


@pytest.mark.parametrize(("micro_batches", "recomputes"), [(1, False), (4, True)])
def test_model_flops_are_palms(micro_batches, recomputes):
    graph = report("data_parallel", micro_batches, recomputes).plan.graph
    assert model_flops(graph) == BATCH * LENGTH * (6 * IN_MATMULS + 12 * LAYERS * WIDTH * LENGTH)
    assert peak_flops(graph, load_cluster("h100-80gb").device) == 989e12
    assert peak_flops(graph, load_cluster("v100-32gb").device) is None is peak_flops(graph, Device())


@pytest.mark.parametrize(("strategy", "shards"), [("data_parallel", 1), ("zero1", RANKS)])
def test_mixed_precision_holds_2_and_4_and_12_bytes_a_parameter(strategy, shards):
    found = report(strategy, micro_batches=2)
    split = found.peak_memory.split()
    assert sum(split) == found.peak_bytes and split.activations > 0
    assert split.weights == 2 * PARAMETERS
    assert split.optimizer == pytest.approx(12 * PARAMETERS / shards, rel=1e-3)
    assert 4 * PARAMETERS / shards <= split.gradients <= 4 * (PARAMETERS + TOKENS * WIDTH)
    for total in (1000, found.peak_bytes // 2, 2 * found.peak_bytes):
        assert sum(parts := found.peak_memory.split(total)) == total and min(parts) >= 0


def test_the_overhead_adds_only_to_the_activations():
    plain, eager = (report("data_parallel", 2, cluster=name) for name in ("h100-80gb", "h100-80gb-efa"))
    before, after = plain.peak_memory.split(), eager.peak_memory.split()
    assert after[:3] == before[:3] and after.activations == pytest.approx(1.65 * before.activations, rel=0.01)
