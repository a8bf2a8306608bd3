"""Locations: the mutable parts of Python's state, each of which can be read, compared and restored."""

import array
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType
from typing import Any

import numpy as np

UNBOUND: Any = type("Unbound", (), {"__repr__": lambda self: "no value"})()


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
        return ((f"{self.name}[...]", item) for pair in self.holder.items() for item in pair)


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
    """One attribute of a class, or one that an object keeps outside a `__dict__`."""

    def get(self) -> Any:
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.key, UNBOUND)
        return getattr(self.holder, self.key, UNBOUND)

    def set(self, content: Any) -> None:
        if content is not UNBOUND:
            setattr(self.holder, self.key, content)
        elif self.get() is not UNBOUND:
            delattr(self.holder, self.key)


class ClassOf(Location):
    def get(self) -> type:
        return type(self.holder)

    def set(self, content: type) -> None:
        self.holder.__class__ = content


class ContextValue(Location):
    def get(self) -> Any:
        return self.holder.get(UNBOUND)

    def set(self, content: Any) -> None:
        self.holder.set(content)


class ArrayCopy(Location):
    """A NumPy array's elements."""

    can_join = False

    @staticmethod
    def can_change(owner: Any) -> bool:
        while isinstance(owner, np.ndarray) and not owner.flags.writeable:
            owner = owner.base
        return isinstance(owner, np.ndarray) or type(owner).__name__ == "PyCapsule"  # from DLPack

    def get(self) -> bytes:
        return self.holder.tobytes()

    def set(self, content: bytes) -> None:
        self.holder[...] = np.frombuffer(content, self.holder.dtype).reshape(self.holder.shape)

    def inside(self) -> Iterable[tuple[str, Any]]:
        return ()


class BufferCopy(Location):
    """The bytes of any other object that exports writable memory, such as an `array.array` or a ctypes number."""

    can_join = False

    @staticmethod
    def fits(item: Any) -> bool:
        try:
            with memoryview(item) as memory:
                return not memory.readonly or isinstance(item, np.void)
        except (TypeError, ValueError, BufferError):
            return False

    def get(self) -> bytes:
        return memoryview(self.holder).tobytes()

    def set(self, content: bytes) -> None:
        if isinstance(self.holder, array.array):  # its length may differ too
            self.holder[:] = array.array(self.holder.typecode, content)
        elif isinstance(self.holder, np.void):
            self.holder.setfield(np.frombuffer(content, self.holder.dtype)[0], self.holder.dtype)
        else:
            memoryview(self.holder).cast("B")[:] = content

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
        super().__init__(getattr(holder, "bit_generator", holder), name)

    def get(self) -> Any:
        if isinstance(self.holder, np.random.RandomState):  # it keeps every second normal draw for later
            return self.holder.get_state(legacy=False)
        return self.holder.getstate() if isinstance(self.holder, random.Random) else self.holder.state

    def set(self, content: Any) -> None:
        if isinstance(self.holder, random.Random):
            self.holder.setstate(content)
        elif isinstance(self.holder, np.random.RandomState):
            self.holder.set_state(content)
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
