"""The progress thread, which polls nonblocking requests, since MPI moves data only during its own calls."""

import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

from ....distributed.world import join

_SLEEP_SECONDS = 0.001
_IDLE_SECONDS = 15e-6
"""A call into MPI that takes less than this found nothing to move."""
_TRIALS = 16
_FAST_BYTES_A_SECOND = 0.8e9
"""At this rate the core is busy moving the data, so there is no wait to overlap, and the thread only costs."""


class ProgressThread:
    def __init__(self) -> None:
        self._world = join()
        self._requests: dict[int, Any] = {}
        self._rates: list[float] = []
        self.overlaps = False
        """Whether to overlap. The first few buckets block, and their speed decides. Ranks needn't decide alike."""
        self._has_work, self._lock = threading.Event(), threading.Lock()
        if self._world.mpi.Query_thread() == self._world.mpi.THREAD_MULTIPLE:
            threading.Thread(target=self._poll, name="autopar progress", daemon=True).start()

    def add(self, number: int, request: Any) -> None:
        with self._lock:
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
        with self._lock:
            if request := self._requests.pop(number, None):
                self._world.wait(group, request.Wait)

    def _poll(self) -> None:
        while self._has_work.wait():
            with self._lock:
                start = time.thread_time()
                if not self._requests:
                    self._has_work.clear()
                elif self._requests[oldest := next(iter(self._requests))].Test():  # which progresses them all
                    del self._requests[oldest]
                is_idle = time.thread_time() - start < _IDLE_SECONDS
            if is_idle:
                time.sleep(_SLEEP_SECONDS)


progress_thread = functools.cache(ProgressThread)
