"""Plans under a memory limit, and recomputation."""

import contextlib
import re

import numpy as np
import pytest

import autopar
from autopar import Tensor, context, nn, ops, parallel
from autopar.common.api import compile_only
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.distributed import resources
from autopar.engine.planner.cost.peak_memory import PeakMemory
from autopar.engine.planner.memory.fit import Problem, fit
from autopar.engine.planner.memory.fitted_plan import DoesNotFit
from autopar.engine.planner.memory.interpolate import Interpolation
from autopar.engine.planner.search.presets import STRATEGIES, StrategyError
from autopar.engine.spmd.partition import partition
from benchmarks import with_autopar, workloads

ROWS, WIDTH = 512, 32
ACTIVATION = ROWS * WIDTH * 4


class Block(nn.Cell):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up, self.down = nn.Dense(width, 4 * width), nn.Dense(4 * width, width)
        self.activation, self.dropout = ops.Tanh(), nn.Dropout(p=0.25)

    def construct(self, x):
        return x + self.down(self.dropout(self.activation(self.up(x))))


def training(blocks, optimizer=nn.Adam):
    net = nn.SequentialCell(blocks)
    return nn.TrainOneStepCell(
        nn.WithLossCell(net, nn.MSELoss()), optimizer(net.trainable_params())
    ).set_train()


def deep(mark=lambda block: None, depth=8):
    autopar.set_seed(0)
    blocks = [Block() for _ in range(depth)]
    for block in blocks:
        mark(block)
    return training(blocks)


def batch(rows=ROWS, width=WIDTH):
    return [Tensor(np.random.default_rng(seed).standard_normal((rows, width), np.float32)) for seed in (1, 2)]


def compiled(step, inputs=None, **settings):
    context.set_auto_parallel_context(**settings)
    return compile_only(step, inputs or batch())[0]


def on_devices(count):
    return {"parallel_mode": "auto_parallel", "device_num": count, "full_batch": True}


def trained(step):
    losses = [float(step(*batch())) for _ in range(3)]
    return losses, [weight.asnumpy().copy() for weight in step.network.trainable_params()]


def assert_trains_alike(one, other):
    (losses, weights), (expected_losses, expected_weights) = one, other
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-6)
    for weight, expected in zip(weights, expected_weights, strict=True):
        np.testing.assert_allclose(weight, expected, atol=2e-6)


def repeats(step):
    return [node for node in step.stage_plan.graph.nodes if node.tags.is_remat]


def test_a_chain_of_layers_needs_its_state_and_an_activation_a_layer():
    depth = 40
    layers = [each for _ in range(depth) for each in (nn.Dense(WIDTH, WIDTH, has_bias=False), nn.Tanh())]
    step = compiled(training(layers))
    state = 3 * depth * WIDTH * WIDTH * 4
    expected = state + (2 + depth) * ACTIVATION
    for found in (step.stage_plan.peak_memory.peak_bytes, step.program.memory_bytes):
        assert expected <= found <= expected + 3 * ACTIVATION

    series = step.stage_plan.peak_memory.series
    assert [moment.in_pass for moment in series] == sorted(moment.in_pass for moment in series)
    assert max(moment.nbytes for moment in series) == step.stage_plan.peak_memory.peak_bytes
    assert series[-1].nbytes < state + 6 * ACTIVATION
    assert (
        sum(held.type.nbytes for held in step.stage_plan.peak_memory.largest(None))
        == step.stage_plan.peak_memory.peak_bytes
    )


def test_the_least_memory_of_a_chain_grows_as_the_root_of_its_depth():
    depth = 64
    layers = [each for _ in range(depth) for each in (nn.Dense(WIDTH, WIDTH, has_bias=False), nn.Tanh())]
    with pytest.raises(DoesNotFit) as caught:
        compiled(training(layers), memory_limit=1)
    activations = (caught.value.least.peak_bytes - 3 * depth * WIDTH * WIDTH * 4) / ACTIVATION - 2
    assert 2 * depth**0.5 - 4 <= activations <= 2 * depth**0.5 + 4


@pytest.mark.parametrize("name", workloads.NAMES)
def test_the_prediction_is_within_a_tenth_of_the_program(name):
    workload = workloads.load(name)
    step = compiled(
        with_autopar.training_cell(workload), [Tensor(workload.x), Tensor(workload.y)], **on_devices(2)
    )
    assert step.stage_plan.peak_bytes == step.program.memory_bytes
    assert step.stage_plan.peak_memory.peak_bytes == pytest.approx(step.stage_plan.peak_bytes, rel=0.1)


