"""Profiling from inside a script. Each rank writes a trace of its compiled steps, as `--profile` does of all."""

import enum
import itertools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ._keys import warn_of_no_effect
from ._namespace import leave_out_names
from .engine.distributed.launch import LAUNCH
from .engine.runtime.profiler import STEPS_RECORDED, RecordedStep, Recording, chrome_trace, recordings
from .ops._settings import at_least

__all__ = [
    "AicoreMetrics", "ExportType", "HostSystem", "Profiler", "ProfilerActivity", "ProfilerLevel", "profile",
    "schedule", "tensorboard_trace_handler",
]  # fmt: skip

leave_out_names(__name__, "DynamicProfilerMonitor", "EnvProfiler", "mstx")

# Scripts choose among these. The trace is the same for all.
ProfilerActivity = enum.Enum("ProfilerActivity", "NPU GPU CPU")
ProfilerLevel = enum.Enum("ProfilerLevel", "LevelNone Level0 Level1 Level2")
ExportType = enum.Enum("ExportType", "Db Text")
HostSystem = enum.Enum("HostSystem", "CPU MEM DISK NETWORK OSRT")
AicoreMetrics = enum.Enum(
    "AicoreMetrics",
    "PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB ResourceConflictRatio L2Cache MemoryAccess "
    "AiCoreNone",
)

Folder = str | os.PathLike[str]


class _ExperimentalConfig:
    """Settings for Ascend's profiler, which change nothing here."""

    def __init__(self, *args: Any, **settings: Any) -> None: ...


@dataclass(kw_only=True)
class schedule:
    """After `skip_first` steps, `repeat` cycles, or with 0 endless ones: `wait + warmup` steps, then `active`
    recorded ones."""

    wait: int
    active: int
    warmup: int = 0
    repeat: int = 0
    skip_first: int = 0

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            at_least(name, count, int(name == "active"))

    def cycle_of(self, step: int) -> int | None:
        """The cycle that records this step, if one does."""
        cycle, place = divmod(step - self.skip_first, self.wait + self.warmup + self.active)
        return cycle if 0 <= cycle < (self.repeat or math.inf) and place >= self.wait + self.warmup else None


def tensorboard_trace_handler(
    dir_name: Folder | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[["profile"], None]:
    """For `on_trace_ready`: writes each trace to a new file, `rank_R.N.trace.json`, in a folder, by default "data"."""
    folder = Path(dir_name or "data").expanduser().absolute()

    def write(profiler: "profile") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        name = f"{worker_name}.rank_{LAUNCH.rank}" if worker_name else f"rank_{LAUNCH.rank}"
        paths = (folder / f"{name}.{number}.trace.json" for number in itertools.count())
        profiler.export_chrome_trace(next(path for path in paths if not path.exists()))

    return write


class profile:
    """A context manager, or `start` and `stop`. With a `schedule`, call `step` after each step. Without one, it
    records the first 50 steps of each graph. `on_trace_ready(self)` is called when a cycle or the whole ends."""

    def __init__(
        self,
        activities: Any = None,
        *,
        start_profile: bool = True,
        schedule: schedule | None = None,
        on_trace_ready: Callable[["profile"], Any] | None = None,
        **settings: Any,
    ) -> None:
        for name in (name for name, setting in settings.items() if setting):
            warn_of_no_effect(f"the profiler's '{name}'")
        self._schedule, self._on_ready = schedule, on_trace_ready or tensorboard_trace_handler()
        self._steps: list[RecordedStep] = []
        self._recording: Recording | None = None
        self._is_started, self.step_num = False, 0
        if start_profile:
            self.start()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: Any) -> None:
        self.stop()

    def _cycle(self) -> int | None:
        if not self._is_started:
            return None
        return self._schedule.cycle_of(self.step_num) if self._schedule else 0

    def _move(self, is_started: bool, step_num: int) -> None:
        before = self._cycle()
        self._is_started, self.step_num = is_started, step_num
        if before == self._cycle():
            return
        if self._recording:
            recordings.remove(self._recording)
            self._recording = None
            if self._steps:
                self._on_ready(self)
            elif not self._schedule:
                warn_of_no_effect("a profiler around no compiled step")
        if self._cycle() is not None:
            self._steps = []
            self._recording = Recording(self._steps.append, math.inf if self._schedule else STEPS_RECORDED)
            recordings.append(self._recording)

    def start(self) -> None:
        self._move(True, self.step_num)

    def step(self) -> None:
        self._move(self._is_started, self.step_num + 1)

    def stop(self) -> None:
        self._move(False, self.step_num)

    def export_chrome_trace(self, path: Folder) -> None:
        """Write the latest cycle's trace."""
        Path(path).write_bytes(chrome_trace(self._steps))


class Profiler(profile):
    """The older form of `profile`. `analyse` stops it, which writes the trace to `output_path`."""

    def __init__(self, *, output_path: Folder = "data", **settings: Any) -> None:
        super().__init__(**{"on_trace_ready": tensorboard_trace_handler(output_path), **settings})

    def analyse(self, *args: Any, **settings: Any) -> None:
        self.stop()
