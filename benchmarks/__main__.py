"""Times a training step of each workload in autopar and in PyTorch, taking turns, and prints a table."""

import argparse
import contextlib
import sys
import time

import numpy as np

from . import workloads
from .contenders import CONTENDERS, Contender, Report, running

_STEPS_A_TURN = 2
"""Timed ones. They follow one that refills the caches."""


def compare(workload: str, contenders: list[Contender], duration: float) -> None:
    """All contenders stay alive and take short turns, since a machine's speed drifts from second to second."""
    expected = workloads.FIRST_LOSSES[workload]
    with contextlib.ExitStack() as stack:
        steps, firsts = [], []
        for contender in contenders:
            steps.append(stack.enter_context(running(workload, contender)))
            reports = [steps[-1]() for _ in expected]
            firsts.append(reports[0])
            # On CPUs, DDP can only normalize by each rank's own statistics, which shifts its losses.
            own_statistics = workload == "cnn" and contender.framework == "torch" and contender.ranks > 1
            margin = 5e-3 if own_statistics else 5e-5
            if not np.allclose(losses := [report.loss for report in reports], expected, rtol=0, atol=margin):
                sys.exit(f"{workload} in {contender.name} starts with the losses {losses}, not {expected}")
        timed: list[list[Report]] = [[] for _ in contenders]
        end = time.monotonic() + duration
        while not timed[0] or time.monotonic() < end:
            for step, reports in zip(steps, timed, strict=True):
                reports += [step() for _ in range(1 + _STEPS_A_TURN)][1:]

    medians = [np.median([report.seconds for report in reports]) for reports in timed]
    for contender, seconds, first, reports in zip(contenders, medians, firsts, timed, strict=True):
        cells = [
            f"{workload:8}",
            f"{contender.name:18}",
            f"{1e3 * seconds:7.1f}",
            f"{seconds / medians[0]:13.2f}",
            f"{workloads.GIGAFLOPS[workload] / seconds:7.0f}",
            f"{first.since_start:12.1f}",
            f"{reports[-1].peak_mib:8.0f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--cores", nargs="+", type=int, choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--seconds", type=float, default=10, help="how long the turns of one comparison last")
    arguments = parser.parse_args()
    print("| workload | contender          | step ms | over autopar  | GFLOP/s | first step s | peak MiB |")
    print("|----------|--------------------|--------:|--------------:|--------:|-------------:|---------:|")
    for cores in arguments.cores:
        for workload in arguments.workloads:
            compare(workload, CONTENDERS[cores], arguments.seconds)


if __name__ == "__main__":
    main()
