"""Attention on the PyTorch back end: which kernels run it, and in how much memory."""

import math

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import autopar
from autopar import Tensor, ops
from autopar.common.api import compile_only
from autopar.engine.backend.torch import attention, attention_kernels, query_blocks
from autopar.engine.ir.builder import evaluate
from tests.backends import EXHAUSTIVE, run_in_torch
from tests.ops.test_attention import CASES, Calling, arrays_for, expected, with_gradients

KINDS = ["torch", "inductor"] if EXHAUSTIVE else ["torch"]


def graph_of(function, inputs):
    return compile_only(Calling(function), inputs)[0].graph


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(query_blocks, "MOST_SCORES", 1)
    monkeypatch.setattr(query_blocks, "_FEWEST_QUERIES", 16)
    attention._by_kernel.cache_clear()
    yield
    attention._by_kernel.cache_clear()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["grouped", "segments", "learnt for each key", "learnt for each pair"])
def test_kernels_and_blocks_of_queries(name, kind, small_blocks):
    arrays = [x.astype(np.float32) for x in arrays_for(**CASES[name])]
    found = run_in_torch(graph_of(with_gradients(CASES[name]), list(map(Tensor, arrays))), arrays, kind=kind)
    for mine, other in zip(found, expected(CASES[name], arrays), strict=True):
        np.testing.assert_allclose(mine, other, 2e-5, 2e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_operands_whose_rows_are_not_dense(kind):
    def function(q, k, v):
        return ops.scaled_dot_product_attention(
            q[..., ::2], k.swapaxes(2, 3), v.broadcast_to((2, 3, 8, 8))
        ).sum()

    arrays = [
        np.random.default_rng(0).standard_normal((2, 3, *x), np.float32) for x in [(5, 16), (8, 8), (1, 8)]
    ]
    graph = graph_of(autopar.value_and_grad(function, (0, 1, 2)), list(map(Tensor, arrays)))
    for mine, other in zip(run_in_torch(graph, arrays, kind=kind), evaluate(graph, arrays), strict=True):
        np.testing.assert_allclose(mine, other, 1e-5, 1e-5)


class Largest(TorchDispatchMode):
    """Records the ops that run, and the most elements of any result."""

    def __init__(self):
        super().__init__()
        self.size, self.names = 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.add(function.overloadpacket.__name__)
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def by_hand(q, k, v):
    visible = ops.arange(256)[:, None] >= ops.arange(256)
    return ops.softmax(ops.where(visible, q @ k.swapaxes(2, 3), -math.inf)) @ v


@pytest.mark.parametrize(
    ("attend", "op"),
    [
        (by_hand, "_scaled_dot_product_flash_attention_for_cpu_backward"),
        (
            lambda *x: ops.scaled_dot_product_attention(*x, x[0][:, :1, None, :, 0] > 0, 0, True),
            "_scaled_dot_product_flash_attention_for_cpu_backward",
        ),
        (lambda *x: ops.scaled_dot_product_attention(*x, window=9), "query_blocks"),
        (lambda q, k, v: ops.softmax(ops.tanh(q @ k.swapaxes(2, 3))) @ v, "query_blocks"),
    ],
)
def test_no_tensor_has_the_size_of_the_scores(attend, op, small_blocks):
    arrays = [np.ones((1, 2, 256, 8), np.float32)] * 3
    function = autopar.value_and_grad(lambda *x: attend(*x).sum(), (0, 1, 2))
    graph = graph_of(function, list(map(Tensor, arrays)))
    with Largest() as seen:
        run_in_torch(graph, arrays)
    assert op in seen.names and seen.size < 256 * 256 / 4
    assert attention.most_scores_bytes(graph, torch.device("cpu")) <= 4 * (2 * 16 * 256 * 4)


@pytest.mark.parametrize(
    ("forward", "backward", "has_mask"),
    [("cudnn", "flash", False), ("flash", "flash", False), ("efficient", "efficient", True)],
)
def test_the_cuda_kernels_on_fake_tensors(forward, backward, has_mask):
    """PyTorch's own shape rules check the calls. The rows of `q` start at an odd element, and are copied."""

    def step(q, k, v, mask):
        q, mask = q.narrow(3, 1, 16), [mask] * has_mask
        out, lse = attention_kernels.forward(forward, 0.25, True, q, k, v, *mask)
        return out, lse, *attention_kernels.backward(backward, 0.25, True, q, k, v, out, lse, out, *mask)

    with FakeTensorMode():
        shapes = (2, 4, 50, 24), (2, 2, 50, 16), (2, 2, 50, 16), (2, 1, 1, 50)
        traced = make_fx(step)(*(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes))
    results = [node.meta["val"] for node in traced.graph.output_node().args[0]]
    assert [x.shape for x in results] == [(2, 4, 50, 16), (2, 4, 50), (2, 4, 50, 16), *shapes[1:3]]
    assert results[1].dtype is torch.float32
    calls = [node for node in traced.graph.nodes if "attention" in str(node.target)]
    assert forward in str(calls[0].target) and len(calls) == 2
    for tensor in (x.meta["val"] for call in calls for x in call.all_input_nodes if x.meta["val"].ndim == 4):
        assert tensor.stride(3) == 1 and not any(
            x % 8 for x in (*tensor.stride()[:3], tensor.storage_offset())
        )
    lse = next(x.meta["val"] for x in calls[1].all_input_nodes if x.meta["val"].ndim == 3)
    assert lse.is_contiguous() and lse.shape[2] == (64 if backward == "efficient" else 50)


@pytest.mark.parametrize(
    ("offered", "wanted"),
    [
        ("cudnn flash efficient", ["cudnn", "flash"]),
        ("cudnn efficient", ["cudnn", "efficient"]),
        ("", [None] * 2),
    ],
)
def test_no_backward_pass_runs_on_cudnn(offered, wanted, monkeypatch):
    """It isn't deterministic, so replicas would drift apart."""
    for name in ("cudnn", "flash", "efficient"):
        monkeypatch.setattr(
            torch.backends.cuda, f"can_use_{name}_attention", lambda _, name=name: name in offered
        )
    x = graph_of(lambda x: x, [Tensor(shape=(2, 4, 50, 16), dtype=autopar.bfloat16)]).inputs[0].type
    assert [
        attention_kernels.choose(torch.device("cuda"), [x] * 3, True, back) for back in (False, True)
    ] == wanted
