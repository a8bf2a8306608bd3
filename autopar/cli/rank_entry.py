"""What mpiexec starts on each rank: it takes its share of the host's cores, and becomes the real program.

It imports nothing of autopar, since BLAS sizes its thread pool when it is loaded. Each argument comes with a
"+" in front, or mpiexec would read a lone ":" as its own.
"""

import contextlib
import os
import sys
from collections.abc import Iterable, Sequence

_LOCAL_RANK_AND_COUNT = (
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)


def share(cores: Sequence[int], rank: int, ranks: int) -> tuple[Sequence[int], int]:
    """A rank's cores and thread count. Ranks wait for the slowest, so all get as many, or else all share."""
    each = len(cores) // ranks
    return (cores[rank * each : (rank + 1) * each], each) if each else (cores, 1)


def in_hardware_order(cores: Iterable[int], folder: str = "/sys/devices/system/cpu") -> list[int]:
    """By socket and physical core. Linux numbers a core's two threads far apart, and they belong to one rank."""

    def place(core: int) -> list[int]:
        numbers = []
        for name in ("physical_package_id", "core_id"):
            with contextlib.suppress(OSError), open(f"{folder}/cpu{core}/topology/{name}") as file:
                numbers.append(int(file.read()))
        return [*numbers, core]

    return sorted(cores, key=place)


def _take_share(rank: int, ranks: int) -> None:
    if sys.platform == "linux":
        cores, threads = share(in_hardware_order(os.sched_getaffinity(0)), rank, ranks)
        os.sched_setaffinity(0, cores)
    else:
        _, threads = share(range(os.cpu_count() or 1), rank, ranks)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))  # OpenBLAS and MKL heed it too


if __name__ == "__main__":
    for rank_key, count_key in _LOCAL_RANK_AND_COUNT:
        if count_key in os.environ:
            _take_share(int(os.environ[rank_key]), int(os.environ[count_key]))
            break
    os.execv(sys.executable, [sys.executable, *(argument[1:] for argument in sys.argv[1:])])
