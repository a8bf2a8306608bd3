"""Side-effect tracking: the mutable Python state that a path under a tensor condition can reach and change.

Both paths of a branch are traced, though only one will run. So the first one's changes must be rolled back before the
second, and afterwards be joined or rejected: a list that grew would be silently wrong.
"""

import functools
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from .source import is_users_file
from .state import Variable

UNBOUND: Any = type("Unbound", (), {"__repr__": lambda self: "no value"})()

_ENGINE = __name__.rsplit(".", 2)[0]
_PACKAGE = __name__.partition(".")[0] + "."
_LARGEST_ARRAY = 1 << 20
"""In bytes. Larger NumPy arrays would take too long to hash at every branch."""


class Location:
    """A mutable location in Python's state. `name` is how the user's code reached it."""

    can_join = True

    def __init__(self, holder: Any, name: str) -> None:
        self.holder, self.name = holder, name

    def get(self) -> Any:
        raise NotImplementedError

    def set(self, content: Any) -> None:
        raise NotImplementedError

    def same(self, before: Any, after: Any) -> bool:
        return before is after

    def inside(self) -> Iterable[tuple[str, Any]]:
        return [(self.name, self.get())]

    def __hash__(self) -> int:
        return id(self.holder)

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and other.holder is self.holder


class Cell(Location):
    """A function's variable, held in a closure cell."""

    def get(self) -> Any:
        try:
            return self.holder.cell_contents
        except ValueError:
            return UNBOUND

    def set(self, content: Any) -> None:
        self.holder.cell_contents = content
        if content is UNBOUND:
            del self.holder.cell_contents


class Global(Location):
    can_join = False

    def get(self) -> Any:
        return self.holder.get(self.name, UNBOUND)

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) and other.name == self.name


class _List(Location):
    def get(self) -> list[Any]:
        return list(self.holder)

    def set(self, content: list[Any]) -> None:
        self.holder.clear()
        self.holder.extend(content)

    def same(self, before: Any, after: Any) -> bool:
        return len(before) == len(after) and all(old is new for old, new in zip(before, after, strict=True))

    def inside(self) -> Iterable[tuple[str, Any]]:
        return ((f"{self.name}[...]", item) for item in self.holder)


class _Set(_List):
    can_join = False


class _Dict(Location):
    def get(self) -> dict[Any, Any]:
        return dict(self.holder)

    def set(self, content: dict[Any, Any]) -> None:
        self.holder.clear()
        self.holder.update(content)

    def same(self, before: Any, after: Any) -> bool:
        return before.keys() == after.keys() and all(before[key] is after[key] for key in before)

    def inside(self) -> Iterable[tuple[str, Any]]:
        return ((f"{self.name}[...]", item) for item in self.holder.values())


class _Attributes(_Dict):
    """The attributes of an object or a class. It outlives the graph, so it can't be left holding a traced value."""

    can_join = False

    def get(self) -> dict[Any, Any]:
        return dict(vars(self.holder))

    def inside(self) -> Iterable[tuple[str, Any]]:
        classes = self.holder.__bases__ if isinstance(self.holder, type) else [type(self.holder)]
        yield from ((kind.__name__, kind) for kind in classes)
        yield from ((f"{self.name}.{key}", item) for key, item in self.get().items() if key != "__builtins__")


class _Array(Location):
    can_join = False

    def get(self) -> int:
        return zlib.crc32(self.holder.tobytes())

    def same(self, before: Any, after: Any) -> bool:
        return before == after

    def inside(self) -> Iterable[tuple[str, Any]]:
        return ()


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_in(inner)


def cells_of(function: Any) -> list[Cell]:
    cells: Iterable[CellType] = function.__closure__ or ()
    return list(map(Cell, cells, function.__code__.co_freevars))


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
    for kind, location in ((list | deque, _List), (dict, _Dict), (set, _Set)):
        if isinstance(item, kind):
            return [location(item, name)]
    if isinstance(item, np.ndarray):
        return [_Array(item, name)] if item.nbytes <= _LARGEST_ARRAY else []
    return [_Attributes(item, name)] if _has_users_state(item) else []


def _has_users_state(item: Any) -> bool:
    """Whether to track the object. Those of other libraries, such as loggers, change in ways that don't matter."""
    if isinstance(item, ModuleType):
        return _is_users_module(item.__name__)
    if isinstance(item, type):
        return _is_users_module(item.__module__)
    modules = [kind.__module__ for kind in type(item).__mro__]
    is_cell_or_op = any(module.startswith(_PACKAGE) and not module.startswith(_ENGINE) for module in modules)
    return hasattr(item, "__dict__") and (
        is_cell_or_op or isinstance(item, SimpleNamespace) or _is_users_module(modules[0])
    )


@functools.cache
def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name not in sys.builtin_module_names and is_users_file(file) and "site-packages" not in file
