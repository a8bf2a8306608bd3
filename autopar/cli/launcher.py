"""Starting a Python program on several ranks, and seeing that none of them outlives the command."""

import argparse
import ctypes
import importlib.metadata
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from .errors import CommandError

MAX_RANKS = 4096

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1


def rank_count(text: str) -> int:
    """The type of a `-n` flag."""
    if not text.isdecimal() or not 1 <= int(text) <= MAX_RANKS:
        raise argparse.ArgumentTypeError(f"should be a number from 1 to {MAX_RANKS}, but got {text!r}")
    return int(text)


def find_mpiexec() -> str:
    """The launcher of the `mpich` wheel, whose library mpi4py loads; without that wheel, the site's."""
    for wheel in importlib.metadata.distributions(name="mpich"):
        for file in wheel.files or ():
            if file.name == "mpiexec":
                return str(Path(file.locate()).resolve())
    if found := shutil.which("mpiexec"):
        return found
    raise CommandError("there is no MPI here. Run `pip install mpich`, or put your site's mpiexec on PATH.")


def command_for(ranks: int, python_args: Sequence[str]) -> list[str]:
    """The command that runs Python with these arguments on each rank. One rank needs no MPI."""
    if ranks == 1:
        return [sys.executable, *python_args]
    entry = [sys.executable, "-I", "-S", str(Path(__file__).with_name("rank_entry.py"))]
    return [find_mpiexec(), "-n", str(ranks), *entry, *(f"+{argument}" for argument in python_args)]


class Ranks:
    """A running job, as a context manager. A signal to stop is passed on to it, and a second one kills it."""

    def __init__(self, command: Sequence[str], **popen_options: Any) -> None:
        self.stopped_by: int | None = None
        # In a session of its own, the job hears of Ctrl-C once: from us.
        self._process = subprocess.Popen(
            command, start_new_session=True, preexec_fn=_die_with_parent, **popen_options
        )

    def __enter__(self) -> Self:
        heeded = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # nohup
        self._handlers = {number: signal.signal(number, self._stop) for number in heeded}
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()  # the ranks end with their launcher
        self._process.wait()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _stop(self, number: int, frame: object) -> None:
        passed_on = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
        self._process.send_signal(signal.SIGKILL if self.stopped_by else passed_on)
        self.stopped_by = self.stopped_by or number

    def wait(self, seconds: float | None = None) -> int | None:
        """The job's exit status as a shell would give it, or None if it still runs after `seconds`."""
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        if self.stopped_by:
            return 128 + self.stopped_by
        return status if status >= 0 else 128 - status


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
