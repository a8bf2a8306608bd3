"""Def-use analysis: the consumers of each value, and the pass that each is in."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, TypeVar

from .graph import Graph, Node, Value

T = TypeVar("T")


class Pass(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    UPDATE = 2
    """Whatever follows a backward pass, and the return of the results."""


class Use(NamedTuple):
    node: Node | None
    """None for the graph itself, which reads its outputs and then its updates."""
    place: int
    in_pass: Pass


def cached_per_graph(function: Callable[[Graph], T]) -> Callable[[Graph], T]:
    found: weakref.WeakKeyDictionary[Graph, T] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(graph: Graph) -> T:
        if graph not in found:
            found[graph] = function(graph)
        return found[graph]

    return cached


@cached_per_graph
def passes(graph: Graph) -> dict[Node, Pass]:
    found, otherwise = {}, Pass.FORWARD
    for node in graph.nodes:
        if node.tags.backward:
            otherwise = Pass.UPDATE
        found[node] = Pass.BACKWARD if node.tags.backward else otherwise
    return found


@cached_per_graph
def uses(graph: Graph) -> dict[Value, list[Use]]:
    """Each value's uses, in program order. State that is unchanged doesn't count as used by its update."""
    found: dict[Value, list[Use]] = defaultdict(list)
    for node, in_pass in passes(graph).items():
        for place, value in enumerate(node.inputs):
            found[value].append(Use(node, place, in_pass))
    before = (*[None] * len(graph.outputs), *graph.state)
    for place, value in enumerate((*graph.outputs, *graph.updates)):
        if value is not before[place]:
            found[value].append(Use(None, place, Pass.UPDATE))
    return found
