"""`autopar.numpy` against NumPy. Its functions add no primitive, so the op table covers back ends and ranks."""

import numpy as np
import pytest

import autopar
import autopar.numpy as mnp
from autopar import Tensor
from tests.ops.table import flattened

_random = np.random.default_rng(0)
x, y = _random.uniform(0.1, 0.9, (2, 3, 4)).astype(np.float32)
z, cube, v = x - 0.5, np.stack([x, y]), np.sort(x[0])
i, j = _random.integers(1, 3, (2, 3, 4), np.int32)
odd = np.float32([np.nan, np.inf, -np.inf, -1])

# The names that take each list of arguments.
CALLS = [
    (
        "abs absolute fabs sign square sqrt cbrt reciprocal exp exp2 expm1 log log2 log10 log1p negative positive",
        x,
    ),
    ("sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arctanh deg2rad rad2deg radians", x),
    ("floor ceil trunc fix rint around cbrt signbit", z * 9),
    ("arccosh", x + 1),
    ("invert bitwise_not logical_not argwhere count_nonzero where", i - 1),
    ("isnan isinf isfinite isposinf isneginf isscalar", odd),
    ("nansum nanmean", odd[::3]),
    ("add subtract multiply divide true_divide floor_divide remainder mod fmod divmod maximum minimum", z, y),
    ("arctan2 hypot logaddexp logaddexp2 copysign heaviside inner outer kron append isclose tensordot", z, y),
    ("power float_power add", x, 2),
    ("equal not_equal less less_equal greater greater_equal array_equal array_equiv", i, j),
    ("array_equal array_equiv", i[:1].repeat(3, 0), i[0]),
    ("bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor isin", i - 1, j),
    ("matmul dot", x, y.T),
    ("sum mean average var std amax amin max min ptp argmax argmin cumsum cumprod flip size", z),
    ("sum mean average var std amax amin max min ptp argmax argmin cumsum cumprod flip size", z, 1),
    ("average", x, 0, y[:, 0], True),
    (
        "array asarray copy ravel transpose fliplr flipud rot90 zeros_like ones_like diagonal trace diff norm",
        x,
    ),
    ("tril triu diag diagflat expand_dims rollaxis full_like", x, 1),
    ("diag", v, -1),
    ("expand_dims tile", x, (0, 2)),
    ("atleast_1d atleast_2d atleast_3d broadcast_arrays", v, x),
    ("meshgrid", v, v[:2]),
    ("squeeze", x[None]),
    ("hstack vstack dstack column_stack concatenate stack", [x, y]),
    ("concatenate stack", [x, y], 1),
    ("split array_split vsplit dsplit repeat roll", cube, 2),
    ("split array_split hsplit", cube, [1, 2]),
    ("roll", x, (1, -1), (0, 1)),
    ("roll", x, 1, (0, 1)),
    ("swapaxes moveaxis rollaxis", cube, 0, 2),
    ("reshape broadcast_to", x, (1, 3, 4)),
    ("take take_along_axis", x, i[:1], 1),
    ("clip", x, 0.3, 0.6),
    ("where", i > 1, x, 0.0),
    ("select", [i > 1, j > 1], [x, y], 5),
    ("choose", i - 1, [x, y]),
    ("searchsorted", v, x),
    ("bincount", i[0]),
    ("unique", np.sort(i[0])),
    ("pad", x, ((1, 0), (2, 3))),
    *(("pad", x, (1, 2), mode) for mode in ("edge", "wrap", "reflect", "symmetric")),
    ("zeros ones indices", (2, 3)),
    ("full", (2, 3), 7),
    ("arange identity eye tri diag_indices", 3),
    ("eye tri tril_indices triu_indices", 3, 2, 1),
    ("arange linspace logspace", -1, 2.5, 2),
    ("linspace", v, 2, 3, False, True),
    ("sometrue", i - 1, 0),
    ("in1d", i, [2, 5]),
    ("asfarray", i),
    ("empty", (2, 3)),
    ("empty_like", x),
]
RENAMED = {
    "norm": np.linalg.norm,
    "sometrue": np.any,
    "in1d": lambda *arrays: np.isin(*arrays).ravel(),
    "asfarray": np.float32,
    "empty": np.zeros,
    "empty_like": np.zeros_like,
}


def as_tensors(item):
    if isinstance(item, list):
        return list(map(as_tensors, item))
    return Tensor(item) if isinstance(item, np.ndarray) else item


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0].split()[0])
def test_values(call):
    names, *args = call
    for name in names.split():
        found = flattened(getattr(mnp, name)(*as_tensors(args)))
        expected = flattened((RENAMED.get(name) or getattr(np, name))(*args))
        for mine, theirs in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
            assert (mine.shape, mine.dtype.kind) == (theirs.shape, theirs.dtype.kind), name
            np.testing.assert_allclose(mine, theirs, rtol=1e-5, atol=1e-6, err_msg=name)


def test_every_function_is_tested():
    tested = {"rand", "randint", "randn"}.union(*(names.split() for names, *_ in CALLS))
    assert {name for name in mnp.__all__ if callable(getattr(mnp, name))} == tested


def test_random_numbers_have_their_distributions():
    assert float(mnp.rand(4000).mean()) == pytest.approx(0.5, abs=0.03)
    assert float(mnp.randn(40, 100).std()) == pytest.approx(1, abs=0.05)
    assert set(mnp.randint(3, shape=99).tolist()) == {0, 1, 2}


def test_new_tensors_have_mindspores_32_bits():
    assert {each.dtype for each in (mnp.arange(3), mnp.array([1, 2]), mnp.full(2, 1))} == {autopar.int32}
    assert {each.dtype for each in (mnp.ones(3), mnp.linspace(0, 1), mnp.array([1.0]))} == {autopar.float32}
    assert mnp.array([2**40]).item() == 2**40
