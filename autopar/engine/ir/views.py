"""Alias analysis: views, which share another value's memory."""

from .graph import Graph, Value
from .primitives.markers import Marker
from .primitives.shape import Broadcast, Reshape, Slice, Transpose
from .primitives.windows import Unfold
from .uses import cached_per_graph

VIEWS = (Broadcast, Marker, Reshape, Slice, Transpose, Unfold)


@cached_per_graph
def bases(graph: Graph) -> dict[Value, Value]:
    """For each view, the value whose memory it shares."""
    found: dict[Value, Value] = {}
    for node in graph.nodes:
        if isinstance(node.primitive, VIEWS):
            found[node.outputs[0]] = found.get(node.inputs[0], node.inputs[0])
    return found
