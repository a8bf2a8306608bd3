"""Samplers: which rows of a source a pass reads, and in which order."""

from __future__ import annotations

import enum
import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ops._settings import at_least, typed
from . import config
from ._draws import digest, seeded_globals
from ._passes import Pass, Shard

__all__ = [
    "DistributedSampler",
    "PKSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "Shuffle",
    "SubsetRandomSampler",
    "SubsetSampler",
    "WeightedRandomSampler",
]

Labels = np.ndarray | None


class Shuffle(enum.StrEnum):
    """How much to shuffle. The levels differ only for record files, so here all but FALSE shuffle every row."""

    FALSE = "false"
    ADAPTIVE = "adaptive"
    GLOBAL = "global"
    PARTIAL = "partial"
    FILES = "files"
    INFILE = "infile"


def _shuffles(shuffle: Any) -> bool:
    return shuffle is not Shuffle.FALSE if isinstance(shuffle, Shuffle) else bool(shuffle)


def _limit(num_samples: int | None) -> int | None:
    return at_least("num_samples", num_samples or 0, 0) or None


class BuiltinSampler:
    _is_shuffled = True

    def __init__(self, num_samples: int | None = None) -> None:
        self.num_samples = _limit(num_samples)

    def is_shuffled(self) -> bool:
        return self._is_shuffled

    def get_num_samples(self) -> int | None:
        return self.num_samples

    def _order(self, size: int, labels: Labels, now: Pass) -> np.ndarray:
        """The indices that all shards read together, which `num_samples` then cuts short."""
        return now.random().permutation(size) if self._is_shuffled else np.arange(size)


