"""Watcher processes, for the time in which MPI loads: that holds the GIL, so no thread of the rank can watch.

A watcher is a fresh interpreter, since a fork isn't safe once CUDA or BLAS has threads. To start in
milliseconds it imports this folder's parent as a top-level package, so what it runs must import nothing
from outside `engine/distributed` but the standard library.
"""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_ENGINE = str(Path(__file__).parents[2])


@contextlib.contextmanager
def watcher(main: Callable[..., None], *arguments: float | None, **popen_options: Any) -> Iterator[None]:
    """Run `main(*arguments)` in another process, which is killed when the block ends."""
    module = main.__module__.partition(".engine.")[2]
    code = (
        f"import sys; sys.path.append({_ENGINE!r}); from math import inf; "
        f"from {module} import {main.__name__} as main; main(*{arguments!r})"
    )
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, **popen_options}
    with subprocess.Popen([sys.executable, "-I", "-S", "-B", "-c", code], **options) as process:
        try:
            yield
        finally:
            process.kill()
