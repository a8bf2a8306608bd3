"""Noticing a rank that exited before it loaded MPI. MPICH's launcher doesn't, so the others would wait for ever."""

import contextlib
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .launch import LAUNCH

_SECONDS_BETWEEN_LOOKS = 1

_MESSAGE = """autopar: {absent} of the {ranks} ranks on this host exited before joining the job, and rank {rank} \
would wait for ever.
Call autopar.communication.init() before anything that can exit, to see which and where.
"""


@contextlib.contextmanager
def watching_for_absentees(clean_up_after: Callable[[int], None]) -> Iterator[None]:
    """End the job if a rank of this host is gone. A process watches, since loading MPI holds up all threads."""
    if sys.platform != "linux" or not {"PMI_FD", "MPI_LOCALNRANKS"} <= os.environ.keys():
        yield
        return
    waiting = os.getpid()
    if (watcher := os.fork()) == 0:
        try:
            _watch(waiting, clean_up_after)
        finally:
            os._exit(0)
    try:
        yield
    finally:
        os.kill(watcher, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):  # if the script ignores SIGCHLD
            os.waitpid(watcher, 0)


def _watch(waiting: int, clean_up_after: Callable[[int], None]) -> None:
    launcher, before = _launcher(), None
    while launcher and os.getppid() == waiting:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        present = _children(launcher)
        # The same ones twice, or the launcher may still be starting the rest.
        if present == before and 0 < len(present) < LAUNCH.on_this_host:
            absent = LAUNCH.on_this_host - len(present)
            os.write(2, _MESSAGE.format(absent=absent, ranks=LAUNCH.on_this_host, rank=LAUNCH.rank).encode())
            for process in {waiting, *present}:
                clean_up_after(process)
            time.sleep(0.2)  # the launcher drops the output that it hasn't passed on yet
            os.kill(waiting, signal.SIGKILL)  # which the launcher does notice
            return
        before = present


def _launcher() -> int:
    """The process that started this host's ranks, and holds the other end of their sockets. 0 if out of sight."""
    credentials = struct.Struct("3i")
    with socket.socket(fileno=int(os.environ["PMI_FD"])) as link:
        return credentials.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))[0]


def _children(parent: int) -> set[int]:
    found = set()
    for process in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # it has just ended
            state, its_parent = Path("/proc", process, "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if int(its_parent) == parent and state != b"Z":
                found.add(int(process))
    return found
