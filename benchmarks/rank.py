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
    if contender.device != "gpu":
        jobs.take_cores(contender.threads)
    workload, began = workloads.load(*json.loads(case)), time.perf_counter()
    framework = importlib.import_module(f"benchmarks.with_{contender.framework}")
    train, examples = framework.make_step(workload, contender, Path(folder)), workload.y.size
    del workload  # whose weights would count as the contender's memory

    def steps(count: int) -> list[float]:
        """Reading a loss waits for its step. A GPU is left to run ahead, as in training, until the last."""
        start = time.perf_counter()
        for left in reversed(range(count)):
            result = train()
            if contender.device != "gpu" or not left:
                loss = float(result)
        end, resident = time.perf_counter(), 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak = framework.peak_gpu_bytes() if contender.device == "gpu" else resident
        return [loss, (end - start) / count, peak / 2**20, examples, end - began]

    jobs.serve(Path(folder), steps)


if __name__ == "__main__":
    main(*sys.argv[1:])
