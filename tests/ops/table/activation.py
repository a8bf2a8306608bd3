import numpy as np
from scipy import special

from autopar import nn, ops

from . import Case, normal


def elu(x, alpha=1):
    return np.where(x > 0, x, alpha * np.expm1(x))


def softplus(x):
    return np.logaddexp(0, x)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def attention(q, k, v, bias=0, scale=0.5):
    return special.softmax(q @ k.swapaxes(-1, -2) * scale + bias, -1) @ v


# Each layer applies its op, which applies its function.
LAYERS = [
    (nn.ReLU(), lambda x: x * (x > 0)),
    (nn.ReLU6(), lambda x: x.clip(0, 6)),
    (nn.LeakyReLU(), lambda x: np.maximum(x, 0.2 * x)),
    (nn.ELU(0.5), lambda x: elu(x, 0.5)),
    (nn.CELU(2.0), lambda x: 2 * elu(x / 2)),
    (nn.SeLU(), lambda x: 1.05070098735548 * elu(x, 1.67326324235438)),
    (nn.GELU(), gelu),
    (nn.FastGelu(), lambda x: x / (1 + np.exp(-1.702 * np.abs(x))) * np.exp(0.851 * (x - np.abs(x)))),
    (nn.Sigmoid(), special.expit),
    (nn.LogSigmoid(), special.log_expit),
    (nn.Tanh(), np.tanh),
    (nn.SiLU(), lambda x: x * special.expit(x)),
    (nn.Softplus(), softplus),
    (nn.Softsign(), lambda x: x / (1 + np.abs(x))),
    (nn.Mish(), lambda x: x * np.tanh(softplus(x))),
    (nn.HSigmoid(), lambda x: (x / 6 + 0.5).clip(0, 1)),
    (nn.HSwish(), lambda x: x * (x / 6 + 0.5).clip(0, 1)),
    (nn.Hardtanh(-2, 1), lambda x: x.clip(-2, 1)),
    (nn.HShrink(2.0), lambda x: x * (np.abs(x) > 2)),
    (nn.SoftShrink(2.0), lambda x: x - x.clip(-2, 2)),
    (nn.GLU(), lambda x: x[:, :3] * special.expit(x[:, 3:])),
    (nn.Softmax(0), lambda x: special.softmax(x, 0)),
    (nn.LogSoftmax(), lambda x: special.log_softmax(x, -1)),
]

CASES = [
    *(Case(type(layer).__name__, layer, [4 * normal(4, 6)], oracle) for layer, oracle in LAYERS),
    Case("gelu by erf", ops.gelu, [normal(3, 4)], lambda x: x * special.ndtr(x)),
    Case("Gelu", ops.Gelu(), [normal(3, 4)], gelu),
    Case("softplus at 0 and far out", ops.softplus, [np.array([0.0, -800, 800])], softplus, order=3),
    Case(
        "Softmax over two axes", ops.Softmax((0, 2)), [normal(2, 3, 4)], lambda x: special.softmax(x, (0, 2))
    ),
    Case("PReLU", ops.PReLU(), [normal(3, 4, 2), normal(4)], lambda x, w: np.where(x > 0, x, x * w[:, None])),
    Case("PReLU of one slope", ops.PReLU(), [normal(5), normal(1)], lambda x, w: np.where(x > 0, x, x * w)),
    Case("Dropout", ops.Dropout(0.7), [normal(6, 5)], None),
    Case("dropout", lambda x: ops.dropout(x, 0.3), [normal(6, 5)], None),
    Case("dropout2d", ops.dropout2d, [normal(3, 4, 2, 2)], None),
    Case(
        "DropoutDoMask",
        lambda x: ops.DropoutDoMask()(x, ops.DropoutGenMask()(x.shape, 0.6), 0.6),
        [normal(6, 5)],
        None,
    ),
    Case(
        "causal attention",
        lambda q, k, v: ops.scaled_dot_product_attention(q, k, v, is_causal=True),
        [normal(3, 2, 3, 4), normal(3, 2, 3, 4), normal(3, 2, 3, 2)],
        lambda q, k, v: attention(q, k, v, np.triu(np.full((3, 3), -np.inf), 1)),
    ),
    Case(
        "attention with a bias",
        lambda q, k, v, bias: ops.scaled_dot_product_attention(q, k, v, bias, scale=0.3),
        [normal(3, 2, 4), normal(3, 5, 4), normal(3, 5, 3), normal(2, 5)],
        lambda q, k, v, bias: attention(q, k, v, bias, 0.3),
    ),
]
