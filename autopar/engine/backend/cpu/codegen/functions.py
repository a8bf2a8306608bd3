"""The elementwise functions on vectors, with NumPy's results in the corner cases."""

import operator
from collections.abc import Callable

from ....ir.factors import Combine
from ....ir.primitives.elementwise import SPLITMIX64_ROUNDS
from ....ir.types import BOOL, FLOAT32, accumulator
from ..constants import VECTORIZED_FLOAT32
from . import transcendentals
from .vectors import Vector, VectorVariable, element_type


def _add(a: Vector, b: Vector) -> Vector:
    return a | b if a.dtype == BOOL else a + b


def _maximum(a: Vector, b: Vector) -> Vector:
    return b.replaced(a > b, a).replaced(a.differs(a), a)


def _minimum(a: Vector, b: Vector) -> Vector:
    return b.replaced(a < b, a).replaced(a.differs(a), a)


def _sign(x: Vector) -> Vector:
    return x.replaced(x > 0, 1).replaced(x < 0, -1)


def _divide(a: Vector, b: Vector) -> Vector:
    if a.is_float:
        return a / b
    # The CPU traps on a division by 0, and of the least integer by -1.
    by_zero, by_minus_one = b.equals(0), b.equals(-1 if a.is_signed else 0)
    divisor = b.replaced(by_zero | by_minus_one, 1)
    quotient = a.let(f"{'sdiv' if a.is_signed else 'udiv'} {a}, {divisor.name}")
    return quotient.replaced(by_minus_one, -a).replaced(by_zero, 0)


def _floor_divide(a: Vector, b: Vector) -> Vector:
    quotient = _divide(a, b)
    rounded_up = (quotient * b).differs(a) & ((a ^ b) < 0) & b.differs(0)
    return quotient.replaced(rounded_up, quotient - 1)


def _remainder(a: Vector, b: Vector) -> Vector:
    return (a - _floor_divide(a, b) * b).replaced(b.equals(0), 0)


def _shift_right(a: Vector, b: Vector) -> Vector:
    last = 8 * a.dtype.itemsize - 1
    too_far = (b > last) | (b < 0)
    return (a >> b.replaced(too_far, last)).replaced(too_far, a >> last >> 1)


def _splitmix64(bits: Vector) -> Vector:
    for shift, multiplier in SPLITMIX64_ROUNDS:
        bits = (bits ^ (bits >> shift)) * multiplier
    return bits


def _from_c_library(name: str, *operands: Vector) -> Vector:
    """Call libm lane by lane. That is slow, but is rarely for more than a scalar, like Adam's `beta ** step`."""
    result = operands[0]
    function, type = result.function, element_type(result.dtype)
    symbol = {"power": "pow"}.get(name, name) + ("f" if result.dtype == FLOAT32 else "")
    for lane in range(result.lanes):
        number = function.call(symbol, type, *((type, operand.lane(lane)) for operand in operands))
        result = result.let(f"insertelement {result}, {type} {number}, i32 {lane}")
    return result


def _of_any_angle(name: str, x: Vector, usual: Vector) -> Vector:
    result, is_huge = VectorVariable(usual), abs(x) > transcendentals.LARGEST_ANGLE
    with x.function.when(is_huge.any()):
        result.set(usual.replaced(is_huge, _from_c_library(name, x)))
    return result.get()


_FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "add": _add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "maximum": _maximum,
    "minimum": _minimum,
    "select": lambda condition, a, b: b.replaced(condition, a),
    "negative": operator.neg,
    "absolute": operator.abs,
    "sign": _sign,
    "floor": lambda x: x.intrinsic("floor"),
    "rint": lambda x: x.intrinsic("rint"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "sigmoid": lambda x: 1 / (1 + apply("exp", -x)),
    "equal": Vector.equals,
    "not_equal": Vector.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": lambda x: x ^ -1,
    "shift_right": _shift_right,
    "splitmix64": _splitmix64,
}
_OF_FLOAT32: dict[str, Callable[..., Vector]] = {
    name: getattr(transcendentals, name) for name in VECTORIZED_FLOAT32
} | {
    "sin": lambda x: _of_any_angle("sin", x, transcendentals.sin(x)),
    "cos": lambda x: _of_any_angle("cos", x, transcendentals.cos(x)),
}

COMBINE: dict[Combine, Callable[[Vector, Vector], Vector]] = {
    "sum": _add,
    "prod": operator.mul,
    "max": _maximum,
    "min": _minimum,
}


def apply(name: str, *operands: Vector) -> Vector:
    dtype = operands[-1].dtype
    if (wide := accumulator(dtype)) != dtype and name != "select":
        result = apply(name, *(operand.to(wide) for operand in operands))
        return result if result.dtype == BOOL else result.to(dtype)
    if name in _OF_FLOAT32 and dtype == FLOAT32:
        return _OF_FLOAT32[name](*operands)
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](*operands)
    return _from_c_library(name, *operands)


def across_lanes(combine: Combine, vector: Vector) -> Vector:
    """Horizontal reduction of the lanes, by repeated halving."""
    while (half := vector.lanes // 2) > 0:
        vector = COMBINE[combine](vector.shuffled(range(half)), vector.shuffled(range(half, 2 * half)))
    return vector
