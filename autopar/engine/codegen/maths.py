"""Transcendental functions of float32 vectors, good to a few units in the last place.

Each brings its operand into a short interval, where a polynomial does. Every comparison is written so that
NaN falls through it.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ..ir.types import FLOAT32, INT32
from .vectors import Vector

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_LN2_HIGH = round(math.log(2) * 2**12) / 2**12
"""So short that its product with any exponent is exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


def _power_of_two(exponent: Vector) -> Vector:
    return ((exponent + _EXPONENT_BIAS) << _MANTISSA_BITS).changed("bitcast", FLOAT32)


def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """The integer n and the small q for which exp(x) = 2**n * (1 + q)."""
    # Adding a number whose last place is 1 rounds to an integer, and leaves it in the low bits.
    shifter = x.like(1.5 * 2**_MANTISSA_BITS)
    shifted = x.times_plus(1 / math.log(2), shifter)
    n = shifted - shifter
    rest = n.times_plus(-_LN2_LOW, n.times_plus(-_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(2, 8)])
    exponent = shifted.changed("bitcast", INT32) - shifter.changed("bitcast", INT32)
    return exponent, (rest * rest).times_plus(series, rest)


def exp(x: Vector) -> Vector:
    # An underflow costs the CPU a hundred cycles, and masked attention scores would cause one in every row.
    vanishes = x < -104
    n, q = _split_exp(x.replaced(x > 89, 89).replaced(vanishes, 0))
    half = n >> 1  # 2**n may be out of range where the result isn't.
    scale = _power_of_two(half)
    return (q.times_plus(scale, scale) * _power_of_two(n - half)).replaced(vanishes, 0)


def tanh(x: Vector) -> Vector:
    size = abs(x)
    n, q = _split_exp(2 * size.replaced(size > 10, 10))
    scale = _power_of_two(n)
    expm1 = q.times_plus(scale, scale - 1)
    return (expm1 / (expm1 + 2)).intrinsic("copysign", x)


def log(x: Vector) -> Vector:
    subnormal = x < 2.0 ** (1 - _EXPONENT_BIAS)
    bits = (x * x.like(1).replaced(subnormal, 2.0**_MANTISSA_BITS)).changed("bitcast", INT32)
    # x = 2**n * m, with m between the square roots of 1/2 and 2.
    n = (bits - x.like(math.sqrt(0.5)).changed("bitcast", INT32)) >> _MANTISSA_BITS
    m = (bits - (n << _MANTISSA_BITS)).changed("bitcast", FLOAT32)
    n = n.replaced(subnormal, n - _MANTISSA_BITS).to(FLOAT32)
    s = (m - 1) / (m + 1)  # log(m) = 2 atanh(s)
    series = _polynomial(s * s, [2 / power for power in range(3, 11, 2)])
    result = n.times_plus(_LN2_HIGH, n.times_plus(_LN2_LOW, (s * s * s).times_plus(series, s + s)))
    special = x.replaced(x < 0, math.nan).replaced(x.equals(0), -math.inf)
    return special.replaced((x > 0) & (x < math.inf), result)


@functools.cache
def _log_erfc() -> list[float]:
    """The polynomial in x - 2.5 that meets log(erfc(x)) at Chebyshev's points between 1 and 4."""
    fit = np.polynomial.Chebyshev.interpolate(
        lambda offsets: np.log([math.erfc(2.5 + offset) for offset in offsets]), 9, domain=(-1.5, 1.5)
    )
    return list(fit.convert(kind=np.polynomial.Polynomial).coef)


def erf(x: Vector) -> Vector:
    size = abs(x)
    size = size.replaced(size > 4, 4)
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(11)]
    near = size * _polynomial(size * size, taylor)
    far = 1 - exp(_polynomial(size - 2.5, _log_erfc()))
    return near.replaced(size > 1, far).intrinsic("copysign", x)
