"""The elementwise primitives and their derivatives. Operands broadcast as in NumPy."""

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..builder import bind
from ..factors import FactorRule, axis_factors, broadcast_factors
from ..graph import Value, constant
from ..primitive import Backward, Cotangents, Primitive
from ..types import BOOL, TensorType, broadcast_shapes, is_float
from .reduction import sum_to
from .shape import zeros_like


@dataclass(frozen=True)
class Elementwise(Primitive):
    function: str = field(repr=False)
    kernel: Callable[..., Any] = field(compare=False, repr=False)
    partials: Sequence[Callable[..., Value] | None] = field(default=(), compare=False, repr=False)
    """For each operand, `(d_out, out, *operands)` to its cotangent, before any broadcast is summed away."""
    linear: Sequence[Sequence[int]] = field(default=(), compare=False, repr=False)
    result: np.dtype | None = field(default=None, compare=False, repr=False)
    """The result's dtype, where it isn't the operands'."""
    conditions: int = field(default=0, compare=False, repr=False)
    """How many leading operands are booleans, whatever the others are."""

    def __call__(self, *operands: Value | float) -> Value:
        dtype = next(item.dtype for item in operands[self.conditions :] if isinstance(item, Value))
        return bind(self, [item if isinstance(item, Value) else constant(item, dtype) for item in operands])[
            0
        ]

    @property
    def name(self) -> str:
        return self.function

    def infer(self, *operands: TensorType) -> TensorType:
        dtype = operands[-1].dtype
        expected = [BOOL] * self.conditions + [dtype] * (len(operands) - self.conditions)
        if [operand.dtype for operand in operands] != expected:
            raise TypeError(f"{self.function} can't combine {' and '.join(map(str, operands))}")
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        return TensorType(shape, dtype if self.result is None else self.result)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        dtype = operands[-1].dtype if self.result is None else self.result
        return np.asarray(self.kernel(*operands)).astype(dtype, copy=False)

    def pull_back(self, backward: Backward) -> Cotangents:
        arguments = (*backward.cotangents, *backward.outputs, *backward.inputs)
        partials = self.partials or [None] * len(backward.inputs)
        return [
            sum_to(cast(partial(*arguments), backward.cotangent_dtype(operand)), operand.shape)
            if partial and wanted
            else None
            for operand, partial, wanted in zip(backward.inputs, partials, backward.wanted, strict=True)
        ]

    def factors(self, *operands: TensorType) -> FactorRule:
        result = self.infer(*operands)
        return FactorRule(
            inputs=[broadcast_factors(operand.shape, result.shape) for operand in operands],
            outputs=[axis_factors(result.ndim)],
            linear=self.linear if is_float(result.dtype) else (),
        )


@dataclass(frozen=True)
class Cast(Primitive):
    dtype: np.dtype

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, self.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.astype(self.dtype)

    def pull_back(self, backward: Backward) -> Cotangents:
        (x,), (d_out,) = backward.inputs, backward.cotangents
        assert d_out is not None
        truncates = is_float(x.dtype) and self.dtype.kind in "iu"
        return [zeros_like(x) if truncates else cast(d_out, backward.cotangent_dtype(x))]

    def factors(self, x: TensorType) -> FactorRule:
        return FactorRule(inputs=[axis_factors(x.ndim)], outputs=[axis_factors(x.ndim)])


@dataclass(frozen=True)
class CastSummands(Cast):
    """A cast that may be applied to each term of a partial sum, though that changes the rounding."""

    def factors(self, x: TensorType) -> FactorRule:
        return FactorRule(inputs=[axis_factors(x.ndim)], outputs=[axis_factors(x.ndim)], linear=[(0,)])


def cast(x: Value, dtype: np.dtype) -> Value:
    return x if x.dtype == dtype else Cast(dtype)(x)


