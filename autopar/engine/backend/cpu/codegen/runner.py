"""The generated functions that run a list of kernels, so that one call from Python covers them all."""

import ctypes

from ....ir.types import INT64
from .emitter import Index, LLVMFunction, LLVMSource
from .pointers import BYTE, Pointer

_ROW = 3
"""A call is its kernel, its arguments, and how many calls must have ended before it starts."""

_ENDED = 16
COUNTERS = ctypes.c_int64 * (2 * _ENDED)
"""The counts of calls claimed and of calls finished, on separate cache lines."""

_SPINS = 2000
"""How often a waiting thread spins before it yields its core."""


def runner_source() -> LLVMSource:
    """The serial runner, `(calls, count, bases)`."""
    function = LLVMFunction(calls="ptr", count="i64", bases="ptr")
    with function.loop(Index(function, "%count")) as call:
        _call(function, call)
    return function.finish()


def pool_runner_source() -> LLVMSource:
    """The runner of each pool thread, `(calls, count, bases, counters)`. It returns when all calls have ended.

    Scheduling is dynamic: a thread claims whichever call is next, so one that is late or preempted blocks nobody.
    """
    function = LLVMFunction(calls="ptr", count="i64", bases="ptr", counters="ptr")
    count, taken = Index(function, "%count"), Pointer(function, "%counters", INT64)
    ended = taken + _ENDED
    function.do("br label %take\ntake:")
    call = Index(function, function.let(f"atomicrmw add ptr {taken}, i64 1 monotonic"))
    with function.when(call < count):
        _wait(function, ended, (Pointer(function, "%calls", INT64) + call * _ROW + 2).read_index(), "start")
        _call(function, call)
        function.let(f"atomicrmw add ptr {ended}, i64 1 release")
        function.do("br label %take\nunreached:")
    _wait(function, ended, count, "finish")
    return function.finish()


def _call(function: LLVMFunction, call: Index) -> None:
    entry = Pointer(function, "%calls", INT64) + call * _ROW
    kernel, arguments = entry.read_pointer(BYTE), (entry + 1).read_pointer(INT64)
    function.do(f"call void {kernel}(ptr {arguments}, ptr %bases)")


def _wait(function: LLVMFunction, counter: Pointer, goal: Index, label: str) -> None:
    function.do(f"br label %{label}\n{label}:")
    with function.loop(_SPINS):
        seen = Index(function, function.let(f"load atomic i64, ptr {counter} acquire, align 8"))
        function.do(f"br i1 {seen >= goal}, label %{label}.done, label %{label}.again\n{label}.again:")
    function.call("sched_yield", "i32")
    function.do(f"br label %{label}\n{label}.done:")
