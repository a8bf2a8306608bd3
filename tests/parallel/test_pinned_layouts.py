"""Pinned layouts against the closed forms of their papers, and the search against all layouts one by one."""

import contextlib
import itertools
import json
import math
from collections import Counter
from pathlib import Path

import pytest

import autopar
from autopar import Tensor, context, nn, ops, parallel
from autopar.cli import main
from autopar.engine.planner.nearest_layout import nearest_layout
from autopar.engine.sharding.layout import ParallelLayout
from autopar.models import GPT, Llama
from tests.backends import EXHAUSTIVE

WIDTH, HIDDEN, LENGTH, WORDS = 1024, 4096, 2048, 512
MATRICES = 4 * WIDTH * WIDTH + 3 * WIDTH * HIDDEN
"""The elements of a layer's weights."""


class Loss(nn.Cell):
    def construct(self, logits, labels):
        return ops.cross_entropy(logits.swapaxes(1, 2), labels)


def training_step(layers=2, **sizes):
    model = Llama(
        vocabulary=WORDS, context=LENGTH, layers=layers, width=WIDTH, heads=8, mlp_width=HIDDEN, **sizes
    )
    return nn.TrainOneStepCell(nn.WithLossCell(model, Loss()), nn.Adam(model.trainable_params()))


def planned(devices, rows=8, step=None, **settings):
    context.reset_auto_parallel_context()
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel", device_num=devices, full_batch=True, cluster="a100-80gb", **settings
    )
    ids = Tensor(shape=(rows, LENGTH), dtype=autopar.int32)
    return parallel.plan(step or training_step(), ids, ids)


def degrees(data=1, tensor=1, context=1):
    return {"data_parallel": data, "tensor_parallel": tensor, "context_parallel": context}


def figures(plan):
    return plan.to_dict(baselines=False)


def sent(plan, role):
    """The bytes that a device sends along the axes of that role, by the kind of collective. Vectors aside."""
    stage, found = plan._chosen.found[0], Counter()
    for reshard in stage.peak_memory.spmd_graph.reshards:
        step, whole = reshard.step, reshard.source.value.type
        if step.is_collective and stage.axes[step.axes[0]] == role and whole.size > 8 * LENGTH:
            found[step.kind.value] += reshard.tags.trip_count * step.bytes_sent(whole)
    return found


def test_tensor_parallelism_is_megatrons_with_the_sequence_split_between_matmuls():
    short, long = (planned(8, step=training_step(layers), **degrees(2, 4), zero=0) for layers in (1, 2))
    slices = {name.removeprefix("blocks.1."): each for name, each in figures(long)["parameters"].items()}
    by_columns = ("attention.query", "attention.key", "attention.value", "mlp.gate", "mlp.up", "head")
    assert all(slices[f"{name}.weight"] == [4, 1] for name in by_columns)
    assert slices["attention.output.weight"] == slices["mlp.down.weight"] == [1, 4]
    assert slices["tokens.embedding_table"] == [4, 1] and slices["mlp_norm.gamma"] == [1]
    # Korthikanti et al.: two of each in each pass, and the two inputs are gathered again for the weights' gradients.
    each = 4 * LENGTH * WIDTH * 4 * 3 // 4
    assert sent(long, "tensor") - sent(short, "tensor") == {
        "all-gather": 6 * each,
        "reduce-scatter": 4 * each,
    }


