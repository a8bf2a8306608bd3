"""Arithmetic, products and reductions."""

from dataclasses import dataclass

from ...common.tensor import Tensor
from ...engine.ir.types import ShapeError
from .. import function as F
from .._base import Axes
from ..primitive import Primitive

__all__ = [
    "Add",
    "BatchMatMul",
    "Cos",
    "Div",
    "Exp",
    "FloorDiv",
    "Log",
    "MatMul",
    "Mul",
    "Neg",
    "Pow",
    "ReduceMax",
    "ReduceMean",
    "ReduceSum",
    "Sin",
    "Sqrt",
    "Square",
    "Sub",
]


class Add(Primitive):
    compute = staticmethod(F.add)


class Sub(Primitive):
    compute = staticmethod(F.sub)


class Mul(Primitive):
    compute = staticmethod(F.mul)


class Div(Primitive):
    compute = staticmethod(F.div)


class FloorDiv(Primitive):
    compute = staticmethod(F.floor_div)


class Neg(Primitive):
    compute = staticmethod(F.neg)


class Pow(Primitive):
    compute = staticmethod(F.pow)


class Square(Primitive):
    compute = staticmethod(F.square)


class Sqrt(Primitive):
    compute = staticmethod(F.sqrt)


class Exp(Primitive):
    compute = staticmethod(F.exp)


class Log(Primitive):
    compute = staticmethod(F.log)


class Sin(Primitive):
    compute = staticmethod(F.sin)


class Cos(Primitive):
    compute = staticmethod(F.cos)


@dataclass(eq=False)
class BatchMatMul(Primitive):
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
class ReduceSum(Primitive):
    keep_dims: bool = False

    def compute(self, x: Tensor, axis: Axes = ()) -> Tensor:
        return F.sum(x, axis, self.keep_dims)


@dataclass(eq=False)
class ReduceMean(Primitive):
    keep_dims: bool = False

    def compute(self, x: Tensor, axis: Axes = ()) -> Tensor:
        return F.mean(x, axis, self.keep_dims)


@dataclass(eq=False)
class ReduceMax(Primitive):
    keep_dims: bool = False

    def compute(self, x: Tensor, axis: Axes = ()) -> Tensor:
        return F.amax(x, axis, self.keep_dims)
