"""The generated interpreter of shared-memory collectives, so that each takes one call from Python."""

import ctypes
import functools
from collections.abc import Callable
from enum import IntEnum

import numpy as np

from ....ir.factors import Combine
from .emitter import NAME, Index, LLVMFunction, LLVMSource
from .jit import load

_LANES = 16
_SPINS = 1 << 12
"""How often a rank spins on another before it starts to yield its core at each poll."""
_MAX_POLLS = _SPINS + 16


class Opcode(IntEnum):
    """The first field of a command. A target, two sources and a byte count follow."""

    END = 0
    COPY = 1
    COMBINE = 2
    ARRIVE = 3
    """Add 1 to the counter that is the target."""
    AWAIT = 4
    """Wait until the first source, another rank's counter, has reached the target."""


_INTERPRETER = f"""declare i32 @sched_yield()
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @callee.0.(ptr, ptr, ptr, i64)
define ptr {NAME}(ptr %first) nounwind {{
entry:
  br label %decode
decode:
  %row = phi ptr [%first, %entry], [%following, %next]
  %fields = load {{i64, ptr, ptr, ptr, i64}}, ptr %row
  %act = extractvalue {{i64, ptr, ptr, ptr, i64}} %fields, 0
  %target = extractvalue {{i64, ptr, ptr, ptr, i64}} %fields, 1
  %left = extractvalue {{i64, ptr, ptr, ptr, i64}} %fields, 2
  %right = extractvalue {{i64, ptr, ptr, ptr, i64}} %fields, 3
  %bytes = extractvalue {{i64, ptr, ptr, ptr, i64}} %fields, 4
  switch i64 %act, label %end [i64 {Opcode.COPY}, label %copy  i64 {Opcode.COMBINE}, label %combine
                               i64 {Opcode.ARRIVE}, label %arrive  i64 {Opcode.AWAIT}, label %await]
copy:
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %left, i64 %bytes, i1 false)
  br label %next
combine:
  call void @callee.0.(ptr %target, ptr %left, ptr %right, i64 %bytes)
  br label %next
arrive:
  atomicrmw add ptr %target, i64 1 seq_cst
  br label %next
await:
  %goal = load i64, ptr %target
  br label %look
look:
  %before = phi i64 [0, %await], [%looks, %absent], [%looks, %yield]
  %looks = add i64 %before, 1
  %reached = load atomic i64, ptr %left acquire, align 8
  %has_come = icmp sge i64 %reached, %goal
  br i1 %has_come, label %next, label %absent
absent:
  %spins = icmp slt i64 %looks, {_SPINS}
  br i1 %spins, label %look, label %yield
yield:
  call i32 @sched_yield()
  %goes_on = icmp slt i64 %looks, {_MAX_POLLS}
  br i1 %goes_on, label %look, label %stalled
next:
  %following = getelementptr i64, ptr %row, i64 5
  br label %decode
stalled:
  ret ptr %row
end:
  ret ptr null
}}"""


@functools.cache
def compile_exchange(combine: Combine, dtype: np.dtype) -> Callable[[int], int | None]:
    """Compile the interpreter. It takes a command's address, and returns that of a stalled wait, or None when done."""
    address = load(LLVMSource(_INTERPRETER, (_combining(combine, dtype),)))
    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)


def _combining(combine: Combine, dtype: np.dtype) -> LLVMSource:
    function = LLVMFunction(target="ptr", left="ptr", right="ptr", bytes="i64")
    scalar = {4: "float", 8: "double"}[dtype.itemsize] if dtype.kind == "f" else f"i{8 * dtype.itemsize}"
    in_vectors = Index(function, function.let(f"and i64 %bytes, {-_LANES * dtype.itemsize}"))
    for lanes, start, stop in ((_LANES, 0, in_vectors), (1, in_vectors, Index(function, "%bytes"))):
        type = f"<{lanes} x {scalar}>"
        with function.loop(stop, lanes * dtype.itemsize, start) as offset:
            target, *sources = (
                function.let(f"getelementptr i8, ptr %{name}, i64 {offset}")
                for name in ("target", "left", "right")
            )
            left, right = (function.let(f"load {type}, ptr {source}, align 1") for source in sources)
            if combine in ("sum", "prod") and dtype.kind != "b":
                operation = "f" * (dtype.kind == "f") + ("add" if combine == "sum" else "mul")
                result = function.let(f"{operation} {type} {left}, {right}")
            else:
                order = "gt" if combine in ("max", "sum") else "lt"
                compare = {"f": "fcmp o", "i": "icmp s"}.get(dtype.kind, "icmp u")
                wins = function.let(f"{compare}{order} {type} {left}, {right}")
                if dtype.kind == "f":  # NaN wins from either side
                    is_nan = function.let(f"fcmp uno {type} {left}, {left}")
                    wins = function.let(f"or <{lanes} x i1> {wins}, {is_nan}")
                result = function.let(f"select <{lanes} x i1> {wins}, {type} {left}, {type} {right}")
            function.do(f"store {type} {result}, ptr {target}, align 1")
    return function.finish()
