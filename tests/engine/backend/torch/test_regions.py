"""Cutting a step into regions: what is shared, what crosses a cut, and that the results are the CPU back end's."""

import ctypes
import os
import time
import weakref

import numpy as np
import pytest
import torch

import autopar
from autopar import Parameter, Tensor, nn, ops
from autopar.common.api import compile_only
from autopar.engine.backend.torch import cuts, loader, progress
from autopar.engine.backend.torch.inductor_cache import evict, rebuilding_unfinished
from autopar.engine.backend.torch.regions import instances
from autopar.engine.backend.torch.repeats import Repeat, repeats
from autopar.engine.backend.torch.segments import segments, with_computed_outputs
from autopar.engine.ir.builder import Builder, evaluate
from autopar.engine.ir.graph import constant
from autopar.engine.ir.primitives.contraction import Contract
from autopar.engine.ir.primitives.elementwise import sigmoid
from autopar.engine.ir.primitives.shape import reshape, transpose
from autopar.engine.ir.types import FLOAT32, TensorType
from autopar.models import GPT, Llama
from tests.backends import EXHAUSTIVE, run_in_torch

uncompiled = pytest.mark.parametrize("backend", ["torch"], indirect=True)
IDS = np.random.default_rng(0).integers(20, size=(2, 2, 8))


def training_step(model, clips=False):
    optimizer = nn.AdamW(model.trainable_params(), 0.01)

    def loss(x, y):
        return ops.cross_entropy(model(x).reshape(-1, 20), y.reshape(-1))

    class Step(nn.Cell):
        def construct(self, x, y):
            value, gradients = autopar.value_and_grad(loss, None, optimizer.parameters)(x, y)
            optimizer(ops.clip_by_global_norm(gradients) if clips else gradients)
            return value

    model.set_train()
    return Step()


def llama(layers):
    return Llama(vocabulary=20, context=8, width=32, heads=2, kv_heads=1, mlp_width=48, layers=layers)


def gpt(layers):
    return GPT(vocabulary=20, context=8, width=32, heads=2, layers=layers, dropout=0.1)


def cut(step):
    graph = with_computed_outputs(compile_only(step, list(map(Tensor, IDS)))[0].graph)
    return instances(segments(graph), graph.outputs)


def test_repeats_are_found_among_noise():
    random = np.random.default_rng(0)
    for period in (1, 7, 150):
        body = np.append(random.integers(3, size=period - 1), 3)
        tokens = np.concatenate([np.arange(10, 50), np.tile(body, 5), np.arange(50, 70)])
        assert Repeat(40, 40 + 5 * period, period) in repeats(tokens)
    assert not list(repeats(np.arange(100)))


@pytest.mark.parametrize(("model", "clips"), [(llama, True), (gpt, False)])
def test_more_layers_add_no_code(model, clips):
    def compiled_nodes(layers):
        regions = {each.region for each in cut(training_step(model(layers), clips)).values()}
        return sum(len(region.graph.nodes) for region in regions)

    assert compiled_nodes(10) == compiled_nodes(5)


def test_a_layers_update_is_in_its_backward_segment_and_no_gradient_crosses():
    model = llama(4)
    shapes = {each.shape for each in model.trainable_params() if each.ndim == 2}
    found = list(cut(training_step(model)))
    assert [len(each.state) for each in found].count(3 * 9) >= 3
    assert not [x for each in found for x in each.outputs if x.shape in shapes]


def test_an_activation_is_recomputed_rather_than_stored():
    found = cut(training_step(llama(4)))
    wide = [x for each in found for x in each.outputs if x.shape[-1:] == (48,)]
    assert len(wide) == 4 * 3  # the results of two matmuls, and the operand of the third


