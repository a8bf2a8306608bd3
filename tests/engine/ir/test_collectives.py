import numpy as np
import pytest

from autopar.engine.autodiff import through
from autopar.engine.ir.builder import trace
from autopar.engine.ir.primitives.collective import (
    AllGather,
    AllReduce,
    AllToAll,
    BroadcastFrom,
    ReduceScatter,
)
from autopar.engine.ir.types import FLOAT64, ShapeError, TensorType
from tests.engine.lockstep import exchange, run_together

GROUP, SIZES = (0, 1, 2), (2, 0, 1)
COUNTS = ((1, 2, 0), (0, 0, 3), (1, 1, 1))

# Each rank's primitive, and how many rows each rank gives it.
CASES = {
    "all-reduce": (lambda rank: AllReduce(GROUP, rank), (3, 3, 3)),
    "all-reduce max": (lambda rank: AllReduce(GROUP, rank, "max"), (3, 3, 3)),
    "all-reduce prod": (lambda rank: AllReduce(GROUP, rank, "prod"), (3, 3, 3)),
    "all-gather": (lambda rank: AllGather(GROUP, rank, SIZES), SIZES),
    "reduce-scatter": (lambda rank: ReduceScatter(GROUP, rank, SIZES), (3, 3, 3)),
    "reduce-scatter min": (lambda rank: ReduceScatter(GROUP, rank, SIZES, "min"), (3, 3, 3)),
    "all-to-all": (
        lambda rank: AllToAll(GROUP, rank, COUNTS[rank], tuple(row[rank] for row in COUNTS)),
        (3, 3, 3),
    ),
    "broadcast": (lambda rank: BroadcastFrom(GROUP, rank, 1), (3, 3, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_gradient_equals_finite_differences(name):
    make, rows = CASES[name]
    primitives, numbers = list(map(make, GROUP)), np.random.default_rng(0)
    xs, directions = ([numbers.normal(size=(size, 2)) for size in rows] for _ in range(2))
    cotangents = [numbers.normal(size=result.shape) for result in exchange(primitives, xs)]

    def loss(step):
        results = exchange(
            primitives, [x + step * direction for x, direction in zip(xs, directions, strict=True)]
        )
        return sum(map(np.vdot, results, cotangents))

    def backward(rank):
        types = [TensorType(arrays[rank].shape, FLOAT64) for arrays in (xs, cotangents)]
        return trace(lambda x, d_out: through(lambda x: [primitives[rank](x)], [x], [d_out], [True]), types)

    found = run_together(list(map(backward, GROUP)), zip(xs, cotangents, strict=True))
    slope = sum(
        np.vdot(gradient, direction) for (gradient,), direction in zip(found, directions, strict=True)
    )
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-6)


def test_rows_must_match_the_sizes():
    with pytest.raises(ShapeError, match=r"all_gather needs 2 rows on rank 0, but got shape \(3,\)"):
        AllGather(GROUP, 0, SIZES).infer(TensorType((3,), FLOAT64))
