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

from autopar.engine.backend.cpu.calibration import cluster_of
from autopar.engine.sharding.cluster import load_cluster

from . import workloads
from .jobs import serving

STRATEGIES = ("auto", "data_parallel", "fully_sharded", "tensor_parallel")

_COLUMNS = ("step ms", "over fastest", "predicted", "error", "from file", "peak MiB", "predicted", "error")


Ask = Callable[..., list[Any]]

_SECONDS_BETWEEN_PROBES = 0.3


def take_turns(plans: list[Ask], probes: Ask, duration: float) -> tuple[np.ndarray, list[list[float]]]:
    """The seconds of each plan's step in each turn, and the rounds of the calibration's probes in between."""
    generator, turns, rounds = np.random.default_rng(0), [], []
    end, probed = time.monotonic() + duration, -np.inf
    while not turns or time.monotonic() < end:
        turns.append(np.zeros(len(plans)))
        for index in generator.permutation(len(plans)):
            if time.monotonic() > probed + _SECONDS_BETWEEN_PROBES:
                rounds.append(probes("round")[0])
                probed = time.monotonic()
            plans[index]("step")  # refills the caches
            turns[-1][index] = max(seconds for _, seconds in plans[index]("step"))
    return np.array(turns), rounds


def compare(workload: str, cluster_file: Path, arguments: argparse.Namespace) -> None:
    ranks, strategies = arguments.ranks, arguments.strategies
    with contextlib.ExitStack() as stack:

        def start(*more: object) -> Ask:
            return stack.enter_context(serving(["benchmarks.planned_rank", *more], ranks))

        settings = ["--batch", arguments.batch, "--width", arguments.width, "--cluster", cluster_file]
        plans = [start(workload, *settings, "--strategy", name) for name in strategies]
        losses = [[ask("step")[0][0] for _ in range(2)] for ask in plans]
        if not np.allclose(losses, losses[0], rtol=0, atol=5e-5):
            sys.exit(f"the plans of {workload} start with different losses: {losses}")
        times, rounds = take_turns(plans, start("probes"), arguments.seconds)

        # Each time is compared with those of its own turn, which met the same machine.
        ratios = np.median(times[:, :, None] / times[:, None, :], axis=0).max(axis=1)
        clusters = msgspec.to_builtins([cluster_of(rounds, ranks), load_cluster(cluster_file)])
        for name, ask, seconds, ratio in zip(
            strategies, plans, np.median(times, axis=0), ratios, strict=True
        ):
            (predicted, predicted_peak), (from_file, _) = (ask("predict", cluster)[0] for cluster in clusters)
            peak = max(ask("finish"))
            cells = [f"{1e3 * seconds:.1f}", f"{ratio:.2f}", f"{1e3 * predicted:.1f}"]
            cells += [f"{each / seconds - 1:+.0%}" for each in (predicted, from_file)]
            cells += [
                f"{peak / 2**20:.1f}",
                f"{predicted_peak / 2**20:.1f}",
                f"{predicted_peak / peak - 1:+.0%}",
            ]
            row = " | ".join(map(str.rjust, cells, map(len, _COLUMNS)))
            print(f"| {workload:8} | {name:15} | {row} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.predictions", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.BASIC_NAMES)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--ranks", type=int, default=2, help="each needs a core")
    parser.add_argument("--batch", type=float, default=1, help="multiplies the batch size")
    parser.add_argument("--width", type=float, default=1, help="multiplies the layers' widths")
    parser.add_argument("--seconds", type=float, default=20, help="how long the turns of one workload last")
    parser.add_argument("--cluster", type=Path, help="a file to plan with, in place of calibrating")
    arguments = parser.parse_args()
    print("| workload | plan            |", " | ".join(_COLUMNS), "|")
    print("|----------|-----------------", *("-" * len(name) + "-:" for name in _COLUMNS), "", sep="|")
    with tempfile.TemporaryDirectory() as folder:
        file = (arguments.cluster or Path(folder, "cluster.toml")).resolve()
        calibrate = ["calibrate", "-n", str(arguments.ranks), "--out", str(file), "--seconds", "3"]
        for workload in arguments.workloads:
            if not arguments.cluster:
                subprocess.run(
                    [sys.executable, "-m", "autopar", *calibrate], check=True, stdout=subprocess.DEVNULL
                )
            compare(workload, file, arguments)


if __name__ == "__main__":
    main()
