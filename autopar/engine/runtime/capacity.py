"""The memory that this rank really has."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

from .launch import LAUNCH

_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By controller: that of cgroups' second version has no name."""


@functools.cache
def own_memory() -> int:
    """In bytes: the host's memory or its cgroup's, shared evenly among the ranks on the host."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([host, *cgroup_limits(Path("/"))]) // LAUNCH.on_this_host


def cgroup_limits(root: Path) -> Iterator[int]:
    """Those of this process's cgroup and of the ones above it. Only Linux has any."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controller, path = line.split(":", 2)
        if controller in _LIMIT_FILES:
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                limit = _text(root / "sys/fs/cgroup" / controller / folder / _LIMIT_FILES[controller]).strip()
                if limit.isdigit():
                    yield int(limit)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
