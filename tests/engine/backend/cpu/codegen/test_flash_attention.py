"""Attention, as people write it, against the reference kernels of the graph as it was written."""

import functools
import math
import os
import random

import numpy as np
import pytest

import autopar
from autopar import Tensor, nn, ops
from autopar.common.api import compile_only
from autopar.engine.backend.cpu.codegen.body import KernelFrame
from autopar.engine.backend.cpu.codegen.flash_attention import AttentionGenerator
from autopar.engine.backend.cpu.codegen.target import AVX2, AVX512, NEON
from autopar.engine.backend.cpu.executable import CpuExecutable
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.ir.builder import bind, evaluate, trace
from autopar.engine.ir.graph import constant
from autopar.engine.passes.simplify import simplify
from tests.engine.lockstep import assert_computes
from tests.engine.random_plans import random_plan

CASES = int(os.environ.get("AUTOPAR_RANDOM_GRAPHS", 90)) // 5


def causal(scores):
    queries, keys = scores.shape[-2:]
    return ops.arange(queries)[:, None] + (keys - queries) >= ops.arange(keys)


def lower_triangle(scores):
    return np.tril(np.ones(scores.shape[-2:], bool))


def window(scores):
    distance = ops.arange(scores.shape[-2])[:, None] - ops.arange(scores.shape[-1])
    return (distance >= -40) & (distance < 3)


MASKS = {
    "none": lambda scores, kept: scores,
    "where": lambda scores, kept: ops.where(causal(scores), scores, -math.inf),
    "window": lambda scores, kept: ops.where(window(scores), scores, -1e4),
    "tril": lambda scores, kept: scores.masked_fill(ops.tril(ops.ones(scores.shape[-2:])) == 0, -1e4),
    "numpy": lambda scores, kept: scores + Tensor(np.where(lower_triangle(scores), 0, -np.inf), scores.dtype),
    "padding": lambda scores, kept: scores + (1 - kept.astype(scores.dtype)) * -1e4,
    "both": lambda scores, kept: ops.where(causal(scores) & kept, scores, -math.inf),
    "capped": lambda scores, kept: ops.where(causal(scores), 5 * ops.tanh(scores / 5), -math.inf),
}
SCORES = {
    "multiply": lambda q, k: q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5,
    "divide": lambda q, k: ops.matmul(q, k, transpose_b=True) / math.sqrt(q.shape[-1]),
    "on queries": lambda q, k: ops.einsum("...id,...jd->...ij", q * q.shape[-1] ** -0.5, k),
}


def attention(scores, mask, dropout=0.0):
    def function(q, k, v, kept):
        weights = ops.softmax(MASKS[mask](SCORES[scores](q, k), kept))
        return ops.dropout(weights, dropout) @ v

    return function


def with_gradients(function):
    def both(q, k, v, kept, cotangent):
        result, pull_back = autopar.vjp(lambda q, k, v: function(q, k, v, kept), q, k, v)
        return result, pull_back(cotangent)

    return both


def inputs_for(queries=70, keys=100, widths=(8, 8), heads=(2, 2), dtype=np.float32, seed=0):
    numbers = np.random.default_rng(seed)
    shapes = [(heads[0], queries, widths[0]), (heads[1], keys, widths[0]), (heads[1], keys, widths[1])]
    q, k, v, cotangent = (
        numbers.standard_normal((2, *shape)).astype(dtype)
        for shape in (*shapes, (heads[0], queries, widths[1]))
    )
    kept = np.arange(keys) < numbers.integers(1, keys + 1, (2, 1, 1, 1))
    return [q, k, v, kept, cotangent]


class Calling(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, *inputs):
        return self.function(*inputs)


def compiled(function, inputs):
    return compile_only(Calling(function), list(map(Tensor, inputs)))[0]


def attention_kernels(step):
    return [call for call in step.program.calls if "pv_matmul" in call.name]


def check(step, inputs, target=None, threads=1, tolerance=1e-4):
    graph = step.captured.graph
    state = [np.full(value.shape, 7, value.dtype) for value in graph.state]
    expected = evaluate(graph, [*inputs, *state])
    found = CpuExecutable(step.program, None, target, threads=threads, task_cost=0).run(inputs, state)
    for result, wanted in zip(found, expected, strict=False):
        np.testing.assert_allclose(result.astype(float), wanted.astype(float), tolerance, tolerance)


@pytest.mark.parametrize("seed", range(CASES))
def test_results_and_gradients_at_random_sizes(seed):
    draw = random.Random(seed)
    dtype = draw.choice([np.float32] * 4 + [np.float64, np.float16])
    inputs = inputs_for(
        draw.choice([16, 33, 64, 97, 130]),
        draw.choice([64, 65, 100, 131, 270]),
        draw.choices([1, 5, 16, 33, 64], k=2),
        draw.choice([(1, 1), (2, 2), (3, 1)]),
        dtype,
        seed,
    )
    mask = list(MASKS)[seed % len(MASKS)]
    function = attention(draw.choice(list(SCORES)), mask, draw.choice([0, 0, 0.3]))
    step = compiled(with_gradients(function), inputs)
    kernels = [AttentionGenerator(KernelFrame(call.kernel), AVX2) for call in attention_kernels(step)]
    assert len(kernels) == 2
    if dtype != np.float16:
        assert [kernel.masked.may_exist for kernel in kernels] == [mask != "none"] * 2
    tolerance = {np.float16: 3e-2, np.float32: 1e-4, np.float64: 1e-11}[dtype]
    check(step, inputs, [AVX512, AVX2, NEON][seed % 3], draw.choice([1, 3]), tolerance)


