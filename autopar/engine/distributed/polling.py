"""Polling for another rank, which gives the core away once the wait is long, as while rank 0 plans."""

import os
import time
from collections.abc import Callable

_BUSY_SECONDS = 0.025
"""Longer than a wait within a step, where a core that slept would be late."""
_DELAY_SHARE = 1 / 32
"""The most that sleeping adds to a wait."""
_LONGEST_SLEEP = 0.01


def poll(is_done: Callable[[], object]) -> None:
    start = time.perf_counter()
    while not is_done():
        if (waited := time.perf_counter() - start) < _BUSY_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited * _DELAY_SHARE, _LONGEST_SLEEP))
