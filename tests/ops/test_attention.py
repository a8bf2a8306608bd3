"""The Attention primitive, through its op, against attention written out in PyTorch in float64."""

import math
import random

import numpy as np
import pytest

import autopar
from autopar import Tensor, nn, ops
from autopar.common.api import compile_only
from autopar.engine.ir.builder import bind, evaluate
from autopar.engine.ir.primitives.attention import Attention
from autopar.engine.ir.primitives.attention_body import CAUSAL, Band
from autopar.engine.passes.simplify import simplify
from autopar.ops._base import lift
from tests.engine.lockstep import assert_computes
from tests.engine.random_plans import random_plan

torch = pytest.importorskip("torch")

QUERIES, KEYS = 50, 70
_numbers = np.random.default_rng(0)
PADDING = np.arange(KEYS) >= np.array([0, 9]).reshape(2, 1, 1, 1)
SEGMENTS = np.sort(_numbers.integers(0, 3, (2, QUERIES))), np.sort(_numbers.integers(1, 4, (2, KEYS)))
ABSORBING = np.where(PADDING & (np.arange(QUERIES)[:, None] > 4), 0, -1e30)

CASES = {
    "plain": {},
    "causal": {"is_causal": True},
    "grouped": {"is_causal": True, "shared": 2},
    "one head of keys": {"shared": 1, "attn_mask": _numbers.random((4, QUERIES, KEYS)) < 0.5},
    "window": {"window": 9, "scale": 0.7},
    "causal window": {"window": 9, "is_causal": True, "shared": 2},
    "padded on the left": {"attn_mask": PADDING, "is_causal": True},
    "segments": {"segment_ids": SEGMENTS, "shared": 2},
    "additive": {"attn_mask": np.where(PADDING, _numbers.random(KEYS), -np.inf), "is_causal": True},
    "absorbing": {"attn_mask": ABSORBING},
    "learnt for each key": {"bias": (4, 1, KEYS), "is_causal": True, "shared": 2},
    "learnt for each pair": {"bias": (QUERIES, KEYS)},
    "learnt for each score": {"bias": (2, 4, QUERIES, KEYS), "is_causal": True},
    "capped": {"softcap": 0.8, "bias": (4, 1, KEYS), "window": 9, "is_causal": True, "shared": 2},
    "narrow values": {"width": 3, "is_causal": True, "scale": -0.2},
}


class Calling(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, *inputs):
        return self.function(*inputs)


def arrays_for(shared=4, width=8, bias=None, **_):
    shapes = [(2, 4, QUERIES, width), (2, 4, QUERIES, 8), (2, shared, KEYS, 8), (2, shared, KEYS, width)]
    numbers = np.random.default_rng(1)
    return [numbers.standard_normal(shape) for shape in (*shapes, *[bias] * bool(bias))]


def written_out(
    q,
    k,
    v,
    attn_mask=None,
    is_causal=False,
    scale=8**-0.5,
    window=math.inf,
    segment_ids=None,
    softcap=None,
    **_,
):
    k, v = (x.repeat_interleave(4 // x.shape[1], 1) for x in (k, v))
    scores, distance = q @ k.mT * scale, torch.arange(QUERIES)[:, None] - torch.arange(KEYS)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    visible = (distance.abs() < window) & ((distance >= 0) | (not is_causal))
    if segment_ids:
        visible = visible & torch.tensor(segment_ids[0][:, None, :, None] == segment_ids[1][:, None, None])
    if attn_mask is not None:
        mask = torch.as_tensor(attn_mask)
        visible = visible & (mask if mask.dtype is torch.bool else mask > -math.inf)
        scores = scores if mask.dtype is torch.bool else scores + mask
    sees = visible.any(-1, True)
    scores = scores.where(visible, -math.inf).where(sees, 0)
    return scores.softmax(-1) * sees @ v, scores.logsumexp(-1, True).where(sees, -math.inf)


def expected(case, arrays):
    d_out, *operands = (torch.tensor(np.float64(x), requires_grad=True) for x in arrays)
    out, _ = written_out(*operands, **case)
    return [x.detach().numpy() for x in (out, *torch.autograd.grad(out, operands, d_out))]


def with_gradients(case, **more):
    def tensors(x):
        if isinstance(x, np.ndarray):
            return Tensor(x, autopar.float32 if x.dtype == float else None)
        return tuple(map(tensors, x)) if isinstance(x, tuple) else x

    settings = {name: tensors(x) for name, x in case.items() if name not in ("shared", "width", "bias")}

    def attend(*operands):
        return ops.scaled_dot_product_attention(*operands, enable_gqa=True, **settings, **more)

    def both(d_out, *operands):
        out, pull_back = autopar.vjp(attend, *operands)
        return out, *pull_back(d_out)

    return both


def assert_close(found, wanted, tolerance):
    for mine, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(mine.astype(autopar.float64).asnumpy(), other, tolerance, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, backend):
    arrays = [x.astype(np.float32) for x in arrays_for(**CASES[name])]
    function, wanted = with_gradients(CASES[name]), expected(CASES[name], arrays)
    for run in (function, autopar.jit(function)):
        assert_close(run(*map(Tensor, arrays)), wanted, 2e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 4e-2), ("float16", 4e-3), ("float64", 1e-12)])
