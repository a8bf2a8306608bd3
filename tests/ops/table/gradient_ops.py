import numpy as np
from scipy import special

from autopar.ops.operations import _grad_ops as G

from . import Case, booleans, normal, uniform
from .convolution import by_weight


def differences(function, x, dy):
    """The gradient of `sum(function(x) * dy)`, by central differences."""
    steps = 1e-5 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape(
        [((function(x + step) - function(x - step)) * dy).sum() / 2e-5 for step in steps], x.shape
    )


def case(name, order, function, low=-0.9, high=0.9, shape=(3, 4), settings=()):
    """`order` spells the op's arguments: x for the input, y for the output, d for its gradient."""
    x = uniform(low, high, *shape)
    known = {"x": x, "y": function(x), "d": normal(*function(x).shape)}
    expected = differences(function, x, known["d"])
    op = getattr(G, name)(*settings)
    return Case(name, op, [known[letter] for letter in order], lambda *_: expected, tolerance=1e-6)


def pairs(x):
    return x.reshape(3, 2, 2, 2, 2, 2)


def layer_norm(x, gamma, beta):
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * gamma + beta


def placed(dy, shape, index):
    dx = np.zeros(shape)
    dx[index] = dy
    return dx


IMAGES = (3, 2, 4, 4)

CASES = [
    case("AbsGrad", "xd", np.abs),
    case("ACosGrad", "xd", np.arccos),
    case("AsinGrad", "xd", np.arcsin),
    case("AtanGrad", "xd", np.arctan),
    case("AcoshGrad", "yd", np.arccosh, 1.5, 3),
    case("AsinhGrad", "yd", np.arcsinh),
    case("EluGrad", "dy", lambda x: np.where(x > 0, x, np.expm1(x))),
    case("GeLUGrad", "dxy", lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))),
    case("HSigmoidGrad", "dx", lambda x: (x / 6 + 0.5).clip(0, 1), -5, 5),
    case("HSwishGrad", "dx", lambda x: x * (x / 6 + 0.5).clip(0, 1), -5, 5),
    case("InvGrad", "yd", np.reciprocal, 1, 2),
    case("ReciprocalGrad", "yd", np.reciprocal, 1, 2),
    case("ReluGrad", "dx", lambda x: x.clip(0)),
    case("ReLU6Grad", "dx", lambda x: x.clip(0, 6), -4, 10),
    case("RsqrtGrad", "yd", lambda x: x**-0.5, 1, 2),
    case("SqrtGrad", "yd", np.sqrt, 1, 2),
    case("SigmoidGrad", "yd", special.expit),
    case("SoftplusGrad", "dx", lambda x: np.logaddexp(0, x)),
    case("TanhGrad", "yd", np.tanh),
    case("LogSoftmaxGrad", "yd", lambda x: special.log_softmax(x, 0), settings=[0]),
    case("L2NormalizeGrad", "xyd", lambda x: x / np.linalg.norm(x, axis=0)),
    case("MaxPoolGrad", "xyd", lambda x: pairs(x).max((3, 5)), shape=IMAGES, settings=[2, 2, "VALID"]),
    case("AvgPoolGrad", "xyd", lambda x: pairs(x).mean((3, 5)), shape=IMAGES, settings=[2, 2]),
    case(
        "ResizeBilinearGrad",
        "dx",
        lambda x: x @ [[1, 0.5, 0], [0, 0.5, 1]],
        shape=(3, 2, 2, 2),
        settings=[True],
    ),
    Case(
        "ResizeNearestNeighborGrad",
        lambda dy: G.ResizeNearestNeighborGrad()(dy, (2, 2)),
        [normal(*IMAGES)],
        lambda dy: pairs(dy).sum((3, 5)),
    ),
    Case("BiasAddGrad", G.BiasAddGrad(), [normal(3, 4, 2)], lambda dy: dy.sum((0, 2))),
    Case("DropoutGrad", G.DropoutGrad(0.8), [normal(3, 4), booleans(3, 4)], lambda dy, mask: dy * mask / 0.8),
    Case(
        "MaximumGrad",
        G.MaximumGrad(),
        [normal(3, 4), normal(4), normal(3, 4)],
        lambda a, b, dy: [dy * (a > b), (dy * (a < b)).sum(0)],
    ),
    Case(
        "MinimumGrad",
        G.MinimumGrad(),
        [normal(5), normal(5), normal(5)],
        lambda a, b, dy: [dy * (a < b), dy * (a > b)],
    ),
    Case(
        "PReLUGrad",
        G.PReLUGrad(),
        [normal(3, 4), normal(3, 4), normal(4)],
        lambda dy, x, w: [dy * np.where(x > 0, 1, w), (dy * x.clip(max=0)).sum(0)],
    ),
    Case(
        "SliceGrad",
        lambda dy, x: G.SliceGrad()(dy, x, (1, 0), (2, 3)),
        [normal(2, 3), normal(4, 3)],
        lambda dy, x: placed(dy, x.shape, np.s_[1:3]),
    ),
    Case(
        "StridedSliceGrad",
        lambda dy: G.StridedSliceGrad(shrink_axis_mask=1)(dy, (2, 6), (1, 5), (2, 0), (1, -2)),
        [normal(3)],
        lambda dy: placed(dy, (2, 6), np.s_[1, 5:0:-2]),
    ),
    Case(
        "LayerNormGrad",
        lambda x, dy, gamma: G.LayerNormGrad()(x, dy, x.var(1, keepdims=True), x.mean(1, True), gamma),
        [normal(3, 4), normal(3, 4), normal(4)],
        lambda x, dy, gamma: [
            differences(lambda x: layer_norm(x, gamma, 0), x, dy),
            (dy * layer_norm(x, 1, 0)).sum(0),
            dy.sum(0),
        ],
        tolerance=1e-6,
    ),
    Case(
        "SigmoidCrossEntropyWithLogitsGrad",
        G.SigmoidCrossEntropyWithLogitsGrad(),
        [normal(3, 4), uniform(0, 1, 3, 4), normal(3, 4)],
        lambda x, labels, dy: (special.expit(x) - labels) * dy,
    ),
    Case(
        "SmoothL1LossGrad",
        G.SmoothL1LossGrad(),
        [normal(6), normal(6), normal(6)],
        lambda x, y, dy: (x - y).clip(-1, 1) * dy,
    ),
    Case(
        "BinaryCrossEntropyGrad",
        G.BinaryCrossEntropyGrad(),
        [uniform(0.1, 0.9, 6), uniform(0, 1, 6), normal(1), normal(6)],
        lambda p, y, dy, weight: (p - y) / (p * (1 - p)) * weight * dy / 6,
    ),
    Case(
        "Conv3DBackpropFilter",
        lambda x, dy: G.Conv3DBackpropFilter(2, 2)(x, dy, (2, 1, 2, 2, 2)),
        [normal(3, 1, 2, 3, 3), normal(3, 2, 1, 2, 2)],
        lambda x, dy: by_weight(dy, x, (2, 1, 2, 2, 2)),
    ),
]
