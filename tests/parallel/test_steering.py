"""Plan files, a sharded optimizer and the inputs' slices, without running anything."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, context, models, nn, ops, parallel
from autopar.common.api import compile_only
from autopar.common.initializer import initializer
from autopar.engine.plan_file import contents as plan_file
from tests.parallel.helpers import slices_by_op

FIXTURE = Path(__file__).with_name("fixtures") / "plan-v1.json"


class Net(nn.Cell):
    def __init__(self, first=None, second=None, width=32):
        super().__init__()
        self.first, self.second = ops.MatMul().shard(first), ops.MatMul().shard(second)
        self.w1 = Parameter(initializer("normal", (16, width)))
        self.w2 = Parameter(initializer("normal", (width, 8)))

    def construct(self, x):
        return self.second(ops.relu(self.first(x, self.w1)), self.w2)


def blank(*shape):
    return Tensor(shape=shape, dtype=autopar.float32)


def training(net, optimizer=nn.Adam):
    return nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer(net.trainable_params(), 0.1))


def shardings(net, *inputs, **settings):
    context.reset_auto_parallel_context()
    context.set_auto_parallel_context(
        **{"parallel_mode": "auto_parallel", "device_num": 4, "full_batch": True, **settings}
    )
    plan = parallel.plan(net, *inputs or (blank(8, 16), blank(8, 8))).to_dict(baselines=False)
    return plan["parameters"] | plan["optimizer_state"]


def products(net):
    return [slices for name, slices in slices_by_op(net).items() if "MatMul" in name]


def test_a_loaded_plan_takes_the_place_of_the_constraints_that_made_it(tmp_path):
    path = tmp_path / "new" / "plan.json"
    saved = shardings(training(Net(((1, 1), (1, 4)), ((1, 4), (4, 1)))), strategy_ckpt_save_file=path)
    assert saved["w1"] == [1, 4] and saved != shardings(training(Net()))
    assert shardings(step := training(Net()), strategy_ckpt_load_file=str(path)) == saved
    assert products(step) == [[[1, 1], [1, 4]], [[1, 4], [4, 1]]]
    assert shardings(Net(), blank(3, 16), strategy_ckpt_load_file=path) == {"w1": [1, 4], "w2": [4, 1]}
    assert [file.name for file in path.parent.iterdir()] == ["plan.json"]


def test_a_plan_on_several_axes_comes_back(tmp_path):
    pinned, plain = training(Net(((2, 2), (2, 3)), ((4, 3), (3, 1)))), training(Net())
    shardings(pinned, device_num=12, strategy_ckpt_save_file=tmp_path / "plan.json")
    shardings(plain, device_num=12, strategy_ckpt_load_file=tmp_path / "plan.json")
    assert products(plain) == [[[2, 2], [2, 3]], [[4, 3], [3, 1]]]
    assert plain.parameter_layout_dict == pinned.parameter_layout_dict


def test_a_file_collects_the_graphs_of_a_job(tmp_path):
    shardings(training(net := Net()), strategy_ckpt_save_file=tmp_path / "plan.json")
    net.compile(blank(3, 16))
    saved = json.loads((tmp_path / "plan.json").read_text())
    assert "moment1.w1" in saved["parameters"]
    assert {name.count("/") for name in saved["ops"] if "MatMul" in name} == {1, 3}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    found = shardings(net := Net(), blank(8, 16), strategy_ckpt_load_file=tmp_path / "plan.json")
    assert found == {"w1": [1, 4], "w2": [4, 1]}
    assert products(net) == [[[1, 1], [1, 4]], [[1, 4], [4, 1]]]


class SelfAttention(nn.Cell):
    def __init__(self):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (Parameter(initializer("normal", (32, 32))) for _ in range(4))

    def construct(self, x):
        q, k, v = ops.matmul(x, self.wq), ops.matmul(x, self.wk), ops.matmul(x, self.wv)
        return ops.matmul(ops.matmul(ops.softmax(ops.matmul(q, k.swapaxes(1, 2))), v), self.wo)


def attention_plan(tokens, **settings):
    """The plan's peak bytes, and the slices of each matmul's operands."""
    context.reset_auto_parallel_context()
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel", device_num=2, full_batch=True, **settings
    )
    step, x = training(SelfAttention(), nn.SGD), blank(2, tokens, 32)
    peak = parallel.plan(step, x, x).to_dict(baselines=False)["peak_bytes"]
    ops = slices_by_op(step)
    return peak, [slices for name, slices in ops.items() if "matmul" in name]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tokens", [2048, 4096], ids=["as saved", "longer"])
def test_attention_stays_fused_under_a_plan_file(version, tokens):
    path = FIXTURE.with_name(f"plan-v{version}-attention.json")
    peak, matmuls = attention_plan(tokens, strategy_ckpt_load_file=path)
    scores_per_device = tokens * tokens * 4
    assert len(matmuls) == 4 and peak < scores_per_device / 3


def test_version_1_keeps_the_ops_that_fusion_renumbers(tmp_path):
    """The output projection is the sixth matmul in the file, and the fourth in the graph."""
    old, new = FIXTURE.with_name("plan-v1-attention.json"), tmp_path / "plan.json"
    _, matmuls = attention_plan(2048, strategy_ckpt_load_file=old, strategy_ckpt_save_file=new)
    assert matmuls == [[[1, 1, 1], [1, 2]]] * 4
    before, after = (json.loads(path.read_text()) for path in (old, new))
    assert (before["version"], after["version"]) == (1, 4) and after["parameters"] == before["parameters"]
    assert attention_plan(2048, strategy_ckpt_load_file=new)[1] == matmuls


@pytest.mark.parametrize("family", ["gpt", "llama"])
def test_a_bundled_models_plan_from_before_the_attention_primitive(family, tmp_path):
    """The files hold Megatron's split. Llama's Cell had another name, and GPT wrote its attention out."""
    old, new = FIXTURE.with_name(f"plan-v2-{family}.json"), tmp_path / "plan.json"
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel",
        device_num=2,
        full_batch=True,
        strategy_ckpt_load_file=old,
        strategy_ckpt_save_file=new,
    )
    model = {"gpt": models.GPT, "llama": models.Llama}[family](
        vocabulary=16, context=64, layers=1, width=32, heads=2
    )
    parallel.plan(training(model, nn.SGD), Tensor(shape=(4, 64), dtype=autopar.int32), blank(4, 64, 16))
    before, after = (json.loads(path.read_text()) for path in (old, new))
    assert after["parameters"] == before["parameters"]
    matmuls = [
        [op for name, op in file["ops"].items() if name.endswith("MatMul")] for file in (before, after)
    ]
    assert matmuls[0] == matmuls[1] and len(matmuls[0]) > 6
    assert next(op for name, op in after["ops"].items() if name.endswith("attention"))["slices"][0][:2] == [
        1,
        2,
    ]


def test_the_newest_version_is_always_written(tmp_path):
    shardings(Net(), blank(8, 16), strategy_ckpt_save_file=tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["version"] == 4


def test_the_report_says_when_a_later_graph_cannot_follow_the_preset():
    shardings(step := training(net := Net()), strategy="zero3")
    assert "strategy" not in parallel.plan(step, blank(8, 16), blank(8, 8)).summary()
    plan = parallel.plan(net, blank(1, 16))
    assert "auto, since the strategy 'zero3' can't apply" in plan.summary()
    assert "The strategy is auto, since" in plan.to_html()


def test_a_constraint_in_the_code_outranks_the_file():
    shardings(net := Net(((4, 1), (1, 1))), blank(8, 16), strategy_ckpt_load_file=FIXTURE)
    assert products(net) == [[[4, 1], [1, 1]], [[1, 4], [4, 1]]]


@pytest.mark.parametrize(
    ("make", "devices", "reason"),
    [
        (Net, 8, "is for 4 devices, but device_num is 8"),
        (lambda: Net(width=64), 4, r"another model: its 'w1' has shape \(16, 32\), not \(16, 64\)"),
        (lambda: nn.Dense(16, 4), 4, "another model: it has none of this one's Parameters"),
    ],
)
def test_a_plan_for_another_job_is_refused(make, devices, reason):
    with pytest.raises(ValueError, match=f"plan-v1.json: this plan .*{reason}"):
        shardings(make(), blank(8, 16), device_num=devices, strategy_ckpt_load_file=FIXTURE)


def test_a_second_network_of_the_job_is_planned_without_the_file():
    shardings(Net(), blank(8, 16), strategy_ckpt_load_file=FIXTURE)
    with pytest.warns(UserWarning, match="planned without it"):
        nn.Dense(16, 4).compile(blank(8, 16))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[:200], "or damaged"),
        (lambda text: "[" * 100_000, "or damaged"),
        (lambda text: text + " " * 2_000_000, "more than 1,000,000 bytes"),
        (lambda text: "[]", "not a plan"),
        (lambda text: text.replace('"version": 1', '"version": 5'), "version is 5"),
        (lambda text: text.replace('"ops"', '"opts"'), "unknown key 'opts'"),
        (lambda text: text.replace('"w2"', '"w1"'), "'w1' comes twice"),
        (lambda text: text.replace('"slices": [1, 4]', '"slices": [2, 2]'), "'w1': 'slices' should be"),
        (lambda text: text.replace("[[], [0]]", "[[], [1]]"), "'w1': 'axes' should name"),
        (lambda text: text.replace('"devices": 4', '"devices": 2'), "'mesh' should have 2 devices"),
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, monkeypatch, damage, reason):
    monkeypatch.setattr(plan_file, "SIZE_LIMIT", 1_000_000)
    (tmp_path / "plan.json").write_text(damage(FIXTURE.read_text()))
    with pytest.raises(ValueError, match=f"plan.json: .*{reason}"):
        shardings(Net(), blank(8, 16), strategy_ckpt_load_file=tmp_path / "plan.json")


def test_paths_that_cant_be_used(tmp_path):
    with pytest.raises(ValueError, match="can't be loaded: No such file"):
        shardings(Net(), blank(8, 16), strategy_ckpt_load_file=tmp_path / "none.json")
    (tmp_path / "folder").mkdir()
    with pytest.raises(ValueError, match="can't be saved: Is a directory"):
        shardings(Net(), blank(8, 16), strategy_ckpt_save_file=tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


@pytest.mark.parametrize("devices", [3, 4])
def test_the_optimizer_is_sharded_but_for_the_exempt(devices):
    net = Net()
    net.w2.parallel_optimizer = False
    before = shardings(training(net), device_num=devices, strategy="data_parallel")
    found = shardings(
        training(net), device_num=devices, strategy="data_parallel", enable_parallel_optimizer=True
    )
    assert before["moment1.w1"] == before["moment1.w2"] == [1, 1]
    assert np.prod(found["moment1.w1"]) == np.prod(found["moment2.w1"]) == devices
    assert found["moment1.w2"] == [1, 1]


@pytest.mark.parametrize(
    ("settings", "own"),
    [({}, (2, 16)), ({"full_batch": True}, (8, 16)), ({"dataset_strategy": ((1, 4),)}, (8, 4))],
)
def test_a_call_that_only_compiles_takes_one_ranks_inputs(settings, own):
    context.set_context(precompile_only=True)
    context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4, **settings)
    net = Net()
    assert net(blank(*own)) is None
    step, is_new = compile_only(net, [blank(8, 16)])
    assert not is_new
    if not settings.get("full_batch"):
        assert step.stage_plan.input_shardings[0].local_type(step.graph.inputs[0].type, 0).shape == own


@pytest.mark.parametrize("strategy", [((4,),), ((3, 1),), ((4, 2),)])
def test_slices_that_dont_fit_the_input_are_refused(strategy):
    with pytest.raises(RuntimeError, match=r"doesn't fit input 0, of shape \(8, 16\)"):
        shardings(Net(), blank(8, 16), full_batch=False, dataset_strategy=strategy)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"dataset_strategy": ((1, 0),)}, ValueError),
        ({"dataset_strategy": (1, 8)}, TypeError),
        ({"dataset_strategy": ((1, 8),), "full_batch": True}, ValueError),
        ({"search_mode": "fast"}, ValueError),
        ({"comm_fusion": {"allreduce": {"mode": "size", "config": "32"}}}, TypeError),
        (
            {"search_mode": "sharding_propagation", "auto_parallel_search_mode": "dynamic_programming"},
            ValueError,
        ),
        ({"parallel_optimizer_config": {"gradient_accumulation_shard": 1}}, TypeError),
        ({"parallel_optimizer_config": {"shard": True}}, ValueError),
    ],
)
def test_wrong_settings_are_refused(settings, error):
    with pytest.raises(error):
        context.set_auto_parallel_context(**settings)
    assert not context._parallel.chosen


@pytest.mark.parametrize(
    "settings",
    [
        {"auto_parallel_search_mode": "recursive_programming"},
        {"parallel_mode": "data_parallel", "enable_parallel_optimizer": True},
        {"parallel_mode": "hybrid_parallel", "strategy_ckpt_save_file": "plan.json"},
    ],
)
def test_settings_without_effect_warn(settings):
    with pytest.warns(UserWarning, match="has no effect"):
        context.set_auto_parallel_context(**settings)


def work_of(op, shapes, primitive, **settings):
    """How the node that does the op's work reads its operands."""
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel", device_num=4, full_batch=True, **settings
    )
    is_lookup = isinstance(op, ops.Gather)
    second = Tensor(shape=shapes[1], dtype=autopar.int32 if is_lookup else autopar.float32)
    step, _ = compile_only(lambda x, y: op(x, y, 0) if is_lookup else op(x, y), [blank(*shapes[0]), second])
    planned = zip(step.stage_plan.graph.nodes, step.stage_plan.strategies, strict=True)
    (way,) = [way for node, way in planned if node.primitive.name == primitive]
    return [math.prod(sharding.slices) for sharding in way.inputs]


