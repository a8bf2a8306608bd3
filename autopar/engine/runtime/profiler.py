"""The profiler behind `--profile`: times the calls of a job's first steps, into one file per rank."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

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


def runner(step: CompiledStep, name: str) -> StepRunner:
    """`step.run`, recorded if the job is profiled."""
    folder = os.environ.get(FOLDER_VARIABLE)
    return _recorder(step, name, Path(folder)) if folder else step.run


class _Recorder:
    count = 0

    def __init__(self, step: CompiledStep, name: str, folder: Path) -> None:
        self._step, self._name, self._file = step, name, folder / f"{LAUNCH.rank}.jsonl"
        self._number, self._left = _Recorder.count, STEPS_RECORDED
        _Recorder.count += 1
        self._predicted = step.report.step_seconds, step.report.comm_seconds

    def __call__(self, inputs: Sequence[DeviceArray]) -> list[DeviceArray]:
        executable = self._step.executable
        if not self._left or executable is None:
            return self._step.run(inputs)
        self._left -= 1
        with executable.timed() as timings:
            epoch, start = time.time(), time.perf_counter()
            outputs = self._step.run(inputs)
            whole = TraceEvent(self._name, [], False, epoch, time.perf_counter() - start)
        calls = [_span(timing, epoch - start) for timing in timings]
        with self._file.open("ab") as file:
            file.write(
                msgspec.json.encode(RecordedStep(LAUNCH.rank, self._number, whole, calls, *self._predicted))
                + b"\n"
            )
        return outputs


_recorder = functools.cache(_Recorder)


def _span(timing: Timing, shift: float) -> TraceEvent:
    return TraceEvent(timing.name, timing.origins, timing.communicates, timing.start + shift, timing.seconds)
