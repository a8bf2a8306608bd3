"""Runs `autopar` as a user would, with the virtual environment left off PATH, or in this process."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from autopar.cli import main

ROOT = Path(__file__).parents[2]


def start(*args, env=None, **options):
    environment = {**os.environ, "PATH": os.defpath, "PYTHONPATH": str(ROOT), **(env or {})}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-m", "autopar", *map(str, args)]
    return subprocess.Popen(command, env=environment, text=True, preexec_fn=_heed_ctrl_c, **pipes | options)


def _heed_ctrl_c():
    """A shell script that starts pytest with `&` has it ignore SIGINT, and the command would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def finish(process, status=0):
    """The command's output and error text, once it has ended with this status."""
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, f"status {process.returncode}\n{out}\n{err}"
    return out, err


def autopar(*args, status=0, **options):
    return finish(start(*args, **options), status)


def command(*args, status=0, env=None, cwd="."):
    """As `autopar`, but only the ranks are new processes, which saves seconds of imports."""
    with (
        mock.patch.dict(os.environ, {"PYTHONPATH": str(ROOT), **(env or {})}),
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as out,
        contextlib.redirect_stderr(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as err,
    ):
        try:
            ended = main(list(map(str, args)))
        except SystemExit as exit:  # of argparse
            ended = exit.code
    out, err = (stream.buffer.getvalue().decode() for stream in (out, err))
    assert ended == status, f"status {ended}\n{out}\n{err}"
    return out, err


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)


def processes_naming(path):
    """The command lines of the live processes that have this path among their arguments."""
    lines = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            lines.append(file.read_bytes())
        except OSError:  # it has just ended
            continue
    return [line for line in lines if os.fsencode(path) in line]
