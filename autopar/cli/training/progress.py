"""The progress display of `autopar train`. The ranks have no terminal, so it is read from their folder."""

import bisect
import math
import re
import statistics
import sys
import time
import unicodedata
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ..config import JobConfig, batch_shape
from .run_folder import Metrics, RunFolder

_SECONDS_BETWEEN_LINES = 5
_COMPILING = re.compile(r"autopar: (compiling .* \d+ s)\n")
"""A back end's report of its progress, in the ranks' log."""


def printable(text: str) -> str:
    """The text with its control characters escaped, so that it can't control a terminal."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character)[0] == "C" and character not in "\n\t"
        else character
        for character in text
    )


def encodable(text: str, encoding: str) -> str:
    return text.encode(encoding, "backslashreplace").decode(encoding)


def announce(text: str) -> None:
    """Print a line before there is a Display."""
    print(encodable(printable(text), sys.stdout.encoding), flush=True)


class Display:
    """A progress bar on a terminal, and an occasional line anywhere else."""

    def __init__(self, job: JobConfig, folder: RunFolder, done: int) -> None:
        """`done` steps were taken before this command."""
        self._job, self._folder, self._shown = job, folder, done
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
        self._task = self._bar.add_task("planning", total=job.train.steps, completed=done)
        self._unshown = [folder.device, folder.plan, folder.verified]
        self._seconds: list[float] = []
        self._last_line_at = -math.inf
        self._log_start = self._log_read = folder.log.stat().st_size

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(encodable(printable(text), self._console.encoding))

    def catch_up(self) -> None:
        history = self._folder.history()
        arrived = history[bisect.bisect(history, self._shown, key=lambda metrics: metrics.step) :]
        for file in [file for file in self._unshown if file.exists()]:
            report = file.read_text(encoding="utf-8")
            self._unshown.remove(file)
            if file is self._folder.device:
                self.say(report.rstrip())
                continue
            self.say("\n{}\n".format(report.partition("\n\n")[0]) if file is self._folder.plan else report)
            self._bar.update(self._task, description="compiling")
        self._show_compiling()
        self._shown = history[-1].step if history else 0  # a restart goes back to a checkpoint
        self._seconds = [metrics.step_seconds for metrics in history[-20:]]
        for metrics in arrived:
            if isinstance(metrics.eval_loss_before, float):
                self.say(f"Held-out loss before training: {metrics.eval_loss_before:.3f}")
            is_due = time.monotonic() - self._last_line_at > _SECONDS_BETWEEN_LINES
            if isinstance(metrics.eval_loss, float) or (is_due and not self._console.is_interactive):
                self._say_step(metrics)
        if arrived:
            self._bar.update(self._task, completed=arrived[-1].step, description=self._describe(arrived[-1]))
        self._bar.refresh()

    def messages(self) -> str:
        """What the ranks have logged during this command, and has not been shown."""
        logged = self._folder.log.read_bytes()[self._log_start :].decode(errors="replace")
        return printable(_COMPILING.sub("", logged))

    def _show_compiling(self) -> None:
        with self._folder.log.open("rb") as log:
            log.seek(self._log_read)
            lines, newline, _ = log.read().rpartition(b"\n")
        self._log_read += len(lines + newline)
        for report in _COMPILING.findall((lines + newline).decode(errors="replace")):
            if self._console.is_interactive:
                self._bar.update(self._task, description=printable(report))
            else:
                self.say(report)

    def _say_step(self, metrics: Metrics) -> None:
        steps = str(self._job.train.steps)
        held_out = f"  held-out {metrics.eval_loss:.3f}" if isinstance(metrics.eval_loss, float) else ""
        self.say(f"step {metrics.step:{len(steps)}}/{steps}  {self._describe(metrics)}{held_out}")
        self._last_line_at = time.monotonic()

    def _describe(self, metrics: Metrics) -> str:
        tokens = math.prod(batch_shape(self._job))
        rate = tokens / statistics.median(self._seconds)
        return f"loss {math.nan if metrics.loss is None else metrics.loss:.3f}  {rate:,.0f} tokens/s"
