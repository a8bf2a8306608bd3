"""Other processes of this host, as Linux shows them in /proc.

It imports nothing of autopar, so that the parent of a rank can use it and stay small.
"""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path


def read(process: int, name: str) -> bytes:
    try:
        return Path("/proc", str(process), name).read_bytes()
    except OSError:  # it has just ended, or is another user's
        return b""


def status(process: int) -> list[bytes]:
    """The fields of the process's `stat` file, from its state on."""
    return read(process, "stat").rpartition(b")")[2].split()


def children() -> dict[int, list[int]]:
    """The live children of each process."""
    found: dict[int, list[int]] = {}
    with contextlib.suppress(OSError):
        for process in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            if (fields := status(process)) and fields[0] != b"Z":
                found.setdefault(int(fields[1]), []).append(process)
    return found


def descendants(process: int) -> list[int]:
    children_of, family = children(), [process]
    for member in family:
        family += children_of.get(member, [])
    return family[1:]


def shared_memory(process: int) -> set[bytes]:
    """The process's MPICH segments, which an abnormal exit leaks. They can be unlinked once all have mapped them."""
    return set(re.findall(rb"/dev/shm/mpich_\w+$", read(process, "maps"), re.MULTILINE))


def unlink(paths: Iterable[bytes]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
