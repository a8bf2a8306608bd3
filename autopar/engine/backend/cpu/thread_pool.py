"""The thread pool: runs kernels from a table of their addresses, on this thread alone or with workers."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import numpy as np

from .allocator import address
from .codegen import COUNTERS, compile_pool_runner, compile_runner

BoundKernel = tuple[int, np.ndarray]
"""A kernel's address, and its arguments."""

_Request = tuple[Callable[..., None], object]
"""A runner for a worker to call, and the counters that it shares with the others."""


def bind_kernels(regions: Sequence[Sequence[BoundKernel]], bases: np.ndarray) -> Callable[[], None]:
    """A call that runs the regions in order. `bases` has a row for each thread, and they differ only in scratch.

    Only the first row is kept up to date.
    """
    rows: list[tuple[int, int, int]] = []
    for region in regions:
        earlier = len(rows)
        rows += [(kernel, address(arguments), earlier) for kernel, arguments in region]
    table = np.array(rows, np.int64)
    threads = min(len(bases), max(map(len, regions)))
    run = compile_pool_runner() if threads > 1 else compile_runner()
    own, *others = (
        functools.partial(run, address(table), len(rows), address(row)) for row in bases[:threads]
    )
    vars(own)["keeps_alive"] = table, regions, bases
    if not others:
        return own

    def together() -> None:
        bases[1:, 1:] = bases[0, 1:]
        counters = COUNTERS()  # Fresh ones, so a worker that wakes after the step finds nothing left.
        requests = _workers(len(bases) - 1)
        try:
            for other in others:
                requests.put((other, counters))
        finally:  # Even after Ctrl-C, or the workers would be left writing to memory that is freed.
            own(counters)

    return together


@functools.cache
def _workers(count: int) -> SimpleQueue[_Request]:
    """The workers' queue. Not a ThreadPoolExecutor, since Ctrl-C in its `submit` can leave a lock held for ever."""
    requests = SimpleQueue[_Request]()

    def serve() -> None:
        while True:
            run, counters = requests.get()
            run(counters)

    with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no threads.
        for _ in range(count):
            threading.Thread(target=serve, name="autopar", daemon=True).start()
    return requests


os.register_at_fork(after_in_child=_workers.cache_clear)  # A child inherits the queues, but no threads.
