"""Hang and deadlock detection, on the wait-for graph of the ranks' statuses."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

DEFAULT_TIMEOUT = 1800
TIMEOUT_VARIABLE = "AUTOPAR_TIMEOUT"

_CYCLE_SECONDS = 5
"""A barrier takes no time once all have arrived, so ranks at different barriers get only this long."""


@dataclass
class Timeout:
    chosen: float | None = None
    """The timeout that the script set, which overrides the environment."""

    @property
    def seconds(self) -> float:
        return self.chosen or timeout_of(
            os.environ.get(TIMEOUT_VARIABLE) or DEFAULT_TIMEOUT, TIMEOUT_VARIABLE
        )


TIMEOUT = Timeout()


def timeout_of(given: float | str, name: str) -> float:
    try:
        if float(given) > 0:
            return float(given)
    except ValueError:
        pass
    raise ValueError(f"{name} should be a positive number of seconds, or inf, but got {given!r}")


class Status(NamedTuple):
    seconds: float
    """How long the rank has been in one wait, or has made no progress, or hasn't answered."""
    description: str
    awaited: Sequence[int] = ()
    is_barrier: bool = False
    """Whether the wait is a barrier, with next to no data."""


def blocking_ranks(statuses: Mapping[int, Status], seconds: float) -> list[int]:
    """The ranks that wait for nobody, and have blocked another rank for `seconds`."""
    awaited = set().union(*_waits(statuses, seconds))
    return sorted(
        rank
        for rank in awaited & statuses.keys()
        if not statuses[rank].awaited and statuses[rank].seconds >= seconds
    )


def deadlocked(statuses: Mapping[int, Status], seconds: float) -> bool:
    """Whether some ranks wait only for each other."""
    at_barriers = {rank: status for rank, status in statuses.items() if status.is_barrier}
    return bool(_closed(statuses, seconds)) or len(_closed(at_barriers, min(seconds, _CYCLE_SECONDS))) > 1


def _waits(statuses: Mapping[int, Status], seconds: float) -> dict[frozenset[int], set[int]]:
    """The wait-for graph: each set of ranks that has been awaited for `seconds`, and by whom."""
    waits: dict[frozenset[int], set[int]] = {}
    for rank, status in statuses.items():
        if status.awaited and status.seconds >= seconds:
            waits.setdefault(frozenset(status.awaited), set()).add(rank)
    return waits


def _closed(statuses: Mapping[int, Status], seconds: float) -> list[frozenset[int]]:
    """The waits that remain after removing, repeatedly, each that a running rank could end."""
    waits = _waits(statuses, seconds)
    while True:
        waiting = set().union(*waits.values())
        hopeless = {awaited: ranks for awaited, ranks in waits.items() if awaited <= waiting}
        if len(hopeless) == len(waits):
            return list(waits)
        waits = hopeless


def say(message: str) -> None:
    """Print to stderr in one write, so that ranks don't interleave, bypassing the stream, whose lock may be held."""
    os.write(2, f"autopar: {message}\n".encode(errors="replace"))


def name_ranks(ranks: Sequence[int]) -> str:
    """Ranks as text, such as "rank 2" or "ranks 0-3, 6"."""
    runs = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda p: p[1] - p[0])
    ]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


def by_rank(descriptions: Iterable[str]) -> str:
    """One line for each distinct description, with the ranks that gave it."""
    groups: dict[str, list[int]] = {}
    for rank, description in enumerate(descriptions):
        groups.setdefault(description, []).append(rank)
    return "\n".join(f"  {name_ranks(ranks)} {description}" for description, ranks in groups.items())
