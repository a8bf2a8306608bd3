"""Moving blocks of a tensor between ranks, outside any program: to read it, or to cut it another way."""

import functools
import math
from typing import Any

import numpy as np

from ..ir.types import Region, region_shape
from .world import join

Regions = tuple[Region, ...]
"""A block of one tensor for each rank."""

_Messages = list[tuple[int, tuple[Any, ...]]]


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The memory of a C-contiguous array. MPI needs no datatype for what it only moves."""
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)


def transfer(array: np.ndarray, held: Regions, wanted: Regions) -> np.ndarray:
    """This rank's wanted block, given the one that it holds. All ranks must have agreed to call this."""
    world = join()
    sends, receives = _route(held, wanted, world.rank)
    result = np.empty(region_shape(wanted[world.rank]), array.dtype)
    places = [result[index] for _, index in receives]
    buffers = [place if place.flags.c_contiguous else np.empty(place.shape, place.dtype) for place in places]
    requests = [
        world.everyone.Irecv(as_bytes(buffer), peer, 0)
        for (peer, _), buffer in zip(receives, buffers, strict=True)
    ]
    requests += [
        world.everyone.Isend(as_bytes(np.asarray(array[index], order="C")), peer) for peer, index in sends
    ]
    world.mpi.Request.Waitall(requests)
    for place, buffer in zip(places, buffers, strict=True):
        if buffer is not place:
            place[...] = buffer
    return result


@functools.lru_cache(maxsize=1024)
def _route(held: Regions, wanted: Regions, me: int) -> tuple[_Messages, _Messages]:
    """What this rank sends and receives: each peer, with an index into this rank's own block."""
    holders: dict[Region, list[int]] = {}
    for rank, region in enumerate(held):
        holders.setdefault(region, []).append(rank)

    def sender(region: Region, receiver: int) -> int:
        copies = holders[region]
        return receiver if held[receiver] == region else copies[receiver % len(copies)]

    sends = [
        (rank, index)
        for rank, region in enumerate(wanted)
        if sender(held[me], rank) == me and (index := _overlap(held[me], region))
    ]
    receives = [(sender(region, me), index) for region in holders if (index := _overlap(wanted[me], region))]
    return sends, receives


def _overlap(own: Region, other: Region) -> tuple[Any, ...] | None:
    """The part of the block `own` that `other` covers too, if any."""
    common = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(own, other, strict=True)]
    if not math.prod(map(len, common)):
        return None
    return (*(slice(c.start - a.start, c.stop - a.start) for a, c in zip(own, common, strict=True)), ...)
