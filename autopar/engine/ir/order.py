"""List reordering that runs each optimizer update as early as possible, so that its gradient is freed."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def hoisted(items: Sequence[T], before: Callable[[T], Iterable[T]], may_move: Callable[[T], bool]) -> list[T]:
    """Another topological order of `items`, with the movable ones hoisted. `before` gives an item's predecessors.

    A movable item with no successor follows the last fixed item that it transitively depends on. Any other comes just
    ahead of its first successor, which keeps its result's live range short.
    """
    moving = set(filter(may_move, items))
    ready: dict[T, int] = {}
    for index, item in enumerate(items):
        ready[item] = max(map(ready.__getitem__, before(item)), default=0) if item in moving else index
    due: dict[T, int] = {}
    for item in reversed(items):
        time = due.setdefault(item, ready[item])
        for earlier in moving.intersection(before(item)):
            due[earlier] = min(due.get(earlier, time), time)
    return sorted(items, key=due.__getitem__)
