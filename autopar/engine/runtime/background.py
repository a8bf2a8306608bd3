"""Requests that go on while the rank computes. MPI moves data only during its own calls, so a thread makes some."""

import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

from .launch import LAUNCH
from .world import join

_NAP_SECONDS = 0.0005
_IDLE_SECONDS = 15e-6
"""A call into MPI that takes less than this found nothing to move."""


def bucket_bytes(memory_limit: int) -> int:
    """The memory that a rank gives to collectives in the background. On one host, the cores do the moving."""
    return memory_limit // 16 if LAUNCH.on_this_host < LAUNCH.ranks else 0


class Background:
    def __init__(self) -> None:
        self._world = join()
        self._requests: dict[int, Any] = {}
        self._has_work, self._turn = threading.Event(), threading.Lock()
        if self._world.mpi.Query_thread() == self._world.mpi.THREAD_MULTIPLE:
            threading.Thread(target=self._move, name="autopar background", daemon=True).start()

    def add(self, number: int, request: Any) -> None:
        with self._turn:
            self._requests[number] = request
            self._has_work.set()

    def finish(self, number: int, group: Sequence[int]) -> None:
        with self._turn:
            if request := self._requests.pop(number, None):
                self._world.wait(group, request.Wait)

    def _move(self) -> None:
        while self._has_work.wait():
            with self._turn:
                start = time.thread_time()
                if not self._requests:
                    self._has_work.clear()
                elif self._requests[oldest := next(iter(self._requests))].Test():  # which moves them all
                    del self._requests[oldest]
                is_idle = time.thread_time() - start < _IDLE_SECONDS
            if is_idle:
                time.sleep(_NAP_SECONDS)


background = functools.cache(Background)
