import numpy as np
from scipy import special

import autopar
from autopar import ops

from . import Case, booleans, integers, normal, uniform

ANY, POSITIVE, UNIT = 2 * normal(6, 4), uniform(0.5, 3, 6, 4), uniform(-0.9, 0.9, 6, 4)
ROW, WHOLE, DIVISORS = normal(4), integers(-20, 20, 6, 4), np.array([3, -4, 5, -7], np.int32)
ODD = np.array([0, -0.0, 1.5, np.nan, np.inf, -np.inf], np.float32)
HALVES = np.array([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5], np.float32)

# By the name of the class, or else of the function.
UNARY = {
    "Neg": (ANY, np.negative),
    "Abs": (ANY, np.abs),
    "Sign": (ANY, np.sign),
    "Square": (ANY, np.square),
    "Sqrt": (POSITIVE, np.sqrt),
    "Rsqrt": (POSITIVE, lambda x: x**-0.5),
    "Reciprocal": (POSITIVE, np.reciprocal),
    "Inv": (POSITIVE, np.reciprocal),
    "Exp": (UNIT, np.exp),
    "Expm1": (UNIT, np.expm1),
    "Log": (POSITIVE, np.log),
    "Log1p": (UNIT, np.log1p),
    "log2": (POSITIVE, np.log2),
    "log10": (POSITIVE, np.log10),
    "Erf": (ANY, special.erf),
    "Erfc": (ANY, special.erfc),
    "BesselI0e": (ANY, special.i0e),
    "BesselI1e": (ANY, special.i1e),
    "Sin": (ANY, np.sin),
    "Cos": (ANY, np.cos),
    "Tan": (UNIT, np.tan),
    "Asin": (UNIT, np.arcsin),
    "ACos": (UNIT, np.arccos),
    "Atan": (ANY, np.arctan),
    "Sinh": (UNIT, np.sinh),
    "Cosh": (UNIT, np.cosh),
    "Asinh": (ANY, np.arcsinh),
    "Acosh": (POSITIVE + 1, np.arccosh),
    "Atanh": (UNIT, np.arctanh),
    "Floor": (ANY, np.floor),
    "Ceil": (ANY, np.ceil),
    "Trunc": (ANY, np.trunc),
    "Round": (HALVES, np.round),
    "Rint": (ANY, np.rint),
    "IsNan": (ODD, np.isnan),
    "IsInf": (ODD, np.isinf),
    "IsFinite": (ODD, np.isfinite),
    "nan_to_num": (ODD, np.nan_to_num),
    "LogicalNot": (booleans(6, 4), np.logical_not),
    "Invert": (WHOLE, np.invert),
}
ARITHMETIC = {
    "Add": np.add,
    "TensorAdd": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Mod": np.fmod,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "SquaredDifference": lambda x, y: (x - y) ** 2,
    "Div": lambda x, y: (x / y).astype(np.float32 if x.dtype.kind == "i" else x.dtype),
    "RealDiv": lambda x, y: (x / y).astype(x.dtype),
}
OF_INTEGERS = {
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
}
LOGICAL = {"LogicalAnd": np.logical_and, "LogicalOr": np.logical_or, "LogicalXor": np.logical_xor}


def named(name):
    return getattr(ops, name)() if name[0].isupper() else getattr(ops, name)


def operators(x, y):
    return x + 2, 2 - x, 3 * x * y, 1 / x, x / y, 7 // x, 7 % x, x**2, 2**x, -x, +x, abs(y), x < 1, x >= 1


CASES = [
    *(Case(name, named(name), [x], oracle) for name, (x, oracle) in UNARY.items()),
    *(Case(name, named(name), [ANY, ROW + np.sign(ROW)], oracle) for name, oracle in ARITHMETIC.items()),
    *(Case(f"{name} int", named(name), [WHOLE, DIVISORS], oracle) for name, oracle in ARITHMETIC.items()),
    *(Case(name, named(name), [WHOLE // 3, DIVISORS], oracle) for name, oracle in OF_INTEGERS.items()),
    *(Case(name, named(name), [booleans(6, 4), booleans(4)], oracle) for name, oracle in LOGICAL.items()),
    Case("Pow", ops.Pow(), [POSITIVE, ROW], np.power),
    Case("Pow int", ops.Pow(), [WHOLE, integers(0, 4, 4)], np.power),
    Case("Atan2", ops.Atan2(), [ANY, ROW], np.arctan2),
    Case("operators", operators, [POSITIVE, ROW], operators),
    Case("div int", ops.div, [WHOLE, DIVISORS], lambda x, y: (x / y).astype(np.float32)),
    Case(
        "div rounded",
        lambda x, y: [ops.div(x, y, rounding_mode=mode) for mode in ("floor", "trunc")],
        [ANY, ROW],
        lambda x, y: (x // y, np.trunc(x / y)),
    ),
    Case(
        "DivNoNan",
        lambda x, y, keep: ops.DivNoNan()(x, y * keep),
        [ANY, POSITIVE, booleans(6, 4)],
        lambda x, y, keep: x / y * keep,
    ),
    Case("AddN", lambda *xs: ops.AddN()(xs), [ANY, UNIT, POSITIVE], lambda *xs: sum(xs)),
    Case("round decimals", lambda x: ops.round(x, decimals=1), [ANY], lambda x: x.round(1)),
    Case("round tens", lambda x: ops.round(x, decimals=-1), [WHOLE], lambda x: x.round(-1)),
    Case("roundings int", lambda x: (x.floor(), x.ceil(), x.trunc(), x.round()), [WHOLE], lambda x: [x] * 4),
    Case("Cast", lambda x: ops.Cast()(x, autopar.int16), [ANY], lambda x: x.astype(np.int16)),
    Case(
        "Cast half", lambda x: ops.Cast()(x, autopar.float16) * 2, [WHOLE], lambda x: x.astype(np.float16) * 2
    ),
    Case("Select", ops.Select(), [booleans(6, 4), ANY, UNIT], np.where),
    Case(
        "clamp", lambda x, high: ops.clamp(x, -0.5, high), [ANY, POSITIVE], lambda x, high: x.clip(-0.5, high)
    ),
    Case("lerp", ops.lerp, [ANY, UNIT, ROW], lambda x, y, w: (1 - w) * x + w * y),
    Case(
        "MaskedFill", ops.MaskedFill(), [ANY, booleans(4), normal()], lambda x, mask, v: np.where(mask, v, x)
    ),
    Case("ApproximateEqual", ops.ApproximateEqual(1.0), [ANY, ROW], lambda x, y: abs(x - y) < 1),
    Case(
        "isclose",
        lambda x, y: ops.isclose(x, y, atol=1.6, equal_nan=True),
        [ODD[:, None], ODD],
        lambda x, y: np.isclose(x, y, atol=1.6, equal_nan=True),
    ),
    Case("tests of int", lambda x: (x.isnan(), x.isinf(), ~x.isfinite()), [WHOLE], lambda x: [x != x] * 3),
]
