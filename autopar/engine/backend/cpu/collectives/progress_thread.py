"""Requests that go on while the rank computes. MPI moves data only during its own calls, so a thread makes some."""

import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

from ....distributed.world import join

_NAP_SECONDS = 0.001
_IDLE_SECONDS = 15e-6
"""A call into MPI that takes less than this found nothing to move."""
_TRIALS = 16
_FAST_BYTES_A_SECOND = 0.8e9
"""At this rate the core is busy moving the data, so there is no waiting to fill, and the thread only costs."""


class ProgressThread:
    def __init__(self) -> None:
        self._world = join()
        self._requests: dict[int, Any] = {}
        self._rates: list[float] = []
        self.overlaps = False
        """The first few buckets are awaited at once, and their speed decides. Ranks needn't decide alike."""
        self._has_work, self._turn = threading.Event(), threading.Lock()
        if self._world.mpi.Query_thread() == self._world.mpi.THREAD_MULTIPLE:
            threading.Thread(target=self._move, name="autopar background", daemon=True).start()

    def add(self, number: int, request: Any) -> None:
        with self._turn:
            self._requests[number] = request
            self._has_work.set()

    def add_bucket(self, number: int, request: Any, group: Sequence[int], size: int) -> None:
        if self.overlaps:
            self.add(number, request)
            return
        start = time.perf_counter()
        self._world.wait(group, request.Wait)
        if len(self._rates) < _TRIALS:
            self._rates.append(size / (time.perf_counter() - start))
            self.overlaps = len(self._rates) == _TRIALS and max(self._rates) < _FAST_BYTES_A_SECOND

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


progress_thread = functools.cache(ProgressThread)
