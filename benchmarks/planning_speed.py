"""How long planning takes, stage by stage, and how near each plan is to its lower bound.

python -m benchmarks.planning_speed [NAME ...]
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

from autopar import Tensor, int32, nn
from autopar.cli.config import find_config, load_job
from autopar.cli.training.build import build
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.capture.state import peek
from autopar.engine.capture.tracing import capture
from autopar.engine.passes.simplify import simplify
from autopar.engine.planner.search.search import Search
from autopar.engine.sharding.cluster import Cluster, load_cluster
from autopar.engine.spmd.partition import partition
from autopar.engine.util.gc import collector_paused

from . import workloads
from .with_autopar import training_cell

CONFIGS = {"llama-7b": [], "gpt3-175b": ["train.accumulate=1", "train.batch=128"]}
"""With the settings that leave each one stage and one batch."""
COLUMNS = (
    "devices",
    "nodes",
    "capture",
    "simplify",
    "search",
    "again",
    "partition",
    "lower",
    "all",
    "mesh",
    "gap",
)


def case(name: str) -> tuple[nn.Cell, list[Tensor], Cluster, tuple[int, ...]]:
    if name in CONFIGS:
        job = load_job(find_config(name), CONFIGS[name])
        ids = Tensor(shape=(job.train.batch, job.model.context), dtype=int32)
        return build(job)[2], [ids, ids], load_cluster(job.parallel.cluster), (job.parallel.ranks,)
    workload = workloads.load(name)
    return training_cell(workload), [Tensor(workload.x), Tensor(workload.y)], Cluster(), (2, 4, 6, 8)


@collector_paused
def measure(step: nn.Cell, inputs: list[Tensor], cluster: Cluster, devices: int) -> list[object]:
    """`again` is a second solve, at the price at which the first plan's memory is worth its time.

    `all` is the sum of the other stages, which is what compiling takes where memory suffices.
    """
    seconds: list[float] = []

    def timed(function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    graph = timed(simplify, timed(capture, step, inputs, {}, [peek(each).type for each in inputs]).graph)
    search = Search(graph, devices, cluster)
    plan = timed(search.solve)
    timed(search.solve, plan.seconds / plan.held_bytes)
    timed(lower, timed(partition, plan, 0))
    mesh = "x".join(map(str, plan.mesh.shape))
    times = [f"{each:.2f}" for each in (*seconds, sum(seconds) - seconds[3])]
    return [devices, len(graph.nodes), *times, mesh, f"{plan.seconds / plan.lower_bound - 1:.2%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = (*workloads.NAMES, *CONFIGS)
    parser.add_argument("names", nargs="*", default=names, metavar="NAME", help=", ".join(names))
    chosen = parser.parse_args().names
    if unknown := set(chosen) - set(names):
        parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(names)}")
    print(*(f"{cell:>10}" for cell in ("", *COLUMNS)))
    for name in chosen:
        step, inputs, cluster, counts = case(name)
        for devices in counts:
            print(*(f"{cell:>10}" for cell in (name, *measure(step, inputs, cluster, devices))), flush=True)


if __name__ == "__main__":
    main()