@uncompiled
def test_a_plain_loop_with_other_constants_in_each_trip(backend):
    weights = [Parameter(Tensor(np.eye(3, dtype=np.float32) + index / 100)) for index in range(60)]

    def run(x):
        for index, weight in enumerate(weights):
            x = ops.tanh(
                x @ weight * (0.5 + index / 128) + Tensor(np.arange(3, dtype=np.float32) / (index + 1))
            )
        return x

    x = Tensor(np.arange(6, dtype=np.float32).reshape(2, 3))
    found = instances(segments(compile_only(autopar.jit(run), [x])[0].graph), ())
    assert len(found) >= 9 and len({each.region for each in found.values()}) <= 3
    np.testing.assert_allclose(autopar.jit(run)(x).asnumpy(), run(x).asnumpy(), rtol=1e-5)


@pytest.mark.parametrize("backend", ["torch", *["inductor"] * EXHAUSTIVE], indirect=True)
def test_training_in_regions_matches_pynative_mode(backend):
    def losses(wrap):
        autopar.set_seed(0)
        step = wrap(training_step(gpt(3)).construct)
        return [float(step(*map(Tensor, IDS))) for _ in range(3)]

    np.testing.assert_allclose(losses(autopar.jit), losses(lambda step: step), rtol=1e-4)


@uncompiled
def test_a_bad_label_updates_no_state_of_an_earlier_region(backend):
    counts = [Parameter(Tensor(np.zeros(2, np.float32))) for _ in range(60)]

    @autopar.jit
    def step(x, table):
        for count in counts:
            x = ops.tanh(x @ ops.eye(2))
            ops.assign(count, count + x[0])
        return table[x.argmax() + 5]

    with pytest.raises(IndexError):
        float(step(ops.ones((2, 2)), ops.ones(3)))
    assert not any(count.asnumpy().any() for count in counts)


def random_loop(random):
    """A graph that repeats a random body, which reads earlier trips and updates state, and data for it."""
    square, trips = TensorType((3, 3), FLOAT32), 6
    functions = [
        lambda a, b: Contract("ik", "kj", "ij")(a, b) * 0.3,
        lambda a, b: Contract("ik", "jk", "ji")(a, b) * 0.3,
        lambda a, b: sigmoid(a) * b,
        lambda a, b: a - b,
        lambda a, b: transpose(a, [1, 0]),
        lambda a, b: reshape(reshape(transpose(a, [1, 0]), [9]), [3, 3]),
    ]
    body = [(random.choice(functions), *random.integers(1, 9, size=2)) for _ in range(6)]
    read, written = random.integers(trips, size=2), random.integers(1, 8)
    with Builder() as builder:
        x, state, updates = builder.input(square), [builder.input(square) for _ in range(trips)], []
        values = [x] * 8
        for trip in range(trips):
            values += [state[(trip + read[0]) % trips], constant(np.full((3, 3), trip / 8), FLOAT32)]
            for function, a, b in body:
                values.append(function(values[-a], values[-b]))
            updates.append(values[-written])
        total = x
        for value in values[:: -read[1] - 3]:
            total = Contract("ik", "kj", "ij")(sigmoid(total), value)
        outputs = [total, *(values[index] for index in random.integers(len(values), size=4))]
        graph = builder.finish([x], outputs, state, updates)
    return graph, random.standard_normal((trips + 1, 3, 3), np.float32)


@pytest.mark.parametrize(("kind", "seeds"), [("torch", 40), *[("inductor", 1)] * EXHAUSTIVE])
def test_random_loops_match_the_reference_kernels(monkeypatch, kind, seeds):
    monkeypatch.setattr(cuts, "_LEAST_NODES", 2)
    monkeypatch.setattr(cuts, "_LEAST_SAVED", 2)
    for seed in range(seeds):
        graph, arrays = random_loop(np.random.default_rng(seed))
        assert len(segments(with_computed_outputs(graph))) > 2
        found = run_in_torch(graph, arrays[:1], arrays[1:], kind)
        np.testing.assert_allclose(
            found, evaluate(graph, list(arrays)), rtol=1e-3, atol=1e-4, err_msg=str(seed)
        )


