"""The Python state that a call can reach, found before it is traced.

The walk starts at the function and its arguments. It enters every container, but only those attributes and globals
that reachable code names. So a script's other state neither costs a guard nor causes a new trace.
"""

import functools
import gc
import io
import random
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from contextvars import ContextVar
from types import (
    BuiltinMethodType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from .convert import stays_unconverted
from .locations import (
    ArrayCopy,
    ArrayItems,
    Attribute,
    BufferCopy,
    ClassOf,
    ContextValue,
    DictItems,
    Item,
    ListItems,
    Location,
    Namespace,
    RandomState,
    SetItems,
    TorchCopy,
    cells_of,
)
from .names import WHOLE, names_in, names_in_methods
from .source import is_users_class, is_users_code, is_users_module, module_of
from .state import Variable

PROGRAMS = "_programs"
"""The attribute in which a Cell or function keeps what was compiled from it."""

LIBRARY_STATE: dict[str, Any] = {}
"""State of autopar's own, by the name of the function that reads it. That of the empty name is always reached."""

_ANY = "*"
"""The name that stands for all, once some code computes the names of attributes."""

_PACKAGE = __name__.partition(".")[0]
_ENGINE = __name__.rsplit(".", 2)[0]
_ATOMS = (type(None), int, float, complex, str, bytes, range, np.number, np.bool_, np.dtype, io.IOBase)
_NEVER_CALLED = frozenset({"__init__", "__new__", "__init_subclass__", "__repr__", "__post_init__"})
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)


def reach_of(*roots: Any) -> "Reach":
    """What `roots` lead to. Of a dict that code only indexes with literals, as in `config["lr"]`, just those items."""
    whole = Reach(roots, {})
    return Reach(roots, keys) if (keys := whole.literal_keys()) else whole


