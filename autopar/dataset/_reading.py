"""Reading a dataset: the count of its passes, and Tensors that are marked as its rows."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..common.tensor import Tensor
from ..engine.capture.state import peek
from ..engine.ir.graph import Rows
from ..engine.ir.origin import user_line
from ..engine.runtime import replicas
from ..engine.runtime.batch_inputs import latest_rows
from ._draws import advance_globals, drop_waiting_normal
from ._passes import Pass, Row, Shard, Shared, Tail, is_replica, joins_rows, shares, usual_tail

_EMPTY_BATCH = (
    "shard {shard.number} of {shard.total} is one row short, and has none for a batch that other ranks have. "
    "In data_parallel, batch with drop_remainder=True or with another size, or give 'num_samples'."
)


Names = str | Sequence[str]


def as_names(names: Names) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    if len(set(listed)) < len(listed):
        raise ValueError(f"column names should differ, but got {listed}")
    return listed


class Readable:
    """The part of a Dataset that describes its rows, chooses its next pass, and reads it."""

    def __init__(
        self,
        names: Sequence[str],
        rows: Callable[[Pass], Iterable[Row]],
        size: Callable[[Tail], int],
        parent: Readable | None = None,
    ) -> None:
        self._names, self._rows, self._size = list(names), rows, functools.cache(size)
        self._depth: int = parent._depth + 1 if parent else 0
        self._batch_size: int = parent._batch_size if parent else 1
        self._repeat_count: int = parent._repeat_count if parent else 1
        self._classes: dict[str, int] = parent._classes if parent else {}
        self._shard: Shard = parent._shard if parent else Shard()
        self._source: Readable = parent._source if parent else self
        self._unused_pass = 0
        """Of a source: where a new stage starts, so that a pipeline that is built each epoch is shuffled anew."""
        self._looks: dict[tuple[str, int], int] = {}
        """Of a source: the pass of which each line last read only the first row."""
        self._passes = self._source._unused_pass
        self._is_new, self._salt = True, 0

    @property
    def _passes(self) -> int:
        """The number of the pass under way, or else of the next."""
        return self._number

    @_passes.setter
    def _passes(self, number: int) -> None:
        self._number, self._is_spent, self._is_new = number, False, False
        self._begun_at: set[tuple[str, int]] = set()

    def _first_row(self) -> Row:
        return next(iter(self._rows(Pass((self._passes,), Tail.REPEATED, Shared()))), ())

    def _read(self, number: int) -> Iterator[Row]:
        """The rows of a pass. Its workers end with it."""
        with contextlib.closing(Shared(reads_ahead=True)) as shared:
            for count, row in enumerate(self._rows(Pass((number,), usual_tail(), shared, self._salt))):
                # Another dataset should draw other numbers. Ranks' generators must stay alike, though.
                if count == 1 and shared.has_drawn and not self._shard.is_stated:
                    advance_globals()
                if count and shared.has_swapped:  # whether or not workers computed this row
                    drop_waiting_normal()
                yield row
                shared.is_look = False
            if shared.has_swapped:
                drop_waiting_normal()

    def _next_pass(self, as_arrays: bool = False) -> Iterator[tuple[Any, ...]]:
        """The rows of a new pass, as Tensors. One that is left early counts too, unless it was only a look.

        A look takes one row, and one rank may have it alone. Another from the same line shows a loop over epochs.
        """
        line, source = user_line(), self._source
        if self._is_spent or line in self._begun_at:
            self._passes += 1
        elif self._is_new:
            self._passes = max(self._passes, source._looks.get(line, -1) + 1)
        self._begun_at.add(line)
        number, shard, origin = self._passes, self._shard, None
        source._looks[line] = number
        if shard.total > 1 and joins_rows():
            origin = Rows(shard.number, shard.total, number if shard.is_shuffled else 0)
        for count, row in enumerate(self._read(number)):
            self._is_spent |= count > 0 and number == self._passes
            if count == 1:
                source._unused_pass = number + 1
                source._looks.pop(line, None)
            own, average = shares(row)
            if not own and is_replica():  # its own mean of no rows would be NaN
                raise ValueError(_EMPTY_BATCH.format(shard=shard))
            if not own and not joins_rows():
                continue
            row = row if own else tuple(column[:0] if column.ndim else column for column in row)
            if origin:
                latest_rows[:] = row
            with replicas.weighing(own / average):
                yield row if as_arrays else tuple(map(functools.partial(_tensor, origin), self._names, row))
        source._looks.pop(line, None)
        self._passes = source._unused_pass = max(self._passes, number + 1)

    def _places(self, names: Sequence[str]) -> list[int]:
        for name in names:
            if name not in self._names:
                raise ValueError(f"there is no column {name!r}: the columns are {self._names}")
        return [self._names.index(name) for name in names]

    def create_tuple_iterator(
        self,
        columns: Names | None = None,
        num_epochs: int = -1,
        output_numpy: bool = False,
        do_copy: bool = False,
    ) -> Iterator[list[Any]]:
        """Gives each row as a list of new Tensors. After the last it starts again, for `num_epochs` passes."""
        places = self._places(as_names(columns or self._names))
        return PassIterator(
            lambda: self._next_pass(output_numpy), num_epochs, lambda row: [row[place] for place in places]
        )

    def create_dict_iterator(
        self, num_epochs: int = -1, output_numpy: bool = False, do_copy: bool = False
    ) -> Iterator[dict[str, Any]]:
        """The same, with each row as a dict by column name."""
        return PassIterator(
            lambda: self._next_pass(output_numpy),
            num_epochs,
            lambda row: dict(zip(self._names, row, strict=True)),
        )

    def __iter__(self) -> Iterator[list[Any]]:
        return self.create_tuple_iterator(num_epochs=1)

    def get_dataset_size(self) -> int:
        """The number of rows in a pass, which after `batch` are batches. It is the same for every shard."""
        return self._size(usual_tail())

    __len__ = get_dataset_size

    def get_col_names(self) -> list[str]:
        return list(self._names)

    def num_classes(self) -> int | None:
        """The number of an `ImageFolderDataset`'s classes."""
        return len(self.get_class_indexing()) or None

    def get_class_indexing(self) -> dict[str, int]:
        """An `ImageFolderDataset`'s label for each folder."""
        return dict(self._classes)

    def get_batch_size(self) -> int:
        return self._batch_size

    def get_repeat_count(self) -> int:
        return self._repeat_count

    def output_shapes(self) -> list[list[int]]:
        return [list(column.shape) for column in self._first_row()]

    def output_types(self) -> list[np.dtype]:
        return [column.dtype for column in self._first_row()]

    def reset(self) -> None:
        """Does nothing: each pass starts from the beginning."""


def _tensor(origin: Rows | None, name: str, column: np.ndarray) -> Tensor:
    if column.dtype.kind in "OSU":
        raise TypeError(
            f"column {name!r} holds strings or Python objects, which a Tensor can't. Convert it in 'map', leave it "
            "out with 'project', or read with output_numpy=True."
        )
    tensor = Tensor(column)
    peek(tensor).rows = origin._replace(length=len(column)) if origin and column.ndim else None
    return tensor


class PassIterator:
    """Stops at the end of each pass, and can then be iterated again."""

    def __init__(
        self, start: Callable[[], Iterator[Any]], passes: int, convert: Callable[[Any], Any]
    ) -> None:
        self._start, self._passes_left, self._convert = start, passes, convert
        self._remaining: Iterator[tuple[Any, ...]] | None = None

    def __iter__(self) -> PassIterator:
        return self

    def __next__(self) -> Any:
        if self._remaining is None:
            if not self._passes_left:
                raise RuntimeError("the iterator has made its 'num_epochs' passes: create another")
            self._remaining, self._passes_left = self._start(), self._passes_left - 1
        if (row := next(self._remaining, None)) is None:
            self._remaining = None
            raise StopIteration
        return self._convert(row)
