"""Object files on disk, so that a kernel is compiled once on a machine."""

import contextlib
import functools
import hashlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path

from .atomic_write import write_atomically

_DIGEST_BYTES = hashlib.sha256().digest_size
_MOST_FILES = 20_000
PREFIX = "autopar_"
"""Only files that begin so are ever deleted: the folder may be one that the user has other things in."""


def directory() -> Path:
    if chosen := os.environ.get("AUTOPAR_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "autopar")


def cached(name: str, compile: Callable[[], bytes], folder: str = "kernels") -> bytes:
    """The file of that name, or else what `compile` makes. A cache that can't be used only costs time."""
    path = directory() / folder / name
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if digest == hashlib.sha256(code).digest():
            with contextlib.suppress(OSError):  # it may be read-only
                os.utime(path)
            return code
    code = compile()
    with contextlib.suppress(OSError):
        _prune(path.parent)
        draft = path.with_name(PREFIX + secrets.token_hex(8))  # so that pruning finds a killed process's
        write_atomically(path, [hashlib.sha256(code).digest(), code], draft=draft, mode=0o600)
    return code


@functools.cache
def _prune(folder: Path) -> None:
    """Once in a process: if the folder is full, delete the half that was used longest ago."""
    files = list(folder.glob(f"{PREFIX}*"))
    if len(files) >= _MOST_FILES:
        with contextlib.suppress(OSError):  # another rank got there first
            for file in sorted(files, key=os.path.getmtime)[: -_MOST_FILES // 2]:
                file.unlink(missing_ok=True)
