"""One process of one contender. It writes what it measured to `FOLDER/RANK.json`."""

import argparse
import json
import os
import resource
import time
from pathlib import Path

from . import workloads


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload")
    parser.add_argument("framework")
    for count in ("ranks", "threads", "steps"):
        parser.add_argument(count, type=int)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    ranks, threads = arguments.ranks, arguments.threads
    rank = int(os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or 0)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[rank * threads :][:threads])

    start = time.perf_counter()
    if arguments.framework == "autopar":
        from . import with_autopar

        step = with_autopar.make_step(workloads.load(arguments.workload), ranks)
    else:
        from . import with_torch

        step = with_torch.make_step(
            workloads.load(arguments.workload), ranks, rank, threads, arguments.folder
        )
    losses, ends = [], []
    for _ in range(arguments.steps):
        losses.append(step())
        ends.append(time.perf_counter() - start)
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    (arguments.folder / f"{rank}.json").write_text(
        json.dumps({"losses": losses, "ends": ends, "peak_kib": peak_kib})
    )


if __name__ == "__main__":
    main()
