"""Locations: the mutable parts of Python's state, and those that a path under a tensor condition can reach.

Both paths of a branch are traced, though only one will run. So the first one's changes must be rolled back before the
second, and afterwards be joined or rejected: a list that grew would be silently wrong.
"""

import functools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from .source import is_users_class, is_users_file, is_users_module, module_of
from .state import Variable

UNBOUND: Any = type("Unbound", (), {"__repr__": lambda self: "no value"})()

_ENGINE = __name__.rsplit(".", 2)[0]
_PACKAGE = __name__.partition(".")[0] + "."
_LARGEST_ARRAY = 1 << 20
"""In bytes. Larger NumPy arrays would take too long to copy at every branch."""


def is_same(old: Any, new: Any) -> bool:
    """Whether they are one object, or immutable and equal in type and value."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    if isinstance(old, float | complex | np.number):
        return repr(old) == repr(new)  # which tells -0.0 from 0.0, and NaN from nothing else
    return isinstance(old, int | str | bytes | range) and old == new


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
        return is_same(before, after)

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


class ListItems(Location):
    def get(self) -> list[Any]:
        return list(self.holder)

    def set(self, content: list[Any]) -> None:
        self.holder.clear()
        self.holder.extend(content)

    def same(self, before: Any, after: Any) -> bool:
        return len(before) == len(after) and all(map(is_same, before, after))

    def inside(self) -> Iterable[tuple[str, Any]]:
        return ((f"{self.name}[...]", item) for item in self.holder)


class SetItems(ListItems):
    can_join = False

    def set(self, content: list[Any]) -> None:
        self.holder.clear()
        self.holder.update(content)


class DictItems(Location):
    def get(self) -> dict[Any, Any]:
        return dict(self.holder)

    def set(self, content: dict[Any, Any]) -> None:
        self.holder.clear()
        self.holder.update(content)

    def same(self, before: Any, after: Any) -> bool:
        return list(before) == list(after) and all(map(is_same, before.values(), after.values()))

    def inside(self) -> Iterable[tuple[str, Any]]:
        return ((f"{self.name}[...]", item) for item in self.holder.values())


class _Attributes(DictItems):
    """The attributes of an object or a class. It outlives the graph, so it can't be left holding a traced value."""

    can_join = False

    def get(self) -> dict[Any, Any]:
        return dict(vars(self.holder))

    def inside(self) -> Iterable[tuple[str, Any]]:
        classes = self.holder.__bases__ if isinstance(self.holder, type) else [type(self.holder)]
        yield from ((kind.__name__, kind) for kind in classes)
        yield from ((f"{self.name}.{key}", item) for key, item in self.get().items() if key != "__builtins__")


class Namespace(DictItems):
    """The wanted attributes of an object, or the wanted globals in a module's dict."""

    is_whole = False
    """Whether all attributes are wanted, and they are those of one of autopar's own classes."""

    def __init__(
        self, holder: Any, name: str, is_wanted: Callable[[str], bool], is_closed: bool = False
    ) -> None:
        """With `is_closed`, a key that appears later doesn't matter to what was traced without it."""
        super().__init__(holder, name)
        self.is_wanted, self.is_closed = is_wanted, is_closed
        self.mapping = holder if type(holder) is dict else vars(holder)

    def get(self) -> dict[Any, Any]:
        return {key: item for key, item in list(self.mapping.items()) if self.is_wanted(key)}

    def same(self, before: Any, after: Any) -> bool:
        return before.keys() == after.keys() and all(is_same(before[key], after[key]) for key in before)

    def entry(self, key: str) -> Location:
        name = f"{self.name}.{key}".lstrip(".")
        return (
            Attribute(self.holder, key, name)
            if isinstance(self.holder, type)
            else Item(self.mapping, key, name)
        )


class Item(Location):
    """One item of a list or dict."""

    def __init__(self, holder: Any, key: Any, name: str) -> None:
        super().__init__(holder, name)
        self.key = key

    def get(self) -> Any:
        has_it = self.key in self.holder if isinstance(self.holder, dict) else self.key < len(self.holder)
        return self.holder[self.key] if has_it else UNBOUND

    def set(self, content: Any) -> None:
        if content is not UNBOUND:
            self.holder[self.key] = content
        elif self.get() is not UNBOUND:
            del self.holder[self.key]

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) and other.key == self.key


class Attribute(Item):
    """One attribute of a class, or one slot of an object."""

    def get(self) -> Any:
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.key, UNBOUND)
        return getattr(self.holder, self.key, UNBOUND)

    def set(self, content: Any) -> None:
        if content is not UNBOUND:
            setattr(self.holder, self.key, content)
        elif self.get() is not UNBOUND:
            delattr(self.holder, self.key)


class ContextValue(Location):
    def get(self) -> Any:
        return self.holder.get(UNBOUND)

    def set(self, content: Any) -> None:
        self.holder.set(content)


class ArrayCopy(Location):
    """A NumPy array's elements."""

    can_join = False

    @staticmethod
    def can_change(array: Any) -> bool:
        while isinstance(array, np.ndarray) and not array.flags.writeable:
            array = array.base
        return isinstance(array, np.ndarray) or type(array).__name__ == "PyCapsule"  # from DLPack

    def get(self) -> bytes:
        return self.holder.tobytes()

    def set(self, content: bytes) -> None:
        self.holder[...] = np.frombuffer(content, self.holder.dtype).reshape(self.holder.shape)

    def inside(self) -> Iterable[tuple[str, Any]]:
        return ()


class TorchCopy(Location):
    """The elements of a PyTorch tensor."""

    can_join = False

    @staticmethod
    def fits(item: Any) -> bool:
        torch: Any = sys.modules.get("torch")
        is_tensor = issubclass(type(item), getattr(torch, "Tensor", ()))
        return is_tensor and item.layout == torch.strided and not item.is_meta

    def get(self) -> Any:
        return self.holder.detach().clone()

    def set(self, content: Any) -> None:
        self.holder.detach().copy_(content)

    def same(self, before: Any, after: Any) -> bool:
        if (before.shape, before.dtype, before.device) != (after.shape, after.dtype, after.device):
            return False
        return before.equal(after) or bool(((before == after) | (before.isnan() & after.isnan())).all())

    def inside(self) -> Iterable[tuple[str, Any]]:
        return ()


class ArrayItems(ListItems):
    """The elements of a NumPy array of objects."""

    def get(self) -> list[Any]:
        return list(self.holder.flat)

    def set(self, content: list[Any]) -> None:
        for index, item in zip(np.ndindex(self.holder.shape), content, strict=True):
            self.holder[index] = item

    def inside(self) -> Iterable[tuple[str, Any]]:
        return ((f"{self.name}[...]", item) for item in self.holder.flat)


class RandomState(Location):
    """The state of one of Python's or NumPy's random generators."""

    def __init__(self, holder: Any, name: str) -> None:
        super().__init__(getattr(holder, "bit_generator", getattr(holder, "_bit_generator", holder)), name)

    def get(self) -> Any:
        return self.holder.getstate() if isinstance(self.holder, random.Random) else self.holder.state

    def set(self, content: Any) -> None:
        if isinstance(self.holder, random.Random):
            self.holder.setstate(content)
        else:
            self.holder.state = content

    def same(self, before: Any, after: Any) -> bool:
        if isinstance(before, dict):
            return all(self.same(before[key], after[key]) for key in before)
        return np.array_equal(before, after) if isinstance(before, np.ndarray) else before == after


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
    return isinstance(location, Attribute | ContextValue)
