"""Batches from a dataset to a network, with the ranks kept in step.

Where each rank feeds its own rows, a compiled step takes as many from each. When they have unequal numbers,
as at the end of the data, they pool their rows, and each feeds all of them. So none is lost or repeated.
"""

import base64
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import context
from ..common.tensor import Tensor
from ..dataset import Dataset
from ..engine.capture.trees import leaves, map_leaves
from ..engine.runtime import world
from ..engine.runtime.launch import LAUNCH


@dataclass(frozen=True)
class Batch:
    columns: tuple[Any, ...]
    is_pooled: bool = False

    def feed(self, network: Callable[..., Any]) -> Any:
        if not self.is_pooled:
            return network(*self.columns)
        context.set_auto_parallel_context(full_batch=True)
        try:
            return network(*self.columns)
        finally:
            context.set_auto_parallel_context(full_batch=False)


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
    pools = options.tensors_are_global and not options.full_batch and _has_company()
    rows: Iterable[Any] = dataset
    if isinstance(dataset, Dataset):
        rows = dataset._next_pass(padded=not pools)
    elif hasattr(dataset, "create_tuple_iterator"):
        rows = dataset.create_tuple_iterator()
    mine = map(_columns, rows)
    try:
        yield from _in_step(mine) if pools else map(Batch, mine)
    finally:
        if hasattr(dataset, "reset"):
            dataset.reset()


def on_any_rank(is_so: bool) -> bool:
    """Whether it is so on any rank of the job. All of them must ask."""
    if not _has_company():
        return is_so
    if world.join().all_at(world.token_of("asks whether to stop", is_so)):
        return is_so
    return any(world.join().exchange("ended a step of a Model", is_so))


def _has_company() -> bool:
    is_alone = context.get_auto_parallel_context("parallel_mode") == context.ParallelMode.STAND_ALONE
    return LAUNCH.ranks > 1 and not is_alone and not context.get_context("precompile_only")


def _columns(row: Any) -> tuple[Any, ...]:
    return map_leaves(Tensor, tuple(row) if isinstance(row, tuple | list) else (row,), np.ndarray)


def _in_step(mine: Iterator[tuple[Any, ...]]) -> Iterator[Batch]:
    ranks = world.join()
    for columns in itertools.chain(mine, itertools.repeat(())):
        if ranks.all_at(world.token_of("has a batch", [tensor.shape for tensor in leaves(columns)])):
            if not columns:
                return
            yield Batch(columns)
        else:
            parts = ranks.exchange("took a batch for a Model", [_packed(column) for column in columns])
            pooled = (list(map(_unpacked, pieces)) for pieces in zip(*filter(None, parts), strict=True))
            yield Batch(tuple(map(_joined, pooled)), is_pooled=True)


def _packed(column: Any) -> tuple[str, tuple[int, ...], str]:
    array = Tensor(column).asnumpy()
    return array.dtype.name, array.shape, base64.b64encode(array.tobytes()).decode()


def _unpacked(packed: tuple[str, Sequence[int], str]) -> np.ndarray:
    dtype, shape, data = packed
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape)


def _joined(pieces: Sequence[np.ndarray]) -> Tensor:
    if len({piece.shape[1:] for piece in pieces}) > 1:
        shapes = " and ".join(str(piece.shape) for piece in pieces)
        raise ValueError(
            f"the ranks' batches should differ only in their first axis, but have shapes {shapes}"
        )
    return Tensor(np.concatenate(pieces) if pieces[0].ndim else pieces[0])