@pytest.mark.parametrize("mask", ["numpy", "padding", "both"])
def test_skipping_hides_no_nan_or_infinity(mask):
    clean = inputs_for(100, 100)
    step = compiled(with_gradients(attention("multiply", mask)), clean)
    for place, row, number in [
        (0, 3, np.nan),
        (1, 99, np.nan),
        (1, 99, np.inf),
        (2, 99, np.inf),
        (4, 0, np.nan),
    ]:
        inputs = [array.copy() for array in clean]
        inputs[place][0, 0, row, 1] = number
        check(step, inputs)
    for kept in (np.zeros(100, bool), np.arange(100) >= 40):  # rows that are masked all along
        check(step, [*clean[:3], np.tile(kept, (2, 1, 1, 1)), clean[4]], tolerance=3e-3)


def test_blocks_are_skipped_though_rows_may_see_nothing():
    inputs = inputs_for(100, 100)
    inputs[3] = ~inputs[3]  # padding on the left

    def function(q, k, v, kept):
        return ops.scaled_dot_product_attention(q, k, v, kept, is_causal=True)

    step = compiled(with_gradients(function), inputs)
    kernels = [AttentionGenerator(KernelFrame(call.kernel), AVX2) for call in attention_kernels(step)]
    assert [kernel.masked.may_exist for kernel in kernels] == [True, True]
    check(step, inputs)


def test_a_score_may_outweigh_a_finite_mask():
    q, k, v, kept, _ = inputs_for()
    q[..., 0], k[..., 99, 0], kept[..., 10:] = 300, 300, False
    step = compiled(attention("multiply", "padding"), [q, k, v, kept])
    (result,) = CpuExecutable(step.program, None).run([q, k, v, kept], [])
    np.testing.assert_allclose(result, np.broadcast_to(v[..., 99:, :], result.shape), 1e-6)


def with_heads_last(q, k, v):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    return ops.einsum("bkqh,bkhd->bdqh", ops.softmax(ops.einsum("bqhd,bkhd->bkqh", q, k), 1), v)


def in_mixed_precision(q, k, v):
    q, k, v = (x.astype(autopar.bfloat16) for x in (q / 3, k, v))
    scores = ops.BatchMatMul(transpose_b=True)(q, k).astype(autopar.float32)
    return (nn.Softmax()(MASKS["tril"](scores, None)).astype(v.dtype) @ v).astype(autopar.float32)


def masked_by_multiplying(q, k, v):
    scores = SCORES["divide"](q, k)
    kept = Tensor(lower_triangle(scores), scores.dtype)
    return ops.softmax(scores * kept - 1e4 * (1 - kept)) @ v


FORMS = {
    "heads last": with_heads_last,
    "mixed precision": in_mixed_precision,
    "multiplied mask": masked_by_multiplying,
    "one matrix in all roles": lambda q, k, v: ops.softmax(q[0, 0] @ q[0, 0].T / 8) @ q[0, 0],
    "keys stored transposed": lambda q, k, v: ops.softmax(q @ k.reshape(2, 2, 64, 64) / 8) @ v,
    "two terms, two results": lambda q, k, v: (w := ops.softmax((q @ k + v @ q) / 9)) @ v + w @ k,
}


@pytest.mark.parametrize("form", FORMS)
def test_other_ways_to_write_it(form):
    inputs = inputs_for(64, 64, (64, 64))[:3]  # so that every tensor has the shape of the scores
    step = compiled(
        autopar.value_and_grad(lambda *x: ops.tanh(FORMS[form](*x)).mean() * 99, (0, 1, 2)), inputs
    )
    assert len(attention_kernels(step)) >= 2
    check(step, inputs, tolerance=2e-3 if form == "mixed precision" else 1e-5)


def test_any_plan_gives_the_same():
    inputs = inputs_for(17, 64, heads=(3, 1), dtype=np.float64)
    graph = compiled(with_gradients(attention("divide", "where", 0.3)), inputs).captured.graph
    operands = [*inputs, *(np.full(value.shape, 7, value.dtype) for value in graph.state)]
    chance, expected = random.Random(0), evaluate(graph, operands)
    for task in range(4):
        assert_computes(random_plan(simplify(graph), chance, task), operands, expected)


def test_a_rank_may_have_a_single_query():
    inputs = inputs_for(16, 64)
    graph = simplify(compiled(with_gradients(attention("divide", "padding")), inputs).captured.graph)
    for node in (node for node in graph.nodes if node.primitive.name == "fused_scores"):
        arrays = [
            np.random.default_rng(0).random([1 if size == 16 else size for size in x.shape]).astype(x.dtype)
            for x in node.inputs
        ]
        piece = trace(lambda *values: bind(node.primitive, values), [constant(x).type for x in arrays])  # noqa: B023
        for found, wanted in zip(
            CpuExecutable(lower(piece), None).run(arrays, []), evaluate(piece, arrays), strict=True
        ):
            np.testing.assert_allclose(found, wanted, 1e-3, 1e-3)


