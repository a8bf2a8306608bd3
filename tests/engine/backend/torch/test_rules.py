"""The PyTorch back end's rules against the reference kernels, in every dtype and at the corners of each."""

import importlib
import itertools
import pkgutil
import random

import ml_dtypes
import numpy as np
import pytest

from autopar.engine.backend.torch.fx_graph import rule  # with every file's rules registered
from autopar.engine.ir import primitives
from autopar.engine.ir import random as random_numbers
from autopar.engine.ir.builder import evaluate, trace
from autopar.engine.ir.primitive import Opaque, Primitive
from autopar.engine.ir.primitives import elementwise as ew
from autopar.engine.ir.primitives.collective import Collective
from autopar.engine.ir.primitives.composite import Composite
from autopar.engine.ir.primitives.contraction import contract
from autopar.engine.ir.primitives.indexing import Gather, Scatter
from autopar.engine.ir.primitives.reduction import Argsort, CumulativeSum, reduce
from autopar.engine.ir.primitives.shape import broadcast, concat, pad, reshape, transpose
from autopar.engine.ir.primitives.windows import Convolution, Fold, Unfold, Window
from autopar.engine.ir.types import BFLOAT16, TensorType, is_float
from tests.backends import EXHAUSTIVE, run_in_torch

FLOATS = [*map(np.dtype, ["f2", "f4", "f8"]), BFLOAT16]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS]
# On the CPU, compiling takes seconds for each.
COMPILED = DTYPES if EXHAUSTIVE else [np.dtype("f4")]
KINDS = [*(("torch", dtype) for dtype in DTYPES), *(("inductor", dtype) for dtype in COMPILED)]
by_kind_and_dtype = pytest.mark.parametrize(("kind", "dtype"), KINDS, ids=str)

FUNCTIONS = [each for each in vars(ew).values() if isinstance(each, ew.Elementwise)]
BITWISE = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert"}
OF_BOOLEANS = {
    *BITWISE,
    "add",
    "multiply",
    "maximum",
    "minimum",
    "select",
    "equal",
    "not_equal",
    "less",
    "less_equal",
}
OF_INTEGERS = OF_BOOLEANS | {"subtract", "divide", "floor_divide", "remainder", "power", "negative"}
OF_INTEGERS |= {"absolute", "sign", "shift_right"}
BINARY = OF_INTEGERS - {"invert", "negative", "absolute", "sign"} | {"atan2"}


def corners(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if is_float(dtype):
        return np.array([0, 1, -1, 0.1, -0.5, 0.5, 1.5, 2, -3, 7, 40, -40, np.inf, -np.inf, np.nan]).astype(
            dtype
        )
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = {
        0,
        1,
        2,
        3,
        7,
        63,
        64,
        100,
        -1,
        -2,
        -7,
        least,
        least + 1,
        most // 2,
        most // 2 + 1,
        most - 1,
        most,
    }
    return np.array(sorted(number for number in numbers if least <= number <= most), dtype)


def check(labelled, arrays, kind):
    """`labelled` gives a dict of Values. All are one graph, so that it is compiled once."""
    labels = []

    def function(*operands):
        results = labelled(*operands)
        labels.extend(results)
        return list(results.values())

    graph = trace(function, [TensorType(array.shape, array.dtype) for array in arrays])
    for label, found, wanted in zip(
        labels, run_in_torch(graph, arrays, (), kind), evaluate(graph, arrays), strict=True
    ):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), label
        if is_float(wanted.dtype):
            info = ml_dtypes.finfo(wanted.dtype)
            tolerance = float(info.eps) * (2 if wanted.itemsize == 2 else 16)
            np.testing.assert_allclose(
                found.astype("f8"), wanted.astype("f8"), tolerance, tolerance, err_msg=str(label)
            )
        else:
            np.testing.assert_array_equal(found, wanted, str(label))


