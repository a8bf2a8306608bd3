"""Read-only copies: what a compiled call returns in place of a view that it can't give.

A view would show a later write to its base. A copy can't, so that write makes it unreadable instead.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..ir.graph import Source, Value
from ..ir.origin import user_line
from ..ir.types import Region

_copies: dict[int, weakref.WeakValueDictionary[int, Any]] = {}
"""The live copies of each tensor, by its id. A copy shares the entry of its base, so its own copies are there too."""


class _Outdated(Source):
    def read(self, region: Region) -> np.ndarray:
        file, line = user_line()
        raise ValueError(
            f"{file}:{line}: a compiled call returned this tensor as a read-only copy of another, which has been "
            "written to since. Read that other tensor, or keep this one's copy() before the write."
        )


def read_only_copy(shown: Any, base: Any) -> Any:
    """A tensor with the elements of `shown`, which lasts until `base` is written to."""
    twin, owner = shown._like(shown._value), base if base._base is None else base._base
    twin._is_read_only = True
    copies = _copies.get(id(owner), weakref.WeakValueDictionary())
    copies[id(twin)] = twin
    for tensor in (owner, twin):
        if id(tensor) not in _copies:
            _copies[id(tensor)] = copies
            weakref.finalize(tensor, _copies.pop, id(tensor))
    return twin


def outdate_copies(written: Iterable[Any]) -> None:
    """Make the copies of these tensors unreadable."""
    for tensor in written if _copies else ():
        if copies := _copies.get(id(tensor)):
            for twin in list(copies.values()):
                twin._value = Value(twin._value.type, _Outdated(), is_global=True)
            copies.clear()
