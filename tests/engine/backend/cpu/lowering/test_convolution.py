"""Generated convolutions against the reference kernel."""

import os
from dataclasses import replace

import numpy as np
import pytest

from autopar.engine.backend.cpu.codegen.target import AVX2, AVX512, NEON
from autopar.engine.backend.cpu.executable import CpuExecutable
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.backend.cpu.lowering.program import KernelCall
from autopar.engine.ir.builder import evaluate, trace
from autopar.engine.ir.primitives.elementwise import maximum
from autopar.engine.ir.primitives.reduction import reduce
from autopar.engine.ir.primitives.shape import broadcast
from autopar.engine.ir.primitives.windows import Convolution, Window
from autopar.engine.ir.types import TensorType

# Groups, and the channels in and out of each.
CHANNELS = [
    (1, 1, 5),
    (1, 3, 32),
    (1, 16, 70),
    (1, 19, 13),
    (2, 16, 1),
    (3, 5, 20),
    (21, 1, 1),
    (16, 1, 2),
    (5, 4, 4),
    (1, 12, 6),
]


def shapes_of(convolution, batch, groups, before, after):
    return [
        (batch, groups, before, *map(len, convolution.inside)),
        (groups, after, before, *(window.size for window in convolution.windows)),
        (batch, groups, after, *(window.count for window in convolution.windows)),
    ]


def check(convolution, arrays, target, threads=1, shapes=None):
    shapes = shapes or [array.shape for array in arrays]

    def function(*operands):
        image, kernel, features = map(broadcast, operands, shapes)
        made = convolution(image, kernel)
        features = features * maximum(made, 0)
        by_image = replace(convolution, result="image")(kernel, features)
        by_kernel = replace(convolution, result="kernel")(image, features)
        return [
            made + 1,
            reduce("sum", made, [0, *range(3, made.ndim)]),
            reduce("max", made, [0, *range(3, made.ndim)]),
            by_image * image,
            kernel - by_kernel,
        ]

    graph = trace(function, [TensorType(array.shape, array.dtype) for array in arrays])
    program = lower(graph)
    assert all(isinstance(call, KernelCall) for call in program.calls)
    results = CpuExecutable(program, None, target, threads, task_cost=0).run(arrays, [])
    for result, expected in zip(results, evaluate(graph, arrays), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("seed", range(int(os.environ.get("AUTOPAR_RANDOM_GRAPHS", 30))))
def test_all_three_results(seed):
    rng = np.random.default_rng(seed)
    windows, padding = [], []
    for _ in range(rank := rng.choice([1, 2, 2, 2, 3])):
        size, stride, dilation = (int(rng.choice(each)) for each in ([1, 2, 3, 3], [1, 1, 2, 3], [1, 1, 2]))
        padding.append(tuple(int(side) for side in rng.choice([0, 0, 1, 1, 3], 2)))
        length = int(rng.integers(1, [400, 24, 7][rank - 1])) + sum(padding[-1])
        windows.append(Window(max(length, (size - 1) * dilation + 1), size, stride, dilation))
    convolution = Convolution(tuple(windows), padding=tuple(padding))
    shapes = shapes_of(convolution, int(rng.choice([1, 2, 3, 5])), *CHANNELS[seed % len(CHANNELS)])
    # Small integers, so that sums are exact in any order.
    stored = [[1 if rng.random() < 0.4 * (seed % 4 == 1) else size for size in shape] for shape in shapes]
    arrays = [rng.integers(-2, 3, shape).astype([np.float32, np.float64][seed % 7 == 3]) for shape in stored]
    target = [AVX512, AVX2, NEON][seed % 3]
    target = replace(target, block_bytes=int(rng.choice([1024, target.block_bytes])))
    check(convolution, arrays, target, threads=int(rng.choice([1, 1, 1, 2, 5])), shapes=shapes)


@pytest.mark.parametrize(("batch", "stride"), [(0, 1), (3, 1), (3, 2)])
def test_pointwise(batch, stride):
    convolution, rng = Convolution((Window(7, 1, stride),) * 2), np.random.default_rng(0)
    shapes = shapes_of(convolution, batch, 1, 20, 33)
    check(convolution, [rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes], AVX2)


def test_padding_is_zeros_and_not_the_neighbouring_row():
    convolution = Convolution((Window(6, 3),) * 2, padding=((1, 1),) * 2)
    image, kernel, _ = (np.ones(shape, np.float32) for shape in shapes_of(convolution, 2, 1, 16, 16))
    image[0, 0, 0, -1, -1] = np.nan
    graph = trace(lambda *x: [convolution(*x)], [TensorType(x.shape, x.dtype) for x in (image, kernel)])
    expected = np.tile(16.0 * np.outer([2, 3, 3, 2], [2, 3, 3, 2]), (2, 1, 16, 1, 1))
    expected[0, ..., -2:, -2:] = np.nan
    np.testing.assert_array_equal(evaluate(graph, [image, kernel])[0], expected)
    np.testing.assert_array_equal(CpuExecutable(lower(graph), None).run([image, kernel], [])[0], expected)
