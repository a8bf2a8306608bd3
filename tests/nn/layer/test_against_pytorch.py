"""Layers and losses that PyTorch has too: results and gradients, compiled for both back ends."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn as tn

import autopar
from autopar import Tensor, nn, ops
from autopar.common.initializer import Dirac, Orthogonal, initializer

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


IMAGE, ROWS = normal(2, 4, 4, 6), [normal(5, 3) for _ in range(3)]
SIGNS = np.float32([1, -1, -1, 1, -1])
ALIKE = [
    ("ConstantPad1d", [(2, -1), 0.5], [IMAGE]),
    ("ConstantPad2d", [1, 2], [IMAGE]),
    ("ConstantPad3d", [(1, 0, 0, 1, 2, 0), -1.0], [IMAGE]),
    ("ZeroPad2d", [(1, 0, 2, 3)], [IMAGE]),
    *(
        (f"{kind}Pad{rank}d", [2], [IMAGE[0] if rank == 1 else IMAGE])
        for kind in ("Reflection", "Replication")
        for rank in (1, 2, 3)
    ),
    ("PixelShuffle", [2], [IMAGE]),
    ("PixelUnshuffle", [2], [IMAGE]),
    ("ChannelShuffle", [2], [normal(2, 6, 2, 2)]),
    ("Unflatten", [-1, (2, 3)], [IMAGE]),
    ("InstanceNorm1d", [4], [IMAGE[0]]),
    ("InstanceNorm2d", [4], [IMAGE]),
    ("InstanceNorm3d", [2], [IMAGE[None]]),
    ("Softmax2d", [], [IMAGE]),
    ("Softmin", [1], [IMAGE]),
    ("Tanhshrink", [], [IMAGE]),
    ("Threshold", [0.2, 3], [IMAGE]),
    ("SoftMarginLoss", [], [ROWS[0][:, 0], SIGNS]),
    ("MultiLabelSoftMarginLoss", [], [ROWS[0], np.float32(ROWS[1] > 0)]),
    ("MarginRankingLoss", [0.5], [ROWS[0][:, 0], ROWS[1][:, 0], SIGNS]),
    ("HingeEmbeddingLoss", [0.5], [ROWS[0][:, 0], SIGNS]),
    ("CosineEmbeddingLoss", [0.1], [*ROWS[:2], SIGNS]),
    ("TripletMarginLoss", [], ROWS),
]


def agree(cases):
    """Each case is our function, PyTorch's, and inputs. One graph has them all, since compiling takes the time."""

    def results(inputs):
        found = []
        for (ours, _, _), given in zip(cases, inputs, strict=True):
            found += [ours(*given), autopar.grad(lambda *xs, ours=ours: ops.sin(ours(*xs)).sum())(*given)]
        return found

    found = iter(autopar.jit(results)([[Tensor(x) for x in inputs] for _, _, inputs in cases]))
    for _, theirs, inputs in cases:
        first, *others = map(torch.tensor, inputs)
        wanted = theirs(first.requires_grad_(), *others)
        wanted.sin().sum().backward()
        for each in (wanted.detach(), first.grad):
            assert_allclose(next(found).asnumpy(), each.numpy(), 1e-4, 2e-5, err_msg=str(theirs), strict=True)


def with_weights_of(theirs, ours):
    state = {}
    for path, value in theirs.state_dict().items():
        value.copy_(torch.tensor(normal(*value.shape) / 2))
        names = {"weight": "gamma", "bias": "beta"} if "norm" in path else {"linear": "dense"}
        for old, new in names.items():
            path = path.replace(old, new)
        state[path] = Tensor(value.numpy())
    ours.load_state_dict(state)
    return ours, theirs


def test_layers_and_losses(backend):
    def unfolded(x):
        windows = tn.functional.unfold(tn.functional.pad(x, (1, 1, 0, 1)), (2, 2), (1, 2), 0, (1, 1))
        return windows.reshape(2, 4, 4, 4, 6).transpose(1, 2).reshape(2, 16, 4, 6)

    cases = [(getattr(nn, name)(*settings), getattr(tn, name)(*settings), x) for name, settings, x in ALIKE]
    agree(
        [
            *cases,
            (nn.TripletMarginLoss(1, True, margin=2.0), tn.TripletMarginLoss(2, 1, swap=True), ROWS),
            (nn.Unfold([1, 2, 2, 1], [1, 1, 1, 1], [1, 1, 2, 1], "same"), unfolded, [IMAGE]),
            (*with_weights_of(tn.Linear(3, 2), nn.Linear(3, 2)), ROWS[:1]),
            (*with_weights_of(tn.Bilinear(3, 3, 2), nn.BiDense(3, 3, 2)), ROWS[:2]),
        ]
    )


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(("backend", "flag"), [("cpu", False), ("torch", True)], indirect=["backend"])
def test_transformer(backend, flag):
    settings = (4, 2, 2, 1, 6, 0.0, "gelu" if flag else "relu", None, None, 1e-5, flag, flag)
    ours, theirs = with_weights_of(tn.Transformer(*settings), nn.Transformer(*settings))
    src, tgt = (normal(2, length, 4).swapaxes(0, 1 - flag) for length in (5, 3))
    masks = [RANDOM.random(shape) < 0.3 for shape in [(5, 5), (3, 3), (3, 5), (2, 5), (2, 3), (2, 5)]]
    for mask in masks:
        mask[:, 0] = False
    agree([(ours, theirs, [src, tgt, *masks])])


def test_a_transformer_s_layers_have_their_own_names_and_values():
    net = nn.Transformer(4, 2, 2, 2, 6)
    assert list(net.parameters_dict()) == list(net.state_dict())
    first, second = (layer.dense1.weight.asnumpy() for layer in net.encoder.layers)
    assert (first != second).all()


def test_instance_norm_moves_its_averages():
    ours, theirs = nn.InstanceNorm2d(4).set_train(), tn.InstanceNorm2d(4, track_running_stats=True)
    ours(Tensor(IMAGE)), theirs(torch.tensor(IMAGE))
    assert_allclose(ours.moving_mean.asnumpy(), theirs.running_mean, atol=1e-6)
    assert_allclose(ours.moving_variance.asnumpy(), theirs.running_var, atol=1e-6)


@pytest.mark.parametrize("mode", ["pynative"], indirect=True)
def test_combined_layers(mode):
    conv = nn.Conv2dBnAct(4, 3, 1, has_bn=True, activation="leakyrelu", alpha=0.3).set_train()
    y = tn.functional.conv2d(torch.tensor(IMAGE), torch.tensor(conv.conv.weight.asnumpy()))
    assert_allclose(
        conv(Tensor(IMAGE)).asnumpy(), tn.LeakyReLU(0.3)(tn.BatchNorm2d(3)(y)).detach(), atol=1e-5
    )
    dense = nn.DenseBnAct(3, 2, "ones", activation="relu")
    assert_allclose(dense(Tensor(ROWS[0])).asnumpy(), np.maximum(ROWS[0] @ np.ones((3, 2)), 0), atol=1e-6)


def test_initializers():
    assert_array_equal(
        initializer(Dirac(2), (6, 2, 3, 4)).asnumpy(), tn.init.dirac_(torch.empty(6, 2, 3, 4), 2)
    )
    assert_array_equal(initializer("identity", (2, 3)).asnumpy(), np.eye(2, 3))
    wide, tall = (initializer(Orthogonal(2), shape).asnumpy() for shape in [(3, 2, 2), (4, 3)])
    for rows in (wide.reshape(3, 4), tall.T):
        assert_allclose(rows @ rows.T, 4 * np.eye(3), atol=1e-5)
