"""Moving blocks of a tensor between ranks, outside any program: to read it, or to cut it another way."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..ir.types import Region, index_within, overlap, region_shape
from .world import join

Regions = tuple[Region, ...]
"""A block of one tensor for each rank."""

MOST_BYTES = 1 << 28
"""In one MPI call. Not every MPI can count to 2 GiB, and the watchdog sees only calls end."""

Routes = list[tuple[int, tuple[Any, ...]]]
"""Peers, each with an index into this rank's own block."""


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The memory of a C-contiguous array. MPI needs no datatype for what it only moves."""
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)


def in_pieces(flat: np.ndarray) -> list[np.ndarray]:
    size = MOST_BYTES // flat.itemsize
    return [flat[start : start + size] for start in range(0, len(flat), size)]


class Message(NamedTuple):
    """An array on its way, which must be left alone until `finish`."""

    peer: int
    requests: list[Any]


def start_sending(array: np.ndarray, peer: int, tag: int = 0) -> Message:
    return Message(peer, [join().everyone.Isend(piece, peer, tag) for piece in in_pieces(as_bytes(array))])


def start_receiving(array: np.ndarray, peer: int, tag: int = 0) -> Message:
    """Messages with one tag arrive in the order in which the peer sent them."""
    return Message(peer, [join().everyone.Irecv(piece, peer, tag) for piece in in_pieces(as_bytes(array))])


def finish(messages: Iterable[Message]) -> None:
    world = join()
    for peer, requests in messages:
        for request in requests:
            world.wait((peer,), request.Wait)


def transfer(array: np.ndarray, held: Regions, wanted: Regions) -> np.ndarray:
    """This rank's wanted block, given the one that it holds. All ranks must have agreed to call this."""
    world = join()
    sends, receives = route(held, wanted, world.rank)
    result = np.empty(region_shape(wanted[world.rank]), array.dtype)
    places = [result[index] for _, index in receives]
    buffers = [place if place.flags.c_contiguous else np.empty(place.shape, place.dtype) for place in places]
    messages = [start_receiving(buffer, peer) for (peer, _), buffer in zip(receives, buffers, strict=True)]
    messages += [start_sending(np.asarray(array[index], order="C"), peer) for peer, index in sends]
    finish(messages)
    for place, buffer in zip(places, buffers, strict=True):
        if buffer is not place:
            place[...] = buffer
    return result


@functools.lru_cache(maxsize=1024)
def route(held: Regions, wanted: Regions, me: int) -> tuple[Routes, Routes]:
    """What this rank sends and receives."""
    holders: dict[Region, list[int]] = {}
    for rank, region in enumerate(held):
        holders.setdefault(region, []).append(rank)

    def sender(region: Region, receiver: int) -> int:
        copies = holders[region]
        return receiver if held[receiver] == region else copies[receiver % len(copies)]

    sends = [
        (rank, index)
        for rank, region in enumerate(wanted)
        if sender(held[me], rank) == me and (index := _shared_index(held[me], region))
    ]
    receives = [
        (sender(region, me), index) for region in holders if (index := _shared_index(wanted[me], region))
    ]
    return sends, receives


def _shared_index(own: Region, other: Region) -> tuple[Any, ...] | None:
    """The index into the block `own` of the part that `other` covers too, if any."""
    common = tuple(map(overlap, own, other))
    return index_within(common, own) if all(common) else None
