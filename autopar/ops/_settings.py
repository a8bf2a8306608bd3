"""Checks of the settings of layers and their ops: a wrong type is a TypeError, a wrong value a ValueError."""

import dataclasses
import numbers
from collections.abc import Collection
from typing import Any

from ._base import call_as
from .primitive import Primitive

_KINDS: dict[Any, Any] = {bool: bool, int: numbers.Integral, float: numbers.Real, str: str}


def typed(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, _KINDS[kind]) or (isinstance(value, bool) and kind is not bool):
        raise TypeError(f"'{name}' should be {kind.__name__}, but got {value!r}")
    return value


def at_least(name: str, value: Any, least: int = 1) -> int:
    if typed(name, value, int) < least:
        raise ValueError(f"'{name}' should be at least {least}, but got {value}")
    return int(value)


def fraction(name: str, value: Any) -> float:
    if not 0 <= typed(name, value, float) <= 1:
        raise ValueError(f"'{name}' should be from 0 to 1, but got {value}")
    return float(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """The option that `value` spells, in either case."""
    for option in options:
        if typed(name, value, str).lower() == option.lower():
            return option
    raise ValueError(f"'{name}' should be one of {list(options)}, but got {value!r}")


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """A number for each of `rank` spatial axes. Two leading ones, for batch and channels, may be spelt out."""
    items = tuple(value) if isinstance(value, tuple | list) else (value,)
    items = items * rank if len(items) == 1 else items[2:] if items[:-rank] == (1, 1) else items
    if len(items) != rank:
        raise ValueError(f"'{name}' should be an int or a tuple of {rank}, but got {value}")
    return tuple(at_least(name, item, least) for item in items)


class Configured(Primitive):
    """An op that is a dataclass of its settings. They are checked when it is made."""

    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            if field.type in _KINDS:
                call_as(self.name, typed, field.name, getattr(self, field.name), field.type)
        call_as(self.name, self.check)
        self.attrs.update({field.name: getattr(self, field.name) for field in dataclasses.fields(self)})

    def check(self) -> None:
        """Refuse wrong settings, and put the others in their standard form."""
