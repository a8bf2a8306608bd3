"""A small LLVM IR emitter: functions, loops, branches and index arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

NAME = "@this"
"""The placeholder for a function's name, which is the hash of its text."""


@dataclass(frozen=True)
class LLVMSource:
    """A function in LLVM IR, and the generated functions that it calls."""

    text: str
    callees: tuple[LLVMSource, ...] = ()


class LLVMFunction:
    def __init__(self, **parameters: str) -> None:
        self._header = ", ".join(f"{type} %{name}" for name, type in parameters.items())
        self._numbers = itertools.count()
        self._declarations: dict[str, None] = {}
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._callees: dict[LLVMSource, int] = {}

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def let(self, instruction: str) -> str:
        """Append an instruction, and return its result's name."""
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return name

    def variable(self, type: str) -> str:
        """The address of a variable, which LLVM turns into a register."""
        name = f"%v{next(self._numbers)}"
        self._variables.append(f"  {name} = alloca {type}")
        return name

    def call(self, callee: str | LLVMSource, result: str, *arguments: tuple[str, object]) -> str:
        """Call an intrinsic, a C function or another generated one, with (type, name) arguments."""
        if isinstance(callee, LLVMSource):
            callee = f"callee.{self._callees.setdefault(callee, len(self._callees))}."
        self._declarations[f"declare {result} @{callee}({', '.join(type for type, _ in arguments)})"] = None
        instruction = f"call {result} @{callee}({', '.join(f'{type} {name}' for type, name in arguments)})"
        if result != "void":
            return self.let(instruction)
        self.do(instruction)
        return ""

    def index(self, number: Index | int) -> Index:
        return number if isinstance(number, Index) else Index(self, str(number))

    def dot(self, indices: Sequence[Index], strides: Sequence[int]) -> Index:
        """The offset of `indices` under `strides`. Missing indices count as 0."""
        return sum((index * stride for index, stride in zip(indices, strides, strict=False)), self.index(0))

    @contextmanager
    def loop(self, stop: Index | int, step: int = 1, start: Index | int = 0) -> Iterator[Index]:
        """`for index in range(start, stop, step)`."""
        if isinstance(stop, int) and isinstance(start, int) and len(range(start, stop, step)) == 1:
            yield self.index(start)
            return
        counter, body = self.variable("i64"), f"loop{next(self._numbers)}"
        self.do(f"store i64 {start}, ptr {counter}")
        with self.when(self.index(start) < stop):
            self.do(f"br label %{body}")
            self._lines.append(f"{body}:")
            index = Index(self, self.let(f"load i64, ptr {counter}"))
            yield index
            following = index + step
            self.do(f"store i64 {following}, ptr {counter}")
            self.do(f"br i1 {following < stop}, label %{body}, label %{body}.end")
            self._lines.append(f"{body}.end:")

    @contextmanager
    def loops(self, sizes: Sequence[int]) -> Iterator[list[Index]]:
        if not sizes:
            yield []
            return
        with self.loop(sizes[0]) as outer, self.loops(sizes[1:]) as inner:
            yield [outer, *inner]

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        label = f"when{next(self._numbers)}"
        self.do(f"br i1 {condition}, label %{label}, label %{label}.end")
        self._lines.append(f"{label}:")
        yield
        self.do(f"br label %{label}.end")
        self._lines.append(f"{label}.end:")

    def finish(self) -> LLVMSource:
        lines = [
            *self._declarations,
            f"define void {NAME}({self._header}) #0 {{",
            *self._variables,
            *self._lines,
            "  ret void\n}",
            'attributes #0 = { nounwind "min-legal-vector-width"="512" }',
        ]
        return LLVMSource("\n".join(lines), tuple(self._callees))


@dataclass(frozen=True, eq=False)
class Index:
    """A 64-bit integer of the generated code. Comparing two gives the name of a condition."""

    function: LLVMFunction
    name: str

    def __str__(self) -> str:
        return self.name

    def _apply(self, opcode: str, other: Index | int) -> Index:
        return Index(self.function, self.function.let(f"{opcode} i64 {self}, {other}"))

    def __add__(self, other: Index | int) -> Index:
        if self.name == "0":
            return self.function.index(other)
        return self if str(other) == "0" else self._apply("add nsw", other)

    def __sub__(self, other: Index | int) -> Index:
        return self if str(other) == "0" else self._apply("sub nsw", other)

    def __rsub__(self, other: int) -> Index:
        return self.function.index(other) - self

    def __mul__(self, other: Index | int) -> Index:
        if "0" in (self.name, str(other)):
            return self.function.index(0)
        return self if other == 1 else self._apply("mul nsw", other)

    def __floordiv__(self, other: Index | int) -> Index:
        return self if other == 1 else self._apply("udiv", other)

    def __mod__(self, other: Index | int) -> Index:
        return self.function.index(0) if other == 1 else self._apply("urem", other)

    def __lt__(self, other: Index | int) -> str:
        return self._apply("icmp slt", other).name

    def __ge__(self, other: Index | int) -> str:
        return self._apply("icmp sge", other).name

    def replaced(self, condition: str, by: Index | int) -> Index:
        return Index(self.function, self.function.let(f"select i1 {condition}, i64 {by}, i64 {self}"))

    def at_most(self, other: Index | int) -> Index:
        return self.replaced(self >= other, other)

    def digits(self, sizes: Sequence[int]) -> list[Index]:
        """Delinearize: the indices of a loop nest of those sizes, in the iteration with this number."""
        digits, rest = [], self
        for size in sizes[:0:-1]:
            digits.append(rest % size)
            rest //= size
        return [rest, *reversed(digits)] if sizes else []