class SequentialSampler(BuiltinSampler):
    """The rows in order, from `start_index` on."""

    _is_shuffled = False

    def __init__(self, start_index: int | None = None, num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self.start_index = at_least("start_index", start_index or 0, 0)

    def _order(self, size: int, labels: Labels, now: Pass) -> np.ndarray:
        if self.start_index >= max(size, 1):
            raise ValueError(f"'start_index' should be less than the {size} rows, but got {self.start_index}")
        return np.arange(self.start_index, size)


class RandomSampler(BuiltinSampler):
    """The rows in a new order for each pass. With `replacement`, each is drawn from all."""

    def __init__(
        self, replacement: bool = False, num_samples: int | None = None, shuffle: Shuffle = Shuffle.GLOBAL
    ) -> None:
        super().__init__(num_samples)
        self.replacement, self._is_shuffled = typed("replacement", replacement, bool), _shuffles(shuffle)

    def _order(self, size: int, labels: Labels, now: Pass) -> np.ndarray:
        return (
            now.random().integers(size, size=size) if self.replacement else super()._order(size, labels, now)
        )


class DistributedSampler(BuiltinSampler):
    """Every `num_shards`-th row, at most `num_samples` of them: what a source's arguments of those names do."""

    def __init__(
        self,
        num_shards: int,
        shard_id: int,
        shuffle: bool | Shuffle = True,
        num_samples: int | None = None,
        offset: int = -1,
    ) -> None:
        super().__init__(num_samples)
        if offset != -1:
            raise NotImplementedError("autopar deals rows from the first shard on: leave 'offset' out")
        self.num_shards, self.shard_id = _shard(num_shards, shard_id)
        self._is_shuffled = _shuffles(shuffle)


class SubsetSampler(BuiltinSampler):
    """The rows with these indices."""

    _is_shuffled = False

    def __init__(self, indices: Any, num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self.indices = _as_indices([indices] if isinstance(indices, int) else indices)

    def _order(self, size: int, labels: Labels, now: Pass) -> np.ndarray:
        return self.indices[super()._order(len(self.indices), None, now)]


class SubsetRandomSampler(SubsetSampler):
    """The rows with these indices, in a new order for each pass."""

    _is_shuffled = True


class WeightedRandomSampler(BuiltinSampler):
    """Rows that are drawn in proportion to their `weights`. Rows after the last weight are never drawn."""

    def __init__(
        self, weights: Sequence[float], num_samples: int | None = None, replacement: bool = True
    ) -> None:
        super().__init__(num_samples)
        self.weights, self.replacement = (
            np.array(weights, float, ndmin=1),
            typed("replacement", replacement, bool),
        )
        if not (np.isfinite(self.weights).all() and (self.weights >= 0).all() and self.weights.any()):
            raise ValueError("'weights' should be finite, not negative, and not all 0")

    def _order(self, size: int, labels: Labels, now: Pass) -> np.ndarray:
        if len(self.weights) > size:
            raise ValueError(f"there are {len(self.weights)} weights, but only {size} rows")
        count = size if self.replacement else np.count_nonzero(self.weights)
        return now.random().choice(
            len(self.weights), count, self.replacement, self.weights / self.weights.sum()
        )


class PKSampler(BuiltinSampler):
    """`num_val` rows of each class, of a source that knows its labels. A smaller class repeats its rows."""

    def __init__(
        self,
        num_val: int,
        num_class: None = None,
        shuffle: bool = False,
        class_column: str = "label",
        num_samples: int | None = None,
    ) -> None:
        super().__init__(num_samples)
        if num_class is not None:
            raise NotImplementedError("a PKSampler takes every class: leave 'num_class' out")
        self.num_val, self._is_shuffled = at_least("num_val", num_val), _shuffles(shuffle)

    def _order(self, size: int, labels: Labels, now: Pass) -> np.ndarray:
        if labels is None:
            raise ValueError("a PKSampler needs a source with labels, such as an ImageFolderDataset")
        order = super()._order(size, labels, now)
        classes = np.unique(labels)
        classes = classes[super()._order(len(classes), None, now)]
        return np.concatenate([np.resize(order[labels[order] == each], self.num_val) for each in classes])


class Sampler:
    """The base of your own samplers, whose `__iter__` gives indices. A source sets `dataset_size`."""

    def __init__(self, num_samples: int | None = None) -> None:
        self.dataset_size, self.num_samples = 0, num_samples

    def __iter__(self) -> Iterator[int]:
        raise NotImplementedError(f"{type(self).__name__} should define __iter__")

    def reset(self) -> None:
        """Called after each pass's indices have been read."""


class _Iterated(BuiltinSampler):
    """A user's iterable, which is read once for each pass, however often the pass is looked at or replayed.

    It may count epochs, so on resuming it is also read for each pass before. The global generators that it draws
    from are seeded alike on all ranks.
    """

    def __init__(self, iterable: Any) -> None:
        super().__init__(getattr(iterable, "num_samples", None) if isinstance(iterable, Sampler) else None)
        self.iterable, self._readings = iterable, 0
        self._recent: dict[tuple[int, ...] | None, np.ndarray] = {}

    def _order(self, size: int, labels: Labels, now: Pass) -> np.ndarray:
        key = (now.key or [(0,), *self._recent][-1]) if now.order_seed is None else None
        while key not in self._recent:
            is_skipped = key is not None and self._readings < key[0]
            order = self._read(size, digest(config.get_seed(), (self._readings,) if is_skipped else key))
            if not is_skipped:
                kept = [each for each in self._recent if each is None] + list(self._recent)[-2:]
                self._recent = {**{each: self._recent[each] for each in kept}, key: order}
        return self._recent[key]

    def _read(self, size: int, seed: int) -> np.ndarray:
        if is_subclass := isinstance(self.iterable, Sampler):
            self.iterable.dataset_size = size
            if getattr(self.iterable, "num_samples", None) is None:
                self.iterable.num_samples = size
        with seeded_globals(np.random.MT19937(0), seed, seed):
            order = _as_indices(itertools.islice(self.iterable, self.num_samples))
        if is_subclass:
            self.iterable.reset()
        self._readings += 1
        return order


def _as_indices(items: Any) -> np.ndarray:
    indices = np.array(list(items))
    if indices.size and (indices.ndim != 1 or indices.dtype.kind not in "iu"):
        raise TypeError(f"a sampler should give integers, but gave {indices[0]!r}")
    return indices.astype(np.int64)


def _shard(num_shards: int, shard_id: int) -> tuple[int, int]:
    if at_least("shard_id", shard_id, 0) >= at_least("num_shards", num_shards):
        raise ValueError(f"'shard_id' should be less than 'num_shards', but got {shard_id} and {num_shards}")
    return num_shards, shard_id


class Sampling(NamedTuple):
    """A source's arguments about its rows, in one form."""

    sampler: BuiltinSampler
    shuffles_again: bool
    shard: Shard
    limit: int | None
    """Of each shard's rows."""

    def order(self, size: int, labels: Labels, now: Pass) -> np.ndarray:
        order = self.sampler._order(size, labels, now)
        if not isinstance(self.sampler, DistributedSampler):
            order = order[: self.sampler.num_samples]
        if len(outside := order[(order < -size) | (order >= size)]):
            raise IndexError(f"the sampler gave index {outside[0]}, but the source has {size} rows")
        return now.random().permutation(order) if self.shuffles_again else order


def select_sampler(
    num_samples: int | None, sampler: Any, shuffle: Any, num_shards: int | None, shard_id: int | None
) -> Sampling:
    if (num_shards is None) != (shard_id is None):
        raise RuntimeError("give 'num_shards' and 'shard_id' together")
    total, number = _shard(1 if num_shards is None else num_shards, shard_id or 0)
    limit, again = _limit(num_samples), sampler is not None and _shuffles(shuffle)
    if sampler is None:
        sampler = RandomSampler() if shuffle is None or _shuffles(shuffle) else SequentialSampler()
    elif isinstance(sampler, DistributedSampler):
        if num_shards is not None:
            raise RuntimeError("give a DistributedSampler or 'num_shards', not both")
        total, number, limit = sampler.num_shards, sampler.shard_id, sampler.num_samples or limit
    elif isinstance(sampler, Sequence | np.ndarray) or is_one_shot(sampler):
        sampler = SubsetSampler(sampler)
    elif not isinstance(sampler, BuiltinSampler):
        sampler = _Iterated(sampler)
    is_stated = num_shards is not None or isinstance(sampler, DistributedSampler)
    return Sampling(sampler, again, Shard(number, total, again or sampler.is_shuffled(), is_stated), limit)


def is_one_shot(items: Any) -> bool:
    """Whether it can be read only once, as a generator or a `zip` can. A class's own `__iter__` starts over."""
    return isinstance(items, Iterator) and not inspect.isfunction(type(items).__iter__)
