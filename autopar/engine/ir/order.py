"""Running each update as soon as it can, so that its gradient is freed."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def hastened(
    items: Sequence[T], before: Callable[[T], Iterable[T]], may_move: Callable[[T], bool]
) -> list[T]:
    """The items, which are in a valid order, in another. `before` gives those that must precede one.

    An item that may move, and that nothing awaits, follows the last of the fixed items that it awaits at any
    remove. Any other comes just ahead of the first item that awaits it, so that no result lies waiting.
    """
    moving = set(filter(may_move, items))
    ready: dict[T, int] = {}
    for place, item in enumerate(items):
        ready[item] = max(map(ready.__getitem__, before(item)), default=0) if item in moving else place
    due: dict[T, int] = {}
    for item in reversed(items):
        time = due.setdefault(item, ready[item])
        for earlier in moving.intersection(before(item)):
            due[earlier] = min(due.get(earlier, time), time)
    return sorted(items, key=due.__getitem__)
