"""Buffer assignment by liveness: buffers whose live ranges don't overlap share memory in one arena."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .program import Call, KernelCall
from .views import Buffer

CACHE_LINE = 64
_TOLERATED_WASTE = 0.02


@dataclass(eq=False, slots=True)
class _Allocation:
    """The memory of a buffer, and of those that overwrite it in turn, with the live range of them all."""

    nbytes: int
    first: int
    last: int


def lay_out(calls: Sequence[Call]) -> tuple[dict[Buffer, int], int]:
    """Where each of the arena's buffers starts, and the arena's size, in bytes."""
    slot_of = _slots(calls)
    slots = list(dict.fromkeys(slot_of.values()))
    starts, size, peak = _best_fit(slots)
    if size > peak * (1 + _TOLERATED_WASTE):
        others = _greedy_by_size(slots), _best_fit(slots, peak)[:2]
        starts, size = min((starts, size), *others, key=lambda found: found[1])
    return {buffer: starts[slot] for buffer, slot in slot_of.items()}, size


def _slots(calls: Sequence[Call]) -> dict[Buffer, _Allocation]:
    last_use = {buffer: time for time, call in enumerate(calls) for buffer in call.buffers}
    slots: dict[Buffer, _Allocation] = {}
    for time, call in enumerate(calls):
        # Overwriting an operand saves memory, and writes to lines that are in the cache already.
        taken = set()
        for old, new in _can_overwrite(call) if isinstance(call, KernelCall) else ():
            if last_use[old] == time and old in slots and old not in taken and new not in slots:
                taken.add(old)
                slots[new] = slots[old]
                slots[new].last = last_use[new]
        for buffer in call.buffers:
            if buffer.home == "arena" and buffer not in slots:
                slots[buffer] = _Allocation(padded_bytes(buffer), time, last_use[buffer])
    return slots


def _best_fit(slots: Sequence[_Allocation], goal: int = 0) -> tuple[dict[_Allocation, int], int, int]:
    """Best-fit allocation in program order, which is quick. Also returns the peak of live bytes."""
    changes = [(slot.first, False, slot) for slot in slots] + [(slot.last, True, slot) for slot in slots]
    space, starts, alive, peak = _FreeList(goal), dict[_Allocation, int](), 0, 0
    for _, is_end, slot in sorted(changes, key=lambda change: change[:2]):
        if is_end:
            space.release(starts[slot], slot.nbytes)
        else:
            starts[slot] = space.take(slot.nbytes)
        alive += -slot.nbytes if is_end else slot.nbytes
        peak = max(peak, alive)
    return starts, space.size, peak


def _greedy_by_size(slots: Sequence[_Allocation]) -> tuple[dict[_Allocation, int], int]:
    """Greedy by size: each takes the lowest offset that the larger ones leave free for its live range."""
    slots = sorted(slots, key=lambda slot: (-slot.nbytes, slot.first - slot.last))
    # As floats, since the tensors of a graph that is only compiled may have any size.
    sizes, firsts, lasts = np.array([(slot.nbytes, slot.first, slot.last) for slot in slots], float).T.copy()
    starts = np.zeros(len(slots))
    for count, slot in enumerate(slots):
        (others,) = np.nonzero((firsts[:count] <= slot.last) & (lasts[:count] >= slot.first))
        others = others[np.argsort(starts[others])]
        free_from = np.concatenate([[0], np.maximum.accumulate(starts[others] + sizes[others])])
        fits = np.append(starts[others] - free_from[:-1] >= slot.nbytes, True)
        starts[count] = free_from[fits.argmax()]
    return dict(zip(slots, map(int, starts), strict=True)), int((starts + sizes).max())


def padded_bytes(buffer: Buffer) -> int:
    return -(-buffer.type.nbytes // CACHE_LINE) * CACHE_LINE


def _can_overwrite(call: KernelCall) -> Iterator[tuple[Buffer, Buffer]]:
    """Pairs of a buffer that the kernel loads and one that it stores, element for element."""
    if call.kernel.is_attention:  # It may run a block of queries again.
        return
    uses = defaultdict(list)
    for step in call.kernel.steps:
        for access in step.accesses if step.operation != "position" else ():
            buffer, offset = call.arguments[access.argument]
            walk = (offset, access.strides, buffer.type.size, buffer.type.dtype.itemsize)
            uses[buffer].append(("gather" if step.table else step.operation, walk))
    once = [(buffer, *use[0]) for buffer, use in uses.items() if len(use) == 1 and buffer.home == "arena"]
    for new, writing, written in once:
        if writing == "store":
            yield from ((old, new) for old, reading, read in once if (reading, read) == ("load", written))


class _FreeList:
    """A best-fit free list, which grows when no hole fits.

    Its first `goal` bytes fill from both ends, so that the buffers of a chain take turns at them and leave no gaps.
    """

    def __init__(self, goal: int) -> None:
        self.size = self._goal = goal
        self.holes = [(0, goal)] if goal else []
        """Starts and ends, in order."""

    def take(self, nbytes: int) -> int:
        if not nbytes:
            return 0
        fitting = [(end - start, start, end) for start, end in self.holes if end - start >= nbytes]
        if not fitting:
            start = self.holes.pop()[0] if self.holes and self.holes[-1][1] == self.size else self.size
            self.size = start + nbytes
            return start
        length, start, end = min(fitting)
        index = bisect.bisect_left(self.holes, (start, end))
        is_top = start > 0 and end == self._goal
        rest = (start, end - nbytes) if is_top else (start + nbytes, end)
        self.holes[index : index + 1] = [rest] if length > nbytes else []
        return end - nbytes if is_top else start

    def release(self, start: int, nbytes: int) -> None:
        if not nbytes:
            return
        end = start + nbytes
        index = bisect.bisect_left(self.holes, (start, end))
        if index < len(self.holes) and self.holes[index][0] == end:
            end = self.holes.pop(index)[1]
        if index and self.holes[index - 1][1] == start:
            index -= 1
            start = self.holes.pop(index)[0]
        self.holes.insert(index, (start, end))
