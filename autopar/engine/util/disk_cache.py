"""The disk cache of compiled kernels and plans, so that each is built once on a machine."""

import contextlib
import functools
import hashlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path

from .atomic_write import write_atomically

_DIGEST_BYTES = hashlib.sha256().digest_size
_MAX_FILES = 20_000
PREFIX = "autopar_"
"""Only files with this prefix are ever evicted, since the folder may hold the user's own files too."""


def directory() -> Path:
    if chosen := os.environ.get("AUTOPAR_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "autopar")


def cached(name: str, compile: Callable[[], bytes], folder: str = "kernels") -> bytes:
    """The cached bytes under `name`, or else the result of `compile`. An unusable cache only costs time."""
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
        _evict(path.parent)
        draft = path.with_name(PREFIX + secrets.token_hex(8))  # prefixed, so that eviction finds leftovers
        write_atomically(path, [hashlib.sha256(code).digest(), code], draft=draft, mode=0o600)
    return code


@functools.cache
def _evict(folder: Path) -> None:
    """Evict the least recently used half of a full folder. Runs once per process."""
    files = list(folder.glob(f"{PREFIX}*"))
    if len(files) >= _MAX_FILES:
        with contextlib.suppress(OSError):  # another rank got there first
            for file in sorted(files, key=os.path.getmtime)[: -_MAX_FILES // 2]:
                file.unlink(missing_ok=True)
