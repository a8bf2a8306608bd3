import numpy as np

from autopar import ops

from . import Case, normal


def placements(x, w, stride, sides, dilation, groups):
    """Every product in a convolution: the output's shape, and the indices of output, input and weight."""
    rank = x.ndim - 2
    stride, dilation = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
    before, after = np.broadcast_to(sides, 2 * rank).reshape(rank, 2).T
    counts = (x.shape[2:] + before + after - dilation * (np.array(w.shape[2:]) - 1) - 1) // stride + 1
    terms = []
    for out, inner, *offset in np.ndindex(w.shape):
        channel = out // (len(w) // groups) * w.shape[1] + inner
        for place in np.ndindex(*counts):
            source = place * stride + offset * dilation - before
            if (source >= 0).all() and (source < x.shape[2:]).all():
                terms.append(((..., out, *place), (..., channel, *source), (out, inner, *offset)))
    return (len(x), len(w), *counts), terms


def conv(x, w, stride=1, sides=0, dilation=1, groups=1):
    shape, terms = placements(x, w, stride, sides, dilation, groups)
    y = np.zeros(shape)
    for at_y, at_x, at_w in terms:
        y[at_y] += x[at_x] * w[at_w]
    return y


def transposed(y, w, shape, stride=1, sides=0, dilation=1, groups=1):
    x = np.zeros(shape)
    for at_y, at_x, at_w in placements(x, w, stride, sides, dilation, groups)[1]:
        x[at_x] += y[at_y] * w[at_w]
    return x


def first(x):
    return np.moveaxis(x, -1, 1)


CASES = [
    Case("Conv2D", ops.Conv2D(3, (2, 3)), [normal(3, 3, 4, 5), normal(3, 3, 2, 3)], conv),
    Case(
        "Conv2D same, odd padding last",
        ops.Conv2D(2, 3, pad_mode="SAME", stride=2),
        [normal(3, 2, 6, 5), normal(2, 2, 3, 3)],
        lambda x, w: conv(x, w, 2, (0, 1, 1, 1)),
    ),
    Case(
        "Conv2D pad, dilation, groups",
        ops.Conv2D(6, 2, pad_mode="pad", pad=(1, 0, 2, 1), stride=(1, 1, 1, 2), dilation=(2, 1), group=3),
        [normal(2, 6, 4, 4), normal(6, 2, 2, 2)],
        lambda x, w: conv(x, w, (1, 2), (1, 0, 2, 1), (2, 1), 3),
    ),
    Case(
        "Conv2D NHWC",
        ops.Conv2D(3, (2, 1), data_format="NHWC"),
        [normal(3, 4, 3, 2), normal(3, 2, 1, 2)],
        lambda x, w: np.moveaxis(conv(first(x), first(w)), 1, -1),
    ),
    Case(
        "Conv3D",
        ops.Conv3D(2, 2, pad_mode="same", stride=(1, 2, 1)),
        [normal(3, 2, 2, 4, 3), normal(2, 2, 2, 2, 2)],
        lambda x, w: conv(x, w, (1, 2, 1), (0, 1, 0, 0, 0, 1)),
    ),
    Case(
        "conv1d",
        lambda x, w, b: ops.conv1d(x, w, b, 2, "pad", 1),
        [normal(3, 2, 7), normal(4, 2, 3), normal(4)],
        lambda x, w, b: conv(x, w, 2, 1) + b[:, None],
    ),
    Case(
        "conv2d depthwise",
        lambda x, w: ops.conv2d(x, w, pad_mode="pad", padding=(1, 0), groups=4),
        [normal(2, 4, 3, 4), normal(4, 1, 3, 2)],
        lambda x, w: conv(x, w, 1, (1, 1, 0, 0), 1, 4),
    ),
    Case("conv3d", ops.conv3d, [normal(3, 1, 3, 3, 3), normal(2, 1, 2, 1, 2)], conv),
    Case(
        "Conv2DTranspose",
        lambda y, w: ops.Conv2DTranspose(4, 3, "same", stride=2, group=2)(y, w, (3, 2, 6, 4)),
        [normal(3, 4, 3, 2), normal(4, 1, 3, 3)],
        lambda y, w: transposed(y, w, (3, 2, 6, 4), 2, (0, 1, 0, 1), 1, 2),
    ),
    Case(
        "Conv2DBackpropInput",
        lambda y, w: ops.Conv2DBackpropInput(4, 1, pad_list=(1, 0, 0, 1))(y, w, (3, 2, 4, 4)),
        [normal(3, 1, 3, 3), normal(1, 2, 3, 3)],
        lambda y, w: transposed(y, w, (3, 2, 4, 4), 1, (1, 0, 0, 1)),
    ),
    Case(
        "Conv3DTranspose",
        ops.Conv3DTranspose(3, 2, 2, stride=2),
        [normal(2, 3, 1, 2, 2), normal(3, 2, 2, 2, 2)],
        lambda y, w: transposed(y, w, (2, 2, 2, 4, 4), 2),
    ),
    Case(
        "conv_transpose2d",
        lambda y, w, b: ops.conv_transpose2d(y, w, b, 2, 1, (1, 0), dilation=(1, 2)),
        [normal(3, 3, 2, 3), normal(3, 2, 3, 2), normal(2)],
        lambda y, w, b: transposed(y, w, (3, 2, 4, 5), 2, 1, (1, 2)) + b[:, None, None],
    ),
    Case(
        "conv_transpose1d",
        ops.conv_transpose1d,
        [normal(3, 2, 3), normal(2, 3, 2)],
        lambda y, w: transposed(y, w, (3, 3, 4)),
    ),
    Case("BiasAdd", ops.BiasAdd(), [normal(4, 3, 2), normal(3)], lambda x, b: x + b[:, None]),
    Case("BiasAdd NHWC", ops.BiasAdd("NHWC"), [normal(4, 3, 2, 3), normal(3)], np.add),
    Case("dense", ops.dense, [normal(3, 2, 4), normal(5, 4), normal(5)], lambda x, w, b: x @ w.T + b),
    Case("embedding", ops.embedding, [np.array([[1, 4, 1], [0, 3, 2]]), normal(5, 3)], lambda ids, w: w[ids]),
]
