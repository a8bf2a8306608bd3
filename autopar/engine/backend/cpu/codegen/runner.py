"""The generated functions that run a list of kernels, so that Python is left once for all of them."""

import ctypes

from ....ir.types import INT64
from .emitter import Index, LLVMFunction, LLVMSource
from .pointers import BYTE, Pointer

_ROW = 3
"""A call is its kernel, its arguments, and how many calls must have ended before it starts."""

_ENDED = 16
COUNTERS = ctypes.c_int64 * (2 * _ENDED)
"""Holds the number of calls that have been taken and, a cache line or two on, of those that have ended."""

_SPINS = 2000
"""How often a waiting thread looks before it offers its core to another."""


def runner_source() -> LLVMSource:
    """`(calls, count, bases)`, for a thread that works alone."""
    function = LLVMFunction(calls="ptr", count="i64", bases="ptr")
    with function.loop(Index(function, "%count")) as call:
        _call(function, call)
    return function.finish()


def team_runner_source() -> LLVMSource:
    """`(calls, count, bases, counters)`, for each of several threads. It returns when all calls have ended.

    A thread takes whichever call is next, so one that comes late or loses its core holds up nobody.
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
