"""Cache keys for the arguments of a call."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .state import Variable, peek
from .trees import children, inputs_of, map_leaves

PLAIN_CLASSES: set[type] = set()
"""The API's classes of tensors that are neither views nor Parameters."""


def signature(arguments: Any) -> Any:
    """Cache key, equal for calls that can share a graph: tensors count by type, and anything else by value."""
    if isinstance(arguments, Variable):
        if arguments._persistent:
            return Identity(arguments)
        if traits := arguments._traits():
            return peek(arguments).type, signature(map_leaves(Identity, traits))
        return peek(arguments).type
    if (items := children(arguments)) is not None:
        return (
            type(arguments),
            tuple(arguments) if isinstance(arguments, dict) else (),
            *map(signature, items),
        )
    if isinstance(arguments, slice | float | np.floating):
        return repr(arguments)
    return (type(arguments), arguments) if isinstance(arguments, Hashable) else Identity(arguments)


def inputs_and_signature(
    arguments: tuple[Sequence[Any], dict[str, Any]],
) -> tuple[Sequence[Variable], Hashable]:
    args, kwargs = arguments
    key: list[Any] = []
    for (
        arg
    ) in args:  # The usual call, of tensors that are no more than their Values, needs no tree traversal.
        if type(arg) not in PLAIN_CLASSES or len(arg.__dict__) != 2:
            break
        key += arg._value.type.shape, arg._value.type.dtype
    else:
        if not kwargs:
            return args, tuple(key)
    return inputs_of(arguments), signature(arguments)


class Identity:
    """A key that compares by an object's identity, and keeps its id from being reused."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.target is other.target
