"""The profiler behind `--profile` and `autopar.profiler`: times the calls of steps, and writes a trace of them."""

import functools
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from ..backend.base import DeviceArray, Timing
from ..distributed.launch import LAUNCH
from .compiled_step import CompiledStep

FOLDER_VARIABLE = "AUTOPAR_PROFILE_FOLDER"
STEPS_RECORDED = 50
"""The number of steps recorded for each program."""

StepRunner = Callable[[Sequence[DeviceArray]], list[DeviceArray]]


class TraceEvent(msgspec.Struct, array_like=True):
    name: str
    origins: list[str]
    communicates: bool
    start: float
    """Seconds since the epoch, so that ranks' times are comparable."""
    seconds: float


class RecordedStep(msgspec.Struct):
    rank: int
    program: int
    """The program's index on its rank, in order of first run."""
    whole: TraceEvent
    calls: list[TraceEvent]
    predicted_seconds: float
    predicted_comm_seconds: float


@dataclass(eq=False)
class Recording:
    """Hands the first `limit` steps of each program to `sink`."""

    sink: Callable[[RecordedStep], None]
    limit: float = STEPS_RECORDED
    counts: Counter[int] = field(default_factory=Counter)


recordings: list[Recording] = []
"""Those that the script has started."""

_programs: WeakKeyDictionary[CompiledStep, int] = WeakKeyDictionary()
_numbers = itertools.count()


@functools.cache
def _into_folder(folder: str) -> Recording:
    def append(step: RecordedStep) -> None:
        with Path(folder, f"{LAUNCH.rank}.jsonl").open("ab") as file:
            file.write(msgspec.json.encode(step) + b"\n")

    return Recording(append)


def runner(step: CompiledStep, name: str) -> StepRunner:
    """`step.run`, which is timed whenever a recording wants it."""
    folder = os.environ.get(FOLDER_VARIABLE)
    of_job = [_into_folder(folder)] if folder else []
    if step not in _programs:
        _programs[step] = next(_numbers)
    program = _programs[step]

    def run(inputs: Sequence[DeviceArray]) -> list[DeviceArray]:
        wanting = (of_job or recordings) and [
            each for each in of_job + recordings if each.counts[program] < each.limit
        ]
        if not wanting or step.executable is None:
            return step.run(inputs)
        with step.executable.timed() as timings:
            epoch, start = time.time(), time.perf_counter()
            outputs = step.run(inputs)
            whole = TraceEvent(name, [], False, epoch, time.perf_counter() - start)
        calls = [_span(timing, epoch - start) for timing in timings]
        recorded = RecordedStep(
            LAUNCH.rank, program, whole, calls, step.report.step_seconds, step.report.comm_seconds
        )
        for recording in wanting:
            recording.counts[program] += 1
            recording.sink(recorded)
        return outputs

    return run


def chrome_trace(steps: Sequence[RecordedStep]) -> bytes:
    return msgspec.json.encode({"traceEvents": list(_events(steps)), "displayTimeUnit": "ms"})


def _events(steps: Sequence[RecordedStep]) -> Iterator[dict[str, Any]]:
    first = min((step.whole.start for step in steps), default=0)
    for rank in sorted({step.rank for step in steps}):
        yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
    for step in steps:
        for span in (step.whole, *step.calls):
            yield {
                "ph": "X",
                "name": span.name,
                "cat": "step" if span is step.whole else "collective" if span.communicates else "kernel",
                "pid": step.rank,
                "tid": 0,
                "ts": 1e6 * (span.start - first),
                "dur": 1e6 * span.seconds,
                "args": {"from": span.origins},
            }


def _span(timing: Timing, shift: float) -> TraceEvent:
    return TraceEvent(timing.name, timing.origins, timing.communicates, timing.start + shift, timing.seconds)
