"""Every case of the op table, on one rank. Run one family with `-k family/`."""

import numpy as np
import pytest

import autopar
from autopar import Tensor, context, ops
from autopar.ops import _base
from tests.ops.table import all_cases, assert_same, flattened

CASES = all_cases()
STEP = 1e-6

# The ops that are tested elsewhere, by the reason why they can't be in the table.
EXCEPTIONS = {
    "they are the bases of other ops": "Primitive PrimitiveWithInfer",
    "they take functions, or compute nothing": "HookBackward InsertGradientOf Partial Print print_",
    "they write summaries": "HistogramSummary ImageSummary ScalarSummary TensorSummary",
    "they are for other hardware": "NPUAllocFloatStatus NPUClearFloatStatus NPUGetFloatStatus",
    "they need other ranks": "AllGather AllReduce AlltoAll Broadcast ReduceScatter "
    "all_gather all_reduce all_to_all broadcast reduce_scatter",
    "their shapes depend on the data, so they can't be compiled or sharded": "Unique bincount unique",
}


@pytest.fixture(autouse=True)
def eager(fresh_context):
    context.set_context(mode=context.PYNATIVE_MODE)


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    case = CASES[name]
    compiled = autopar.jit(lambda *inputs: case.function(*inputs))
    for dtype, function in [(np.float64, case.function), (np.float32, case.function), (np.float32, compiled)]:
        expected = case.expected(dtype) if case.oracle else case.run(case.function, case.tensors(dtype))
        assert_same(case.run(function, case.tensors(dtype)), expected, case.tolerance)


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_in_pytorch(name, backend):
    case = CASES[name]
    found = case.run(autopar.jit(lambda *inputs: case.function(*inputs)), case.tensors(np.float32))
    expected = case.expected(np.float32) if case.oracle else case.run(case.function, case.tensors(np.float32))
    assert_same(found, expected, case.tolerance)
    if point := list(map(Tensor, case.point())):
        gradients = autopar.grad(case.objective, tuple(range(len(point))))
        assert_same(
            case.run(autopar.jit(lambda *xs: gradients(*xs)), point),
            case.run(gradients, point),
            case.tolerance,
        )


def slope_along(function, directions):
    def slope(*point):
        gradients = flattened(autopar.grad(function, tuple(range(len(point))))(*point))
        return sum((g * Tensor(d)).sum() for g, d in zip(gradients, directions, strict=True))

    return slope


def value_at(function, point):
    autopar.set_seed(0)
    return function(*map(Tensor, point)).item()


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.point()])
def test_gradients(name):
    """Each order of directional derivative against a central difference of the order before."""
    case, random = CASES[name], np.random.default_rng(0)
    function, point = case.objective, case.point()
    for order in range(1, case.order + 1):
        directions = [random.standard_normal(x.shape) for x in point]
        ahead, behind = (
            value_at(function, [x + step * d for x, d in zip(point, directions, strict=True)])
            for step in (STEP, -STEP)
        )
        function = slope_along(function, directions)
        difference = pytest.approx((ahead - behind) / (2 * STEP), rel=1e-5, abs=1e-6)
        assert value_at(function, point) == difference, f"order {order}"


def test_every_public_op_is_in_the_table(monkeypatch):
    reached = set()

    def noting(call, key):
        def noted(first, /, *args, **kwargs):
            reached.add(key(first))
            return call(first, *args, **kwargs)

        return noted

    monkeypatch.setattr(_base, "call_as", noting(_base.call_as, str))
    monkeypatch.setattr(
        ops.Primitive, "__call__", noting(ops.Primitive.__call__, lambda op: type(op).__name__)
    )
    for case in CASES.values():
        case.run(case.function, case.tensors())
    members = [getattr(ops, name) for name in ops.__all__]
    public = {
        member.__name__
        for member in members
        if (issubclass(member, ops.Primitive) if isinstance(member, type) else hasattr(member, "__wrapped__"))
    }
    assert sorted(public - reached) == sorted(" ".join(EXCEPTIONS.values()).split())
