"""Applying primitives (`bind`): eagerly, into a graph that is being traced, or both."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from .attribution import Attribution, attributed_to, current_attribution
from .graph import Graph, Node, Value
from .origin import user_line
from .provenance import inherit
from .types import TensorType

if TYPE_CHECKING:
    from .primitive import Primitive

FOLD_LIMIT = 1024
"""Constant folding applies to results of up to this many elements."""

MAX_NODES = 500_000
"""The limit for one graph, backward pass included. Without it, unrolling a long loop would look like a hang."""

_current: ContextVar[Builder | None] = ContextVar("builder", default=None)


class NeedsData(RuntimeError):
    """A shape, or the depth of a recursion, depends on data. The function can still run op by op."""


class Builder:
    """Records the primitives applied inside `with builder:`. An eager one computes them as well."""

    def __init__(self, eager: bool = False) -> None:
        self.eager = eager
        self.nodes: list[Node] = []
        self.is_open = False

    def __enter__(self) -> Builder:
        self._token = _current.set(self)
        self.is_open = True
        return self

    def __exit__(self, *error: Any) -> None:
        _current.reset(self._token)
        self.is_open = False
        if self.eager:  # results point to the builder, and must not keep every intermediate alive
            self.nodes = []

    def input(self, type: TensorType, name: str = "") -> Value:
        return Value(type, builder=self, name=name)

    def free_values(self, outputs: Iterable[Value]) -> list[Value]:
        """The values of enclosing graphs that this one uses, in order of first use."""
        used = dict.fromkeys([*(value for node in self.nodes for value in node.inputs), *outputs])
        return [value for value in used if value.builder is not self and _is_being_built(value)]

    def finish(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        state: Sequence[Value] = (),
        updates: Sequence[Value] = (),
    ) -> Graph:
        """The recorded nodes as a closed graph.

        `inputs` must include the `free_values`. Any other captured data becomes Constant nodes.
        """
        from .primitives.creation import Constant

        nodes: list[Node] = []
        copies: dict[Value, Value] = {}

        def define(values: Iterable[Value]) -> tuple[Value, ...]:
            fresh = {value: Value(value.type, name=value.name) for value in values}
            copies.update(fresh)
            return tuple(fresh.values())

        def use(values: Sequence[Value], attribution: Attribution) -> tuple[Value, ...]:
            for value in values:
                if value not in copies:
                    _require_data(value)
                    nodes.append(Node(Constant.of(value), (), define([value]), *attribution))
            return tuple(copies[value] for value in values)

        own_inputs, own_state = define(inputs), define(state)
        for node in self.nodes:
            operands = use(node.inputs, node.attribution)
            nodes.append(Node(node.primitive, operands, define(node.outputs), node.origin, node.tags))
        own_outputs, own_updates = use(outputs, current_attribution()), use(updates, current_attribution())
        return Graph(own_inputs, tuple(nodes), own_outputs, own_state, own_updates)


def _is_being_built(value: Value) -> bool:
    return value.builder is not None and value.builder.is_open and not value.builder.eager


def _require_data(value: Value) -> None:
    if value.data is None:
        file, line = user_line()
        raise RuntimeError(
            f"{file}:{line}: this {value.type} tensor has no data here. If it was computed in a compiled "
            "function or under a tensor condition, return it or assign it to a variable or Parameter instead "
            "of storing it on an object. If it was made from a shape alone, pass it as an input."
        )


def current_builder() -> Builder | None:
    return _current.get()


def is_tracing() -> bool:
    """Whether a graph is being built to run later, so that tensors have no data yet."""
    builder = _current.get()
    return builder is not None and not builder.eager


def can_fold(primitive: Primitive, operands: Sequence[Value], results: Sequence[TensorType]) -> bool:
    return (
        primitive.foldable
        and all(isinstance(value.data, np.ndarray) and value.type.size <= FOLD_LIMIT for value in operands)
        and all(result.size <= FOLD_LIMIT for result in results)
    )


def bind(primitive: Primitive, operands: Sequence[Value]) -> tuple[Value, ...]:
    """Apply a primitive. Every computation, eager or traced, goes through here."""
    builder = _current.get()
    types = primitive.result_types(*(value.type for value in operands))
    for value in operands:
        if not _is_being_built(value):
            _require_data(value)
    arrays: Sequence[np.ndarray | None] = [None] * len(types)
    if builder is None or builder.eager or can_fold(primitive, operands, types):
        arrays = primitive.results(*(value.read() for value in operands))
    results = tuple(Value(type, array, builder) for type, array in zip(types, arrays, strict=True))
    if builder is None:
        inherit(primitive, operands, results)
    if builder is not None:
        if not builder.eager:
            check_node_limit(len(builder.nodes) + 1)
        builder.nodes.append(Node(primitive, tuple(operands), results, *current_attribution()))
    return results


def check_node_limit(nodes: int) -> None:
    if nodes > MAX_NODES:
        file, line = user_line()
        raise RuntimeError(
            f"{file}:{line}: a graph may have at most {MAX_NODES:,} operations. A loop over a Python range is "
            "unrolled: count with a tensor in a `while` loop, or move the loop out of the compiled function."
        )


def trace(function: Callable[..., Sequence[Value]], types: Sequence[TensorType]) -> Graph:
    """The graph of a function that uses nothing but its arguments and constants."""
    with Builder() as builder:
        inputs = [builder.input(type) for type in types]
        return builder.finish(inputs, function(*inputs))


def replay(graph: Graph, operands: Sequence[Value]) -> list[Value]:
    """Bind a graph's nodes one by one to `operands` (inputs, then state). Returns its outputs, then its updates."""
    values = dict(zip((*graph.inputs, *graph.state), operands, strict=True))
    backward = current_attribution().tags.backward
    for node in graph.nodes:
        with attributed_to(node.attribution.with_tags(backward=True) if backward else node.attribution):
            results = bind(node.primitive, [values[value] for value in node.inputs])
        values.update(zip(node.outputs, results, strict=True))
    return [values[value] for value in (*graph.outputs, *graph.updates)]


def evaluate(graph: Graph, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Interpret a graph on arrays with the NumPy reference kernels: the oracle for everything compiled."""
    arrays = dict(zip((*graph.inputs, *graph.state), operands, strict=True))
    for node in graph.nodes:
        results = node.primitive.results(*(arrays[value] for value in node.inputs))
        arrays.update(zip(node.outputs, results, strict=True))
    return [arrays[value] for value in (*graph.outputs, *graph.updates)]
