"""Times the PyTorch back end beside its peers: `python -m benchmarks --device gpu`, or `torch` without one.

The contenders run one after another, so that each has the device to itself.
"""

import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .contenders import AUTOPAR, COMPILED, EAGER, JAX, Contender, require_equal_losses, running
from .tables import print_table
from .workloads import Case

CASES = {
    "gpu": [Case("llama-0.5b"), Case("llama-small"), Case("resnet-50")],
    # The same code at sizes for a core. Compiling through C++ takes minutes for more layers. PyTorch has no
    # float32 result of 16-bit operands there, so autopar's weight gradients cost what float32 matmuls do.
    "torch": [
        Case("llama-0.5b", batch=1 / 4, width=1 / 4, depth=1 / 8, length=1 / 8),
        Case("llama-small", batch=1 / 4, depth=1 / 2),
        Case("resnet-50", batch=1 / 8, width=1 / 2, depth=1 / 6, length=1 / 2),
    ],
}

_GRAPHS = COMPILED._replace(name="torch.compile, CUDA graphs", method="graphs")
_CACHES = ("AUTOPAR_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
_WARM_UP = 5
"""The steps in which kernels are tuned and CUDA graphs recorded. The losses of the first three are compared."""
_ROUNDS = 5


class Result(NamedTuple):
    losses: list[float]
    seconds: float
    rate: float
    """Tokens or images a second."""
    peak_mib: float
    first_seconds: float
    """From importing the framework to the first loss."""


def contenders(device: str) -> list[Contender]:
    """On a CPU there is nothing to record, and "CUDA graphs" only shows that its code runs."""
    threads = (os.cpu_count() or 1) if device == "gpu" else 1
    return [
        each._replace(device=device, threads=threads) for each in (AUTOPAR, EAGER, COMPILED, _GRAPHS, JAX)
    ]


def measure(case: Case, contender: Contender, duration: float, is_cold: bool = True) -> Result:
    """The median of a few rounds of steps, which last `duration` in all. `is_cold` gives it empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: os.path.join(folder, name) for name in _CACHES} if is_cold else {}
        with running(case, contender, caches) as steps:
            first = [steps() for _ in range(_WARM_UP)]
            count = max(1, round(duration / _ROUNDS / first[-1].seconds))
            rounds = [steps(count) for _ in range(_ROUNDS)]
    seconds, last = float(np.median([each.seconds for each in rounds])), rounds[-1]
    return Result(
        [each.loss for each in first[:3]], seconds, last.examples / seconds, last.peak_mib, first[0].age
    )


def report(case: Case, results: Mapping[Contender, Result]) -> None:
    unit = "images/s" if case.workload.startswith("resnet") else "tokens/s"
    rows = [[case.workload, "step ms", unit, "peak MiB", "s to the first loss", "first losses"]]
    for each, (losses, seconds, rate, peak, first) in results.items():
        cells = f"{1e3 * seconds:.2f}", f"{rate:.0f}", f"{peak:.0f}", f"{first:.1f}"
        rows.append([each.name, *cells, " ".join(f"{loss:.3f}" for loss in losses)])
    print_table(rows)
    own = next((result for each, result in results.items() if each.framework == "autopar"), None)
    peers = {each.name: result for each, result in results.items() if each.framework != "autopar"}
    if own and peers:
        name = min(peers, key=lambda name: peers[name].seconds)
        speed, memory = peers[name].seconds / own.seconds, own.peak_mib / peers[name].peak_mib
        print(
            f"autopar has {speed:.2f} times the speed of {name}, in {memory:.0%} of its memory.\n", flush=True
        )


def run(cases: Sequence[Case], chosen: Sequence[Contender], duration: float, is_cold: bool) -> None:
    """Unequal losses end it only after all the tables, which take long to get."""
    found = {}
    for case in cases:
        found[case] = {each: measure(case, each, duration, is_cold) for each in chosen}
        report(case, found[case])
    for case, results in found.items():
        require_equal_losses(case, {each: result.losses for each, result in results.items()})
