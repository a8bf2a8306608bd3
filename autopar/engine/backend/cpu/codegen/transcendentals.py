"""Transcendental functions of float32 vectors, accurate to a few ULPs.

Each is a range reduction followed by a polynomial. Every comparison is written so that NaN falls through it.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ....ir.types import FLOAT32, FLOAT64, INT32
from .vectors import Vector

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_LN2_HIGH = round(math.log(2) * 2**12) / 2**12
"""The high part for Cody-Waite reduction: so short that its product with any exponent is exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH
_NEGLIGIBLE = 2.0**-25
"""Below this, a number's square is lost beside it."""

LARGEST_ANGLE = 2.0**24
"""The limit for `sin` and `cos`, whose range reduction has only so many digits of pi."""
_PI_HIGH = round(math.pi * 2**26) / 2**26
_PI_LOW = math.sin(_PI_HIGH)
"""What `_PI_HIGH` lacks, to more digits than `math.pi` has."""


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Horner's rule. The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _fit(function: Callable[[np.ndarray], np.ndarray], degree: int, reach: float) -> list[float]:
    """The polynomial that interpolates the function at the Chebyshev nodes between `-reach` and `reach`."""
    fit = np.polynomial.Chebyshev.interpolate(function, degree, domain=(-reach, reach))
    return list(fit.convert(kind=np.polynomial.Polynomial).coef)


@functools.cache
def _exp_series() -> list[float]:
    """The coefficients of (exp(x) - 1 - x) / x**2."""
    taylor = np.polynomial.Polynomial([1 / math.factorial(power) for power in range(2, 14)])
    return _fit(taylor, 4, math.log(2) / 2)


def _split_exp(x: Vector, bias: int) -> tuple[Vector, Vector]:
    """Range reduction to exp(x) = 2**n * (1 + q): returns integers whose low bits are n + bias, and the small q."""
    # Adding a number whose last place is 1 rounds to an integer, and leaves it in the low bits.
    shifter = x.like(1.5 * 2**_MANTISSA_BITS + bias)
    shifted = x.fma(1 / math.log(2), shifter)
    n = shifted - shifter
    rest = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    return shifted.changed("bitcast", INT32), (rest * rest).fma(_polynomial(rest, _exp_series()), rest)


def exp(x: Vector) -> Vector:
    # An underflow costs the CPU a hundred cycles, and masked attention scores would cause one in every row.
    vanishes = x < -104
    exponent, q = _split_exp(x.replaced(x > 89, 89).replaced(vanishes, 0), 2 * _EXPONENT_BIAS)
    half = exponent >> 1 << _MANTISSA_BITS  # 2**n may be out of range where the result isn't.
    scale, rest = (bits.changed("bitcast", FLOAT32) for bits in (half, (exponent << _MANTISSA_BITS) - half))
    return (q.fma(scale, scale) * rest).replaced(vanishes, 0)


def sigmoid(x: Vector) -> Vector:
    """The logistic function. Beyond the clamps it is 0 or 1, and within them a single power of two serves."""
    y = -x
    y = y.replaced(y > 89, 89)
    exponent, q = _split_exp(y.replaced(y < -20, -20), _EXPONENT_BIAS - 1)
    half_scale = (exponent << _MANTISSA_BITS).changed("bitcast", FLOAT32)
    return 1 / q.fma(half_scale, half_scale).fma(2, 1)


def expm1(x: Vector) -> Vector:
    """exp(x) - 1. It computes half the result first, since 2**n may be out of range where the result isn't."""
    exponent, q = _split_exp(x.replaced(x > 89, 89).replaced(x < -20, -20), _EXPONENT_BIAS - 1)
    half_scale = (exponent << _MANTISSA_BITS).changed("bitcast", FLOAT32)
    return (2 * q.fma(half_scale, half_scale - 0.5)).replaced(abs(x) < _NEGLIGIBLE, x)


def tanh(x: Vector) -> Vector:
    size = abs(x)
    exponent, q = _split_exp(2 * size.replaced(size > 10, 10), _EXPONENT_BIAS)
    scale = (exponent << _MANTISSA_BITS).changed("bitcast", FLOAT32)
    growth = q.fma(scale, scale - 1)
    return (growth / (growth + 2)).intrinsic("copysign", x)


def log(x: Vector) -> Vector:
    subnormal = x < 2.0 ** (1 - _EXPONENT_BIAS)
    bits = (x * x.like(1).replaced(subnormal, 2.0**_MANTISSA_BITS)).changed("bitcast", INT32)
    # x = 2**n * m, with m between the square roots of 1/2 and 2.
    n = (bits - x.like(math.sqrt(0.5)).changed("bitcast", INT32)) >> _MANTISSA_BITS
    m = (bits - (n << _MANTISSA_BITS)).changed("bitcast", FLOAT32)
    n = n.replaced(subnormal, n - _MANTISSA_BITS).to(FLOAT32)
    s = (m - 1) / (m + 1)  # log(m) = 2 atanh(s)
    series = _polynomial(s * s, [2 / power for power in range(3, 11, 2)])
    result = n.fma(_LN2_HIGH, n.fma(_LN2_LOW, (s * s * s).fma(series, s + s)))
    special = x.replaced(x < 0, math.nan).replaced(x.equals(0), -math.inf)
    return special.replaced((x > 0) & (x < math.inf), result)


def log1p(x: Vector) -> Vector:
    """log(1 + x), with a second term that corrects for the rounding of 1 + x."""
    rounded = 1 + x
    lost = x.like(0).replaced((x > -1) & (x < 1 / _NEGLIGIBLE), (x - (rounded - 1)) / rounded)
    return (log(rounded) + lost).replaced(abs(x) < _NEGLIGIBLE, x)


def _wave(x: Vector, phase: float) -> Vector:
    """sin(x + phase * pi), from the nearest zero. The distance to that is found in float64."""
    wide = x.to(FLOAT64)
    turns = wide.fma(1 / math.pi, phase).intrinsic("rint")
    zero = turns - phase
    rest = zero.fma(-_PI_LOW, zero.fma(-_PI_HIGH, wide)).to(FLOAT32)
    rest = rest.replaced((turns.to(INT32) & 1).differs(0), -rest)
    series = _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 7)])
    return (rest * rest * rest).fma(series, rest)


def sin(x: Vector) -> Vector:
    return _wave(x, 0).replaced(abs(x) < _NEGLIGIBLE, x)


def cos(x: Vector) -> Vector:
    return _wave(x, 0.5)


@functools.cache
def _log_erfc() -> list[float]:
    """The coefficients of log(erfc(x)) between 1 and 4, in x - 2.5."""
    return _fit(lambda offsets: np.log([math.erfc(2.5 + offset) for offset in offsets]), 9, 1.5)


def erf(x: Vector) -> Vector:
    size = abs(x)
    size = size.replaced(size > 4, 4)
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(11)]
    near = size * _polynomial(size * size, taylor)
    far = 1 - exp(_polynomial(size - 2.5, _log_erfc()))
    return near.replaced(size > 1, far).intrinsic("copysign", x)
