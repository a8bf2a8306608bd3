"""The collective primitives as calls into MPI or shared memory, with their arguments bound once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....distributed.transfers import (
    MAX_MESSAGE_BYTES,
    Message,
    as_bytes,
    finish,
    in_chunks,
    start_receiving,
    start_sending,
)
from ....distributed.world import join
from ....ir.factors import Combine
from ....ir.primitives.collective import (
    AllGather,
    AllReduce,
    AllToAll,
    BroadcastFrom,
    Collective,
    CollectivePermute,
    ReduceScatter,
    Start,
    Wait,
)
from ....ir.primitives.expert_kernels import NumpyLibrary
from ....ir.primitives.reduction import COMBINERS
from ....ir.primitives.token_exchange import TokenExchange
from ....ir.types import BOOL, accumulator, is_float
from ..allocator import address
from .progress_thread import progress_thread
from .shared_memory import SharedMemoryCollectives, shared_memory_of

Bound = Callable[[], None]

_HALVED_BYTES = 16 << 10
"""From this size, sending 16-bit floats without upcasting them is worth a second message."""


def bind_in_graph(primitive: Collective, operands: list[np.ndarray], results: list[np.ndarray]) -> Bound:
    """Like `bind_collective`, but a subgroup binds at its first call, since the other ranks may be anywhere."""
    if len(primitive.group) == join().size:
        return bind_collective(primitive, operands, results)
    bound = functools.cache(lambda: bind_collective(primitive, operands, results))
    return lambda: bound()()


def bind_collective(primitive: Collective, operands: list[np.ndarray], results: list[np.ndarray]) -> Bound:
    """A call that carries out the primitive on these arrays. The group's ranks must bind it together."""
    if isinstance(primitive, Start):
        return _starting(primitive.collective, *operands, *results)
    if isinstance(primitive, Wait):
        return functools.partial(progress_thread().finish, address(results[0]), primitive.group)
    if isinstance(primitive, TokenExchange):
        all_to_all = functools.partial(_all_to_all_rows, primitive)
        return functools.partial(primitive.fill, NumpyLibrary(), all_to_all, *operands, *results)
    (sent,), (received,) = operands, results
    if isinstance(primitive, AllReduce | ReduceScatter) and (wide := accumulator(sent.dtype)) != sent.dtype:
        if sent.nbytes >= _HALVED_BYTES:
            return _in_half_precision(primitive, sent, received)
        wide_sent, wide_received = np.empty(sent.shape, wide), np.empty(received.shape, wide)
        return _in_sequence(
            functools.partial(np.copyto, wide_sent, sent),
            bind_collective(primitive, [wide_sent], [wide_received]),
            functools.partial(np.errstate(over="ignore")(np.copyto), received, wide_received, "unsafe"),
        )
    if (
        isinstance(primitive, AllReduce | ReduceScatter | AllGather)
        and sent.dtype.kind != "c"
        and (shared := shared_memory_of(primitive.group))
    ):
        return _through_shared_memory(shared, primitive, sent, received)
    return _in_sequence(*_through_mpi(primitive, sent, received))


def _all_to_all_rows(
    among: Collective, rows: np.ndarray, send: Sequence[int], receive: Sequence[int]
) -> np.ndarray:
    """An all-to-all whose sizes are known only now."""
    sent, received = np.ascontiguousarray(rows), np.empty((sum(receive), *rows.shape[1:]), rows.dtype)
    _in_sequence(*_in_pairs(among, _parts(sent, send), _parts(received, receive)))()
    return received


def _in_half_precision(primitive: AllReduce | ReduceScatter, sent: np.ndarray, received: np.ndarray) -> Bound:
    """Reduce 16-bit floats: an all-to-all, a local reduction in float32, and for an all-reduce an all-gather."""
    group, rank, ranks = primitive.group, primitive.rank, len(primitive.group)
    if isinstance(primitive, ReduceScatter):
        counts = tuple(_elements(sent, primitive.sizes))
    else:
        counts = tuple(map(len, np.array_split(_flat(sent), ranks)))
    own = counts[primitive.position]
    parts, wide = np.empty((ranks, own), sent.dtype), np.empty(own, accumulator(sent.dtype))
    total = _flat(received) if isinstance(primitive, ReduceScatter) else np.empty(own, sent.dtype)
    quiet = np.errstate(all="ignore")
    calls: list[Callable[[], Any]] = [
        bind_collective(AllToAll(group, rank, counts, (own,) * ranks), [_flat(sent)], [_flat(parts)]),
        functools.partial(quiet(COMBINERS[primitive.combine].reduce), parts, 0, wide.dtype, wide),
        functools.partial(quiet(np.copyto), total, wide, "unsafe"),
    ]
    if isinstance(primitive, AllReduce):
        calls.append(bind_collective(AllGather(group, rank, counts), [total], [_flat(received)]))
    return _in_sequence(*calls)


