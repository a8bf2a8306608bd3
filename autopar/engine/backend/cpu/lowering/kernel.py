"""The kernel IR: a fusion group with its buffers as parameters, so that equal layers share one kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ....ir.factors import Combine
from ....ir.types import INT64, Shape, accumulator
from .fusion import Group, spread
from .statements import IndexedRows, KLoop, Statement
from .views import Buffer, Strides, View, common_loops, contiguous_strides


class Access(NamedTuple):
    """Where a step finds its element: which of the kernel's pointers, and the stride along each loop."""

    argument: int
    strides: Strides


class Instruction(NamedTuple):
    """One operation of a kernel's body, on the results of the earlier steps `operands`.

    Besides the elementwise functions and "convert", there are

    - "literal", "position", "load" and "matmul", which produce a value. A load with an operand is a gather;
    - "reduce", which combines the values along a row;
    - "store" and "accumulate", which write one. An accumulation with a second operand is a scatter;
    - "pv_matmul", attention's P·V: each row of the first access becomes the sum of the second's rows, weighted
      by the value. Rows lie along `depth`, and the sum is over the loops along which the first stays put.
      The sums of 16-bit floats are stored in float32.
    """

    operation: str
    dtype: np.dtype
    operands: tuple[int, ...] = ()
    accesses: tuple[Access, ...] = ()
    literal: bytes = b""
    combine: Combine | None = None
    depth: KLoop | None = None
    stored: np.dtype | None = None
    """The dtype of a matmul's operands, which may be narrower than its sums'."""
    table: IndexedRows | None = None
    extent: int = 0
    """How many elements an accumulation must first fill with the identity element."""

    @property
    def writes(self) -> bool:
        return self.operation in ("store", "accumulate", "pv_matmul")


@dataclass(frozen=True)
class Kernel:
    """A loop nest and the steps of its body. The last `row_loops` loops walk a row."""

    loops: Shape
    row_loops: int
    steps: tuple[Instruction, ...]
    is_attention: bool = False

    @property
    def matmul(self) -> Instruction | None:
        return next((step for step in self.steps if step.operation == "matmul"), None)

    @property
    def argument_count(self) -> int:
        return 1 + max(access.argument for step in self.steps for access in step.accesses)

    def __str__(self) -> str:
        loops = "x".join(map(str, self.loops))
        quiet = ("literal", "load", "store")
        names = [
            f"{step.operation} over {step.depth.terms}" if step.depth else step.combine or step.operation
            for step in self.steps
            if step.operation not in quiet
        ]
        return f"kernel[{loops}: {', '.join(names) or 'copy'}]"


class Argument(NamedTuple):
    buffer: Buffer
    offset: int


def build_kernel(group: Group, is_needed: Callable[[Buffer], bool]) -> tuple[Kernel, tuple[Argument, ...]]:
    """The group's kernel, which stores only the buffers that are needed outside it, and its arguments."""
    builder = _KernelBuilder(group)
    for statement in group.statements:
        builder.add(statement, is_needed(statement.target.buffer))
    loops = builder.loops
    row_loops = next(count for count in range(1, len(loops) + 1) if math.prod(loops[-count:]) >= group.row)
    return Kernel(loops, row_loops, tuple(builder.steps)), tuple(builder.arguments)


class Instructions:
    """A kernel's steps and arguments under construction. Value numbering merges equal ones (CSE)."""

    def __init__(self) -> None:
        self.steps: dict[Instruction, int] = {}
        self.arguments: dict[Argument, int] = {}

    def step(self, operation: str, dtype: np.dtype, *operands: int, **details: Any) -> int:
        return self.steps.setdefault(Instruction(operation, dtype, operands, **details), len(self.steps))

    def argument(self, view: View) -> int:
        return self.arguments.setdefault(Argument(view.buffer, view.offset), len(self.arguments))

    def converted(self, value: int, source: np.dtype, target: np.dtype) -> int:
        return value if source == target else self.step("convert", target, value)

    def reduced(self, combine: Combine, value: int, dtype: np.dtype) -> int:
        wide = accumulator(dtype)
        total = self.step("reduce", wide, self.converted(value, dtype, wide), combine=combine)
        return self.converted(total, wide, dtype)


class _KernelBuilder(Instructions):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self.size = group.size
        self.loops = common_loops(group.size, group.splits) or (1,)
        self.computed: dict[View, int] = {}

    def strides(self, view: View) -> Strides:
        nested = view if view.shape == self.loops else spread(view, self.size).reshaped(self.loops)
        assert nested
        return nested.strides

    def accesses(self, *views: View) -> tuple[Access, ...]:
        return tuple(Access(self.argument(view), self.strides(view)) for view in views)

    def read(self, view: View) -> int:
        if (known := self.computed.get(spread(view, self.size))) is not None:
            return known
        constant = view.buffer.constant
        if constant and constant.type.size == 1 and isinstance(constant.data, np.ndarray):
            return self.step("literal", view.dtype, literal=constant.data.tobytes())
        return self.step("load", view.dtype, accesses=self.accesses(view))

    def add(self, statement: Statement, is_stored: bool) -> None:
        target, views, dtype = statement.target, statement.operands, statement.target.dtype
        operands = [self.read(view) for view in statement.elementwise_operands]
        if statement.table:
            operands[-1] = self.converted(operands[-1], views[-1].dtype, INT64)
        match statement.operation:
            case "convert":
                value = self.converted(operands[0], views[0].dtype, dtype)
            case "position":
                counting = target._replace(strides=contiguous_strides(target.shape))
                position = self.step("position", INT64, accesses=(Access(-1, self.strides(counting)),))
                value = self.converted(position, INT64, dtype)
            case "matmul":
                value = self.step(
                    "matmul",
                    dtype,
                    accesses=self.accesses(*views),
                    depth=statement.depth,
                    stored=views[0].dtype,
                )
            case "gather":
                table = self.accesses(views[0])
                value = self.step("load", dtype, *operands, accesses=table, table=statement.table)
            case "combine":
                value = operands[0]
                if statement.row > 1:
                    value = self.reduced(statement.combine, value, views[0].dtype)
                value = self.converted(value, views[0].dtype, dtype)
            case function:
                value = self.step(function, dtype, *operands)

        if statement.accumulates:
            self.step(
                "accumulate",
                dtype,
                value,
                *operands[1:],
                accesses=self.accesses(target),
                combine=statement.combine,
                table=statement.table,
                extent=0 if statement.continues else target.buffer.type.size,
            )
        else:
            self.computed[spread(target, self.size)] = value
            if is_stored:
                self.step("store", dtype, value, accesses=self.accesses(target))
