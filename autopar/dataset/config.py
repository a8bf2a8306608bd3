"""Settings of all datasets: the seed, the workers and how far they read ahead."""

import random

import numpy as np

from ..common import seed as global_seed
from ..ops._settings import at_least, typed

__all__ = [
    "get_enable_shared_mem",
    "get_num_parallel_workers",
    "get_numa_enable",
    "get_prefetch_size",
    "get_seed",
    "set_enable_shared_mem",
    "set_num_parallel_workers",
    "set_numa_enable",
    "set_prefetch_size",
    "set_seed",
]

_seed: int | None = None
_workers: int | None = None
_prefetch_size = 16
_without_effect = {"shared_mem": True, "numa": False}


def set_seed(seed: int) -> None:
    """Give datasets a seed of their own, and seed `random` and `numpy.random`. It must be the same on every rank."""
    global _seed
    _seed = at_least("seed", seed, 0)
    random.seed(_seed)
    np.random.seed(_seed % 2**32)


def get_seed() -> int:
    """Their own seed, or else that of `autopar.set_seed`."""
    return global_seed.get_seed() or 0 if _seed is None else _seed


def _is_seeded() -> bool:
    return _seed is not None or global_seed.get_seed() is not None


def set_num_parallel_workers(num: int) -> None:
    """Set `num_parallel_workers` for every stage that doesn't give it."""
    global _workers
    _workers = at_least("num", num)


def get_num_parallel_workers() -> int:
    return _workers or 8


def set_prefetch_size(size: int) -> None:
    """Set how many rows a stage's workers compute ahead. It is at least a batch, and a row for each worker."""
    global _prefetch_size
    _prefetch_size = at_least("size", size)


def get_prefetch_size() -> int:
    return _prefetch_size


def set_enable_shared_mem(enable: bool) -> None:
    """Has no effect: workers send rows through sockets."""
    _without_effect["shared_mem"] = typed("enable", enable, bool)


def get_enable_shared_mem() -> bool:
    return _without_effect["shared_mem"]


def set_numa_enable(numa_enable: bool) -> None:
    """Has no effect: workers run on their rank's cores."""
    _without_effect["numa"] = typed("numa_enable", numa_enable, bool)


def get_numa_enable() -> bool:
    return _without_effect["numa"]
