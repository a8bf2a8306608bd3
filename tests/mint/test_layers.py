"""`mint`'s layers and optimizers against PyTorch's."""

import numpy as np
import pytest

import autopar
from autopar import Parameter, Tensor, context, mint

torch = pytest.importorskip("torch")

_random = np.random.default_rng(0)
rows, line, image, volume = (
    _random.standard_normal((3, 4, 5, 4, 3)[:ndim], np.float32) for ndim in range(2, 6)
)
shares, labels, signs = 1 / (1 + rows**2), np.array([3, 1, 0]), np.float32([1, -1, 1])

# The layers that take each list of settings and inputs.
LAYERS = [
    ("ELU GELU GLU SELU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LogSigmoid Mish", (), [rows]),
    ("ReLU ReLU6 SiLU Sigmoid Softshrink Tanh Flatten PReLU", (), [image]),
    ("Softmax LogSoftmax Dropout Dropout2d", (0,), [image]),
    ("Threshold", (0.5, 7), [rows]),
    ("PixelShuffle Unfold Upsample UpsamplingNearest2d UpsamplingBilinear2d", (2,), [image]),
    ("Fold", ((2, 6), 2), [line]),
    *(
        case
        for rank, x in enumerate((line, image, volume), 1)
        for case in [
            (
                f"ZeroPad{rank}d ReflectionPad{rank}d ReplicationPad{rank}d AvgPool{rank}d AdaptiveAvgPool{rank}d",
                (2,),
                [x],
            ),
            (f"ConstantPad{rank}d", ((1, 2) * rank, 3.0), [x]),
            (f"Conv{rank}d", (4, 2, 3, 2, 1), [x]),
            (f"Conv{rank}d", (4, 2, 2, 1, "same", 1, 2, False, "circular"), [x]),
            (f"BatchNorm{rank}d", (4, 1e-3, [0.2, None, 0.1][rank - 1], rank < 3, rank < 3), [x]),
        ]
    ),
    ("AdaptiveMaxPool1d", (2,), [line]),
    ("AdaptiveMaxPool2d MaxPool2d", (2,), [image]),
    ("ConvTranspose2d", (4, 6, 3, 2, 1, 1, 2), [image]),
    ("Linear", (4, 2), [rows]),
    ("Embedding", (4, 2, 1), [labels]),
    ("LayerNorm", ((5, 4),), [image]),
    ("GroupNorm", (2, 4), [image]),
    ("SyncBatchNorm", (4,), [image]),
    ("BCELoss BCEWithLogitsLoss KLDivLoss L1Loss MSELoss SmoothL1Loss", (), [shares, shares[::-1].copy()]),
    ("CrossEntropyLoss NLLLoss", (), [rows, labels]),
    ("SoftMarginLoss", (), [rows[:, 0], signs]),
    ("CosineEmbeddingLoss", (), [rows, shares, signs]),
]


def close(found, expected, name=""):
    np.testing.assert_allclose(
        found.asnumpy(), expected.detach(), rtol=1e-4, atol=1e-5, err_msg=name, strict=True
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("names", "settings", "inputs"), LAYERS, ids=[names.split()[0] for names, *_ in LAYERS]
)
def test_layers(names, settings, inputs):
    context.set_context(mode=context.PYNATIVE_MODE)
    for name in names.split():
        mine, theirs = getattr(mint.nn, name)(*settings), getattr(torch.nn, name)(*settings)
        state, own = theirs.state_dict(), mine.parameters_dict()
        assert list(own) == list(state)
        assert [each.name for each in mine.trainable_params()] == list(dict(theirs.named_parameters()))
        for key, parameter in own.items():
            if "Norm" in name or name == "PReLU":
                close(parameter, state[key], key)
            parameter.set_data(Tensor(state[key].numpy().copy()))
        for training in (True, True, False):
            mine.set_train(training), theirs.train(training)
            close(mine(*map(Tensor, inputs)), theirs(*map(torch.tensor, inputs)), name)


def test_every_layer_is_tested():
    assert set(mint.nn.__all__) == {"Cell", "functional"}.union(*(names.split() for names, *_ in LAYERS))


def test_a_compiled_layer_follows_its_settings_and_mode():
    layer, ones = mint.nn.Dropout(0.5), mint.ones(99)
    assert set(layer(ones).tolist()) == {1}
    assert set(layer.set_train()(ones).tolist()) == {0, 2}
    layer.p = 0.75
    assert set(layer(ones).tolist()) == {0, 4}
    assert mint.nn.Embedding(3, 2, padding_idx=1).weight.abs().sum(1).bool().tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
        ("SGD", {"maximize": True}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.5, 0.6)}),
        ("AdamW", {"eps": 0.1}),
    ],
)
def test_optimizers_with_groups_that_change(name, settings):
    def made(library, weights):
        groups = [{"params": weights[:1]}, {"params": weights[1:], "lr": 0.3, "weight_decay": 0.5}]
        return getattr(library.optim, name)(groups, lr=0.1, **settings)

    weights = [Parameter(row, f"gamma{place}") for place, row in enumerate(rows[:2])]
    twins = [torch.tensor(row, requires_grad=True) for row in rows[:2]]
    mine, theirs = made(mint, weights), made(torch, twins)
    step = autopar.jit(lambda *gradients: mine(gradients))
    for turn, gradients in enumerate(image[:, :2, 0] / np.float32([1, 9, 2])[:, None, None]):
        step(*map(Tensor, gradients))
        for twin, gradient in zip(twins, gradients, strict=True):
            twin.grad = torch.tensor(gradient)
        theirs.step()
        for optimizer in (mine, theirs):
            optimizer.param_groups[0]["weight_decay" if turn else "lr"] = 0.7
    for weight, twin in zip(weights, twins, strict=True):
        close(weight, twin)
