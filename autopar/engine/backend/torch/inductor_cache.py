"""The upkeep of Inductor's cache, from which PyTorch never deletes anything: neither old entries nor broken ones."""

import contextlib
import functools
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar

MOST_BYTES = 4 << 30
_IN_USE_SECONDS = 3600
"""A running job may be about to load what was used this recently."""
_HASH_LENGTH = 32

P = ParamSpec("P")
T = TypeVar("T")


class _Entry(NamedTuple):
    last_used: float
    nbytes: int
    path: Path


def rebuilding_unfinished(build: Callable[P, T]) -> Callable[P, T]:
    """Deletes each library that a killed linker left unfinished, which Inductor takes for built, and builds again."""

    @functools.wraps(build)
    def retrying(*arguments: P.args, **keywords: P.kwargs) -> T:
        deleted = set()
        while True:
            try:
                return build(*arguments, **keywords)
            except (ImportError, OSError, RuntimeError) as error:
                library = _unfinished_library(str(error))
                if library is None or library in deleted:
                    raise
                deleted.add(library)
                library.unlink(missing_ok=True)

    return retrying


def _unfinished_library(message: str) -> Path | None:
    """The file of the cache that the dynamic loader's message is about."""
    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    found = re.search(r"(/.+\.so): (file too short|invalid ELF header)", message)
    return Path(found[1]) if folder and found and Path(found[1]).is_relative_to(folder) else None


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
