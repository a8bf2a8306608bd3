"""The memory and the cores available to this rank."""

import functools
import os
import resource
import shutil
from collections.abc import Iterator

import threadpoolctl

from .cgroups import core_limits, memory_limits
from .launch import LAUNCH
from .processes import read

_MPICH_SHARED_BYTES = 5 << 20
"""What MPICH takes of /dev/shm for each rank."""


@functools.cache
def own_memory() -> int:
    """This rank's memory in bytes: an even share of the host's or the cgroup's, within its `ulimit`."""
    return memory_for(LAUNCH.on_this_host) // LAUNCH.on_this_host


def memory_for(ranks: int) -> int:
    """The memory in bytes of so many ranks on this host. They share the cgroup's, but each has its own `ulimit`."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([host, *memory_limits(), *(left * ranks for left in _left_by_ulimit())])


def _left_by_ulimit() -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave, after the libraries and all else that is mapped already."""
    pages = read(os.getpid(), "statm").split()
    for kind, field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield max(1, limit - (int(pages[field]) * resource.getpagesize() if pages else 0))


def why_no_shared_memory(folder: str = "/dev/shm") -> str | None:
    """None if this host has room for MPICH, which crashes on touching a page that it can't have."""
    needed = _MPICH_SHARED_BYTES * LAUNCH.on_this_host
    if not os.path.isdir(folder) or not (usage := shutil.disk_usage(folder)).total:
        return None
    # The ranks that started first have already taken up to a quarter of theirs.
    if usage.total >= needed and usage.free >= needed * 3 // 4:
        return None
    return (
        f"the {LAUNCH.on_this_host} ranks on this host need {needed >> 20} MiB of {folder}, but {usage.free >> 20} "
        "MiB are free. Enlarge it, as with `docker run --shm-size 1g`, or start fewer ranks."
    )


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
