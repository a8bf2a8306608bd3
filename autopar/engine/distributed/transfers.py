"""Point-to-point resharding on the host, outside any program: to read a tensor, or to change its sharding."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..ir.types import Region, index_within, overlap, region_shape
from .world import join

Regions = tuple[Region, ...]
"""Each rank's region of one tensor."""

MAX_MESSAGE_BYTES = 1 << 28
"""The limit for one MPI call. Not every MPI can count to 2 GiB, and the watchdog sees progress only between calls."""

Routes = list[tuple[int, tuple[Any, ...]]]
"""Peers, each with an index into this rank's shard."""


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The memory of a C-contiguous array. MPI needs no datatype for what it only moves."""
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)


def in_chunks(flat: np.ndarray) -> list[np.ndarray]:
    size = MAX_MESSAGE_BYTES // flat.itemsize
    return [flat[start : start + size] for start in range(0, len(flat), size)]


class Message(NamedTuple):
    """A message in flight. Its array must not be touched until `finish`."""

    peer: int
    requests: list[Any]


def start_sending(array: np.ndarray, peer: int, tag: int = 0) -> Message:
    return Message(peer, [join().everyone.Isend(chunk, peer, tag) for chunk in in_chunks(as_bytes(array))])


def start_receiving(array: np.ndarray, peer: int, tag: int = 0) -> Message:
    """Post a receive. Messages with one tag arrive in the order in which the peer sent them."""
    return Message(peer, [join().everyone.Irecv(chunk, peer, tag) for chunk in in_chunks(as_bytes(array))])


def finish(messages: Iterable[Message]) -> None:
    world = join()
    for peer, requests in messages:
        for request in requests:
            world.wait((peer,), request.Wait)


def transfer(array: np.ndarray, held: Regions, wanted: Regions) -> np.ndarray:
    """Reshard: this rank's wanted shard, given the one that it holds. All ranks must have agreed to call this."""
    world = join()
    sends, receives = route(held, wanted, world.rank)
    result = np.empty(region_shape(wanted[world.rank]), array.dtype)
    targets = [result[index] for _, index in receives]
    buffers = [
        target if target.flags.c_contiguous else np.empty(target.shape, target.dtype) for target in targets
    ]
    messages = [start_receiving(buffer, peer) for (peer, _), buffer in zip(receives, buffers, strict=True)]
    messages += [start_sending(np.asarray(array[index], order="C"), peer) for peer, index in sends]
    finish(messages)
    for target, buffer in zip(targets, buffers, strict=True):
        if buffer is not target:
            target[...] = buffer
    return result


@functools.lru_cache(maxsize=1024)
def route(held: Regions, wanted: Regions, me: int) -> tuple[Routes, Routes]:
    """This rank's sends and receives for resharding from `held` to `wanted`."""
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
    """The index into the shard `own` of its intersection with `other`, if any."""
    common = tuple(map(overlap, own, other))
    return index_within(common, own) if all(common) else None
