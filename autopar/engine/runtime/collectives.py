"""The collective primitives as MPI calls, with their arguments bound once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..ir.factors import Combine
from ..ir.primitives.collective import (
    AllGather,
    AllReduce,
    AllToAll,
    BroadcastFrom,
    Collective,
    ReduceScatter,
)
from ..ir.types import BOOL, accumulator, is_float
from .mailboxes import mailboxes_of
from .transfers import as_bytes
from .world import join

Bound = Callable[[], None]

_LARGE_BYTES = 128 << 10
"""From this size, mailboxes are faster than MPI's calls."""

_UFUNCS: dict[Combine, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def bind_collective(primitive: Collective, operands: list[np.ndarray], results: list[np.ndarray]) -> Bound:
    """A call that carries out the primitive on these arrays. The group's ranks must bind it together."""
    (sent,), (received,) = operands, results
    if isinstance(primitive, AllReduce | ReduceScatter) and (wide := accumulator(sent.dtype)) != sent.dtype:
        wide_sent, wide_received = np.empty(sent.shape, wide), np.empty(received.shape, wide)
        return _in_turn(
            functools.partial(np.copyto, wide_sent, sent),
            bind_collective(primitive, [wide_sent], [wide_received]),
            functools.partial(np.errstate(over="ignore")(np.copyto), received, wide_received, "unsafe"),
        )
    # For these three, all ranks have the same size here, and so make the same choice.
    is_large = max(sent.nbytes, received.nbytes) >= _LARGE_BYTES
    if (
        isinstance(primitive, AllReduce | ReduceScatter | AllGather)
        and is_large
        and mailboxes_of(primitive.group)
    ):
        return _through_mailboxes(primitive, sent, received)
    return _through_mpi(primitive, sent, received)


def _through_mpi(primitive: Collective, sent: np.ndarray, received: np.ndarray) -> Bound:
    world = join()
    group, watched = world.group(primitive.group), functools.partial(world.watched, primitive.group)

    def runs(array: np.ndarray, rows: Sequence[int]) -> tuple[Any, ...]:
        return as_bytes(array), [count * array.itemsize for count in _elements(array, rows)], world.mpi.BYTE

    match primitive:
        case AllReduce(combine=combine):
            return watched(group.Allreduce, _flat(sent), _flat(received), _operation(combine, sent.dtype))
        case ReduceScatter(sizes=sizes, combine=combine):
            arguments = _flat(sent), _flat(received), _elements(sent, sizes), _operation(combine, sent.dtype)
            return watched(group.Reduce_scatter, *arguments)
        case AllGather(sizes=sizes):
            return watched(group.Allgatherv, as_bytes(sent), runs(received, sizes))
        case AllToAll(send=send, receive=receive):
            return watched(group.Alltoallv, runs(sent, send), runs(received, receive))
        case BroadcastFrom(root=root):
            copy = [functools.partial(np.copyto, received, sent)] if root == primitive.rank else []
            return _in_turn(*copy, watched(group.Bcast, as_bytes(received), primitive.group.index(root)))
    raise TypeError(f"the runtime can't carry out the collective {primitive.name}")


def _through_mailboxes(
    primitive: AllReduce | ReduceScatter | AllGather, sent: np.ndarray, received: np.ndarray
) -> Bound:
    boxes, me = mailboxes_of(primitive.group), primitive.position
    assert boxes is not None

    def pieces(array: np.ndarray) -> list[list[np.ndarray]]:
        if isinstance(primitive, AllReduce):
            return boxes.pieces(np.array_split(_flat(array), len(primitive.group)))
        return boxes.pieces(np.split(_flat(array), np.cumsum(_elements(array, primitive.sizes))[:-1]))

    def own(array: np.ndarray, rounds: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        """This rank's part, cut as it is in those rounds."""
        return np.split(_flat(array), np.cumsum([len(each[me]) for each in rounds])[:-1])

    if isinstance(primitive, AllGather):
        whole = pieces(received)
        rounds = [boxes.gathering(*pair) for pair in zip(own(sent, whole), whole, strict=True)]
        return boxes.bind(rounds, sent.dtype)
    combine, whole = _UFUNCS[primitive.combine], pieces(sent)
    if isinstance(primitive, ReduceScatter):
        rounds = [boxes.reducing(combine, *pair) for pair in zip(whole, own(received, whole), strict=True)]
        return boxes.bind(rounds, sent.dtype)
    rounds = []
    for parts, totals in zip(whole, pieces(received), strict=True):
        rounds += [boxes.reducing(combine, parts, totals[me]), boxes.gathering(totals[me], totals)]
    return boxes.bind(rounds, sent.dtype)


def _flat(array: np.ndarray) -> np.ndarray:
    return as_bytes(array).view(array.dtype)


def _elements(array: np.ndarray, rows: Sequence[int]) -> list[int]:
    return [count * math.prod(array.shape[1:]) for count in rows]


@functools.cache
def _operation(combine: Combine, dtype: np.dtype) -> Any:
    mpi = join().mpi
    if dtype == BOOL:
        return mpi.LOR if combine in ("sum", "max") else mpi.LAND
    if combine in ("sum", "prod") or not is_float(dtype):
        return getattr(mpi, combine.upper())

    # MPI's own would keep a NaN on some ranks and drop it on others.
    def apply(operand: Any, result: Any, datatype: Any) -> None:
        target = np.frombuffer(result, dtype)
        _UFUNCS[combine](np.frombuffer(operand, dtype), target, out=target)

    return mpi.Op.Create(apply, commute=True)


def _in_turn(*calls: Callable[[], Any]) -> Bound:
    def run() -> None:
        for call in calls:
            call()

    return run
