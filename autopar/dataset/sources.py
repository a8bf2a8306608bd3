"""Where rows come from, and how they are dealt out to shards."""

from __future__ import annotations

import copy
import itertools
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..common.dtype import Type
from ..common.seed import global_stream
from ..engine.capture.state import peek
from ._draws import global_states
from ._mapping import Mapper, Step
from ._passes import Pass, Row, Shard, Shared, Tail, like, with_shares
from ._reading import Names, as_names
from .pipeline import Dataset, as_row
from .samplers import Sampling, is_one_shot, select_sampler

__all__ = ["GeneratorDataset", "NumpySlicesDataset"]


def _dealt(items: Iterable[Any], shard: Shard, tail: Tail, read: Callable[[Any], Row]) -> Iterator[Row]:
    """The row of every `shard.total`-th item."""
    remaining = iter(items)
    first = hand = list(itertools.islice(remaining, shard.total))
    while len(hand) == shard.total:
        yield read(hand[shard.number])
        hand = list(itertools.islice(remaining, shard.total))
    if not hand or tail is Tail.DROPPED:
        return
    has_one = shard.number < len(hand)
    row = read(hand[shard.number] if has_one else first[(shard.number - len(hand)) % len(first)])
    yield with_shares(row, has_one, len(hand) / shard.total) if tail is Tail.PADDED else row


def _restartable(source: Any) -> Callable[[], Iterable[Any]]:
    if is_one_shot(source):  # so its items are kept
        (kept,) = itertools.tee(map(copy.deepcopy, source), 1)
        return lambda: copy.copy(kept)
    if isinstance(source, Iterable):
        return lambda: source
    if not callable(source):
        raise TypeError(f"'source' should be indexable, iterable or a generator function, but got {source!r}")
    return source


def _watched(items: Callable[[], Iterable[Any]], now: Pass) -> Iterator[Any]:
    """An iterable's items. If it draws from the reader's generators, reading ahead would change both their numbers."""
    before, key = global_states(), peek(global_stream)
    for count, item in enumerate(items()):
        if count == 0:
            now.shared.reads_ahead &= before == global_states() and key is peek(global_stream)
        yield item


def _share(total: int, sampling: Sampling, tail: Tail) -> int:
    """How many of so many rows each shard gets."""
    shards = sampling.shard.total
    return min((total + (0 if tail is Tail.DROPPED else shards - 1)) // shards, sampling.limit or sys.maxsize)


class Slices:
    """Rows that are in memory already, and need no workers."""

    def __init__(self, columns: Iterable[Any]) -> None:
        self._columns = [np.asarray(column) for column in columns]
        lengths = [len(column) for column in self._columns]
        if len(set(lengths)) != 1:
            raise ValueError(f"the columns should have one length, but have lengths {lengths}")

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, index: Any) -> Row:
        return tuple(np.array(column[index]) for column in self._columns)


class IndexedDataset(Dataset):
    """A source that can read any row. A sampler chooses among the `indices`, and `reader` reads those."""

    def __init__(
        self,
        names: Sequence[str],
        indices: np.ndarray,
        reader: Slices | Mapper,
        sampling: Sampling,
        labels: np.ndarray | None = None,
    ) -> None:
        self._indices, self._reader, self._all_labels = indices, reader, labels
        self._sample(names, sampling)

    def _sample(self, names: Sequence[str], sampling: Sampling) -> None:
        reader, shard = self._reader, sampling.shard

        def rows(now: Pass) -> Iterator[Row]:
            order = self._order(sampling, now)
            if now.shared.order is None:
                now.shared.order = zlib.crc32(order.tobytes())
            dealt = itertools.islice(_dealt(order, shard, now.tail, lambda index: (index,)), sampling.limit)
            if isinstance(reader, Slices):
                return (like(row, reader[row[0]]) for row in dealt)
            return (like(job.row, job.values) for job in reader(dealt, tuple, now, shard, 0))

        def size(tail: Tail) -> int:
            return _share(len(self._order(sampling, Pass((), tail, Shared()))), sampling, tail)

        Dataset.__init__(self, names, rows, size)
        self._shard, self._sampling = shard, sampling

    def _order(self, sampling: Sampling, now: Pass) -> np.ndarray:
        labels = None if self._all_labels is None else self._all_labels[self._indices]
        return self._indices[sampling.order(len(self._indices), labels, now)]

    def use_sampler(self, new_sampler: Any) -> None:
        """Replace the sampler, for instance to shard a part that `split` gave. Call it before adding stages."""
        if not hasattr(self, "_reader"):
            raise ValueError("a sampler needs a source with __getitem__ and __len__")
        classes = self._classes
        self._sample(self._names, select_sampler(None, new_sampler, None, None, None))
        self._classes = classes

    def _part(self, positions: np.ndarray, seed: int, randomize: bool) -> Dataset:
        if not hasattr(self, "_reader"):
            return super()._part(positions, seed, randomize)
        order = self._order(self._sampling, Pass((0,), Tail.DROPPED, Shared(), order_seed=seed))
        sampling = select_sampler(None, None, randomize and self._shard.is_shuffled, None, None)
        part = IndexedDataset(self._names, order[positions], self._reader, sampling, self._all_labels)
        part._classes = self._classes
        return part


