"""How a rank ends: never so that it leaves the others waiting."""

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
_meets_at_exit = False
_last_calls: list[Callable[[], None]] = []


def fail(error: BaseException) -> NoReturn:
    """End the whole job with this rank's traceback, unless the rank before it has the same to show."""
    with contextlib.suppress(OSError, ValueError):  # a closed stream may be the very error
        sys.stdout.flush()
    trace = "".join(traceback.format_exception(error))
    report = FailureReport(f"rank {LAUNCH.rank} failed:\n{trace.rstrip()}")
    try:
        if LAUNCH.rank == 0:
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


def _is_repeated(world: World, token: int) -> bool:
    """Whether the rank before this one has failed in the same way, or does in a moment."""
    if world.rank + 1 < world.size:
        world.send(token, world.rank + 1, Tag.FAILURE)
    deadline = time.monotonic() + _MOMENT_SECONDS
    while world.rank > 0 and time.monotonic() < deadline:
        if world.everyone.Iprobe(world.rank - 1, Tag.FAILURE):
            return world.receive(world.rank - 1, Tag.FAILURE) == token
        time.sleep(0.01)
    return False


def _is_the_rank() -> bool:
    """A rank's worker processes inherit its environment and its hooks."""
    return os.getpid() == _process and multiprocessing.parent_process() is None


def end_job_on_exception() -> None:
    usual = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if _is_the_rank():
            fail(error)
        usual(kind, error, trace)

    sys.excepthook = hook
    # So early that the handlers which the script adds run first, while the watchdog still watches.
    atexit.register(_meet_at_exit)


@functools.cache
def install_exit_barrier() -> None:
    """From now on, exiting is one more thing that the ranks must agree on."""
    global _meets_at_exit
    _meets_at_exit, usual = True, sys.exit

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
    """Whether the others expect this process when they exit."""
    return _meets_at_exit and _is_the_rank() and not (has_joined() and join().mpi.Is_finalized())


def _meet_at_exit() -> None:
    if _is_awaited():
        join().all_gather_object("finished", where=_exited_at)
        join().watchdog.stop()
    while _last_calls:
        _last_calls.pop()()


def after_exit_barrier(call: Callable[[], None]) -> None:
    """Make this call at exit, once no other rank can still need this one."""
    _last_calls.append(call)
