"""Only that runs agree. The distributions are tested in `test_random.py`."""

import numpy as np

from autopar import ops

from . import Case, normal, uniform

CASES = [
    Case("StandardNormal", lambda: ops.StandardNormal()((6, 4)), [], None),
    Case("StandardLaplace", lambda: ops.StandardLaplace()((6, 4)), [], None),
    Case("UniformReal", lambda: ops.UniformReal()((6, 4)), [], None),
    Case("UniformInt", lambda: ops.UniformInt()((6, 4), -3, 9), [], None),
    Case("randint", lambda: ops.randint(0, 9, (6, 4), seed=3), [], None),
    Case(
        "like",
        lambda x: (x * ops.rand_like(x), x * ops.randn_like(x), ops.bernoulli(x)),
        [normal(6, 4)],
        None,
    ),
    Case(
        "normal",
        lambda mean, spread: ops.normal((6, 1), mean, spread),
        [normal(4), uniform(1, 2, 1)],
        None,
        tolerance=1e-4,
    ),
    Case("shuffle", ops.shuffle, [normal(6, 4)], None),
    Case("Multinomial", lambda x: ops.Multinomial()(x, 5), [uniform(0, 1, 6, 4)], None),
    Case("multinomial distinct", lambda x: ops.multinomial(x, 3, False), [uniform(0, 1, 6, 4)], None),
    Case("RandomCategorical", lambda x: ops.RandomCategorical()(x, 5), [normal(6, 4)], None),
    Case(
        "UniformCandidateSampler",
        lambda true: ops.UniformCandidateSampler(1, 4, True, 12, remove_accidental_hits=True)(true),
        [np.arange(6, dtype=np.int32)[:, None]],
        None,
    ),
]