class GeneratorDataset(IndexedDataset):
    """Rows from Python: an object with `__getitem__` and `__len__`, an iterable, or a generator function.

    The first kind is shuffled unless `shuffle=False`, and can have a `sampler` and workers. Shard `shard_id` gets
    every `num_shards`-th row, at most `num_samples` of them.
    """

    def __init__(
        self,
        source: Any,
        column_names: Names | None = None,
        column_types: Sequence[Any] | None = None,
        schema: None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        python_multiprocessing: bool = True,
        max_rowsize: int | None = None,
        batch_sampler: None = None,
        collate_fn: None = None,
    ) -> None:
        if not column_names or schema is not None:
            raise ValueError("a GeneratorDataset needs 'column_names', and takes no 'schema'")
        if batch_sampler is not None or collate_fn is not None:
            raise NotImplementedError("autopar has no 'batch_sampler' or 'collate_fn': use 'batch' and 'map'")
        names = as_names(column_names)
        types = [
            each.dtype if isinstance(each, Type) else each for each in column_types or [None] * len(names)
        ]

        def converted(item: Any) -> Row:
            return tuple(map(np.asarray, as_row(item, names, "the source"), types))

        if hasattr(source, "__getitem__") and hasattr(source, "__len__"):
            step = Step([lambda index: converted(source[int(index)])], False, source)
            mapper = Mapper([step], tuple, num_parallel_workers, python_multiprocessing)
            sampling = select_sampler(num_samples, sampler, shuffle, num_shards, shard_id)
            reader = source if isinstance(source, Slices) else mapper
            super().__init__(names, np.arange(len(source)), reader, sampling)
            return
        if sampler is not None:
            raise ValueError("'sampler' needs a source with __getitem__ and __len__")
        if shuffle:
            raise ValueError(
                "shuffle=True needs a source with __getitem__ and __len__: leave it out, and call .shuffle(n)"
            )
        restart, sampling = (
            _restartable(source),
            select_sampler(num_samples, None, False, num_shards, shard_id),
        )
        shard, limit = sampling.shard, sampling.limit

        def rows(now: Pass) -> Iterator[Row]:
            return itertools.islice(
                _dealt(map(converted, _watched(restart, now)), shard, now.tail, tuple), limit
            )

        def size(tail: Tail) -> int:
            if hasattr(source, "__len__"):
                return _share(len(source), sampling, tail)
            return _share(
                sum(1 for _ in itertools.islice(restart(), limit and limit * shard.total)), sampling, tail
            )

        Dataset.__init__(self, names, rows, size)
        self._shard = shard


class NumpySlicesDataset(GeneratorDataset):
    """The rows of arrays: of one, of a tuple of them or of a dict."""

    def __init__(
        self,
        data: Any,
        column_names: Names | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        if isinstance(data, Mapping):
            column_names, data = column_names or list(data), tuple(data.values())
        columns = data if isinstance(data, tuple) else (data,)
        names = as_names(column_names or [f"column_{place}" for place in range(len(columns))])
        if len(names) != len(columns):
            raise ValueError(
                f"there are {len(names)} column names, but {len(columns)} columns: give them as a tuple"
            )
        super().__init__(
            Slices(columns),
            names,
            None,
            None,
            num_samples,
            num_parallel_workers,
            shuffle,
            sampler,
            num_shards,
            shard_id,
        )
