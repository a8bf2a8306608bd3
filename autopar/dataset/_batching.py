"""Making one row of a batch's rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class BatchInfo(NamedTuple):
    """The last argument of a `per_batch_map`. Both numbers count from 0."""

    epoch: int
    batch: int

    def get_epoch_num(self) -> int:
        return self.epoch

    def get_batch_num(self) -> int:
        return self.batch


def stacked(name: str, values: Sequence[Any]) -> np.ndarray:
    if len(shapes := {np.shape(value) for value in values}) > 1:
        raise RuntimeError(
            f"column {name!r} has shapes {sorted(shapes)} in one batch: pad them to one in 'map'"
        )
    return np.stack(values)


def then_stacked(per_batch_map: Callable[..., Any], names: Sequence[str]) -> Callable[..., tuple[Any, ...]]:
    """`per_batch_map`, with each column that it gives as one array."""

    def apply(*arguments: Any) -> tuple[Any, ...]:
        columns = result if isinstance(result := per_batch_map(*arguments), tuple) else (result,)
        if len(columns) != len(names):
            raise RuntimeError(
                f"'per_batch_map' should give a tuple with the rows of each of {list(names)}, but gave {len(columns)}"
            )
        return tuple(
            rows if isinstance(rows, np.ndarray) else stacked(name, rows)
            for name, rows in zip(names, columns, strict=True)
        )

    return apply
