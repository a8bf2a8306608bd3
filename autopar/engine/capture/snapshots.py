"""Snapshots of the Locations that a path under a tensor condition can reach.

Both paths of a branch are traced, though only one will run. So the first one's changes must be rolled back before the
second, and afterwards be joined or rejected: a list that grew would be silently wrong.
"""

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from .locations import (
    UNBOUND,
    ArrayCopy,
    Attribute,
    BufferCopy,
    ContextValue,
    DictItems,
    ListItems,
    Location,
    Namespace,
    SetItems,
    cells_of,
    codes_in,
)
from .source import is_users_class, is_users_file, is_users_module, module_of
from .state import Variable

_ENGINE = __name__.rsplit(".", 2)[0]
_PACKAGE = __name__.partition(".")[0] + "."
_LARGEST_ARRAY = 1 << 20
"""In bytes. Larger NumPy arrays would take too long to copy at every branch."""


class Global(Location):
    can_join = False

    def get(self) -> Any:
        return self.holder.get(self.name, UNBOUND)

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) and other.name == self.name


class _Attributes(DictItems):
    """The attributes of an object or a class. It outlives the graph, so it can't be left holding a traced value."""

    can_join = False

    def get(self) -> dict[Any, Any]:
        return dict(vars(self.holder))

    def inside(self) -> Iterable[tuple[str, Any]]:
        classes = self.holder.__bases__ if isinstance(self.holder, type) else [type(self.holder)]
        yield from ((kind.__name__, kind) for kind in classes)
        yield from ((f"{self.name}.{key}", item) for key, item in self.get().items() if key != "__builtins__")


def snapshot(*roots: Any) -> dict[Location, Any]:
    """The current content of each location that is reachable from `roots`."""
    return {location: location.get() for location in _reachable(roots) if isinstance(location, Location)}


def tensors_held_by(*roots: Any) -> list[Variable]:
    return [found for found in _reachable(roots) if isinstance(found, Variable)]


def _reachable(roots: Iterable[Any]) -> Iterator[Location | Variable]:
    locations: set[Location] = set()
    seen: dict[int, Any] = {}
    pending = deque(("", root) for root in roots)
    while pending:
        name, item = pending.popleft()
        if item is None or isinstance(item, int | float | str) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Variable):
            yield item
            continue
        pending += ((name, part) for part in _fixed_parts(item))
        for location in _locations_in(item, name):
            if location not in locations:
                locations.add(location)
                yield location
                pending += location.inside()


def _fixed_parts(item: Any) -> Iterable[Any]:
    if isinstance(item, MethodType):
        return item.__func__, item.__self__
    if isinstance(item, functools.partial):
        return item.func, *item.args, *item.keywords.values()
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, FunctionType):
        return item.__defaults__ or ()
    if isinstance(item, BuiltinMethodType):
        return [item.__self__]
    return item if isinstance(item, tuple) else ()


def _locations_in(item: Any, name: str) -> Iterable[Location]:
    if isinstance(item, FunctionType):
        codes = codes_in(item.__code__) if is_users_file(item.__code__.co_filename) else ()
        return [
            *cells_of(item),
            *(Global(item.__globals__, used) for code in codes for used in code.co_names),
        ]
    for kind, location in ((list | deque, ListItems), (dict, DictItems), (set, SetItems)):
        if isinstance(item, kind):
            return [location(item, name)]
    if isinstance(item, np.ndarray):
        return [ArrayCopy(item, name)] if item.nbytes <= _LARGEST_ARRAY else []
    return [_Attributes(item, name)] if _has_users_state(item) else []


def _has_users_state(item: Any) -> bool:
    if isinstance(item, ModuleType):
        return is_users_module(item.__name__)
    if isinstance(item, type):
        return is_users_class(item)
    modules = map(module_of, type(item).__mro__)
    is_cell_or_op = any(module.startswith(_PACKAGE) and not module.startswith(_ENGINE) for module in modules)
    return hasattr(item, "__dict__") and (
        is_cell_or_op or isinstance(item, SimpleNamespace) or is_users_class(type(item))
    )


def is_beyond_snapshots(location: Location) -> bool:
    """Whether `snapshot` leaves out Locations of its kind, which are then compared only around outermost conditions."""
    if isinstance(location, Namespace):
        return not location.is_closed and not _has_users_state(location.holder)
    if isinstance(location, ArrayCopy):
        return location.holder.nbytes > _LARGEST_ARRAY
    return isinstance(location, Attribute | BufferCopy | ContextValue)
