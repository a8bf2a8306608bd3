"""Times a training step of each workload in autopar and in PyTorch, taking turns, and prints a table."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import workloads

_WARM_UP_STEPS = 3
_TUNED_MALLOC = f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={16 << 30}"
"""Keeps freed memory, on huge pages. Without it, PyTorch spends much of a step on page faults."""


class Contender(NamedTuple):
    name: str
    framework: str
    ranks: int = 1
    threads: int = 1


CONTENDERS = {
    1: [Contender("autopar", "autopar"), Contender("PyTorch eager", "torch")],
    2: [
        Contender("autopar, 2 ranks", "autopar", ranks=2),
        Contender("PyTorch DDP", "torch", ranks=2),
        Contender("PyTorch, 2 threads", "torch", threads=2),
    ],
}


class Run(NamedTuple):
    step_seconds: np.ndarray
    start_seconds: float
    peak_mib: float


def measure(workload: str, contender: Contender, steps: int) -> Run:
    """Runs it in new processes, and checks its losses."""
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        **{f"{library}_NUM_THREADS": str(contender.threads) for library in ("OMP", "MKL", "OPENBLAS")},
        **({"GLIBC_TUNABLES": _TUNED_MALLOC} if contender.framework == "torch" else {}),
    }
    launcher = ["mpirun", "-n", contender.ranks] if contender.ranks > 1 else []
    with tempfile.TemporaryDirectory() as folder:
        arguments = [workload, *contender[1:], _WARM_UP_STEPS + steps, folder]
        command = [*launcher, sys.executable, "-m", "benchmarks.rank", *arguments]
        subprocess.run(list(map(str, command)), env=environment, cwd=Path(__file__).parents[1], check=True)
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(contender.ranks)]
    expected = workloads.FIRST_LOSSES[workload]
    losses = np.mean([rank["losses"][: len(expected)] for rank in ranks], axis=0)
    if not np.allclose(losses, expected, rtol=0, atol=5e-5):
        sys.exit(f"{workload} in {contender.name} starts with the losses {losses}, not {expected}")
    seconds = np.max([np.diff(rank["ends"][_WARM_UP_STEPS - 1 :]) for rank in ranks], axis=0)
    return Run(
        seconds, max(rank["ends"][0] for rank in ranks), sum(rank["peak_kib"] for rank in ranks) / 1024
    )


def compare(workload: str, contenders: list[Contender], rounds: int, steps: int) -> None:
    by_round = [[measure(workload, contender, steps) for contender in contenders] for _ in range(rounds)]
    ours = None
    for contender, runs in zip(contenders, zip(*by_round, strict=True), strict=True):
        seconds = float(np.median([run.step_seconds for run in runs]))
        ours = ours or seconds
        cells = [
            f"{workload:8}",
            f"{contender.name:18}",
            f"{1e3 * seconds:7.1f}",
            f"{seconds / ours:13.2f}",
            f"{workloads.GIGAFLOPS[workload] / seconds:7.0f}",
            f"{min(run.start_seconds for run in runs):12.1f}",
            f"{max(run.peak_mib for run in runs):8.0f}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--cores", nargs="+", type=int, choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=3, help="how many turns each contender has")
    parser.add_argument("--steps", type=int, default=8, help="timed steps in a turn")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    print("| workload | contender          | step ms | autopar gains | GFLOP/s | first step s | peak MiB |")
    print("|----------|--------------------|--------:|--------------:|--------:|-------------:|---------:|")
    for cores in arguments.cores:
        for workload in arguments.workloads:
            compare(workload, CONTENDERS[cores], arguments.rounds, arguments.steps)


if __name__ == "__main__":
    main()
