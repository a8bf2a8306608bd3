"""The op table. Each file here is a family, and lists its `CASES`; `test_table.py` checks them on one rank,
and `tests/distributed/test_op_table.py` on three.

A case is written in float64, and run in float32 too:

    Case("Add", ops.Add(), [normal(6, 4), normal(4)], np.add)

Give some input an axis of 3 or more, so that there is something to shard over 3 ranks.
"""

import importlib
import pkgutil
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import autopar
from autopar import Parameter, Tensor

_random = np.random.default_rng(0)


def normal(*shape):
    return _random.standard_normal(shape)


def uniform(low, high, *shape):
    return _random.uniform(low, high, shape)


def integers(low, high, *shape, dtype=np.int32):
    return _random.integers(low, high, shape).astype(dtype)


def booleans(*shape):
    return _random.random(shape) < 0.5


def flattened(results):
    if isinstance(results, tuple | list):
        return [leaf for item in results for leaf in flattened(item)]
    return [] if results is None else [results]


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    """From a Tensor for each input to a Tensor, or to nested tuples of them."""
    inputs: Sequence[np.ndarray]
    """Gradients are taken by the float64 ones."""
    oracle: Callable | None
    """The same on NumPy arrays, with the right dtypes. None for a random op, whose runs must only agree."""
    order: int = 2
    """How many orders of gradient to compare with finite differences."""
    state: int = 0
    """How many leading inputs are Parameters that the op writes. Their final values are then the results."""
    tolerance: float = 1e-9
    """Relative and absolute, in float64."""

    def arrays(self, dtype=np.float64):
        return [x.astype(dtype if x.dtype == np.float64 else x.dtype) for x in map(np.asarray, self.inputs)]

    def expected(self, dtype=np.float64):
        results = map(np.asarray, flattened(self.oracle(*self.arrays())))
        follows_inputs = any(x.dtype == np.float64 for x in self.arrays())
        return [x.astype(dtype) if x.dtype == np.float64 and follows_inputs else x for x in results]

    def tensors(self, dtype=np.float64):
        return [
            Parameter(Tensor(x), f"state{place}") if place < self.state else Tensor(x)
            for place, x in enumerate(self.arrays(dtype))
        ]

    def run(self, function, tensors):
        """The results, as arrays, of `function`: the case's own, or one that calls it."""
        autopar.set_seed(0)
        results = function(*tensors)
        return [x.asnumpy() for x in tensors[: self.state] or flattened(results)]

    def point(self):
        """The inputs that have gradients."""
        return [x for x in self.arrays() if x.dtype == np.float64 and self.order and not self.state]

    def objective(self, *point):
        remaining = iter(point)
        tensors = [next(remaining) if x.dtype == np.float64 else Tensor(x) for x in self.arrays()]
        return score(self.function(*tensors))


def score(results):
    """A scalar that depends on every float64 result, and not linearly."""
    total = Tensor(np.float64(0))
    for result in flattened(results):
        if result.dtype is autopar.float64:
            weights = Tensor(np.cos(np.arange(result.size) + 1.0).reshape(result.shape))
            total = total + autopar.ops.sin(result * weights).sum()
    return total


def assert_same(found, expected, tolerance):
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    for mine, theirs in zip(found, expected, strict=True):
        if mine.dtype.kind in "biu":
            np.testing.assert_array_equal(mine, theirs)
        else:
            bound = max(tolerance, {2: 1e-2, 4: 1e-4}.get(mine.dtype.itemsize, 0))
            np.testing.assert_allclose(mine, theirs, rtol=bound, atol=bound)


def all_cases():
    """Every case, by `family/name`. A family's samples don't depend on the other families."""
    global _random
    found = {}
    for family in pkgutil.iter_modules(__path__):
        _random = np.random.default_rng(zlib.crc32(family.name.encode()))
        for case in importlib.import_module(f"{__name__}.{family.name}").CASES:
            assert found.setdefault(f"{family.name}/{case.name}", case) is case, (
                f"two cases named {case.name}"
            )
    return found
