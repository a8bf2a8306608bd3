"""Micro-batches on one rank, and pipelines compiled for ranks that aren't there."""

import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, context, nn, ops, parallel
from autopar.common.api import compile_only
from autopar.engine.capture.trees import leaves
from autopar.engine.ir.builder import evaluate
from autopar.engine.passes.loop_phases import unrolled
from autopar.models import GPT
from autopar.train import Model

X = np.random.default_rng(0).standard_normal((12, 4), np.float32)


class Net(nn.Cell):
    """Gives `loss(x @ w, x)`."""

    def __init__(self, loss):
        super().__init__()
        self.w, self.loss = Parameter(np.eye(4, dtype=np.float32) + 0.1), loss

    def construct(self, x):
        return self.loss(x @ self.w, x)


def gradients(net, x=X):
    return autopar.jit(lambda x: autopar.value_and_grad(net, None, net.trainable_params())(x))(Tensor(x))


def assert_close(found, expected):
    for a, b in zip(*map(leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a.asnumpy(), b.asnumpy(), rtol=2e-5, atol=2e-5)


def layers(count, width=16):
    return nn.SequentialCell([nn.Dense(width, width, activation="tanh") for _ in range(count)])


def step_of(net, micro_size=1):
    loss = nn.WithLossCell(net, nn.MSELoss())
    loss = nn.PipelineCell(loss, micro_size) if micro_size > 1 else loss
    return nn.TrainOneStepCell(loss, nn.SGD(net.trainable_params(), 0.1)).set_train()


def blank(*shape, dtype=autopar.float32):
    return Tensor(shape=shape, dtype=dtype)


@pytest.mark.parametrize("mode", [context.GRAPH_MODE, context.PYNATIVE_MODE])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: nn.PipelineCell(net, 6),
        lambda net: nn.MicroBatchInterleaved(net, 6),
        lambda net: nn.PipelineCell(nn.MicroBatchInterleaved(net), 3),
    ],
)
def test_losses_and_gradients_of_micro_batches_add_up(wrap, mode, backend):
    context.set_context(mode=mode)
    net = Net(lambda y, x: (y * y).mean())
    loss, (d_x, (d_w,)) = autopar.value_and_grad(wrap(net), 0, net.trainable_params())(Tensor(X))
    y = X @ (w := net.w.asnumpy())
    assert_close((loss, d_x, d_w), tuple(map(Tensor, ((y * y).sum() / 8, y @ w.T / 4, X.T @ y / 4))))


def test_each_micro_batch_reads_what_the_one_before_wrote(backend):
    class Smoothing(nn.Cell):
        def __init__(self):
            super().__init__()
            self.level = Parameter(Tensor([1.0]), requires_grad=False)

        def construct(self, x):
            self.level = self.level * 10 + x
            return self.level * 1

    net = Smoothing()
    assert nn.PipelineCell(net, 3)(Tensor([2.0, 3.0, 4.0])).tolist() == [12 + 123 + 1234]
    assert net.level.tolist() == [1234]


def test_a_gradient_that_needs_the_sum_is_unrolled_with_a_warning():
    class Root(nn.Cell):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def construct(self, x):
            return ops.sqrt(self.net(x))

    net = Net(lambda y, x: (y * y).sum())
    with pytest.warns(UserWarning, match="compiled one by one"):
        found = gradients(Root(nn.PipelineCell(net, 3)))
    assert_close(found, gradients(Root(net)))


