"""The launcher: starts a Python program on several ranks, restarts it, and lets no rank outlive the command."""

import argparse
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from ...engine.distributed.launch import why_not_one_job
from ..errors import CommandError
from .hosts import Hosts
from .mpiexec import launcher_for
from .rank_entry import die_with_parent

MAX_RANKS = 4096
EXIT_FATAL = 3
"""The exit status of a failure that a restart would not fix."""

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PER_TASK = ("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK")


def rank_count(text: str) -> int:
    """The type of a `-n` flag."""
    if not text.isdecimal() or not 1 <= int(text) <= MAX_RANKS:
        raise argparse.ArgumentTypeError(f"should be a number from 1 to {MAX_RANKS}, but got {text!r}")
    return int(text)


def add_restart_argument(parser: argparse.ArgumentParser) -> None:
    def count(text: str) -> int:
        if not text.isdecimal():
            raise argparse.ArgumentTypeError(f"should be 0 or a larger whole number, but got {text!r}")
        return int(text)

    parser.add_argument(
        "--max-restarts",
        type=count,
        default=0,
        metavar="N",
        help="start a job that fails again, up to N times",
    )


def command_for(ranks: int, python_args: Sequence[str], hosts: Hosts | None = None) -> list[str]:
    """The command that runs Python with these arguments on each rank. One rank here needs no MPI."""
    if reason := why_not_one_job(os.environ):
        raise CommandError(reason)
    if ranks == 1 and not hosts:
        return [sys.executable, *python_args]
    if ranks > MAX_RANKS:
        raise CommandError(f"a job may have at most {MAX_RANKS} ranks, but this one has {ranks}")
    entry = [sys.executable, "-I", "-S", str(Path(__file__).with_name("rank_entry.py"))]
    return [*launcher_for(ranks, hosts or {}), *entry, *(f"+{argument}" for argument in python_args)]


def _environment() -> dict[str, str]:
    """The job's variables. Under Slurm, mpiexec starts one task on each host, which needs all its ranks' cores."""
    if "SLURM_JOB_ID" not in os.environ:
        return dict(os.environ)
    kept = {name: value for name, value in os.environ.items() if name not in _PER_TASK}
    return kept | {"SLURM_CPU_BIND": "none"}


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Ranks:
    """A running job, as a context manager. A stop signal is forwarded to it, and a second one kills it."""

    def __init__(
        self,
        command: Sequence[str],
        saves_on_stop: bool = False,
        restarts: int = 0,
        say: Callable[[str], None] = _say,
        **popen_options: Any,
    ) -> None:
        """A job that `saves_on_stop` is sent SIGUSR1, since after SIGTERM Open MPI would give it no time to save."""
        self.stopped_by: int | None = None
        self._saves_on_stop, self._restarts, self._restarted, self._say = saves_on_stop, restarts, 0, say
        popen_options.setdefault("env", _environment())
        # In a session of its own, the job gets Ctrl-C only once: from us.
        self._start = functools.partial(
            subprocess.Popen, command, start_new_session=True, preexec_fn=die_with_parent, **popen_options
        )
        self._process = self._start()

    def __enter__(self) -> Self:
        numbers = [*_STOP_SIGNALS, *([signal.SIGUSR1] if self._saves_on_stop else [])]
        handled = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # nohup
        self._handlers = {number: signal.signal(number, self._stop) for number in handled}
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()  # the ranks end with their launcher
        self._process.wait()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _stop(self, number: int, frame: object) -> None:
        forwarded = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
        self._process.send_signal(
            signal.SIGKILL if self.stopped_by else signal.SIGUSR1 if self._saves_on_stop else forwarded
        )
        self.stopped_by = self.stopped_by or number

    def wait(self, seconds: float | None = None) -> int | None:
        """The job's exit status as a shell would give it, or None if it still runs after `seconds`."""
        while True:
            try:
                status = self._process.wait(seconds)
            except subprocess.TimeoutExpired:
                return None
            if self.stopped_by:
                return 128 + self.stopped_by
            status = status if status >= 0 else 128 - status
            if status in (0, EXIT_FATAL) or self._restarted == self._restarts:
                return status
            self._restarted += 1
            self._say(f"The job failed with status {status}. Restart {self._restarted} of {self._restarts}.")
            self._process = self._start()
            if self.stopped_by:  # just now, and the signal went to the job that had ended
                self._process.kill()
