"""Generated convolutions against the reference kernel."""

import os
from dataclasses import replace

import numpy as np
import pytest

from autopar.engine.codegen import host
from autopar.engine.ir.builder import evaluate, trace
from autopar.engine.ir.primitives.elementwise import maximum
from autopar.engine.ir.primitives.windows import Convolution, Window
from autopar.engine.ir.types import TensorType
from autopar.engine.lowering import lower
from autopar.engine.lowering.program import KernelCall
from autopar.engine.runtime.executable import Executable

TARGETS = [
    host(),
    replace(host(), vector_bytes=32, registers=16, block_bytes=1024),
    replace(host(), vector_bytes=16),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("AUTOPAR_RANDOM_GRAPHS", 18))))
def test_all_three_results(seed):
    rng = np.random.default_rng(seed)
    windows = []
    for _ in range(rng.choice([1, 2, 2, 3])):
        size, stride, dilation = map(int, (rng.integers(1, 4), rng.integers(1, 4), rng.integers(1, 3)))
        windows.append(Window((size - 1) * dilation + int(rng.integers(1, 10)), size, stride, dilation))
    n, g, c, o = (
        int(rng.choice(sizes)) for sizes in ([0, 1, 2, 3, 3], [1, 1, 2], [1, 3, 16], [1, 5, 32, 70])
    )
    shapes = [
        (n, g, c, *(window.length for window in windows)),
        (g, o, c, *(window.size for window in windows)),
        (n, g, o, *(window.count for window in windows)),
    ]
    # Small integers, so that sums are exact in any order.
    arrays = [rng.integers(-3, 4, shape).astype([np.float32, np.float64][seed % 4 == 3]) for shape in shapes]

    def function(image, kernel, features):
        made = Convolution(tuple(windows))(image, kernel)
        features = features * maximum(made, 0)
        by_image = Convolution(tuple(windows), "image")(kernel, features)
        return [made + 1, by_image * image, kernel - Convolution(tuple(windows), "kernel")(image, features)]

    graph = trace(function, [TensorType(array.shape, array.dtype) for array in arrays])
    program = lower(graph)
    assert all(isinstance(call, KernelCall) for call in program.calls)
    results = Executable(program, None, TARGETS[seed % 3]).run(arrays, [])
    for result, expected in zip(results, evaluate(graph, arrays), strict=True):
        np.testing.assert_array_equal(result, expected)