@uncompiled
def test_a_value_is_freed_after_its_last_segment(backend, monkeypatch):
    made, most, run = [], [], loader.Call.run

    def counting(call, tensors):
        run(call, tensors)
        made.extend(weakref.ref(tensors[x]) for x in call.results if x)
        most.append(sum(each() is not None for each in made))

    monkeypatch.setattr(loader.Call, "run", counting)
    llama(8)(Tensor(IDS[0]))
    assert len(most) >= 8 and max(most) <= 5


@pytest.mark.skipif(not EXHAUSTIVE, reason="compiles with Inductor")
def test_a_compiled_region_keeps_layouts_and_frees_its_arguments_as_it_goes():
    from autopar.engine.backend.torch.inductor import compile_graph

    def function(a, b):
        return (torch.ops.aten.mm(a, b).t(),)

    module, types = torch.fx.symbolic_trace(function), [TensorType((4, 4), FLOAT32)] * 2
    for node in module.graph.find_nodes(op="call_method"):
        node.op, node.target = "call_function", torch.ops.aten.t
    module.recompile()
    for _ in range(2):  # The second is read from the cache.
        run, strides = compile_graph(module, types, torch.device("cpu"), {0: (1, 4)})
        arguments = [torch.eye(4).t(), torch.ones(4, 4)]
        assert strides == [run(arguments)[0].stride()] == [(1, 4)] and not arguments


@pytest.mark.skipif(not EXHAUSTIVE, reason="compiles with Inductor")
@pytest.mark.parametrize("backend", ["inductor"], indirect=True)
def test_the_result_of_a_convolution_is_contiguous(backend):
    x, kernel = map(Tensor, np.random.default_rng(0).standard_normal((2, 8, 8, 4, 4), np.float32))

    def function(x, kernel):
        return ops.relu(ops.conv2d(x, kernel[..., :3, :3]))

    found = autopar.jit(function)(x, kernel)
    assert torch.from_dlpack(found).is_contiguous()
    np.testing.assert_allclose(found.asnumpy(), function(x, kernel).asnumpy(), atol=1e-4)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_shown_only_once_it_has_taken_a_while(monkeypatch, capfd, is_terminal):
    monkeypatch.setattr(os, "isatty", lambda descriptor: is_terminal)
    with progress.progress("compiling", 2):
        pass
    assert not capfd.readouterr().err
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    shown = ""
    with progress.progress("compiling", 2) as advance, progress.progress("a loop's body", 1):
        while "of 2 regions done" not in (shown := shown + capfd.readouterr().err):
            time.sleep(0.01)
        advance(2)
    shown += capfd.readouterr().err
    assert "compiling: done in" in shown and "body" not in shown
    assert shown.count("\n") == 2 - is_terminal and ("\r" in shown) == is_terminal


def test_an_unfinished_library_is_built_again_unless_it_is_not_the_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    empty, headless, foreign = (tmp_path / name for name in ("cache/a.so", "cache/b.so", "c.so"))
    empty.touch(), headless.write_bytes(bytes(4096)), foreign.touch()
    load = rebuilding_unfinished(lambda *paths: [ctypes.CDLL(x) if x.exists() else "built" for x in paths])
    assert load(empty, headless) == ["built", "built"]
    with pytest.raises(OSError, match="file too short"):
        load(foreign)


def test_the_cache_loses_whole_entries_oldest_first(tmp_path):
    days = {"ab/old.so": 9, f"triton/{'0' * 40}/a": 8, f"triton/{'0' * 40}/b": 7, "ab/new.so": 2}
    days |= {f"triton/{'1' * 40}/a": 20, f"triton/{'1' * 40}/b": 0}
    for name, age in days.items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(10))
        os.utime(path, (time.time() - 86400 * age,) * 2)

    def left(most_bytes):
        evict(tmp_path, most_bytes)
        return sorted(days[str(x.relative_to(tmp_path))] for x in tmp_path.rglob("*") if x.is_file())

    assert len(left(60)) == 6
    assert left(59) == [0, 20]
    assert left(1) == [0, 20]
