"""The random numbers of a row.

They are a function of the seed, the pass, the stage and the row's place among all shards' rows. So it doesn't
matter which rank or worker computes the row, or when.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ..common.seed import DatasetRow, dataset_row
from . import config


def digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=16).digest())


def generator() -> np.random.Generator:
    """What a random transform draws from: the row's generator, or outside a dataset one from `numpy.random`."""
    row = dataset_row.get()
    return row.generator if row else np.random.default_rng(np.random.randint(2**32, size=4, dtype=np.uint32))


class GlobalSeeds(NamedTuple):
    """Digests of the global generators. A user's function goes by them, so seeding those has its usual effect."""

    numpy: int
    python: int
    ops: int

    @staticmethod
    def now() -> "GlobalSeeds":
        numpy, python = global_states()
        return GlobalSeeds(numpy, numpy, numpy) if config._is_seeded() else GlobalSeeds(numpy, python, 0)


def global_states() -> tuple[int, int]:
    state = np.random.get_state(legacy=False)
    words = {name: np.asarray(part).tolist() for name, part in state["state"].items()}
    return digest(words, state["has_gauss"]), digest(random.getstate())


def advance_globals() -> None:
    np.random.random()
    random.random()


def drop_waiting_normal() -> None:
    np.random.set_bit_generator(np.random.get_bit_generator())  # type: ignore[attr-defined]


@contextmanager
def drawing_for(shard: int, seed: int) -> Iterator[DatasetRow]:
    """Give the random transforms and ops a generator of this seed."""
    token = dataset_row.set(row := DatasetRow(shard, seed))
    try:
        yield row
    finally:
        dataset_row.reset(token)


@contextmanager
def seeded_globals(
    spare: np.random.MT19937, numpy_seed: int, python_seed: int, keeps_normal: bool = True
) -> Iterator[None]:
    """Seed `numpy.random` and `random`, and afterwards leave them as they were. The first runs on `spare`.

    NumPy makes normal numbers in pairs, and a swap drops the one that is waiting. To keep it doubles the cost.
    """
    usual = np.random.get_bit_generator()  # type: ignore[attr-defined]
    numpy_state = np.random.get_state(legacy=False) if keeps_normal else None
    python_state = random.getstate()
    np.random.set_bit_generator(spare)  # type: ignore[attr-defined]
    np.random.seed(np.frombuffer(numpy_seed.to_bytes(16), np.uint32))
    random.seed(python_seed)
    try:
        yield
    finally:
        np.random.set_bit_generator(usual)  # type: ignore[attr-defined]
        if numpy_state and numpy_state["has_gauss"]:
            np.random.set_state(numpy_state)
        random.setstate(python_state)
