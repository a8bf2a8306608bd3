"""One pass over a shard of the data: its order, and its last rows.

A pass is a function of the seed and its number. So all ranks shuffle alike without talking, and a run can be taken
up at any epoch.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from .. import context
from ..engine.distributed.launch import LAUNCH
from . import config
from ._draws import GlobalSeeds

Row = tuple[np.ndarray, ...]


class Tail(Enum):
    """What becomes of the last rows, if there are fewer of them than shards. All shards get one length."""

    REPEATED = auto()
    """A short shard gets one of the first rows again."""
    PADDED = auto()
    """A short shard gets padding, to keep it in step."""
    DROPPED = auto()


class Uneven(tuple[np.ndarray, ...]):
    """A row or a batch with some of the last rows, which not every shard gets."""

    own: float
    """How much of it this shard has. With 0 it is padding: stages see real values, and the reader gets no rows."""
    average: float
    """The same, averaged over the shards."""


def with_shares(columns: Iterable[np.ndarray], own: float, average: float) -> Row:
    if own == average:
        return tuple(columns)
    row = Uneven(columns)
    row.own, row.average = own, average
    return row


def shares(row: Row) -> tuple[float, float]:
    return (row.own, row.average) if isinstance(row, Uneven) else (1, 1)


def like(row: Row, columns: Iterable[np.ndarray]) -> Row:
    """A row of these columns, which is uneven if `row` is."""
    return with_shares(columns, *shares(row))


def joins_rows() -> bool:
    """Whether compiled calls join the ranks' rows into one batch."""
    return (
        LAUNCH.ranks > 1
        and context._options_for_data().devices > 1
        and not context.get_context("precompile_only")
    )


def is_replica() -> bool:
    return LAUNCH.ranks > 1 and context._options().is_replica


def usual_tail() -> Tail:
    if LAUNCH.ranks == 1:
        return Tail.REPEATED
    # With slice counts, the ranks' inputs must have one shape.
    return Tail.DROPPED if context._options_for_data().input_slices else Tail.PADDED


@dataclass
class Shared:
    """What the stages of one pass tell each other."""

    reads_ahead: bool = False
    """Whether workers may run. Not for a count or a look, nor after a source that shares the reader's generators."""
    seeds: GlobalSeeds = field(default_factory=GlobalSeeds.now)
    order: int | None = None
    """A checksum of the source's order. It gives other numbers to ranks whose own samplers deal them other rows."""
    has_drawn: bool = False
    """Whether a user's function drew random numbers."""
    has_swapped: bool = False
    """Whether one ran, on generators of its own."""
    is_look: bool = True
    """Whether the reader has yet to ask for a second row. Until then its generators are left exactly as they were."""
    has_workers: bool = False
    workers: set[ExitStack] = field(default_factory=set)

    def close(self) -> None:
        for stack in list(self.workers):
            stack.close()


class Pass(NamedTuple):
    key: tuple[int, ...]
    """Which pass it is, and within each `repeat` which round. Empty, it is any pass, to be counted."""
    tail: Tail
    shared: Shared
    salt: int = 0
    """Changes the rows' random numbers, and not their order."""
    batch_rows: int = 1
    """How many of this stage's rows the reader takes at once."""
    order_seed: int | None = None
    """Within a `split`: the seed of the one order that all passes have."""

    def random(self, *stage: int) -> np.random.Generator:
        """The generator of a stage's order."""
        key = [config.get_seed(), *self.key] if self.order_seed is None else [self.order_seed, 0]
        return np.random.default_rng([*key, *stage])


class Shard(NamedTuple):
    """The part of its source that a dataset reads."""

    number: int = 0
    total: int = 1
    is_shuffled: bool = False
    """Whether each pass deals the rows out anew."""
    is_stated: bool = False
    """Whether the user gave a number of shards, even 1."""
