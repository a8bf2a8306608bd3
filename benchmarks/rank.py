"""One process of one contender. It takes a step each time that it is told to, and reports on it."""

import argparse
import resource
import time
from pathlib import Path

from . import jobs, workloads


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload")
    parser.add_argument("framework")
    for count in ("ranks", "threads"):
        parser.add_argument(count, type=int)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    ranks, threads = arguments.ranks, arguments.threads
    jobs.take_cores(threads)

    started = time.perf_counter()
    if arguments.framework == "autopar":
        from . import with_autopar

        train = with_autopar.make_step(workloads.load(arguments.workload), ranks)
    else:
        from . import with_torch

        train = with_torch.make_step(
            workloads.load(arguments.workload), ranks, jobs.RANK, threads, arguments.folder
        )

    def step() -> list[float]:
        before = time.perf_counter()
        loss = train()
        after = time.perf_counter()
        return [
            loss,
            after - before,
            after - started,
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        ]

    jobs.serve(arguments.folder, step)


if __name__ == "__main__":
    main()
