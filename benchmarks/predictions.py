"""Calibrates, then sets the predicted time and memory of the chosen and the hand-made plans beside the measured."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from autopar.engine.planner.cluster import load_cluster
from autopar.engine.runtime.calibration import cluster_of

from . import workloads
from .jobs import serving

STRATEGIES = ("auto", "data_parallel", "fully_sharded", "tensor_parallel")

_COLUMNS = ("step ms", "over fastest", "predicted", "error", "from file", "peak MiB", "predicted", "error")


def compare(workload: str, cluster_file: Path, arguments: argparse.Namespace) -> None:
    """The probes of the calibration take turns with the plans, since a machine's speed drifts."""
    ranks, strategies = arguments.ranks, arguments.strategies
    with contextlib.ExitStack() as stack:

        def start(*more: object) -> Callable[..., list[Any]]:
            return stack.enter_context(serving(["benchmarks.planned_rank", *more], ranks))

        sizes = ["--batch", arguments.batch, "--width", arguments.width]
        plans = [
            start(workload, *sizes, "--strategy", name, "--cluster", cluster_file) for name in strategies
        ]
        losses = [[ask("step")[0][0] for _ in range(2)] for ask in plans]
        if not np.allclose(losses, losses[0], rtol=0, atol=5e-5):
            sys.exit(f"the plans of {workload} start with different losses: {losses}")
        probes, rounds, turns = start("probes"), [], []
        end = time.monotonic() + arguments.seconds
        while not turns or time.monotonic() < end:
            turns.append([])
            for ask in plans:
                rounds.append(probes("round")[0])
                ask("step")  # refills the caches
                turns[-1].append(max(seconds for _, seconds in ask("step")))

        times = np.array(turns)
        # Each time is compared with those of its own turn, which met the same machine.
        over_fastest = np.median(times[:, :, None] / times[:, None, :], axis=0).max(axis=1)
        clusters = [
            msgspec.to_builtins(each) for each in (cluster_of(rounds, ranks), load_cluster(cluster_file))
        ]
        for name, ask, seconds, ratio in zip(
            strategies, plans, np.median(times, axis=0), over_fastest, strict=True
        ):
            meanwhile, before = (ask("predict", cluster)[0] for cluster in clusters)
            peak, predicted_peak = max(ask("finish")), meanwhile.get("peak_bytes", 0)
            cells = [
                f"{workload:8}",
                f"{name:15}",
                f"{1e3 * seconds:7.1f}",
                f"{ratio:12.2f}",
                f"{1e3 * meanwhile['step_seconds']:9.1f}",
                f"{meanwhile['step_seconds'] / seconds - 1:+5.0%}",
                f"{before['step_seconds'] / seconds - 1:+9.0%}",
                f"{peak / 2**20:8.1f}",
                f"{predicted_peak / 2**20:9.1f}",
                f"{predicted_peak / peak - 1:+5.0%}",
            ]
            print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.predictions", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--ranks", type=int, default=2, help="each needs a core")
    parser.add_argument("--batch", type=float, default=1, help="multiplies the batch size")
    parser.add_argument("--width", type=float, default=1, help="multiplies the layers' widths")
    parser.add_argument("--seconds", type=float, default=20, help="how long the turns of one workload last")
    arguments = parser.parse_args()
    print("| workload | plan            |", " | ".join(_COLUMNS), "|")
    print("|----------|-----------------", *("-" * len(name) + "-:" for name in _COLUMNS), "", sep="|")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "cluster.toml")
        calibrate = ["calibrate", "-n", str(arguments.ranks), "--out", str(file), "--seconds", "3"]
        for workload in arguments.workloads:
            subprocess.run(
                [sys.executable, "-m", "autopar", *calibrate], check=True, stdout=subprocess.DEVNULL
            )
            compare(workload, file, arguments)


if __name__ == "__main__":
    main()
