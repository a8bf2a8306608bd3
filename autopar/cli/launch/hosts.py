"""Parsing host lists and host files, and distributing a job's ranks over the hosts."""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path

from ..errors import CommandError

Hosts = dict[str, int]
"""The number of ranks on each host, in order."""

_MOST_BYTES = 1 << 20

# A name goes on to ssh and a shell, so it has nothing that either would interpret. A bare number is a count.
_ENTRY = re.compile(
    r"(?P<name>(?!\d+(?![\w.-]))\w[\w.-]{0,252})"
    r"(?:(?:\s*:\s*|\s+slots\s*=\s*|\s+)(?P<slots>[1-9]\d{0,5}))?(?:\s+max[_-]slots\s*=\s*\d+)?",
    re.ASCII | re.IGNORECASE,
)
_FORMS = "Write a host as NAME, NAME:4 or NAME slots=4, with commas or new lines between hosts."
_HINTS = {
    "[": "`scontrol show hostnames` writes out a range of names.",
    "@": "A user's name belongs in ~/.ssh/config.",
}


def add_host_arguments(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--hosts", metavar="A,B", help="where to start the ranks; A:4 has four slots")
    either.add_argument("--hostfile", type=Path, metavar="FILE", help="the same, with a host on each line")


def chosen_hosts(arguments: argparse.Namespace, ranks: int | None) -> Hosts:
    """The hosts that the flags name; empty for this host or the scheduler's. Without `ranks`, each slot gets one."""
    if arguments.hostfile is not None:
        lines = enumerate(_read(arguments.hostfile).splitlines(), 1)
        return _distribute(
            [(f"{arguments.hostfile}:{n}", line) for n, line in lines], ranks, arguments.hostfile
        )
    return {} if arguments.hosts is None else _distribute([("--hosts", arguments.hosts)], ranks, "--hosts")


def _read(path: Path) -> str:
    with path.expanduser().open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise CommandError(f"{path}: a host file may have at most {_MOST_BYTES:,} bytes")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise CommandError(f"{path}: the file's encoding isn't UTF-8; save it as UTF-8") from None


def _entries(lines: Iterable[tuple[str, str]]) -> Iterable[tuple[str, str | None]]:
    for where, line in lines:
        for entry in re.split("[,;\n]", line.partition("#")[0]):
            if entry := " ".join(entry.split()):
                if not (found := _ENTRY.fullmatch(entry)):
                    hint = next((hint for mark, hint in _HINTS.items() if mark in entry), _FORMS)
                    raise CommandError(f"{where}: {entry[:80]!r} isn't a host. {hint}")
                yield found["name"].lower(), found["slots"]


def _distribute(lines: Iterable[tuple[str, str]], ranks: int | None, source: object) -> Hosts:
    """Distribute the ranks in blocks: neighbouring ranks share a host, as the planner assumes."""
    entries = list(_entries(lines))
    slots: Hosts = {}
    for name, count in entries:  # Schedulers write a host once for each slot.
        slots[name] = slots.get(name, 0) + int(count or 1)
    capacity = sum(slots.values())
    if not capacity:
        raise CommandError(f"{source} names no host")
    ranks = ranks or capacity
    if ranks > capacity and any(count for _, count in entries):
        raise CommandError(f"{source} has {capacity} slots, too few for {ranks} ranks")
    hosts, reached, placed = {}, 0, 0
    for name, its_slots in slots.items():  # in proportion to the slots
        reached += its_slots
        if share := -(-ranks * reached // capacity) - placed:
            hosts[name], placed = share, placed + share
    return hosts