@pytest.mark.parametrize("name", ["grouped", "learnt for each key"])
def test_other_dtypes(name, dtype, tolerance, backend):
    tensors = [Tensor(x, getattr(autopar, dtype)) for x in arrays_for(**CASES[name])]
    found = autopar.jit(with_gradients(CASES[name]))(*tensors)
    assert {x.dtype for x in found} == {getattr(autopar, dtype)}
    assert_close(
        found, expected(CASES[name], [x.astype(autopar.float64).asnumpy() for x in tensors]), tolerance
    )


def test_dropout_is_that_of_the_weights(backend):
    d_out, *operands = (Tensor(x, autopar.float32) for x in arrays_for())
    autopar.set_seed(3)
    out, pull_back = autopar.vjp(
        lambda q, k, v: ops.dropout(ops.softmax(q @ k.swapaxes(2, 3)), 0.3) @ v, *operands
    )
    wanted = [x.asnumpy() for x in (out, *pull_back(d_out))]
    autopar.set_seed(3)
    assert_close(autopar.jit(with_gradients({}, dropout_p=0.3, scale=1))(d_out, *operands), wanted, 5e-5)


def test_the_log_sum_exp_and_its_cotangent(backend):
    d_out, *arrays = arrays_for()
    theirs = [torch.tensor(x, requires_grad=True) for x in arrays]
    results = written_out(*theirs, PADDING, True)
    gradients = torch.autograd.grad(results, theirs, (torch.tensor(d_out), torch.tensor(d_out[..., :1])))

    def function(d_out, *operands):
        primitive = Attention(8**-0.5, CAUSAL, ("mask",))
        results, pull_back = autopar.vjp(lambda *x: lift(bind, primitive, [*x, Tensor(PADDING)]), *operands)
        return *results, *pull_back((d_out, d_out[..., :1]))

    found = autopar.jit(function)(*map(Tensor, (d_out, *arrays)))
    assert np.isneginf(found[1].asnumpy()[1, :, :9]).all()
    assert_close(found, [x.detach() for x in (*results, *gradients)], 1e-11)


@pytest.mark.parametrize("name", ["padded on the left", "learnt for each key"])
def test_second_derivatives(name):
    case, arrays = CASES[name], arrays_for(**CASES[name])
    theirs = [torch.tensor(x, requires_grad=True) for x in arrays]
    slopes = torch.autograd.grad(
        written_out(*theirs[1:], **case)[0], theirs[1:], theirs[0], create_graph=True
    )
    wanted = torch.autograd.grad(sum(x.square().sum() for x in slopes), theirs)

    def size(*inputs):
        return sum(ops.square(x).sum() for x in with_gradients(case)(*inputs)[1:])

    assert_close(
        autopar.jit(autopar.grad(size, tuple(range(len(arrays)))))(*map(Tensor, arrays)), wanted, 1e-10
    )


@pytest.mark.parametrize("name", ["causal window", "segments", "learnt for each key"])
def test_any_plan_gives_the_same(name):
    arrays = arrays_for(**CASES[name])
    function = with_gradients(CASES[name], dropout_p=0.2)
    graph = compile_only(Calling(function), list(map(Tensor, arrays)))[0].captured.graph
    operands = [*arrays, *(np.full(value.shape, 7, value.dtype) for value in graph.state)]
    chance, wanted = random.Random(0), evaluate(graph, operands)
    for task in range(2):
        assert_computes(random_plan(simplify(graph), chance, task), operands, wanted)


@pytest.mark.parametrize("band", [CAUSAL, Band(-3, 0), Band(-5, 5), Band(2, None)])
def test_the_visible_share_counts_the_mask(band):
    distance = np.arange(30) - np.arange(24)[:, None]
    visible = (distance >= (-99 if band.low is None else band.low)) & (
        distance <= (99 if band.high is None else band.high)
    )
    for slices in (1, 3):
        assert band.busiest_share(24, 30, slices) == pytest.approx(visible.reshape(slices, -1).mean(1).max())


@pytest.mark.parametrize(
    ("keys", "settings", "message"),
    [
        ((2, 3, 6, 8), {"enable_gqa": True}, "divides the queries' 4"),
        ((2, 2, 6, 8), {}, "can't be broadcast"),
        ((2, 4, 6, 7), {}, "equally wide"),
        ((2, 4, 6, 8), {"window": 0}, "'window' should be at least 1"),
        ((2, 4, 6, 8), {"segment_ids": Tensor(np.zeros((2, 5), int))}, r"should be \[batch, 6\]"),
        ((2, 4, 6, 8), {"attn_mask": Tensor(np.ones((5, 5), bool))}, "can't be broadcast"),
    ],
)
def test_bad_arguments_name_the_line(keys, settings, message):
    with pytest.raises(ValueError, match=f"test_attention.py.*{message}"):
        ops.scaled_dot_product_attention(ops.ones((2, 4, 5, 8)), ops.ones(keys), ops.ones(keys), **settings)
