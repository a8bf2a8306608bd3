"""The mixture of experts on one rank, against transformers, a dense loop in NumPy and finite differences."""

import numpy as np
import pytest
import torch
from scipy import special
from transformers import MixtralConfig
from transformers.models.mixtral import modeling_mixtral

import autopar
from autopar import Tensor, context, nn, ops
from autopar.engine.ir.primitives import expert_kernels

WIDTH, HIDDEN, EXPERTS, TOP_K = 6, 10, 5, 2
ACTIVATIONS = {
    "silu": lambda x: x * special.expit(x),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
}


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def weights_of(layer):
    return [layer.router.weight, layer.gate, layer.up, layer.down]


def dense_loop(layer, x, router, gate, up, down):
    y = np.zeros_like(x)
    for token in np.ndindex(x.shape[:-1]):
        probabilities = special.softmax(router @ x[token])
        chosen = np.argsort(-probabilities, kind="stable")[: layer.top_k]
        for expert in chosen:
            share = probabilities[expert] / (probabilities[chosen].sum() if layer.normalize else 1)
            hidden = ACTIVATIONS[layer.activation](gate[expert] @ x[token]) * (up[expert] @ x[token])
            y[token] += share * down[expert] @ hidden
    return y


def compiled_in(mode, function):
    return autopar.jit(function) if mode == "graph" else function


def mixtral_block(layer):
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_attention_heads": 1}
    config = MixtralConfig(**sizes, num_local_experts=EXPERTS, num_experts_per_tok=TOP_K)
    block = modeling_mixtral.MixtralSparseMoeBlock(config)
    router, gate, up, down = (torch.tensor(weight.asnumpy()) for weight in weights_of(layer))
    block.load_state_dict(
        {"gate.weight": router, "experts.gate_up_proj": torch.cat([gate, up], 1), "experts.down_proj": down}
    )
    return block


@pytest.mark.parametrize("is_masked", [False, True])
def test_two_layers_and_their_balancing_loss_are_those_of_transformers(mode, backend, is_masked):
    layers = [nn.MixtureOfExperts(WIDTH, HIDDEN, EXPERTS, TOP_K) for _ in range(2)]
    x, mask = 3 * noise(3, 7, WIDTH), noise(3, 7, seed=1) > -0.5 if is_masked else None

    def loss(x):
        load = 0
        for layer in layers:
            y, own = layer(x, Tensor(mask) if is_masked else None)
            x, load = x + y, load + own
        balance = nn.balancing_loss(load)
        return ops.square(x).mean() + 5 * balance, x, balance

    weights = [weight for layer in layers for weight in weights_of(layer)]
    step = compiled_in(mode, autopar.value_and_grad(loss, 0, weights, has_aux=True))
    (_, y, balance), (d_x, d_weights) = step(Tensor(x))

    blocks, logits = list(map(mixtral_block, layers)), []
    right = given = torch.tensor(x, requires_grad=True)
    for block in blocks:
        logits.append(block.gate(right)[0])
        right = right + block(right)
    counted = torch.tensor(mask) if is_masked else None
    right_balance = modeling_mixtral.load_balancing_loss_func(tuple(logits), EXPERTS, TOP_K, counted)
    (right.square().mean() + 5 * right_balance).backward()
    expected = [right, right_balance, given.grad]
    for block in blocks:
        experts = block.experts
        expected += [block.gate.weight.grad, *experts.gate_up_proj.grad.chunk(2, 1), experts.down_proj.grad]
    for found, wanted in zip([y, balance, d_x, *d_weights], expected, strict=True):
        np.testing.assert_allclose(found.asnumpy(), wanted.detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("activation", "top_k", "normalize"),
    [("silu", 1, False), ("relu", 2, True), ("gelu", 3, False), ("gelu_tanh", EXPERTS, True)],
)
def test_result_is_a_dense_loops_and_gradients_are_its_differences(
    backend, monkeypatch, activation, top_k, normalize
):
    monkeypatch.setattr(expert_kernels, "BLOCK_ROWS", 2)
    settings = {"activation": activation, "normalize": normalize, "dtype": autopar.float64}
    layer = nn.MixtureOfExperts(WIDTH, HIDDEN, EXPERTS, top_k, **settings)
    x, d_y = noise(9, WIDTH, dtype=np.float64), noise(9, WIDTH, seed=1, dtype=np.float64)
    point = [x, *(weight.asnumpy().copy() for weight in weights_of(layer))]
    np.testing.assert_allclose(layer(Tensor(x))[0].asnumpy(), dense_loop(layer, *point), atol=1e-12)

    gradients = autopar.grad(lambda x: (layer(x)[0] * Tensor(d_y)).sum(), 0, weights_of(layer))
    d_x, d_weights = autopar.jit(gradients)(Tensor(x))
    for index, gradient in enumerate([d_x, *d_weights]):
        direction = noise(*gradient.shape, seed=index, dtype=np.float64)
        above, below = (
            dense_loop(layer, *point[:index], point[index] + step * direction, *point[index + 1 :])
            for step in (1e-6, -1e-6)
        )
        slope = ((above - below) * d_y).sum() / 2e-6
        assert (gradient.asnumpy() * direction).sum() == pytest.approx(slope, rel=1e-6, abs=1e-9)


