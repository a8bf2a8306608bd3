"""Counter-based random numbers: a function of a key and an element's index in the global tensor.

They are made of Iota and elementwise primitives, so they shard and fuse like anything else, and no plan changes them.
The generator is SplitMix64 (Steele, Lea and Flood, "Fast Splittable Pseudorandom Number Generators", 2014), whose n-th
output needs no earlier one.
"""

import math

import numpy as np

from .graph import Value, constant
from .primitives.creation import iota
from .primitives.elementwise import cast, cos, log, shift_right, splitmix64, sqrt
from .primitives.shape import reshape
from .types import FLOAT32, FLOAT64, UINT64, Region, Shape

_STEP = 0x9E3779B97F4A7C15


def _steps(count: int) -> Value:
    return constant(np.uint64(count * _STEP % 2**64))


def next_key(key: Value) -> Value:
    """The key that follows `key`, a uint64 scalar."""
    return key + _steps(1)


def bits(key: Value, shape: Shape, region: Region | None = None) -> Value:
    """64 random bits for each element of a tensor of `shape`, or for those in `region`."""
    return splitmix64(counters(key, shape, region))


def offsets(count: int) -> Value:
    """What to add to a counter for those of `count` elements in a row, starting with its own."""
    return iota(count, UINT64) * _steps(1)


def advanced(counter: Value, count: int) -> Value:
    """The counter of the element `count` places further along the row."""
    return counter + _steps(count)


def counters(key: Value, shape: Shape, region: Region | None = None) -> Value:
    """The generator's state at each element, whose hash is the element's `bits`."""
    state = splitmix64(key)
    for axis, span in enumerate(region or map(range, shape)):
        positions = iota(len(span), UINT64) + span.start
        column = reshape(positions, [len(span) if other == axis else 1 for other in range(len(shape))])
        state = state + column * _steps(math.prod(shape[axis + 1 :]))
    return state


def uniform(random_bits: Value, dtype: np.dtype = FLOAT32) -> Value:
    """Uniform in [0, 1), as float32 unless `dtype` is float64."""
    dtype, digits = (FLOAT64, 53) if dtype == FLOAT64 else (FLOAT32, 24)
    integer = np.dtype(f"int{8 * dtype.itemsize}")
    return cast(cast(shift_right(random_bits, 64 - digits), integer), dtype) * 2.0**-digits


def normal(random_bits: Value, dtype: np.dtype = FLOAT32) -> Value:
    """Standard normal, by the Box-Muller transform; as float32 unless `dtype` is float64."""
    radius = sqrt(-2 * log(1 - uniform(random_bits, dtype)))
    return radius * cos(2 * math.pi * uniform(splitmix64(random_bits), dtype))
