"""Regions: the code that identical segments share, which is built and compiled once."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...ir.graph import Graph, Node, Value
from ...ir.primitives.creation import Constant
from .host_calls import runs_on_host


@dataclass(frozen=True, eq=False)
class Region:
    graph: Graph
    """One of the segments. The constants in which they differ are its last inputs."""
    owned: frozenset[Value]
    """The outputs that must be contiguous, in memory of their own."""


class Instance(NamedTuple):
    region: Region
    constants: tuple[Constant, ...]
    outputs: tuple[Value | None, ...]
    """The segment's value for each output of the region, or None if it has no use for that one."""
    nodes: dict[Node, Node]
    """The segment's node for each of the region's that isn't a constant."""


def instances(segments: Sequence[Graph], owned: Collection[Value]) -> dict[Graph, Instance]:
    """Each segment as an instance of a region. What a host node does is an argument, and so is no part of it."""
    alike: dict[Hashable, dict[Graph, tuple[Constant, ...]]] = defaultdict(dict)
    exports: dict[Hashable, list[frozenset[tuple[int, bool]]]] = defaultdict(list)
    # The last layer often passes on less than the others, and can use their code all the same.
    for segment in sorted(segments, key=lambda each: -len(each.outputs)):
        body, constants = structure(replace(segment, outputs=()), lambda x: runs_on_host(x) or x.primitive)
        own = frozenset((i, x in owned) for i, x in enumerate(_made(segment)) if x in segment.outputs)
        if (wider := next(filter(own.issubset, exports[body]), None)) is None:
            exports[body].append(wider := own)
        alike[body, wider][segment] = constants
    found = {}
    for members in alike.values():
        varies = [len(set(uses)) > 1 for uses in zip(*members.values(), strict=True)]
        graph = _with_inputs_for_constants(next(iter(members)), varies)
        region = Region(graph, frozenset(x for x in graph.outputs if x in owned))
        for segment, constants in members.items():
            values = dict(zip(_made(graph), _made(segment), strict=True))
            found[segment] = Instance(
                region,
                tuple(itertools.compress(constants, varies)),
                tuple(values[x] if values[x] in segment.outputs else None for x in graph.outputs),
                dict(zip(_working(graph), _working(segment), strict=True)),
            )
    return found


def structure(
    graph: Graph, operation: Callable[[Node], Hashable] = lambda node: node.primitive
) -> tuple[Hashable, tuple[Constant, ...]]:
    """A key that graphs share if they differ only in their constants, and the constant of each use of one."""
    numbers = {value: index for index, value in enumerate((*graph.inputs, *graph.state))}
    constants: list[Constant] = []

    def use(value: Value) -> Hashable:
        if value in numbers:
            return numbers[value]
        constant = graph.producers[value].primitive
        assert isinstance(constant, Constant)
        constants.append(constant)
        return value.type

    key: list[Hashable] = [tuple(x.type for x in graph.inputs), tuple(x.type for x in graph.state)]
    for node in _working(graph):
        key.append((operation(node), tuple(map(use, node.inputs)), tuple(x.type for x in node.outputs)))
        for value in node.outputs:
            numbers[value] = len(numbers)
    return (*key, tuple(map(use, graph.outputs)), tuple(map(use, graph.updates))), tuple(constants)


def _working(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if not isinstance(node.primitive, Constant)]


def _made(graph: Graph) -> list[Value]:
    return [value for node in _working(graph) for value in node.outputs]


def _with_inputs_for_constants(graph: Graph, varies: Sequence[bool]) -> Graph:
    """`varies` says for each use of a constant whether it becomes an input."""
    constants = {node.outputs[0]: node for node in graph.nodes if isinstance(node.primitive, Constant)}
    remaining, inputs, kept = iter(varies), list(graph.inputs), dict[Node, None]()

    def use(value: Value) -> Value:
        if value in constants and next(remaining):
            inputs.append(value := Value(value.type))
        elif value in constants:
            kept[constants[value]] = None
        return value

    nodes = [replace(node, inputs=tuple(map(use, node.inputs))) for node in _working(graph)]
    updates = tuple(map(use, graph.updates))
    return Graph(tuple(inputs), (*kept, *nodes), graph.outputs, graph.state, updates)