def test_second_derivatives_are_differences_of_the_first(mode):
    layer = nn.MixtureOfExperts(WIDTH, HIDDEN, EXPERTS, TOP_K, dtype=autopar.float64)
    x, direction = (noise(2, 3, WIDTH, seed=seed, dtype=np.float64) for seed in range(2))

    def penalty(x):
        d_x, d_weights = autopar.grad(lambda x: ops.square(layer(x)[0]).sum(), 0, weights_of(layer))(x)
        return sum(ops.square(gradient).sum() for gradient in (d_x, *d_weights))

    slope = (compiled_in(mode, autopar.grad(penalty))(Tensor(x)).asnumpy() * direction).sum()
    above, below = (float(penalty(Tensor(x + step * direction))) for step in (1e-6, -1e-6))
    assert slope == pytest.approx((above - below) / 2e-6, rel=1e-6)


def test_experts_that_no_token_chose_compute_nothing_and_no_token_is_dropped(mode, backend):
    layer = nn.MixtureOfExperts(
        WIDTH, HIDDEN, EXPERTS, TOP_K, router_init="zeros"
    )  # Ties go to the first two.
    x, point = noise(2, 8, WIDTH), [weight.asnumpy().copy() for weight in weights_of(layer)]
    for weight in weights_of(layer)[1:]:
        weight[TOP_K:] = np.nan
    y, load = layer(Tensor(x))
    np.testing.assert_allclose(y.asnumpy(), dense_loop(layer, x, *point), atol=1e-6)
    assert load.asnumpy()[:, 0].tolist() == [[8, 8, 0, 0, 0]] * 2


@pytest.mark.parametrize("dtype", [autopar.bfloat16, autopar.float16])
def test_half_precision_is_close_and_an_optimizer_gets_float32_gradients(backend, graphs, dtype):
    layer = nn.MixtureOfExperts(WIDTH, HIDDEN, EXPERTS, EXPERTS, dtype=dtype)
    x = Tensor(noise(2, 8, WIDTH)).astype(dtype)
    point = [each.astype(autopar.float32).asnumpy() for each in (x, *weights_of(layer))]
    found = layer(x)[0]
    assert found.dtype == dtype
    np.testing.assert_allclose(found.astype(autopar.float32).asnumpy(), dense_loop(layer, *point), atol=0.02)

    loss = nn.WithLossCell(layer, lambda out, target: ops.square(out[0] - target).mean())
    step = nn.TrainOneStepCell(loss, nn.Adam(layer.trainable_params(), 0.02))
    losses = [float(step(x, x)) for _ in range(20)]
    assert losses[-1] < losses[0] / 2
    (node,) = [node for node in graphs[-1].nodes if node.primitive.name == "experts_grad"]
    assert {value.dtype.name for value in node.outputs[2:]} == {"float32"}