@pytest.mark.parametrize(
    ("zero", "passes"),
    [
        (0, {"all-reduce": 2}),
        (1, {"reduce-scatter": 1, "all-gather": 1}),
        (2, {"reduce-scatter": 2, "all-gather": 1}),
        (3, {"reduce-scatter": 2, "all-gather": 4}),
    ],
)
def test_each_stage_of_zero_sends_and_holds_its_closed_form(zero, passes):
    """With two micro-batches. ZeRO shards over the context's ranks too."""
    plan = planned(8, step=training_step(1), **degrees(2, 2, 2), zero=zero, grad_accumulation_step=2)
    shard, found = 4 * (MATRICES + 2 * WORDS * WIDTH) // 2, figures(plan)
    expected = {kind: count * shard * 3 // 4 for kind, count in passes.items()}
    if zero == 3:  # The backward pass never reads the embedding.
        expected["all-gather"] -= 2 * 4 * WORDS * WIDTH // 2 * 3 // 4
    assert sent(plan, "data") == expected and found["mesh"] == [2, 2, 2]
    for state, first_sharded in (("parameters", 3), ("optimizer_state", 1)):
        parts = {math.prod(each) for each in found[state].values() if len(each) == 2}
        assert parts == {8 if zero >= first_sharded else 2}


def test_the_experts_axis_is_a_part_of_the_datas():
    step = training_step(1, experts=4, top_k=2)
    plan = planned(16, step=step, **degrees(8, 2), expert_parallel=4, zero=0)
    stage, slices = plan._chosen.found[0], figures(plan)["parameters"]
    assert (stage.axes, stage.mesh.shape) == (("data", "expert", "tensor"), (2, 4, 2))
    assert slices["blocks.0.mlp.gate"] == [4, 2, 1] and slices["blocks.0.mlp.router.weight"] == [1, 1]
    exchanges = [each for each in figures(plan)["collectives"] if each["kind"] == "all-to-all"]
    assert [each["axes"] for each in exchanges if "Experts" in each["place"]] == [[1], [1]]
    assert str(nearest_layout(plan._chosen).layout).endswith("DP 8, EP 4, no recomputation")


@pytest.mark.parametrize(
    ("mode", "framework", "matmuls", "attentions"),
    [
        ("none", None, 0, 0),
        ("selective", None, 0, 0),
        ("selective", "torchtitan", 3, 0),
        ("full", None, 6, 1),
    ],
)
def test_each_mode_recomputes_its_own_part_of_a_layer(mode, framework, matmuls, attentions):
    """Nothing needs the result of a layer's last matmul again."""
    plan = planned(2, step=training_step(1), **degrees(2), recompute=mode, framework=framework)
    again = Counter(node.primitive.name for node in plan._chosen.found[0].graph.nodes if node.tags.is_remat)
    assert (again["contract"], again["attention"], again["layer_norm"]) == (
        matmuls,
        attentions,
        2 * (mode != "none"),
    )


def test_a_layer_in_full_recomputation_holds_only_its_input():
    short, long = (
        figures(planned(1, 64, training_step(layers), recompute="full"))["peak_bytes"] for layers in (2, 3)
    )
    assert long - short == pytest.approx(3 * 4 * MATRICES + 4 * 64 * LENGTH * WIDTH, rel=0.01)


@pytest.mark.parametrize("share", [0.75, 0.9, 0.6][: 3 if EXHAUSTIVE else 1])
def test_the_search_loses_to_no_layout_that_fits(share):
    step = training_step(1)
    limit = int(share * figures(planned(4, 2, step))["peak_bytes"])
    times = {}
    for data, tensor, zero in itertools.product((1, 2), (1, 2), (0, 3)):
        with contextlib.suppress(MemoryError):
            plan = planned(
                4, 2, step, **degrees(data, tensor, 4 // data // tensor), zero=zero, memory_limit=limit
            )
            times[data, tensor, zero] = plan._chosen.found[0].seconds
    chosen, with_two = (
        planned(4, 2, step, memory_limit=limit, **pins) for pins in ({}, {"tensor_parallel": 2})
    )
    assert times and figures(chosen)["fits"]
    assert chosen._chosen.found[0].seconds <= min(times.values()) * (1 + 1e-6)
    assert nearest_layout(with_two._chosen).layout.tensor == 2
    assert with_two._chosen.found[0].seconds <= min(own for key, own in times.items() if key[1] == 2) * (
        1 + 1e-6
    )


def test_the_micro_batch_that_is_searched_is_the_best_of_all():
    step, pins = training_step(1), {**degrees(2), "zero": 1, "pipeline_stages": 1}
    limit = figures(planned(2, 16, step, **pins))["peak_bytes"] // 3
    times = {}
    for count in (1, 2, 4, 8, "auto"):
        with contextlib.suppress(MemoryError):
            found = figures(planned(2, 16, step, **pins, memory_limit=limit, grad_accumulation_step=count))
            times[count] = found["step_seconds"]
    assert (
        times.pop("auto") == min(times.values()) == times[found["micro_batches"]]
        and found["micro_batches"] > 1
    )


@pytest.mark.parametrize(("framework", "stages"), [("megatron", (0, 1)), ("torchtitan", (1,))])
def test_a_framework_gets_one_layout_that_it_can_run(framework, stages):
    settings = {"pipeline_stages": 2, "grad_accumulation_step": 4, "framework": framework}
    plan = planned(16, step=training_step(kv_heads=2), **settings)
    layout, rows, count, is_exact = nearest_layout(plan._chosen)
    assert is_exact and layout.zero in stages and layout.tensor <= 2 and layout.data * rows * count == 8


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_megatron_holds_all_gradients_whatever_the_micro_batches(micro_batches):
    settings = {"framework": "megatron", "zero": 1, "grad_accumulation_step": micro_batches}
    step = training_step()
    found = figures(planned(2, step=step, **degrees(2), **settings))
    whole = 4 * sum(weight.size for weight in step.network.trainable_params())
    assert found["memory_bytes"]["gradients"] == pytest.approx(whole, rel=0.15)


def test_a_schedule_without_a_pipeline_warns():
    with pytest.warns(UserWarning, match="schedule has no effect"):
        planned(2, step=training_step(1), **degrees(2), pipeline_scheduler="zero_bubble")


def test_the_command_explains_an_impossible_pipeline(capsys):
    pins = ["parallel.stages=2", "parallel.schedule=zero_bubble", "train.accumulate=2"]
    assert main(["plan", "llama-7b", "--for", "megatron", "--set", "model.layers=1", *pins]) == 2
    assert "megatron has no schedule 'zero_bubble' for 2 stages" in capsys.readouterr().err


def test_a_master_weights_collective_is_not_blamed_on_the_standard_library():
    step = training_step(1, dtype=autopar.bfloat16)
    places = [each["place"] for each in figures(planned(2, step=step, **degrees(2), zero=1))["collectives"]]
    assert any("optimizer" in each for each in places) and not any("contextlib" in each for each in places)


def test_an_interleaved_stage_does_not_claim_all_the_layers_between_its_chunks():
    plan = planned(2, **degrees(), pipeline_stages=2, pipeline_chunks=2, grad_accumulation_step=2)
    assert "2 chunks within tokens.embedding_table" in str(plan)


def test_a_free_plan_goes_by_the_layout_that_it_is_nearest_to():
    by_batch, by_weights = (nearest_layout(planned(2, rows, training_step(1))._chosen) for rows in (512, 1))
    assert (by_batch.layout.data, by_batch.micro_batch) == (2, 256)
    assert by_weights.layout.data == 1 and by_weights.layout.tensor * by_weights.layout.context == 2


def test_a_hundred_thousand_devices():
    plan = planned(2**17, 2**13, **degrees(2**13, 8, 2), zero=1, recompute="selective")
    times = "\N{MULTIPLICATION SIGN}"
    assert (
        str(nearest_layout(plan._chosen).layout)
        == f"TP 8 {times} CP 2 {times} DP 8192, ZeRO-1, selective recomputation"
    )


def test_a_plan_file_keeps_the_layout_and_the_micro_batches(tmp_path):
    path, fixture = tmp_path / "plan.json", Path(__file__).with_name("fixtures") / "plan-v4.json"
    settings = {**degrees(2, 2, 2), "zero": 1, "recompute": "full", "grad_accumulation_step": 2}
    saved = planned(8, step=training_step(1), strategy_ckpt_save_file=path, **settings)
    assert json.loads(path.read_text())["layout"]["context"] == 2
    for file in (path, fixture):
        loaded = planned(
            8,
            step=training_step(1),
            strategy_ckpt_load_file=file,
            grad_accumulation_step="auto",
            pipeline_stages=1,
        )
        assert nearest_layout(loaded._chosen) == (ParallelLayout(2, 2, 2, 1, 1, 1, "full"), 2, 2, True)
        assert figures(loaded)["parameters"] == figures(saved)["parameters"]
    assert figures(loaded)["step_seconds"] == pytest.approx(figures(saved)["step_seconds"], rel=0.01)


def test_a_cell_may_have_a_layout_of_its_own():
    step = parallel.auto_parallel.AutoParallel(training_step(1))
    step.dataset_strategy("full_batch")
    step.layout(tensor=2, context=2, zero=3)
    assert nearest_layout(planned(8, step=step)._chosen).layout == ParallelLayout(2, 2, 2, 1, 1, 3, "none")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel": 3}, "tensor=3 doesn't divide the 8 devices"),
        (degrees(2, 2), "data=2 x tensor=2 x context=1 makes 4 devices, but there are 8"),
        ({"data_parallel": 2, "expert_parallel": 4}, "expert=4 should divide data=2"),
        ({"data_parallel": 8}, "data=8 is more than the 4 rows"),
        ({"expert_parallel": 2}, "expert=2 .* has none"),
        ({"strategy": "zero3", "zero": 1}, "'zero3' can't apply: it has zero=3, but zero is set to 1"),
        ({"framework": "megatron", "zero": 3}, "megatron has no ZeRO-3"),
        ({"framework": "megatron", "tensor_parallel": 4}, r"tensor \(4\) should divide the 2 heads"),
        (
            {"framework": "torchtitan", "tensor_parallel": 2, "context_parallel": 1, "zero": 0},
            "zero=0 is DDP",
        ),
        ({"framework": "torchtitan", "pipeline_stages": 2, "zero": 3}, "no ZeRO-3 in a pipeline"),
        ({"zero": 4}, "'zero' should be one of"),
        ({"data_parallel": 0}, "'data_parallel' should be from 1"),
    ],
)
def test_an_impossible_layout_says_why(settings, message):
    with pytest.raises(ValueError, match=message):
        planned(8, 4, training_step(1, kv_heads=2), **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"context_parallel": 2}, "no input's second dimension is a sequence"),
        ({"recompute": "full"}, "acts on layers"),
    ],
)
def test_a_plain_matrix_has_no_sequence_and_no_layers(settings, message):
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel", device_num=4, full_batch=True, **settings
    )
    net, batch = nn.Dense(8, 8), Tensor(shape=(8, 8), dtype=autopar.float32)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.SGD(net.trainable_params()))
    with pytest.raises(ValueError, match=message):
        parallel.plan(step, batch, batch)


