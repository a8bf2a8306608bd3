"""The contenders, each in processes of its own that take a step when told to."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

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
"""By the number of cores."""


class Report(NamedTuple):
    loss: float
    seconds: float
    since_start: float
    peak_mib: float


def _start(workload: str, contender: Contender, folder: str) -> subprocess.Popen[bytes]:
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        **{f"{library}_NUM_THREADS": str(contender.threads) for library in ("OMP", "MKL", "OPENBLAS")},
        **({"GLIBC_TUNABLES": _TUNED_MALLOC} if contender.framework == "torch" else {}),
    }
    launcher = ["mpirun", "-n", contender.ranks] if contender.ranks > 1 else []
    command = [*launcher, sys.executable, "-m", "benchmarks.rank", workload, *contender[1:], folder]
    return subprocess.Popen(list(map(str, command)), env=environment, cwd=Path(__file__).parents[1])


@contextmanager
def running(workload: str, contender: Contender) -> Iterator[Callable[[], Report]]:
    """Gives a function that has the contender take one step, which lasts as long as its slowest rank's."""
    failure = f"{contender.name} ended early on {workload}: see its messages above"
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        listener = stack.enter_context(socket.create_server(f"{folder}/socket", family=socket.AF_UNIX))
        job = stack.enter_context(_start(workload, contender, folder))
        listener.settimeout(1)
        ranks = []
        while len(ranks) < contender.ranks:
            try:
                with listener.accept()[0] as connection:
                    ranks.append(stack.enter_context(connection.makefile("rw")))
            except TimeoutError:
                if job.poll() is not None:
                    sys.exit(failure)

        def step() -> Report:
            for rank in ranks:
                print("step", file=rank, flush=True)
            lines = [rank.readline() or sys.exit(failure) for rank in ranks]
            losses, seconds, since_start, peaks = np.loadtxt(lines, ndmin=2).T
            return Report(float(losses.mean()), seconds.max(), since_start.max(), peaks.sum())

        yield step
