"""Rematerialization (activation checkpointing): the backward pass recomputes a value instead of keeping it.

The graph is pure, so a rematerialized node gives the same result, random numbers included.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..ir.graph import Graph, Node, Value
from ..ir.primitives.creation import Constant
from ..ir.primitives.indexing import CheckIndices
from ..ir.tags import WITH_RESULTS
from ..ir.views import VIEWS, bases
from .simplify import prune


def can_rematerialize(node: Node) -> bool:
    """Whether a forward node may run twice. An index check may not, since every update waits for the last one."""
    is_once = node.primitive.has_effects or isinstance(node.primitive, CheckIndices | Constant)
    return not (is_once or node.tags.backward)


def layer_of(node: Node) -> tuple[str, ...]:
    """The path of the layer that the node is in, if any: the outermost Cell in a CellList or SequentialCell."""
    return _layer(node.origin.cells)


@functools.lru_cache(maxsize=4096)
def _layer(cells: tuple[str, ...]) -> tuple[str, ...]:
    return next(
        (cells[:depth] for depth, cell in enumerate(cells, 1) if cell.partition("-")[0].isdecimal()), ()
    )


def rematerialize_marked(graph: Graph) -> Graph:
    """The graph with the rematerialization that the user marked. The outputs of a marked Cell are kept."""
    marked = {node for node in graph.nodes if node.tags.recompute and can_rematerialize(node)}
    if not marked:
        return graph
    base_of = bases(graph)
    for node in graph.nodes:
        for value in node.inputs if not node.tags.backward else ():
            producer = graph.producers.get(base_of.get(value, value))
            if producer and producer.tags.recompute not in (node.tags.recompute, WITH_RESULTS):
                marked.discard(producer)
    return Rematerializer(graph, marked).graph


def rematerialize(graph: Graph, indices: Sequence[int]) -> Graph:
    """The graph in which the backward pass recomputes the results of the nodes at `indices`."""
    return Rematerializer(graph, {graph.nodes[index] for index in indices}).graph if indices else graph


class Rematerializer:
    """The rewrite. It puts each rematerialized node just before its first consumer, and views with their bases."""

    def __init__(self, graph: Graph, dropped: Collection[Node]) -> None:
        self.remats: dict[Value, Value] = {}
        self.originals: dict[Node, Node] = {}
        self._producers: dict[Value, tuple[int, Node]] = {}
        nodes: list[Node] = []
        for index, node in enumerate(graph.nodes):
            if node.tags.backward and not self._producers.keys().isdisjoint(node.inputs):
                nodes += self._missing(node)
                node = self._reading_remats(node)
            elif node.inputs[0] in self._producers if isinstance(node.primitive, VIEWS) else node in dropped:
                self._producers.update(dict.fromkeys(node.outputs, (index, node)))
            nodes.append(node)
        self.graph = prune(replace(graph, nodes=tuple(nodes)))
        self.unneeded = self._producers.keys() - self.graph.producers.keys()
        """The values that the forward pass computed only for the backward pass."""

    def _missing(self, consumer: Node) -> Iterator[Node]:
        found: dict[int, Node] = {}
        pending = list(consumer.inputs)
        for value in pending:
            if value in self._producers and value not in self.remats:
                index, node = self._producers[value]
                if index not in found:
                    found[index] = node
                    pending += node.inputs
        for _, node in sorted(found.items()):
            results = tuple(Value(value.type) for value in node.outputs)
            tags = replace(node.tags, backward=True, is_remat=True, part=consumer.tags.part)
            yield self._reading_remats(node, outputs=results, tags=tags)
            self.remats.update(zip(node.outputs, results, strict=True))

    def _reading_remats(self, node: Node, **changes: Any) -> Node:
        new = replace(node, inputs=tuple(self.remats.get(value, value) for value in node.inputs), **changes)
        self.originals[new] = node
        return new