def test_every_primitive_has_a_rule():
    for module in pkgutil.iter_modules(primitives.__path__):
        importlib.import_module(f"{primitives.__name__}.{module.name}")

    def family(base):
        return {base}.union(*map(family, base.__subclasses__()))

    declared = {kind for kind in family(Primitive) if kind.__module__.startswith(primitives.__name__)}
    concrete = {kind for kind in declared if hasattr(kind, "infer")}
    without = {kind for kind in concrete if rule.dispatch(kind) is rule.dispatch(Primitive)}
    # A composite is its body, and what is opaque to the planner, but for a collective, runs on the host.
    left = {
        kind.__name__
        for kind in without
        if issubclass(kind, Collective) or not issubclass(kind, Composite | Opaque)
    }
    decomposed, outlined, host = {"Fold"}, {"Accumulate"}, {"Send", "Receive", "Start", "Wait"}
    host |= {"Experts", "ExpertsGrad", "DispatchTokens", "CombineTokens"}
    assert left == decomposed | outlined | host and len(concrete) > 40


@by_kind_and_dtype
def test_elementwise_functions(kind, dtype):
    if is_float(dtype):
        names = {each.name for each in FUNCTIONS} - BITWISE - {"shift_right", "splitmix64"}
    else:
        names = OF_BOOLEANS if dtype.kind == "b" else OF_INTEGERS | {"splitmix64"}
        names = names if dtype == np.uint64 else names - {"splitmix64"}

    def applied(a, b):
        operands = {name: [a, b] if name in BINARY else [a] for name in names} | {"select": [a < b, a, b]}
        return {each.name: each(*operands[each.name]) for each in FUNCTIONS if each.name in names}

    check(applied, [np.array(each) for each in np.meshgrid(corners(dtype), corners(dtype))], kind)


@by_kind_and_dtype
def test_casts(kind, dtype):
    def casts(x, in_range):
        # A float that doesn't fit an integer has no defined value.
        return {to: ew.Cast(to)(in_range if is_float(dtype) and to in INTEGERS else x) for to in DTYPES}

    check(casts, [corners(dtype), np.array([0, 0.75, 1, 2.5, 127]).astype(dtype)], kind)


@pytest.mark.parametrize("kind", ["torch", "inductor"])
def test_floats_that_fit_only_an_unsigned_type(kind):
    x = np.array([200, 60_000, 2**32 - 1, 2**63 + 2**20], np.float64)
    check(lambda x: {size: ew.cast(x, np.dtype(f"u{size}")) for size in [8]}, [x], kind)
    check(lambda x: {size: ew.cast(x, np.dtype(f"u{size}")) for size in [4]}, [x[:3]], "torch")


@by_kind_and_dtype
def test_what_combines_many_elements(kind, dtype):
    numbers = np.random.default_rng(0)
    x, small = numbers.choice(corners(dtype), (6, 9)), numbers.integers(0, 3, (6, 9)).astype(dtype)
    indices = numbers.integers(-1, 5, 6)

    def combined(x, small, indices):
        found = {"argsort": Argsort(1)(x), "gather": Gather()(x, indices)}
        for combine in ("sum", "prod", "max", "min"):
            # Floats are exact in any order only if they are small integers.
            terms = small if is_float(dtype) and combine in ("sum", "prod") else x
            found["reduce", combine] = reduce(combine, terms, [0])
            found["scatter", combine] = Scatter(4, 0, combine)(terms, indices)
        return found | {"cumsum": CumulativeSum(1)(small if is_float(dtype) else x)}

    check(combined, [x, small, indices], kind)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_an_index_outside_the_table_picks_zeros_and_writes_nothing(dtype):
    table, indices = np.arange(1.0, 9).reshape(4, 2), corners(dtype)

    def both(table, indices):
        return {
            "gather": Gather()(table, indices),
            "scatter": Scatter(4)(ew.cast(indices, table.dtype), indices),
        }

    check(both, [table, indices], "torch")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_gradient_of_an_embedding(dtype):
    numbers = np.random.default_rng(0)
    updates, indices = numbers.integers(-3, 4, (2, 9, 40)).astype(dtype), numbers.integers(-2, 7, (2, 9))
    check(lambda *both: {batch: Scatter(5, batch)(*both) for batch in (0, 1)}, [updates, indices], "torch")


