"""What `autopar train` shows while the ranks work. They have no terminal, so it is read from their folder."""

import collections
import math
import statistics
import time
import unicodedata
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from .job import Job
from .run_folder import Metrics, RunFolder

_SECONDS_BETWEEN_LINES = 5


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that it can't steer a terminal."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character)[0] == "C" and character not in "\n\t"
        else character
        for character in text
    )


class Display:
    """A bar on a terminal, and a line now and then anywhere else."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self._job, self._folder = job, folder
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            console=self._console,
            auto_refresh=False,
            transient=True,
        )
        self._task = self._bar.add_task("planning", total=job.train.steps)
        self._recent: collections.deque[Metrics] = collections.deque(maxlen=20)
        self._has_shown_plan = False
        self._last_line_at = -math.inf

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    @property
    def latest(self) -> Metrics | None:
        return self._recent[-1] if self._recent else None

    def say(self, text: str) -> None:
        encoding = self._console.encoding
        self._console.print(printable(text).encode(encoding, "backslashreplace").decode(encoding))

    def catch_up(self) -> None:
        arrived = self._folder.new_metrics()
        if not self._has_shown_plan and self._folder.plan.exists():
            summary, _, _ = self._folder.plan.read_text(encoding="utf-8").partition("\n\n")
            self.say(f"\n{summary}\n")
            self._has_shown_plan = True
            self._bar.update(self._task, description="compiling")
        for metrics in arrived:
            self._recent.append(metrics)
            is_due = time.monotonic() - self._last_line_at > _SECONDS_BETWEEN_LINES
            if isinstance(metrics.eval_loss, float) or (is_due and not self._console.is_interactive):
                self._say_step(metrics)
        if arrived:
            self._bar.update(self._task, completed=arrived[-1].step, description=self._describe(arrived[-1]))
        self._bar.refresh()

    def _say_step(self, metrics: Metrics) -> None:
        steps = str(self._job.train.steps)
        held_out = f"  held-out {metrics.eval_loss:.3f}" if isinstance(metrics.eval_loss, float) else ""
        self.say(f"step {metrics.step:{len(steps)}}/{steps}  {self._describe(metrics)}{held_out}")
        self._last_line_at = time.monotonic()

    def _describe(self, metrics: Metrics) -> str:
        tokens = self._job.train.batch * self._job.model.context
        rate = tokens / statistics.median(recent.step_seconds for recent in self._recent)
        return f"loss {math.nan if metrics.loss is None else metrics.loss:.3f}  {rate:,.0f} tokens/s"