def test_layers_are_recognized():
    layer = nn.MultiheadAttention(32, 2, dropout=0.1, batch_first=True).set_train()
    x, padding = np.ones((2, 64, 32), np.float32), np.zeros((2, 64), bool)
    gradient = autopar.grad(lambda x, padding: ops.square(layer(x, x, x, padding)[0]).sum())
    assert len(attention_kernels(compiled(gradient, [x, padding]))) == 2


def test_a_long_chain_before_a_softmax_is_left_alone():
    def function(q, k, v):
        scores = SCORES["divide"](q, k)
        for _ in range(1100):
            scores = -scores
        return ops.softmax(scores) @ v

    assert not attention_kernels(compiled(function, inputs_for()[:3]))


def test_second_derivatives():
    function = attention("divide", "where")

    def curvature(q, k, v, kept):
        slope = autopar.grad(lambda q, k: ops.square(function(q, k, v, kept)).sum(), 0)
        return autopar.grad(lambda q, k: ops.square(slope(q, k)).sum(), (0, 1))(q, k)

    inputs = inputs_for(dtype=np.float64)[:4]
    check(compiled(curvature, inputs), inputs, tolerance=1e-9)


def test_memory_is_linear_in_the_length():
    def arena(length):
        x = Tensor(shape=(2, 4, length, 64), dtype=autopar.float32)
        function = functools.partial(ops.scaled_dot_product_attention, dropout_p=0.1, is_causal=True)
        gradient = autopar.grad(lambda q, k, v: ops.square(function(q, k, v)).sum(), (0, 1, 2))
        return compile_only(Calling(gradient), [x, x, x])[0].program.arena_bytes

    assert arena(8192) <= 8.1 * arena(1024)


@pytest.mark.parametrize("shared", [1, 2])
def test_results_are_written_in_the_order_of_their_consumers(shared):
    def function(*rows):
        heads = (x.reshape(2, 64, 2, -1, 8).transpose(0, 2, 3, 1, 4) for x in map(ops.tanh, rows))
        return ops.square(ops.scaled_dot_product_attention(*heads).transpose(0, 3, 1, 2, 4).reshape(128, -1))

    inputs = [np.ones((2, 64, width), np.float32) for width in (16 * shared, 16, 16)]
    step = compiled(autopar.grad(function, (0, 1, 2)), inputs)
    assert not [call for call in step.program.calls if "copy" in call.name]


def test_weights_that_are_returned_are_kept():
    def function(q, k, v, kept):
        weights = ops.softmax(MASKS["where"](SCORES["divide"](q, k), kept))
        return weights @ v, weights

    inputs = inputs_for()[:4]
    check(compiled(function, inputs), inputs)


def test_a_pin_that_splits_the_keys_is_honoured():
    autopar.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=2, full_batch=True)
    mix = ops.BatchMatMul().shard(((1, 1, 1, 2), (1, 1, 2, 1)))
    step = compiled(lambda q, k, v: mix(ops.softmax(SCORES["divide"](q, k)), v), inputs_for()[:3])
    assert any("matmul over 50" in call.name for call in step.program.calls)


def test_raw_scores_may_have_a_product_of_their_own():
    def function(q, k, v, kept):
        scores = SCORES["divide"](q, k)
        return ops.softmax(scores) @ ops.tanh(scores @ v)

    inputs = inputs_for(64, 64)[:4]
    check(compiled(function, inputs), inputs)


def test_heads_that_share_keys_round_their_gradient_once():
    inputs = inputs_for(16, 64, heads=(64, 1), dtype=np.float16)
    step = compiled(with_gradients(attention("multiply", "none")), inputs)
    assert len(attention_kernels(step)) == 2
    q, *_, cotangent = inputs
    q[...], cotangent[...] = 0, 1 + 2**-8  # Each weight is 1/64, so each head adds a quarter of this.
    *_, d_values = CpuExecutable(step.program, None).run(inputs, [])
    np.testing.assert_array_equal(d_values, 16 * (1 + 2**-8))


def test_a_block_that_is_run_again_finds_its_operands_unchanged():
    """A query that sees no key makes its block run twice. Its segment id is as wide as its log-sum-exp."""
    x = np.random.default_rng(0).normal(size=(1, 128, 4)).astype(np.float32)
    ids = np.where(np.arange(128) == 70, 1, 0).astype(np.int32)[None]

    def attend(x, ids):
        segments = ids + 1, ops.ones_like(ids)
        return ops.scaled_dot_product_attention(x, x, x, is_causal=True, segment_ids=segments)

    found, wanted = (function(Tensor(x), Tensor(ids)).asnumpy() for function in (autopar.jit(attend), attend))
    np.testing.assert_allclose(found, wanted, atol=1e-5)