IMAGES, TABLE = [(64, 4, 32, 32), (8, 4, 3, 3)], [(8, 4096), (64,)]


@pytest.mark.parametrize(
    ("op", "strategy", "shapes", "primitive"),
    [
        (ops.Conv2D(8, 3), ((1, 1, 1, 1), (1, 1, 1, 1)), IMAGES, "convolution"),
        (ops.Conv2D(8, 3), ((1, 1, 1, 1), (2, 1, 1, 1)), IMAGES, "convolution"),
        (ops.Conv2D(8, 3), ((2, 2, 1, 1), (1, 2, 1, 1)), IMAGES, "convolution"),
        (ops.Gather(), ((1, 1), (1,)), TABLE, "gather"),
        (ops.Gather(), ((1, 1), (2,)), TABLE, "gather"),
    ],
)
def test_a_constraint_holds_past_the_nodes_that_prepare_the_operands(op, strategy, shapes, primitive):
    assert work_of(op.shard(strategy), shapes, primitive) == list(map(math.prod, strategy))


@pytest.mark.parametrize(
    ("strategy", "reason"),
    [
        (((1, 2, 1, 1), (1, 4, 1, 1)), "must be sharded alike"),
        (((4, 1, 1, 1), (2, 1, 1, 1)), "makes 8 parts"),
    ],
)
def test_an_impossible_convolution_is_refused_in_the_users_shapes(strategy, reason):
    with pytest.raises(RuntimeError, match=rf"'Conv2D', can't shard shape \(64, 4, 32, 32\) into .*{reason}"):
        work_of(ops.Conv2D(8, 3).shard(strategy), IMAGES, "convolution")


def test_a_saved_op_may_reshard_inside(tmp_path):
    """Under ZeRO 3 a convolution is handed its slice of the weight, and gathers the rest."""
    path, inputs = tmp_path / "plan.json", (blank(8, 4, 8, 8), blank(8, 8, 8, 8))
    shardings(training(nn.Conv2d(4, 8, 3)), *inputs, strategy_ckpt_save_file=path)
    contents = json.loads(path.read_text())
    (entry,) = [entry for name, entry in contents["ops"].items() if "Conv2D" in name]
    entry["slices"] = [[4, 1, 1, 1], [4, 1, 1, 1]]
    path.write_text(json.dumps(contents))
    shardings(step := training(nn.Conv2d(4, 8, 3)), *inputs, strategy_ckpt_load_file=path)
    assert entry["slices"] in slices_by_op(step).values()
