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
    framework = importlib.import_module(f"benchmarks.with_{contender.framework}")
    train = framework.make_step(workloads.load(*json.loads(case)), contender, Path(folder))

    def steps(count: int) -> list[float]:
        """Reading a loss waits for its step. A GPU is left to run ahead, as in training, until the last."""
        start = time.perf_counter()
        for left in reversed(range(count)):
            result = train()
            if contender.device != "gpu" or not left:
                loss = float(result)
        seconds = (time.perf_counter() - start) / count
        if contender.device == "gpu":
            return [loss, seconds, framework.peak_gpu_bytes() / 2**20]
        return [loss, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]

    jobs.serve(Path(folder), steps)


if __name__ == "__main__":
    main(*sys.argv[1:])
