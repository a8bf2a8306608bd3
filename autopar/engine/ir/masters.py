"""Master weights in a graph: float32 state that the forward and backward passes read only as a 16-bit cast."""

from .graph import Graph, Node, Value
from .primitives.elementwise import Cast
from .types import FLOAT32, accumulator
from .uses import Pass, cached_per_graph, uses


def rounds_to_half(node: Node) -> bool:
    if not isinstance(node.primitive, Cast):
        return False
    return node.inputs[0].dtype == accumulator(node.primitive.dtype) == FLOAT32 != node.primitive.dtype


@cached_per_graph
def masters(graph: Graph) -> set[Value]:
    """The trained ones. They count as optimizer state, so that ZeRO shards them and gathers their casts."""
    found = set()
    for old, new in zip(graph.state, graph.updates, strict=True):
        readers = [use.node for use in uses(graph)[old] if use.node and use.in_pass is not Pass.UPDATE]
        if new is not old and readers and all(map(rounds_to_half, readers)):
            found.add(old)
    return found
