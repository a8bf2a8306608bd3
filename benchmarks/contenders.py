"""The contenders, each in processes of its own that take a step when told to."""

import json
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from .jobs import serving
from .workloads import FIRST_LOSSES

TUNED_MALLOC = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={16 << 30}"
"""Keeps freed memory, on huge pages. Without it, PyTorch spends much of a step on page faults."""


class Case(NamedTuple):
    """The arguments of `workloads.load`."""

    workload: str
    batch: float = 1
    width: float = 1
    depth: float = 1


class Contender(NamedTuple):
    name: str
    framework: str
    method: str = ""
    ranks: int = 1
    threads: int = 1
    tunes_malloc: bool = False

    @property
    def cores(self) -> int:
        return self.ranks * self.threads


AUTOPAR = Contender("autopar", "autopar")
TWO_RANKS = AUTOPAR._replace(name="autopar, 2 ranks", ranks=2)
EAGER = Contender("PyTorch eager", "torch", tunes_malloc=True)
JAX = Contender("JAX", "jax", tunes_malloc=True)
DDP = Contender("DDP", "torch", "ddp", ranks=2, tunes_malloc=True)
PLAIN_DDP = DDP._replace(name="DDP, plain malloc", tunes_malloc=False)
PEAK = Contender("multiply-adds alone", "peak")

_ONE_CORE = [AUTOPAR, EAGER, EAGER._replace(name="torch.compile", method="compile"), JAX]
CONTENDERS = [
    *_ONE_CORE,
    TWO_RANKS,
    *(each._replace(name=f"{each.name}, 2 threads", threads=2) for each in _ONE_CORE),
    DDP,
    PLAIN_DDP,
    DDP._replace(name="FSDP2", method="fsdp"),
    DDP._replace(name="tensor parallel", method="tensor"),
]


class Report(NamedTuple):
    loss: float
    seconds: float
    peak_mib: float


@contextmanager
def running(
    case: Case, contender: Contender, variables: Mapping[str, str] = {}
) -> Iterator[Callable[..., Report]]:
    """Gives a function that has the contender take steps, each of which lasts as long as its slowest rank's."""
    tuning = {"GLIBC_TUNABLES": TUNED_MALLOC} if contender.tunes_malloc else {}
    arguments = ["benchmarks.rank", json.dumps(case), json.dumps(contender)]
    with serving(arguments, contender.ranks, contender.threads, {**tuning, **variables}) as ask:

        def steps(count: int = 1) -> Report:
            losses, seconds, peaks = np.transpose(ask("steps", count))
            return Report(float(losses.mean()), seconds.max(), peaks.sum())

        yield steps


def compare(
    case: Case, contenders: Sequence[Contender], duration: float, count: int = 1
) -> dict[Contender, Report]:
    """The median of each one's steps, timed `count` at a time.

    All stay alive and take short turns, since a machine's speed drifts from second to second. The order is
    shuffled, so that none always follows the same other.
    """
    expected = FIRST_LOSSES.get(case.workload) if case == Case(case.workload) else None
    with ExitStack() as stack:
        players = {}
        for contender in contenders:
            players[contender] = steps = stack.enter_context(running(case, contender))
            losses = [steps().loss for _ in range(3)]
            expected = expected or losses
            # On CPUs, these can only normalize by each rank's own statistics, which shifts their losses.
            margin = 5e-3 if case.workload == "cnn" and contender.method in ("ddp", "fsdp") else 5e-5
            if contender != PEAK and not np.allclose(losses, expected, rtol=0, atol=margin):
                sys.exit(f"{case} in {contender.name} starts with the losses {losses}, not {expected}")
        timed: dict[Contender, list[Report]] = {contender: [] for contender in contenders}
        end, order = time.monotonic() + duration, random.Random(0)
        while not timed[contenders[0]] or time.monotonic() < end:
            for contender, steps in order.sample(list(players.items()), len(players)):
                timed[contender] += [steps(count) for _ in range(3)][1:]  # the first refills the caches
    return {
        contender: reports[-1]._replace(seconds=np.median([report.seconds for report in reports]))
        for contender, reports in timed.items()
    }
