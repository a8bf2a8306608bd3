"""The generator of stable sorts, and of the top k.

A row's elements become unsigned integers of the same order, its keys. A few keys are sorted by counting, for each,
those that precede it, and many by a radix sort. If only the first k are wanted, most keys are dropped beforehand.
"""

import functools
from typing import NamedTuple

import numpy as np

from ....ir.types import INT64, UINT64, accumulator
from .body import KernelFrame
from .emitter import Index, LLVMFunction, LLVMSource
from .pointers import BYTE, Pointer
from .target import Target
from .vectors import IndexVariable, Vector, VectorVariable

_UINT32 = np.dtype(np.uint32)

_COUNTED_VECTORS = 6
"""The most vectors of keys that are sorted by counting, which takes quadratic time but has no setup."""

_DIGITS = 256


class _Entries(NamedTuple):
    """Keys, and the place in the row that each came from. Both have room for a whole last vector."""

    keys: Pointer
    places: Pointer

    def put(self, at: Index, key: Vector, place: Vector) -> None:
        (self.keys + at).store(key)
        (self.places + at).store(place)

    def get(self, at: Index) -> tuple[Vector, Vector]:
        return (self.keys + at).load(1), (self.places + at).load(1)


class SortGenerator:
    def __init__(self, frame: KernelFrame, target: Target) -> None:
        self.frame, self.function = frame, frame.function
        self.sort, self.store = frame.kernel.steps
        assert self.sort.depth and self.store.depth
        self.row, self.wanted = self.sort.depth, self.store.depth
        self.key = UINT64 if max(256**self.sort.dtype.itemsize, self.row.size) > 2**32 else _UINT32
        self.lanes = target.vector_bytes // self.key.itemsize
        room = self.row.size + self.lanes
        self.entries, self.sorted = (
            _Entries(frame.scratch(room, self.key), frame.scratch(room, self.key)) for _ in range(2)
        )
        self.counts = frame.scratch(self.key.itemsize * _DIGITS, INT64)

    def generate(self) -> None:
        frame, function = self.frame, self.function
        groups = 2 * self.wanted.size + -2 * self.wanted.size % self.lanes
        with function.loops(frame.kernel.loops) as indices:
            source, result = (
                frame.pointer(step.accesses[0], step.dtype) + function.dot(indices, step.accesses[0].strides)
                for step in (self.sort, self.store)
            )
            if 2 * groups <= self.row.size:
                self._sort(self._keep_up_to(source, self._threshold(source, groups)))
            else:
                for start, mask in frame.vectors(self.row.size, self.lanes):
                    self.entries.put(
                        start, self._keys(source, start, mask), _places(start, self.key, self.lanes)
                    )
                self._sort(self.row.size)
            stride = self.wanted.strides[0]
            for start, mask in frame.vectors(self.wanted.size, self.lanes):
                places = (self.sorted.places + start).load(self.lanes)
                (result + start * stride).store(places.to(INT64), stride, mask)

    def _keys(self, source: Pointer, start: Index, mask: Vector | None = None) -> Vector:
        stride, top = self.row.strides[0], 1 << (8 * self.key.itemsize - 1)
        x = (source + start * stride).load(self.lanes, stride, mask)
        if accumulator(x.dtype).kind == "f":
            x = x.to(np.dtype(f"f{self.key.itemsize}")) + 0.0  # which turns -0.0 into 0.0
            bits = x.changed("bitcast", self.key)
            keys = (bits | top).replaced(x < 0, bits ^ -1).replaced(x.differs(x), -1)
        else:
            keys = x.to(self.key) ^ (top if x.is_signed else 0)
        return keys ^ -1 if self.sort.operation == "descending_argsort" else keys

    def _threshold(self, source: Pointer, groups: int) -> Vector:
        """A key that at least k others don't exceed, and seldom many more: the k-th of the minima of some groups."""
        function, lanes, minima = self.function, self.lanes, self.entries.keys
        with function.loop(groups, lanes) as start:
            (minima + start).store(self._keys(source, start))
        whole = self.row.size - self.row.size % lanes
        with (
            function.loop(whole, groups, groups) as first,
            function.loop((whole - first).at_most(groups), lanes) as start,
        ):
            least = (minima + start).load(lanes).intrinsic("umin", self._keys(source, first + start))
            (minima + start).store(least)
        self._sort(groups)
        return (self.sorted.keys + (self.wanted.size - 1)).load(1).splat(lanes)

    def _keep_up_to(self, source: Pointer, threshold: Vector) -> Index:
        """List the entries that may be among the first k, and return their number."""
        function, lanes, count = self.function, self.lanes, IndexVariable(self.function.index(0))
        for start, mask in self.frame.vectors(self.row.size, lanes):
            keys = self._keys(source, start, mask)
            # A tie loses to k earlier entries, so a row that is mostly -inf keeps few too.
            has_room = Vector.of_index(count.get(), 1) < self.wanted.size
            kept = (keys < threshold) | (keys.equals(threshold) & has_room.splat(lanes))
            kept = kept & mask if mask else kept
            with function.when(kept.any()):
                self.sorted.keys.store(keys)
                bits = VectorVariable(_as_bits(kept))
                with function.loop(_index(bits.get().intrinsic("ctpop"))):
                    left = bits.get()
                    lane = _index(((left - 1) & (left ^ -1)).intrinsic("ctpop"))  # of the lowest bit
                    key, place = (self.sorted.keys + lane).load(1), _places(start + lane, self.key, 1)
                    self.entries.put(count.get(), key, place)
                    count.set(count.get() + 1)
                    bits.set(left & (left - 1))
        return count.get()

    def _sort(self, count: Index | int) -> None:
        pointers = (("ptr", pointer) for pointer in (*self.entries, *self.sorted, self.counts))
        self.function.call(_sort_entries(self.key, self.lanes), "void", *pointers, ("i64", count))


