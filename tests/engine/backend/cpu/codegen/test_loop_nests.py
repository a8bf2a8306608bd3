"""Sorts, cumulative sums, transposes and lookups, at the sizes at which their generators change method."""

import numpy as np
import pytest

from autopar.engine.backend.cpu.codegen.target import AVX2, AVX512, NEON
from autopar.engine.backend.cpu.executable import CpuExecutable
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.backend.cpu.lowering.program import KernelCall
from autopar.engine.backend.cpu.lowering.threads import parallelize
from autopar.engine.ir.builder import evaluate, trace
from autopar.engine.ir.primitives.contraction import Contract
from autopar.engine.ir.primitives.indexing import Gather
from autopar.engine.ir.primitives.reduction import Argsort, CumulativeSum
from autopar.engine.ir.primitives.shape import slice_axis, transpose
from autopar.engine.ir.types import BFLOAT16, TensorType

DTYPES = ["bool", "int8", "uint16", "int32", "int64", "uint64", "float16", BFLOAT16, "float32", "float64"]
TARGETS = [AVX512, AVX2, NEON]


def graph_of(function, *arrays):
    return trace(function, [TensorType(array.shape, array.dtype) for array in arrays])


def compiled(function, *arrays, target=AVX512, threads=1):
    program = lower(graph_of(function, *arrays))
    assert all(isinstance(call, KernelCall) for call in program.calls)
    return CpuExecutable(program, None, target, threads, task_cost=0).run(arrays, [])


def with_ties_and_corners(shape, dtype):
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        x, corners = random.integers(limits.min, limits.max, shape, dtype), [limits.min, limits.max, 0, 1]
    else:
        x, corners = (
            random.standard_normal(shape).astype(dtype),
            [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0],
        )
    return np.where(random.random(shape) < 0.2, random.choice(np.array(corners, dtype), shape), x)


def python_order(row, descending):
    keys = [
        (x != x, 0 if x != x else x) for x in (row if row.dtype.kind in "biu" else row.astype(float)).tolist()
    ]
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)  # stable either way


@pytest.mark.parametrize("number", range(len(DTYPES)))
@pytest.mark.parametrize(("length", "count"), [(13, None), (301, None), (301, 5), (1001, 90)])
def test_sorts_are_stable_with_nan_greatest(number, length, count):
    axis, descending = number % 2, (number // 2 + length + (count or 0)) % 2 == 1
    rows = with_ties_and_corners((5, length), DTYPES[number])
    x = np.moveaxis(rows, 1, axis).copy()
    (found,) = compiled(lambda x: [Argsort(axis, descending, count)(x)], x, target=TARGETS[number % 3])
    expected = [python_order(row, descending)[:count] for row in rows]
    assert np.moveaxis(found, axis, 1).tolist() == expected
    np.testing.assert_array_equal(Argsort(axis, descending, count).evaluate(x), found, strict=True)


def test_the_top_k_of_rows_that_defeat_a_threshold():
    rising, masked = np.arange(1003, dtype=np.float32), np.full(1003, -np.inf, np.float32)
    masked[[500, 1002]] = 1
    rows = np.stack([rising, -rising, masked, masked * np.nan, rising % 32])
    (found,) = compiled(lambda x: [Argsort(1, True, 16)(x)], rows, threads=2)
    assert found.tolist() == [python_order(row, True)[:16] for row in rows]


@pytest.mark.parametrize("number", range(len(DTYPES)))
def test_cumulative_sums_are_the_references_bit_for_bit(number):
    x = with_ties_and_corners((3, 21, 70), DTYPES[number])
    if x.dtype.kind not in "biu":
        x = np.where(np.isfinite(x), x, x.dtype.type(3))

    def sums(x):
        return [
            *(CumulativeSum(axis)(x) for axis in range(3)),
            CumulativeSum(2)(slice_axis(x, 2, range(70)[::-1])),
        ]

    found = compiled(sums, x, target=TARGETS[number % 3], threads=1 + number % 2)
    for ours, expected in zip(found, evaluate(graph_of(sums, x), [x]), strict=True):
        assert ours.tobytes() == expected.tobytes()


def test_a_float32_cumulative_sum_keeps_counting():
    x = np.array([2**24, *[1] * 40], np.float32)
    assert compiled(lambda x: [CumulativeSum(0)(x)], x)[0][-1] == 2**24 + 40


@pytest.mark.parametrize("primitive", [CumulativeSum(1), Argsort(1)])
def test_threads_share_the_rows(primitive):
    (call,) = lower(trace(lambda x: [primitive(x)], [TensorType((512, 512), np.dtype("float32"))])).calls
    assert [[task.kernel.loops for task in region] for region in parallelize(call, 2)] == [[(256,)] * 2]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "int64"])
def test_transposes_in_tiles(dtype, target):
    a, b = (with_ties_and_corners(shape, dtype) for shape in ((37, 2, 19), (19, 2, 37)))
    copy, total = compiled(lambda a, b: [x := transpose(a, (2, 1, 0)), x + b], a, b, target=target)
    np.testing.assert_array_equal(copy, a.T)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(total, a.T + b)


@pytest.mark.parametrize("target", [AVX512, AVX2])
@pytest.mark.parametrize("size", [5, 32, 33, 200])
def test_lookups_near_far_and_outside(size, target):
    random = np.random.default_rng(0)
    table = random.standard_normal(size, np.float32)
    indices = np.concatenate([np.arange(-40, size + 40), random.integers(-1, size + 1, 50), [2**32 + 1]])
    expected = [table[index] if 0 <= index < size else 0 for index in indices]
    assert compiled(lambda *x: [Gather()(*x)], table, indices, target=target)[0].tolist() == expected


def test_a_sum_of_thin_matmuls_is_one_matmul():
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 4, 3, 20)).astype(np.float32)

    def total(*factors):
        terms = list(map(Contract("ki", "kj", "ij"), factors[:4], factors[4:]))
        return [terms[0] + terms[1] + (terms[2] + terms[3])]

    kernels = [call.kernel for call in lower(graph_of(total, *a, *b)).calls]
    assert [kernel.matmul.depth.terms for kernel in kernels if kernel.matmul] == [12]
    np.testing.assert_array_equal(compiled(total, *a, *b)[0], np.einsum("tki,tkj->ij", a, b))


@pytest.mark.parametrize("right", ["bkj", "bjk"])
def test_a_batch_of_small_matmuls_is_one_loop_kernel(right):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 50, 3, 3)).astype(np.float32)

    def product(a, b):
        return [Contract("bik", right, "bij")(a, b)]

    (call,) = lower(graph_of(product, a, b)).calls
    assert not call.kernel.matmul
    np.testing.assert_array_equal(compiled(product, a, b)[0], np.einsum(f"bik,{right}->bij", a, b))
