"""A rank's step as a flat list of calls."""

from dataclasses import dataclass

from ..ir.graph import Graph, Node


@dataclass(frozen=True)
class Program:
    graph: Graph
    calls: tuple[Node, ...]
    arena_bytes: int

    def __str__(self) -> str:
        return str(self.graph)


def lower(graph: Graph) -> Program:
    return Program(graph, graph.nodes, sum(value.type.nbytes for value in graph.producers))
