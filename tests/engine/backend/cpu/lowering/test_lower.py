"""What lowering makes of a graph: how many calls, and how much memory."""

import numpy as np
import pytest

import autopar
from autopar import Tensor, nn, ops
from autopar.common.api import compile_only
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.ir.builder import Builder, trace
from autopar.engine.ir.graph import Source, Value
from autopar.engine.ir.primitives.composite import Gelu, Softmax, standardize
from autopar.engine.ir.primitives.contraction import contract
from autopar.engine.ir.primitives.elementwise import sqrt, tanh
from autopar.engine.ir.primitives.reduction import reduce
from autopar.engine.ir.primitives.shape import pad, reshape, slice_axis, transpose
from autopar.engine.ir.random import bits, uniform
from autopar.engine.ir.types import FLOAT32, UINT64, TensorType


def floats(*shapes):
    return [TensorType(shape, FLOAT32) for shape in shapes]


def assert_one_kernel(graph):
    program = lower(graph)
    assert (len(program.calls), program.arena_bytes) == (1, 0), program


def test_a_softmax_is_one_kernel_with_what_comes_before_and_after():
    assert_one_kernel(trace(lambda x, mask: [Softmax((2,))(x * 0.5 + mask) * 2], floats((4, 9, 33), (9, 33))))


def test_a_normalization_and_its_column_sums_are_one_kernel():
    def layer(x, gamma):
        y = standardize(x, [1], 1e-5) * gamma
        return [y, reduce("sum", y, [0])]

    (kernel,) = lower(trace(layer, floats((20, 33), (33,)))).calls
    assert kernel.name.count("sum") == 3


def test_a_product_reads_views_and_runs_its_bias_and_activation():
    def layer(x, weight, bias):
        rows = reshape(slice_axis(x, 2, range(8, 24)), (40, 16))
        return [Gelu(True)(contract("ik,kj->ij", rows, transpose(weight, [1, 0])) + bias)]

    assert_one_kernel(trace(layer, floats((4, 10, 32), (48, 16), (48,))))


def test_a_weight_is_updated_in_place_as_its_gradient_is_made():
    with Builder() as builder:
        x, d_y, weight, moment, rate = map(builder.input, floats((8, 32), (8, 48), (48, 32), (48, 32), ()))
        gradient = contract("bo,bi->oi", d_y, x)
        d_x = contract("bo,oi->bi", d_y, weight)
        new_moment = 0.9 * moment + gradient * gradient
        updates = [weight - sqrt(rate) * gradient / sqrt(new_moment), new_moment]
        program = lower(builder.finish([x, d_y, rate], [d_x], [weight, moment], updates))
    assert len(program.calls) == 3
    assert program.arena_bytes <= 64


def test_the_parts_of_a_sum_of_pads_are_written_in_place():
    def joined(a, b):
        return [tanh(pad(-a, 1, range(5), 12) + pad(-b, 1, range(5, 12), 12))]

    program = lower(trace(joined, floats((16, 5), (16, 7))))
    assert (len(program.calls), program.arena_bytes) == (3, 16 * 12 * 4)


def test_random_bits_never_reach_memory():
    graph = trace(lambda key: [uniform(bits(key, (1000, 1000)))], [TensorType((), UINT64)])
    assert lower(graph).arena_bytes < 20_000


def test_a_deep_graph_shares_its_kernels_and_its_memory():
    def deep(x, weight):
        for _ in range(3000):
            x = tanh(contract("ik,kj->ij", x, weight))
        return [x]

    program = lower(trace(deep, floats((16, 32), (32, 32))))
    assert len(program.calls) == 3000
    assert len({call.kernel for call in program.calls}) == 1
    assert program.arena_bytes == 2 * 16 * 32 * 4


def test_a_recomputation_stays_where_it_is():
    def step(x, weight):
        kept = -x
        y = tanh(kept)
        for _ in range(100):
            y = contract("ik,kj->ij", y, weight)
        return [contract("ik,ij->kj", tanh(kept), y)]

    calls = lower(trace(step, floats((16, 32), (32, 32)))).calls
    assert "tanh" in calls[-2].name


def test_no_data_is_touched():
    class Unreadable(Source):
        def read(self, region):
            raise AssertionError("lowering read a constant")

    huge = TensorType((1 << 24, 1 << 24), FLOAT32)
    program = lower(trace(lambda x: [contract("ik,kj->ij", tanh(x), Value(huge, Unreadable()))], [huge]))
    assert program.arena_bytes == huge.nbytes
    assert f"matmul over {1 << 24}" in str(program)


def test_a_tied_vocabulary_needs_one_buffer_of_logits_and_one_of_gradients():
    class Step(nn.Cell):
        def loss(self, table, tokens):
            return ops.cross_entropy(ops.dense(ops.tanh(table[tokens]), table), tokens)

        def construct(self, table, tokens):
            return ops.square(autopar.grad(self.loss)(table, tokens)).sum()

    table, tokens = Tensor(shape=(50_000, 256), dtype=autopar.float32), Tensor(np.zeros(64, np.int32))
    assert compile_only(Step(), [table, tokens])[0].program.arena_bytes < 1.03 * 50_000 * (64 + 256) * 4


def test_an_outer_product_is_made_in_the_order_that_its_reader_wants():
    """As a dense layer's gradient is, for a batch of one."""
    graph = trace(lambda x, y: [transpose(contract("bi,bo->io", x, y), [1, 0])], floats((1, 30), (1, 50)))
    (call,) = lower(graph).calls
    assert call.kernel.loops == (50, 30)


@pytest.mark.parametrize(("ranks", "smoothing"), [(1, 0.0), (1, 0.1), (2, 0.0)])
def test_the_logits_of_a_16_bit_model_are_never_stored_in_float32(ranks, smoothing):
    def loss(logits, labels):
        return ops.cross_entropy(logits.astype(autopar.float32), labels, label_smoothing=smoothing)

    net = nn.Dense(16, 50_000, has_bias=False, dtype=autopar.bfloat16)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, loss), nn.SGD(net.trainable_params(), 0.1))
    if ranks > 1:
        autopar.set_auto_parallel_context(parallel_mode="auto_parallel", device_num=ranks, full_batch=True)
    batch = [Tensor(shape=(256, 16), dtype=autopar.bfloat16), Tensor(shape=(256,), dtype=autopar.int32)]
    assert 2 <= compile_only(step, batch)[0].program.arena_bytes / (256 * 50_000 / ranks) < 2.5
