"""Statements, the loop-level IR: a graph's work as loops over views of buffers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ....ir.attribution import Attribution
from ....ir.factors import Combine
from ....ir.primitive import Primitive
from ....ir.types import accumulator, is_float
from ..constants import C_LIBRARY_ONLY, VECTORIZED_FLOAT32
from .views import Buffer, View


class KLoop(NamedTuple):
    """The K loop, which a matmul sums over, and each operand's stride along it."""

    size: int
    strides: tuple[int, int]
    outer: tuple[tuple[int, tuple[int, int]], ...] = ()
    """The sizes and strides of outer K loops, where no one stride walks all that is summed."""
    bounded: tuple[int, ...] = ()
    """The indices of the `loops` that have bounds.

    For each, the matmul has one more operand: an int32 view of the first index, which the stop index follows in memory.
    """

    @classmethod
    def over(cls, a: View, b: View) -> "KLoop":
        """The fewest loops that walk two views of one shape together."""
        loops: list[tuple[int, tuple[int, int]]] = []
        for size, in_a, in_b in zip(a.shape, a.strides, b.strides, strict=True):
            if loops and loops[-1][1] == (size * in_a, size * in_b):
                size *= loops.pop()[0]
            if size > 1:
                loops.append((size, (in_a, in_b)))
        *outer, inner = loops or [(1, (0, 0))]
        return cls(*inner, tuple(outer))

    @property
    def loops(self) -> list["KLoop"]:
        return [KLoop(*loop) for loop in (*self.outer, self[:2])]

    @property
    def terms(self) -> int:
        return math.prod(loop.size for loop in self.loops)


class IndexedRows(NamedTuple):
    """The axis along which a gather or scatter is indexed."""

    rows: int
    stride: int


@dataclass(frozen=True, eq=False, slots=True)
class Statement:
    """`target[i] = operation(*operands[i])` for each `i` in `range(size)`.

    Its views are flattened, and each has `size` elements. The operation is an elementwise function or

    - "convert": a copy, to the target's dtype;
    - "position": `i` itself;
    - "matmul": the sum over `depth` of the operands' products;
    - "gather": the first operand, moved along `table` by the second;
    - "combine": a reduction. The target's stride is 0 along what is reduced. In a scatter, it is moved
      along `table` by a second operand.
    """

    operation: str
    target: View
    operands: tuple[View, ...]
    attribution: Attribution
    combine: Combine = "sum"
    depth: KLoop | None = None
    table: IndexedRows | None = None
    continues: bool = False
    """Whether a scatter adds to what an earlier statement has written, instead of to zeros."""

    @property
    def targets(self) -> tuple[View, ...]:
        return (self.target,)

    @property
    def row(self) -> int:
        """How many successive elements it reduces to one."""
        reduces_innermost = self.operation == "combine" and self.target.strides[-1:] == (0,)
        return self.target.shape[-1] if reduces_innermost and not self.table else 1

    @property
    def accumulates(self) -> bool:
        """Whether it returns to elements of its target, so that none is final until its loops have ended."""
        return self.operation == "combine" and (self.table is not None or 0 in self.target.strides[:-1])

    @property
    def elementwise_operands(self) -> tuple[View, ...]:
        """The operands of which iteration `i` needs only element `i`."""
        return {"matmul": (), "gather": self.operands[1:]}.get(self.operation, self.operands)


@dataclass(frozen=True, eq=False, slots=True)
class PrimitiveCall:
    """A primitive that isn't a statement: a collective, attention, or one that runs its reference kernel."""

    primitive: Primitive
    targets: tuple[View, ...]
    operands: tuple[View, ...]
    attribution: Attribution

    @property
    def attributions(self) -> tuple[Attribution, ...]:
        return (self.attribution,)

    @property
    def buffers(self) -> list[Buffer]:
        return [view.buffer for view in (*self.operands, *self.targets)]

    @property
    def name(self) -> str:
        return self.primitive.name


Operation = Statement | PrimitiveCall

_ANY_KIND = "add multiply maximum minimum select equal not_equal less less_equal"
_NUMERIC = "subtract divide negative absolute sign"
_BITWISE = "bitwise_and bitwise_or bitwise_xor invert"
_INTEGER = "floor_divide remainder shift_right"
_FLOAT = " ".join(["floor rint sqrt", *VECTORIZED_FLOAT32, *C_LIBRARY_ONLY])
GENERATED_FUNCTIONS = {
    "b": frozenset(f"{_ANY_KIND} {_BITWISE}".split()),
    "i": frozenset(f"{_ANY_KIND} {_NUMERIC} {_BITWISE} {_INTEGER}".split()),
    "u": frozenset(f"{_ANY_KIND} {_NUMERIC} {_BITWISE} {_INTEGER} splitmix64".split()),
    "f": frozenset(f"{_ANY_KIND} {_NUMERIC} {_FLOAT}".split()),
}
"""The elementwise functions that kernels can compute, for each kind of dtype."""


def is_native(dtype: np.dtype) -> bool:
    """Whether kernels compute in the dtype, 16-bit floats by way of float32. They can copy any dtype."""
    return dtype.kind in "biu" or (is_float(dtype) and dtype.itemsize <= 8)


def is_generated(function: str, dtype: np.dtype) -> bool:
    return is_native(dtype) and function in GENERATED_FUNCTIONS[accumulator(dtype).kind]
