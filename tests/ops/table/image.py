import math

import numpy as np
from scipy import ndimage

from autopar import nn, ops

from . import Case, integers, normal, uniform


def sampled(plane, *positions, order=1):
    return ndimage.map_coordinates(plane, np.broadcast_arrays(*positions), order=order, mode="nearest")


def resized(*positions, order=1):
    return lambda x: np.array(
        [[sampled(p, *np.ix_(*positions), order=order) for p in sample] for sample in x]
    )


def centres(length, count):
    return (np.arange(count) + 0.5) * length / count - 0.5


def cubic(x, count):
    def kernel(d, a=-0.5):
        return (a + 2) * d**3 - (a + 3) * d**2 + 1 if d <= 1 else a * (d**3 - 5 * d**2 + 8 * d - 4)

    matrix = np.zeros((x.shape[-1], count))
    for column, position in enumerate(centres(x.shape[-1], count)):
        for source in range(math.floor(position) - 1, math.floor(position) + 3):
            if 0 <= source < len(matrix):
                matrix[source, column] = kernel(abs(source - round(position * 1024) / 1024))
    return (x @ matrix / matrix.sum(0)).swapaxes(-1, -2)


def crops(order):
    def oracle(x, boxes, indices):
        found = np.zeros((len(boxes), 3, 2, x.shape[3]))
        for box, channel in np.ndindex(len(boxes), x.shape[3]):
            y1, x1, y2, x2 = boxes[box] * [3, 4, 3, 4]
            rows, columns = np.ix_(np.linspace(y1, y2, 3), np.linspace(x1, x2, 2))
            inside = (rows >= 0) & (rows <= 3) & (columns >= 0) & (columns <= 4)
            values = sampled(x[indices[box], ..., channel], rows, columns, order=order)
            found[box, ..., channel] = np.where(inside, values, 7)
        return found

    return oracle


def warp(order):
    def oracle(x, flow):
        rows, columns = np.indices(flow.shape[2:])
        pairs = zip(x, flow, strict=True)
        return np.array([[sampled(p, rows + f[1], columns + f[0], order=order) for p in s] for s, f in pairs])

    return oracle


def correlation_case(pad, size, displacement, stride1, stride2):
    def oracle(a, b):
        a, b = (np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]) for x in (a, b))
        half, reach = size // 2, displacement // stride2
        rows, columns = (range(displacement + half, n - displacement - half, stride1) for n in a.shape[2:])
        shifts = [stride2 * i for i in range(-reach, reach + 1)]

        def patch(x, row, column):
            return x[:, :, row - half : row + half + 1, column - half : column + half + 1]

        volume = [
            [[(patch(a, y, x) * patch(b, y + i, x + j)).mean((1, 2, 3)) for x in columns] for y in rows]
            for i in shifts
            for j in shifts
        ]
        return np.moveaxis(volume, -1, 0)

    settings = (pad, size, displacement, stride1, stride2)
    return Case(
        f"Correlation {settings}",
        ops.Correlation(*settings),
        [normal(3, 3, 7, 8), normal(3, 3, 7, 8)],
        oracle,
    )


def boxes():
    return [normal(3, 4, 5, 3), uniform(-0.2, 1.2, 6, 4), integers(0, 3, 6)]


PAIRS = ((1, 0), (0, 0), (2, 3))

