"""Random functions. Their values depend on the seed and the order of calls, never on the plan.

Calls that give one `seed` share a stream, which other calls don't disturb, and which `set_seed` restarts.
"""

from collections.abc import Sequence
from typing import Any

import ml_dtypes

from ...common.dtype import Type, as_numpy, float32, float64, int64, uint64
from ...common.seed import Stream, global_stream, stream_for
from ...common.tensor import Tensor, wrap
from ...engine.ir import random
from ...engine.ir.graph import Value
from ...engine.ir.provenance import rows_of
from ...engine.ir.types import ShapeError, broadcast_shapes, is_float
from .._base import Operand, as_tensor, has_data, int_of, ints_of, known, op
from ..gradients import stop_gradient
from ._operands import widened
from .activation import softmax
from .elementwise import cast, clamp, exp, log, log1p, minimum, where
from .indexing import one_hot, pick
from .reduction import amax, cumsum
from .sorting import argsort, searchsorted, topk

__all__ = [
    "bernoulli",
    "gumbel_softmax",
    "laplace",
    "multinomial",
    "normal",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "random_categorical",
    "randperm",
    "shuffle",
    "standard_laplace",
    "standard_normal",
    "uniform",
]  # fmt: skip

Seed = int | Stream | None
Size = int | Sequence[int]


def _bits(shape: Size, seed: Seed, *parameters: Operand) -> Value:
    """Random bits of that shape, broadcast with those of the distribution's parameters."""
    sizes = broadcast_shapes(
        ints_of(shape, "shape", least=0), *(as_tensor(item).shape for item in parameters)
    )
    if not isinstance(seed, Stream):
        seed = stream_for(int_of(seed, "seed", least=0)) if seed else global_stream
    return seed.bits(sizes, *parameters, rows=rows_of(shape))


def _size(items: tuple[Any, ...]) -> Size:
    return items[0] if len(items) == 1 else items


def _unit(bits: Value, dtype: Type) -> Tensor:
    if not is_float(as_numpy(dtype)):
        raise ValueError(f"'dtype' should be a float type, but got {dtype}")
    # Rounding to a 16-bit float must not reach 1.
    below_one = 1 - float(ml_dtypes.finfo(as_numpy(dtype)).epsneg)
    return cast(minimum(wrap(random.uniform(bits, as_numpy(dtype))), below_one), dtype)


def _normal(bits: Value, dtype: Type) -> Tensor:
    return cast(wrap(random.normal(bits, as_numpy(dtype))), dtype)


@op
def rand(*size: Any, dtype: Type | None = None, seed: Seed = None) -> Tensor:
    """Uniform in [0, 1)."""
    return _unit(_bits(_size(size), seed), dtype or float32)


@op
def randn(*size: Any, dtype: Type | None = None, seed: Seed = None) -> Tensor:
    return _normal(_bits(_size(size), seed), dtype or float32)


@op
def rand_like(x: Tensor, seed: Seed = None, *, dtype: Type | None = None) -> Tensor:
    return _unit(_bits(x.shape, seed, x), dtype or x.dtype)


@op
def randn_like(x: Tensor, seed: Seed = None, *, dtype: Type | None = None) -> Tensor:
    return _normal(_bits(x.shape, seed, x), dtype or x.dtype)


@op
def uniform(
    shape: Size, minval: Operand, maxval: Operand, seed: Seed = None, dtype: Type = float32
) -> Tensor:
    """From `minval` up to, and without, `maxval`."""
    bits = _bits(shape, seed, minval, maxval)
    if is_float(as_numpy(dtype)):
        return cast(minval + _unit(bits, dtype) * (maxval - minval), dtype)
    low, high = cast(minval, int64), cast(maxval, int64)
    if has_data(low) and has_data(high) and (known(low) >= known(high)).any():
        raise ValueError(f"'minval' should be below 'maxval', but got {known(low)} and {known(high)}")
    return cast(low + cast(wrap(bits) % cast(high - low, uint64), int64), dtype)


@op
def randint(low: int, high: int, size: Size, seed: Seed = None, *, dtype: Type | None = None) -> Tensor:
    return uniform(size, low, high, seed, dtype or int64)


@op
def standard_normal(shape: Size, seed: Seed = None) -> Tensor:
    return randn(shape, seed=seed)


@op
def normal(shape: Size, mean: Operand, stddev: Operand, seed: Seed = None) -> Tensor:
    return mean + stddev * wrap(random.normal(_bits(shape, seed, mean, stddev)))


@op
def laplace(shape: Size, mean: Operand, lambda_param: Operand, seed: Seed = None) -> Tensor:
    bits = _bits(shape, seed, mean, lambda_param)
    distance = -log1p(-_unit(bits, float32))
    return mean + lambda_param * where((wrap(bits) & 1) == 1, distance, -distance)


@op
def standard_laplace(shape: Size, seed: Seed = None) -> Tensor:
    return laplace(shape, 0, 1, seed)


@op
def bernoulli(x: Tensor, p: Operand = 0.5, seed: Seed = None) -> Tensor:
    """Like `x`, with a one with probability `p`, and else a zero."""
    return cast(rand_like(x, seed, dtype=float32) < p, x.dtype)


@op
def randperm(n: int, seed: Seed = None, *, dtype: Type = int64) -> Tensor:
    return cast(argsort(wrap(_bits(n, seed))), dtype)


@op
def shuffle(x: Tensor, seed: Seed = None) -> Tensor:
    return pick(x, randperm(len(x), seed))


@op
def multinomial(x: Tensor, num_samples: int, replacement: bool = True, seed: Seed = None) -> Tensor:
    """Positions along the last axis, drawn in proportion to the weights `x`."""
    count, weights = int_of(num_samples, "num_samples", least=1), cast(x, float64)
    if x.ndim not in (1, 2):
        raise ShapeError(f"the weights should have 1 or 2 dimensions, but have shape {x.shape}")
    if not replacement:
        # Each position waits for an exponential time at its own rate, and the first to finish are drawn.
        return topk(weights / -log(rand_like(weights, seed)), count)[1]
    edges = cumsum(weights, -1)
    darts = _unit(_bits((*x.shape[:-1], count), seed, totals := edges[..., -1:]), float64) * totals
    return searchsorted(edges[..., :-1], darts, out_int32=True, right=True)


@op
def random_categorical(logits: Tensor, num_sample: int, seed: Seed = 0, dtype: Type = int64) -> Tensor:
    return cast(multinomial(exp(logits - amax(logits, -1, True)), num_sample, seed=seed), dtype)


@op
def randint_like(x: Tensor, low: int, high: int, seed: Seed = None, *, dtype: Type | None = None) -> Tensor:
    return cast(randint(low, high, x.shape, seed), dtype or x.dtype)


@op
def gumbel_softmax(logits: Tensor, tau: float = 1.0, hard: bool = False, dim: int = -1) -> Tensor:
    """A sample of the Gumbel-softmax distribution. With `hard` it is one-hot, with the soft sample's gradient."""
    wide = widened(logits)
    soft = softmax((wide - log(-log(clamp(rand_like(wide), 1e-20)))) / tau, dim)
    if hard:
        soft = one_hot(soft.argmax(dim), soft.shape[dim], axis=dim) + (soft - stop_gradient(soft))
    return cast(soft, logits.dtype)
