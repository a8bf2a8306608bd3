"""A forked worker, for users' functions: threads would share the GIL and the global generators.

Rows cross a socket as a line of JSON and the arrays' bytes. An exception doesn't cross: the reader computes that
row itself, and so gets the exception with its traceback. The child never calls MPI or a device, and leaves
without running exit handlers or finalizers, which are the parent's.
"""

import contextlib
import gc
import json
import os
import signal
import socket
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

Values = tuple[Any, ...]
Function = Callable[[int, Values], Values]
"""Of a row's place and its columns."""
Message = list[tuple[int, Values]]


def can_send(values: Values) -> bool:
    return not any(np.asarray(value).dtype.hasobject or np.asarray(value).dtype.names for value in values)


def _send(stream: Any, message: Message) -> None:
    rows = [(place, [np.asarray(value, order="C") for value in values]) for place, values in message]
    outline = [(place, [(_spelling(each.dtype), each.shape) for each in row]) for place, row in rows]
    stream.write(json.dumps(outline).encode() + b"\n")
    for _, row in rows:
        for array in row:
            stream.write(array.reshape(-1).view(np.uint8).data)
    stream.flush()


def _spelling(dtype: np.dtype) -> str:
    return dtype.name if dtype.isbuiltin == 2 else dtype.str  # bfloat16 and the like have only a name


def _receive(stream: Any) -> Message:
    if not (line := stream.readline()).endswith(b"\n"):
        raise EOFError
    message = [
        (place, tuple(np.empty(shape, dtype) for dtype, shape in row)) for place, row in json.loads(line)
    ]
    for _, row in message:
        for array in row:
            if stream.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
                raise EOFError
    return message


class Process:
    """A copy of this process that applies `function` to the rows that it is sent."""

    def __init__(self, function: Function, line: tuple[str, int]) -> None:
        ours, theirs = socket.socketpair()
        parent, self._line = os.getpid(), line
        _flush()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
            self._id = os.fork()
        if self._id == 0:
            _serve(function, theirs, parent)
        theirs.close()
        self._socket = ours
        self.close = weakref.finalize(self, _end, self._id, parent, ours)

    def __call__(self, rows: Message) -> Message:
        """The results, up to the first row that failed or can't be sent."""
        try:
            with self._socket.makefile("rwb") as stream:
                _send(stream, rows)
                return _receive(stream)
        except (EOFError, OSError):
            raise RuntimeError(
                f"{self._line[0]}:{self._line[1]}: a worker of this dataset died, by a crash or for lack of "
                "memory. With num_parallel_workers=1 the function runs in this process."
            ) from None


def _end(child: int, parent: int, connection: socket.socket) -> None:
    if os.getpid() == parent:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        connection.close()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _leave_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def _serve(function: Function, connection: socket.socket, parent: int) -> NoReturn:
    try:
        gc.freeze()
        # A signal to the whole group is the parent's to answer: it may want one more step and a checkpoint.
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=_leave_with, args=(parent,), daemon=True).start()
        stream = connection.makefile("rwb")
        while True:
            rows, results = _receive(stream), []
            with contextlib.suppress(Exception, SystemExit):
                for place, values in rows:
                    if not can_send(result := function(place, values)):
                        break
                    results.append((place, result))
            _flush()
            _send(stream, results)
    finally:
        os._exit(0)
