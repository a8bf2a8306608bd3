"""Copies of loaded files, which keep what was loaded safe from whatever happens to the originals."""

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..engine.distributed.launch import LAUNCH

_SHARED_BYTES = 16 << 20
"""From this size on, the ranks of a host use one copy."""
_TIMESTAMP_SECONDS = 2.0
"""The coarsest resolution of a file system's timestamps."""


@contextlib.contextmanager
def private_copy(path: str | os.PathLike[str]) -> Iterator[tuple[BinaryIO, Path | None]]:
    """An open copy of the file on the disk. If it has a name, the caller removes that when done with the values."""
    with open(path, "rb") as original, contextlib.ExitStack() as stack:
        before, scratch, name = os.fstat(original.fileno()), _scratch_folder(), None
        try:
            name = _shared_name(scratch, before)
            with contextlib.ExitStack() as failure:
                if name:
                    copy = stack.enter_context(name.open("a+b"))
                    failure.callback(name.unlink, missing_ok=True)
                    fcntl.flock(copy, fcntl.LOCK_EX)  # the first rank to come fills it
                else:
                    copy = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
                if os.fstat(copy.fileno()).st_size != before.st_size:
                    copy.truncate(0)
                    shutil.copyfileobj(original, copy)
                    copy.flush()
                if _contents_id(os.fstat(original.fileno())) != _contents_id(before):
                    raise ValueError(f"{path} was written to while it was being loaded. Load it again.")
                if name:
                    fcntl.flock(copy, fcntl.LOCK_UN)
                failure.pop_all()
        except OSError as error:
            reason = f"{error.strerror}: loading keeps a copy in {scratch}. Set TMPDIR to a folder with room"
            raise OSError(error.errno, reason, os.fspath(path)) from None
        yield copy, name


def _scratch_folder() -> Path:
    """By default /var/tmp, since /tmp is often in memory."""
    has_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return Path("/var/tmp" if has_disk else tempfile.gettempdir())


def _contents_id(facts: os.stat_result) -> str:
    return f"{facts.st_dev}-{facts.st_ino}-{facts.st_size}-{facts.st_mtime_ns}"


def _shared_name(scratch: Path, facts: os.stat_result) -> Path | None:
    """The name under which the ranks that one process started share a copy, if they should."""
    if LAUNCH.on_this_host == 1 or facts.st_size < _SHARED_BYTES:
        return None
    folder = scratch / f"autopar-loaded-{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)
    if (own := folder.lstat()).st_uid != os.getuid() or own.st_mode & 0o077 or not stat.S_ISDIR(own.st_mode):
        return None
    for other in folder.iterdir():  # those that killed jobs left
        if not Path("/proc", other.name.partition("-")[0]).exists():
            other.unlink(missing_ok=True)
    # After this wait, any further write changes the timestamps, and so the name.
    time.sleep(min(max(facts.st_ctime + _TIMESTAMP_SECONDS - time.time(), 0), _TIMESTAMP_SECONDS))
    return folder / f"{os.getppid()}-{_contents_id(facts)}-{facts.st_ctime_ns}"
