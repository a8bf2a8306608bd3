"""What a dataset's reader gets: an iterator, and Tensors that are marked as its rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..common.tensor import Tensor
from ..engine.capture.state import peek
from ..engine.ir.graph import Rows


def as_tensor(column: np.ndarray, origin: Rows | None) -> Tensor:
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
