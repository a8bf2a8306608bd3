"""Steps on the PyTorch back end: state, segments, errors, and what stays on the device."""

import numpy as np
import pytest
import torch

import autopar
from autopar import Parameter, Tensor, context, nn, ops
from autopar.engine.backend.torch.segments import segments
from autopar.engine.ir.builder import Builder, bind
from autopar.engine.ir.primitives.host import Callback
from autopar.engine.ir.primitives.shape import transpose
from autopar.engine.ir.types import FLOAT32, TensorType
from autopar.engine.runtime.shards import state_shard
from autopar.models import GPT
from tests.backends import ON_GPU, run_in_torch
from tests.mpi import run_ranks

compiled_or_not = pytest.mark.parametrize("backend", ["torch", "inductor"], indirect=True)
uncompiled = pytest.mark.parametrize("backend", ["torch"], indirect=True)
on_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU, and AUTOPAR_TEST_GPU=1")

SQUARE = TensorType((3, 3), FLOAT32)
A, B = np.arange(18, dtype=np.float32).reshape(2, 3, 3)


@pytest.mark.parametrize("kind", ["torch", "inductor"])
def test_results_and_updates_may_be_views_of_the_old_state(kind):
    with Builder() as builder:
        a, b, c = (builder.input(SQUARE) for _ in range(3))
        graph = builder.finish([], [a, transpose(b, [1, 0])], [a, b, c], [b, a, transpose(c, [1, 0])])
    np.testing.assert_array_equal(run_in_torch(graph, [], [A, B, A], kind), [A, B.T, B, A, A.T])


def test_state_is_updated_in_the_first_segment_after_its_last_read():
    seen = []
    with Builder() as builder:
        early, late = builder.input(SQUARE), builder.input(SQUARE)
        updates = [early + 1, late + 1]
        bind(Callback(seen.append), [transpose(late, [1, 0])])
        graph = builder.finish([], [updates[0] * 2], [early, late], updates)
    assert [each.state for each in segments(graph)] == [graph.state[:1], graph.state[1:], ()]
    np.testing.assert_array_equal(run_in_torch(graph, [], [A, B]), [2 * (A + 1), A + 1, B + 1])
    np.testing.assert_array_equal(seen, [B.T])


@uncompiled
def test_an_input_in_a_parameters_memory_keeps_its_value(backend):
    weight = Parameter(Tensor([1.0, 2.0]))

    @autopar.jit
    def step(x):
        ops.assign(weight, weight + 10)
        ops.print_("between")
        return x + weight

    step(Tensor([0.0, 0.0]))
    assert step(autopar.from_dlpack(weight)).tolist() == [32, 34]


@compiled_or_not
def test_a_bad_index_names_its_line_and_changes_no_parameter(backend):
    table = nn.Embedding(5, 4)
    optimizer = nn.SGD(table.trainable_params(), 0.1)

    @autopar.jit
    def step(ids):
        loss, gradients = autopar.value_and_grad(lambda: table(ids).sum(), None, optimizer.parameters)()
        optimizer(gradients)
        return loss

    step(Tensor([0, 4]))
    before = table.embedding_table.asnumpy()
    with pytest.raises(IndexError, match=r"test_executable.py:\d+.*index 7 is out of range \[0, 5\)"):
        float(step(Tensor([1, 7])))
    np.testing.assert_array_equal(table.embedding_table.asnumpy(), before)
    assert float(step(Tensor([1, 2]))) == pytest.approx(before[1:3].sum(), abs=1e-6)


@uncompiled
def test_running_out_of_memory_says_what_to_do(backend):
    context.set_auto_parallel_context(memory_limit="1000000TiB")
    outer = autopar.jit(lambda x: x[:, None, None] * x[:, None] * x)
    with pytest.raises(MemoryError, match=r"rank 0 ran out of (GPU|host) memory.*memory_limit"):
        outer(ops.ones(2**17))


@uncompiled
def test_a_step_leaves_pytorchs_determinism_as_it_was(backend):
    autopar.jit(lambda x: x + 1)(Tensor(A))
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.utils.deterministic.fill_uninitialized_memory


