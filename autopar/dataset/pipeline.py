"""The Dataset and its stages."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..ops._settings import at_least, typed
from . import config
from ._batching import BatchInfo, stacked, then_stacked
from ._mapping import Mapper
from ._passes import Pass, Row, Shared, Tail, like, shares, with_shares
from ._reading import Names, Readable, as_names
from ._splitting import split_positions
from ._workers import Job, beside_workers
from .transforms.transforms import steps_of

__all__ = ["Dataset"]

_INFO = "<BatchInfo>"


def as_row(item: Any, names: Sequence[str], what: str, copy: bool = True) -> Row:
    """The columns as arrays. A user's are copied, since a function may fill one buffer again and again."""
    columns = item if isinstance(item, tuple) or (isinstance(item, list) and len(names) > 1) else (item,)
    if len(columns) != len(names):
        raise RuntimeError(f"{what} should give a value for each of {list(names)}, but gave {len(columns)}")
    return tuple(np.array(column, copy=copy or None) for column in columns)


def refuse_cache(cache: Any) -> None:
    if cache is not None:
        raise NotImplementedError("autopar has no DatasetCache: leave 'cache' out")


class Dataset(Readable):
    """Rows of named columns. Each stage gives a new Dataset, and nothing is read until one is iterated."""

    def __bool__(self) -> bool:
        return True

    def shuffle(self, buffer_size: int) -> Dataset:
        """Draw each row at random from the next `buffer_size`."""
        at_least("buffer_size", buffer_size, 2)

        def rows(now: Pass) -> Iterator[Row]:
            random, remaining = now.random(self._depth + 1), iter(self._rows(now))
            waiting = list(itertools.islice(remaining, buffer_size))
            for row in remaining:
                yield waiting[place := random.integers(buffer_size)]
                waiting[place] = row
            yield from (waiting[place] for place in random.permutation(len(waiting)))

        return Dataset(self._names, rows, self._size, self)

    def map(
        self,
        operations: Callable[..., Any] | Sequence[Callable[..., Any]],
        input_columns: Names | None = None,
        output_columns: Names | None = None,
        num_parallel_workers: int | None = None,
        **kwargs: Any,
    ) -> Dataset:
        """Apply transforms or functions of NumPy arrays, in turn, to `input_columns`: by default the first.

        With `python_multiprocessing=False`, no process is forked. `column_order` does what `project` does.
        """
        if isinstance(num_parallel_workers, str | list | tuple):
            raise TypeError(
                "the fourth argument of 'map' is 'num_parallel_workers': give 'column_order' by name"
            )
        refuse_cache(kwargs.pop("cache", None))
        column_order, forks = kwargs.pop("column_order", None), kwargs.pop("python_multiprocessing", None)
        for name, value in kwargs.items():
            if name not in ("max_rowsize", "offload") and (name, value) != ("callbacks", None):
                raise TypeError(f"'map' takes no argument {name!r}")
        inputs = as_names(input_columns or self._names[0])
        outputs, places = as_names(output_columns or inputs), self._places(inputs)
        others = [place for place in range(len(self._names)) if place not in places]
        names = as_names([*outputs, *(self._names[place] for place in others)])

        steps = steps_of(operations)
        finish = functools.partial(
            as_row, names=outputs, what="the last operation of 'map'", copy=not steps[-1].is_own
        )
        mapper = Mapper(steps, finish, num_parallel_workers, forks)

        def select(row: Row) -> Row:
            return tuple(row[place] for place in places)

        def rows(now: Pass) -> Iterator[Row]:
            for _, results, row in mapper(self._rows(now), select, now, self._shard, self._depth + 1):
                yield like(row, (*results, *(row[place] for place in others)))

        mapped = Dataset(names, rows, self._size, self)
        return mapped.project(column_order or self._order_after(inputs, outputs))

    def _order_after(self, inputs: Sequence[str], outputs: Sequence[str]) -> list[str]:
        """The columns after a function: its outputs take the places of as many inputs, or else come first."""
        if len(inputs) != len(outputs):
            return [*outputs, *(name for name in self._names if name not in inputs)]
        renamed = dict(zip(inputs, outputs, strict=True))
        return [renamed.get(name, name) for name in self._names]

    def project(self, columns: Names) -> Dataset:
        """Only these columns, in this order."""
        places = self._places(names := as_names(columns))

        def rows(now: Pass) -> Iterator[Row]:
            return (like(row, (row[place] for place in places)) for row in self._rows(now))

        return Dataset(names, rows, self._size, self)

    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_workers: int | None = None,
        *,
        per_batch_map: Callable[..., Any] | None = None,
        input_columns: Names | None = None,
        output_columns: Names | None = None,
        python_multiprocessing: bool = False,
        max_rowsize: int | None = None,
    ) -> Dataset:
        """Stack each `batch_size` rows. The last batch may be smaller, unless `drop_remainder`.

        `per_batch_map` first gets a list of rows for each of `input_columns`, by default all, and a `BatchInfo`.
        It gives the rows of each of `output_columns`, and runs in the reading thread.
        """
        if per_batch_map is None:
            return self._batched(batch_size, drop_remainder, num_parallel_workers)
        inputs = as_names(input_columns or self._names)
        outputs = as_names(output_columns or inputs)
        batched = self._batched(batch_size, drop_remainder, None, inputs)

        def rows(now: Pass) -> Iterator[Row]:
            for number, row in enumerate(batched._rows(now)):
                yield like(row, (*row, BatchInfo(now.key[0], number)))  # type: ignore[arg-type]

        return Dataset([*self._names, _INFO], rows, batched._size, batched).map(
            then_stacked(per_batch_map, outputs),
            [*inputs, _INFO],
            outputs,
            num_parallel_workers,
            column_order=self._order_after(inputs, outputs),
            python_multiprocessing=False,
        )

    def _batched(
        self, batch_size: int, drop_remainder: bool, workers: int | None, as_lists: Sequence[str] = ()
    ) -> Dataset:
        at_least("batch_size", batch_size)
        threads = at_least("num_parallel_workers", 1 if workers is None else workers)
        fewest = batch_size if typed("drop_remainder", drop_remainder, bool) else 1

        def inner(tail: Tail) -> Tail:
            """Without a remainder all batches have one shape, so no shard may be padded."""
            return Tail.DROPPED if drop_remainder and tail is Tail.PADDED else tail

        def column(name: str, values: Sequence[np.ndarray]) -> Any:
            return list(values) if name in as_lists else stacked(name, values)

        def stack(_: int, group: Sequence[Row]) -> Row:
            own, average = (sum(each) / batch_size for each in zip(*map(shares, group), strict=True))
            group = [row for row in group if shares(row)[0]] or group
            return with_shares(map(column, self._names, zip(*group, strict=True)), own, average)

        def rows(now: Pass) -> Iterator[Row]:
            before = now._replace(tail=inner(now.tail), batch_rows=now.batch_rows * batch_size)
            remaining = iter(self._rows(before))
            groups = iter(lambda: tuple(itertools.islice(remaining, batch_size)), ())
            jobs = (Job(0, group, None) for group in groups if len(group) >= fewest)
            return (job.values for job in beside_workers(stack, jobs, now, threads))

        def size(tail: Tail) -> int:
            count = self._size(inner(tail))
            return -1 if count < 0 else (count + batch_size - fewest) // batch_size

        batched = Dataset(self._names, rows, size, self)
        batched._batch_size = batch_size
        return batched

    def repeat(self, count: int | None = None) -> Dataset:
        """So many passes as one, each shuffled anew. With None or -1 it never ends, and its size is -1."""
        times = -1 if count in (None, -1) else at_least("count", count)

        def rows(now: Pass) -> Iterator[Row]:
            for turn in itertools.count() if times < 0 else range(times):
                remaining = iter(self._rows(now._replace(key=(*now.key, turn))))
                if (first := next(remaining, None)) is None:
                    return
                yield from itertools.chain([first], remaining)

        def size(tail: Tail) -> int:
            return -1 if min(times, self._size(tail)) < 0 else times * self._size(tail)

        repeated = Dataset(self._names, rows, size, self)
        repeated._repeat_count = times
        return repeated

    def take(self, count: int = -1) -> Dataset:
        """The first `count` rows; with -1, all."""
        if count == -1:
            return self
        at_least("count", count)

        def rows(now: Pass) -> Iterator[Row]:
            return itertools.islice(self._rows(now), count)

        def size(tail: Tail) -> int:
            return sum(1 for _ in rows(Pass((0,), tail, Shared())))  # the source may have no end to count to

        return Dataset(self._names, rows, size, self)

    def skip(self, count: int) -> Dataset:
        """All rows but the first `count`."""
        at_least("count", count, 0)

        def size(tail: Tail) -> int:
            return -1 if self._size(tail) < 0 else max(self._size(tail) - count, 0)

        return Dataset(self._names, lambda now: itertools.islice(self._rows(now), count, None), size, self)

    def filter(
        self,
        predicate: Callable[..., Any],
        input_columns: Names | None = None,
        num_parallel_workers: int | None = None,
    ) -> Dataset:
        """The rows for whose `input_columns`, by default all, `predicate` is true. Its size takes a pass."""
        if self._shard.total > 1:
            raise RuntimeError(
                "a sharded dataset can't be filtered, as the ranks' sizes would differ: filter its source"
            )
        places = self._places(as_names(input_columns or self._names))

        def rows(now: Pass) -> Iterator[Row]:
            return (row for row in self._rows(now) if predicate(*(row[place] for place in places)))

        def size(tail: Tail) -> int:
            return -1 if self._size(tail) < 0 else sum(1 for _ in rows(Pass((0,), tail, Shared())))

        return Dataset(self._names, rows, size, self)

    def rename(self, input_columns: Names, output_columns: Names) -> Dataset:
        old, new = as_names(input_columns), as_names(output_columns)
        if len(old) != len(new):
            raise ValueError(f"'rename' needs a new name for each of {old}, but got {new}")
        renamed = dict(zip(self._places(old), new, strict=True))
        names = as_names([renamed.get(place, name) for place, name in enumerate(self._names)])
        return Dataset(names, self._rows, self._size, self)

    def concat(self, datasets: Dataset | Sequence[Dataset]) -> Dataset:
        """Its rows, and then those of each of the others, which have the same columns."""
        parts = [self, *([datasets] if isinstance(datasets, Dataset) else datasets)]
        if len({(frozenset(part._names), part._shard.number, part._shard.total) for part in parts}) > 1:
            raise ValueError("'concat' needs datasets with the same columns, 'num_shards' and 'shard_id'")
        parts = [part.project(self._names) for part in parts]

        def size(tail: Tail) -> int:
            sizes = [part._size(tail) for part in parts]
            return -1 if min(sizes) < 0 else sum(sizes)

        def rows(now: Pass) -> Iterator[Row]:
            for number, part in enumerate(parts):  # each draws its own random numbers
                yield from part._rows(now._replace(key=(*now.key, number)))

        return Dataset(self._names, rows, size, max(parts, key=lambda part: part._shard.is_shuffled))

    __add__ = concat

    def zip(self, datasets: Dataset | Sequence[Dataset]) -> Dataset:
        """Its columns beside those of the others, as far as the shortest goes. Sources of one size shuffle alike."""
        parts = [self, *([datasets] if isinstance(datasets, Dataset) else datasets)]
        if len({(part._shard.number, part._shard.total) for part in parts}) > 1:
            raise ValueError("'zip' needs datasets with the same 'num_shards' and 'shard_id'")

        def size(tail: Tail) -> int:
            return min((count for part in parts if (count := part._size(tail)) >= 0), default=-1)

        def rows(now: Pass) -> Iterator[Row]:
            for group in zip(*(part._rows(now) for part in parts), strict=False):
                own, average = map(min, zip(*map(shares, group), strict=True))
                yield with_shares(itertools.chain(*group), own, average)

        names = as_names([name for part in parts for name in part._names])
        return Dataset(names, rows, size, max(parts, key=lambda part: part._shard.is_shuffled))

    def apply(self, apply_func: Callable[[Dataset], Dataset]) -> Dataset:
        return apply_func(self)

    def split(self, sizes: Sequence[float], randomize: bool = True) -> tuple[Dataset, ...]:
        """Parts with so many rows, or such fractions of them. No row is ever in two. Shard them afterwards."""
        if self._shard.total > 1:
            raise RuntimeError(
                "a sharded dataset can't be split: split it whole, then call use_sampler on a part"
            )
        seed = config.get_seed()
        parts = split_positions(self.get_dataset_size(), sizes, seed if randomize else None)
        return tuple(self._part(positions, seed, randomize) for positions in parts)

    def _part(self, positions: np.ndarray, seed: int, randomize: bool) -> Dataset:
        is_kept = np.bincount(positions).astype(bool)

        def rows(now: Pass) -> Iterator[Row]:
            return itertools.compress(self._rows(now._replace(order_seed=seed)), is_kept)

        return Dataset(self._names, rows, lambda _: len(positions), self)


def zip_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """The columns of all the datasets side by side, as far as the shortest goes."""
    return datasets[0].zip(datasets[1:])
