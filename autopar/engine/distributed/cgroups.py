"""The memory and CPU limits of this process's cgroup and its ancestors, on Linux.

It imports nothing of autopar, so that a rank can read it before it loads NumPy.
"""

import math
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def memory_limits(root: Path = _ROOT) -> Iterator[int]:
    """Each memory limit, in bytes."""
    for folder in _folders(root, "memory"):
        limit = _text(folder / "memory.max") or _text(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            yield int(limit)


def core_limits(root: Path = _ROOT) -> Iterator[int]:
    """Each CPU quota, rounded down to whole cores: one more thread would have all of them throttled."""
    for folder in _folders(root, "cpu"):
        first_version = [_text(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = _text(folder / "cpu.max").split() or first_version
        if quota.isdigit():
            yield max(1, math.floor(int(quota) / int(period)))


def _folders(root: Path, controller: str) -> Iterator[Path]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2 names none
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (group, *group.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
