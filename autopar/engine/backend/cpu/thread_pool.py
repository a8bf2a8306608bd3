"""Running kernels from a table of their addresses, on this thread or with helpers."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import numpy as np

from .allocator import address
from .codegen import COUNTERS, compile_runner, compile_team_runner

BoundKernel = tuple[int, np.ndarray]
"""A kernel's address, and its arguments."""

_Request = tuple[Callable[..., None], object]
"""A runner for a helper to call, and the counters that it shares with the others."""


def bind_kernels(phases: Sequence[Sequence[BoundKernel]], bases: np.ndarray) -> Callable[[], None]:
    """`bases` has a row for each thread. Only the first is kept up to date, and they differ in the scratch."""
    rows: list[tuple[int, int, int]] = []
    for phase in phases:
        earlier = len(rows)
        rows += [(kernel, address(arguments), earlier) for kernel, arguments in phase]
    table = np.array(rows, np.int64)
    threads = min(len(bases), max(map(len, phases)))
    run = compile_team_runner() if threads > 1 else compile_runner()
    own, *others = (
        functools.partial(run, address(table), len(rows), address(row)) for row in bases[:threads]
    )
    vars(own)["keeps_alive"] = table, phases, bases
    if not others:
        return own

    def together() -> None:
        bases[1:, 1:] = bases[0, 1:]
        counters = COUNTERS()  # New ones, so a helper that wakes after the step finds that nothing is left.
        requests = _helpers(len(bases) - 1)
        try:
            for other in others:
                requests.put((other, counters))
        finally:  # Even after Ctrl-C, or the helpers would be left writing to memory that is freed.
            own(counters)

    return together


@functools.cache
def _helpers(count: int) -> SimpleQueue[_Request]:
    """Not a ThreadPoolExecutor, since Ctrl-C in its `submit` can leave a lock held for ever."""
    requests = SimpleQueue[_Request]()

    def serve() -> None:
        while True:
            run, counters = requests.get()
            run(counters)

    with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no threads.
        for _ in range(count):
            threading.Thread(target=serve, name="autopar", daemon=True).start()
    return requests


os.register_at_fork(after_in_child=_helpers.cache_clear)  # A child inherits the queues, but no threads.