def _starting(collective: Collective, sent: np.ndarray, received: np.ndarray) -> Bound:
    """Start a collective, under the address of its result. One that can't overlap just blocks."""
    is_permute = isinstance(collective, CollectivePermute)
    size = received.nbytes if is_permute else max(sent.nbytes, received.nbytes)
    if shared_memory_of(collective.group) or not 0 < size <= MAX_MESSAGE_BYTES:
        return bind_collective(collective, [sent], [received])
    group, key = join().group(collective.group), address(received)
    start: Callable[[], Any]
    if isinstance(collective, CollectivePermute):
        begin = _start_pairs(collective, _parts(sent, collective.send), _parts(received, collective.receive))
        start = lambda: _Requests([each for message in begin() for each in message.requests])  # noqa: E731
    elif isinstance(collective, AllReduce | ReduceScatter):
        call = group.Iallreduce if isinstance(collective, AllReduce) else group.Ireduce_scatter_block
        start = functools.partial(call, sent, received, _operation(collective.combine, sent.dtype))
    else:
        call = group.Iallgather if isinstance(collective, AllGather) else group.Ialltoall
        start = functools.partial(call, as_bytes(sent), as_bytes(received))
    return lambda: progress_thread().add_bucket(key, start(), collective.group, size)


class _Requests(NamedTuple):
    """Several MPI requests as one."""

    requests: list[Any]

    def Test(self) -> bool:
        return join().mpi.Request.Testall(self.requests)

    def Wait(self) -> None:
        join().mpi.Request.Waitall(self.requests)


def _through_shared_memory(
    shared: SharedMemoryCollectives,
    primitive: AllReduce | ReduceScatter | AllGather,
    sent: np.ndarray,
    received: np.ndarray,
) -> Bound:
    if isinstance(primitive, AllReduce):
        return shared.all_reduce(primitive.combine, sent, received)
    if isinstance(primitive, ReduceScatter):
        return shared.reduce_scatter(primitive.combine, sent, received, _elements(sent, primitive.sizes))
    return shared.all_gather(sent, received, _elements(received, primitive.sizes))


def _through_mpi(primitive: Collective, sent: np.ndarray, received: np.ndarray) -> list[Bound]:
    """The collective as MPI calls. What is too large for one call goes in chunks."""
    world = join()
    group, watched = world.group(primitive.group), functools.partial(world.watched, primitive.group)
    # Where this is used, all ranks have the same size, and so make the same choice.
    fits = max(sent.nbytes, received.nbytes) <= MAX_MESSAGE_BYTES

    match primitive:
        case AllReduce(combine=combine):
            pairs = zip(in_chunks(_flat(sent)), in_chunks(_flat(received)), strict=True)
            return [watched(group.Allreduce, *pair, _operation(combine, sent.dtype)) for pair in pairs]
        case ReduceScatter(sizes=sizes, combine=combine) if fits:
            arguments = _flat(sent), _flat(received), _elements(sent, sizes), _operation(combine, sent.dtype)
            return [watched(group.Reduce_scatter, *arguments)]
        case ReduceScatter(sizes=sizes, combine=combine):
            totals = iter(in_chunks(_flat(received)))
            return [
                watched(
                    group.Reduce,
                    chunk,
                    next(totals) if root == group.rank else None,
                    _operation(combine, sent.dtype),
                    root,
                )
                for root, part in enumerate(_parts(sent, sizes))
                for chunk in in_chunks(part)
            ]
        case AllGather(sizes=sizes) if fits:
            counts = [count * sent.itemsize for count in _elements(received, sizes)]
            return [watched(group.Allgatherv, as_bytes(sent), (as_bytes(received), counts, world.mpi.BYTE))]
        case AllGather(sizes=sizes):
            return _in_pairs(primitive, [_flat(sent)] * len(sizes), _parts(received, sizes))
        case AllToAll(send=send, receive=receive):
            return _in_pairs(primitive, _parts(sent, send), _parts(received, receive))
        case BroadcastFrom(root=root):
            copy = [functools.partial(np.copyto, received, sent)] if root == primitive.rank else []
            target = primitive.group.index(root)
            return [*copy, *(watched(group.Bcast, chunk, target) for chunk in in_chunks(as_bytes(received)))]
    raise TypeError(f"the runtime can't carry out the collective {primitive.name}")


def _in_pairs(
    primitive: Collective, sent: Sequence[np.ndarray], received: Sequence[np.ndarray]
) -> list[Bound]:
    """Pairwise exchange: send a part to each rank, and receive one from each."""
    start = _start_pairs(primitive, sent, received)
    return [lambda: finish(start())]


def _start_pairs(
    primitive: Collective, sent: Sequence[np.ndarray], received: Sequence[np.ndarray]
) -> Callable[[], list[Message]]:
    me = primitive.position
    others = [(me + step) % len(sent) for step in range(1, len(sent))]
    starts = [
        functools.partial(start, parts[other], primitive.group[other])
        for start, parts in ((start_receiving, received), (start_sending, sent))
        for other in others
        if parts[other].size
    ]

    def start() -> list[Message]:
        np.copyto(received[me], sent[me])
        return [each() for each in starts]

    return start


def _parts(array: np.ndarray, rows: Sequence[int]) -> list[np.ndarray]:
    return np.split(_flat(array), np.cumsum(_elements(array, rows))[:-1])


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
        COMBINERS[combine](np.frombuffer(operand, dtype), target, out=target)

    return mpi.Op.Create(apply, commute=True)


def _in_sequence(*calls: Callable[[], Any]) -> Bound:
    if len(calls) == 1:
        return calls[0]

    def run() -> None:
        for call in calls:
            call()

    return run