@pytest.mark.parametrize(
    ("channels", "layers"),
    [
        (8, lambda: [nn.Conv2d(8, 16, 3, 2)]),
        (32, lambda: [nn.Conv2d(32, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.MaxPool2d(2, 2)]),
        (3, lambda: [nn.Conv2d(3, 16, 3, 2), nn.AvgPool2d(3, 1, "same")]),
    ],
    ids=["padded copies", "an input with its channels last", "overlapping windows"],
)
def test_the_prediction_counts_the_copies_of_images(channels, layers):
    images = [
        Tensor(shape=shape, dtype=autopar.float32) for shape in [(32, channels, 32, 32), (32, 16, 16, 16)]
    ]
    step = compiled(training(layers()), images, **on_devices(2))
    assert step.stage_plan.peak_memory.peak_bytes == pytest.approx(step.program.memory_bytes, rel=0.1)


@pytest.mark.parametrize("dtype", [autopar.float32, autopar.bfloat16])
def test_each_gradient_is_freed_by_its_update(dtype):
    width, depth = 256, 24
    layers = [nn.Dense(width, width, has_bias=False, dtype=dtype) for _ in range(depth)]
    inputs = [Tensor(shape=(1, width), dtype=dtype)] * 2
    program = compiled(training(layers), inputs).program
    assert program.arena_bytes < 6 * width * width * 4


@pytest.mark.parametrize("devices", [1, 2])
def test_time_rises_gradually_as_the_limit_falls(devices):
    free = compiled(deep(), **on_devices(devices)).stage_plan
    assert not free.recomputed
    assert compiled(deep(), memory_limit=free.peak_bytes).stage_plan.strategies == free.strategies

    times = [free.seconds]
    for share in (0.9, 0.75, 0.6, 0.5):
        limit = int(free.peak_bytes * share)
        step = compiled(deep(), memory_limit=limit)
        # Memory falls a whole tensor at a time, and the prediction may be off by another.
        assert 0.99 * limit - 2 * 4 * ACTIVATION / devices < step.program.memory_bytes <= limit
        assert step.stage_plan.lower_bound <= step.stage_plan.seconds
        times.append(step.stage_plan.seconds)
    assert times == sorted(set(times))


def test_a_tight_limit_changes_no_number():
    free = deep()
    peak, expected = compiled(free).stage_plan.peak_bytes, trained(free)
    tight = deep()
    assert repeats(compiled(tight, memory_limit=peak // 2))
    assert_trains_alike(trained(tight), expected)


def square_layers(strategy, depth, **settings):
    net = training([nn.Dense(256, 256, has_bias=False) for _ in range(depth)])
    inputs = [Tensor(shape=(8, 256), dtype=autopar.float32)] * 2
    return compiled(net, inputs, **on_devices(8), strategy=strategy, **settings)


def test_a_sharded_parameter_is_gathered_again_for_the_backward_pass():
    depth, weight = 16, 256 * 256 * 4
    program = square_layers("zero3", depth).program
    assert [call.name for call in program.calls].count("all_gather") == 2 * depth - 1
    assert program.memory_bytes < (3 * depth / 8 + 3) * weight


def test_layers_change_from_one_plan_to_a_leaner_one_by_one():
    depth, weight = 6, 256 * 256 * 4
    graph = square_layers("zero2", depth).stage_plan.original
    fast, lean = (fit(Problem(graph, 8), strategy=name) for name in ("zero2", "zero3"))
    mixtures = Interpolation(fast, lean)
    assert len(mixtures.savings) == depth
    for count in range(depth + 1):
        program = lower(partition(mixtures.plan(count), 0))
        assert sum(call.name == "all_gather" for call in program.calls) in (depth + count, depth + count - 1)
        assert PeakMemory(mixtures.plan(count)).peak_bytes == pytest.approx(program.memory_bytes, abs=weight)
    assert PeakMemory(mixtures.plan(depth)).peak_bytes == lean.peak_bytes < fast.peak_bytes - 3 * weight


def test_no_preset_that_fits_is_faster():
    graph = compiled(deep(depth=3)).stage_plan.original
    limit = fit(Problem(graph, 2)).peak_bytes * 4 // 5
    chosen, rivals = fit(Problem(graph, 2), limit=limit), []
    for name in STRATEGIES[1:]:
        with contextlib.suppress(DoesNotFit, StrategyError):
            rivals.append(fit(Problem(graph, 2), strategy=name, limit=limit).seconds)
    assert chosen.lower_bound <= chosen.seconds <= min(rivals)


@pytest.mark.parametrize("devices", [1, 3])
def test_the_error_gives_a_limit_that_works(devices):
    context.set_auto_parallel_context(**on_devices(devices), memory_limit="100 KiB")
    with pytest.raises(MemoryError, match=r"limit of 100.0 KiB \(102400 bytes\)") as caught:
        parallel.plan(deep(), *batch())
    assert re.search(r"activation +float32\[\d+,\d+\] .*Block/.*test_memory.py:\d+", str(caught.value))
    rounded, exact = re.search(r"found for is (.+) \((\d+) bytes\)", str(caught.value)).groups()
    assert compiled(deep(), memory_limit=int(exact)).plan.peak_bytes == int(exact)
    assert compiled(deep(), memory_limit=rounded).plan.peak_bytes >= int(exact)


def test_tensors_of_the_librarys_own_cells_have_the_users_line():
    assert {node.origin.file for node in compiled(deep(depth=1)).graph.nodes} <= {__file__, ""}


def test_a_model_too_large_for_this_machine_is_refused_before_it_is_allocated():
    net = nn.Dense(1 << 22, 1 << 22)
    with pytest.raises(MemoryError, match=r"64.0 TiB +state +float32\[4194304,4194304\] +weight"):
        net(ops.ones((1, 1 << 22)))


def test_the_default_limit(tmp_path):
    assert compiled(deep(depth=1)).stage_plan.memory_limit == resources.own_memory()
    assert compiled(deep(depth=1), **on_devices(8)).stage_plan.memory_limit is None
    (path := tmp_path / "cluster.toml").write_text('version = 1\n[device]\nmemory = "2GiB"\n')
    assert compiled(deep(depth=1), cluster=path).stage_plan.memory_limit == 2 << 30
    assert compiled(deep(depth=1), memory_limit=3e9).stage_plan.memory_limit == 3_000_000_000


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "4096"}),
        ("3:cpu:/\n2:memory:/docker/box", {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_a_cgroup_above_this_process_limits_it(tmp_path, line, files):
    contents = {"proc/self/cgroup": line} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(resources.memory_limits(tmp_path)) == [4096]


@pytest.mark.parametrize("limit", [0, -5, "", "lots", "6 GiBs", float("nan"), float("inf"), True, [1]])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises((ValueError, TypeError), match="memory_limit"):
        context.set_auto_parallel_context(memory_limit=limit)
    assert context.get_auto_parallel_context("memory_limit") is None


def test_a_preset_recomputes_too():
    graph = compiled(deep()).stage_plan.original
    free = fit(Problem(graph, 4), strategy="data_parallel")
    tight = fit(Problem(graph, 4), strategy="data_parallel", limit=free.peak_bytes * 2 // 3)
    assert tight.recomputed
    assert tight.state_shardings == free.state_shardings
    assert tight.peak_bytes <= tight.memory_limit


def test_a_marked_cell_keeps_only_its_input():
    expected = trained(deep())
    assert_trains_alike(trained(deep(nn.Cell.recompute)), expected)
    plain, marked = (
        compiled(deep(mark)).program.arena_bytes for mark in (lambda block: None, nn.Cell.recompute)
    )
    assert plain > 8 * 9 * ACTIVATION
    assert marked < (8 + 20) * ACTIVATION


def test_a_marked_op_keeps_no_result():
    def mark(block):
        block.activation.recompute()

    step = compiled(deep(mark))
    assert [node.primitive.name for node in repeats(step)] == ["tanh"] * 8
    assert_trains_alike(trained(deep(mark)), trained(deep()))


def test_marks_can_be_taken_back_and_overruled():
    def mark(block):
        block.recompute().up.recompute(False)

    step = deep(mark, depth=2)
    assert repeats(compiled(step))
    assert "contract" not in {node.primitive.name for node in repeats(compiled(step))}
    for block in step.network.backbone_network:
        block.recompute(False)
    assert not repeats(compiled(step))


def test_a_recomputed_cell_has_its_effects_once(capsys):
    class Noisy(nn.Cell):
        def __init__(self):
            super().__init__()
            self.norm, self.block = nn.BatchNorm1d(WIDTH), Block()

        def construct(self, x):
            print("forward")
            return self.block(self.norm(x))

    means = []
    for mode in (False, True):
        autopar.set_seed(0)
        cell = Noisy().recompute(mode)
        training([cell, Block()])(*batch())
        assert capsys.readouterr().out.count("forward") == 1
        means.append(cell.norm.moving_mean.asnumpy())
    np.testing.assert_array_equal(*means)


def test_recompute_checks_its_arguments():
    with pytest.raises(TypeError, match="'mode' should be bool"):
        Block().recompute("yes")
    with pytest.raises(ValueError, match="'slice' is not one of"):
        Block().recompute(slice=True)
    with pytest.warns(UserWarning, match="mp_comm_recompute"):
        Block().recompute(mp_comm_recompute=False)
