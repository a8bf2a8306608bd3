"""Where rows come from, and how they are dealt out to shards."""

import copy
import gzip
import inspect
import itertools
import math
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..ops._settings import at_least
from ._passes import Pass, Row, Shard, Tail, with_shares
from .pipeline import Dataset, Names, as_names, as_row, ignore_workers

__all__ = ["GeneratorDataset", "MnistDataset", "NumpySlicesDataset"]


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
    # A generator or a `zip` can be read only once, so its items are kept. A class's own `__iter__` starts over.
    if isinstance(source, Iterator) and not inspect.isfunction(type(source).__iter__):
        (kept,) = itertools.tee(map(copy.deepcopy, source), 1)
        return lambda: copy.copy(kept)
    if isinstance(source, Iterable):
        return lambda: source
    if not callable(source):
        raise TypeError(f"'source' should be indexable, iterable or a generator function, but got {source!r}")
    return source


class GeneratorDataset(Dataset):
    """Rows from Python: an object with `__getitem__` and `__len__`, an iterable, or a generator function.

    The first kind is shuffled unless `shuffle=False`. Shard `shard_id` gets every `num_shards`-th row, at most
    `num_samples` of them. `sampler` lists the indices to read instead.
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
        sampler: Iterable[int] | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        python_multiprocessing: bool = True,
    ) -> None:
        ignore_workers(num_parallel_workers)  # without which `python_multiprocessing` means nothing
        if not column_names or schema is not None:
            raise ValueError("a GeneratorDataset needs 'column_names', and takes no 'schema'")
        if (num_shards is None) != (shard_id is None):
            raise RuntimeError("give 'num_shards' and 'shard_id' together")
        shards = at_least("num_shards", 1 if num_shards is None else num_shards)
        if (shard := at_least("shard_id", shard_id or 0, 0)) >= shards:
            raise ValueError(f"'shard_id' should be less than 'num_shards', but got {shard} and {shards}")
        limit = at_least("num_samples", num_samples or 0, 0) or None
        names = as_names(column_names)
        types = column_types or [None] * len(names)

        def converted(item: Any) -> Row:
            return tuple(map(np.asarray, as_row(item, names, "the source"), types))

        if hasattr(source, "__getitem__") and hasattr(source, "__len__"):
            is_shuffled = sampler is None if shuffle is None else shuffle
            mine = Shard(shard, shards, is_shuffled)
            order = np.arange(len(source)) if sampler is None else np.fromiter(sampler, np.int64)

            def items(now: Pass) -> Iterable[Any]:
                indices = now.random().permutation(order) if is_shuffled else order
                read = now.with_own_numbers(lambda index: converted(source[index]), mine, 0)
                return _dealt(map(int, indices), mine, now.tail, read)

            total: Callable[[], int] = order.__len__
        else:
            if sampler is not None:
                raise ValueError("'sampler' needs a source with __getitem__ and __len__")
            if shuffle:
                raise ValueError(
                    "shuffle=True needs a source with __getitem__ and __len__: leave it out, and call .shuffle(n)"
                )
            restart, mine = _restartable(source), Shard(shard, shards)

            def items(now: Pass) -> Iterable[Any]:
                return _dealt(map(converted, restart()), mine, now.tail, tuple)

            def total() -> int:
                if hasattr(source, "__len__"):
                    return len(source)
                return sum(1 for _ in itertools.islice(restart(), limit and limit * shards))

        def size(tail: Tail) -> int:
            return min(
                (total() + (0 if tail is Tail.DROPPED else shards - 1)) // shards, limit or sys.maxsize
            )

        super().__init__(names, lambda now: itertools.islice(items(now), limit), size)
        self._shard = mine


class _Slices:
    def __init__(self, columns: Iterable[Any]) -> None:
        self._columns = [np.asarray(column) for column in columns]
        lengths = [len(column) for column in self._columns]
        if len(set(lengths)) != 1:
            raise ValueError(f"the columns should have one length, but have lengths {lengths}")

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, index: int) -> Row:
        return tuple(column[index] for column in self._columns)


class NumpySlicesDataset(GeneratorDataset):
    """The rows of arrays: of one, of a tuple of them or of a dict. Then come `GeneratorDataset`'s arguments,
    from `num_samples` on."""

    def __init__(self, data: Any, column_names: Names | None = None, *others: Any, **options: Any) -> None:
        if isinstance(data, Mapping):
            column_names, data = column_names or list(data), tuple(data.values())
        columns = data if isinstance(data, tuple) else (data,)
        names = as_names(column_names or [f"column_{place}" for place in range(len(columns))])
        if len(names) != len(columns):
            raise ValueError(
                f"there are {len(names)} column names, but {len(columns)} columns: give them as a tuple"
            )
        super().__init__(_Slices(columns), names, None, None, *others, **options)


class MnistDataset(NumpySlicesDataset):
    """MNIST's IDX files in a folder, gzipped or not: "image" is uint8 [28, 28, 1], and "label" uint32.

    `usage` is "train", "test" or "all", which is whichever of the two the folder has.
    """

    def __init__(
        self,
        dataset_dir: str | os.PathLike[str],
        usage: str | None = None,
        *others: Any,
        **options: Any,
    ) -> None:
        prefixes = {"train": ["train"], "test": ["t10k"], "all": ["t10k", "train"]}.get(usage or "all")
        if prefixes is None:
            raise ValueError(f"'usage' should be 'train', 'test' or 'all', but got {usage!r}")
        folder = Path(dataset_dir)
        present = [prefix for prefix in prefixes if _find(folder, f"{prefix}-images")] or prefixes[-1:]
        images = np.concatenate([_read_idx(folder, f"{prefix}-images", 3) for prefix in present])
        labels = np.concatenate([_read_idx(folder, f"{prefix}-labels", 1) for prefix in present])
        super().__init__(
            {"image": images[..., None], "label": labels.astype(np.uint32)}, None, *others, **options
        )


def _find(folder: Path, stem: str) -> Path | None:
    return min((path for path in folder.glob(f"{stem}[-.]idx?-ubyte*") if path.is_file()), default=None)


def _read_idx(folder: Path, stem: str, ndim: int) -> np.ndarray:
    if (path := _find(folder, stem)) is None:
        raise ValueError(f"there is no file {stem}-idx{ndim}-ubyte in {folder}")
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged ({error}): download it again") from None
    start = 4 + 4 * ndim
    shape = [int.from_bytes(data[place : place + 4]) for place in range(4, start, 4)]
    if data[:4] != bytes([0, 0, 8, ndim]) or len(data) != start + math.prod(shape):
        raise ValueError(f"{path} is cut short, or is not an IDX file of bytes: download it again")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
