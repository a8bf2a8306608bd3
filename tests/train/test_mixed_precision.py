"""16-bit products with float32 weights and sums, by a model's dtype and by casts."""

import functools

import numpy as np
import pytest

import autopar
from autopar import Tensor, amp, bfloat16, context, float16, float32, nn, ops
from autopar.common.api import compile_only
from autopar.engine.ir.primitives.collective import AllGather, AllReduce, ReduceScatter
from autopar.engine.ir.primitives.contraction import Contract
from autopar.engine.ir.tags import Phase
from autopar.engine.spmd.partition import partition
from autopar.models import GPT, ResNet, add_lora

SIZES = {"vocabulary": 32, "context": 8, "layers": 1, "width": 16, "heads": 2, "tie_embeddings": True}
IDS = np.random.default_rng(0).integers(0, 32, (4, 9))
RATE = 5e-4
"""Below half of bfloat16's last place for most weights of the matrices."""


def training(model):
    def loss(logits, labels):
        return ops.cross_entropy(logits.astype(float32).reshape(-1, 32), labels.reshape(-1))

    return nn.TrainOneStepCell(nn.WithLossCell(model, loss), nn.AdamW(model.trainable_params(), RATE))


@functools.cache
def losses_under_autocast():
    import torch
    from torch.nn import functional as F

    autopar.set_seed(0)
    weights = {
        name: torch.tensor(weight.asnumpy().astype(np.float32), requires_grad=True)
        for name, weight in GPT(**SIZES, dtype=bfloat16).parameters_dict().items()
    }
    optimizer, ids = torch.optim.AdamW(weights.values(), RATE), torch.tensor(IDS)

    def dense(name, x):
        return F.linear(x, weights[f"blocks.0.{name}.weight"], weights[f"blocks.0.{name}.bias"])

    def norm(name, x):
        return F.layer_norm(x, (16,), weights[f"{name}.gamma"], weights[f"{name}.beta"])

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            table = weights["tokens.embedding_table"]
            x = table[ids[:, :-1]] + weights["positions.embedding_table"]
            parts = [
                dense(f"attention.{part}", norm("blocks.0.attention_norm", x))
                for part in ("query", "key", "value")
            ]
            mixed = F.scaled_dot_product_attention(
                *(y.view(4, 8, 2, 8).transpose(1, 2) for y in parts), is_causal=True
            )
            x = x + dense("attention.output", mixed.transpose(1, 2).flatten(2))
            x = x + dense(
                "project", F.gelu(dense("expand", norm("blocks.0.mlp_norm", x)), approximate="tanh")
            )
            loss = F.cross_entropy(F.linear(norm("norm", x), table).flatten(0, 1), ids[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return [step() for _ in range(20)]


def test_losses_follow_pytorchs_autocast(backend):
    step, expected = training(GPT(**SIZES, dtype=bfloat16)), losses_under_autocast()
    found = [float(step(IDS[:, :-1], IDS[:, 1:])) for _ in expected]
    assert expected[0] - expected[-1] > 0.25
    np.testing.assert_allclose(found, expected, atol=0.01)


LAYERS = {
    "dense": (lambda dtype: nn.Dense(2, 2, dtype=dtype), np.ones((2049, 2), np.float32)),
    "convolution": (
        lambda dtype: nn.Conv2d(1, 1, 1, has_bias=True, dtype=dtype),
        np.ones((3, 1, 683, 1), np.float32),
    ),
    "embedding": (lambda dtype: nn.Embedding(1, 2, dtype=dtype), np.zeros(2049, np.int32)),
    "norm": (lambda dtype: nn.RMSNorm(2, dtype=dtype), np.ones((2049, 2), np.float32)),
}


@pytest.mark.parametrize(("stored", "half"), [(float32, bfloat16), (float16, float16)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_trained_weights_gradient_is_never_rounded(mode, name, stored, half):
    """Neither 16-bit dtype holds 2049."""
    make, x = LAYERS[name]
    layer = make(stored).to_float(half)
    for gradient in autopar.grad(layer, None, nn.SGD(layer.trainable_params()).parameters)(x):
        assert gradient.dtype is float32 and (gradient.asnumpy() == 2049).all()


@pytest.mark.parametrize("by_cast", [False, True])
@pytest.mark.parametrize(("strategy", "micro_batches"), [("zero1", 2), ("zero3", 1)])
def test_zero_gathers_16_bits_and_reduces_32(strategy, micro_batches, by_cast):
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel",
        device_num=2,
        full_batch=True,
        strategy=strategy,
        grad_accumulation_step=micro_batches,
    )
    layers = [nn.Dense(256, 256, has_bias=False, dtype=float32 if by_cast else bfloat16) for _ in range(2)]
    net = amp.auto_mixed_precision(nn.SequentialCell(nn.RMSNorm(256), *layers), "O3", bfloat16)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.Adam(net.trainable_params()))
    x = Tensor(shape=(8, 256), dtype=float32)
    graph = partition(compile_only(step, [x, x])[0].stage_plan, 0)

    def nodes(kind):
        return [
            node
            for node in graph.nodes
            if isinstance(node.primitive, kind) and node.inputs[0].type.size > 256
        ]

    def dtypes(kind):
        return {node.inputs[0].dtype.name for node in nodes(kind)}

    assert dtypes(AllGather) == dtypes(Contract) == {"bfloat16"}
    assert dtypes(AllReduce | ReduceScatter) == {"float32"}
    assert {value.type.size for value in graph.state if value.dtype.name == "float32"} == {1, 128, 256 * 128}
    assert strategy == "zero3" or all(node.tags.phase is not Phase.LOOP for node in nodes(AllGather))


def test_frozen_weights_stay_16_bit_and_have_no_masters():
    model = add_lora(GPT(**SIZES, dtype=bfloat16), 2)
    kinds = {
        (".lora_" in each.name, each.dtype) for each in training(model).get_parameters() if each.size > 1
    }
    assert kinds == {(False, bfloat16), (True, float32)}


def test_a_16_bit_resnet_computes_in_that_and_keeps_float32_statistics():
    context.set_context(mode=context.PYNATIVE_MODE)
    model = ResNet(classes=2, depths=[1], widths=[2], stem_width=2, dtype=bfloat16)
    assert model(ops.ones((1, 3, 8, 8))).dtype is bfloat16
    assert {each.dtype for each in model.untrainable_params()} == {float32}
