"""Whether a job has stalled, and on whom, from what its ranks say of themselves."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

DEFAULT_TIMEOUT = 1800
TIMEOUT_VARIABLE = "AUTOPAR_TIMEOUT"

_CYCLE_SECONDS = 5
"""A meeting takes no time once all have come, so ranks that wait at different ones needn't be given long."""


@dataclass
class Timeout:
    chosen: float | None = None
    """By the script, which overrules the environment."""

    @property
    def is_chosen(self) -> bool:
        """If not, a rank that computes is never taken to be stuck, even in the user's code."""
        return bool(self.chosen or os.environ.get(TIMEOUT_VARIABLE))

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
    """For which the rank has been in one wait, or has got nowhere, or hasn't answered."""
    saying: str
    awaited: Sequence[int] = ()
    is_barrier: bool = False
    """Whether the wait is for the others to come, with next to no data."""


def holding_up(statuses: Mapping[int, Status], seconds: float) -> list[int]:
    """The ranks that wait for nobody, and have for so long held up one that does."""
    awaited = set().union(*_waits(statuses, seconds))
    return sorted(
        rank
        for rank in awaited & statuses.keys()
        if not statuses[rank].awaited and statuses[rank].seconds >= seconds
    )


def deadlocked(statuses: Mapping[int, Status], seconds: float) -> bool:
    """Whether some ranks wait only for each other."""
    at_meetings = {rank: status for rank, status in statuses.items() if status.is_barrier}
    return bool(_closed(statuses, seconds)) or len(_closed(at_meetings, min(seconds, _CYCLE_SECONDS))) > 1


def _waits(statuses: Mapping[int, Status], seconds: float) -> dict[frozenset[int], set[int]]:
    """Each set of ranks that has been awaited for so long, and by whom."""
    waits: dict[frozenset[int], set[int]] = {}
    for rank, status in statuses.items():
        if status.awaited and status.seconds >= seconds:
            waits.setdefault(frozenset(status.awaited), set()).add(rank)
    return waits


def _closed(statuses: Mapping[int, Status], seconds: float) -> list[frozenset[int]]:
    """The waits that no rank is free to end, now or after a wait of its own."""
    waits = _waits(statuses, seconds)
    while True:
        waiting = set().union(*waits.values())
        hopeless = {awaited: ranks for awaited, ranks in waits.items() if awaited <= waiting}
        if len(hopeless) == len(waits):
            return list(waits)
        waits = hopeless


def say(message: str) -> None:
    """In one write, so that it doesn't mix with another rank's, and past the stream, whose lock may be stuck."""
    os.write(2, f"autopar: {message}\n".encode(errors="replace"))


def name_ranks(ranks: Sequence[int]) -> str:
    """Such as "rank 2" and "ranks 0-3, 6"."""
    runs = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda p: p[1] - p[0])
    ]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


def by_rank(sayings: Iterable[str]) -> str:
    """A line for each different thing that the ranks say."""
    groups: dict[str, list[int]] = {}
    for rank, saying in enumerate(sayings):
        groups.setdefault(saying, []).append(rank)
    return "\n".join(f"  {name_ranks(ranks)} {saying}" for saying, ranks in groups.items())
