"""What a traced call changed in Python's state, and the line that did it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from .errors import refusal
from .locations import UNBOUND, DictItems, Item, ListItems, Location, Namespace, is_same
from .source import is_users_file
from .state import Variable, peek
from .trees import children


class Change(NamedTuple):
    location: Location
    old: Any
    new: Any

    @property
    def is_of_data(self) -> bool:
        """Whether it only put tensors in the places of others of their types, which one graph can do at every call."""
        return _differ_in_data(self.old, self.new)


def changes_since(contents: dict[Location, Any]) -> list[Change]:
    """The changes, item by item wherever that describes them."""
    found: dict[Location, Change] = {}
    for location, old in contents.items():
        if not location.same(old, new := location.get()):
            found |= {change.location: change for change in _by_item(location, old, new)}
    return list(found.values())


def restore(contents: dict[Location, Any]) -> None:
    for location, old in contents.items():
        if not location.same(old, new := location.get()):
            is_namespace = isinstance(location, Namespace)
            for change in _by_item(location, old, new) if is_namespace else [Change(location, old, new)]:
                change.location.set(change.old)


def _by_item(location: Location, old: Any, new: Any) -> Iterator[Change]:
    pairs: dict[Any, tuple[Any, Any]] = {}
    if isinstance(location, DictItems):
        if isinstance(location, Namespace) or list(new)[: len(old)] == list(old):
            pairs = {key: (old.get(key, UNBOUND), new.get(key, UNBOUND)) for key in old | new}
    elif isinstance(location, ListItems) and isinstance(location.holder, list) and len(old) == len(new):
        pairs = dict(enumerate(zip(old, new, strict=True)))
    if not pairs:
        yield Change(location, old, new)
    for key, pair in pairs.items():
        if is_same(*pair):
            continue
        if isinstance(location, Namespace):
            yield Change(location.entry(key), *pair)
        else:
            yield Change(Item(location.holder, key, f"{location.name}[{key!r}]"), *pair)


def _differ_in_data(old: Any, new: Any) -> bool:
    if is_same(old, new):
        return True
    if isinstance(old, Variable) and isinstance(new, Variable):
        return not (old._persistent or new._persistent) and peek(old).type == peek(new).type
    items, others = children(old), children(new)
    if items is None or others is None or type(old) is not type(new) or len(old) != len(new):
        return False
    return (not isinstance(old, dict) or list(old) == list(new)) and all(map(_differ_in_data, items, others))


def first_change(locations: Sequence[Location], run: Callable[[], Any]) -> tuple[Location, str, int] | None:
    """Call `run`, and give the first of the Locations to change, with the user's file and line."""
    before = [location.get() for location in locations]
    found: list[tuple[Location, str, int]] = []
    where = "", 0

    def step(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal where
        if found or not is_users_file(frame.f_code.co_filename):
            return None
        for location, old in zip(locations, before, strict=True):
            if where[1] and not location.same(old, location.get()):
                found.append((location, *where))
        running = frame.f_back if event == "return" else frame
        while running and not is_users_file(running.f_code.co_filename):
            running = running.f_back
        if running:
            where = running.f_code.co_filename, running.f_lineno or 0
        return step

    debugger = sys.gettrace()
    sys.settrace(step)
    try:
        run()
    finally:
        sys.settrace(debugger)
    return found[0] if found else None


class Unadvanced:
    """What a trace sees in place of an iterator from outside, whose position couldn't be restored."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __iter__(self) -> "Unadvanced":
        return self

    def __next__(self) -> Any:
        raise refusal(
            f"the iterator '{self._name}' advances at each call, which a graph can't do. Pass its item in.",
            runs_op_by_op=True,
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return next(self)
