"""What attention written by hand becomes. The oracle is the graph as it was written."""

import math

import numpy as np
import pytest

import autopar
from autopar import Tensor, nn, ops
from autopar.common.api import compile_only
from autopar.engine.ir.builder import evaluate
from tests.engine.backend.cpu.codegen.test_flash_attention import Calling, check, compiled

LENGTH = 64
POSITIONS = np.arange(LENGTH)
DISTANCE = POSITIONS[:, None] - POSITIONS
DECLARED, GATHERED = {"attention", "attention_grad"}, {"fused_scores"}


def causal():
    return ops.arange(LENGTH)[:, None] >= ops.arange(LENGTH)


def product(q, k):
    return q @ k.swapaxes(-1, -2)


def stopped(scores):
    return scores * 0.25 + ops.stop_gradient(scores) * 0.25


FORMS = {
    "causal": (lambda s, b: ops.where(causal(), s / 3, -math.inf), DECLARED),
    "scaled after the mask": (lambda s, b: ops.where(causal(), s, -math.inf) * 0.3, DECLARED),
    "filled": (lambda s, b: s.masked_fill(ops.tril(ops.ones((LENGTH, LENGTH))) == 0, -1e9), DECLARED),
    "window": (lambda s, b: ops.where(Tensor(abs(DISTANCE + 1) < 5), s, -math.inf), DECLARED),
    "a mask with a hole": (
        lambda s, b: ops.where(Tensor((DISTANCE >= 0) & (DISTANCE != 9)), s, -1e9),
        GATHERED,
    ),
    "rows without keys": (lambda s, b: ops.where(Tensor(DISTANCE > 3), s, -1e9), GATHERED),
    "a fill that weighs": (lambda s, b: ops.where(causal(), s, -2), GATHERED),
    "padding": (lambda s, b: s * 0.3 + ops.stop_gradient(b), DECLARED),
    "filled, and padded on the left": (
        lambda s, b: ops.where(causal(), s, -1e9) + Tensor(np.where(POSITIONS < 3, -np.inf, 0), s.dtype),
        GATHERED,
    ),
    "a scaled bias": (lambda s, b: (s + ops.stop_gradient(b)) * 0.3, GATHERED),
    "a stopped gradient": (lambda s, b: stopped(s), GATHERED),
    "a learnt bias": (lambda s, b: ops.where(causal(), s + b, -math.inf), GATHERED),
    "a learnt scale": (lambda s, b: s * b[..., :1], GATHERED),
}


def kinds(step):
    return {node.primitive.name for node in step.graph.nodes} & {
        *DECLARED,
        *GATHERED,
        "softmax",
        "masked_softmax",
    }


def with_gradients(attend):
    return autopar.value_and_grad(lambda *x: ops.tanh(attend(*x)).mean() * 99, (0, 1, 2, 3))


def arrays():
    shapes = (2, 3, LENGTH, 8), (2, 1, LENGTH, 8), (2, 1, LENGTH, 4), (3, 1, LENGTH)
    return [
        np.random.default_rng(seed).standard_normal(shape, np.float32) for seed, shape in enumerate(shapes)
    ]


@pytest.mark.parametrize("form", FORMS)
def test_what_a_form_becomes(form):
    change, wanted = FORMS[form]
    inputs = arrays()
    step = compiled(with_gradients(lambda q, k, v, b: ops.softmax(change(product(q, k), b)) @ v), inputs)
    assert kinds(step) == wanted
    if "learnt" in form:
        check(step, inputs, threads=3)
    for found, expected in zip(
        evaluate(step.graph, inputs), evaluate(step.captured.graph, inputs), strict=True
    ):
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_is_declared_unless_its_weights_are_read(need_weights):
    layer = nn.MultiheadAttention(16, 2, batch_first=True, dtype=autopar.bfloat16)

    def loss(x, padding):
        x = x.astype(autopar.bfloat16)
        return ops.square(layer(x, x, x, padding, need_weights)[0]).sum()

    assert (
        kinds(compiled(autopar.grad(loss), [np.ones((2, 64, 16), np.float32), np.zeros((2, 64), bool)]))
        == DECLARED
    )


def long_step(change=lambda s, b: s, first=None, second=None):
    autopar.set_auto_parallel_context(parallel_mode="auto_parallel", device_num=2, full_batch=True)
    score, mix = ops.BatchMatMul(transpose_b=True).shard(first), ops.BatchMatMul().shard(second)
    x, bias = (Tensor(shape=shape, dtype=autopar.float32) for shape in [(1, 8, 8192, 16), (8, 1, 8192)])
    function = with_gradients(lambda q, k, v, b: mix(ops.softmax(change(score(q, k), b)), v))
    return compile_only(Calling(function), [x, x, x, bias])[0]


BY_HEAD, BY_QUERY = ((1, 2, 1, 1),) * 2, ((1, 1, 2, 1), (1, 1, 1, 1))


@pytest.mark.parametrize(
    ("settings", "loops"),
    [
        ({"first": BY_HEAD}, "1x4x8192x8192"),
        ({"second": BY_QUERY}, "1x8x4096x8192"),
        ({"first": BY_QUERY, "second": BY_QUERY, "change": lambda s, b: s + b}, "1x8x4096x8192"),
    ],
)
def test_pins_and_learnt_biases_store_no_scores(settings, loops):
    program = long_step(**settings).program
    assert program.arena_bytes < 32 << 20
    assert next(call.name for call in program.calls if "pv_matmul" in call.name).startswith(
        f"kernel[{loops}:"
    )


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"first": BY_HEAD, "second": BY_QUERY}, "different ways"),
        (
            {"change": lambda s, b: (s.reshape(8, -1) * 2).reshape(s.shape)},
            "not recognized",
        ),
    ],
)
def test_stored_scores_are_warned_of_once(settings, reason):
    with pytest.warns(UserWarning, match=f"2.0 GiB.*({reason})") as caught:
        long_step(**settings)
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_a_classifier_is_not_warned_of():
    x, table = (Tensor(shape=shape, dtype=autopar.float32) for shape in [(4096, 16), (16, 8192)])
    loss = autopar.value_and_grad(lambda x, table: ops.log(ops.softmax(x @ table))[:, 0].sum(), (0, 1))
    assert kinds(compile_only(Calling(loss), [x, table])[0]) == {"softmax"}
