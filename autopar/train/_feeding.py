"""Batches from a dataset to a network, with the ranks kept in step.

Where each rank feeds its own rows, one whose data has run out goes on with batches of no rows until all are
done. So none is lost or repeated.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .. import context
from ..common.tensor import Tensor
from ..dataset import Dataset
from ..dataset._passes import joins_rows
from ..engine.capture.trees import map_leaves
from ..engine.distributed import world
from ..engine.distributed.launch import LAUNCH

Batch = tuple[Any, ...]


def size_of(dataset: Any) -> int:
    """The number of batches."""
    if hasattr(dataset, "get_dataset_size"):
        return dataset.get_dataset_size()
    if not isinstance(dataset, Sequence):
        raise TypeError(
            f"the data should be a Dataset or a list of batches, but got {type(dataset).__name__}"
        )
    return len(dataset)


def batches(dataset: Any) -> Generator[Batch, None, None]:
    """One pass over a Dataset, over anything with its `create_tuple_iterator`, or over a list."""
    options = context._options()
    may_run_out = joins_rows() and not (options.full_batch or options.input_slices)
    rows: Iterable[Any] = dataset
    if isinstance(dataset, Dataset):
        rows = dataset._next_pass()
    elif hasattr(dataset, "create_tuple_iterator"):
        rows = dataset.create_tuple_iterator()
    mine = map(_columns, rows)
    try:
        yield from _in_step(mine) if may_run_out else mine
    finally:
        if hasattr(dataset, "reset"):
            dataset.reset()


def on_any_rank(is_so: bool) -> bool:
    """Whether it is so on any rank of the job. All of them must ask."""
    if not has_company():
        return is_so
    if world.join().checked_barrier(world.fingerprint_of("asks whether to stop", is_so)):
        return is_so
    return any(world.join().all_gather_object("ended a step of a Model", is_so))


def from_all_ranks(detail: Any) -> list[Any]:
    """The `detail` of each rank that trains with this one, by way of JSON. All of them must ask."""
    return world.join().all_gather_object("recorded a Model's place", detail) if has_company() else [detail]


def has_company() -> bool:
    """Whether other ranks train with this one."""
    is_alone = context.get_auto_parallel_context("parallel_mode") == context.ParallelMode.STAND_ALONE
    return LAUNCH.ranks > 1 and not is_alone and not context.get_context("precompile_only")


def _columns(row: Any) -> Batch:
    return map_leaves(Tensor, tuple(row) if isinstance(row, tuple | list) else (row,), np.ndarray)


def _in_step(mine: Iterator[Batch]) -> Iterator[Batch]:
    ranks = world.join()
    for columns in itertools.chain(mine, itertools.repeat(())):
        if not ranks.checked_barrier(world.fingerprint_of("has a batch", bool(columns))):
            outlines = ranks.all_gather_object("took a batch for a Model", list(map(_outline, columns)))
            columns = columns or tuple(_without_rows(*outline) for outline in next(filter(None, outlines)))
        if not columns:
            return
        yield columns


def _outline(column: Any) -> tuple[str | None, tuple[int, ...], Any]:
    """Its dtype, if it is a tensor; its shape; and its value, if it has no rows."""
    if not isinstance(column, Tensor):
        return None, (), column.item() if isinstance(column, np.generic) else column
    return column.asnumpy().dtype.name, column.shape, 0 if column.ndim else column.item()


def _without_rows(dtype: str | None, shape: Sequence[int], value: Any) -> Any:
    return Tensor(np.full((0, *shape[1:]) if shape else (), value, dtype)) if dtype else value
