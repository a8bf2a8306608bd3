import math

import numpy as np

from autopar import nn, ops

from . import Case, normal


def over_boxes(x, spans, combine):
    """`combine` of each box of each plane. `spans` lists, for each axis, the indices in each window."""
    y = np.zeros((*x.shape[:2], *map(len, spans)))
    for n, c, *place in np.ndindex(y.shape):
        box = [
            [i for i in axis[p] if 0 <= i < size]
            for axis, p, size in zip(spans, place, x.shape[2:], strict=True)
        ]
        y[(n, c, *place)] = combine(x[n, c][np.ix_(*box)])
    return y


def windows(count, size, stride=1, before=0, dilation=1):
    return [range(i * stride - before, i * stride - before + size * dilation, dilation) for i in range(count)]


def bins(length, count):
    return [range(math.floor(i * length / count), math.ceil((i + 1) * length / count)) for i in range(count)]


def pooled(combine, *spans):
    return lambda x: over_boxes(x, spans, combine)


def with_places(spans, dtype=np.int64, by_sample=False):
    def oracle(x):
        maxima = over_boxes(x, spans, np.max)
        places = np.zeros(maxima.shape, dtype)
        for n, c, *place in np.ndindex(maxima.shape):
            places[(n, c, *place)] = np.argmax((x[n] if by_sample else x[n, c]) == maxima[(n, c, *place)])
        return maxima, places

    return oracle


CASES = [
    Case(
        "AvgPool3D counts the padding of same",
        ops.AvgPool3D(2, 2, "same"),
        [normal(3, 1, 2, 3, 1)],
        pooled(lambda box: box.sum() / 8, windows(1, 2), windows(2, 2, 2), windows(1, 2)),
    ),
    Case(
        "MaxPool", ops.MaxPool(2, 2), [normal(3, 3, 5, 4)], pooled(np.max, windows(2, 2, 2), windows(2, 2, 2))
    ),
    Case(
        "MaxPool same",
        ops.MaxPool(3, 2, "SAME"),
        [normal(3, 2, 6, 5) - 3],
        pooled(np.max, windows(3, 3, 2), windows(3, 3, 2, 1)),
    ),
    Case(
        "MaxPool NHWC",
        ops.MaxPool((2, 1), data_format="NHWC"),
        [normal(3, 3, 2, 3)],
        lambda x: np.maximum(x[:, 1:], x[:, :-1]),
    ),
    Case(
        "MaxPoolWithArgmax",
        ops.MaxPoolWithArgmax(2, 2),
        [normal(3, 3, 4, 2)],
        with_places([windows(2, 2, 2), windows(1, 2)], np.int32, True),
    ),
    Case(
        "MaxPool3D",
        ops.MaxPool3D(2, (1, 2, 2), "pad", (1, 0, 0, 0, 0, 1), ceil_mode=True),
        [normal(3, 1, 2, 3, 3)],
        pooled(np.max, windows(2, 2, 1, 1), windows(2, 2, 2), windows(2, 2, 2)),
    ),
    Case("max_pool1d", lambda x: ops.max_pool1d(x, 3), [normal(3, 2, 7)], pooled(np.max, windows(2, 3, 3))),
    Case(
        "max_pool2d",
        lambda x: ops.max_pool2d(x, 2, 2, 1, (2, 1), return_indices=True, ceil_mode=True),
        [normal(3, 2, 5, 3)],
        with_places([windows(3, 2, 2, 1, 2), windows(2, 2, 2, 1)]),
    ),
    Case(
        "max_pool3d",
        lambda x: ops.max_pool3d(x, 2),
        [normal(3, 2, 2, 2)],
        lambda x: x.max((1, 2, 3), keepdims=True),
    ),
    Case("nn.MaxPool1d", nn.MaxPool1d(2), [normal(3, 2, 4)], pooled(np.max, windows(3, 2))),
    Case("AvgPool", ops.AvgPool((2, 3)), [normal(3, 3, 3, 3)], pooled(np.mean, windows(2, 2), windows(1, 3))),
    Case(
        "nn.AvgPool2d same",
        nn.AvgPool2d(3, 2, "same"),
        [normal(3, 2, 6, 3)],
        pooled(np.mean, windows(3, 3, 2), windows(2, 3, 2, 1)),
    ),
    Case(
        "nn.AvgPool2d wider than its input",
        nn.AvgPool2d(3, 3, "same"),
        [normal(3, 2, 2, 2)],
        lambda x: x.mean((2, 3), keepdims=True),
    ),
    Case(
        "AvgPool3D",
        ops.AvgPool3D(2, 2, "pad", 1),
        [normal(3, 1, 2, 2, 2)],
        pooled(lambda box: box.sum() / 8, *[windows(2, 2, 2, 1)] * 3),
    ),
    Case(
        "avg_pool1d counts padding, but not the overhang",
        lambda x: ops.avg_pool1d(x, 3, 2, 1, ceil_mode=True),
        [normal(3, 2, 4)],
        lambda x: over_boxes(x, [windows(3, 3, 2, 1)], np.sum) / [3, 3, 2],
    ),
    Case(
        "avg_pool2d",
        lambda x: ops.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        [normal(3, 2, 3, 4)],
        pooled(np.mean, windows(3, 3, 1, 1), windows(4, 3, 1, 1)),
    ),
    Case(
        "avg_pool3d",
        lambda x: ops.avg_pool3d(x, 2, divisor_override=1),
        [normal(3, 1, 2, 3, 2)],
        pooled(np.sum, windows(1, 2), windows(2, 2), windows(1, 2)),
    ),
    Case(
        "AdaptiveAvgPool2D",
        ops.AdaptiveAvgPool2D((3, 2)),
        [normal(3, 2, 5, 4)],
        pooled(np.mean, bins(5, 3), bins(4, 2)),
    ),
    Case(
        "nn.AdaptiveAvgPool2d",
        nn.AdaptiveAvgPool2d((1, None)),
        [normal(3, 3, 4, 2)],
        lambda x: x.mean(2, keepdims=True),
    ),
    Case(
        "adaptive_avg_pool1d",
        lambda x: ops.adaptive_avg_pool1d(x, 5),
        [normal(3, 2, 3)],
        pooled(np.mean, bins(3, 5)),
    ),
    Case(
        "nn.AdaptiveMaxPool2d",
        nn.AdaptiveMaxPool2d(3, True),
        [normal(3, 2, 5, 4)],
        with_places([bins(5, 3), bins(4, 3)]),
    ),
]
