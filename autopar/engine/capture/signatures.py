"""Cache keys for the arguments of a call."""

from collections.abc import Hashable
from typing import Any

from .state import Variable, peek
from .trees import children


def signature(arguments: Any) -> Any:
    """Cache key, equal for calls that can share a graph: tensors count by type, and anything else by value."""
    if isinstance(arguments, Variable):
        return Identity(arguments) if arguments._persistent else peek(arguments).type
    if (items := children(arguments)) is not None:
        return (
            type(arguments),
            tuple(arguments) if isinstance(arguments, dict) else (),
            *map(signature, items),
        )
    if isinstance(arguments, slice | float):
        return repr(arguments)
    return (type(arguments), arguments) if isinstance(arguments, Hashable) else Identity(arguments)


class Identity:
    """A key that compares by an object's identity, and keeps its id from being reused."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.target is other.target
