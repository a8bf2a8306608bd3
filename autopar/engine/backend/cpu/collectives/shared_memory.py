"""Collectives among the ranks of one host, through shared memory.

They go in rounds: each rank writes a chunk into its shared buffer, all pass a barrier, and each reads the others'.
Chunks stay in cache and nothing is allocated. Binding a collective unrolls its rounds into a table of commands, which
machine code interprets.
"""

import functools
import itertools
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....distributed.polling import poll
from ....distributed.world import join
from ....ir.factors import Combine
from ....ir.types import INT64
from ..allocator import address
from ..codegen.shared_memory import Opcode, compile_exchange

_BUFFER_BYTES = 512 << 10
_COUNTER_BYTES = 256
"""A rank's count of rounds has cache lines of its own."""
_OWN_BYTES = _COUNTER_BYTES + 2 * _BUFFER_BYTES
_ONE_SHOT_BYTES = 64 << 10
"""Up to this size a one-shot all-reduce, in which each rank reads everything, beats a second round."""
_SHARED_FOLDER = "/dev/shm"

_Command = tuple[int, int, int, int, int]
_Round = Callable[[Sequence[int]], Iterator[_Command]]
"""A function from the addresses of the ranks' shared buffers to this rank's commands for one round."""


class _Chunk(NamedTuple):
    address: int
    size: int

    def sliced(self, start: int, size: int) -> "_Chunk":
        return _Chunk(self.address + start, max(0, min(size, self.size - start)))


def has_space(ranks: int) -> bool:
    """Whether /dev/shm fits these ranks' buffers and MPI's own. Exceeding a container's limit kills the process."""
    return (
        not os.path.isdir(_SHARED_FOLDER) or shutil.disk_usage(_SHARED_FOLDER).free > 4 * _OWN_BYTES * ranks
    )


@functools.cache
def shared_memory_of(ranks: tuple[int, ...]) -> "SharedMemoryCollectives | None":
    """The collectives of a group, all of whose ranks must ask. None if they span hosts, or /dev/shm is too full."""
    world = join()
    if len(ranks) == 1 or len({world.hosts[rank] for rank in ranks}) > 1:
        return None
    group, is_possible = world.group(ranks), np.array([has_space(world.hosts.count(world.hosts[world.rank]))])
    world.wait(ranks, group.Allreduce, world.mpi.IN_PLACE, is_possible, world.mpi.LAND)
    if not is_possible[0]:
        return None
    collectives = SharedMemoryCollectives(world.mpi, group, functools.partial(world.wait, ranks))
    if ranks == world.ranks:
        world.use_all_reduce(functools.partial(collectives.all_reduce, "max"))
    return collectives


