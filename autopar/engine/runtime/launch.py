"""What the launcher says of this process, without loading MPI."""

import os
from dataclasses import dataclass

import threadpoolctl

# For MPICH's launcher and Open MPI's: the names of this rank, the number of ranks, and those on this host.
_VARIABLES = [
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
]


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    ranks: int = 1
    on_this_host: int = 1


def _from_environment() -> Launch:
    for rank, ranks, on_this_host in _VARIABLES:
        if rank in os.environ and ranks in os.environ:
            count = int(os.environ[ranks])
            return Launch(int(os.environ[rank]), count, int(os.environ.get(on_this_host, count)))
    return Launch()


LAUNCH = _from_environment()


def share_cores() -> None:
    """Leave this rank's threads only its share of the host's cores, unless the user chose a number."""
    if any(f"{library}_NUM_THREADS" in os.environ for library in ("OMP", "OPENBLAS", "MKL")):
        return
    own = shared = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        # The launcher may have bound this rank already, so the cores to share out are its own.
        own, shared = len(os.sched_getaffinity(0)), len(os.sched_getaffinity(os.getppid()))
    threads = max(1, min(own, shared // LAUNCH.on_this_host))
    threadpoolctl.threadpool_limits(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)  # for libraries that are loaded later