LOSSES = {
    "sum": lambda y, x: (y * y).sum(),
    "masked mean": lambda y, x: (y * y * (x > 0)).sum() / (x > 0).sum(),
    "centred data": lambda y, x: ops.square(y - (x - x.mean(0))).mean(),
    "reversed rows": lambda y, x: (y * y * x[::-1]).mean(),
    "weighted by row": lambda y, x: (y * y * ops.arange(12)[:, None] * Tensor(X)).mean(),
    "transposed": lambda y, x: ops.tanh(y.T).sum(0).mean(),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_accumulation_gives_the_numbers_of_the_whole_batch(loss, backend):
    expected = gradients(Net(loss))
    context.set_auto_parallel_context(grad_accumulation_step=4)
    with warnings.catch_warnings(action="error"):
        assert_close(gradients(Net(loss)), expected)


@pytest.mark.parametrize(
    ("loss", "rows", "reason"),
    [
        (
            lambda y, x: ops.square(y - y.mean(0)).sum(),
            12,
            r"test_micro_batches.py:\d+\) makes of the whole batch",
        ),
        (lambda y, x: ops.tanh(y @ y.T).sum(), 12, "makes of the whole batch"),
        (LOSSES["sum"], 6, "doesn't divide the batch of 6 rows"),
    ],
)
def test_a_step_that_cannot_accumulate_runs_whole_and_says_why(loss, rows, reason):
    expected = gradients(Net(loss), X[:rows])
    context.set_auto_parallel_context(grad_accumulation_step=4)
    with pytest.warns(UserWarning, match=f"grad_accumulation_step=4 has no effect.*({reason})"):
        assert_close(gradients(Net(loss), X[:rows]), expected)


def test_sixteen_bit_gradients_are_added_up_in_float32(backend):
    net = Net(lambda y, x: y.sum())
    net.w = Parameter(Tensor(np.zeros((4, 4)), autopar.bfloat16))
    gradient = autopar.grad(nn.PipelineCell(net, 512), None, net.w)(ops.ones((512, 4), autopar.bfloat16))
    assert gradient.astype(autopar.float32).tolist() == [[512] * 4] * 4  # in bfloat16, 256 + 1 is 256


def test_more_micro_batches_take_less_memory_and_no_more_code():
    whole, few, many = (
        compile_only(step_of(layers(4), count), [blank(4096, 16)] * 2)[0] for count in (1, 4, 256)
    )
    assert len(few.graph.nodes) == len(many.graph.nodes) and len(few.program.calls) == len(many.program.calls)
    assert many.program.arena_bytes < few.program.arena_bytes / 8 < whole.program.arena_bytes / 16


def test_the_unrolled_graph_computes_what_the_loop_does():
    step, x = step_of(nn.SequentialCell(nn.Dense(4, 4), nn.BatchNorm1d(4)), 3), Tensor(X)
    compiled, _ = compile_only(step, [x, x])
    variables = compiled.captured.variables
    expected = evaluate(unrolled(compiled.graph), [X, X, *(variable.asnumpy() for variable in variables)])
    assert_close([step(x, x), *variables], list(map(Tensor, expected)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.PipelineCell(layers(1), 5)(Tensor(X)), "12 rows, which don't make 5 equal"),
        (lambda: nn.PipelineCell(layers(1), 0), "'micro_size' should be at least 1"),
        (lambda: setattr(layers(1), "pipeline_stage", -1), "'pipeline_stage' should be at least 0"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.fixture
def free_links(tmp_path):
    path = tmp_path / "free.toml"
    path.write_text("version = 1\n[link]\ngb_per_second = 1e6\nlatency_microseconds = 0")
    return path


def staged(devices, **settings):
    context.set_auto_parallel_context(
        **{"parallel_mode": "auto_parallel", "device_num": devices, "full_batch": True} | settings
    )


@pytest.mark.parametrize("rank", [0, 5])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_pinned_pipeline_compiles_for_any_rank_through_model(rank, is_shared):
    class Stage(nn.Cell):
        def __init__(self, stage):
            super().__init__()
            self.weight, self.other = Parameter(ops.ones((64, 64))), Parameter(ops.ones((64, 64)))
            self.first, self.second = (
                ops.MatMul().shard(((4, 1), (1, 1))),
                ops.MatMul().shard(((1, 1), (1, 2))),
            )
            self.pipeline_stage = stage
            self.weight.add_pipeline_stage(stage)

        def construct(self, x):
            return self.second(self.first(x, self.weight), self.other)

    staged(8, parallel_mode="semi_auto_parallel", global_rank=rank, pipeline_stages=2, full_batch=False)
    context.set_context(precompile_only=True)
    blocks = nn.SequentialCell(Stage(0), Stage(1))
    if is_shared:
        blocks[1].weight = blocks[0].weight
    net = nn.PipelineCell(nn.WithLossCell(blocks, lambda x, label: x), 4)
    model = Model(net, optimizer=nn.Lamb(net.trainable_params(), 0.01))
    model.train(
        1,
        autopar.dataset.NumpySlicesDataset((np.ones((1, 32, 64), np.float32),) * 2),
        dataset_sink_mode=False,
    )
    held = model.train_network.parameter_layout_dict
    assert [0 not in held[block.other.name][2] for block in blocks] == [rank < 4, rank >= 4]


def test_stages_by_hand_have_the_cells_that_name_them(free_links):
    staged(3, pipeline_stages=3, pipeline_scheduler="1f1b", cluster=free_links)
    net = layers(6)
    net[1].pipeline_stage, net[5].pipeline_stage = 1, 2
    stages = parallel.plan(step_of(net, 4), blank(8, 16), blank(8, 16)).to_dict(baselines=False)["stages"]
    assert ["".join(name[0] for name in stage["parameters"]) for stage in stages] == ["00", "11223344", "55"]
    assert [stage["in_flight"] for stage in stages] == [3, 2, 1]


@pytest.mark.parametrize(
    ("devices", "stages", "label", "message"),
    [
        (4, 3, 1, "should divide device_num"),
        (2, 2, 2, "the stages are 0 to 1"),
        (64, 64, 0, "too few operations"),
    ],
)
def test_stages_that_cannot_be_are_refused(devices, stages, label, message):
    staged(devices, pipeline_stages=stages)
    net = layers(2)
    net[1].pipeline_stage = label
    with pytest.raises(ValueError, match=message):
        parallel.plan(step_of(net, 2), blank(8, 16), blank(8, 16))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ((0, 2), "no Cell has pipeline_stage 1"),
        ((0, 2, 1), "/2-Dense.* has pipeline_stage 1, but runs in stage 2"),
        ((0, 1, 0, 2), "/2-Dense.* has pipeline_stage 0, but runs in stage 1"),
    ],
)
def test_stages_that_are_missing_or_out_of_order_are_warned_of(labels, message):
    staged(3, pipeline_stages=3)
    net = layers(len(labels))
    for layer, label in zip(net, labels, strict=True):
        layer.pipeline_stage = label
    with pytest.warns(UserWarning, match=message):
        found = parallel.plan(step_of(net, 2), blank(8, 16), blank(8, 16)).to_dict(baselines=False)
    names = [parameter.name for parameter in net.get_parameters()]
    assert (
        [name for stage in found["stages"] for name in stage["parameters"]] == names == [*found["parameters"]]
    )


def test_statistics_cannot_be_shared_between_stages():
    staged(2, pipeline_stages=2)
    norm, middle = nn.BatchNorm1d(16), layers(1)
    middle.pipeline_stage = 1
    with pytest.raises(ValueError, match=r"moving_\w+' is written by each micro-batch"):
        parallel.plan(step_of(nn.SequentialCell(norm, middle, norm), 2), blank(8, 16), blank(8, 16))


@pytest.fixture
def slow(tmp_path):
    (path := tmp_path / "slow.toml").write_text(
        "version = 1\ndevices_per_host = 2\n[network]\ngb_per_second = 0.2\nlatency_microseconds = 8"
    )
    return path


def test_the_search_cuts_stages_only_where_they_pay(slow):
    def planned(rows=512, **settings):
        staged(4, grad_accumulation_step=8, **settings)
        return parallel.plan(step_of(layers(8, 512)), blank(rows, 512), blank(rows, 512))

    assert len(planned(16384).to_dict(baselines=False)["stages"]) == 1
    found = (plan := planned(cluster=slow)).to_dict()
    assert json.loads(json.dumps(found)) == found
    assert [(stage["first_rank"], len(stage["parameters"])) for stage in found["stages"]] == [(0, 8), (2, 8)]
    assert len(found["baselines"]["megatron_t2_p2_d1"]["stages"]) == 2
    assert all(found["step_seconds"] <= other["step_seconds"] for other in found["baselines"].values())
    for count in (1, 2, 4):
        assert (
            found["step_seconds"] <= planned(pipeline_stages=count).to_dict(baselines=False)["step_seconds"]
        )
    page = plan.to_html()
    assert "The schedule" in page and page.count('<text class="turn"') > 8 and "2 stages of 2" in str(plan)


def test_repeated_stages_share_a_plan_and_a_tied_weight_travels_once_a_step():
    staged(6, pipeline_stages=6, grad_accumulation_step=8)
    net = GPT(vocabulary=32, context=8, layers=6, width=16, heads=2, tie_embeddings=True)
    loss = nn.PipelineCell(nn.WithLossCell(net, lambda logits, ids: logits.mean()), 8)
    ids = blank(1024, 8, dtype=autopar.int32)
    step, _ = compile_only(nn.TrainOneStepCell(loss, nn.Adam(net.trainable_params())), [ids, ids])
    assert step.plan.representatives == [0, 1, 1, 1, 1, 5]
    sends = [
        node
        for stage in step.plan.split.stages
        for node in stage.graph.nodes
        if node.primitive.name == "send"
    ]
    assert sorted(node.inputs[0].shape for node in sends if node.tags.trip_count > 1) == [(128, 8, 16)] * 10
    assert [node.inputs[0].shape for node in sends if node.tags.trip_count == 1 and node.inputs[0].ndim] == [
        (32, 16)
    ] * 2


def test_memory_counts_the_micro_batches_in_flight_and_a_limit_holds(free_links):
    def first_stage(limit=None):
        staged(4, pipeline_stages=4, memory_limit=limit, cluster=free_links)
        net = nn.SequentialCell([layers(4, 64) for _ in range(4)])
        return compile_only(step_of(net, 8), [blank(8192, 64)] * 2)[0]

    roomy = first_stage()
    assert roomy.program.arena_bytes > 4 * 4 * 1024 * 64 * 4
    assert roomy.stage_plan.peak_memory.peak_bytes == pytest.approx(roomy.program.memory_bytes, rel=0.15)
    tight = first_stage(limit := roomy.program.memory_bytes - roomy.program.arena_bytes // 4)
    assert tight.stage_plan.recomputed and tight.program.memory_bytes <= tight.report.peak_bytes <= limit
    with pytest.raises(MemoryError, match="of a pipeline of 4"):
        first_stage(1 << 20)


def test_a_stage_keeps_neither_what_it_recomputes_nor_more_messages_than_it_counts(free_links):
    staged(4, pipeline_stages=4, pipeline_scheduler="1f1b", cluster=free_links)
    net, activation = nn.SequentialCell([layers(6) for _ in range(4)]), 1024 * 16 * 4
    for stage, block in enumerate(net):
        block.pipeline_stage = stage
        block.recompute()
    first = compile_only(step_of(net, 8), [blank(8192, 16)] * 2)[0]
    assert first.program.arena_bytes < 18 * activation  # 6 for each of 4 in flight would be 24
    messages = first.program.memory_bytes - first.program.arena_bytes - 8 * activation
    assert messages // activation == 2 + 1  # those that may be under way, and a gradient


def test_the_cuts_move_until_each_stage_fits(free_links):
    def planned(limit):
        staged(2, pipeline_stages=2, memory_limit=limit, cluster=free_links)
        net = nn.SequentialCell(nn.Embedding(1024, 64), *layers(8, 64))
        plan = parallel.plan(step_of(net, 2), blank(512, dtype=autopar.int32), blank(512, 64))
        return plan.to_dict(baselines=False)

    with pytest.raises(MemoryError) as refusal:
        planned(1 << 20)
    least = int(re.search(r"memory_limit=(\d+)", str(refusal.value))[1])
    roomy, tight = planned(None), planned(least)
    assert tight["peak_bytes"] <= least < roomy["peak_bytes"]
    assert len(tight["stages"][0]["parameters"]) < len(roomy["stages"][0]["parameters"])


def test_a_pipeline_is_not_refused_for_its_predicted_memory():
    def peak(limit):
        staged(2, pipeline_stages=2, pipeline_scheduler="1f1b", memory_limit=limit)
        net = nn.SequentialCell(layers(1), nn.Dense(16, 512), nn.Dense(512, 16))
        net[1].pipeline_stage = 1
        return compile_only(step_of(net, 2), [blank(1024, 16)] * 2)[0].plan.fullest

    roomy = peak(None)
    assert peak(roomy.peak_bytes).peak_bytes <= roomy.peak_bytes < 0.9 * roomy.peak_memory.peak_bytes


def test_a_plan_file_of_version_2_gives_the_stages():
    staged(4, strategy_ckpt_load_file=Path(__file__).parents[2] / "parallel/fixtures/plan-v2.json")
    found = parallel.plan(step_of(layers(3, 512), 2), blank(8, 512), blank(8, 512)).to_dict(baselines=False)
    assert [len(stage["parameters"]) for stage in found["stages"]] == [4, 2]
    assert [found["parameters"][f"{layer}.weight"] for layer in range(3)] == [[2, 1], [1, 2], [1, 2]]


def tower(stages, layer_count=8, count=8, **settings):
    """The plan of equal layers on a rank for each stage."""
    staged(stages, **{"pipeline_stages": stages} | settings)
    return compile_only(step_of(layers(layer_count, 128), count), [blank(256 * count, 128)] * 2)[0]


def test_the_search_takes_the_fastest_schedule_and_a_lighter_one_where_memory_is_short(free_links):
    names = "1f1b", "interleaved", "zero_bubble", "auto"
    plain, *others, chosen = (tower(4, cluster=free_links, pipeline_scheduler=name).report for name in names)
    assert chosen.step_seconds <= min(other.step_seconds for other in others)
    assert all(other.step_seconds < 0.97 * plain.step_seconds for other in others)
    assert chosen.peak_bytes > plain.peak_bytes
    tight = tower(4, cluster=free_links, pipeline_scheduler="auto", memory_limit=plain.peak_bytes).report
    assert tight.peak_bytes <= plain.peak_bytes and tight.step_seconds <= 1.01 * plain.step_seconds


@pytest.mark.parametrize(("name", "chunks"), [("interleaved", 2), ("zero_bubble", 1), ("zero_bubble", 2)])
def test_the_predicted_memory_of_a_schedule_is_that_of_its_program(name, chunks, free_links):
    step = tower(4, 16, cluster=free_links, pipeline_scheduler=name, pipeline_chunks=chunks)
    assert step.plan.layers_per_chunk() == [4 // chunks] * 4 * chunks
    for plan in step.plan.found.values():
        # The arena has room for the most of each chunk, though those don't come at once.
        assert (0.9 if chunks == 1 else 0.65) < plan.peak_memory.peak_bytes / plan.lowered_bytes < 1.1


@pytest.mark.parametrize(
    ("framework", "count", "expected"),
    [("megatron", 8, "interleaved"), ("megatron", 9, "1f1b"), ("torchtitan", 8, "zero_bubble")],
)
def test_a_framework_gets_only_its_own_schedules(framework, count, expected, free_links):
    assert tower(4, count=count, cluster=free_links, framework=framework).plan.schedule.name == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pipeline_scheduler": "1f1b", "pipeline_chunks": 2}, "use 'interleaved' or 'zero_bubble'"),
        ({"pipeline_chunks": 5, "framework": "megatron"}, "too few layers for 2 stages of 5 chunks"),
        ({"pipeline_scheduler": "zero_bubble", "framework": "megatron"}, "megatron has no schedule"),
        ({"pipeline_config": {"pipeline_scheduler": "fast"}}, "'pipeline_scheduler' should be one of"),
    ],
)
def test_a_schedule_that_cannot_be_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        tower(2, **settings)


def test_another_of_mindspores_schedulers_gets_the_nearest():
    with pytest.warns(UserWarning, match="runs 'zero_bubble' in its place"):
        step = tower(2, pipeline_config={"pipeline_interleave": True, "pipeline_scheduler": "zero_bubble_v"})
    assert step.plan.schedule.name == "zero_bubble"


def test_the_presets_may_have_uneven_stages_and_any_schedule(free_links):
    staged(2, grad_accumulation_step=4, cluster=free_links)
    plan = parallel.plan(step_of(layers(9, 128)), blank(1024, 128), blank(1024, 128))
    preset = plan._comparison.baselines["megatron_t1_p2_d1"].pipeline
    assert sum(preset.layers_per_chunk()) == 9 and preset.schedule.name == "zero_bubble"
