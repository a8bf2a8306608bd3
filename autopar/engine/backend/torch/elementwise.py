"""The elementwise functions in ATen ops, with the reference kernels' results in the corners too."""

from collections.abc import Callable, Sequence

import numpy as np
from torch.fx import Proxy

from ...ir.primitives.elementwise import SPLITMIX64_ROUNDS, Elementwise
from ...ir.types import BOOL, FLOAT64, UINT64
from .dtypes import aten, cast, is_integral, logical_shift, sort_key, stored_number, wide_dtype

Functions = dict[str, Callable[..., Proxy]]


def elementwise(primitive: Elementwise, operands: Sequence[Proxy], dtype: np.dtype) -> Proxy:
    """`dtype` is that of the operands."""
    name = primitive.function
    if name in _ANY_DTYPE and (dtype != BOOL or name not in _ARITHMETIC):
        return _ANY_DTYPE[name](*operands)
    wide = wide_dtype(dtype)
    table = _ANY_DTYPE | (_UINT64 if wide == UINT64 else _INT64 if is_integral(dtype) else _FLOAT)
    if name not in table:  # such as the square root of an integer
        wide, table = FLOAT64, _FLOAT
    result = table[name](*(cast(operand, dtype, wide) for operand in operands))
    return cast(result, wide, dtype) if primitive.result is None else result


def _is_floored(mod: Proxy, b: Proxy) -> Proxy:
    """Where rounding a quotient down differs from truncating it, which left `mod`."""
    return aten.logical_and(mod != 0, aten.logical_xor(mod < 0, b < 0))


def _floored(mod: Proxy, b: Proxy) -> Proxy:
    return aten.where(_is_floored(mod, b), mod + b, mod)


def _float_floor_divide(a: Proxy, b: Proxy) -> Proxy:
    """Python's `//`. The floor of a rounded quotient can be one too many."""
    mod = aten.fmod(a, b)
    whole = (a - mod) / b
    return aten.where(b == 0, a / b, aten.round(aten.where(_is_floored(mod, b), whole - 1, whole)))


def _int_divide(a: Proxy, b: Proxy) -> Proxy:
    """The truncated quotient. Division by 0 gives 0; by 0 and by -1 the hardware may trap."""
    traps = aten.logical_or(b == 0, b == -1)
    return aten.where(traps, a * b, aten.div(a, aten.masked_fill(b, traps, 1), rounding_mode="trunc"))


def _left_over(divide: Callable[..., Proxy], a: Proxy, b: Proxy) -> Proxy:
    return aten.masked_fill(a - divide(a, b) * b, b == 0, 0)


def _int_floor_divide(a: Proxy, b: Proxy) -> Proxy:
    quotient = _int_divide(a, b)
    return aten.where(_is_floored(_left_over(_int_divide, a, b), b), quotient - 1, quotient)


def _int_shift(a: Proxy, b: Proxy) -> Proxy:
    return aten.bitwise_right_shift(a, aten.masked_fill(b, aten.logical_or(b < 0, b > 63), 63))


def _unsigned(compare: Callable[..., Proxy]) -> Callable[[Proxy, Proxy], Proxy]:
    return lambda a, b: compare(sort_key(a, UINT64), sort_key(b, UINT64))


def _unsigned_divide(a: Proxy, b: Proxy) -> Proxy:
    """Half of `a` is a positive int64, and twice its quotient falls short by one at most."""
    estimate = aten.masked_fill(_int_divide(logical_shift(a, 1), b) * 2, b < 0, 0)
    is_short = aten.logical_and(_unsigned(aten.ge)(a - estimate * b, b), b != 0)
    return aten.where(is_short, estimate + 1, estimate)


def _unsigned_shift(a: Proxy, b: Proxy) -> Proxy:
    return aten.where(b == 0, a, _int_shift(logical_shift(a, 1), b - 1))


def _unsigned_power(a: Proxy, b: Proxy) -> Proxy:
    # Modulo 2**64, powers past the 64th repeat every 2**62, which brings any exponent into int64.
    return aten.pow(a, aten.where(b < 0, aten.bitwise_or(aten.bitwise_and(b, 2**62 - 1), 2**62), b))


def _splitmix64(bits: Proxy) -> Proxy:
    for shift, multiplier in SPLITMIX64_ROUNDS:
        bits = aten.bitwise_xor(bits, logical_shift(bits, shift)) * stored_number(multiplier, UINT64)
    return bits


def _same_names(names: str) -> Functions:
    return {name: getattr(aten, name) for name in names.split()}


_ARITHMETIC: Functions = {"add": aten.add, "subtract": aten.sub, "multiply": aten.mul, "negative": aten.neg}

_ANY_DTYPE: Functions = {
    **_ARITHMETIC,
    **_same_names("bitwise_and bitwise_or bitwise_xor"),
    "invert": aten.bitwise_not,
    "select": aten.where,
    "equal": aten.eq,
    "not_equal": aten.ne,
}
"""The functions that are right on the stored bits. The tables below take operands of a wide dtype."""

_SIGNED: Functions = {
    **_same_names("maximum minimum"),
    "less": aten.lt,
    "less_equal": aten.le,
    "absolute": aten.abs,
    "power": aten.pow,
}

_FLOAT: Functions = {
    **_SIGNED,
    **_same_names("floor sqrt exp expm1 log log1p log2 log10 sigmoid erf erfc"),
    **_same_names("sin cos tan asin acos atan2 sinh cosh tanh asinh acosh atanh"),
    "bessel_i0e": aten.special_i0e,
    "bessel_i1e": aten.special_i1e,
    "rint": aten.round,
    "sign": lambda x: aten.where(aten.isnan(x), x, aten.sign(x)),
    "divide": aten.div,
    "floor_divide": _float_floor_divide,
    "remainder": lambda a, b: _floored(aten.fmod(a, b), b),
}

_INT64: Functions = {
    **_SIGNED,
    "floor": aten.clone,
    "rint": aten.clone,
    "sign": aten.sign,
    "divide": _int_divide,
    "floor_divide": _int_floor_divide,
    "remainder": lambda a, b: _floored(_left_over(_int_divide, a, b), b),
    "shift_right": _int_shift,
}

_UINT64: Functions = {
    **_INT64,
    "less": _unsigned(aten.lt),
    "less_equal": _unsigned(aten.le),
    "maximum": lambda a, b: aten.where(_unsigned(aten.lt)(a, b), b, a),
    "minimum": lambda a, b: aten.where(_unsigned(aten.lt)(a, b), a, b),
    "absolute": aten.clone,
    "sign": lambda x: aten.masked_fill(x, x != 0, 1),
    "divide": _unsigned_divide,
    "floor_divide": _unsigned_divide,
    "remainder": lambda a, b: _left_over(_unsigned_divide, a, b),
    "power": _unsigned_power,
    "shift_right": _unsigned_shift,
    "splitmix64": _splitmix64,
}