def _index(number: Vector) -> Index:
    return Index(number.function, number.to(INT64).lane(0))


def _as_bits(mask: Vector) -> Vector:
    function = mask.function
    packed = function.let(f"bitcast {mask} to i{mask.lanes}")
    return Vector.of_index(Index(function, function.let(f"zext i{mask.lanes} {packed} to i64")), 1)


def _places(start: Index, dtype: np.dtype, lanes: int) -> Vector:
    return Vector.of_index(start, 1).to(dtype).splat(lanes) + Vector.counting(start.function, lanes).to(dtype)


@functools.cache
def _sort_entries(key: np.dtype, lanes: int) -> LLVMSource:
    """The routine that sorts `count` entries into the second pair of arrays, and overwrites the first."""
    names = ("keys", "places", "sorted_keys", "sorted_places", "counts")
    function = LLVMFunction(**dict.fromkeys(names, "ptr"), count="i64")
    *arrays, counts = (Pointer(function, f"%{name}", key) for name in names)
    given, result, count = _Entries(*arrays[:2]), _Entries(*arrays[2:]), Index(function, "%count")
    with function.when(count < _COUNTED_VECTORS * lanes + 1):
        _by_counting(given, result, count, counts, lanes)
    with function.when(count >= _COUNTED_VECTORS * lanes + 1):
        _by_radix(given, result, count, counts.to(INT64), lanes)
    return function.finish()


def _by_counting(given: _Entries, result: _Entries, count: Index, ranks: Pointer, lanes: int) -> None:
    function, key = count.function, given.keys.dtype
    with function.loop(count, lanes) as start:
        own, places = (given.keys + start).load(lanes), _places(start, key, lanes)
        before = VectorVariable(own.like(0))
        with function.loop(count) as at:
            other, is_earlier = (
                (given.keys + at).load(1).splat(lanes),
                _places(at, key, 1).splat(lanes) < places,
            )
            before.set(
                before.get().replaced((other < own) | (other.equals(own) & is_earlier), before.get() + 1)
            )
        (ranks + start).store(before.get())
    with function.loop(count) as at:
        result.put(_index((ranks + at).load(1)), *given.get(at))


def _by_radix(given: _Entries, result: _Entries, count: Index, counts: Pointer, lanes: int) -> None:
    """A stable counting sort by each byte of the keys, from the lowest. One pass counts for them all."""
    function, size = count.function, given.keys.dtype.itemsize

    def counter(at: Index, keys: Pointer, byte: int) -> Pointer:
        return counts + byte * _DIGITS + _index(((keys + at).load(1) >> 8 * byte).to(BYTE))

    with function.loop(size * _DIGITS, lanes) as start:
        (counts + start).store(Vector.filled(function, 0, INT64, lanes))
    with function.loop(count) as at:
        for each in [counter(at, given.keys, byte) for byte in range(size)]:
            each.store(each.load(1) + 1)
    totals = [VectorVariable(Vector.filled(function, 0, INT64, 1)) for _ in range(size)]
    with function.loop(_DIGITS) as digit:
        for byte, total in enumerate(totals):
            each = counts + byte * _DIGITS + digit
            first = total.get()
            total.set(first + each.load(1))
            each.store(first)
    for byte in range(size):
        source, target = (result, given) if byte % 2 else (given, result)
        with function.loop(count) as at:
            following = (each := counter(at, source.keys, byte)).load(1)
            target.put(_index(following), *source.get(at))
            each.store(following + 1)
    with function.loop(count, lanes) as start:
        result.put(start, *((array + start).load(lanes) for array in given))
