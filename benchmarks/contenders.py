"""The contenders, each in processes of its own that take a step when told to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from .jobs import serving

_TUNED_MALLOC = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={16 << 30}"
"""Keeps freed memory, on huge pages. Without it, PyTorch spends much of a step on page faults."""


class Contender(NamedTuple):
    name: str
    framework: str
    ranks: int = 1
    threads: int = 1


CONTENDERS = {
    1: [Contender("autopar", "autopar"), Contender("PyTorch eager", "torch")],
    2: [
        Contender("autopar, 2 ranks", "autopar", ranks=2),
        Contender("PyTorch DDP", "torch", ranks=2),
        Contender("PyTorch, 2 threads", "torch", threads=2),
    ],
}
"""By the number of cores."""


class Report(NamedTuple):
    loss: float
    seconds: float
    since_start: float
    peak_mib: float


@contextmanager
def running(workload: str, contender: Contender) -> Iterator[Callable[[], Report]]:
    """Gives a function that has the contender take one step, which lasts as long as its slowest rank's."""
    environment = {"GLIBC_TUNABLES": _TUNED_MALLOC} if contender.framework == "torch" else {}
    arguments = ["benchmarks.rank", workload, *contender[1:]]
    with serving(arguments, contender.ranks, contender.threads, environment) as ask:

        def step() -> Report:
            losses, seconds, since_start, peaks = np.transpose(ask("step"))
            return Report(float(losses.mean()), seconds.max(), since_start.max(), peaks.sum())

        yield step
