"""The memory and the cores available to this rank."""

import functools
import os

import threadpoolctl

from .cgroups import core_limits, memory_limits
from .launch import LAUNCH


@functools.cache
def own_memory() -> int:
    """This rank's memory in bytes: an even share of the host's or the cgroup's."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([host, *memory_limits()]) // LAUNCH.on_this_host


@functools.cache
def own_cores() -> int:
    """How many threads this rank may run: OMP_NUM_THREADS, or else its even share of the host or the cgroup."""
    chosen = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if chosen.isdecimal() and int(chosen):
        return int(chosen)
    own = shared = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        own = shared = len(os.sched_getaffinity(0))
        if LAUNCH.on_this_host > 1:
            # The launcher may have bound this rank, so share out the launcher's cores.
            shared = len(os.sched_getaffinity(os.getppid()))
    return max(1, min(own, min([shared, *core_limits()]) // LAUNCH.on_this_host))


def share_cores() -> None:
    """Limit BLAS's threads to this rank's cores, unless the user chose a number."""
    if not any(f"{library}_NUM_THREADS" in os.environ for library in ("OMP", "OPENBLAS", "MKL")):
        threadpoolctl.threadpool_limits(own_cores())
        os.environ["OMP_NUM_THREADS"] = str(own_cores())  # for libraries that are loaded later
