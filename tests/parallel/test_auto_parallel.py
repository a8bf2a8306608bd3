"""AutoParallel's settings belong to its Cell, and the rest of what MindSpore 2's distributed scripts call."""

import copy
import warnings

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, context, nn, ops, parallel
from autopar.common.symbol import least_size
from autopar.parallel.auto_parallel import AutoParallel

X = Tensor(np.random.default_rng(0).standard_normal((8, 16), np.float32))


def layers():
    return nn.SequentialCell(nn.Dense(16, 16), nn.Dense(16, 16))


def training(loss):
    return nn.TrainOneStepCell(loss, nn.Adam(loss.trainable_params()))


def staged():
    return nn.Pipeline(nn.WithLossCell(layers(), nn.MSELoss()), 2, {"_backbone.0": 0, "_backbone.1": 1})


def plan_of(net):
    return parallel.plan(net, X, X).to_dict(baselines=False)


def test_two_cells_have_their_own_settings_and_the_process_keeps_its():
    context.set_auto_parallel_context(device_num=4)
    first, second = AutoParallel(training(staged())), AutoParallel(training(staged()), "sharding_propagation")
    first.pipeline(stages=2)
    second.hsdp()
    twin = copy.deepcopy(first)
    twin.pipeline(stages=1)
    assert [stage["devices"] for stage in plan_of(first)["stages"]] == [2, 2]
    assert np.prod(plan_of(second)["optimizer_state"]["moment1.0.bias"]) == 4
    assert (first.get_pipeline_stages(), second.get_pipeline_stages(), twin.get_pipeline_stages()) == (
        2,
        1,
        1,
    )
    assert context.get_auto_parallel_context("parallel_mode") == "stand_alone"
    assert plan_of(first.network)["devices"] == 1


@pytest.mark.parametrize("around", ["cell", "function"])
def test_what_is_compiled_around_it_takes_its_settings(around):
    context.set_auto_parallel_context(device_num=4)
    inner = AutoParallel(staged())
    inner.pipeline(stages=2)
    step = training(inner)
    assert len(plan_of(step if around == "cell" else lambda x, y: step(x, y))["stages"]) == 2


def test_traced_code_reads_its_settings(mode):
    def function(x):
        return x * len(context.get_auto_parallel_context("parallel_mode"))

    nets = [AutoParallel(function), AutoParallel(function, "recursive_programming"), autopar.jit(function)]
    assert [net(Tensor(1)).item() for net in nets] == list(
        map(len, ["semi_auto_parallel", "auto_parallel", "stand_alone"])
    )


def test_one_graph_has_one_set_of_settings():
    first, second = AutoParallel(ops.relu), AutoParallel(ops.tanh)
    both = autopar.jit(lambda x: second(first(x)))
    np.testing.assert_allclose(both(X), np.tanh(np.maximum(X.asnumpy(), 0)), atol=1e-6)
    second.hsdp()
    with pytest.raises(RuntimeError, match=r"test_auto_parallel.py:\d+: .*one graph has only one set"):
        both(X[:4])
    context.set_context(mode=context.PYNATIVE_MODE)
    np.testing.assert_array_equal(autopar.grad(first)(X), X.asnumpy() > 0)
    with pytest.raises(RuntimeError, match="can't be differentiated op by op"):
        autopar.grad(lambda x: first(x))(X)


