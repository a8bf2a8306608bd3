"""Splitting a list of nodes into graphs that run one after another, and share their Values."""

from collections.abc import Collection, Sequence

from ..ir.graph import Graph, Node, Value
from ..ir.primitives.creation import Constant
from ..ir.views import VIEWS


def subgraphs(groups: Sequence[Sequence[Node]], needed: Sequence[Sequence[Value]]) -> list[Graph]:
    """A graph for each group. Its inputs are what it reads from outside, and its outputs what later ones read.

    `needed` are the values that each group must also have at its end. Constants and views are made again by each
    group that reads them, so only values with memory of their own pass between the graphs.
    """
    free = {
        value: node
        for group in groups
        for node in group
        if isinstance(node.primitive, (Constant, *VIEWS))
        for value in node.outputs
    }
    graphs: list[Graph] = []
    read_later: set[Value] = set()
    for group, ends in zip(reversed(groups), reversed(needed), strict=True):
        nodes, inputs = _closed(group, ends, free)
        outputs = tuple(value for node in nodes for value in node.outputs if value in read_later)
        graphs.append(Graph(inputs, nodes, outputs))
        read_later.update(inputs)
    return graphs[::-1]


def _closed(
    group: Sequence[Node], ends: Collection[Value], free: dict[Value, Node]
) -> tuple[tuple[Node, ...], tuple[Value, ...]]:
    """The group with just the free nodes that it reads, and the values that it still lacks."""
    nodes: list[Node] = []
    inputs: list[Value] = []
    known: set[Value] = set()

    def require(value: Value) -> None:
        if value in known:
            return
        if value in free:
            add(free[value])
        else:
            inputs.append(value)
            known.add(value)

    def add(node: Node) -> None:
        for value in node.inputs:
            require(value)
        nodes.append(node)
        known.update(node.outputs)

    for node in group:
        if not (node.outputs and node.outputs[0] in free):
            add(node)
    for value in ends:
        require(value)
    return tuple(nodes), tuple(inputs)
