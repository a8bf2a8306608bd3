"""One process of one contender. It takes steps each time that it is told to, and reports on them."""

import importlib
import json
import resource
import sys
import time
from pathlib import Path

from . import jobs, workloads
from .contenders import Contender


def main(case: str, described: str, folder: str) -> None:
    contender = Contender(*json.loads(described))
    jobs.take_cores(contender.threads)
    framework = importlib.import_module(f"benchmarks.with_{contender.framework}")
    train = framework.make_step(workloads.load(*json.loads(case)), contender, Path(folder))

    def steps(count: int) -> list[float]:
        start = time.perf_counter()
        for _ in range(count):
            loss = train()
        seconds = (time.perf_counter() - start) / count
        return [loss, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]

    jobs.serve(Path(folder), steps)


if __name__ == "__main__":
    main(*sys.argv[1:])
