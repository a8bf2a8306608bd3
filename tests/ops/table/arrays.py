import numpy as np

import autopar
from autopar import Tensor, ops

from . import Case, booleans, integers, normal

X, MATRIX, LINE = normal(6, 4, 5), normal(6, 4), normal(6)


def methods(x):
    """Those that a NumPy array has too."""
    return (
        *(
            x.T,
            x.transpose(),
            x.transpose(1, 0, 2),
            x.transpose((2, 0, 1)),
            x.swapaxes(0, -1),
            x.mT,
            x.copy(),
        ),
        *(x.reshape(6, -1), x.reshape((-1, 5)), x.ravel(), x.flatten(), x.flatten("F"), x[:, :1].squeeze()),
        *(x.diagonal(1, 2, 0), x.clip(-1, 0.5)),
    )


def blocks_to_channels(x):
    return np.concatenate([x[:, :, row::2, column::2] for row in (0, 1) for column in (0, 1)], 1)


def channels_to_blocks(x):
    image = np.empty((6, 2, 4, 6))
    for place, channels in enumerate(np.split(x, 4, 1)):
        image[:, :, place // 2 :: 2, place % 2 :: 2] = channels
    return image


def strided(*masks, begin, end, strides):
    return lambda x: ops.StridedSlice(*masks)(x, begin, end, strides)


CASES = [
    Case(
        "repeat",
        lambda x: (x.repeat(2, 1, 3), x.repeat_interleave(2), x.repeat_interleave([1, 0, 2, 3], 1)),
        [normal(6, 4)],
        lambda x: (np.tile(x, (2, 1, 3)), x.repeat(2), x.repeat([1, 0, 2, 3], 1)),
    ),
    Case("methods", methods, [X], methods),
    Case(
        "methods of 2.x",
        lambda x: (
            x.flatten(1),
            x.flatten(end_dim=1),
            x.unsqueeze(dim=1),
            x[:1].expand(3, -1, 5),
            x.view(-1),
        ),
        [X],
        lambda x: (x.reshape(6, 20), x.reshape(24, 5), x[:, None], x[[0, 0, 0]], x.ravel()),
    ),
    Case(
        "methods of 1.x",
        lambda x: (x.resize(5, 5), x.resize((3,)), x.fill(2), x.itemset((1, 2), 9).ravel(), x.itemset(6, 9)),
        [MATRIX],
        lambda x: (
            *(np.append(x, 0).reshape(5, 5), x.flat[:3], x * 0 + 2),
            *(np.where(np.arange(24) == 6, 9, x.ravel()), np.where(x == x[1, 2], 9, x)),
        ),
    ),
    Case(
        "Shape DType Rank Size",
        lambda x: x + Tensor([*ops.Shape()(x), ops.Rank()(x), ops.Size()(x)], ops.DType()(x)),
        [MATRIX],
        lambda x: np.add(x, [6, 4, 2, 24]),
    ),
    Case(
        "from numbers",
        lambda: (ops.ScalarToArray()(2.0), ops.ScalarToTensor()(3), ops.TupleToArray()((1, 2, 3))),
        [],
        lambda: (np.float32(2), np.float32(3), np.int32([1, 2, 3])),
    ),
    Case("Fill", lambda: ops.Fill()(autopar.int8, (6, 2), 3), [], lambda: np.full((6, 2), 3, np.int8)),
    Case("full", lambda x: ops.full((6, 2), x), [normal()], lambda x: np.full((6, 2), x)),
    Case("Zeros", lambda: ops.Zeros()(6, autopar.bool_), [], lambda: np.zeros(6, bool)),
    Case("Ones", lambda: ops.Ones()((6, 2), autopar.float16), [], lambda: np.ones((6, 2), np.float16)),
    Case("ZerosLike", ops.ZerosLike(), [MATRIX], np.zeros_like),
    Case("OnesLike", ops.OnesLike(), [integers(0, 9, 6)], np.ones_like),
    Case("Eye", lambda: ops.Eye()(6, 4, autopar.int32), [], lambda: np.eye(6, 4, dtype=np.int32)),
    Case(
        "arange",
        lambda: (ops.arange(7), ops.arange(9, 0, -2)),
        [],
        lambda: (np.arange(7), np.arange(9, 0, -2)),
    ),
    Case(
        "arange float", lambda: ops.arange(1, 2, 0.15), [], lambda: np.arange(1, 2, 0.15).astype(np.float32)
    ),
    Case(
        "Range",
        lambda: ops.Range()(*(Tensor(number, autopar.int32) for number in (2, 19, 3))),
        [],
        lambda: np.arange(2, 19, 3),
    ),
    Case(
        "LinSpace",
        lambda a, b: ops.LinSpace()(a, b, 7),
        [normal(), normal()],
        lambda a, b: np.linspace(a, b, 7),
    ),
    Case("Reshape", lambda x: ops.Reshape()(x, (-1, 2, 5)), [X], lambda x: x.reshape(12, 2, 5)),
    Case("flatten", ops.flatten, [X], lambda x: x.reshape(6, 20)),
    Case("Transpose", lambda x: ops.Transpose()(x, (-1, 0, 1)), [X], lambda x: x.transpose(2, 0, 1)),
    Case(
        "movedim", lambda x: ops.movedim(x, (0, 1), (-1, 0)), [X], lambda x: np.moveaxis(x, (0, 1), (-1, 0))
    ),
    Case("ExpandDims", lambda x: ops.ExpandDims()(x, -1), [X], lambda x: x[..., None]),
    Case("Squeeze", ops.Squeeze((0, -1)), [normal(1, 6, 1, 1)], lambda x: x.reshape(6, 1)),
    Case("BroadcastTo", ops.BroadcastTo((2, -1, 3)), [normal(6, 1)], lambda x: np.broadcast_to(x, (2, 6, 3))),
    Case("Tile", lambda x: ops.Tile()(x, (2, 1, 3)), [MATRIX], lambda x: np.tile(x, (2, 1, 3))),
    Case("tile short", lambda x: x.tile((2,)), [booleans(6, 1)], lambda x: np.tile(x, 2)),
    Case("Concat", lambda *xs: ops.Concat(-1)(xs), [MATRIX, normal(6, 1)], lambda *xs: np.hstack(xs)),
    Case("Stack", lambda *xs: ops.Stack(1)(xs), [MATRIX, normal(6, 4)], lambda *xs: np.stack(xs, 1)),
    Case("Pack", lambda *xs: ops.Pack()(xs), [LINE, normal(6)], lambda *xs: np.stack(xs)),
    Case("Unstack", ops.Unstack(-1), [MATRIX], lambda x: list(x.T)),
    Case("Unpack", ops.Unpack(), [MATRIX], list),
    Case("Split", ops.Split(1, 2), [X], lambda x: np.split(x, 2, 1)),
    Case(
        "split",
        lambda x: (x.split(2, -1), x.split([1, 5])),
        [X],
        lambda x: (np.split(x, [2, 4], 2), x[:1], x[1:]),
    ),
    Case("chunk", lambda x: x.chunk(2, dim=2), [X], lambda x: np.split(x, [3], 2)),
    Case(
        "tensor_split",
        lambda x: (x.tensor_split(3, 2), x.tensor_split([1, 3], 1)),
        [X],
        lambda x: (np.array_split(x, 3, 2), np.split(x, [1, 3], 1)),
    ),
    Case("Slice", lambda x: ops.Slice()(x, (0, 1, -3), (6, -1, 2)), [X], lambda x: x[:, 1:, 2:4]),
    Case("StridedSlice", strided(begin=(0, -1), end=(9, 0), strides=(1, -2)), [X], lambda x: x[:, -1:0:-2]),
    Case(
        "StridedSlice ends", strided(1, 2, begin=(3, 2), end=(5, 3), strides=(1, 1)), [X], lambda x: x[:5, 2:]
    ),
    Case(
        "StridedSlice axes",
        strided(0, 0, 1, 2, 4, begin=(0, 0, -2), end=(1, 1, 0), strides=(1, 1, 1)),
        [X],
        lambda x: x[..., None, -2],
    ),
    Case("ReverseV2", ops.ReverseV2([1, -1]), [X], lambda x: np.flip(x, (1, 2))),
    Case(
        "roll",
        lambda x: (x.roll(7), x.roll((-1, 11), (1, 2))),
        [X],
        lambda x: (np.roll(x, 7), np.roll(x, (-1, 11), (1, 2))),
    ),
    Case("triangles", lambda x: (x.tril(-1), x.triu(2)), [X], lambda x: (np.tril(x, -1), np.triu(x, 2))),
    Case("Diag", ops.Diag(), [normal(3, 2)], lambda x: np.diag(x.ravel()).reshape(3, 2, 3, 2)),
    Case("diagonal", lambda x: ops.diagonal(x, -2, 1, 2), [X], lambda x: x.diagonal(-2, 1, 2)),
    Case("meshgrid", ops.meshgrid, [LINE, normal(3), normal(2)], np.meshgrid),
    Case("SpaceToDepth", ops.SpaceToDepth(2), [normal(6, 2, 4, 6)], blocks_to_channels),
    Case("DepthToSpace", ops.DepthToSpace(2), [normal(6, 8, 2, 3)], channels_to_blocks),
]
