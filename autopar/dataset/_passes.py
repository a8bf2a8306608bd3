"""One pass over a shard of the data: its random numbers, and its last rows.

A pass is a function of the seed and its number. So all ranks shuffle alike without talking, and a run can be taken
up at any epoch.
"""

from __future__ import annotations

import random as python_random
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from .. import context
from ..common.seed import dataset_shard
from ..engine.distributed.launch import LAUNCH
from . import config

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
    return LAUNCH.ranks > 1 and context._options().devices > 1 and not context.get_context("precompile_only")


def is_replica() -> bool:
    return LAUNCH.ranks > 1 and context._options().is_replica


def usual_tail() -> Tail:
    if LAUNCH.ranks == 1:
        return Tail.REPEATED
    # With slice counts, the ranks' inputs must have one shape.
    return Tail.DROPPED if context._options().input_slices else Tail.PADDED


def _swap_generator(new: np.random.BitGenerator) -> np.random.BitGenerator:
    """Put `new` behind the functions of `numpy.random`, and return the one that was there."""
    old = np.random.get_bit_generator()  # type: ignore[attr-defined]
    np.random.set_bit_generator(new)  # type: ignore[attr-defined]
    return old


def _swap_state(new: tuple[Any, ...]) -> tuple[Any, ...]:
    """Give Python's `random` the state `new`, and return the one that it had."""
    old = python_random.getstate()
    python_random.setstate(new)
    return old


class Pass(NamedTuple):
    key: tuple[int, ...]
    """Which pass it is, and within each `repeat` which round."""
    tail: Tail
    salt: int = 0
    """Changes the shard's own random numbers, and not the order of the rows."""

    def random(self, *stage: int) -> np.random.Generator:
        return np.random.default_rng([config.get_seed(), *self.key, *stage])

    def with_own_numbers(
        self, function: Callable[[Any], Row], source: Shard, stage: int
    ) -> Callable[[Any], Row]:
        """The user's `function`, with random numbers of the shard's own: after `set_seed`, all ranks' are alike."""
        if source.total == 1:
            return function
        seed = [config.get_seed(), *self.key, stage, source.number, source.total + self.salt]
        own, own_state = np.random.MT19937(seed), python_random.Random(str(seed)).getstate()

        def call(item: Any) -> Row:
            nonlocal own_state
            usual, token = _swap_generator(own), dataset_shard.set(source.number)
            usual_state = _swap_state(own_state)
            try:
                return function(item)
            finally:
                _swap_generator(usual)
                own_state = _swap_state(usual_state)
                dataset_shard.reset(token)

        return call


class Shard(NamedTuple):
    """The part of its source that a dataset reads."""

    number: int = 0
    total: int = 1
    is_shuffled: bool = False
    """Whether each pass deals the rows out anew."""
