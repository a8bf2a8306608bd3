"""Guards: the check, before each call, that what a trace read from outside its arguments is unchanged."""

import ctypes
import gc
import operator
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from .locations import ClassOf, DictItems, Item, ListItems, Location, Namespace

_PLAIN = (dict, OrderedDict, list)
_END = (object(),)
"""Marks the end of a container's items, so that one can't move to the next unnoticed."""


class Guards:
    """The contents that some Locations must have, and the values that some functions must return.

    Most calls find the very same objects in every namespace and container, which takes a few loops in C to see.
    Only otherwise are the Locations compared one by one.
    """

    def __init__(
        self,
        contents: dict[Location, Any],
        exempt: Collection[Location],
        observers: Sequence[Callable[[], Any]],
    ) -> None:
        """`exempt` are Locations, or single items of them, that may hold anything."""
        self._contents = {
            location: content for location, content in contents.items() if location not in exempt
        }
        self._exempt = {
            location: [item.key for item in exempt if isinstance(item, Item) and item.holder is holder]
            for location in self._contents
            for holder in [_items_holder(location)]
        }
        self._observers, self._observed = observers, [observer() for observer in observers]
        self._index(self._contents)

    def hold(self) -> bool:
        try:
            is_untouched = (
                not any(self._empty)
                and _addresses(gc.get_referents(*self._wholes)) == self._whole_addresses
                and list(map(type, self._instances)) == self._classes
                and list(map(tuple, self._dicts)) == self._key_lists
                and list(map(len, self._lists)) == self._lengths
                and all(map(operator.is_, map(operator.getitem, self._holders, self._keys), self._items))
            )
        except LookupError:
            is_untouched = False
        if not is_untouched:
            now = {location: location.get() for location in self._indexed}
            if not all(self._matches(location, content) for location, content in now.items()):
                return False
            self._index(self._contents | now)
        for location in self._others:
            if not self._matches(location, location.get()):
                return False
        return list(map(operator.call, self._observers)) == self._observed

    def _matches(self, location: Location, content: Any) -> bool:
        expected = self._contents[location]
        for key in self._exempt[location]:
            if isinstance(expected, dict):
                content = {other: item for other, item in content.items() if other != key}
                expected = {other: item for other, item in expected.items() if other != key}
            elif key < len(content):
                content[key] = expected[key]
        return location.same(expected, content)

    def _index(self, contents: dict[Location, Any]) -> None:
        """Lay out the namespaces and plain containers as flat lists."""
        self._dicts: list[Any] = []
        self._lists: list[Any] = []
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._items: list[Any] = []
        self._indexed: list[Location] = []
        self._others: list[Location] = []
        self._key_lists: list[tuple[Any, ...]] = []
        self._lengths: list[int] = []
        self._wholes: list[Any] = []
        self._empty: list[Any] = []
        self._instances: list[Any] = []
        for location, content in contents.items():
            if isinstance(location, ClassOf):
                self._instances.append(location.holder)
                self._indexed.append(location)
                continue
            container = location.mapping if isinstance(location, Namespace) else location.holder
            is_empty = (
                isinstance(location, DictItems | ListItems) and type(container) in _PLAIN and not container
            )
            if is_empty and not content:
                self._empty.append(container)
                self._indexed.append(location)
                continue
            if not self._exempt[location] and (whole := _as_whole(location)):
                self._wholes += whole
                self._indexed.append(location)
                continue
            if isinstance(location, Namespace):
                holder = location.mapping
                if not location.is_closed:
                    self._dicts.append(holder)
                    self._key_lists.append(tuple(holder))
            elif type(holder := location.holder) not in _PLAIN or isinstance(location, Item):
                self._others.append(location)
                continue
            elif isinstance(location, DictItems):
                self._dicts.append(holder)
                self._key_lists.append(tuple(content))
            else:
                self._lists.append(holder)
                self._lengths.append(len(content))
            self._indexed.append(location)
            for key, item in content.items() if isinstance(content, dict) else enumerate(content):
                if key not in self._exempt[location]:
                    self._holders.append(holder)
                    self._keys.append(key)
                    self._items.append(item)
        self._classes = list(map(type, self._instances))
        self._referents = gc.get_referents(*self._wholes)  # kept, so that no other object gets an address
        self._whole_addresses = _addresses(self._referents)


def _as_whole(location: Location) -> list[Any]:
    """What stands for the Location in one call of `gc.get_referents`, if that shows its every change.

    The call lists the items of many containers four times as fast as looking each up, but omits a dict's keys.
    """
    if isinstance(location, Namespace):
        is_listed = location.is_whole and len(gc.get_referents(location.mapping)) >= len(location.mapping)
        return [location.mapping] if is_listed else []
    kind = type(location.holder) if isinstance(location, DictItems | ListItems) else None
    return [location.holder, _END] if kind in (list, OrderedDict) else []


def _addresses(objects: list[Any]) -> bytes:
    """Their ids, read in one piece from the end of a tuple, which is ten times as fast as asking for each."""
    held = tuple(objects)
    return ctypes.string_at(id(held) + tuple.__basicsize__, len(held) * tuple.__itemsize__)


def _items_holder(location: Location) -> Any:
    """The `holder` of the Items that are parts of it."""
    if isinstance(location, Namespace) and not isinstance(location.holder, type):
        return location.mapping
    return None if isinstance(location, Item) else location.holder