class Reach:
    """The Locations that `roots` lead to, and their contents now."""

    def __init__(self, roots: Iterable[Any], keys: Mapping[str, set[Any]]) -> None:
        """`keys` has all the keys that are used of the dicts that have certain names."""
        self.objects: dict[int, Any] = {}
        self.tensors: list[Variable] = []
        self.iterators: dict[int, str] = {}
        """The name of each iterator whose position is hidden, by its id."""
        self.has_unconverted_code = False
        self._subscripts: dict[str, set[Any]] = defaultdict(set)
        self._indexed: list[dict[Any, Any]] = []
        self._dict_names: set[str] = set()
        self._read: set[str] = set()
        self._named: set[str] = set()
        self._locations: list[Location] = []
        self._globals: dict[int, set[str]] = {}
        self._implied: dict[int, Callable[[str], bool]] = {}
        """For each object's `__dict__`, by its id: which attributes are read by code that isn't walked."""
        self._waiting: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        """The attributes that no code has named so far."""
        self._unreflected: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        """Those of libraries' modules and of C types, which are too many to follow when code computes names."""
        self._pending = deque(("", root) for root in roots)
        self._pending += [("random", random.random), ("numpy.random", np.random.mtrand._rand)]
        for key, state in LIBRARY_STATE.items():
            (self._waiting[key] if key else self._pending).append(("the context", state))
        while self._pending:
            name, item = self._pending.popleft()
            if type(item) is dict:
                self._dict_names.add(own := name.rpartition(".")[2])
                if own in keys:
                    for key in sorted(keys[own], key=repr):
                        self._add(Item(item, key, f"{name}[{key!r}]"))
                    self._indexed.append(item)
                    continue
            if id(item) not in self.objects and (not isinstance(item, _ATOMS) or is_users_class(type(item))):
                self.objects[id(item)] = item
                self._visit(name, item)
        self.objects |= {id(item): item for item in self._indexed}
        for tensor in self.tensors:
            used = (key for key in vars(tensor) if key == "requires_grad" or key in self._named)
            if public := frozenset(key for key in used if not key.startswith("_")):
                self._locations.append(Namespace(tensor, "a tensor", public.__contains__, is_closed=True))
        self.contents = {location: location.get() for location in self._locations}

    def literal_keys(self) -> dict[str, set[Any]]:
        """The keys used of each name that holds a dict, if they are all literals."""
        names = () if _ANY in self._named else self._dict_names & self._subscripts.keys()
        return {name: self._subscripts[name] for name in names if WHOLE not in self._subscripts[name]}

    def is_only_written(self, location: Location) -> bool:
        """Whether it is an attribute of an object of the user's that no reachable code reads."""
        is_implied = self._implied.get(id(location.holder))
        if _ANY in self._named or is_implied is None or not isinstance(location, Item):
            return False
        return location.key not in self._read and not is_implied(location.key)

    def _visit(self, name: str, item: Any) -> None:
        if isinstance(item, Variable):
            self.tensors.append(item)
            self._pending.append((name, item._base))
            for key, attribute in vars(item).items():
                if not key.startswith("_"):
                    self._await(key, f"{name}.{key}", attribute)
        elif isinstance(item, RandomState):
            self._locations.append(item)
        elif isinstance(item, Attribute):
            if _is_stored(item):
                self._add(item)
        elif isinstance(item, FunctionType):
            self._function(item)
        elif isinstance(item, ModuleType):
            self._module(item)
        elif isinstance(item, type):
            self._class(item, frozenset())
        elif isinstance(item, _GENERATORS):
            if not isinstance(item, random.SystemRandom):
                self._locations.append(RandomState(item, name))
        elif not module_of(type(item)).startswith(_ENGINE):
            self._pending += ((f"{name or 'arguments'}[...]", part) for part in _fixed_parts(item))
            if location := _contents_of(item, name):
                self._add(location)
            else:
                self._native(name, item)
            if isinstance(item, Iterator) and not is_users_class(type(item)):
                self.iterators[id(item)] = name
            else:
                self._instance(name, item)

    def _add(self, location: Location) -> None:
        self._locations.append(location)
        self._pending += location.inside()

    def _function(self, function: FunctionType) -> None:
        if not is_users_code(function.__code__.co_filename, function.__globals__):
            held = (cell.get() for cell in cells_of(function))
            self._pending += (("", item) for item in held if callable(item))  # what a decorator wraps
            return
        self.has_unconverted_code |= stays_unconverted(function.__code__)
        names = names_in(function.__code__)
        self._read |= names.read
        self._name(names.read | names.written | (names.globals & LIBRARY_STATE.keys()))
        for name, key in names.subscripts:
            self._subscripts[name].add(key)
        if names.reflects:
            self._name([_ANY, *self._waiting])
        for cell in cells_of(function):
            self._add(cell)
        space = function.__globals__
        if id(space) not in self._globals:
            used = self._globals[id(space)] = set()
            self._locations.append(Namespace(space, "", used.__contains__, is_closed=True))
        wanted = set(filter(_is_ordinary, space)) if "globals" in names.globals else names.globals
        self._globals[id(space)] |= wanted
        self._pending += ((key, space[key]) for key in sorted(wanted) if key in space)
        self._pending += ((key, sys.modules.get(key)) for key in sorted(names.imports))
        for key in ("__defaults__", "__kwdefaults__"):
            if getattr(function, key):
                self._add(Attribute(function, key, "a default"))
        self._attributes(function.__name__, function, lambda key: False)

    def _name(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            self._named.add(name)
            self._pending += (*self._waiting.pop(name, ()), *self._unreflected.pop(name, ()))

    def _module(self, module: ModuleType) -> None:
        if is_users_module(module.__name__):
            self._attributes(module.__name__, module, lambda key: False)
        else:  # only what code names
            self._locations.append(
                Namespace(module, module.__name__, self._named.__contains__, is_closed=True)
            )
            for key, item in list(vars(module).items()):
                if _is_ordinary(key) and item is not sys.modules:
                    self._unreflected[key].append((f"{module.__name__}.{key}", item))
            self._name(self._named & vars(module).keys())

    def _class(self, kind: type, inherited: frozenset[str]) -> None:
        def is_implied(key: str) -> bool:
            is_special = not _is_ordinary(key) and isinstance(vars(kind).get(key), FunctionType)
            return key not in _NEVER_CALLED if is_special else key in inherited

        if is_users_class(kind):
            inherited |= _read_by_library(kind)
            self._attributes(kind.__name__, kind, is_implied)
            for base in (*kind.__bases__, type(kind)):
                if id(base) not in self.objects:
                    self.objects[id(base)] = base
                    self._class(base, inherited)

    def _instance(self, name: str, item: Any) -> None:
        kind: Any = type(item)
        self._pending.append(("", kind))
        if module_of(kind).startswith("logging"):  # its caches and records change no result
            return
        is_open = _is_library(kind) or hasattr(kind, "__getattr__") or isinstance(item, Mapping)
        may_read_any = is_open and not is_users_class(kind)  # in code that isn't walked
        is_implied = _is_ordinary if may_read_any else _read_by_library(kind).__contains__
        if is_users_class(kind) or hasattr(kind, "_inline"):
            self._locations.append(ClassOf(item, f"{name}.__class__"))
        if kind.__dictoffset__ or kind.__name__ == "_local":
            self._implied[id(vars(item))] = is_implied
            self._attributes(name, item, is_implied)
        for base in kind.__mro__:
            for key, member in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(member, MemberDescriptorType):
                    self._locations.append(slot := Attribute(item, key, f"{name}.{key}"))
                    self._await(key, slot.name, slot.get())

    def _native(self, name: str, item: Any) -> None:
        kind: Any = type(item)
        for key in _native_attributes(kind):
            waiting = self._pending if key in self._named else self._unreflected[key]
            waiting.append((name, Attribute(item, key, f"{name}.{key}")))

    def _attributes(self, name: str, owner: Any, is_implied: Callable[[str], bool]) -> None:
        named = self._named  # not `self`, which a guard would keep alive with all that it saw

        def is_wanted(key: str) -> bool:
            if key == PROGRAMS:
                return False
            return is_implied(key) or (_is_ordinary(key) and (_ANY in named or key in named))

        name = name if name and not hasattr(type(owner), "_inline") else type(owner).__name__
        self._locations.append(namespace := Namespace(owner, name, is_wanted))
        namespace.is_whole = _is_library(type(owner))
        for key, item in list(vars(owner).items()):
            if is_implied(key):
                self._subscripts[key].add(WHOLE)
            if is_wanted(key):
                self._pending.append((f"{name[-40:]}.{key}", item))
            elif _is_ordinary(key) and key != PROGRAMS:
                self._await(key, f"{name[-40:]}.{key}", item)

    def _await(self, key: str, name: str, item: Any) -> None:
        (self._pending if self._named & {_ANY, key} else self._waiting[key]).append((name, item))


def _is_ordinary(key: str) -> bool:
    return not key.startswith("__") and key != "_abc_impl"


def _fixed_parts(item: Any) -> Iterable[Any]:
    match item:
        case tuple() | frozenset():
            return item
        case MethodType():
            return item.__func__, item.__self__
        case BuiltinMethodType():
            return [item.__self__]
        case functools.partial() | functools.partialmethod():
            return item.func, *item.args, item.keywords
        case KeysView() | ValuesView() | ItemsView():
            return gc.get_referents(item)
        case staticmethod() | classmethod():
            return [item.__func__]
        case property():
            return item.fget, item.fset
        case functools.cached_property():
            return [item.func]
        case weakref.ref():
            return [item()]
    if callable(item) and type(item).__name__ in ("cython_function_or_method", "method-wrapper"):
        return [getattr(item, "__self__", None)]
    return [vars(item).get("__wrapped__")] if callable(item) and type(item).__dictoffset__ else ()


def _contents_of(item: Any, name: str) -> Location | None:
    match item:
        case list() | deque() | bytearray():
            return ListItems(item, name)
        case dict() | MappingProxyType():
            return DictItems(item, name)
        case set():
            return SetItems(item, name)
        case np.ndarray() if item.dtype != object:
            return ArrayCopy(item, name) if ArrayCopy.can_change(item) else None
        case np.ndarray():
            return ArrayItems(item, name)
        case ContextVar():
            return ContextValue(item, name)
    return next((kind(item, name) for kind in (TorchCopy, BufferCopy) if kind.fits(item)), None)


@functools.lru_cache(maxsize=1024)
def _native_attributes(kind: type) -> list[str]:
    """The public attributes that C code keeps for its objects, such as a `decimal.Context`'s `prec`."""
    return [
        key
        for base in kind.__mro__
        for key, member in vars(base).items()
        if isinstance(member, GetSetDescriptorType | MemberDescriptorType)
        and "__slots__" not in vars(base)
        and not key.startswith("_")
    ]


def _is_stored(attribute: Attribute) -> bool:
    """Whether each read gives the same. A guard on one that is made anew would never hold."""
    try:
        return attribute.same(attribute.get(), attribute.get())
    except Exception:  # a C getter may raise anything, and the code that names it may never read it
        return False


def _is_library(kind: type) -> bool:
    return module_of(kind).partition(".")[0] == _PACKAGE and not is_users_class(kind)


@functools.lru_cache(maxsize=1024)
def _read_by_library(kind: type) -> frozenset[str]:
    """The attributes that the libraries' classes from which it derives may read, such as `construct`."""
    bases = (base for base in kind.__mro__ if not is_users_class(base))
    return frozenset(filter(_is_ordinary, frozenset().union(*map(names_in_methods, bases))))
