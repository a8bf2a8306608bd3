"""Vectors of the generated code, and variables that hold them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from ....ir.types import BFLOAT16, BOOL, FLOAT32, FLOAT64, INT64, accumulator
from .emitter import Index, LLVMFunction

_UINT32 = np.dtype(np.uint32)


def element_type(dtype: np.dtype) -> str:
    """The LLVM type of a dtype. One that kernels only copy or convert is an integer of its width."""
    return {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}.get(dtype) or f"i{8 * dtype.itemsize}"


def _binary(for_floats: str, for_integers: str, swapped: bool = False) -> Callable[..., Vector]:
    def apply(self: Vector, other: Vector | float) -> Vector:
        a, b = (self.like(other), self) if swapped else (self, self.like(other))
        return self.let(f"{for_floats if self.is_float else for_integers} {a}, {b.name}")

    return apply


def _comparison(floats: str, signed: str, unsigned: str) -> Callable[..., Vector]:
    def compare(self: Vector, other: Vector | float) -> Vector:
        test = f"fcmp {floats}" if self.is_float else f"icmp {signed if self.is_signed else unsigned}"
        return self.let(f"{test} {self}, {self.like(other).name}", BOOL)

    return compare


@dataclass(frozen=True, eq=False)
class Vector:
    """`lanes` numbers in a register. Operators append instructions, and a Python number fills every lane."""

    function: LLVMFunction
    name: str
    dtype: np.dtype
    lanes: int

    @classmethod
    def filled(cls, function: LLVMFunction, number: float | bytes, dtype: np.dtype, lanes: int) -> Vector:
        bits = number if isinstance(number, bytes) else np.array(number).astype(dtype).tobytes()
        if dtype in (FLOAT32, FLOAT64):  # LLVM spells both as the bits of a double.
            text = "0x" + struct.pack(">d", np.frombuffer(bits, dtype)[0]).hex()
        else:
            text = str(int.from_bytes(bits, "little", signed=True))
        return cls(function, f"splat ({element_type(dtype)} {text})", dtype, lanes)

    @classmethod
    def of_index(cls, index: Index, lanes: int) -> Vector:
        one = index.function.let(f"bitcast i64 {index} to <1 x i64>")
        return cls(index.function, one, INT64, 1).splat(lanes)

    @classmethod
    def counting(cls, function: LLVMFunction, lanes: int, step: int = 1) -> Vector:
        return cls(function, f"<{', '.join(f'i64 {lane * step}' for lane in range(lanes))}>", INT64, lanes)

    @classmethod
    def first_lanes(cls, function: LLVMFunction, count: Index | int, lanes: int) -> Vector:
        """The mask of the lanes below `count`."""
        if isinstance(count, Index):
            return cls.counting(function, lanes) < cls.of_index(count, lanes)
        return cls(
            function, f"<{', '.join(f'i1 {int(lane < count)}' for lane in range(lanes))}>", BOOL, lanes
        )

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {element_type(self.dtype)}>"

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells the type."""
        return f"v{self.lanes}" + (
            f"f{8 * self.dtype.itemsize}" if self.is_float else element_type(self.dtype)
        )

    @property
    def is_float(self) -> bool:
        return self.dtype in (FLOAT32, FLOAT64)

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def let(self, instruction: str, dtype: np.dtype | None = None) -> Vector:
        """The result of an instruction, with as many lanes as this."""
        dtype = self.dtype if dtype is None else dtype
        return Vector(self.function, self.function.let(instruction), dtype, self.lanes)

    def like(self, other: Vector | float) -> Vector:
        if isinstance(other, Vector):
            return other
        return Vector.filled(self.function, other, self.dtype, self.lanes)

    __add__, __radd__ = _binary("fadd", "add"), _binary("fadd", "add")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", swapped=True)
    __mul__, __rmul__ = _binary("fmul", "mul"), _binary("fmul", "mul")
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", swapped=True)
    __and__, __or__, __xor__ = _binary("", "and"), _binary("", "or"), _binary("", "xor")
    __lshift__ = _binary("", "shl")
    __lt__, __le__ = _comparison("olt", "slt", "ult"), _comparison("ole", "sle", "ule")
    __gt__, __ge__ = _comparison("ogt", "sgt", "ugt"), _comparison("oge", "sge", "uge")
    equals, differs = _comparison("oeq", "eq", "eq"), _comparison("une", "ne", "ne")

    def __rshift__(self, other: Vector | int) -> Vector:
        return self.let(f"{'ashr' if self.is_signed else 'lshr'} {self}, {self.like(other).name}")

    def __neg__(self) -> Vector:
        return self.let(f"fneg {self}") if self.is_float else 0 - self

    def __abs__(self) -> Vector:
        return self.intrinsic("fabs") if self.is_float else self.replaced(self < 0, -self)

    def replaced(self, where: Vector, by: Vector | float) -> Vector:
        return self.let(f"select {where}, {self.like(by)}, {self}")

    def intrinsic(self, name: str, *others: Vector | float) -> Vector:
        arguments = [(self.type, self.like(operand).name) for operand in (self, *others)]
        result = self.function.call(f"llvm.{name}.{self.suffix}", self.type, *arguments)
        return Vector(self.function, result, self.dtype, self.lanes)

    def fma(self, factor: Vector | float, term: Vector | float) -> Vector:
        return self.intrinsic("fmuladd", factor, term)

    def changed(self, opcode: str, dtype: np.dtype) -> Vector:
        return self.let(f"{opcode} {self} to <{self.lanes} x {element_type(dtype)}>", dtype)

    def to(self, dtype: np.dtype) -> Vector:
        """Convert, as NumPy's `astype` does."""
        if dtype == self.dtype:
            return self
        if accumulator(self.dtype) != self.dtype:
            return self._widened().to(dtype)
        if accumulator(dtype) != dtype:
            return self.to(FLOAT32)._narrowed(dtype)
        if dtype == BOOL:
            return self.differs(0)
        narrows = dtype.itemsize < self.dtype.itemsize
        if dtype.kind == "f":
            from_float = "fptrunc" if narrows else "fpext"
            return self.changed(
                from_float if self.is_float else "sitofp" if self.is_signed else "uitofp", dtype
            )
        if self.is_float:
            whole = self.changed("fptosi", np.dtype(np.int32) if np.can_cast(dtype, np.int32) else INT64)
            if dtype == np.uint64:
                whole = whole.replaced(self > 0, self.changed("fptoui", INT64))
            # Out of range, LLVM's result is poison, which would spread. Frozen, it is some number.
            return whole.let(f"freeze {whole}").to(dtype)
        if element_type(dtype) == element_type(self.dtype):
            return Vector(self.function, self.name, dtype, self.lanes)
        return self.changed("trunc" if narrows else "sext" if self.is_signed else "zext", dtype)

    def _widened(self) -> Vector:
        """A 16-bit float as float32."""
        if self.dtype == BFLOAT16:
            return (self.changed("zext", _UINT32) << 16).changed("bitcast", FLOAT32)
        halves = f"<{self.lanes} x half>"
        name = self.function.let(f"bitcast {self} to {halves}")
        return self.let(f"fpext {halves} {name} to <{self.lanes} x float>", FLOAT32)

    def _narrowed(self, dtype: np.dtype) -> Vector:
        """Round float32 to a 16-bit float: to nearest, ties to even."""
        if dtype == BFLOAT16:
            bits = self.changed("bitcast", _UINT32)
            rounded = (bits + 0x7FFF + ((bits >> 16) & 1)).replaced(self.differs(self), bits | 0x400000)
            return (rounded >> 16).changed("trunc", dtype)
        halves = f"<{self.lanes} x half>"
        name = self.function.let(f"fptrunc {self} to {halves}")
        return self.let(f"bitcast {halves} {name} to <{self.lanes} x i16>", dtype)

    def any(self) -> str:
        """The condition that some lane is true."""
        bits = self.function.let(f"bitcast {self} to i{self.lanes}")
        return self.function.let(f"icmp ne i{self.lanes} {bits}, 0")

    def shuffled(self, lanes: Iterable[int], other: Vector | None = None) -> Vector:
        """A shuffle: those lanes of this vector followed by `other`."""
        picks = [f"i32 {lane}" for lane in lanes]
        name = self.function.let(
            f"shufflevector {self}, {other or self}, <{len(picks)} x i32> <{', '.join(picks)}>"
        )
        return Vector(self.function, name, self.dtype, len(picks))

    def splat(self, lanes: int) -> Vector:
        """Splat a single-lane vector to `lanes`."""
        if self.lanes == lanes:
            return self
        if self.name.startswith("splat"):
            return Vector(self.function, self.name, self.dtype, lanes)
        return self.shuffled([0] * lanes)

    def lane(self, lane: int) -> str:
        return self.function.let(f"extractelement {self}, i32 {lane}")


class VectorVariable:
    """A vector that changes from one iteration of a loop to the next."""

    def __init__(self, first: Vector) -> None:
        self._first, self._address = first, first.function.variable(first.type)
        self.set(first)

    def get(self) -> Vector:
        return self._first.let(f"load {self._first.type}, ptr {self._address}")

    def set(self, value: Vector) -> None:
        value.function.do(f"store {value}, ptr {self._address}")


class IndexVariable:
    def __init__(self, first: Index) -> None:
        self._function, self._address = first.function, first.function.variable("i64")
        self.set(first)

    def get(self) -> Index:
        return Index(self._function, self._function.let(f"load i64, ptr {self._address}"))

    def set(self, value: Index | int) -> None:
        self._function.do(f"store i64 {value}, ptr {self._address}")
