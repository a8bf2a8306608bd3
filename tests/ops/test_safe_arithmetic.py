"""Narrow dtypes on the way to results that fit, finite gradients, and masked attention, against PyTorch and NumPy."""

import math
import operator

import numpy as np
import pytest

import autopar
from autopar import Tensor, ops

NARROW = [np.uint8, np.int8, np.int16, np.int32, np.float16]
NUMBERS = [-70_000, -300, -1, 3, 255, 300, 2049, 65_536, 2**33]
FLOATS = [1e-9, 0.1, 1e5, -1e9]
OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod]
OPERATORS += [operator.lt, operator.ge, operator.eq]
REDUCTIONS = [
    lambda x: x.sum(),
    lambda x: x.mean(0),
    lambda x: x.std(0),
    lambda x: x.cumsum(0),
    lambda x: x.sum(0) / (1000 * len(x)),
    lambda x: x[:2].prod(0),
]


def runs(function):
    return function, autopar.jit(function)


def assert_right_where_it_fits(found, exact):
    found = found.asnumpy()
    if found.dtype == bool:
        np.testing.assert_array_equal(found, exact)
        return
    limits = np.finfo(found.dtype) if found.dtype.kind == "f" else np.iinfo(found.dtype)
    fits = (exact >= float(limits.min)) & (exact <= float(limits.max))
    tolerance = {"rtol": 2 * float(limits.eps), "atol": 1e-7} if found.dtype.kind == "f" else {"rtol": 0}
    np.testing.assert_allclose(found[fits].astype(np.float64), np.asarray(exact)[fits], **tolerance)


@pytest.mark.parametrize("dtype", NARROW)
def test_generated_operations_with_a_number(dtype):
    random = np.random.default_rng(NARROW.index(dtype))
    x = np.append(random.uniform(0 if dtype is np.uint8 else -127, 127, 6), [0, 0.01]).astype(dtype)
    numbers = NUMBERS + FLOATS * (dtype is np.float16)
    cases = [(apply, numbers[at]) for apply in OPERATORS for at in random.integers(len(numbers), size=4)]
    cases = [(apply, number) for apply, number in cases if number != 1e-9 or apply is not operator.mod]

    def program(x):
        return [apply(x, number) for apply, number in cases]

    for run in runs(program):
        for found, exact in zip(run(Tensor(x)), program(x.astype(np.float64)), strict=True):
            assert_right_where_it_fits(found, exact)


@pytest.mark.parametrize("dtype", NARROW)
def test_generated_reductions(dtype):
    high = 100 if dtype is np.float16 else np.iinfo(dtype).max
    x = np.random.default_rng(0).uniform(high / 2, high, (600, 2)).astype(dtype)

    def program(x):
        return [reduction(x) for reduction in REDUCTIONS]

    exact = program(x.astype(np.float64))
    for run in runs(program):
        for found, expected in zip(run(Tensor(x)), exact, strict=True):
            fits = np.abs(expected) < {autopar.int32: 2**31, autopar.float16: 65504}.get(
                found.dtype, math.inf
            )
            np.testing.assert_allclose(found.asnumpy()[fits], np.asarray(expected)[fits], rtol=2e-3)


def test_long_float32_sums_do_not_drift():
    x = Tensor(np.full((1_000_000, 2), 0.1, np.float32))
    np.testing.assert_allclose([x.sum(0).asnumpy(), x.cumsum(0)[-1].asnumpy()], 1e5, rtol=1e-6)


@pytest.mark.parametrize(
    "function", [ops.softsign, ops.softshrink, ops.hardshrink, ops.l2_loss, ops.log_softmax]
)
def test_integers_give_what_floats_do(function):
    for x in (Tensor([255, 0, 1], autopar.uint8), Tensor([-128, 127, 1], autopar.int8)):
        assert function(x).tolist() == function(x.float()).tolist()


def test_the_gradient_of_a_long_float16_log_softmax():
    assert abs(autopar.grad(ops.log_softmax)(ops.zeros(70_000, autopar.float16))).max() < 0.01


def test_a_number_that_a_result_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="uint8 can't hold -100"):
        ops.where(Tensor([True]), Tensor([1], autopar.uint8), -100)


def test_logarithms_of_powers_are_exact(backend):
    twos, tens = Tensor(2 ** np.arange(40), autopar.float32), Tensor(10 ** np.arange(10), autopar.float32)
    for run in runs(lambda twos, tens: (ops.log2(twos), ops.log10(tens))):
        assert [x.floor().tolist() for x in run(twos, tens)] == [list(range(40)), list(range(10))]


# Each takes the library, whose spellings here are the same, and a vector.
CORNERS = [
    lambda lib, x: (x * 0 + 2).std(),
    lambda lib, x: lib.atan2(x, x * 2),
    lambda lib, x: lib.atan(x + math.inf),
    lambda lib, x: lib.norm(x * 0),
    lambda lib, x: lib.norm(x, 0.5, 0),
    lambda lib, x: x - x.int(),
    lambda lib, x: lib.maximum(x, x * 0) + lib.minimum(x * 3, x * 0),
    lambda lib, x: x.clamp(0, 2.5),
    lambda lib, x: x.abs() ** 2 + x**0,
    lambda lib, x: lib.log2(x + 1) + lib.log10(x + 1),
]


@pytest.mark.parametrize("corner", range(len(CORNERS)))
def test_gradients_in_corners(corner):
    torch = pytest.importorskip("torch")
    theirs = torch.tensor([0.0, 0.0, 2.5], requires_grad=True)
    CORNERS[corner](torch, theirs).sum().backward()
    for run in runs(autopar.grad(lambda x: CORNERS[corner](ops, x).sum())):
        np.testing.assert_allclose(run(Tensor([0.0, 0.0, 2.5])).asnumpy(), theirs.grad, atol=1e-6)


@pytest.mark.parametrize(
    ("length", "width", "is_additive", "dtype"),
    [
        (5, 0, False, np.float32),
        (80, 8, False, np.float32),
        (80, 8, True, np.float32),
        (5, 8, False, np.float16),
    ],
)
def test_attention_with_rows_that_see_nothing(length, width, is_additive, dtype, backend):
    torch = pytest.importorskip("torch")
    random, size = np.random.default_rng(0), 300 if dtype is np.float16 else 1
    arrays = [
        (random.normal(0, scale, (2, length, last))).astype(dtype)
        for scale, last in [(size, width)] * 2 + [(1, 8)]
    ]
    visible = np.tri(length, dtype=bool) & (np.arange(length) >= 3)
    mask = np.where(visible, 0, -np.inf).astype(dtype) if is_additive else visible
    theirs = [torch.tensor(array.astype(np.float32), requires_grad=True) for array in arrays]
    expected = torch.nn.functional.scaled_dot_product_attention(*theirs, torch.tensor(mask))
    expected.sum().backward()

    def attend(*operands):
        return ops.scaled_dot_product_attention(*operands, Tensor(mask))

    for run in runs(autopar.value_and_grad(attend, (0, 1, 2))):
        output, gradients = run(*map(Tensor, arrays))
        for mine, other in zip(
            (output, *gradients), (expected.detach(), *(x.grad for x in theirs)), strict=True
        ):
            np.testing.assert_allclose(mine.asnumpy(), other, atol=2e-3 if dtype is np.float16 else 2e-5)
