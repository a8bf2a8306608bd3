"""The parts of `Dataset.split`."""

import math
from collections.abc import Sequence

import numpy as np


def split_positions(total: int, sizes: Sequence[float], seed: int | None) -> list[np.ndarray]:
    """The positions of each part's rows: drawn with the `seed`, or without one in order."""
    if total < 0:
        raise RuntimeError("a dataset that repeats for ever can't be split")
    counts = _counts(total, sizes)
    if min(counts) < 1:
        raise RuntimeError(
            f"'sizes' {list(sizes)} would leave a part of {total} rows empty: they give {counts}"
        )
    positions = np.arange(total) if seed is None else np.random.default_rng([seed, total]).permutation(total)
    return np.split(positions, np.cumsum(counts)[:-1])


def _counts(total: int, sizes: Sequence[float]) -> list[int]:
    if all(isinstance(size, int | np.integer) for size in sizes):
        if sum(sizes) != total:
            raise RuntimeError(f"'sizes' should add up to the {total} rows, but got {list(sizes)}")
        return [int(size) for size in sizes]
    if not math.isclose(sum(sizes), 1, abs_tol=1e-5):
        raise ValueError(
            f"'sizes' should be numbers of rows, or fractions that add up to 1, but got {list(sizes)}"
        )
    counts = [round(size * total) for size in sizes]
    excess = sum(counts) - total
    counts[next((place for place, count in enumerate(counts) if count > excess), 0)] -= excess
    return counts
