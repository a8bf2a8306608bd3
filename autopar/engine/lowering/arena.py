"""The arena: one block of memory, in which buffers that are never alive together take turns."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence

from .program import Call, KernelCall
from .views import Buffer

_CACHE_LINE = 64


def lay_out(calls: Sequence[Call]) -> tuple[dict[Buffer, int], int]:
    """Where each of the arena's buffers starts, and the arena's size, in bytes."""
    last_use = {buffer: call for call in calls for buffer in call.buffers}
    space = _Space()
    offsets: dict[Buffer, int] = {}
    for call in calls:
        buffers = [buffer for buffer in dict.fromkeys(call.buffers) if buffer.home == "arena"]
        dying = [buffer for buffer in buffers if last_use[buffer] is call]
        # Overwriting an operand saves memory, and writes to lines that are in the cache already.
        for old, new in _can_overwrite(call) if isinstance(call, KernelCall) else ():
            if old in dying and old in offsets and new not in offsets:
                offsets[new] = offsets[old]
                dying.remove(old)
        for buffer in buffers:
            if buffer not in offsets:
                offsets[buffer] = space.take(_room(buffer))
        for buffer in dying:
            space.release(offsets[buffer], _room(buffer))
    return offsets, space.size


def _room(buffer: Buffer) -> int:
    return -(-buffer.type.nbytes // _CACHE_LINE) * _CACHE_LINE


def _can_overwrite(call: KernelCall) -> Iterator[tuple[Buffer, Buffer]]:
    """Pairs of a buffer that the kernel loads and one that it stores, element for element."""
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


class _Space:
    """Hands out the smallest hole that fits, and grows when there is none."""

    def __init__(self) -> None:
        self.size = 0
        self.holes: list[tuple[int, int]] = []
        """Starts and ends, in order."""

    def take(self, room: int) -> int:
        if not room:
            return 0
        fitting = [(end - start, start, end) for start, end in self.holes if end - start >= room]
        if not fitting:
            start = self.holes.pop()[0] if self.holes and self.holes[-1][1] == self.size else self.size
            self.size = start + room
            return start
        length, start, end = min(fitting)
        index = bisect.bisect_left(self.holes, (start, end))
        self.holes[index : index + 1] = [(start + room, end)] if length > room else []
        return start

    def release(self, start: int, room: int) -> None:
        if not room:
            return
        end = start + room
        index = bisect.bisect_left(self.holes, (start, end))
        if index < len(self.holes) and self.holes[index][0] == end:
            end = self.holes.pop(index)[1]
        if index and self.holes[index - 1][1] == start:
            index -= 1
            start = self.holes.pop(index)[0]
        self.holes.insert(index, (start, end))
