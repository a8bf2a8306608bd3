"""The ops that are a few lines of others. Several share a case, since a case costs more than its ops do."""

import numpy as np
from scipy import ndimage, special
from scipy.spatial import distance

from autopar import Tensor, ops

from . import Case, booleans, integers, normal, uniform


def several(name, inputs, *pairs, **settings):
    """Each pair is a function of tensors and its oracle. Both take as many of the inputs as the pair's third item."""

    def side(which):
        return lambda *xs: [pair[which](*xs[: pair[2] if pair[2:] else None]) for pair in pairs]

    return Case(name, side(0), inputs, side(1), **{"order": 1, **settings})


def assigned(x, index, value, accumulate=False):
    x = x.copy()
    np.add.at(x, index, value) if accumulate else x.__setitem__(index, value)
    return x


def running(x, choose):
    """Of ties the last wins."""
    places = np.stack([end - choose(x[:, end::-1], 1) for end in range(x.shape[1])], 1)
    return np.take_along_axis(x, places, 1), places


def windows(x):
    """Of size (2, 3), dilation (2, 1), padding 1 and stride (1, 2)."""
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    found = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, :, ::2, ::2]
    return found.transpose(0, 1, 4, 5, 2, 3).reshape(len(x), x.shape[1] * 6, -1)


def overlap_added(columns):
    places = windows(np.arange(1, 121).reshape(3, 2, 4, 5))
    return np.bincount(places.ravel(), columns.ravel())[1:].reshape(3, 2, 4, 5)


def sampled(x, grid, mode, order=1, corners=False):
    lengths = np.array(x.shape[2:])
    at = (grid[..., ::-1] + 1) / 2 * (lengths - corners) - 0.5 * (not corners)
    return np.array(
        [
            [
                ndimage.map_coordinates(plane, np.moveaxis(own, -1, 0), order=order, mode=mode)
                for plane in image
            ]
            for image, own in zip(x, at, strict=True)
        ]
    )


def attention(q, k, v, hidden, shift=0.0):
    """Of [batch, heads, length, width], with two heads of queries for each of keys."""
    scores = q @ k.repeat(2, 1).swapaxes(2, 3) * 0.5 + shift
    return special.softmax(np.where(hidden, -np.inf, scores), -1) @ v.repeat(2, 1)


def cosine(x, y):
    return (x * y).sum(1) / length(x) / length(y)


def length(x):
    return np.linalg.norm(x, axis=1)


def edited(x, y):
    x = x.copy()
    x[1:].add_(y[1:], alpha=2).clamp_(min=-1)
    x.T[0].mul_(y[:, 1]).masked_fill_(y[:, 0] > 0, 3.0)
    x[0, 1:].copy_(y[0, :1])
    return x


def edited_array(x, y):
    x = x.copy()
    x[1:] = np.maximum(x[1:] + 2 * y[1:], -1)
    x[:, 0] = np.where(y[:, 0] > 0, 3.0, x[:, 0] * y[:, 1])
    x[0, 1:] = y[0, 0]
    return x


WINDOW = (2, 3), (2, 1), 1, (1, 2)
OFFSETS = np.arange(5) - np.arange(3)[:, None]
SIGNS = np.array([1, -1, -1, 1, -1, 1], np.int32)
ANCHORS = np.array([[0.0, 0, 10, 10], [5, 5, 12, 14], [0, 0, 10, 10]])
TRUTHS = np.array([[1.0, 2, 8, 9], [0, 0, 4, 4], [20, 20, 30, 30]])
SCALES = (0.0, 0.0, 0.0, 0.1), (1.0, 1.0, 2.0, 1.0)
EDGES = (
    np.array([0.0, -0.0, 0, np.inf, -np.inf, np.nan, 1e30, -2]),
    np.array([0.0, 1, -0.0, np.inf, -np.inf, 1, 1e30, np.nan]),
)

