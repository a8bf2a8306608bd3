"""The init watchdog, for the one wait that the watchdog thread can't cover: that for all ranks to load MPI.

A rank may have exited, which MPICH's launcher doesn't notice, or be hung or stopped. Only the ranks of this host are
visible, through /proc. The watcher outlives a rank that is killed here, to remove its shared memory.
"""

import contextlib
import itertools
import os
import signal
import sys
import time
from collections.abc import Iterator

from ..launch import LAUNCH, LAUNCHER, MPICH, RANK_VARIABLES
from ..processes import children, descendants, read, shared_memory, status, unlink
from .hang_detection import TIMEOUT, name_ranks, say
from .watcher import watcher

_TICK_SECONDS = 0.02
_LOADING_SECONDS = 20
"""The time allowed for loading MPI once all of this host's ranks have begun, however short the timeout."""

_EXITED = """{absent} of the {ranks} ranks on this host exited before joining the job, and rank {rank} \
would wait for ever.
Call autopar.communication.init() before anything that can exit, to see which and where."""

_LATE = """{late} didn't join the job within the timeout of {seconds:g} s.
Call autopar.communication.init() first, to see where it is held up, or raise the timeout with AUTOPAR_TIMEOUT."""


@contextlib.contextmanager
def init_watchdog() -> Iterator[None]:
    """End the job if, during the block, a rank turns out to have exited or to be stuck."""
    if sys.platform != "linux":
        yield
        return
    # In a process group of its own, since the launcher kills the rank's.
    with watcher(watch, os.getpid(), TIMEOUT.chosen, process_group=0):
        yield


def watch(rank_process: int, timeout: float | None) -> None:
    TIMEOUT.chosen = timeout
    files: set[bytes] = set()
    try:
        if diagnosis := _diagnose(rank_process, _seconds_of(rank_process, files)):
            say(diagnosis)
            time.sleep(0.2)  # the launcher drops the output that it hasn't passed on yet
            os.kill(rank_process, signal.SIGKILL)  # which the launcher does notice
    finally:
        unlink(files)


def _seconds_of(parent: int, files: set[bytes]) -> Iterator[None]:
    """Yield once a second while the parent lives, and collect its shared-memory files in between."""
    for tick in itertools.count(1):
        files |= shared_memory(parent)
        time.sleep(_TICK_SECONDS)
        if os.getppid() != parent:
            return
        if tick % round(1 / _TICK_SECONDS) == 0:
            yield


def _diagnose(waiting: int, each_second: Iterator[None]) -> str | None:
    launcher, before = _launcher(waiting), None
    for seconds, _ in enumerate(each_second, 1):
        # Require the same children twice, since the launcher may still be starting the rest.
        started = children().get(launcher, []) if launcher and LAUNCHER == MPICH else []
        if started == before and 0 < len(started) < LAUNCH.on_this_host:
            absent = LAUNCH.on_this_host - len(started)
            return _EXITED.format(absent=absent, ranks=LAUNCH.on_this_host, rank=LAUNCH.rank)
        processes = _ranks_here(launcher)
        loading = {rank for process, rank in processes.items() if b"libmpi" in read(process, "maps")}
        late, before = sorted({*processes.values()} - loading), started
        limit = TIMEOUT.seconds if late else max(TIMEOUT.seconds, _LOADING_SECONDS)
        if seconds > limit and LAUNCH.rank == min(loading, default=LAUNCH.rank):
            who = name_ranks(late) if late else "a rank, perhaps on another host,"
            return _LATE.format(late=who, seconds=TIMEOUT.seconds)
    return None


def _launcher(process: int) -> int:
    """The process that started this host's ranks, or 0 if it isn't visible."""
    while process and _rank_of(process) is not None:
        process = int(status(process)[1])
    return process


def _ranks_here(launcher: int) -> dict[int, int]:
    """The rank of each live process that the launcher started, itself or through others."""
    family = descendants(launcher) if launcher else []
    return {process: rank for process in family if (rank := _rank_of(process)) is not None}


def _rank_of(process: int) -> int | None:
    pairs = (entry.partition("=") for entry in os.fsdecode(read(process, "environ")).split("\0"))
    return next((int(value) for name, _, value in pairs if name in RANK_VARIABLES), None)
