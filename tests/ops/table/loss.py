import numpy as np
from scipy import special

from autopar import Tensor, nn, ops

from . import Case, integers, normal, uniform

LABELS = np.array([2, 0, 3, 3, 1], np.int32)
PROBABILITIES = special.softmax(normal(5, 4), 1)


def nll(x, labels):
    return -np.take_along_axis(special.log_softmax(x, 1), labels[:, None], 1)[:, 0]


def bce(p, y, positive=1):
    return -positive * y * np.log(p) - (1 - y) * np.log1p(-p)


def smoothed(x, labels, weight):
    counted = labels != 3
    targets = 0.8 * np.eye(4)[labels] + 0.2 / 4
    return -(targets * weight * special.log_softmax(x, 1))[counted].sum() / weight[labels[counted]].sum()


def pair():
    return [normal(4, 3), normal(4, 3)]


CASES = [
    Case("MSELoss", nn.MSELoss(), [normal(4, 3), normal(3)], lambda x, y: ((x - y) ** 2).mean()),
    Case("RMSELoss", nn.RMSELoss(), pair(), lambda x, y: ((x - y) ** 2).mean() ** 0.5),
    Case("L1Loss", nn.L1Loss("sum"), pair(), lambda x, y: np.abs(x - y).sum()),
    Case("L2Loss", ops.L2Loss(), [normal(4, 3)], lambda x: (x**2).sum() / 2),
    Case("SmoothL1Loss", nn.SmoothL1Loss(0.7), pair(), lambda x, y: special.huber(0.7, x - y) / 0.7),
    Case("HuberLoss", nn.HuberLoss(delta=1.5), pair(), lambda x, y: special.huber(1.5, x - y).mean()),
    Case(
        "KLDivLoss",
        ops.KLDivLoss("batchmean"),
        [normal(5, 4), PROBABILITIES],
        lambda x, y: special.rel_entr(y, np.exp(x)).sum() / 5,
    ),
    Case("BCELoss", nn.BCELoss(reduction="none"), [uniform(0.1, 0.9, 4, 3), uniform(0, 1, 4, 3)], bce),
    Case(
        "BinaryCrossEntropy",
        ops.BinaryCrossEntropy(),
        [uniform(0.1, 0.9, 4, 3), uniform(0, 1, 4, 3), normal(4, 3)],
        lambda p, y, w: (bce(p, y) * w).mean(),
    ),
    Case(
        "BCEWithLogitsLoss",
        ops.BCEWithLogitsLoss("sum"),
        [normal(4, 3), uniform(0, 1, 4, 3), normal(4, 1), normal(3)],
        lambda x, y, w, positive: (bce(special.expit(x), y, positive) * w).sum(),
    ),
    Case(
        "SigmoidCrossEntropyWithLogits",
        ops.SigmoidCrossEntropyWithLogits(),
        [np.array([0.0, 900, -900, 1]), uniform(0, 1, 4)],
        lambda x, y: np.logaddexp(0, x) - x * y,
    ),
    Case(
        "SoftmaxCrossEntropyWithLogits",
        lambda x: ops.SoftmaxCrossEntropyWithLogits()(x, Tensor(PROBABILITIES, x.dtype)),
        [normal(5, 4)],
        lambda x: [
            -(PROBABILITIES * special.log_softmax(x, 1)).sum(1),
            special.softmax(x, 1) - PROBABILITIES,
        ],
    ),
    Case("sparse, each", nn.SoftmaxCrossEntropyWithLogits(sparse=True), [normal(5, 4), LABELS], nll),
    Case(
        "sparse, mean",
        nn.SoftmaxCrossEntropyWithLogits(True, "mean"),
        [normal(5, 4), LABELS],
        lambda x, y: nll(x, y).mean(),
    ),
    Case(
        "SparseSoftmaxCrossEntropyWithLogits gradient",
        ops.SparseSoftmaxCrossEntropyWithLogits(is_grad=True),
        [normal(5, 4), LABELS],
        lambda x, y: (special.softmax(x, 1) - np.eye(4)[y]) / 5,
    ),
    Case(
        "CrossEntropyLoss of pixels",
        nn.CrossEntropyLoss(reduction="none"),
        [normal(3, 4, 2), integers(0, 4, 3, 2)],
        nll,
    ),
    Case(
        "cross_entropy of one sample",
        ops.cross_entropy,
        [normal(4), np.array(2)],
        lambda x, y: -special.log_softmax(x)[y],
    ),
    Case(
        "cross_entropy weighted, smoothed, ignoring",
        lambda x, y, w: ops.cross_entropy(x, y, w, 3, "mean", 0.2),
        [normal(5, 4), LABELS, uniform(0.5, 2, 4)],
        smoothed,
    ),
    Case(
        "cross_entropy of probabilities",
        lambda x, y, w: ops.cross_entropy(x, y, w, label_smoothing=0.2),
        [normal(5, 4), PROBABILITIES, uniform(0.5, 2, 4)],
        lambda x, y, w: -((0.8 * y + 0.05) * w * special.log_softmax(x, 1)).sum() / 5,
    ),
    Case(
        "NLLLoss",
        ops.NLLLoss("sum"),
        [normal(5, 4), LABELS, uniform(0.5, 2, 4)],
        lambda x, y, w: [-(x[range(5), y] * w[y]).sum(), w[y].sum()],
        order=0,
    ),
    Case("nn.NLLLoss", nn.NLLLoss(), [normal(5, 4), LABELS], lambda x, y: -x[range(5), y].mean()),
    Case(
        "nn.OneHot",
        nn.OneHot(0, 4, 2.0, -1.0),
        [LABELS],
        lambda y: (3 * np.eye(4, dtype=np.float32)[y] - 1).T,
    ),
    Case("nn.Norm", nn.Norm(1, True), [normal(3, 4)], lambda x: np.linalg.norm(x, axis=1, keepdims=True)),
]
