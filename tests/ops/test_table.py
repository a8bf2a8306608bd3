"""Every case of the op table, on one rank. Run one family with `-k family/`."""

import numpy as np
import pytest

import autopar
from autopar import Tensor, context
from tests.ops.table import all_cases, assert_same, flattened

CASES = all_cases()
STEP = 1e-6


@pytest.fixture(autouse=True)
def eager(fresh_context):
    context.set_context(mode=context.PYNATIVE_MODE)


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    case = CASES[name]
    for dtype, compiled in [(np.float64, False), (np.float32, False), (np.float32, True)]:
        expected = case.expected(dtype) if case.oracle else case.run(dtype)
        assert_same(case.run(dtype, compiled), expected, case.tolerance)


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
