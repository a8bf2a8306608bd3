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
from .transfers import as_bytes
from .world import join

Bound = Callable[[], None]


def bind_collective(primitive: Collective, operands: list[np.ndarray], results: list[np.ndarray]) -> Bound:
    """A call that carries out the primitive on these arrays. The group's ranks must bind it together."""
    (sent,), (received,) = operands, results
    world = join()
    group = world.group(primitive.group)

    def runs(array: np.ndarray, rows: Sequence[int]) -> tuple[Any, ...]:
        return as_bytes(array), _elements(array, rows, array.itemsize), world.mpi.BYTE

    match primitive:
        case AllReduce(combine=combine):
            return _reducing(group.Allreduce, combine, sent, received)
        case ReduceScatter(sizes=sizes, combine=combine):
            scatter = functools.partial(group.Reduce_scatter, recvcounts=_elements(sent, sizes))
            return _reducing(scatter, combine, sent, received)
        case AllGather(sizes=sizes):
            return functools.partial(group.Allgatherv, as_bytes(sent), runs(received, sizes))
        case AllToAll(send=send, receive=receive):
            return functools.partial(group.Alltoallv, runs(sent, send), runs(received, receive))
        case BroadcastFrom(root=root):
            copy = [functools.partial(np.copyto, received, sent)] if root == primitive.rank else []
            return _in_turn(
                *copy, functools.partial(group.Bcast, as_bytes(received), primitive.group.index(root))
            )
    raise TypeError(f"the runtime can't carry out the collective {primitive.name}")


def _elements(array: np.ndarray, rows: Sequence[int], scale: int = 1) -> list[int]:
    return [count * math.prod(array.shape[1:]) * scale for count in rows]


def _reducing(call: Callable[..., None], combine: Combine, sent: np.ndarray, received: np.ndarray) -> Bound:
    wide = accumulator(sent.dtype)
    if wide == sent.dtype:
        buffers = (as_bytes(array).view(wide) for array in (sent, received))
        return functools.partial(call, *buffers, op=_operation(combine, wide))
    wide_sent, wide_received = (np.empty(array.shape, wide) for array in (sent, received))
    return _in_turn(
        functools.partial(np.copyto, wide_sent, sent),
        _reducing(call, combine, wide_sent, wide_received),
        functools.partial(np.errstate(over="ignore")(np.copyto), received, wide_received, "unsafe"),
    )


@functools.cache
def _operation(combine: Combine, dtype: np.dtype) -> Any:
    mpi = join().mpi
    if dtype == BOOL:
        return mpi.LOR if combine in ("sum", "max") else mpi.LAND
    if combine in ("sum", "prod") or not is_float(dtype):
        return getattr(mpi, combine.upper())
    # MPI's own would keep a NaN on some ranks and drop it on others.
    choose = np.maximum if combine == "max" else np.minimum

    def apply(operand: Any, result: Any, datatype: Any) -> None:
        target = np.frombuffer(result, dtype)
        choose(np.frombuffer(operand, dtype), target, out=target)

    return mpi.Op.Create(apply, commute=True)


def _in_turn(*calls: Callable[[], Any]) -> Bound:
    def run() -> None:
        for call in calls:
            call()

    return run
