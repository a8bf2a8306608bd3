"""A bound on the size of Inductor's cache, from which PyTorch never deletes anything."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MOST_BYTES = 4 << 30
_IN_USE_SECONDS = 3600
"""A running job may be about to load what was used this recently."""
_HASH_LENGTH = 32


class _Entry(NamedTuple):
    last_used: float
    nbytes: int
    path: Path


def evict(folder: Path, most_bytes: int = MOST_BYTES) -> None:
    """If the folder holds more than `most_bytes`, delete the entries used longest ago, down to half of that."""
    entries = sorted(_entries(folder))
    left = sum(entry.nbytes for entry in entries)
    for entry in entries if left > most_bytes else ():
        if left <= most_bytes // 2 or entry.last_used > time.time() - _IN_USE_SECONDS:
            return
        with contextlib.suppress(OSError):  # another job got there first
            shutil.rmtree(entry.path) if entry.path.is_dir() else entry.path.unlink()
        left -= entry.nbytes


def _entries(folder: Path) -> Iterator[_Entry]:
    """Each is a file, or a folder named by a hash, whose files are of no use without each other."""
    with contextlib.suppress(OSError), os.scandir(folder) as children:
        for child in children:
            path = Path(child.path)
            if not child.is_dir(follow_symlinks=False):
                with contextlib.suppress(OSError):
                    status = child.stat(follow_symlinks=False)
                    yield _Entry(max(status.st_atime, status.st_mtime), status.st_size, path)
            elif len(child.name) < _HASH_LENGTH:
                yield from _entries(path)
            elif inside := list(_entries(path)):
                yield _Entry(max(inside).last_used, sum(entry.nbytes for entry in inside), path)
