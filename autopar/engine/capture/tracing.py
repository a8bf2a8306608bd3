"""Tracing a function into a graph, once for each signature of its arguments."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ..ir.builder import Builder
from ..ir.graph import Graph, Value
from ..ir.types import TensorType
from .errors import explaining_lost_variables
from .state import Scope, Variable, peek, read
from .trees import children, leaves, map_leaves, with_leaves


@dataclass(frozen=True)
class Captured:
    graph: Graph
    variables: tuple[Variable, ...]
    """The variables behind `graph.state`."""
    template: Any
    """What the function returned, with blank tensors where the graph's outputs go."""
    guards: tuple[Callable[[], Any], ...]
    seen: list[Any]
    """The guards' values when tracing ended."""

    def is_current(self) -> bool:
        """Whether all guards hold: everything that tracing read from outside the arguments is unchanged."""
        return list(map(operator.call, self.guards)) == self.seen

    def results(self, outputs: Sequence[Value]) -> Any:
        """What the function returns when the graph gives `outputs`."""
        if isinstance(self.template, Variable):
            return self.template._like(outputs[0])
        remaining = iter(outputs)
        return map_leaves(lambda blank: blank._like(next(remaining)), self.template)


def inputs_of(arguments: Any) -> list[Variable]:
    """The arguments that are the graph's inputs. A Parameter isn't: it is passed by reference."""
    return [leaf for leaf in leaves(arguments) if not leaf._persistent]


def signature(arguments: Any) -> Any:
    """Cache key, equal for calls that can share a graph: tensors count by type, and anything else by value."""
    if isinstance(arguments, Variable):
        return Identity(arguments) if arguments._persistent else peek(arguments).type
    if (items := children(arguments)) is not None:
        return (tuple(arguments) if isinstance(arguments, dict) else type(arguments), *map(signature, items))
    if isinstance(arguments, slice | float):
        return repr(arguments)
    return (type(arguments), arguments) if isinstance(arguments, Hashable) else Identity(arguments)


def capture(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], types: Sequence[TensorType]
) -> Captured:
    """Trace `function`, with tensors of the given types in the places of `inputs_of((args, kwargs))`."""
    with Builder() as builder, Scope(builder) as scope:
        inputs = [builder.input(type, f"input{index}") for index, type in enumerate(types)]
        remaining = iter(inputs)
        args, kwargs = map_leaves(
            lambda leaf: leaf if leaf._persistent else leaf._like(next(remaining)), (args, kwargs)
        )
        with explaining_lost_variables(scope):
            returned = function(*args, **kwargs)
        outputs = [read(leaf) for leaf in leaves(returned)]
        variables = tuple(scope.state)
        graph = builder.finish(inputs, outputs, list(scope.state.values()), list(map(read, variables)))
    blanks = (leaf._like(Value(value.type)) for leaf, value in zip(leaves(returned), outputs, strict=True))
    guards = tuple(scope.guards.values())
    return Captured(graph, variables, with_leaves(returned, blanks), guards, [guard() for guard in guards])


class Identity:
    """A key that compares by an object's identity, and keeps its id from being reused."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.target is other.target