@uncompiled
def test_pytorchs_ambient_settings_change_nothing(backend):
    net = nn.Dense(3, 3)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.SGD(net.trainable_params(), 0.001))
    expected = A @ net.weight.asnumpy().T + net.bias.asnumpy()
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    with torch.inference_mode(), torch.autocast("cuda" if ON_GPU else "cpu"):
        np.testing.assert_allclose(net(Tensor(A)).asnumpy(), expected, atol=1e-5)
    assert float(step(A, B)) > float(step(A, B))
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"


@uncompiled
def test_a_reversed_axis_of_size_one(backend):
    assert autopar.jit(lambda x: x + 1)(A[:1][::-1]).tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("backend", ["inductor"], indirect=True)
def test_the_all_reduce_of_a_parameter_outlasts_its_update(backend):
    script = """
import autopar
from autopar import Parameter, Tensor, communication, ops

communication.init()
count = Parameter(Tensor([3.0, 4.0]))

@autopar.jit
def read_and_reset():
    total = ops.AllReduce()(count)
    ops.assign(count, ops.zeros_like(count))
    return total

assert read_and_reset().tolist() == [6, 8] and count.tolist() == [0, 0]
"""
    run_ranks(2, script, timeout=200)


def gpt_step(length=16, dropout=0.1):
    model = GPT(vocabulary=50, context=length, width=32, heads=2, layers=2, dropout=dropout)
    loss = nn.WithLossCell(model, lambda logits, y: ops.cross_entropy(logits.reshape(-1, 50), y.reshape(-1)))
    ids = np.random.default_rng(0).integers(50, size=(2, 4, length))
    return nn.TrainOneStepCell(loss, nn.AdamW(model.trainable_params(), 0.01)).set_train(), ids


@uncompiled
def test_state_stays_in_one_place_on_the_device(backend):
    step, ids = gpt_step()
    step(*ids)
    arrays = [state_shard(parameter).array for parameter in step.optimizer.parameters]
    addresses, before = [array.data_ptr() for array in arrays], arrays[0].clone()
    step(*ids)
    assert [state_shard(each).array.data_ptr() for each in step.optimizer.parameters] == addresses
    assert all(array.is_cuda == ON_GPU for array in arrays) and not torch.equal(arrays[0], before)


@on_gpu
@compiled_or_not
def test_a_step_does_not_wait_for_the_gpu(backend):
    step, ids = gpt_step()
    float(step(*ids))
    torch.cuda._sleep(4 * 10**9)  # cycles, or about two seconds
    losses = [step(*ids)]
    assert not torch.cuda.current_stream().query()
    assert np.isfinite(float(losses[0])) and torch.cuda.current_stream().query()


@on_gpu
@compiled_or_not
def test_two_runs_give_the_same_bits(backend):
    def weights():
        autopar.set_seed(0)
        step, ids = gpt_step(256)
        for _ in range(3):
            step(*ids)
        return np.concatenate([each.asnumpy().ravel() for each in step.optimizer.parameters])

    np.testing.assert_array_equal(weights(), weights())


@on_gpu
@compiled_or_not
def test_float32_is_tf32_only_if_asked(backend):
    x = np.random.default_rng(0).standard_normal((1, 64, 32, 32), np.float32)
    kernel, matrix = x.reshape(-1, 64, 4, 4), x.reshape(256, 256)

    def both(x, kernel, matrix):
        return ops.conv2d(x, kernel), matrix @ matrix

    def errors():
        found = autopar.jit(both)(x, kernel, matrix)
        exact = both(*(Tensor(each, autopar.float64) for each in (x, kernel, matrix)))
        return [np.abs(a.asnumpy() - b.asnumpy()).max() for a, b in zip(found, exact, strict=True)]

    assert max(errors()) < 1e-3
    context.set_context(gpu_config={"matmul_allow_tf32": True, "conv_allow_tf32": True})
    assert min(errors()) > 3e-3
