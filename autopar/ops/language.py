"""Functions of functions, and of Python's own values, that scripts use inside graphs."""

import functools
import numbers
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

from ..common.dtype import Type, float_type
from ..common.parameter import Parameter
from ..common.tensor import Tensor
from ..engine.capture import operators
from ..engine.capture.convert import convert
from ..engine.capture.trees import map_leaves, rebuild

__all__ = [
    "HyperMap",
    "Map",
    "MultitypeFuncGraph",
    "add_flags",
    "hyper_map",
    "make_range",
    "make_tuple",
    "mixed_precision_cast",
    "partial",
    "scalar_to_array",
    "switch",
    "switch_layer",
    "tuple_len",
]

_KINDS: dict[str, Any] = {
    "Tensor": Tensor,
    "Ref": Parameter,
    "Number": numbers.Number,
    "Bool": bool,
    **dict.fromkeys(["Int", "Int32", "Int64"], int),
    **dict.fromkeys(["Float", "Float32"], float),
    "String": str,
    "Tuple": tuple,
    "List": list,
    "Dictionary": dict,
    "Slice": slice,
    "None": NoneType,
    **dict.fromkeys(["Function", "Cell"], Callable),
}


class MultitypeFuncGraph:
    """A function with a definition for each combination of argument types."""

    def __init__(self, name: str, read_value: bool = False) -> None:
        self.name = name
        self._definitions: list[tuple[tuple[str, ...], Callable[..., Any]]] = []

    def register(self, *type_names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Decorates the definition for arguments of these types, such as "Tensor", "Number" or "Tuple"."""

        def add(function: Callable[..., Any]) -> Callable[..., Any]:
            self._definitions.append((type_names, function))
            return function

        return add

    def __call__(self, *args: Any) -> Any:
        # A type that autopar lacks, such as a sparse tensor, matches nothing.
        for names, function in self._definitions:
            if len(names) == len(args) and all(
                map(isinstance, args, (_KINDS.get(name, ()) for name in names))
            ):
                return convert(function)(*args)
        given = tuple(type(arg).__name__ for arg in args)
        raise ValueError(f"'{self.name}' has no definition for {given}: register one")


class Map:
    """Applies a function to the members of sequences, side by side. The function is `ops` or the first argument."""

    def __init__(self, ops: Callable[..., Any] | None = None, reverse: bool = False) -> None:
        self.ops, self.reverse = ops, reverse

    def __call__(self, *args: Any) -> Any:
        return self._over(convert(self.ops), args) if self.ops else self._over(convert(args[0]), args[1:])

    def _over(self, function: Callable[..., Any], sequences: Sequence[Any]) -> Any:
        if len(lengths := {len(sequence) for sequence in sequences}) > 1:
            raise ValueError(
                f"For '{type(self).__name__}', the sequences differ in length: {sorted(lengths)}"
            )
        step = -1 if self.reverse else 1
        results = [self._member(function, items) for items in list(zip(*sequences, strict=True))[::step]]
        return rebuild(sequences[0], results[::step])

    def _member(self, function: Callable[..., Any], items: Sequence[Any]) -> Any:
        return function(*items)


class HyperMap(Map):
    """A Map that goes on into nested sequences."""

    def _over(self, function: Callable[..., Any], sequences: Sequence[Any]) -> Any:
        return (
            super()._over(function, sequences)
            if isinstance(sequences[0], tuple | list)
            else function(*sequences)
        )

    def _member(self, function: Callable[..., Any], items: Sequence[Any]) -> Any:
        return self._over(function, items)


hyper_map = HyperMap()
partial = functools.partial
tuple_len = len


def add_flags(fn: Callable[..., Any] | None = None, **flags: bool) -> Any:
    """A decorator that changes nothing: the flags are hints for MindSpore's compiler."""
    return add_flags if fn is None else fn


def mixed_precision_cast(dtype: Type, x: Any) -> Any:
    """Cast the tensors of floats, and leave the rest."""
    return map_leaves(lambda leaf: leaf.astype(dtype) if leaf.dtype in float_type else leaf, x)


def make_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def make_range(*bounds: int) -> tuple[int, ...]:
    return tuple(range(*bounds))


def scalar_to_array(value: float) -> Tensor:
    return Tensor(value)


def switch(condition: Any, if_true: Any, if_false: Any) -> Any:
    return operators.branch_on(condition, lambda: if_true, lambda: if_false)


def switch_layer(index: Any, layers: Sequence[Any]) -> Any:
    return operators.item(layers, index)