def test_frozen_experts_cost_no_gradients_of_their_weights(graphs):
    layer = nn.MixtureOfExperts(WIDTH, HIDDEN, EXPERTS, TOP_K)
    x = Tensor(noise(4, WIDTH))
    alone = autopar.jit(autopar.grad(lambda x: layer(x)[0].sum()))(x)
    assert [len(node.outputs) for node in graphs[-1].nodes if node.primitive.name == "experts_grad"] == [2]
    with_weights = autopar.grad(lambda x: layer(x)[0].sum(), 0, [layer.up])(x)
    np.testing.assert_allclose(alone.asnumpy(), with_weights[0].asnumpy(), atol=1e-6)


def test_groups_average_the_losses_of_parts_of_the_batch(mode):
    layer = nn.MixtureOfExperts(WIDTH, HIDDEN, EXPERTS, TOP_K)
    mask = np.ones((6, 4), bool)
    mask[4:] = False
    _, load = layer(Tensor(3 * noise(6, 4, WIDTH)), Tensor(mask))
    parts = [float(nn.balancing_loss(load[start : start + 2])) for start in (0, 2, 4)]
    assert parts[2] == 0 and float(nn.balancing_loss(load, 3)) == pytest.approx(np.mean(parts))


@pytest.mark.parametrize("init", ["xavier_uniform", "he_normal", None])
def test_each_expert_starts_as_a_dense_layer_would(init):
    layer, dense = nn.MixtureOfExperts(64, 128, 3, 1, weight_init=init), nn.Dense(64, 128, init)
    assert layer.gate.asnumpy().std((1, 2)) == pytest.approx(dense.weight.asnumpy().std(), rel=0.05)


def test_automatic_mixed_precision_casts_the_experts(graphs):
    layer = autopar.amp.auto_mixed_precision(nn.MixtureOfExperts(WIDTH, HIDDEN, EXPERTS, TOP_K), "O1")
    assert {each.dtype for each in layer(Tensor(noise(4, WIDTH)))} == {autopar.float32}
    assert [node.outputs[0].dtype for node in graphs[-1].nodes if node.primitive.name == "experts"] == [
        np.float16
    ]


def test_an_empty_batch_gives_an_empty_result(mode, backend):
    y, load = nn.MixtureOfExperts(WIDTH, HIDDEN, EXPERTS, TOP_K)(ops.zeros((2, 0, WIDTH)))
    assert y.shape == (2, 0, WIDTH) and not load.asnumpy().any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: nn.MixtureOfExperts(4, 4, 2, 3), "'top_k' should be at most 'experts'"),
        (lambda _: nn.MixtureOfExperts(4, 4, 0, 1), "'experts' should be at least 1"),
        (lambda _: nn.MixtureOfExperts(4, 4, 2, 1, activation="tanh"), "'activation' should be one of"),
        (lambda layer: layer(ops.ones((2, 5))), r"test_experts.py.*\[batch, \.\.\., 4\]"),
        (lambda layer: layer(ops.ones((2, 3, 4)), ops.ones((3, 2))), r"'mask' should have shape \(2, 3\)"),
        (lambda layer: nn.balancing_loss(layer(ops.ones((3, 4)))[1], 2), "'groups' should divide the batch"),
        (lambda layer: nn.balancing_loss(ops.ones((3, 4, 2))), r"'load' should be \[batch, 2, experts\]"),
    ],
)
def test_bad_arguments_are_named(call, message):
    context.set_context(mode=context.PYNATIVE_MODE)
    with pytest.raises(ValueError, match=message):
        call(nn.MixtureOfExperts(4, 4, 2, 1))
