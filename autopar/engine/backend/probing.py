"""What the back ends' calibrations share: probes that all ranks time together, and the links that those imply."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from ..distributed.launch import LAUNCH
from ..distributed.world import join
from ..ir.types import FLOAT32
from ..sharding.cluster import Cluster, Device, Link

Call = Callable[[], object]

NEVER = 1e9
"""The latency that a rank reports if it is alone on its host."""


class Calibration(ABC):
    """Microbenchmarks. Every rank builds them, and runs each `round` with the others.

    The probes are interleaved, so a slow spell of the machine affects all alike, and medians ignore a short one.
    """

    @abstractmethod
    def round(self) -> list[float]:
        """The seconds of each probe, as the slowest rank sees them."""

    @abstractmethod
    def cluster(self, rounds: Sequence[Sequence[float]], per_host: int) -> Cluster:
        """What these rounds measured."""

    def rounds(self, seconds: float) -> list[list[float]]:
        """Run as many rounds as fit in the time, and at least one."""
        end, found = time.monotonic() + seconds, [self.round()]
        while all_reduce_max([time.monotonic() - end])[0] < 0:
            found.append(self.round())
        return found


def hosts_of_job() -> list[int]:
    """For each rank, a number for its host."""
    return join().hosts if LAUNCH.ranks > 1 else [0]


def probed_groups() -> list[tuple[int, ...]]:
    """The ranks of this host and then, if there are more, all."""
    hosts = hosts_of_job()
    neighbours = tuple(rank for rank, host in enumerate(hosts) if host == hosts[LAUNCH.rank])
    return list(dict.fromkeys([neighbours, tuple(range(len(hosts)))]))


def with_links(device: Device, seconds: Sequence[float], sent: int, ranks: int, per_host: int) -> Cluster:
    """The cluster whose `probed_groups` each took two of `seconds`: to send, and for a tiny all-reduce.

    Sending is an all-reduce, a reduce-scatter and an all-gather of `sent` floats. One rank has no link.
    """

    def seconds_a_byte(ranks: int, sending: float, latency: float) -> float:
        # An all-reduce sends twice as much as either of the other two.
        return beyond(sending, 3 * latency) / (4 * (ranks - 1) * (sent // ranks) * FLOAT32.itemsize)

    def link(latency: float, byte: float) -> Link:
        return Link(rounded(1e6 * latency), rounded(1e-9 / byte))

    near = seconds_a_byte(per_host, *seconds[:2]) if per_host > 1 else 0
    within = link(seconds[1], near) if per_host > 1 else Link()
    if per_host == ranks:
        return Cluster(device, within)
    # The cost model has only this share of the bytes cross between hosts, and the rest stay within them.
    crossing = (-(-ranks // per_host) - 1) / (ranks - 1)
    far = beyond(seconds_a_byte(ranks, *seconds[2:]), (1 - crossing) * near) / crossing
    return Cluster(device, within, link(seconds[3], far), per_host)


def timed(calls: Sequence[Call]) -> float:
    all_reduce_max([0])  # The ranks start together.
    start = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - start


def all_reduce_max(numbers: Sequence[float]) -> list[float]:
    """The elementwise maximum over the ranks."""
    array = np.array(numbers, float)
    if LAUNCH.ranks > 1:
        world = join()
        world.wait(world.ranks, world.everyone.Allreduce, world.mpi.IN_PLACE, array, world.mpi.MAX)
    return array.tolist()


def beyond(whole: float, overhead: float) -> float:
    return max(whole - overhead, whole / 10)  # On a crowded machine, noise can exceed the difference.


def rounded(number: float) -> float:
    """To three digits."""
    return round(float(number), 2 - math.floor(math.log10(number)))