@pytest.mark.parametrize(
    "call",
    [
        "AutoParallel(ops.relu).hsdp(shard_size=2)",
        "AutoParallel(ops.relu).comm_fusion({'openstate': True, 'allreduce': {'mode': 'size', 'config': 32}})",
        "AutoParallel(ops.relu).enable_fp32_communication()",
        "AutoParallel(ops.relu).dump_local_norm('norms')",
        "autopar.runtime.set_memory(max_size='28GB')",
        "autopar.device_context.ascend.op_precision.precision_mode('force_fp16')",
        "autopar.jit(jit_level='O1')",
        "ops.ReLU().set_device('Ascend')",
        "nn.Pipeline(layers(), 2, segment_config={'0': 0})",
    ],
)
def test_what_tunes_other_hardware_says_once_that_it_has_no_effect(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        eval(call), eval(call)
    assert ["has no effect in autopar" in str(each.message) for each in caught] == [True]


def test_the_parameter_server_and_mindrecord_are_refused():
    from autopar.mindrecord import FileWriter

    with pytest.raises(NotImplementedError, match="no parameter server"):
        context.set_ps_context(enable_ps=True)
    assert context.get_ps_context("enable_ps") is False
    with pytest.raises(NotImplementedError, match=r"mindrecord\.FileWriter"):
        FileWriter("x")


def test_a_devices_setters_reach_the_context():
    from autopar.device_context.gpu.op_precision import conv_allow_tf32, matmul_allow_tf32

    matmul_allow_tf32(True), conv_allow_tf32(False)
    assert context.get_context("gpu_config") == {"matmul_allow_tf32": True, "conv_allow_tf32": False}


def test_events_need_recording(backend):
    start = autopar.runtime.current_stream().record_event()
    with pytest.raises(RuntimeError, match="record both"):
        start.elapsed_time(end := autopar.runtime.Event())
    end.record()
    assert start.elapsed_time(end) > 0


def test_a_symbol_stands_for_its_smallest_size():
    assert least_size(autopar.Symbol(min=10, divisor=8, remainder=1)) == 17
    with pytest.raises(ValueError, match="remainder"):
        autopar.Symbol(divisor=2, remainder=2)


@pytest.fixture
def trained(tmp_path):
    """A plan for two ranks in "plans", and the weights in "src", as each rank of a script saves them."""
    context.set_auto_parallel_context(device_num=2)
    net = AutoParallel(layers())
    net.save_param_strategy_file(tmp_path / "plans/0.ckpt")
    net.save_operator_strategy_file(tmp_path / "ops.json")
    net.compile(X)
    for rank in range(2):
        autopar.save_checkpoint(net, tmp_path / f"src/rank_{rank}/net-1_2.ckpt")
    parallel.merge_pipeline_strategys(tmp_path / "plans", tmp_path / "plan.ckpt")
    assert (tmp_path / "plan.ckpt").read_text() == (tmp_path / "ops.json").read_text()
    return {name: each.asnumpy() for name, each in net.parameters_dict().items()}


def assert_holds(found, expected):
    found = found if isinstance(found, dict) else autopar.load_checkpoint(found)
    np.testing.assert_equal({name: each.asnumpy() for name, each in found.items()}, expected)


def test_checkpoints_are_converted_between_plans(trained, tmp_path):
    plan = tmp_path / "plan.ckpt"
    parallel.transform_checkpoints(tmp_path / "src", tmp_path / "dst", "net_", plan, plan)
    assert_holds(tmp_path / "dst/rank_1/net_1.ckpt", trained)
    files = {
        rank: tmp_path / f"src/rank_{rank}/net-1_2.ckpt" for rank in parallel.rank_list_for_transform(1, plan)
    }
    parallel.transform_checkpoint_by_rank(1, files, tmp_path / "one.ckpt", plan)
    assert_holds(tmp_path / "one.ckpt", trained)
    net = layers()
    assert parallel.load_distributed_checkpoint(net, list(files.values()))
    assert_holds(net.parameters_dict(), trained)
    assert_holds(parallel.load_segmented_checkpoints(tmp_path / "src/rank_1"), trained)


def test_checkpoints_are_converted_between_formats(trained, tmp_path):
    autopar.ckpt_to_safetensors(tmp_path / "src", tmp_path / "st", {"0.bias": "b"})
    parallel.unified_safetensors(
        tmp_path / "st", None, tmp_path / "unified", choice_func=lambda name: name != "1.bias"
    )
    parallel.load_distributed_checkpoint(
        None,
        predict_strategy=tmp_path / "plan.ckpt",
        unified_safetensors_dir=tmp_path / "unified",
        dst_safetensors_dir=tmp_path / "dst",
        name_map={"b": "0.bias"},
    )
    autopar.safetensors_to_ckpt(tmp_path / "dst/rank_1/checkpoint_1.safetensors")
    del trained["1.bias"]
    assert_holds(tmp_path / "dst/rank_1/checkpoint_1.ckpt", trained)


def test_slices_and_ambiguous_folders_are_not_converted(trained, tmp_path):
    def convert(plan):
        parallel.transform_checkpoints(tmp_path / "src", tmp_path / "dst", "net_", plan)

    (foreign := tmp_path / "protobuf.ckpt").write_bytes(b"\x08\x01\x12\xff")
    with pytest.raises(ValueError, match="not a plan in autopar's JSON format"):
        convert(foreign)
    autopar.save_checkpoint(
        [Parameter(trained["0.weight"][:8], "0.weight")], tmp_path / "src/rank_0/net-1_2.ckpt"
    )
    with pytest.raises(ValueError, match=r"'0.weight' in shape \(8, 16\)"):
        convert(tmp_path / "plan.ckpt")
    autopar.save_checkpoint(layers(), tmp_path / "src/rank_0/net-2_2.ckpt")
    with pytest.raises(ValueError, match="should have one checkpoint"):
        convert(None)
    assert not (tmp_path / "dst").exists()


def test_infer_train_layout_takes_no_step():
    net = layers()
    before = net[0].weight.asnumpy().copy()
    model = autopar.Model(AutoParallel(net), nn.MSELoss(), nn.SGD(net.trainable_params()))
    assert model.infer_train_layout([(X, X)])["0.weight"][2] == [16, 16]
    np.testing.assert_array_equal(net[0].weight.asnumpy(), before)
