"""One rank of a workload under one strategy, for `benchmarks.predictions`."""

import argparse
import ctypes
import dataclasses
import gc
import re
import time
from pathlib import Path
from typing import Any

import msgspec

from autopar import Tensor
from autopar.common.api import compile_only
from autopar.engine.backend.cpu.calibration import Probes
from autopar.engine.distributed.launch import LAUNCH
from autopar.engine.report.text import Report
from autopar.engine.sharding.cluster import Cluster

from . import jobs, with_autopar, workloads


class Training:
    def __init__(self, workload: workloads.Workload) -> None:
        self.cell, self.batch = with_autopar.training_cell(workload), [Tensor(workload.x), Tensor(workload.y)]

    def step(self) -> tuple[float, float]:
        """The loss, and the seconds."""
        start = time.perf_counter()
        return float(self.cell(*self.batch)), time.perf_counter() - start

    def predict(self, cluster: dict[str, Any]) -> tuple[float, int]:
        """The seconds and the peak bytes, on that cluster, of the plan that is running."""
        plan = compile_only(self.cell, self.batch)[0].stage_plan
        report = Report(dataclasses.replace(plan, cluster=msgspec.convert(cluster, Cluster)))
        return sum(report.event_seconds), report.peak_bytes

    def finish(self) -> int:
        """The peak of resident bytes over a step, less what remains once the model and the batch are dropped.

        Other ranks' rows of the batch don't count: they are the script's, which needn't hold them.
        """
        taken = sum(buffer.type.nbytes for buffer in compile_only(self.cell, self.batch)[0].program.inputs)
        unread = sum(tensor.nbytes for tensor in self.batch) - taken
        _give_back()
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
        self.step()
        peak = _resident("VmHWM")
        del self.cell, self.batch
        _give_back()
        return peak - _resident("VmRSS") - unread


def _give_back() -> None:
    while gc.collect():
        pass
    ctypes.CDLL(None).malloc_trim(0)


def _resident(key: str) -> int:
    (kib,) = re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kib)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", help="or 'probes', for those of `autopar calibrate`")
    for factor in ("--batch", "--width"):
        parser.add_argument(factor, type=float)
    for setting in ("--strategy", "--cluster"):
        parser.add_argument(setting)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    jobs.take_cores()
    if arguments.workload == "probes":
        jobs.serve(arguments.folder, Probes().round)
        return
    with_autopar.share_between(LAUNCH.ranks, strategy=arguments.strategy, cluster=arguments.cluster)
    training = Training(workloads.load(arguments.workload, arguments.batch, arguments.width))
    jobs.serve(arguments.folder, training.step, training.predict, training.finish)


if __name__ == "__main__":
    main()
