"""The state that a user's function can reach. A forked worker has a copy, so the function must not depend on more."""

import functools
import io
import itertools
import logging
import random
import socket
import sys
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ..common.dtype import Type
from ..engine.ir.origin import is_library_file

_STATELESS = sys.stdlib_module_names | {"PIL", "autopar", "cv2", "numpy", "scipy"}
_MOST_OBJECTS, _MOST_ITEMS = 20_000, 200


class Snapshot:
    """The objects that `root` reaches by attributes, items, closures and the globals that its code names."""

    def __init__(self, root: object) -> None:
        self._objects: dict[int, object] = {}  # kept alive, so that ids compare
        self._links: list[int] = []
        self.obstacle: str | None = None
        """The first of them that can't be copied to a worker."""
        waiting = deque([root])
        while waiting and len(self._objects) < _MOST_OBJECTS and not self.obstacle:
            self._links.append(id(item := waiting.popleft()))
            if id(item) not in self._objects:
                self._objects[id(item)], self.obstacle = item, _obstacle(item)
                if isinstance(item, list | dict | set | deque):
                    self._links.append(len(item))
                waiting.extend(_parts(item))

    def differs_from(self, other: "Snapshot") -> bool:
        return self._links != other._links


def _package(item: Any) -> str:
    if isinstance(item, ModuleType):
        return item.__name__.partition(".")[0]
    owner = item if isinstance(item, type | FunctionType) else type(item)
    return str(owner.__module__).partition(".")[0]


def _obstacle(item: Any) -> str | None:
    if isinstance(item, np.random.Generator | np.random.RandomState | random.Random):
        is_global = item is np.random.mtrand._rand or item is random._inst
        return None if is_global else "has a random generator of its own (draw from numpy.random or random)"
    if isinstance(item, io.IOBase | socket.socket) or type(item).__name__ == "Connection":
        is_idle = getattr(item, "closed", False) or item is sys.stdout or item is sys.stderr
        return None if is_idle else "holds an open file or connection (open it in each call)"
    if isinstance(item, Iterator) and _package(item) in _STATELESS:
        return "reads an iterator"
    if _package(item).startswith("torch"):
        return "uses PyTorch, with its generator and its devices"
    if isinstance(item, FunctionType):
        is_compiled = is_library_file(item.__code__.co_filename) and _package(item) != "autopar"
    else:
        is_compiled = not isinstance(item, Type) and any(
            kind.__module__.startswith(("autopar.nn", "autopar.common")) for kind in type(item).__mro__
        )
    return "holds a Cell, a Tensor or a compiled function" if is_compiled else None


def _parts(item: Any) -> list[Any]:
    if isinstance(item, str | bytes | int | float | np.ndarray | ModuleType | logging.Logger):
        return []
    if isinstance(item, type | FunctionType) and _package(item) in _STATELESS:
        return []
    if isinstance(item, FunctionType):
        return [*_named(item), *(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, vars(item)]
    if isinstance(item, type):
        return [*vars(item).values(), *item.__bases__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    parts = [type(item)]
    if isinstance(item, list | tuple | set | deque | dict):
        parts += itertools.islice(item.values() if isinstance(item, dict) else item, _MOST_ITEMS)
    slots = getattr(type(item), "__slots__", ())
    for name in ("__dict__", "__self__", "__func__", "fget", "cell_contents", *slots):
        try:
            parts.append(object.__getattribute__(item, name))  # no `__getattr__` of the user's runs
        except (AttributeError, ValueError):
            continue
    return parts


def _names(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))
    return [*code.co_names, *inner]


def _named(function: FunctionType) -> list[Any]:
    """The globals that its code names, also as attributes of modules."""
    names, found, scopes = _names(function.__code__), [], [function.__globals__]
    for scope in scopes:
        for member in (scope[name] for name in names if name in scope):
            found.append(member)
            is_searched = isinstance(member, ModuleType) and _package(member) not in _STATELESS
            if is_searched and not any(vars(member) is each for each in scopes):
                scopes.append(vars(member))
    return found
