"""A failed rank's report, and the watcher that prints it if the rank hangs while loading MPI."""

import contextlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator

from .hang_detection import say
from .watcher import watcher

GRACE_SECONDS = 5
"""How long a failed rank waits for the others before it ends the job by itself."""
_SILENCE_SECONDS = 1.8
"""Less than the init watchdog takes to end a rank that waits for one that has exited."""


class FailureReport:
    """A message that is printed at most once, by the rank or by its watcher."""

    def __init__(self, text: str) -> None:
        self._text, self._is_printed = text, False

    def print(self) -> None:
        if not self._is_printed:
            self._is_printed = True
            say(self._text)

    @contextlib.contextmanager
    def dying_if_slow(self) -> Iterator[None]:
        """Print the report and kill this rank if the block takes long.

        Peers may be waiting for this rank to load MPI, or may never load it, and loading can't be interrupted.
        The launcher ends a job one of whose ranks died by a signal, though not one whose rank merely exited.
        """
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(b"" if self._is_printed else self._text.encode(errors="replace"))
            file.seek(0)
            try:
                with watcher(watch, os.getpid(), time.monotonic(), stdin=file):
                    yield
            finally:
                self._is_printed |= file.tell() > 0  # the two processes share the file's position


def watch(rank_process: int, start: float) -> None:
    while os.getppid() == rank_process:
        if time.monotonic() > start + _SILENCE_SECONDS and (text := sys.stdin.buffer.read()):
            say(text.decode())
        if time.monotonic() > start + GRACE_SECONDS:
            os.kill(rank_process, signal.SIGKILL)
        time.sleep(0.05)
