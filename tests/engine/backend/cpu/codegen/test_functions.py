"""Each generated function against its reference kernel, corners included."""

import itertools

import numpy as np
import pytest
import scipy.special

from autopar.engine.backend.cpu.executable import CpuExecutable
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.backend.cpu.lowering.program import KernelCall
from autopar.engine.backend.cpu.lowering.statements import GENERATED_FUNCTIONS
from autopar.engine.ir.builder import evaluate, trace
from autopar.engine.ir.primitives import elementwise
from autopar.engine.ir.primitives.composite import LogSoftmax, Softmax
from autopar.engine.ir.primitives.reduction import reduce
from autopar.engine.ir.primitives.shape import concat
from autopar.engine.ir.types import BFLOAT16, TensorType

BINARY = "add subtract multiply divide floor_divide remainder power maximum minimum atan2 equal not_equal"
BINARY = {*BINARY.split(), "less", "less_equal", "bitwise_and", "bitwise_or", "bitwise_xor", "shift_right"}


def compiled_and_reference(function, *arrays):
    graph = trace(function, [TensorType(array.shape, array.dtype) for array in arrays])
    program = lower(graph)
    assert all(isinstance(call, KernelCall) for call in program.calls)
    return CpuExecutable(program, None).run(arrays, []), evaluate(graph, arrays)


def corners(dtype):
    if dtype.kind == "f":
        sizes = [0, 1e-42, 1e-20, 0.3, 0.5, 1, 1.5, 2.5, 9, 80, 88.7, 100, 110, 3e38, np.inf]
        return np.array([*sizes, *(-size for size in sizes), np.nan], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    small = [number for number in (-7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 64, 100) if number >= limits.min]
    return np.array([limits.min, *small, limits.max], dtype)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "int64", "uint64", "float32", "float64"])
def test_every_function_in_the_corners(dtype):
    dtype = np.dtype(dtype)
    names = sorted(
        GENERATED_FUNCTIONS[dtype.kind] - {"select"} - ({"splitmix64"} if dtype != np.uint64 else set())
    )
    a, b = np.array(list(itertools.product(corners(dtype), repeat=2))).T

    def everything(a, b):
        return [getattr(elementwise, name)(*([a, b] if name in BINARY else [a])) for name in names]

    for name, found, expected in zip(names, *compiled_and_reference(everything, a, b), strict=True):
        if expected.dtype.kind == "f":
            # 1 / (1 + exp(-x)) may be subnormal, where a last place is a large part of the result.
            np.testing.assert_allclose(found, expected, 5 * np.finfo(dtype).eps, 1e-44, err_msg=name)
        else:
            np.testing.assert_array_equal(found, expected, name, strict=True)


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16])
def test_16_bit_floats_are_rounded_as_numpy_rounds_them(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    wide = np.random.default_rng(0).integers(0, 1 << 32, 1 << 16, np.uint32).view(np.float32)

    def everything(a, b, wide):
        return [a + b, a * b, a / b, a < b, elementwise.cast(a, wide.dtype), elementwise.cast(wide, dtype)]

    for found, expected in zip(
        *compiled_and_reference(everything, every, np.roll(every, 999), wide), strict=True
    ):
        assert found.dtype == expected.dtype
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(found.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize(
    ("wide", "narrow"), [("int32", "int8"), ("int32", "int16"), ("int64", "int32"), ("float32", BFLOAT16)]
)
@pytest.mark.parametrize("length", [9, 17])
def test_narrowing_a_last_element_spares_its_neighbour(wide, narrow, length):
    x = np.arange(1, 2 * length + 1).reshape(2, length).astype(wide)

    def joined(x):
        first, second = (elementwise.cast(x + shift, np.dtype(narrow)) for shift in (1, 2))
        return [concat([second, first], 1), concat([first, second], 1)]

    for found, expected in zip(*compiled_and_reference(joined, x), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_casts_between_all_dtypes():
    dtypes = list(map(np.dtype, ["bool", "int8", "uint16", "int32", "uint32", "int64", "uint64", "f4", "f8"]))
    for source in dtypes:
        x = np.array([0, 0.5, 1, 2.75, 100] + [-1, -100] * (source.kind == "i")).astype(source)
        for found, expected in zip(
            *compiled_and_reference(lambda x: [elementwise.cast(x, dtype) for dtype in dtypes], x),
            strict=True,
        ):
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("exp", np.exp),
        ("expm1", np.expm1),
        ("log", np.log),
        ("log1p", np.log1p),
        ("sin", np.sin),
        ("cos", np.cos),
        ("tanh", np.tanh),
        ("erf", scipy.special.erf),
        ("sigmoid", scipy.special.expit),
    ],
)
def test_float32_is_good_to_a_few_last_places(name, exact):
    largest = 80 if name in ("exp", "expm1", "sigmoid") else 1e38
    quarter_turns = np.pi / 2 * np.arange(200_000)
    sizes = np.concatenate([np.linspace(0, 5, 200_001), np.geomspace(1e-30, largest, 200_001), quarter_turns])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    x = x[(x <= largest) & (x > {"log": 0, "log1p": -1}.get(name, -largest))]
    (found,), _ = compiled_and_reference(lambda x: [getattr(elementwise, name)(x)], x)
    expected = exact(x.astype(np.float64))
    assert np.max(np.abs(found - expected) / np.abs(np.spacing(expected.astype(np.float32)))) < 4


@pytest.mark.parametrize("composite", [Softmax, LogSoftmax])
def test_masked_rows(composite):
    x = np.random.default_rng(0).normal(size=(5, 37)).astype(np.float32)
    x[0, 1:], x[1], x[2, 36], x[3, 5], x[4, 20:] = -np.inf, -np.inf, np.nan, np.inf, -1e9
    (found,), (expected,) = compiled_and_reference(lambda x: [composite((1,))(x)], x)
    assert np.isnan(expected[1:3]).all()
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "axes"), [((3_000_001,), [0]), ((1_000_003, 3), [0]), ((300_000, 2, 5), [0, 2])]
)
def test_long_sums_lose_nothing(shape, axes):
    x = np.full(shape, 0.1, np.float32)
    (found,), _ = compiled_and_reference(lambda x: [reduce("sum", x, axes)], x)
    np.testing.assert_allclose(found, x.sum(tuple(axes), np.float64, keepdims=True), rtol=2e-7)
