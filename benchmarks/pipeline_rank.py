"""One rank of `benchmarks.pipeline`: `ddp FOLDER`, or `CLUSTER MICRO_BATCHES FOLDER` for autopar."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from . import jobs, workloads
from .contenders import DDP

Training = tuple[Callable[[], float], Callable[[], tuple[str, float]]]
"""What takes a step, and what gives the plan in words with its predicted seconds."""


def with_ddp(folder: Path) -> Training:
    from .with_torch import make_step

    step = make_step(workloads.load("gpt"), DDP, folder)
    return lambda: float(step()), lambda: ("data parallel", 0.0)


def with_autopar(cluster: str, micro_batches: str) -> Training:
    from autopar import Tensor, context
    from autopar.common.api import compile_only

    from .with_autopar import share_between, training_cell

    share_between(2, cluster=cluster)
    context.set_auto_parallel_context(grad_accumulation_step=int(micro_batches))
    workload = workloads.load("gpt")
    cell, batch = training_cell(workload), [Tensor(workload.x), Tensor(workload.y)]

    def plan() -> tuple[str, float]:
        step, _ = compile_only(cell, batch)
        return (
            step.report.mesh_text() if step.plan.stage_count > 1 else "no pipeline",
            step.report.step_seconds,
        )

    return lambda: float(cell(*batch)), plan


def main(*arguments: str) -> None:
    folder = Path(arguments[-1])
    train, described = with_ddp(folder) if arguments[0] == "ddp" else with_autopar(*arguments[:-1])

    def step() -> tuple[float, float]:
        start = time.perf_counter()
        return train(), time.perf_counter() - start

    def plan() -> tuple[str, float]:
        return described()

    jobs.serve(folder, step, plan)


if __name__ == "__main__":
    main(*sys.argv[1:])
