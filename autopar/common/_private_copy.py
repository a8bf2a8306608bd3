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
            if name := _shared_name(scratch, before):
                copy = stack.enter_context(name.open("a+b"))
                _fill_once(copy, name, original, before.st_size)
            else:
                copy = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
                shutil.copyfileobj(original, copy)
                copy.flush()
        except OSError as error:
            reason = f"{error.strerror}: loading keeps a copy in {scratch}. Set TMPDIR to a folder with room"
            raise OSError(error.errno, reason, os.fspath(path)) from None
        if _contents_id(os.fstat(original.fileno())) != _contents_id(before):
            raise ValueError(f"{path} was written to while it was being loaded. Load it again.")
        yield copy, name


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _fill_once(copy: BinaryIO, name: Path, original: BinaryIO, size: int) -> None:
    """The first rank to come fills it. Each is left with a shared lock, which lasts as long as its mapping."""
    while not _has_lock(copy):
        fcntl.flock(copy, fcntl.LOCK_SH)
        if _size(copy) == size:
            return
        fcntl.flock(copy, fcntl.LOCK_UN)  # the rank that began it has failed
    try:
        if _size(copy) != size:
            copy.truncate(0)
            shutil.copyfileobj(original, copy)
            copy.flush()
    except BaseException:
        name.unlink(missing_ok=True)
        raise
    fcntl.flock(copy, fcntl.LOCK_SH)


def _has_lock(file: BinaryIO) -> bool:
    """Take the exclusive lock, if nobody uses the file."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _scratch_folder() -> Path:
    """By default /var/tmp, since /tmp is often in memory."""
    has_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return Path("/var/tmp" if has_disk else tempfile.gettempdir())


def _contents_id(facts: os.stat_result) -> str:
    return f"{facts.st_dev}-{facts.st_ino}-{facts.st_size}-{facts.st_mtime_ns}"


def _shared_name(scratch: Path, facts: os.stat_result) -> Path | None:
    """The name under which the ranks of this host share a copy, if they should."""
    if LAUNCH.on_this_host == 1 or facts.st_size < _SHARED_BYTES:
        return None
    folder = scratch / f"autopar-loaded-{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)
    if (own := folder.lstat()).st_uid != os.getuid() or own.st_mode & 0o077 or not stat.S_ISDIR(own.st_mode):
        return None
    for other in folder.iterdir():  # those that killed jobs left
        with contextlib.suppress(FileNotFoundError), other.open("r+b") as file:
            if _size(file) and _has_lock(file):
                other.unlink()
    # After this wait, any further write changes the timestamps, and so the name.
    time.sleep(min(max(facts.st_ctime + _TIMESTAMP_SECONDS - time.time(), 0), _TIMESTAMP_SECONDS))
    return folder / f"{_contents_id(facts)}-{facts.st_ctime_ns}"