def _special(name: str) -> Callable[[np.ndarray], np.ndarray]:
    """A `scipy.special` function, imported lazily because the import takes longer than the rest of start-up."""
    return lambda x: getattr(importlib.import_module("scipy.special"), name)(x)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _power(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # NumPy refuses negative powers of integers; here they round towards zero.
    return (
        a**b if is_float(a.dtype) else np.where(b < 0, a ** (b % 2) * (np.abs(a) == 1), a ** np.maximum(b, 0))
    )


def _power_by_exponent(d: Value, y: Value, a: Value, b: Value) -> Value:
    return d * y * log(select(a > 0, a, 1))


def _splitmix64(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer: a bijection of uint64 in which every input bit affects every output bit."""
    for shift, multiplier in SPLITMIX64_ROUNDS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return bits


def _bessel_i1e_grad(d: Value, y: Value, x: Value) -> Value:
    at_zero = equal(x, 0)
    return d * select(at_zero, 0.5, bessel_i0e(x) - y * (sign(x) + 1 / select(at_zero, 1, x)))


def _over_squared_radius(d: Value, side: Value, a: Value, b: Value) -> Value:
    """`d * side / (a² + b²)`, and 0 at the origin and at infinity. It scales, since the squares may overflow."""
    size = maximum(absolute(a), absolute(b))
    size = select(equal(size, 0), 1, size)
    a, b = a / size, b / size
    return d * select(equal(size, math.inf), 0, side / size / maximum(a * a + b * b, 1) / size)


def _zero_grad(d: Value, *values: Value) -> Value:
    """A step function's cotangent: materialized zeros, so that a custom VJP further back still runs."""
    return zeros_like(d)


SPLITMIX64_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_ERF_SCALE = 2 / math.sqrt(math.pi)

# In the partials, d is the result's cotangent, y the result, and x, or a and b, the operands.
add: Elementwise = Elementwise("add", np.add, [lambda d, y, a, b: d, lambda d, y, a, b: d], linear=[(0, 1)])
subtract = Elementwise(
    "subtract", np.subtract, [lambda d, y, a, b: d, lambda d, y, a, b: -d], linear=[(0, 1)]
)
multiply = Elementwise(
    "multiply", np.multiply, [lambda d, y, a, b: d * b, lambda d, y, a, b: d * a], linear=[(0,), (1,)]
)
divide = Elementwise(
    "divide", _divide, [lambda d, y, a, b: d / b, lambda d, y, a, b: -(d / b) * y], linear=[(0,)]
)
"""Integer division rounds towards zero."""
floor_divide: Elementwise = Elementwise("floor_divide", np.floor_divide, [_zero_grad, _zero_grad])
remainder = Elementwise(
    "remainder", np.mod, [lambda d, y, a, b: d, lambda d, y, a, b: -d * floor_divide(a, b)]
)
"""The result has the divisor's sign."""
power: Elementwise = Elementwise(
    "power", _power, [lambda d, y, a, b: d * b * power(a, select(equal(b, 0), 1, b - 1)), _power_by_exponent]
)
maximum: Elementwise = Elementwise(
    "maximum",
    np.maximum,
    [
        lambda d, *values: select(_first_wins(*values), d, 0),
        lambda d, *values: select(_first_wins(*values), 0, d),
    ],
)
"""A tie sends the gradient to the first operand, and NaN wins; likewise in `minimum`."""
minimum: Elementwise = Elementwise(
    "minimum", np.minimum, [lambda d, y, a, b: select(a <= b, d, 0), lambda d, y, a, b: select(a <= b, 0, d)]
)
select: Elementwise = Elementwise(
    "select",
    np.where,
    [None, lambda d, y, c, a, b: select(c, d, 0), lambda d, y, c, a, b: select(c, 0, d)],
    linear=[(1, 2)],
    conditions=1,
)

negative = Elementwise("negative", np.negative, [lambda d, y, x: -d], linear=[(0,)])
absolute: Elementwise = Elementwise("absolute", np.abs, [lambda d, y, x: d * sign(x)])
sign: Elementwise = Elementwise("sign", np.sign, [_zero_grad])
floor = Elementwise("floor", np.floor, [_zero_grad])
rint = Elementwise("rint", np.rint, [_zero_grad])
sqrt = Elementwise("sqrt", np.sqrt, [lambda d, y, x: 0.5 * d / y])
exp = Elementwise("exp", np.exp, [lambda d, y, x: d * y])
expm1 = Elementwise("expm1", np.expm1, [lambda d, y, x: d * (y + 1)])
log: Elementwise = Elementwise("log", np.log, [lambda d, y, x: d / x])
log1p = Elementwise("log1p", np.log1p, [lambda d, y, x: d / (x + 1)])
log2 = Elementwise("log2", np.log2, [lambda d, y, x: d / (x * math.log(2))])
log10 = Elementwise("log10", np.log10, [lambda d, y, x: d / x / math.log(10)])
sigmoid = Elementwise("sigmoid", lambda x: 1 / (1 + np.exp(-x)), [lambda d, y, x: d * y * (1 - y)])
tanh = Elementwise("tanh", np.tanh, [lambda d, y, x: d * (1 - y * y)])
erf = Elementwise("erf", _special("erf"), [lambda d, y, x: d * _ERF_SCALE * exp(-(x * x))])
erfc = Elementwise("erfc", _special("erfc"), [lambda d, y, x: d * -_ERF_SCALE * exp(-(x * x))])

sin: Elementwise = Elementwise("sin", np.sin, [lambda d, y, x: d * cos(x)])
cos: Elementwise = Elementwise("cos", np.cos, [lambda d, y, x: -d * sin(x)])
tan = Elementwise("tan", np.tan, [lambda d, y, x: d * (1 + y * y)])
asin = Elementwise("asin", np.arcsin, [lambda d, y, x: d / sqrt(1 - x * x)])
acos = Elementwise("acos", np.arccos, [lambda d, y, x: -d / sqrt(1 - x * x)])
atan2 = Elementwise(
    "atan2",
    np.arctan2,
    [
        lambda d, y, a, b: _over_squared_radius(d, b, a, b),
        lambda d, y, a, b: _over_squared_radius(d, -a, a, b),
    ],
)
sinh: Elementwise = Elementwise("sinh", np.sinh, [lambda d, y, x: d * cosh(x)])
cosh: Elementwise = Elementwise("cosh", np.cosh, [lambda d, y, x: d * sinh(x)])
asinh = Elementwise("asinh", np.arcsinh, [lambda d, y, x: d / cosh(y)])
acosh = Elementwise("acosh", np.arccosh, [lambda d, y, x: d / sinh(y)])
atanh = Elementwise("atanh", np.arctanh, [lambda d, y, x: d / (1 - x * x)])
bessel_i0e: Elementwise = Elementwise(
    "bessel_i0e", _special("i0e"), [lambda d, y, x: d * (bessel_i1e(x) - sign(x) * y)]
)
bessel_i1e: Elementwise = Elementwise("bessel_i1e", _special("i1e"), [_bessel_i1e_grad])

equal: Elementwise = Elementwise("equal", np.equal, result=BOOL)
not_equal = Elementwise("not_equal", np.not_equal, result=BOOL)
less = Elementwise("less", np.less, result=BOOL)
less_equal = Elementwise("less_equal", np.less_equal, result=BOOL)

# On booleans, these four are the logical operations.
bitwise_and = Elementwise("bitwise_and", np.bitwise_and)
bitwise_or = Elementwise("bitwise_or", np.bitwise_or)
bitwise_xor = Elementwise("bitwise_xor", np.bitwise_xor)
invert = Elementwise("invert", np.invert)
shift_right = Elementwise("shift_right", np.right_shift)
splitmix64 = Elementwise("splitmix64", _splitmix64)


def sharing_ties(extreme: Elementwise) -> Elementwise:
    """`maximum` or `minimum`, with half the gradient of a tie for each operand."""

    def share(d: Value, y: Value, own: Value, other: Value) -> Value:
        return select(equal(y, other), select(equal(y, own), d / 2, 0), d)

    return replace(extreme, partials=[share, lambda d, y, a, b: share(d, y, b, a)])


def _first_wins(greater: Value, a: Value, b: Value) -> Value:
    """Where `a` is the maximum. Comparing with the result lets a ReLU save only that, which the next layer saves."""
    return a >= (greater if a.type.size < b.type.size else b)
