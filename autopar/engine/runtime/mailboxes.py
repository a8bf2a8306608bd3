"""Large collectives among the ranks of one host, through shared memory.

They go in rounds: each rank writes a piece into its mailbox, all meet at a barrier, and each reads the others'.
Pieces stay in cache and nothing is allocated, which makes a reduction several times faster than MPI's own.
"""

import functools
import itertools
import os
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .world import join

_BOX_BYTES = 1 << 20
_SHARED_FOLDER = "/dev/shm"

_Actions = list[Callable[[], Any]]
Round = Callable[[Sequence[np.ndarray]], _Actions]
"""From the ranks' mailboxes to what this rank does with them."""


class Mailboxes:
    def __init__(self, group: Any, ranks: tuple[int, ...]) -> None:
        self._barrier, self._me, self._size = join().watched(ranks, group.Barrier), group.rank, group.size
        self._others = [rank for rank in range(group.size) if rank != group.rank]
        self._window = join().mpi.Win.Allocate_shared(2 * _BOX_BYTES, 1, comm=group)
        memories = [np.frombuffer(self._window.Shared_query(rank)[0], np.uint8) for rank in range(group.size)]
        # Two sets, used in turn, so that a rank can write the next round while another still reads this one.
        self._sets = [
            [memory[start : start + _BOX_BYTES] for memory in memories] for start in (0, _BOX_BYTES)
        ]
        self._turns = itertools.cycle((0, 1))

    def bind(self, rounds: Sequence[Round], dtype: np.dtype) -> Callable[[], None]:
        sets = [[box.view(dtype) for box in boxes] for boxes in self._sets]
        bound = [[round(boxes) for boxes in sets] for round in rounds]

        @np.errstate(all="ignore")
        def run() -> None:
            for versions in bound:
                for action in versions[next(self._turns)]:
                    action()

        return run

    def pieces(self, parts: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
        """For each round, a piece of every rank's flat part. Together they fit in one mailbox."""
        size = self._piece_size(parts[0])
        return [
            [part[start : start + size] for part in parts] for start in range(0, max(map(len, parts)), size)
        ]

    def _piece_size(self, like: np.ndarray) -> int:
        return _BOX_BYTES // self._size // like.itemsize

    def reducing(self, combine: np.ufunc, sent: Sequence[np.ndarray], result: np.ndarray) -> Round:
        """Each rank's `sent[r]` goes to rank r, where they are combined."""
        size = self._piece_size(result)

        def actions(boxes: Sequence[np.ndarray]) -> _Actions:
            def slot(writer: int, reader: int) -> np.ndarray:
                return boxes[writer][reader * size :][: len(sent[reader])]

            totals = itertools.chain([sent[self._me]], itertools.repeat(result))
            return [
                *(_copying(slot(self._me, rank), sent[rank]) for rank in self._others),
                self._barrier,
                *(
                    functools.partial(combine, next(totals), slot(rank, self._me), result)
                    for rank in self._others
                ),
            ]

        return actions

    def gathering(self, own: np.ndarray, pieces: Sequence[np.ndarray]) -> Round:
        """Rank r's `own` becomes `pieces[r]` on every rank."""
        return lambda boxes: [
            _copying(boxes[self._me][: len(own)], own),
            _copying(pieces[self._me], own),
            self._barrier,
            *(_copying(pieces[rank], boxes[rank][: len(pieces[rank])]) for rank in self._others),
        ]


def _copying(target: np.ndarray, source: np.ndarray) -> Callable[[], None]:
    return functools.partial(np.copyto, target, source)


@functools.cache
def mailboxes_of(ranks: tuple[int, ...]) -> Mailboxes | None:
    """Those of a group, all of whose ranks must ask. None if they aren't on one host, or it lacks the room."""
    world = join()
    group = world.group(ranks)
    host = group.Split_type(world.mpi.COMM_TYPE_SHARED)
    # Touching more shared memory than a container allows would kill the process.
    has_room = (
        not os.path.isdir(_SHARED_FOLDER)
        or shutil.disk_usage(_SHARED_FOLDER).free > 4 * _BOX_BYTES * world.size
    )
    is_possible = np.array([1 < host.size == group.size and has_room])
    host.Free()
    group.Allreduce(world.mpi.IN_PLACE, is_possible, world.mpi.LAND)
    return Mailboxes(group, ranks) if is_possible[0] else None
