import numpy as np

from autopar import ops

from . import Case, normal, uniform


def standard(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def affine(x, weight, bias):
    return (x.swapaxes(1, -1) * weight + bias).swapaxes(1, -1)


def statistics(channels):
    return [normal(channels), normal(channels), normal(channels), uniform(0.5, 2, channels)]


CASES = [
    Case(
        "BatchNorm training",
        lambda *inputs: ops.BatchNorm(True)(*inputs)[0],
        [normal(5, 3, 2, 3), *statistics(3)],
        lambda x, weight, bias, *_: affine(standard(x, (0, 2, 3), 1e-5), weight, bias),
        order=3,
    ),
    Case(
        "BatchNorm NHWC",
        ops.BatchNorm(True, data_format="NHWC"),
        [normal(4, 2, 2, 3), *statistics(3)],
        lambda x, w, b, *_: [
            standard(x, (0, 1, 2), 1e-5) * w + b,
            *[x.mean((0, 1, 2)), x.var((0, 1, 2))] * 2,
        ],
        order=0,
    ),
    Case(
        "BatchNorm moves its statistics",
        lambda mean, variance, x, w, b: ops.BatchNorm(True, momentum=0.25)(x, w, b, mean, variance),
        [normal(3), uniform(0.5, 2, 3), normal(5, 3), normal(3), normal(3)],
        lambda mean, variance, x, *_: [0.75 * mean + x.mean(0) / 4, 0.75 * variance + x.var(0, ddof=1) / 4],
        state=2,
    ),
    Case(
        "batch_norm inference",
        lambda x, w, b, mean, variance: ops.batch_norm(x, mean, variance, w, b, eps=0.1),
        [normal(4, 3, 2), *statistics(3)],
        lambda x, w, b, mean, variance: affine((x - mean[:, None]) / np.sqrt(variance[:, None] + 0.1), w, b),
    ),
    Case(
        "LayerNorm",
        ops.LayerNorm(1, 2),
        [normal(3, 2, 4), normal(4), normal(4)],
        lambda x, w, b: [
            standard(x, (1, 2), 1e-7) * w + b,
            x.mean((1, 2), keepdims=True),
            x.var((1, 2), keepdims=True),
        ],
        order=0,
    ),
    Case(
        "LayerNorm output",
        lambda *inputs: ops.LayerNorm(-1, 1)(*inputs)[0],
        [normal(3, 2, 4), normal(2, 4), normal(2, 4)],
        lambda x, w, b: standard(x, 2, 1e-7) * w + b,
    ),
    Case(
        "layer_norm",
        lambda x: ops.layer_norm(x, (2, 3)),
        [normal(4, 2, 3)],
        lambda x: standard(x, (1, 2), 1e-5),
    ),
    Case(
        "group_norm",
        lambda x, w, b: ops.group_norm(x, 3, w, b),
        [normal(3, 6, 2, 2), normal(6), normal(6)],
        lambda x, w, b: affine(standard(x.reshape(3, 3, 8), 2, 1e-5).reshape(x.shape), w, b),
    ),
    Case(
        "rms_norm",
        ops.rms_norm,
        [normal(3, 4), normal(4)],
        lambda x, w: [x * w * (scale := ((x**2).mean(1, keepdims=True) + 1e-6) ** -0.5), scale],
    ),
    Case(
        "L2Normalize",
        ops.L2Normalize(1),
        [normal(3, 4)],
        lambda x: x / np.linalg.norm(x, axis=1, keepdims=True),
    ),
    Case("L2Normalize under epsilon", ops.L2Normalize(epsilon=100.0), [normal(3, 4)], lambda x: x / 10),
]