class SharedMemoryCollectives:
    def __init__(self, mpi: Any, group: Any, wait: Callable[..., Any]) -> None:
        """All of the group's ranks construct it together. `wait` makes a call that waits for them."""
        self._group, self._wait, self._me, self._size = group, wait, group.rank, group.size
        self._others = [(group.rank + step) % group.size for step in range(1, group.size)]
        self._window = wait(
            functools.partial(mpi.Win.Allocate_shared, _OWN_BYTES + _COUNTER_BYTES, comm=group)
        )
        memories = [np.frombuffer(self._window.Shared_query(rank)[0], np.uint8) for rank in range(group.size)]
        memories = [memory[-address(memory) % _COUNTER_BYTES :] for memory in memories]
        memories[self._me][...] = 0  # which also claims the pages, so that `has_space` counts them
        wait(group.Barrier)
        self._rounds_done = memories[self._me][: INT64.itemsize].view(INT64).data
        self._counters = list(map(address, memories))
        # Double buffering, so that a rank can write the next round while another still reads this one.
        self._sets = [
            [each + _COUNTER_BYTES + start for each in self._counters] for start in (0, _BUFFER_BYTES)
        ]

    def all_reduce(self, combine: Combine, sent: np.ndarray, received: np.ndarray) -> Callable[[], None]:
        if sent.nbytes * len(self._others) <= _ONE_SHOT_BYTES:
            rounds = [functools.partial(self._reducing_whole, _span(sent), _span(received))]
        else:
            sizes = [(sent.size + rank) // self._size for rank in range(self._size)]
            rounds = []
            for parts, totals in zip(self._chunks(sent, sizes), self._chunks(received, sizes), strict=True):
                rounds.append(functools.partial(self._reducing, parts, totals[self._me]))
                rounds.append(functools.partial(self._gathering, totals[self._me], totals))
        return self._bind(rounds, compile_exchange(combine, sent.dtype), sent, received)

    def reduce_scatter(
        self, combine: Combine, sent: np.ndarray, received: np.ndarray, sizes: Sequence[int]
    ) -> Callable[[], None]:
        """Bind a reduce-scatter. `sizes` count elements."""
        rounds = [
            functools.partial(self._reducing, parts, self._chunk(_span(received), index))
            for index, parts in enumerate(self._chunks(sent, sizes))
        ]
        return self._bind(rounds, compile_exchange(combine, sent.dtype), sent, received)

    def all_gather(self, sent: np.ndarray, received: np.ndarray, sizes: Sequence[int]) -> Callable[[], None]:
        rounds = [
            functools.partial(self._gathering, self._chunk(_span(sent), index), parts)
            for index, parts in enumerate(self._chunks(received, sizes))
        ]
        return self._bind(rounds, compile_exchange("max", INT64), sent, received)  # any would do

    @functools.cached_property
    def _slot_bytes(self) -> int:
        """The size of a slot. A shared buffer has one for each rank, of whole cache lines."""
        return _BUFFER_BYTES // self._size // 64 * 64

    def _chunk(self, part: _Chunk, index: int) -> _Chunk:
        return part.sliced(index * self._slot_bytes, self._slot_bytes)

    def _chunks(self, array: np.ndarray, sizes: Sequence[int]) -> list[list[_Chunk]]:
        """For each round, a chunk of every rank's part."""
        parts, count = _parts(array, sizes), -(-max(sizes) * array.itemsize // self._slot_bytes)
        return [[self._chunk(part, index) for part in parts] for index in range(count)]

    def _barrier(self) -> Iterator[_Command]:
        own = self._counters[self._me]
        yield Opcode.ARRIVE, own, 0, 0, 0
        yield from ((Opcode.AWAIT, own, self._counters[rank], 0, 0) for rank in self._others)

    def _reducing_whole(self, sent: _Chunk, result: _Chunk, buffers: Sequence[int]) -> Iterator[_Command]:
        yield Opcode.COPY, buffers[self._me], sent.address, 0, sent.size
        yield from self._barrier()
        yield from _combining(result, buffers)  # in one order, so that all ranks round alike

    def _reducing(self, sent: Sequence[_Chunk], result: _Chunk, buffers: Sequence[int]) -> Iterator[_Command]:
        """Each rank's `sent[r]` goes to rank r, where they are combined."""
        for rank in self._others:
            yield (
                Opcode.COPY,
                buffers[self._me] + rank * self._slot_bytes,
                sent[rank].address,
                0,
                sent[rank].size,
            )
        yield from self._barrier()
        arrived = [buffers[rank] + self._me * self._slot_bytes for rank in self._others]
        yield from _combining(result, [sent[self._me].address, *arrived])

    def _gathering(self, own: _Chunk, chunks: Sequence[_Chunk], buffers: Sequence[int]) -> Iterator[_Command]:
        """Rank r's `own` becomes `chunks[r]` on every rank."""
        yield Opcode.COPY, buffers[self._me], own.address, 0, own.size
        if own != chunks[self._me]:
            yield Opcode.COPY, chunks[self._me].address, own.address, 0, own.size
        yield from self._barrier()
        yield from (
            (Opcode.COPY, chunks[rank].address, buffers[rank], 0, chunks[rank].size) for rank in self._others
        )

    def _bind(
        self, rounds: Sequence[_Round], run_from: Callable[[int], int | None], *arrays: np.ndarray
    ) -> Callable[[], None]:
        def table(first: int) -> np.ndarray:
            rows = [row for turn, round in enumerate(rounds, first) for row in round(self._sets[turn % 2])]
            return np.array([*rows, (Opcode.END, 0, 0, 0, 0)], INT64)

        tables, done = [table(0), table(1)], self._rounds_done
        starts = list(map(address, tables))

        def run(kept: object = (tables, arrays)) -> None:
            if row := run_from(starts[done[0] & 1]):
                self._wait(self._resume, run_from, row)

        return run

    def _resume(self, run_from: Callable[[int], int | None], row: int | None) -> None:
        def is_done() -> bool:
            nonlocal row
            self._group.Iprobe()  # The rank that is late may be waiting for MPI to move a message of ours.
            return not (row := row and run_from(row))

        poll(is_done)


def _span(array: np.ndarray) -> _Chunk:
    return _Chunk(address(array), array.nbytes)


def _parts(array: np.ndarray, sizes: Sequence[int]) -> list[_Chunk]:
    start, edges = address(array), [0, *itertools.accumulate(sizes)]
    return [
        _Chunk(start + a * array.itemsize, (b - a) * array.itemsize) for a, b in itertools.pairwise(edges)
    ]


def _combining(result: _Chunk, operands: Sequence[int]) -> Iterator[_Command]:
    total = operands[0]
    for operand in operands[1:]:
        yield Opcode.COMBINE, result.address, total, operand, result.size
        total = result.address
