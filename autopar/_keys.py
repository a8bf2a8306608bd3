"""Tables of settings: each key's default and checks, and the values that were chosen."""

import difflib
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from .engine.ir.origin import user_line


@dataclass(frozen=True)
class Key:
    default: Any
    allowed: Collection[Any] | None = None
    types: tuple[type, ...] = ()
    """By default, that of `default`."""
    works: bool = True
    """If not, the value is kept for `get`, and changing it warns."""
    check: Callable[[Any], None] | None = None
    """Raises for a value of the right type that is wrong inside."""


def inert(**defaults: Any) -> dict[str, Key]:
    return {name: Key(default, works=False) for name, default in defaults.items()}


_warned: dict[Any, Any] = {}


def warn_of_no_effect(what: str, more: str = "") -> None:
    """Under Python's default filter it warns once for each text and line."""
    message = f"{what} has no effect in autopar{more}"
    warnings.warn_explicit(message, UserWarning, *user_line(), registry=_warned)


def accepted(what: str, more: str = "") -> Callable[..., None]:
    """A function that takes any arguments, and warns that it has no effect."""

    def ignore(*args: Any, **kwargs: Any) -> None:
        """Has no effect, and warns of that."""
        warn_of_no_effect(what, more)

    return ignore


class Settings:
    def __init__(
        self,
        setter: str,
        keys: Mapping[str, Key],
        parent: "Settings | None" = None,
        own: Collection[str] = (),
    ) -> None:
        """A key that isn't chosen has its value in `parent`, unless it is one of `own`."""
        self.setter, self.keys, self._parent, self._own = setter, keys, parent, own
        self.chosen: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name in self.chosen:
            return self.chosen[name]
        return self._parent[name] if self._parent and name not in self._own else self._key(name).default

    def update(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._check(name, value)
        for name, value in values.items():
            if not self.keys[name].works and value != self[name]:
                warn_of_no_effect(f"{self.setter}({name}={value!r})")
        self.chosen.update(values)

    def _key(self, name: str) -> Key:
        if name not in self.keys:
            (nearest,) = difflib.get_close_matches(name, self.keys, n=1, cutoff=0)
            raise ValueError(f"{self.setter} has no key '{name}'. Did you mean '{nearest}'?")
        return self.keys[name]

    def _check(self, name: str, value: Any) -> None:
        key = self._key(name)
        types = key.types or ((float, int) if type(key.default) is float else (type(key.default),))
        if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
            expected = " or ".join(kind.__name__ for kind in types)
            raise TypeError(f"For '{self.setter}', '{name}' should be {expected}, but got {value!r}")
        if key.allowed is not None and value is not None and value not in key.allowed:
            span = key.allowed
            expected = f"from {span[0]} to {span[-1]}" if isinstance(span, range) else f"one of {list(span)}"
            raise ValueError(f"For '{self.setter}', '{name}' should be {expected}, but got {value!r}")
        if key.check:
            key.check(value)
