"""Variants of the layers' ops: with one spatial axis or three, or under an earlier name."""

import numpy as np

from autopar import ops

from . import Case, normal

LINES, VOLUMES = normal(3, 2, 6), normal(3, 2, 4, 4, 4)


def in_cubes(combine):
    return lambda x: combine(x.reshape(3, 2, 2, 2, 2, 2, 2, 2), (3, 5, 7))


CASES = [
    Case("adaptive_avg_pool3d", lambda x: ops.adaptive_avg_pool3d(x, 2), [VOLUMES], in_cubes(np.mean)),
    Case("adaptive_max_pool3d", lambda x: ops.adaptive_max_pool3d(x, 2), [VOLUMES], in_cubes(np.max)),
    Case(
        "adaptive_max_pool1d",
        lambda x: ops.adaptive_max_pool1d(x, 2),
        [LINES],
        lambda x: x.reshape(3, 2, 2, 3).max(3),
    ),
    Case(
        "conv_transpose3d",
        lambda x, weight: ops.conv_transpose3d(x, weight, stride=2),
        [normal(3, 2, 2, 2, 2), normal(2, 3, 2, 2, 2)],
        lambda x, weight: np.einsum("ncdhw,coxyz->nodxhywz", x, weight).reshape(3, 3, 4, 4, 4),
    ),
    Case("dropout1d", ops.dropout1d, [LINES], None),
    Case("dropout3d", ops.dropout3d, [VOLUMES], None),
    Case(
        "FastGelu",
        ops.FastGelu(),
        [LINES],
        lambda x: x / (1 + np.exp(-1.702 * np.abs(x))) * np.exp(0.851 * (x - np.abs(x))),
    ),
]
