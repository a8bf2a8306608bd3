"""One process of one contender. It takes a step each time that it is told to, and reports on it."""

import argparse
import os
import resource
import socket
import time
from pathlib import Path

from . import workloads


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload")
    parser.add_argument("framework")
    for count in ("ranks", "threads"):
        parser.add_argument(count, type=int)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    ranks, threads = arguments.ranks, arguments.threads
    rank = int(os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or 0)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[rank * threads :][:threads])

    started = time.perf_counter()
    if arguments.framework == "autopar":
        from . import with_autopar

        step = with_autopar.make_step(workloads.load(arguments.workload), ranks)
    else:
        from . import with_torch

        step = with_torch.make_step(
            workloads.load(arguments.workload), ranks, rank, threads, arguments.folder
        )
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(arguments.folder / "socket"))
        for _ in connection.makefile():
            before = time.perf_counter()
            loss = step()
            after = time.perf_counter()
            peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            connection.sendall(f"{loss} {after - before} {after - started} {peak_mib}\n".encode())


if __name__ == "__main__":
    main()
