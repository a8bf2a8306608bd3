"""Collectives on one host beside MPI's own, and a step between two hosts with and without buckets.

`python -m benchmarks.collectives`. The two hosts are namespaces, which takes root.
"""

import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from unittest import mock

import numpy as np

from autopar import communication, context
from autopar.cli.config import find_config, load_job
from autopar.cli.training.build import build
from autopar.engine.backend.cpu.collectives.mpi import bind_collective
from autopar.engine.backend.cpu.collectives.progress_thread import progress_thread
from autopar.engine.backend.cpu.collectives.shared_memory import shared_memory_of
from autopar.engine.distributed.world import join
from autopar.engine.ir.primitives.collective import AllReduce
from tests.hosts import two_hosts

_ROUNDS = 9


def compare(title: str, calls: Mapping[str, Callable[[], object]], repeats: int) -> None:
    """Print each one's median. They take turns, so that a slow spell of the machine touches all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            join().checked_barrier(1)
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            seconds[name].append((time.perf_counter() - start) / repeats)
    if communication.get_rank() == 0:
        medians = (f"{name} {1e6 * statistics.median(each):,.1f} µs" for name, each in seconds.items())
        print(f"{title}: {', '.join(medians)}")


def on_one_host() -> None:
    world = join()
    shared_memory_of(world.ranks)  # as a step's first collective would
    compare("agreement", {"autopar": functools.partial(world.checked_barrier, 1)}, 1000)
    for size in (256, 64 << 10, 4 << 20):
        sent, received = np.ones((2, size // 4), np.float32)
        calls = {
            "autopar": bind_collective(AllReduce(world.ranks, world.rank), [sent], [received]),
            "MPI": functools.partial(world.everyone.Allreduce, sent, received),
        }
        compare(f"all-reduce of {size:,} bytes", calls, min(1000, (32 << 20) // size))


def between_hosts(link: str) -> None:
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel", strategy="data_parallel", full_batch=True
    )
    job = load_job(find_config("gpt-tiny"))
    batch = np.random.default_rng(0).integers(256, size=(2, job.train.batch, job.model.context))
    with mock.patch("autopar.engine.backend.cpu.backend._SPANS_HOSTS", False):
        (one_by_one := functools.partial(build(job)[2], *batch))()
    step = functools.partial(build(job)[2], *batch)
    for _ in range(4):  # until it has chosen whether to overlap
        step()
    title = f"a step at {link}, which {'overlaps' if progress_thread().overlaps else 'awaits each bucket'}"

    def in_buckets(overlaps: bool) -> None:
        progress_thread().overlaps = overlaps
        step()

    calls = {
        "buckets": functools.partial(in_buckets, False),
        "overlapped": functools.partial(in_buckets, True),
    }
    compare(title, {"one by one": one_by_one, **calls}, 2)


def main() -> None:
    run = [sys.executable, "-m", "autopar", "run", "-n", "2"]
    subprocess.run([*run, "-m", __spec__.name, "one host"], check=True)
    for megabits in (200, 1000, None):
        with two_hosts(megabits) as hosts:
            link = f"{megabits} Mbit/s" if megabits else "no limit"
            command = [*hosts.enter(0), *run, "--hosts", ",".join(hosts.names), "-m", __spec__.name, link]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            main()
        case ["one host"]:
            on_one_host()
        case [link]:
            between_hosts(link)