CASES = [
    several(
        "formulas",
        [uniform(0.1, 0.9, 6, 2), uniform(0.5, 2, 6, 2)],
        *((getattr(ops, name), getattr(np, name), 1) for name in ("deg2rad", "rad2deg", "exp2", "sinc")),
        *((getattr(ops, name), getattr(np, name)) for name in ("logaddexp", "logaddexp2", "hypot")),
        (ops.Xlogy(), special.xlogy),
        (lambda x, y: ops.frac(-y), lambda x, y: np.modf(-y)[0]),
        (lambda x: ops.logit(x, 0.2), lambda x: special.logit(x.clip(0.2, 0.8)), 1),
        (lambda x, y: ops.Addcmul()(x, x, y, 2), lambda x, y: x + 2 * x * y),
        (lambda x, y: ops.Addcdiv()(x, x, y, 2), lambda x, y: x + 2 * x / y),
        (lambda x, y: ops.Lerp()(x, y, 0.25), lambda x, y: 0.75 * x + 0.25 * y),
        (ops.softmin, lambda x: special.softmax(-x, -1), 1),
        (ops.tanhshrink, lambda x: x - np.tanh(x), 1),
        (lambda x: ops.threshold(x, 0.5, 7), lambda x: np.where(x > 0.5, x, 7), 1),
        (ops.swiglu, lambda x: x[:, :1] * special.expit(x[:, :1]) * x[:, 1:], 1),
    ),
    several(
        "zeros, infinities and NaN",
        EDGES,
        *((getattr(ops, name), getattr(np, name), 1) for name in ("signbit", "isposinf", "isneginf")),
        *((getattr(ops, name), getattr(np, name)) for name in ("fmax", "fmin", "copysign", "hypot")),
        (ops.logaddexp, np.errstate(invalid="ignore")(lambda x, y: np.logaddexp(x, y))),
        (lambda x, y: ops.xlogy(x[:3], y[:3]), lambda x, y: np.zeros(3)),
        (lambda x, y: ops.heaviside(x[:5], y[:5]), lambda x, y: np.heaviside(x[:5], y[:5])),
        (lambda x, y: (ops.nansum(x[5::2]), ops.nanmean(x[5::2])), lambda x, y: (-2.0, -2.0)),
        (
            lambda x: (ops.FloatStatus()(x), ops.FloatStatus()(x[:3])),
            lambda x: tuple(np.float32([[1], [0]])),
            1,
        ),
        order=0,
    ),
    several(
        "integers",
        [integers(-99, 99, 8), np.array([0, 1, 2, 3, 5, 8, 30, 31], np.int32)],
        (
            lambda x: (ops.reduce_sum(x), ops.trace(x.view(2, 4))),
            lambda x: tuple(np.int32([x.sum(), x[0] + x[5]])),
            1,
        ),
        (ops.bitwise_left_shift, np.left_shift),
        (ops.bitwise_right_shift, np.right_shift),
        (lambda x: ops.bucketize(x, [-9, 0, 40]), lambda x: np.int32(np.searchsorted([-9, 0, 40], x)), 1),
        (lambda x: ops.FillV2()((3,), x[0]), lambda x: np.full(3, x[0]), 1),
        (lambda x: ops.Meshgrid("ij")((x, x[:2])), lambda x: np.meshgrid(x, x[:2], indexing="ij"), 1),
        (lambda x: ops.StopGradient()(x), lambda x: x, 1),
    ),
    several(
        "products",
        [normal(6, 3), normal(3, 3)],
        (lambda x, w: ops.addmm(x, x, w, beta=2, alpha=3), lambda x, w: 2 * x + 3 * x @ w),
        (lambda x, w: ops.addmv(x[:, 0], x, w[0], beta=0), lambda x, w: x @ w[0]),
        (lambda x, w: ops.addr(x, x[:, 0], w[0]), lambda x, w: x + np.outer(x[:, 0], w[0])),
        (lambda x, w: ops.baddbmm(x, x[None], w[None]), lambda x, w: (x + x @ w)[None]),
        (
            lambda x, w: ops.addbmm(w, x.reshape(2, 3, 3), ops.stack([w, w])),
            lambda x, w: w + (x[:3] + x[3:]) @ w,
        ),
        (lambda x, w: (ops.inner(x, w), ops.Dense()(x, w)), lambda x, w: (np.inner(x, w),) * 2),
        (lambda x, w: ops.kron(x, w[0]), lambda x, w: np.kron(x, w[0])),
        (lambda x, w: ops.cross(x, w[:1]), lambda x, w: np.cross(x, w[:1])),
    ),
    several(
        "stacking",
        [normal(6, 4)],
        *(
            (
                lambda x, name=name: getattr(ops, name)([x[:, 0], x[:, 1]]),
                lambda x, name=name: getattr(np, name)([x[:, 0], x[:, 1]]),
            )
            for name in ("hstack", "vstack", "dstack", "column_stack")
        ),
        (lambda x: (ops.vsplit(x, 2), ops.hsplit(x, [1])), lambda x: (np.vsplit(x, 2), np.hsplit(x, [1]))),
        (lambda x: ops.dsplit(x[None], 2), lambda x: np.dsplit(x[None], 2)),
        (lambda x: ops.SplitWithSize()(x, [1, 3], 1), lambda x: np.hsplit(x, [1])),
        (
            lambda x: (ops.flipud(x), ops.fliplr(x), ops.rot90(x, 3)),
            lambda x: (x[::-1], x[:, ::-1], np.rot90(x, 3)),
        ),
        (lambda x: ops.diagflat(x[:, 0], -1), lambda x: np.diagflat(x[:, 0], -1)),
        (lambda x: ops.diff(x, 2, 0, x[:1]), lambda x: np.diff(x, 2, 0, x[:1])),
        (
            lambda x: (ops.Tril(1)(x), ops.Triu()(x), ops.Roll(1, 1)(x)),
            lambda x: (np.tril(x, 1), np.triu(x), np.roll(x, 1, 1)),
        ),
    ),
    several(
        "replacing",
        [normal(6, 4), np.array([3, 0, 3, 1, 2, 1], np.int32), booleans(6, 4)],
        (lambda x, i: ops.index_fill(x, 1, i[:2], 2.0), lambda x, i: assigned(x, np.s_[:, i[:2]], 2.0), 2),
        (lambda x: ops.select_scatter(x, x[:, 0], 1, 2), lambda x: assigned(x, np.s_[:, 2], x[:, 0]), 1),
        (lambda x: ops.slice_scatter(x, x[:3], 0, 1, None, 2), lambda x: assigned(x, np.s_[1::2], x[:3]), 1),
        (lambda x, i: x.index_add(i, x, 0), lambda x, i: assigned(x, i, x, True), 2),
        (lambda x, i: x.index_put([i, i], x[:, 0], True), lambda x, i: assigned(x, (i, i), x[:, 0], True), 2),
        (
            lambda x, i, mask: x.masked_scatter(mask, x),
            lambda x, i, mask: assigned(x, mask, x.ravel()[: mask.sum()]),
        ),
        (
            ops.ReverseSequence(1),
            lambda x, i: np.array([[*row[:n][::-1], *row[n:]] for row, n in zip(x, i, strict=True)]),
            2,
        ),
    ),
    several(
        "statistics",
        [normal(6, 4), normal(6, 4)],
        (ops.aminmax, lambda x: (x.min(0), x.max(0)), 1),
        (
            lambda x: (ops.var_mean(x, 1), ops.std_mean(x, 0, 1)),
            lambda x: (x.var(1), x.mean(1), x.std(0, ddof=1), x.mean(0)),
            1,
        ),
        (ops.median, lambda x: (np.sort(x)[:, 1], np.argsort(x)[:, 1]), 1),
        (lambda x: ops.cummax(x, 1), lambda x: running(x, np.argmax), 1),
        (
            lambda x: ops.cummin(x, 1),
            lambda x: (running(x, np.argmin)[0], np.int32(running(x, np.argmin)[1])),
            1,
        ),
        (ops.LpNorm([0], 3, True), lambda x: np.linalg.norm(x, 3, 0, True), 1),
        (lambda x, y: ops.dist(x, y, 1), lambda x, y: abs(x - y).sum()),
        (ops.cdist, distance.cdist),
        (ops.cosine_similarity, cosine),
        (
            lambda *xs: ops.clip_by_norm(xs, 2.0),
            lambda *xs: [x * 2 / (np.linalg.norm(xs) + 1e-6) for x in xs],
        ),
        (lambda x, y: ops.RmsNorm(0.0)(x, y[0])[0], lambda x, y: x * y[0] * 2 / length(x)[:, None]),
    ),
    several(
        "margins",
        [normal(6, 4), normal(6, 4), SIGNS],
        (
            lambda x, y, s: ops.soft_margin_loss(x[:, 0], s),
            lambda x, y, s: np.log1p(np.exp(-x[:, 0] * s)).mean(),
        ),
        (
            lambda x, y, s: ops.hinge_embedding_loss(x[:, 0], s),
            lambda x, y, s: np.where(s > 0, x[:, 0], (1 - x[:, 0]).clip(0)).mean(),
        ),
        (
            lambda x, y, s: ops.margin_ranking_loss(x.T, y.T, s),
            lambda x, y, s: (s * (y - x).T).clip(0).mean(),
        ),
        (
            ops.cosine_embedding_loss,
            lambda x, y, s: np.where(s > 0, 1 - cosine(x, y), cosine(x, y).clip(0)).mean(),
        ),
        (
            lambda x, y, s: ops.triplet_margin_loss(x, y, x * y, eps=0.0, swap=True),
            lambda x, y, s: (
                (1 + length(x - y) - np.minimum(length(x - x * y), length(y - x * y))).clip(0).mean()
            ),
        ),
    ),
    several(
        "patches",
        [normal(3, 2, 4, 5), normal(3, 12, 12), normal(3, 4, 2, 2)],
        (lambda x: ops.unfold(x, *WINDOW), windows, 1),
        (lambda x, y: ops.fold(y, (4, 5), *WINDOW), lambda x, y: overlap_added(y), 2),
        (
            lambda x, y, z: ops.pixel_shuffle(z, 2),
            lambda x, y, z: z.reshape(3, 2, 2, 2, 2).transpose(0, 3, 1, 4, 2).reshape(3, 1, 4, 4),
        ),
        (lambda x, y, z: ops.pixel_unshuffle(z, 2), lambda x, y, z: z.reshape(3, 16, 1, 1)),
        (lambda x, y, z: ops.channel_shuffle(z, 2), lambda x, y, z: z[:, [0, 2, 1, 3]]),
    ),
    several(
        "grids",
        [normal(3, 2, 4, 5), uniform(-1.6, 1.6, 3, 2, 3, 2), normal(3, 2, 3)],
        (ops.GridSampler2D(), lambda x, grid: sampled(x, grid, "grid-constant"), 2),
        (
            ops.GridSampler2D("bilinear", "reflection", True),
            lambda x, grid: sampled(x, grid, "mirror", 1, True),
            2,
        ),
        (
            lambda x, grid: ops.GridSampler3D("nearest", "border")(
                x[:, None], ops.cat([grid, -grid[..., :1]], -1)[:, None]
            ),
            lambda x, grid: sampled(
                x[:, None], np.concatenate([grid, -grid[..., :1]], -1)[:, None], "nearest", 0
            ),
            2,
        ),
        (
            lambda x, grid, theta: ops.affine_grid(theta, (3, 1, 1, 2)),
            lambda x, grid, theta: (np.array([[-0.5, 0, 1], [0.5, 0, 1]]) @ theta.swapaxes(1, 2))[:, None],
        ),
    ),
    several(  # with MindSpore 2.10's answers
        "boxes",
        [ANCHORS, TRUTHS, np.array([[0.1, 0.2, -0.3, 0.1], [-0.2, 0, 0.1, 9]])],
        (
            lambda x, y: ops.IOU()(x[:2], y),
            lambda x, y: np.array([[0.5289256, 0.1612903], [0.2066116, 0], [0, 0]]),
            2,
        ),
        (lambda x, y: ops.IOU("iof")(x[:2], y), lambda x, y: np.array([[1, 0.3125], [1, 0], [0, 0]]), 2),
        (
            lambda x, y: ops.CheckValid()(y, Tensor([9.0, 10, 1])),
            lambda x, y: np.array([False, True, False]),
            2,
        ),
        (
            lambda x, y: ops.BoundingBoxEncode(*SCALES)(x, y)[:2],
            lambda x, y: np.array(
                [[-0.0454545, 0.0454545, -0.1592269, -0.4184537], [-0.8125, -0.75, -0.2350018, -0.7931472]]
            ),
            2,
        ),
        (
            lambda x, y, deltas: ops.BoundingBoxDecode((12, 13), *SCALES)(x[:2], deltas),
            lambda *_: np.array([[3.581536, 0.9822845, 8.618464, 11], [2.514389, 0, 11.285611, 11]]),
        ),
        order=0,
        tolerance=1e-5,
    ),
    several(
        "FlashAttentionScore",
        [normal(3, 4, 3, 2), normal(3, 2, 5, 2), normal(3, 2, 5, 2), normal(1, 4, 3, 5)],
        (
            lambda q, k, v, shift: ops.FlashAttentionScore(4, 1.0, 0.5, 1, 1, input_layout="BNSD")(
                q, k, v, shift, None, None, Tensor(np.uint8(OFFSETS == 1))
            )[3],
            lambda q, k, v, shift: attention(q, k, v, (OFFSETS > 0) | (OFFSETS < -1), shift),
        ),
        (
            lambda *xs: ops.flash_attention_score(
                *(x.permute(2, 0, 1, 3).flatten(2) for x in xs),
                4,
                scalar_value=0.5,
                input_layout="SBH",
                sparse_mode=3,
            ),
            lambda *xs: attention(*xs, OFFSETS > 2).transpose(2, 0, 1, 3).reshape(3, 3, 8),
            3,
        ),
    ),
    several(
        "rotary_position_embedding",
        [normal(6, 4), normal(4), normal(4)],
        (ops.rotary_position_embedding, lambda x, c, s: x * c + x[:, [2, 3, 0, 1]] * [-1, -1, 1, 1] * s),
        (
            lambda *xs: ops.rotary_position_embedding(*xs, 1),
            lambda x, c, s: x * c + x[:, [1, 0, 3, 2]] * [-1, 1, -1, 1] * s,
        ),
    ),
    several(
        "vmap and in-place methods",
        [normal(6, 3), normal(6, 3)],
        (edited, edited_array),
        (
            lambda x, y: ops.vmap(lambda row, whole: (whole @ row, row.sum()), (0, None), (1, 0))(x, y),
            lambda x, y: (y @ x.T, x.sum(1)),
        ),
    ),
    Case(
        "random", lambda x: (ops.gumbel_softmax(x), ops.randint_like(x, 0, 9)), [normal(6, 4)], None, order=1
    ),
]