CASES = [
    Case("Flatten", ops.Flatten(), [normal(3, 2, 4)], lambda x: x.reshape(3, 8)),
    Case("Pad", ops.Pad(PAIRS), [normal(2, 3, 4)], lambda x: np.pad(x, PAIRS)),
    Case(
        "nn.Pad reflect", nn.Pad(PAIRS, "REFLECT"), [normal(2, 3, 4)], lambda x: np.pad(x, PAIRS, "reflect")
    ),
    Case(
        "nn.Pad symmetric",
        nn.Pad(PAIRS, "SYMMETRIC"),
        [normal(2, 3, 3)],
        lambda x: np.pad(x, PAIRS, "symmetric"),
    ),
    Case(
        "pad and crop",
        lambda x: ops.pad(x, (1, -2, 0, 1), value=2.5),
        [normal(3, 2, 4)],
        lambda x: np.pad(x[..., :2], ((0, 0), (0, 1), (1, 0)), constant_values=2.5),
    ),
    Case(
        "pad replicate",
        lambda x: ops.pad(x, (3, 1), "replicate"),
        [normal(3, 2)],
        lambda x: x[:, [0, 0, 0, 0, 1, 1]],
    ),
    Case(
        "pad circular",
        lambda x: ops.pad(x, (1, 2), "circular"),
        [normal(3, 3)],
        lambda x: x[:, [2, 0, 1, 2, 0, 1]],
    ),
    Case(
        "ResizeNearestNeighbor",
        ops.ResizeNearestNeighbor((5, 2)),
        [integers(0, 99, 3, 2, 2, 5)],
        lambda x: x[:, :, [0, 0, 0, 1, 1]][..., [0, 2]],
    ),
    Case(
        "ResizeNearestNeighbor corners",
        ops.ResizeNearestNeighbor((3, 3), True),
        [normal(3, 2, 2, 6)],
        lambda x: x[:, :, [0, 1, 1]][..., [0, 3, 5]],
    ),
    Case(
        "ResizeBilinear",
        ops.ResizeBilinear((5, 2)),
        [normal(3, 2, 3, 5)],
        resized(np.arange(5) * 0.6, [0, 2.5]),
    ),
    Case(
        "ResizeBilinear corners",
        ops.ResizeBilinear((4, 1), True),
        [normal(3, 2, 3, 2)],
        resized(np.linspace(0, 2, 4), [0]),
    ),
    Case(
        "ResizeBilinearV2",
        lambda x: ops.ResizeBilinearV2(False, True)(x, (5, 2)),
        [normal(3, 2, 3, 5)],
        resized(centres(3, 5), centres(5, 2)),
    ),
    Case(
        "Upsample", nn.Upsample(scale_factor=2.0), [normal(3, 2, 2, 3)], lambda x: x.repeat(2, 2).repeat(2, 3)
    ),
    Case(
        "interpolate nearest-exact",
        lambda x: ops.interpolate(x, 3, mode="nearest-exact"),
        [normal(3, 2, 5)],
        resized(centres(5, 3), order=0),
    ),
    Case(
        "interpolate linear by a factor",
        lambda x: ops.interpolate(x, None, 1.5, "linear"),
        [normal(3, 2, 3)],
        resized((np.arange(4) + 0.5) / 1.5 - 0.5),
    ),
    Case(
        "interpolate trilinear",
        lambda x: ops.interpolate(x, 3, mode="trilinear", align_corners=True),
        [normal(3, 1, 2, 2, 2)],
        resized(*[[0, 0.5, 1]] * 3),
    ),
    Case(
        "interpolate bicubic",
        lambda x: ops.interpolate(x, (6, 3), mode="bicubic"),
        [normal(3, 1, 4, 5)],
        lambda x: cubic(cubic(x, 3), 6),
    ),
    Case(
        "interpolate area",
        lambda x: ops.interpolate(x, 2, mode="area"),
        [normal(3, 2, 6)],
        lambda x: x.reshape(3, 2, 2, 3).mean(3),
    ),
    Case(
        "CropAndResize",
        lambda *inputs: ops.CropAndResize("bilinear", 7.0)(*inputs, (3, 2)),
        boxes(),
        crops(1),
    ),
    Case(
        "CropAndResize nearest",
        lambda *inputs: ops.CropAndResize("nearest", 7.0)(*inputs, (3, 2)),
        boxes(),
        crops(0),
    ),
    Case(
        "CropAndResize bilinear_v2",
        lambda *inputs: ops.CropAndResize("bilinear_v2")(*inputs, (5, 2)),
        [normal(3, 8, 8, 1), np.array([[0.3, 0.15, 0.55, 0.7]]), np.array([1])],
        lambda x, *_: resized(centres(3, 5), centres(5, 2))(x[None, 1:2, 2:5, 1:6, 0])[0, ..., None],
    ),
    Case(
        "CropAndResize bilinear_v2 past the edge",
        lambda *inputs: ops.CropAndResize("bilinear_v2", 9.0)(*inputs, (5, 5)),
        [normal(3, 4, 4, 1), np.array([[0.1, 0.1, 1.1, 1.1]]), np.array([1])],
        lambda x, *_: np.pad(x[1:2], [(0, 0), (0, 1), (0, 1), (0, 0)], "edge"),
    ),
    Case("Resample2D", ops.Resample2D(), [normal(3, 3, 4, 5), 2 * normal(3, 2, 4, 5)], warp(1)),
    Case(
        "Resample2D nearest",
        ops.Resample2D(bilinear=False),
        [normal(3, 2, 4, 5), normal(3, 2, 3, 3)],
        warp(0),
    ),
    correlation_case(2, 1, 2, 1, 2),
    correlation_case(3, 3, 3, 2, 2),
    correlation_case(0, 3, 1, 2, 1),
]
