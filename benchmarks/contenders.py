"""The contenders, each in processes of its own that take a step when told to."""

import json
import os
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from . import environment
from .jobs import serving
from .workloads import FIRST_LOSSES, Case


class Contender(NamedTuple):
    name: str
    framework: str
    method: str = ""
    ranks: int = 1
    threads: int = 1
    tunes_malloc: bool = False
    device: str = "cpu"
    """As in AUTOPAR_BACKEND. With "torch", everyone runs on the CPU what they would on a GPU."""

    @property
    def cores(self) -> int:
        return self.ranks * self.threads

    @property
    def variables(self) -> dict[str, str]:
        if self.framework not in ("torch", "jax"):
            return {"AUTOPAR_BACKEND": self.device} | (
                environment.for_peer() if self.device == "torch" else {}
            )
        if self.device == "gpu":
            return {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}
        return {"JAX_PLATFORMS": "cpu"} | environment.for_peer(self.tunes_malloc)


AUTOPAR = Contender("autopar", "autopar")
TWO_RANKS = AUTOPAR._replace(name="autopar, 2 ranks", ranks=2)
EAGER = Contender("PyTorch eager", "torch", tunes_malloc=True)
JAX = Contender("JAX", "jax", tunes_malloc=True)
DDP = Contender("DDP", "torch", "ddp", ranks=2, tunes_malloc=True)
PLAIN_DDP = DDP._replace(name="DDP, plain malloc", tunes_malloc=False)
PEAK = Contender("multiply-adds alone", "peak")

COMPILED = EAGER._replace(name="torch.compile", method="compile")

_ONE_CORE = [AUTOPAR, EAGER, COMPILED, JAX]
CONTENDERS = [
    *_ONE_CORE,
    TWO_RANKS,
    *(each._replace(name=f"{each.name}, 2 threads", threads=2) for each in _ONE_CORE),
    DDP,
    PLAIN_DDP,
    DDP._replace(name="FSDP2", method="fsdp"),
    DDP._replace(name="tensor parallel", method="tensor"),
]


class Report(NamedTuple):
    loss: float
    seconds: float
    peak_mib: float
    examples: int
    """The tokens or images of a step, if it classifies them."""
    age: float
    """The seconds since the framework's import began."""


@contextmanager
def running(
    case: Case, contender: Contender, variables: Mapping[str, str] = {}
) -> Iterator[Callable[..., Report]]:
    """Gives a function that has the contender take steps, each of which lasts as long as its slowest rank's."""
    arguments = ["benchmarks.rank", json.dumps(case), json.dumps(contender)]
    with serving(arguments, contender.ranks, contender.threads, {**contender.variables, **variables}) as ask:

        def steps(count: int = 1) -> Report:
            losses, seconds, peaks, examples, ages = np.transpose(ask("steps", count))
            return Report(float(losses.mean()), seconds.max(), peaks.sum(), examples[0], ages.max())

        yield steps


def require_equal_losses(case: Case, first_losses: Mapping[Contender, Sequence[float]]) -> None:
    """Exits unless everyone's first losses are the recorded ones or, where none are, the first contender's."""
    from autopar.engine.backend.cpu.codegen import host  # which the peers' processes must not load

    expected: Sequence[float] | None = (
        FIRST_LOSSES.get(case.workload) if case == Case(case.workload) else None
    )
    for contender, losses in first_losses.items():
        expected = expected or losses
        margin = 2e-2 if case.is_mixed else 5e-5
        if case.workload == "cnn" and contender.method in ("ddp", "fsdp"):
            margin = 5e-3  # on CPUs, these can only normalize by each rank's own statistics
        # Without AVX-512, PyTorch computes in float32, and sees updates that bfloat16 weights round away.
        is_float32 = contender.framework == "torch" and contender.device == "cpu" and host().vector_bytes < 64
        count = 1 if case.is_mixed and is_float32 else len(losses)
        if not np.allclose(losses[:count], expected[:count], rtol=0, atol=margin):
            sys.exit(f"{case} in {contender.name} starts with the losses {losses}, not {expected}")


def compare(
    case: Case, contenders: Sequence[Contender], duration: float, count: int = 1
) -> dict[Contender, Report]:
    """The median of each one's steps, timed `count` at a time.

    All stay alive and take short turns, since a machine's speed drifts from second to second. The order is
    shuffled, so that none always follows the same other.
    """
    with ExitStack() as stack:

        def started(contender: Contender) -> tuple[Callable[..., Report], list[float]]:
            steps = stack.enter_context(running(case, contender))
            return steps, [steps().loss for _ in range(3)]

        with ThreadPoolExecutor(os.cpu_count()) as pool:  # importing and compiling take longer than the turns
            mixed = random.Random(0).sample(contenders, len(contenders))
            starts = dict(zip(mixed, pool.map(started, mixed), strict=True))
        players = {each: starts[each][0] for each in contenders}
        require_equal_losses(case, {each: starts[each][1] for each in contenders if each != PEAK})
        timed: dict[Contender, list[Report]] = {contender: [] for contender in contenders}
        end, order = time.monotonic() + duration, random.Random(0)
        while not timed[contenders[0]] or time.monotonic() < end:
            for contender, steps in order.sample(list(players.items()), len(players)):
                timed[contender] += [steps(count) for _ in range(3)][1:]  # the first refills the caches
    return {
        contender: reports[-1]._replace(seconds=np.median([report.seconds for report in reports]))
        for contender, reports in timed.items()
    }
