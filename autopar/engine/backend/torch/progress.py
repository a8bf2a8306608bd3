"""A report on stderr of how far a long compilation has come."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from ...distributed.launch import LAUNCH

QUIET_SECONDS = 5.0
_TERMINAL_SECONDS, _LOG_SECONDS = 1.0, 30.0
"""The intervals between reports. A terminal gets one line, which is rewritten."""

_reporting = threading.Lock()


@contextlib.contextmanager
def progress(activity: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of regions that are done. Only the outermost report is shown."""
    start, done, finished = time.monotonic(), [0], threading.Event()
    is_terminal = os.isatty(2)

    def show(state: str, end: str = "") -> None:
        line = f"autopar: {activity}: {state} {time.monotonic() - start:.0f} s"
        with contextlib.suppress(OSError):  # past the stream, whose lock the compiler's children may inherit
            os.write(2, (f"\r{line}\x1b[K{end}" if is_terminal else f"{line}\n").encode())

    def report() -> None:
        if finished.wait(QUIET_SECONDS):
            return
        while not finished.is_set():
            show(f"{done[0]} of {total} regions done after")
            finished.wait(_TERMINAL_SECONDS if is_terminal else _LOG_SECONDS)
        show("done in" if done[0] == total else "stopped after", "\n")

    thread = threading.Thread(target=report, name="autopar progress", daemon=True)
    is_shown = LAUNCH.rank == 0 and _reporting.acquire(blocking=False)
    if is_shown:
        thread.start()
    try:
        yield lambda count: done.__setitem__(0, count)
    finally:
        if is_shown:
            finished.set()
            thread.join()
            _reporting.release()