def test_a_layout_that_other_settings_overrule_goes_by_what_it_became():
    plan = planned(2, step=training_step(1), strategy="data_parallel", enable_parallel_optimizer=True)
    assert nearest_layout(plan._chosen).layout.zero == 1
    step = training_step(1)
    step.network.backbone_network.head.matmul.shard(((1, 1, 1), (2, 1)))
    assert not nearest_layout(planned(2, step=step, **degrees(2), zero=0)._chosen).is_exact


def test_train_refuses_impossible_degrees_before_it_writes_anything(tmp_path, capsys):
    assert (
        main(["train", "gpt-tiny", "-n", "4", "--out", str(tmp_path / "run"), "--set", "parallel.tensor=3"])
        == 2
    )
    assert (
        "tensor=3 doesn't divide the 4 devices" in capsys.readouterr().err and not (tmp_path / "run").exists()
    )


def test_a_sequence_as_long_as_the_model_is_wide_is_still_found():
    """Dropout numbers both dimensions by one constant."""
    model = GPT(vocabulary=WORDS, context=LENGTH, layers=1, width=LENGTH, heads=8, dropout=0.1)
    step = nn.TrainOneStepCell(nn.WithLossCell(model, Loss()), nn.SGD(model.trainable_params())).set_train()
    found = figures(planned(4, step=step, **degrees(1, 2, 2), zero=0))
    assert found["parameters"]["blocks.0.expand.weight"] == [2, 1]
    assert found["parameters"]["blocks.0.project.weight"] == [1, 2]
