"""Shutdown: a rank that fails or exits ends the job, and never leaves the others waiting."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from os import _exit  # as it is before `install_exit_barrier` replaces it
from typing import Any, NoReturn

from .launch import LAUNCH
from .watchdog.failure_report import GRACE_SECONDS, FailureReport
from .watchdog.hang_detection import say
from .world import ReportedElsewhere, Tag, World, at_user_line, fingerprint_of, has_joined, join

_MOMENT_SECONDS = 0.5

_process = os.getpid()
_exited_at = ""
_has_exit_barrier = False
_exit_calls: list[Callable[[], None]] = []
_last_checks: dict[Callable[[], None], None] = {}


def fail(error: BaseException) -> NoReturn:
    """Abort the job with this rank's traceback, which is printed unless the previous rank has the same one."""
    with contextlib.suppress(OSError, ValueError):  # a closed stream may be the very error
        sys.stdout.flush()
    trace = "".join(traceback.format_exception(error))
    report = FailureReport(f"rank {LAUNCH.rank} failed:\n{trace.rstrip()}")
    try:
        if LAUNCH.rank == 0 and not isinstance(error, ReportedElsewhere):
            report.print()
        with contextlib.nullcontext() if has_joined() else report.dying_if_slow():
            world = join()
        if _is_repeated(world, fingerprint_of(trace)) or isinstance(error, ReportedElsewhere):
            time.sleep(GRACE_SECONDS)  # the rank that reports it ends the job
        report.print()
        world.abort()
    finally:
        report.print()
        _exit(1)


def _is_repeated(world: World, fingerprint: int) -> bool:
    """Whether the previous rank has failed in the same way, or does within a moment."""
    if world.rank + 1 < world.size:
        world.send(fingerprint, world.rank + 1, Tag.FAILURE)
    deadline = time.monotonic() + _MOMENT_SECONDS
    while world.rank > 0 and time.monotonic() < deadline:
        if world.everyone.Iprobe(world.rank - 1, Tag.FAILURE):
            return world.receive(world.rank - 1, Tag.FAILURE) == fingerprint
        time.sleep(0.01)
    return False


def _is_the_rank() -> bool:
    """Whether this is the rank's own process. Its workers inherit its environment and its hooks."""
    return os.getpid() == _process and multiprocessing.parent_process() is None


def end_job_on_exception() -> None:
    usual = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if _is_the_rank():
            fail(error)
        usual(kind, error, trace)

    sys.excepthook = hook
    # Registered early, so that the script's own handlers run first, while the watchdog is still on.
    atexit.register(_exit_barrier)


@functools.cache
def install_exit_barrier() -> None:
    """Make exit a checked barrier, so that a rank that leaves early is reported instead of hanging the others."""
    global _has_exit_barrier
    _has_exit_barrier, usual = True, sys.exit

    @functools.wraps(usual)
    def exit(status: Any = None, /) -> NoReturn:
        # By the time that exit handlers run, the stack is gone.
        global _exited_at
        _exited_at = f"by sys.exit({'' if status is None else repr(status)}) {at_user_line()}"
        usual(status)

    @functools.wraps(_exit)
    def exit_at_once(status: int) -> NoReturn:
        if _is_awaited() and has_joined():
            # MPICH's launcher would kill the other ranks without a word, and after status 0 report success.
            say(f"rank {LAUNCH.rank} called os._exit({status}) {at_user_line()}, which kills the other ranks")
            join().abort(status or 1)
        _exit(status)

    sys.exit, os._exit = exit, exit_at_once
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            # Whole lines, and none lost in a buffer when another rank ends the job.
            stream.reconfigure(line_buffering=True, write_through=False)


def _is_awaited() -> bool:
    """Whether the other ranks expect this process at the exit barrier."""
    return _has_exit_barrier and _is_the_rank() and not (has_joined() and join().mpi.Is_finalized())


def _exit_barrier() -> None:
    if _is_awaited():
        join().all_gather_object("finished", where=_exited_at)
        for check in _last_checks:
            check()
        join().watchdog.stop()
    while _exit_calls:
        _exit_calls.pop()()


def at_exit_barrier(check: Callable[[], None]) -> None:
    """Register a collective call for when all ranks have finished. All must register it, and it runs once."""
    _last_checks[check] = None


def after_exit_barrier(call: Callable[[], None]) -> None:
    """Register a call for after the exit barrier, when no other rank can still need this one."""
    _exit_calls.append(call)
