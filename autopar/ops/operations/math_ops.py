"""Arithmetic, products and reductions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from ...common.dtype import int32
from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from .. import function as F
from .._base import Axes
from .._classes import class_for
from .._settings import Configured
from ..legacy.maths import TensorAdd

__all__ = [
    "ACos", "Abs", "Acosh", "Add", "AddN", "ApproximateEqual", "Asin", "Asinh", "Atan", "Atan2", "Atanh",
    "BatchMatMul", "BesselI0e", "BesselI1e", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Ceil", "Cos", "Cosh",
    "CumSum", "Div", "DivNoNan", "Einsum", "Equal", "EqualCount", "Erf", "Erfc", "Exp", "Expm1", "Floor",
    "FloorDiv", "FloorMod", "Greater", "GreaterEqual", "Inv", "Invert", "IsFinite", "IsInf", "IsNan", "Less",
    "LessEqual", "LinSpace", "Log", "Log1p", "LogicalAnd", "LogicalNot", "LogicalOr", "LogicalXor", "MatMul",
    "Maximum", "Minimum", "Mod", "Mul", "Neg", "NotEqual", "Pow", "RealDiv", "Reciprocal", "ReduceAll",
    "ReduceAny", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "Rint", "Round", "Rsqrt",
    "Sign", "Sin", "Sinh", "Sqrt", "Square", "SquaredDifference", "Sub", "Tan", "TensorAdd", "Trunc",
]  # fmt: skip

Add = class_for("Add", F.add)
AddN = class_for("AddN", F.addn)
Sub = class_for("Sub", F.sub)
Mul = class_for("Mul", F.mul)
Div = class_for("Div", F.div)
RealDiv = class_for("RealDiv", F.real_div)
DivNoNan = class_for("DivNoNan", F.div_no_nan)
FloorDiv = class_for("FloorDiv", F.floor_div)
FloorMod = class_for("FloorMod", F.floor_mod)
Mod = class_for("Mod", F.fmod)
Pow = class_for("Pow", F.pow)
Maximum = class_for("Maximum", F.maximum)
Minimum = class_for("Minimum", F.minimum)
SquaredDifference = class_for("SquaredDifference", F.squared_difference)
Neg = class_for("Neg", F.neg)
Abs = class_for("Abs", F.abs)
Sign = class_for("Sign", F.sign)
Square = class_for("Square", F.square)
Sqrt = class_for("Sqrt", F.sqrt)
Rsqrt = class_for("Rsqrt", F.rsqrt)
Reciprocal = class_for("Reciprocal", F.reciprocal)
Inv = class_for("Inv", F.inv)
Floor = class_for("Floor", F.floor)
Ceil = class_for("Ceil", F.ceil)
Trunc = class_for("Trunc", F.trunc)
Round = class_for("Round", F.round)
Rint = class_for("Rint", F.rint)

Exp = class_for("Exp", F.exp)
Expm1 = class_for("Expm1", F.expm1)
Log = class_for("Log", F.log)
Log1p = class_for("Log1p", F.log1p)
Erf = class_for("Erf", F.erf)
Erfc = class_for("Erfc", F.erfc)
BesselI0e = class_for("BesselI0e", F.bessel_i0e)
BesselI1e = class_for("BesselI1e", F.bessel_i1e)
Sin = class_for("Sin", F.sin)
Cos = class_for("Cos", F.cos)
Tan = class_for("Tan", F.tan)
Asin = class_for("Asin", F.asin)
ACos = class_for("ACos", F.acos)
Atan = class_for("Atan", F.atan)
Atan2 = class_for("Atan2", F.atan2)
Sinh = class_for("Sinh", F.sinh)
Cosh = class_for("Cosh", F.cosh)
Asinh = class_for("Asinh", F.asinh)
Acosh = class_for("Acosh", F.acosh)
Atanh = class_for("Atanh", F.atanh)

Equal = class_for("Equal", F.equal)
NotEqual = class_for("NotEqual", F.not_equal)
Less = class_for("Less", F.less)
LessEqual = class_for("LessEqual", F.less_equal)
Greater = class_for("Greater", F.greater)
GreaterEqual = class_for("GreaterEqual", F.greater_equal)
EqualCount = class_for("EqualCount", F.equal_count)
IsNan = class_for("IsNan", F.isnan)
IsInf = class_for("IsInf", F.isinf)
IsFinite = class_for("IsFinite", F.isfinite)
LogicalAnd = class_for("LogicalAnd", F.logical_and)
LogicalOr = class_for("LogicalOr", F.logical_or)
LogicalXor = class_for("LogicalXor", F.logical_xor)
LogicalNot = class_for("LogicalNot", F.logical_not)
BitwiseAnd = class_for("BitwiseAnd", F.bitwise_and)
BitwiseOr = class_for("BitwiseOr", F.bitwise_or)
BitwiseXor = class_for("BitwiseXor", F.bitwise_xor)
Invert = class_for("Invert", F.bitwise_not)

LinSpace = class_for("LinSpace", F.linspace)


@dataclass(eq=False)
class ApproximateEqual(Configured):
    tolerance: float = 1e-5

    def compute(self, x: Tensor, y: Tensor) -> Tensor:
        return F.approximate_equal(x, y, self.tolerance)


@dataclass(eq=False)
class BatchMatMul(Configured):
    transpose_a: bool = False
    transpose_b: bool = False

    def compute(self, x: Tensor, y: Tensor) -> Tensor:
        return F.matmul(x, y, self.transpose_a, self.transpose_b)


class MatMul(BatchMatMul):
    def compute(self, x: Tensor, y: Tensor) -> Tensor:
        if (x.ndim, y.ndim) != (2, 2):
            raise ShapeError(
                f"both operands should have 2 dimensions, but got shapes {x.shape} and {y.shape}"
            )
        return super().compute(x, y)


@dataclass(eq=False)
class Einsum(Configured):
    equation: str

    def compute(self, operands: tuple[Tensor, ...]) -> Tensor:
        return F.einsum(self.equation, *operands)


@dataclass(eq=False)
class _Reduce(Configured):
    keep_dims: bool = False

    function: ClassVar[Callable[[Tensor, Axes, bool], Tensor]]

    def compute(self, x: Tensor, axis: Axes = ()) -> Tensor:
        return type(self).function(x, axis, self.keep_dims)


class _Accumulate(_Reduce):
    """Unlike its function, it keeps int32."""

    def compute(self, x: Tensor, axis: Axes = ()) -> Tensor:
        result = super().compute(x, axis)
        return result.astype(int32) if getattr(x, "dtype", None) is int32 else result


@dataclass(eq=False)
class ReduceSum(_Accumulate):
    """With `skip_mode`, no axes means none, and not all."""

    skip_mode: bool = False

    function = F.sum

    def compute(self, x: Tensor, axis: Axes = ()) -> Tensor:
        return Tensor(x) if self.skip_mode and axis in ((), []) else super().compute(x, axis)


class ReduceMean(_Reduce):
    function = F.mean


class ReduceProd(_Accumulate):
    function = F.prod


class ReduceMax(_Reduce):
    function = F.amax


class ReduceMin(_Reduce):
    function = F.amin


class ReduceAll(_Reduce):
    function = F.all


class ReduceAny(_Reduce):
    function = F.any


@dataclass(eq=False)
class CumSum(Configured):
    exclusive: bool = False
    reverse: bool = False

    def compute(self, x: Tensor, axis: int) -> Tensor:
        return F.cumsum(x, axis, exclusive=self.exclusive, reverse=self.reverse)