def test_a_matmul_and_what_is_added_to_it():
    shapes = [(3, 3, 2), (2, 3), (2, 3, 3), (3,), (1, 1, 3), (3, 1), (3, 3), (1, 1, 1, 3)]
    arrays = [np.random.default_rng(0).normal(size=shape) for shape in shapes]

    def sums(x, weight, heads, *terms):
        products = [contract("abk,kn->abn", x, weight), contract("abk,kn->anb", x, weight)]
        products += [contract("ka,kbn->abn", weight, heads), reshape(products[0], (3, 9))]
        return {
            (i, term.shape): product + term for i, product in enumerate(products[:3]) for term in terms
        } | {"merged": products[3] + reshape(terms[3], (9,))}

    check(sums, arrays, "torch")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_concatenating_and_padding_in_any_order_of_memory(order):
    def joined(x):
        x, found = transpose(x, order), {}
        for axis, size in enumerate(x.shape):
            found["concat", axis] = concat([broadcast(reduce("max", x, [axis]), x.shape), x], axis)
            for step in (1, 2):
                found["pad", axis, step] = pad(x, axis, range(1, 1 + size * step, step), 3 * size)
        return found

    check(joined, [np.arange(24.0).reshape(2, 3, 4)], "torch")


@pytest.mark.parametrize(
    ("kind", "seed"), [*(("torch", seed) for seed in range(60)), ("inductor", 0), ("inductor", 1)]
)
def test_windows(kind, seed):
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    dtype = np.dtype(chance.choice(["f4", "f4", "f8", "i4"]))
    windows, padding = [], []
    for _ in range(chance.randint(1, 3)):
        size, stride, dilation = (chance.randint(1, 3) for _ in range(3))
        padding.append((chance.randint(0, 3), chance.randint(0, 3)))
        length = max((size - 1) * dilation + 1 + chance.randint(0, 4), sum(padding[-1]) + 1)
        windows.append(Window(length, size, stride, dilation))
    batch, groups, ins, outs = (chance.randint(1, 3) for _ in range(4))
    shapes = [
        (
            batch,
            groups,
            ins,
            *(window.length - sum(sides) for window, sides in zip(windows, padding, strict=True)),
        ),
        (groups, outs, ins, *(window.size for window in windows)),
        (batch, groups, outs, *(window.count for window in windows)),
        (2, windows[0].length, 3),
    ]

    def slid(*tensors):
        pairs = zip(["features", "kernel", "image"], itertools.combinations(tensors[:3], 2), strict=True)
        found = {role: Convolution(tuple(windows), role, tuple(padding))(*pair) for role, pair in pairs}
        unfolded = Unfold(1, windows[0])(tensors[3])
        return found | {"unfold": unfolded, "fold": Fold(1, windows[0])(unfolded)}

    check(slid, [numbers.integers(-3, 4, shape).astype(dtype) for shape in shapes], kind)


@pytest.mark.parametrize("kind", ["torch", "inductor"])
def test_random_numbers_have_the_reference_bits(kind):
    def draws(key):
        # A block far into a tensor of more than 2**32 elements.
        bits = random_numbers.bits(key, (2**20, 2**20), (range(2**19, 2**19 + 9), range(70_000, 70_033)))
        return [bits, random_numbers.uniform(bits), random_numbers.next_key(key)]

    key = np.array(2**64 - 12345, np.uint64)
    graph = trace(draws, [TensorType((), key.dtype)])
    for found, wanted in zip(run_in_torch(graph, [key], (), kind), evaluate(graph, [key]), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("kind", ["torch", "inductor"])
def test_fusing_loses_no_rounding_and_no_nan(kind):
    def chains(x, odd):
        return [(x + 256) - 256, ew.cast(ew.cast(ew.cast(x, odd.dtype) / 3, BFLOAT16), odd.dtype), odd * 0]

    arrays = [np.array([0.25, 1, 3], BFLOAT16), np.array([np.nan, np.inf, 1], np.float32)]
    graph = trace(chains, [TensorType(array.shape, array.dtype) for array in arrays])
    for found, wanted in zip(run_in_torch(graph, arrays, (), kind), evaluate(graph, arrays), strict=True):
        np.testing.assert_array_equal(found.astype("f4"), wanted.astype("f4"))
