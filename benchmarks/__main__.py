"""Times training steps in autopar, PyTorch and JAX, taking turns, and prints the tables of docs/performance.md."""

import argparse
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from . import environment, on_device, workloads
from .contenders import AUTOPAR, CONTENDERS, EAGER, JAX, PEAK, PLAIN_DDP, TWO_RANKS, compare, running
from .tables import print_table
from .workloads import Case


def steps(arguments: argparse.Namespace) -> None:
    chosen = [each for each in CONTENDERS if re.search(arguments.contenders, each.name)]
    is_usual = arguments.batch == arguments.width == 1
    results = {}
    for name in arguments.workloads:
        # PyTorch has no tensor parallelism for convolutions.
        able = [each for each in chosen if (name, each.method) != ("cnn", "tensor")] + [PEAK] * is_usual
        results[name] = compare(Case(name, arguments.batch, arguments.width), able, arguments.seconds)
    rows = [["step ms (peak MiB)", *results]]
    for each in chosen:
        found = [reports.get(each) for reports in results.values()]
        rows.append([each.name, *(f"{1e3 * r.seconds:.1f} ({r.peak_mib:.0f})" if r else "" for r in found)])
    print_table(rows)

    ratios, speedups = defaultdict(list), defaultdict(list)
    for reports in results.values():
        for own in (each for each in reports if each.framework == "autopar"):
            peers = [
                each for each in reports if each.framework in ("torch", "jax") and each.cores == own.cores
            ]
            seconds = reports[own].seconds
            if peers:
                fastest = min(reports[peer].seconds for peer in peers)
                row = f"{own.name}: speed over the fastest peer's"
                speedups[row].append(fastest / seconds)
                ratios[row].append(f"{fastest / seconds:.2f}")
            if own.cores > 1 and AUTOPAR in reports:
                ratios[f"{own.name}: speed over one core's"].append(
                    f"{reports[AUTOPAR].seconds / seconds:.2f}"
                )
            if is_usual:
                ratios[f"{own.name}: share of the peak"].append(
                    f"{reports[PEAK].seconds / own.cores / seconds:.0%}"
                )
            if own == TWO_RANKS and PLAIN_DDP in reports:
                share = reports[own].peak_mib / reports[PLAIN_DDP].peak_mib
                ratios[f"{own.name}: memory over plain DDP's"].append(f"{share:.0%}")
    if ratios:
        means = {row: f"{statistics.geometric_mean(each):.2f}" for row, each in speedups.items()}
        rows = [[row, *cells, means.get(row, "")] for row, cells in ratios.items()]
        print_table([["", *results, "geometric mean"], *rows])
    if arguments.chart:
        from . import chart

        chart.draw(results, arguments.chart)


def start(arguments: argparse.Namespace) -> None:
    """From starting Python to the end of gpt's first step."""
    seconds = defaultdict(list)
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            turns = {
                "autopar, empty cache": AUTOPAR,
                "JAX": JAX,
                "autopar, warm cache": AUTOPAR,
                EAGER.name: EAGER,
            }
            for name, contender in turns.items():
                started = time.perf_counter()
                with running(Case("gpt"), contender, {"AUTOPAR_CACHE_DIR": cache}) as step:
                    step()
                    seconds[name].append(time.perf_counter() - started)
    print_table(
        [
            ["gpt", "seconds to the first loss"],
            *([name, f"{np.median(s):.1f}"] for name, s in seconds.items()),
        ]
    )


def tiny(arguments: argparse.Namespace) -> None:
    reports = compare(Case("tiny"), [AUTOPAR, EAGER, JAX], arguments.seconds / 3, count=100)
    print_table(
        [["tiny", "step µs"], *([each.name, f"{1e6 * r.seconds:.0f}"] for each, r in reports.items())]
    )


def growth(arguments: argparse.Namespace) -> None:
    cases = {
        "as it is": Case("gpt"),
        "10 times the batch": Case("gpt", batch=10),
        "10 times the depth": Case("gpt", depth=10),
    }
    rows = [["gpt, step ms (peak MiB)", AUTOPAR.name, EAGER.name]]
    for name, case in cases.items():
        reports = compare(case, [AUTOPAR, EAGER], arguments.seconds / 3).values()
        rows.append([name, *(f"{1e3 * r.seconds:.0f} ({r.peak_mib:.0f})" for r in reports)])
    print_table(rows)


def on_a_device(arguments: argparse.Namespace) -> None:
    cases = [
        case._replace(batch=case.batch * arguments.batch, width=case.width * arguments.width)
        for case in on_device.CASES[arguments.device]
        if case.workload in arguments.workloads
    ]
    chosen = [x for x in on_device.contenders(arguments.device) if re.search(arguments.contenders, x.name)]
    on_device.run(cases, chosen, arguments.seconds / len(chosen), not arguments.warm)


def main() -> None:
    parts = {part.__name__: part for part in (steps, start, tiny, growth)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--device",
        choices=["cpu", *on_device.CASES],
        default="cpu",
        help="'torch' runs the GPU's benchmark at small sizes on CPU tensors",
    )
    parser.add_argument(
        "--parts", nargs="+", choices=parts, default=list(parts), help="of the CPU's benchmark"
    )
    parser.add_argument("--workloads", nargs="+", choices=(*workloads.NAMES, *workloads.DEVICE_NAMES))
    parser.add_argument("--contenders", default="", metavar="PATTERN", help="only those whose names match")
    parser.add_argument("--batch", type=float, default=1, help="multiplies the batch sizes")
    parser.add_argument("--width", type=float, default=1, help="multiplies the layers' widths")
    parser.add_argument("--seconds", type=float, default=15, help="how long the turns of one workload last")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="where to draw the CPU's step times")
    parser.add_argument("--avx2", action="store_true", help="hold every contender to AVX2")
    parser.add_argument(
        "--warm", action="store_true", help="let a device's contenders use their usual caches"
    )
    arguments = parser.parse_args()
    is_cpu = arguments.device == "cpu"
    names = workloads.NAMES if is_cpu else workloads.DEVICE_NAMES
    arguments.workloads = arguments.workloads or names
    if not set(arguments.workloads) <= set(names):
        parser.error(f"the workloads of --device {arguments.device} are {', '.join(names)}")
    known = [each.name for each in (CONTENDERS if is_cpu else on_device.contenders(arguments.device))]
    if not any(re.search(arguments.contenders, name) for name in known):
        parser.error(f"--contenders matches none of: {'; '.join(known)}")
    if arguments.avx2:
        os.environ.update(environment.AVX2)
    for part in map(parts.__getitem__, arguments.parts) if is_cpu else [on_a_device]:
        part(arguments)


if __name__ == "__main__":
    main()
